"""An FFN worker's sidecar. The loop launches each batch's graph, and hands Python those that have none."""

import logging
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from afmesh.spec.rows import RowFormat
from afmesh.transport import cuda
from afmesh.transport.native import ffi, pointer
from afmesh.transport.sidecar import Link, LinkFailed, Sidecar
from afmesh.transport.slots import HostMemory, Slots
from afmesh.transport.ucx import library
from afmesh.v1.ffn_pb2 import LinkAccept, LinkRequest

log = logging.getLogger(__name__)

_LINGER_SECONDS = 0.002


class Graphs(NamedTuple):
    """What the loop needs of a GPU. It copies each batch's table to `table`, and then launches on `stream`."""

    stream: int = 0
    table: int = 0
    rows: Sequence[int] = ()  # that a layer's graphs take, ascending
    handles: Sequence[int] = ()  # layer by layer


class Inbound(Sidecar):
    def __init__(self, row: RowFormat, net_devices: str, on_gpu: bool, work_fd: int) -> None:
        self._memory = HostMemory(ffi.sizeof("Batch"), on_gpu)
        self.batch = ffi.cast("Batch *", self._memory.address)
        self.table = memoryview(ffi.buffer(self.batch.table)).cast("Q", (library.MAX_FRAMES, 3))
        self.done_address = self._memory.device_address  # of the word that a batch's last kernel raises
        self._history, self._visits = ffi.new("PastFrame[FRAMES_KEPT]"), ffi.new("Visit[VISITS_KEPT]")
        super().__init__(row, net_devices, on_gpu, work_fd, batch=self.batch)

    def start(self, layers: range, graphs: Graphs) -> None:
        """Call it again for another shard, once every link is retired and no batch runs."""
        if self.status().running or not all(link.retired for link in self._links):
            raise RuntimeError("the loop was given another shard while it served one")
        self.batch.table = [(0, 0, 0)] * library.MAX_FRAMES  # as the new table on the device is
        self.replace_graphs(graphs.handles)
        self._configure(
            anew=True, first_layer=layers.start, layers=len(layers), stream=pointer(graphs.stream),
            device_table=pointer(graphs.table), graph_rows=ffi.new("int32_t[]", graphs.rows), sizes=len(graphs.rows),
        )  # fmt: skip

    def replace_graphs(self, handles: Sequence[int]) -> None:
        """At any time. Keep the former ones until the device has passed this point."""
        self._configure(graphs=ffi.new("void *[]", list(map(pointer, handles))))

    def accept(self, request: LinkRequest, shortcut: bool) -> tuple[Link, LinkAccept]:
        slots = None
        if shortcut and self.on_gpu and request.HasField("shortcut"):
            try:
                slots = Slots.attach(self.row, request.capacity, request.shortcut)
            except cuda.CudaError as error:
                log.info("no same-host shortcut to %s, so its frames come over UCX: %s", request.sender, error)
        shortcut = slots is not None
        in_gpu_memory = request.on_gpu and (self.reach.nic or self.reach.ipc)
        slots = slots or Slots.allocate(self.row, request.capacity, self.on_gpu, in_gpu_memory)
        accept = LinkAccept(key=secrets.randbits(64), ucx_address=self.ucx.address, shortcut=shortcut)
        accept.ordinal = self._endpoints[request.ucx_address]
        try:
            link = self._open(request.ucx_address, slots, request.microbatch, accept)
        except LinkFailed:
            slots.release()
            raise
        accept.number, accept.on_gpu = link.number, slots.in_gpu_memory
        return link, accept

    def take(self) -> bool:
        """Whether `batch` is a new one that Python must run."""
        if taken := bool(self.batch.to_host):
            self.batch.to_host = 0
        return taken

    def spin(self, spins: bool) -> None:
        """Whether a CPU worker's threads stay awake between batches. It saves their waking, and takes their cores."""
        self._configure(spins=spins or self.on_gpu)

    def linger(self) -> None:
        """If they do, waits a little for the next batch."""
        if self._setup.spins and not self.on_gpu:
            library.afm_await(self.batch, _LINGER_SECONDS)

    def finish(self) -> None:
        """For a CPU, once it has written the batch's replies."""
        library.afm_signal(self._loop, pointer(self._memory.address), 1)

    def history(self) -> list[Any]:
        """The latest frames that were answered, oldest first. The next call overwrites them."""
        return list(self._history[0 : library.afm_history(self._loop, self._history)])

    def visits(self) -> list[Any]:
        """Those that have ended since the previous call. The next one overwrites them."""
        return list(self._visits[0 : library.afm_visits(self._loop, self._visits)])
