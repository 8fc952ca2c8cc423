"""Times the hop between two processes, through the real route, links and loops, with next to no FFN behind it."""

import asyncio
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from afmesh.attention.ffn_client.route import DeviceRoute, HostRoute
from afmesh.ffn.executor import DeviceExecutor, HostExecutor
from afmesh.kernels.reference import Kernels
from afmesh.kernels.rows import routed_buffers
from afmesh.kernels.types import Routed
from afmesh.models.decoder import exhaust
from afmesh.models.ffn import FfnShard
from afmesh.models.weights import DummyWeights
from afmesh.planner.hardware.timings import Hop
from afmesh.planner.probes.kernels import seconds
from afmesh.planner.workload import Workload
from afmesh.runtime.lifecycle import first_of
from afmesh.spec.formats import UNQUANTIZED
from afmesh.spec.model import ModelSpec
from afmesh.spec.placement import Placement
from afmesh.spec.shards import Layout
from afmesh.transport import cuda
from afmesh.transport.inbound import Inbound
from afmesh.transport.outbound import Outbound
from afmesh.transport.sidecar import Link
from afmesh.v1.ffn_pb2 import LinkAccept, LinkRequest
from afmesh.worker.graphs import GraphPool
from afmesh.worker.thread import EngineThread

_LAYERS = 24
_LINKS = 16
_ROWS = 128
_SLICE = 16  # the narrowest that a layout allows
_WARM_SECONDS = 0.1  # longer than the FFN worker counts on senders that have fallen silent
_OPEN_SECONDS = 30.0
_STEPS = 15
_BUSY, _END = "busy", None  # what the FFN's end is asked, besides the bytes of a LinkRequest


def _dense(work: Workload, width: int) -> ModelSpec:
    return replace(
        work.spec,
        mixers=(work.spec.attention,) * _LAYERS,
        sparse_layers=(),
        dense_width=width,
        quantization=UNQUANTIZED,
    )


def _tiny_ffn(work: Workload, device: torch.device, kernels: Kernels) -> FfnShard:
    spec = _dense(work, _SLICE)
    return FfnShard(spec, Layout.of(spec).shards[0], DummyWeights(getattr(torch, work.dtype), device), kernels)


async def serve(pipe: Connection, thread: EngineThread, work: Workload, device: torch.device, kernels: Kernels) -> None:
    """The FFN's end."""

    def start() -> Inbound:
        shard = _tiny_ffn(work, device, kernels)
        sidecar = Inbound(work.row, "lo", device.type == "cuda", thread.wakeup_fd)
        executor = DeviceExecutor(shard, sidecar, graphs=True) if sidecar.on_gpu else HostExecutor(shard, sidecar)
        thread.drive(lambda: executor.run() if sidecar.take() else thread.sleep(None))
        return sidecar

    sidecar = await thread.call(start)
    failure = asyncio.gather(sidecar.watch(), thread.crashed)
    pipe.send(None)
    while (asked := await first_of(_receive(pipe), asyncio.shield(failure))) is not _END:
        if asked == _BUSY:
            pipe.send(sidecar.status().busy)
        else:
            _, accept = await thread.call(partial(sidecar.accept, LinkRequest.FromString(asked), shortcut=True))
            pipe.send(accept.SerializeToString())


async def _receive(pipe: Connection) -> Any:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pipe.fileno(), readable.set)
    await readable.wait()
    loop.remove_reader(pipe.fileno())
    return pipe.recv()


