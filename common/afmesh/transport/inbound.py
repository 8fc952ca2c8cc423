"""An FFN worker's sidecar. The loop launches each batch's graph, and hands Python those that have none."""

import ctypes
import logging
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from afmesh.spec.rows import RowFormat
from afmesh.spec.sizes import FRAMES_KEPT
from afmesh.transport import cuda, native
from afmesh.transport.native import library
from afmesh.transport.sidecar import Link, LinkFailed, Sidecar
from afmesh.transport.slots import HostMemory, Slots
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
        self._memory = HostMemory(ctypes.sizeof(native.Batch), on_gpu)
        self.batch = native.Batch.from_buffer(self._memory.bytes)
        self.done_address = self._memory.device_address  # of the word that a batch's last kernel raises
        super().__init__(row, net_devices, on_gpu, work_fd, batch=self._memory.address)

    def start(self, layers: range, graphs: Graphs) -> None:
        """Call it again for another shard, once every link is retired and no batch runs."""
        if self.status().running or not all(link.retired for link in self._links):
            raise RuntimeError("the loop was given another shard while it served one")
        ctypes.memset(self.batch.table, 0, ctypes.sizeof(self.batch.table))  # as the new table on the device is
        self.replace_graphs(graphs.handles)
        self._configure(
            first_layer=layers.start, layers=len(layers), stream=graphs.stream, device_table=graphs.table,
            graph_rows=np.array(graphs.rows, np.int32), sizes=len(graphs.rows),
        )  # fmt: skip

    def replace_graphs(self, handles: Sequence[int]) -> None:
        """At any time. Keep the former ones until the device has passed this point."""
        self._configure(graphs=np.array(handles, np.uint64))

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
            native.await_batch(self._memory.address, _LINGER_SECONDS)

    def finish(self) -> None:
        """For a CPU, once it has written the batch's replies."""
        library.afm_signal(self._loop, self._memory.address, 1)

    def history(self) -> NDArray[Any]:
        """The latest frames that were answered, oldest first, with the fields of `native.PastFrame`."""
        frames = np.zeros(FRAMES_KEPT, native.PastFrame)
        return frames[: library.afm_history(self._loop, frames.ctypes.data)]

    def visits(self) -> list[Any]:
        visits = (native.Visit * native.VISITS_KEPT)()
        return list(visits[: library.afm_visits(self._loop, visits)])
