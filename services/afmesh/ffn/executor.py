"""Runs the loop's batches: gathers their frames, applies the shard, and writes each sender's reply."""

import ctypes
import functools
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from afmesh.kernels.rows import decode_fp8, routed_buffers, view_rows
from afmesh.kernels.types import Routed
from afmesh.models.ffn import FfnShard
from afmesh.models.ffn_layer import FfnLayer
from afmesh.spec.rows import RowFormat
from afmesh.spec.sizes import MAX_CAPACITY, MAX_FRAMES, MAX_ROWS
from afmesh.transport.inbound import Graphs, Inbound
from afmesh.transport.slots import HostMemory
from afmesh.worker.graphs import GraphPool

if TYPE_CHECKING:  # which needs Triton
    from afmesh.ffn.streaming import Streamer

log = logging.getLogger(__name__)

_GRAPH_ROWS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, MAX_ROWS)


def _copy(target: int, source: int, size: int) -> None:
    """A prompt's megabytes are copied by all threads."""
    if size < 1 << 20:
        ctypes.memmove(target, source, size)
    else:
        into, out_of = ((ctypes.c_char * size).from_address(address) for address in (target, source))
        torch.frombuffer(into, dtype=torch.uint8).copy_(torch.frombuffer(out_of, dtype=torch.uint8))


class HostExecutor:
    """Starts the loop. Calls few torch operators: each starts cold, as the weights have swept the caches."""

    def __init__(self, shard: FfnShard, sidecar: Inbound, streamer: "Streamer | None" = None) -> None:
        self._shard = shard
        self.streamer = streamer
        self._sidecar = sidecar
        self._row = row = sidecar.row
        self._sizes = row.bytes, row.reply_bytes
        # Only the pages that are used count.
        self._memory, self._replies = (HostMemory(MAX_CAPACITY * size, for_gpu=False) for size in self._sizes)
        self._gathered = view_rows(row, torch.frombuffer(self._memory.bytes, dtype=torch.uint8))
        self._rows = self._gathered._replace(experts=torch.empty((MAX_CAPACITY, row.top_k), dtype=torch.int32))
        self._out = torch.frombuffer(self._replies.bytes, dtype=shard.dtype).view(-1, row.width)
        self._cut = functools.lru_cache(64)(self._first)
        self._table = np.asarray(sidecar.table)
        self._layers = {index: self._bind(layer) for index, layer in shard.layers.items()}
        sidecar.start(shard.shard.layers, Graphs())

    def _bind(self, layer: FfnLayer) -> tuple[NDArray[np.int32], Callable[[int], None] | None]:
        return layer.places.numpy(), None if self._row.fp8 else layer.bind(self._rows, self._out)

    def prepare(self, index: int, layer: FfnLayer) -> Callable[[], None]:
        """Any one thread may do this while batches run. Returns what puts the layer to use, on the engine thread."""
        if self.streamer:
            self.streamer.prepare(layer)

        def use() -> None:
            self._shard.replace(index, layer)
            self._layers[index] = self._bind(layer)

        return use

    def free_replaced(self) -> None:
        if self.streamer:
            self.streamer.close(but=self._shard.layers.values())
        self._shard.free_replaced()

    def _first(self, rows: int) -> tuple[Routed, NDArray[np.uint32], NDArray[np.int32]]:
        """The batch, the experts as its senders named them, and the batch's own."""
        routed = self._rows.first(rows)
        return routed, self._gathered.experts[:rows].numpy().view(np.uint32), routed.experts.numpy()

    def run(self) -> None:
        batch, (row_bytes, reply_bytes) = self._sidecar.batch, self._sizes
        frames, target = self._table[: batch.frames].tolist(), self._memory.address
        for rows, frame, _ in frames:
            _copy(target, frame, rows * row_bytes)
            target += rows * row_bytes
        (routed, named, local), (places, bound) = self._cut(batch.rows), self._layers[batch.layer]
        places.take(named, out=local, mode="clip")
        streamer = self.streamer if self.streamer and self.streamer.is_quicker(batch.layer, local) else None
        if bound and not streamer:
            bound(batch.rows)
            source = self._replies.address
        else:
            if self._row.fp8:
                routed = routed._replace(hidden=decode_fp8(self._row, routed.hidden))
            out = (streamer or self._shard).forward(batch.layer, routed).contiguous()
            source = out.data_ptr()
            assert out.nbytes == batch.rows * reply_bytes
        for rows, _, reply in frames:
            _copy(reply, source, rows * reply_bytes)
            source += rows * reply_bytes
        self._sidecar.finish()