class _Sender:
    """One lane with a loop of its own. Its links stand for as many shards, and reach the FFN as so many senders."""

    def __init__(self, thread: EngineThread, work: Workload, device: torch.device, shards: int) -> None:
        spec, on_gpu = _dense(work, _SLICE * shards), device.type == "cuda"
        placement = Placement.of(spec, tp=shards)
        self.links: list[Link] = []
        self._thread = thread
        self._sidecar = Outbound(work.row, "lo", on_gpu, thread.wakeup_fd, 1, [range(shards)] * _LAYERS)
        self._route = (DeviceRoute if on_gpu else HostRoute)(self._sidecar, 0, placement, _ROWS)
        self._route.outbox(0, _ROWS).experts.fill_(-1)[:, 0] = 0
        self._count = torch.zeros(1, dtype=torch.int32, device=device)
        self._step = 0
        self._graphs: dict[int, int] = {}  # by their rows
        if on_gpu:  # as a worker does: on steps that are all padding, before there is a link
            self._pool = GraphPool()
            for rows in (1, _ROWS):
                self._run(rows)
                self._graphs[rows] = self._pool.capture(partial(self._layers, rows))

    def connect(self, pipe: Connection, shortcut: bool) -> None:
        for shard in self._route.placement.shards:
            slots, request = self._sidecar.request(_ROWS, self._sidecar.on_gpu, shortcut)
            pipe.send(request.SerializeToString())
            link = self._sidecar.connect(slots, 0, LinkAccept.FromString(pipe.recv()))
            if link.shortcut != shortcut:
                raise RuntimeError("the two processes cannot share GPU memory; `afmesh doctor` says why")
            deadline = time.monotonic() + _OPEN_SECONDS
            while not link.ready():
                if time.monotonic() > deadline:
                    raise TimeoutError(f"waited {_OPEN_SECONDS:.0f} s for a UCX connection")
                time.sleep(0.001)
            self._route.attach(shard, link)
            self.links.append(link)

    def step_seconds(self, rows: int) -> float:
        self._count.fill_(rows)
        taken = self._run(rows)
        for link in self.links:
            link.ready()  # raises if the step ran on stale replies
        return taken

    def _run(self, rows: int) -> float:
        self._step += 1
        self._route.begin(self._step, b"", replay=rows in self._graphs)
        start = time.perf_counter()
        if rows in self._graphs:
            cuda.launch(self._graphs[rows], torch.cuda.current_stream().cuda_stream)
        else:
            self._layers(rows)
        if self._sidecar.on_gpu:
            torch.cuda.current_stream().synchronize()
        taken = time.perf_counter() - start
        self._route.end(self._step)
        return taken

    def _layers(self, rows: int) -> None:
        for layer in range(_LAYERS):
            exhaust(self._route.exchange(layer, self._route.outbox(layer, rows), self._count), self._wait)

    def _wait(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._thread.sleep(None)


class _Trip(NamedTuple):
    """A layer's seconds beyond the FFN's kernels."""

    whole: float
    in_batch: float


class HopProbe:
    """The attention worker's end."""

    def __init__(
        self, pipe: Connection, thread: EngineThread, work: Workload, device: torch.device, kernels: Kernels
    ) -> None:
        self._pipe = pipe
        self._row = work.row
        paths = (False, True) if device.type == "cuda" else (False,)  # whether they take the shortcut
        shard = _tiny_ffn(work, device, kernels)

        def forward(routed: Routed) -> object:
            return [shard.forward(layer, routed) for layer in range(_LAYERS)]

        # Every kernel is loaded before any link is made, since that could block the loop's copies.
        self._kernels = {
            rows: seconds(partial(forward, routed_buffers(work.row, rows, device)), device)
            for rows in (1, _LINKS, _ROWS)
        }
        self._senders = {path: [_Sender(thread, work, device, shards) for shards in (1, _LINKS)] for path in paths}

    def measure(self) -> tuple[Hop, Hop | None, str]:
        """Over UCX, on the shortcut if there is one, and UCX's transport."""
        hops = {shortcut: self._hop(shortcut, *senders) for shortcut, senders in self._senders.items()}
        transports = self._senders[False][0].links[0].endpoint().transports()
        self._pipe.send(_END)
        return hops[False], hops.get(True), f"UCX ({', '.join(transports)})"

    def _hop(self, shortcut: bool, lone: _Sender, many: _Sender) -> Hop:
        lone.connect(self._pipe, shortcut)
        small, large = self._trip(lone, 1), self._trip(lone, _ROWS)
        many.connect(self._pipe, shortcut)
        frame = (self._trip(many, 1).whole - small.whole) / (_LINKS - 1)
        byte = (large.whole - small.whole) / ((_ROWS - 1) * (self._row.bytes + self._row.reply_bytes))
        return Hop(*(max(part, 0.0) for part in (small.whole - small.in_batch, small.in_batch, frame, byte)))

    def _trip(self, sender: _Sender, rows: int) -> _Trip:
        """With `rows` on each of the sender's links."""
        warm = time.monotonic() + _WARM_SECONDS
        while time.monotonic() < warm:
            sender.step_seconds(rows)
        steps, busy = [], [self._busy_seconds()]
        for _ in range(_STEPS):
            steps.append(sender.step_seconds(rows))
            busy.append(self._busy_seconds())
        batches = [after - before for before, after in pairwise(busy)]
        kernels = self._kernels[rows * len(sender.links)]
        return _Trip(*((statistics.median(times) - kernels) / _LAYERS for times in (steps, batches)))

    def _busy_seconds(self) -> float:
        self._pipe.send(_BUSY)
        return float(self._pipe.recv())
