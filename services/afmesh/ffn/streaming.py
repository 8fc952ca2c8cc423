"""Takes a CPU worker's large batches through a GPU, which fetches each expert from the CPU's memory as it needs it.

The bus is slower than that memory, but a CPU's arithmetic is slower still once each expert has many tokens.
"""

import bisect
import functools
import logging
import math
import threading
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from afmesh.kernels.triton import panels
from afmesh.kernels.triton.kernels import TritonKernels
from afmesh.kernels.types import ExpertForm, Panels, Routed
from afmesh.models.ffn import FfnShard
from afmesh.models.ffn_layer import FfnLayer, Stack
from afmesh.runtime.errors import StartupError
from afmesh.spec.model import ModelSpec
from afmesh.spec.sizes import MAX_ROWS, STREAMED_BYTES, STREAMED_ROWS
from afmesh.transport import cuda

log = logging.getLogger(__name__)

_MOST_AT_ONCE = 32  # experts, however small


class _Pinned:
    """Host memory that the device can read, until `close`. Without a GPU, Triton's interpreter reads it as it is."""

    def __init__(self, tensors: Iterable[Tensor], on_gpu: bool) -> None:
        slabs: dict[int, list[Tensor]] = defaultdict(list)
        for tensor in tensors if on_gpu else ():
            slabs[tensor.untyped_storage().data_ptr()].append(tensor)
        self._shifts: list[tuple[int, int]] = []  # where each range begins, and what the device adds to its addresses
        try:
            for _, own in sorted(slabs.items()):
                begin, end = min(piece.data_ptr() for piece in own), max(piece.data_ptr() + len(piece) for piece in own)
                self._shifts.append((begin, cuda.pin(begin, end - begin) - begin))
        except cuda.CudaError:
            self.close()
            raise

    def reach(self, address: int) -> int:
        return (
            address + self._shifts[bisect.bisect(self._shifts, (address, math.inf)) - 1][1] if self._shifts else address
        )

    def close(self) -> None:
        while self._shifts:
            cuda.unpin(self._shifts.pop()[0])


class _Source(NamedTuple):
    stack: Stack
    gate_up: Tensor  # their tables
    down: Tensor


