"""The two ends of a round trip. Each has a worker's own sidecar, and the host's thread stands in for the kernels."""

import os
import select
import statistics
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NamedTuple

from afmesh.spec.rows import RowFormat, label
from afmesh.transport import cuda
from afmesh.transport.slots import Slots
from afmesh.v1.ffn_pb2 import LinkAccept, LinkRequest

if TYPE_CHECKING:  # only the ends' own processes may load UCX
    from afmesh.transport.sidecar import Link

_ROW = RowFormat(width=2048, top_k=0, dtype="bfloat16")  # 4 KiB, in a frame and in a reply
_TOKENS = 1, 64
_ROUNDS = 111
_CHECKED = 0, _ROUNDS - 1  # the rounds that carry new bytes, which the far end copies to its reply
_TIMED = slice(10, -1)


class Timing(NamedTuple):
    transports: str
    seconds: dict[int, float]  # the median for each size in bytes
    gpu_direct: bool  # whether a NIC fetched the rows straight from GPU memory


def _use_gpu(name: str) -> None:
    """Gives this thread the GPU's context, as torch would."""
    device = cuda.call("cuDeviceGet", cuda.gpu_index(name))
    cuda.call("cuCtxSetCurrent", cuda.call("cuDevicePrimaryCtxRetain", device))


def _read(slots: Slots, offset: int, size: int) -> bytes:
    return cuda.read(slots.address + offset, size) if slots.in_gpu_memory else slots.host.bytes[offset : offset + size]


def _write(slots: Slots, offset: int, data: bytes) -> None:
    if slots.in_gpu_memory:
        cuda.write(slots.address + offset, data)
    else:
        slots.host.bytes[offset : offset + len(data)] = data


def _wait(link: "Link", done: Callable[[], bool], fd: int, spin: bool) -> None:
    """Raises LinkFailed if the link does. Whoever started this process holds the deadline."""
    checked = time.monotonic()
    while not done():
        if spin:
            os.sched_yield()
        elif select.select([fd], [], [], 0.1)[0]:
            os.eventfd_read(fd)
        if time.monotonic() > checked + 0.1:
            link.ready()
            checked = time.monotonic()


def send(pipe_fd: int, net_devices: str, gpu: str) -> Timing:
    """An attention worker's end. The link is agreed on through the pipe."""
    from afmesh.transport.outbound import Outbound

    if on_gpu := bool(gpu):
        _use_gpu(gpu)
    pipe, work_fd = Connection(pipe_fd), os.eventfd(0)
    sidecar = Outbound(_ROW, net_devices, on_gpu, work_fd, lanes=1, stages=[range(1)])
    in_gpu_memory = sidecar.reach.nic or sidecar.reach.ipc  # if UCX cannot fetch them there, no worker's slots are
    slots, request = sidecar.request(max(_TOKENS), in_gpu_memory, shortcut=False)
    pipe.send_bytes(request.SerializeToString())
    link = sidecar.connect(slots, 0, LinkAccept.FromString(pipe.recv_bytes()))
    _wait(link, link.ready, sidecar.news_fd, spin=False)
    sidecar.route(0, 0, link)

    def trip(step: int, tokens: int) -> float:
        sidecar.begin(0, step, b"", host_waits=not on_gpu)
        start = time.perf_counter()
        sidecar.ring(0, label(step, 0), [tokens])
        _wait(link, partial(sidecar.answered, 0, label(step, 0)), work_fd, spin=on_gpu)
        seconds = time.perf_counter() - start
        sidecar.end(0, step)
        link.ready()  # a lane whose link has failed is let through unanswered
        return seconds

    medians = {}
    for index, tokens in enumerate(_TOKENS):
        size, times = tokens * _ROW.bytes, []
        for number in range(_ROUNDS):
            if number in _CHECKED:
                _write(slots, 0, content := os.urandom(size))
            times.append(trip(1 + index * _ROUNDS + number, tokens))
            if number in _CHECKED and _read(slots, slots.reply_offset, size) != content:
                raise RuntimeError(f"{size} bytes came back changed")
        medians[size] = statistics.median(times[_TIMED])
    endpoint = link.endpoint()
    timing = Timing(", ".join(endpoint.transports()), medians, sidecar.reach.nic and endpoint.pulls_by_nic())
    pipe.send_bytes(b"")
    return timing


def answer(pipe_fd: int, net_devices: str, gpu: str) -> None:
    """An FFN worker's end. It has no graphs, so the loop hands it every batch."""
    from afmesh.transport.inbound import Graphs, Inbound

    if on_gpu := bool(gpu):
        _use_gpu(gpu)
    pipe, work_fd = Connection(pipe_fd), os.eventfd(0)
    sidecar = Inbound(_ROW, net_devices, on_gpu, work_fd)
    sidecar.start(range(1), Graphs(table=cuda.allocate(sidecar.table.nbytes) if on_gpu else 0))
    link, accept = sidecar.accept(LinkRequest.FromString(pipe.recv_bytes()), shortcut=False)
    pipe.send_bytes(accept.SerializeToString())
    for number in range(len(_TOKENS) * _ROUNDS):
        _wait(link, sidecar.take, work_fd, spin=on_gpu)
        if number % _ROUNDS in _CHECKED:
            _write(link.slots, link.slots.reply_offset, _read(link.slots, 0, sidecar.batch.rows * _ROW.bytes))
        sidecar.finish()
    pipe.recv_bytes()  # the sender may still be pulling the last reply