def _compute(layer: FfnLayer, row: RowFormat, table: Tensor, routed: Routed) -> None:
    from afmesh.kernels.triton import frames

    targets = torch.empty(len(routed.hidden), dtype=torch.int64, device=table.device)
    frames.gather(table, layer.places, row, routed, targets)
    frames.scatter(layer.parts(routed), routed.experts, targets)


def _empty_table(device: torch.device) -> Tensor:
    return torch.zeros((MAX_FRAMES, 3), dtype=torch.int64, device=device)


def compile_layer(layer: FfnLayer, row: RowFormat) -> None:
    """Runs every size on no frames, and waits for that. It shares nothing with batches, so it may come between them."""
    inputs, table = routed_buffers(row, MAX_ROWS, layer.places.device), _empty_table(layer.places.device)
    for rows in _GRAPH_ROWS:
        _compute(layer, row, table, inputs.first(rows))
    torch.cuda.current_stream().synchronize()


class DeviceExecutor:
    """Captures a graph for each layer and size, and starts the loop with them. `run` is for batches that have none."""

    def __init__(self, shard: FfnShard, sidecar: Inbound, graphs: bool) -> None:
        from afmesh.kernels.triton import frames

        self._kernels = frames
        self._shard = shard
        self._sidecar = sidecar
        self._table = _empty_table(shard.device)
        self._inputs = routed_buffers(sidecar.row, MAX_ROWS, shard.device)
        self._pool = GraphPool()
        self._stream = torch.cuda.current_stream()
        self._capturing = torch.cuda.Stream()  # always the same, since graphs share memory only within a stream
        self._sizes = _GRAPH_ROWS if graphs else ()
        self._replaced: list[int] = []

        start = time.monotonic()
        torch.cuda.current_blas_handle()  # a dense MLP may come later, and no capture can make this thread's
        for layer in {layer.shape: layer for layer in shard.layers.values()}.values():
            compile_layer(layer, self._sidecar.row)
            self._launch(layer, 1)  # with an empty table, no expert runs and no reply is written
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self._graphs = {index: self._capture(layer) for index, layer in shard.layers.items()}
        handles = self._handles()
        log.info("captured %d CUDA graphs in %.1f s", len(handles), time.monotonic() - start)
        sidecar.start(
            shard.shard.layers, Graphs(self._stream.cuda_stream, self._table.data_ptr(), self._sizes, handles)
        )

    def _handles(self) -> list[int]:
        return [handle for own in self._graphs.values() for handle in own]

    def _capture(self, layer: FfnLayer) -> list[int]:
        """The largest first, so that the others fit in its memory."""
        with torch.cuda.stream(self._capturing):
            return [self._pool.capture(functools.partial(self._launch, layer, n)) for n in self._sizes[::-1]][::-1]

    def _launch(self, layer: FfnLayer, rows: int) -> None:
        row, device = self._sidecar.row, self._shard.device
        routed = self._inputs.first(rows) if rows <= MAX_ROWS else routed_buffers(row, rows, device)
        _compute(layer, row, self._table, routed)
        self._kernels.answer(self._sidecar.done_address, on_gpu=True)

    def run(self) -> None:
        self._launch(self._shard.layers[self._sidecar.batch.layer], self._sidecar.batch.rows)

    def prepare(self, index: int, layer: FfnLayer) -> Callable[[], None]:
        """Any one thread may do this while batches run. Returns what puts the layer to use, on the engine thread."""
        compile_layer(layer, self._sidecar.row)  # after which its weights have arrived, too

        def use() -> None:
            graphs = self._capture(layer)  # here, as links are opened and freed on this thread, which would break it
            self._shard.replace(index, layer)
            self._replaced += self._graphs[index]
            self._graphs[index] = graphs
            self._sidecar.replace_graphs(self._handles())

        return use

    def free_replaced(self) -> None:
        self._stream.record_event().synchronize()
        self._pool.release(self._replaced)
        self._replaced = []
        self._shard.free_replaced()
        torch.cuda.empty_cache()  # a worker that shares the GPU may be about to take these experts
