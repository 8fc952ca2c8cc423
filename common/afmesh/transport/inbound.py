"""An FFN worker's sidecar. The loop launches each batch's graph, and hands Python those that have none."""

import ctypes
import logging
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from afmesh.spec.rows import RowFormat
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
        super().__init__(row, net_devices, on_gpu, work_fd)
        self._memory = HostMemory(ctypes.sizeof(native.Batch), on_gpu)
        self.batch = native.Batch.from_buffer(self._memory.bytes)
        self.done_address = self._memory.device_address  # of the word that a batch's last kernel raises
        self._spins = False

    def start(self, layers: range, graphs: Graphs) -> None:
        """Call it again for another shard, once every link is given up and no batch runs."""
        handles = (ctypes.c_void_p * len(graphs.handles))(*graphs.handles)
        rows = (ctypes.c_int32 * len(graphs.rows))(*graphs.rows)
        shard = {
            "first_layer": layers.start, "layers": len(layers), "stream": graphs.stream, "device_table": graphs.table,
            "graphs": ctypes.addressof(handles), "graph_rows": ctypes.addressof(rows), "sizes": len(rows),
        }  # fmt: skip
        if self not in self._running:
            self._start(batch=self._memory.address, **shard)
        elif not library.afm_reload(self._loop, ctypes.byref(native.Setup(**shard))):
            raise RuntimeError("the loop was given another shard while it served one")
        self._in_use = handles, rows

    def replace_graphs(self, given: Sequence[int]) -> None:
        """At any time. Keep the former ones until the device has passed this point."""
        handles = (ctypes.c_void_p * len(given))(*given)
        library.afm_replace_graphs(self._loop, handles)
        self._in_use = handles, self._in_use[1]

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
        self._spins = spins
        library.afm_spin(self._loop, spins)

    def linger(self) -> None:
        """If they do, waits a little for the next batch."""
        if self._spins:
            native.await_batch(self._memory.address, _LINGER_SECONDS)

    def finish(self) -> None:
        """For a CPU, once it has written the batch's replies."""
        library.afm_signal(self._loop, self._memory.address, 1)

    def totals(self) -> Any:
        library.afm_totals(self._loop, ctypes.byref(totals := native.Totals()))
        return totals

    def history(self) -> NDArray[Any]:
        """The latest frames that were answered, oldest first, with the fields of `native.PastFrame`."""
        frames = np.zeros(native.FRAMES_KEPT, native.PastFrame)
        return frames[: library.afm_history(self._loop, frames.ctypes.data)]

    def visits(self) -> list[Any]:
        visits = (native.Visit * native.VISITS_KEPT)()
        return list(visits[: library.afm_visits(self._loop, visits)])