class StreamedLayer:
    """Computes what its layer does. Close it before the layer is freed."""

    def __init__(self, layer: FfnLayer, device: torch.device) -> None:
        self._layer = layer
        self._device = device
        self._kernels = TritonKernels()
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.synchronize()  # which gives a new thread the context
        pairs = [cast(tuple[Panels, Panels], (stack.gate_up, stack.down)) for stack in layer.mlps]
        self._pinned = _Pinned((piece for pair in pairs for own in pair for piece in own.held), device.type == "cuda")
        self._sources = [
            _Source(stack, *(panels.table_of(own, self._pinned.reach) for own in pair))
            for stack, pair in zip(layer.mlps, pairs, strict=True)
        ]

    def close(self) -> None:
        self._pinned.close()

    def forward(self, routed: Routed) -> Tensor:
        if self._layer.is_dense:  # whose choice has no weight
            routed = Routed(routed.hidden, routed.experts[:, :1], torch.ones(len(routed.hidden), 1))
        counts = torch.bincount(routed.experts.flatten() + 1, minlength=len(self._layer.ids) + 1)[1:]
        # Whole blocks of rows, so that the kernels are compiled for one size.
        spare = 0, 0, 0, -len(routed.hidden) % STREAMED_ROWS
        hidden, experts, weights = (self._staged(own).to(self._device) for own in routed)
        there = Routed(F.pad(hidden, spare), F.pad(experts, spare, value=-1), F.pad(weights, spare))
        del hidden
        total, first = torch.zeros_like(there.hidden, dtype=torch.float32), 0
        for source in self._sources:
            self._add_stack(source, first, counts[first:][: len(source.stack.ids)], there, total)
            first += len(source.stack.ids)
        out = self._staged(total[: len(routed.hidden)].to(routed.hidden.dtype))
        self._layer.count(counts)
        return out

    def _staged(self, rows: Tensor) -> Tensor:
        """A copy in pinned memory, which the bus moves eight times as fast as any other."""
        return torch.empty(rows.shape, dtype=rows.dtype, pin_memory=self._device.type == "cuda").copy_(rows)

    def _add_stack(self, source: _Source, first: int, counts: Tensor, routed: Routed, total: Tensor) -> None:
        """Of the experts whose places begin at `first`. Those that have tokens are fetched, a few at a time."""
        device, kernels, (activation, *biases) = self._device, self._kernels, source.stack.form
        matrices = cast(tuple[Panels, Panels], (source.stack.gate_up, source.stack.down))
        few = max(STREAMED_BYTES // sum(own.n * own.k * routed.hidden.itemsize for own in matrices), 1)
        few, used = min(few, _MOST_AT_ONCE), counts.nonzero().flatten()
        # Every copy from the host comes first, since each waits for the kernels before it.
        tables = [own[used].to(device) for own in (source.gate_up, source.down)]
        biases = [None if own is None else own[used].to(device) for own in biases]
        turns = torch.full((len(self._layer.ids) + 1,), -1, dtype=torch.int32)
        turns[first + used] = torch.arange(len(used), dtype=torch.int32)
        chosen = turns.to(device)[routed.experts]
        fetched = [routed.hidden.new_empty((few, own.n, own.k)) for own in matrices]
        load = torch.zeros((2, few), dtype=torch.int64, device=device)
        for begin in range(0, len(used), few):
            for own, table, out in zip(matrices, tables, fetched, strict=True):
                panels.fetch(own, table[begin : begin + few], out)
            form = ExpertForm(activation, *(None if own is None else own[begin : begin + few] for own in biases))
            local = torch.where((chosen >= begin) & (chosen < begin + few), chosen - begin, -1)
            for at in range(0, len(total), STREAMED_ROWS):
                block = Routed(*(own[at : at + STREAMED_ROWS] for own in routed._replace(experts=local)))
                parts = kernels.experts(block, fetched[0], fetched[1], load, form)
                total[at : at + STREAMED_ROWS] += kernels.sum_choices(parts, block.experts)
                del parts  # before the next are made


def _trial(spec: ModelSpec, layer: FfnLayer, rows: int, dtype: torch.dtype) -> Routed:
    """Each token chooses as many of the layer's experts as it can, at random."""
    experts, choices = torch.full((rows, spec.choices), -1, dtype=torch.int32), min(spec.choices, len(layer.ids))
    experts[:, :choices] = torch.rand(rows, len(layer.ids)).topk(choices).indices
    return Routed(torch.randn(rows, spec.hidden_size, dtype=dtype), experts, torch.ones(rows, spec.choices))


def _seconds(forward: Callable[[Routed], Tensor], routed: Routed) -> float:
    return min(timeit.repeat(functools.partial(forward, routed), number=1, repeat=3))


class Streamer:
    """Streams a shard's layers, and knows for which batches that is quicker than the CPU."""

    def __init__(self, shard: FfnShard, device: torch.device) -> None:
        self._shard = shard
        self._device = device
        self._streamed: dict[FfnLayer, StreamedLayer] = {}
        self._turn = threading.Lock()  # the GPU has room for one batch
        self._least: dict[bool, float] = {}  # by whether a layer is dense: each expert's choices, from which it streams
        try:
            for layer in shard.layers.values():
                self.prepare(layer)
            if min(self._least.values(), default=0) == math.inf:
                raise StartupError("the CPU is quicker at every size")
        except BaseException:
            self.close()
            raise

    def prepare(self, layer: FfnLayer) -> None:
        """Before the layer serves. Any one thread may do this."""
        self._streamed[layer] = streamed = StreamedLayer(layer, self._device)
        if not layer.ids:
            return
        with self._turn:
            streamed.forward(_trial(self._shard.spec, layer, 1, self._shard.dtype))  # compiles what is new
            if layer.is_dense not in self._least:
                self._least[layer.is_dense] = self._break_even(layer, streamed)
            layer.forget_counts()

    def _break_even(self, layer: FfnLayer, streamed: StreamedLayer) -> float:
        """Times both ways on ever larger batches, until streaming wins."""
        name, (lower, loss) = "dense MLPs" if layer.is_dense else "experts", (0.0, 0.0)
        for rows in (1 << power for power in range(1, STREAMED_ROWS.bit_length())):
            routed = _trial(self._shard.spec, layer, rows, self._shard.dtype)
            each = int((routed.experts >= 0).sum()) / len(layer.ids)
            if (gain := _seconds(layer.forward, routed) - _seconds(streamed.forward, routed)) > 0:
                least = each - (each - lower) * gain / (gain + loss) if loss else each
                log.info("%s stream through the GPU in batches that give each %.3g tokens or more", name, least)
                return least
            lower, loss = each, -gain
        return math.inf

    def is_quicker(self, index: int, experts: NDArray[np.int32]) -> bool:
        layer = self._shard.layers[index]
        least = self._least.get(layer.is_dense, math.inf) * len(layer.ids)
        return experts.size >= least and int(np.count_nonzero(experts >= 0)) >= least > 0

    def forward(self, index: int, routed: Routed) -> Tensor:
        layer = self._shard.layers[index]
        parts = zip(*(own.split(MAX_ROWS) for own in routed), strict=True)
        outs = [self._stream(layer, Routed(*part)) for part in parts]
        return outs[0] if len(outs) == 1 else torch.cat(outs)

    def _stream(self, layer: FfnLayer, routed: Routed) -> Tensor:
        try:
            with self._turn:
                return self._streamed[layer].forward(routed)
        except torch.OutOfMemoryError:
            log.warning("the GPU has no memory left, so the CPU takes a batch of %d tokens", len(routed.hidden))
            return layer.forward(routed)

    def close(self, but: Iterable[FfnLayer] = ()) -> None:
        for layer in self._streamed.keys() - but:
            self._streamed.pop(layer).close()
