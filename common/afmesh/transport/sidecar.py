"""A worker's sidecar: UCX, the loop, and the links that the loop serves."""

import asyncio
import contextlib
import logging
import os
import threading
from collections import Counter
from functools import partial
from typing import Any, ClassVar

from afmesh.runtime.errors import StartupError
from afmesh.runtime.lifecycle import Changes
from afmesh.spec.rows import RowFormat
from afmesh.transport import cuda, ucx
from afmesh.transport.native import ffi, pointer
from afmesh.transport.reach import Reach
from afmesh.transport.slots import Slots
from afmesh.transport.ucx import library
from afmesh.v1.ffn_pb2 import LinkAccept

log = logging.getLogger(__name__)


class LinkFailed(Exception):
    """A link cannot be opened, or can no longer be trusted."""


class Link:
    """One lane's connection to one FFN worker, at either end. Safe from any thread, even if the engine is blocked."""

    def __init__(self, loop: Any, number: int, slots: Slots, terms: LinkAccept) -> None:
        self._loop = loop
        self.number = number
        self.slots = slots
        self.key, self.shortcut = terms.key, terms.shortcut
        self.retired = False
        self._closed = False  # the loop has forgotten it, and its number may be another's
        self._closing = threading.Lock()

    def _call(self, function: Any, *arguments: Any) -> Any:
        with self._closing:
            if self._closed:
                raise LinkFailed("it is closed")
            return function(self._loop, self.number, *arguments)

    def ready(self) -> bool:
        """Whether its greeting has crossed. Raises LinkFailed if it never will, or the link has failed since."""
        status = self._call(library.afm_link)
        if status.state == library.FAILED:
            raise LinkFailed(ffi.string(status.failure).decode(errors="replace"))
        return bool(status.state == library.READY)

    def endpoint(self) -> ucx.Endpoint:
        return ucx.Endpoint(ucx.printed(partial(self._call, library.afm_describe)))

    def give_up(self, reason: str) -> None:
        """Ends every present and future wait on it."""
        with contextlib.suppress(LinkFailed):
            self._call(library.afm_fail, reason.encode())

    def release(self) -> bool:
        """Frees a link that was given up, unless a transfer, a batch or its peer may still touch its slots."""
        with self._closing:
            self._closed = self._closed or library.afm_close(self._loop, self.number)
        return self._closed and self.slots.release()


class Sidecar:
    """Make it, and open and free its links, on a thread whose CUDA context is the worker's."""

    _running: ClassVar[set["Sidecar"]] = set()  # a loop uses its sidecar's memory until it is stopped

    def __init__(self, row: RowFormat, net_devices: str, on_gpu: bool, work_fd: int, **role: Any) -> None:
        """`work_fd` is an eventfd, which the loop raises for the thread that computes."""
        self.row = row
        self.on_gpu = on_gpu
        self.ucx = ucx.UcxWorker(net_devices, on_gpu)
        self.reach = Reach.find(self.ucx) if on_gpu else Reach()
        self.changes = Changes()  # of any link's state, while `watch` runs
        self.news_fd, self._wake_fd = (os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC) for _ in range(2))
        self._links: list[Link] = []  # until they are freed
        self._arrays: dict[str, Any] = {}  # that the loop reads
        self._endpoints: Counter[bytes] = Counter()  # ever made, by the peer's address
        log.info("sidecar: UCX on %s%s", net_devices, ", with GPUDirect RDMA" * self.reach.nic)
        handles = {"context": self.ucx.context.handle, "worker": self.ucx.worker.handle}
        handles |= cuda.calls_for_loop(self.reach.flushes) if on_gpu else {}
        self._setup = setup = ffi.new("Setup *", role | {name: pointer(value) for name, value in handles.items()})
        setup.news_fd, setup.work_fd, setup.wake_fd = self.news_fd, work_fd, self._wake_fd
        setup.frame_row_bytes, setup.reply_row_bytes, setup.spins = row.bytes, row.reply_bytes, on_gpu
        self._loop = library.afm_start(setup)
        if not self._loop:
            raise StartupError("the loop cannot start: no memory or thread is left")
        self._running.add(self)

    def _configure(self, anew: bool = False, **fields: Any) -> None:
        layers, links = library.MAX_LAYERS, library.MAX_LINKS
        if fields.get("layers", 0) > layers or fields.get("shards", 0) * self._setup.lanes > links:
            raise StartupError(f"a worker can have at most {layers} layers and {links} links")
        for name, value in fields.items():
            setattr(self._setup, name, value)
        library.afm_configure(self._loop, self._setup, anew)
        self._arrays |= fields

    def share(self, cores: list[int]) -> None:
        """Has the loop take turns with other loops on these cores or, if there are none, run on any."""
        mask = sum(1 << core for core in cores or os.sched_getaffinity(0))
        size = -(-mask.bit_length() // 64) * 8
        if error := library.afm_confine(self._loop, mask.to_bytes(size, "little"), size, bool(cores)):
            log.warning("the loop stays on the cores that it had: %s", os.strerror(error))

    def status(self) -> Any:
        return library.afm_status(self._loop)

    def _open(self, address: bytes, slots: Slots, lane: int, terms: LinkAccept) -> Link:
        skipped = terms.ordinal - self._endpoints[address]  # the peer accepted them, and each costs an endpoint
        if not 0 <= skipped <= library.MAX_LINKS:
            raise LinkFailed(f"it is link {terms.ordinal} at one end, and {self._endpoints[address]} at the other")
        setup = ffi.new("LinkSetup *", {"capacity": slots.capacity, "lane": lane, "skipped": skipped})
        setup.memory, setup.device_address = pointer(slots.address), slots.frame_address
        setup.key, setup.peers_number = terms.key, terms.number
        setup.on_gpu, setup.shortcut = slots.in_gpu_memory, terms.shortcut
        if (number := library.afm_open(self._loop, setup, address)) < 0:
            raise LinkFailed(f"UCX: {ffi.string(library.ucs_status_string(number)).decode()}")
        self._endpoints[address] = terms.ordinal + 1
        self._links.append(Link(self._loop, number, slots, terms))
        return self._links[-1]

    def retire(self, *links: Link) -> None:
        """Gives these links up. Frees them and earlier ones, as far as that is safe yet."""
        for link in links:
            link.retired = True
            link.give_up("it was closed")
        self._links = [link for link in self._links if not (link.retired and link.release())]

    async def watch(self) -> None:
        """Passes the loop's news on. Raises when the loop cannot go on."""

        def read() -> None:
            os.eventfd_read(self.news_fd)
            self.changes.notify()

        asyncio.get_running_loop().add_reader(self.news_fd, read)
        while not ffi.string((status := self.status()).error):
            await self.changes.wait()
        raise RuntimeError(f"the loop has failed: {ffi.string(status.error).decode()}")

    def stop(self) -> None:
        """For a process that goes on without it. Nothing of the sidecar may be used afterwards."""
        library.afm_stop(self._loop)
        os.close(self.news_fd)
        os.close(self._wake_fd)
        self._running.remove(self)
