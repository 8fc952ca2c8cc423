"""Times a model's real kernels on a few layers of made-up weights."""

import math
import statistics
import timeit
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from afmesh.kernels import fp8
from afmesh.kernels.reference import Kernels
from afmesh.kernels.rows import routed_buffers
from afmesh.kernels.types import PAGE, LongChunk, PagedBatch, Routed, Sampling
from afmesh.models.decoder import Decoder, Pausing
from afmesh.models.ffn import FfnShard
from afmesh.models.kv_cache import KvCache
from afmesh.models.weights import DummyWeights, Part
from afmesh.planner.deployment.batch_times import LayerSlice
from afmesh.planner.hardware.timings import Curve, KernelTimes, experts_touched
from afmesh.planner.workload import Workload
from afmesh.spec.footprint import shard_bytes
from afmesh.spec.model import DTYPE_BYTES, ModelSpec, value_bytes
from afmesh.spec.pools import CacheBytes, Pools, pages_for
from afmesh.spec.rows import RowFormat
from afmesh.spec.shards import Layout, Shard
from afmesh.spec.sizes import MAX_ROWS
from afmesh.transport import cuda
from afmesh.worker.graphs import GraphPool

_SEQUENCES = (1, 4, 16, 32, 64, 128, 256, 512)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
_FEW_TOKENS = (1, 2, 4, 8)  # each expert has about one row, but a single token has quicker kernels
_CHUNKS = (32, 128, 512, 2048)
_MAX_LAYERS = 12
_CPU_BYTES = 512 << 20
_SLOW_SECONDS = 0.25  # no larger size is timed once a pass takes this long
_SAMPLES = 5
_REPLAYS = 8


def seconds(work: Callable[[], object], device: torch.device, before: Callable[[], object] = lambda: None) -> float:
    """The median. On a GPU the work is replayed as a graph, as it is in decode. On a CPU `before` precedes each run."""
    work()
    if device.type != "cuda":
        return statistics.median(timeit.repeat(work, before, number=1, repeat=_SAMPLES))

    def capture() -> None:
        work()

    pool, stream = GraphPool(), torch.cuda.current_stream()
    graph = pool.capture(capture)

    def replay() -> None:
        for _ in range(_REPLAYS):
            cuda.launch(graph, stream.cuda_stream)
        stream.synchronize()

    return statistics.median(timeit.repeat(replay, number=1, repeat=_SAMPLES)) / _REPLAYS


class _NoFfn:
    """An `FfnPort` that hands every token back."""

    copies = 1

    def __init__(self, buffers: Routed) -> None:
        self._buffers = buffers

    def outbox(self, layer: int, tokens: int) -> Routed:
        return self._buffers.first(tokens)

    def exchange(self, layer: int, routed: Routed, count: Tensor) -> Pausing[Tensor]:
        yield from ()
        return routed.hidden


class _Bfloat16Values(DummyWeights):
    """As a bfloat16 checkpoint's are in any dtype. A CPU keeps such matrices in half the bytes."""

    def read(self, name: str, shape: tuple[int, ...], *part: Part, dtype: torch.dtype | None = None) -> Tensor:
        values = super().read(name, shape, *part, dtype=dtype)
        return values.bfloat16().to(values.dtype)


class _Attention(NamedTuple):
    """As in `KernelTimes`, but for `layer`, which still has its gaps."""

    layer: dict[int, float]
    cache: Curve
    head: Curve
    prefill: Curve
    chunk: Curve


class KernelProbe:
    def __init__(self, work: Workload, device: torch.device, kernels: Kernels) -> None:
        self._work = work
        self._device = device
        self._kernels = kernels
        weights = _Bfloat16Values if work.spec.checkpoint_dtype == "bfloat16" else DummyWeights
        self._weights = weights(getattr(torch, work.dtype), device, like=work.spec)
        self._spec = work.spec.as_held(kernels.keeps_fp8, kernels.keeps_packed)
        self._weight_bytes = value_bytes(self._spec.usual_formats.mixer, work.dtype)
        # For each part: far more than the device's caches hold, so that no pass finds its bytes in them.
        self._budget = min(torch.cuda.mem_get_info()[0] // 8, 6 << 30) if device.type == "cuda" else _CPU_BYTES
        # A step reads the whole model between two uses of a matrix, but a large cache could hold these few layers.
        whole = self._spec.attention_bytes(work.dtype) + shard_bytes(
            self._spec, Layout.of(self._spec).shards[0], work.dtype
        )
        self._evict = torch.ones(0 if device.type == "cuda" else min(whole, _CPU_BYTES) // 4).sum

    def measure(self) -> KernelTimes:
        spec, nothing = self._spec, Curve((1.0,), (0.0,))
        mlps = {sparse: self._mlp(sparse) for sparse, _ in self._work.layer_kinds}
        sparse = True in mlps
        main, batch_gaps = mlps[sparse]
        # An FFN batch of one row shows how fast this device reads weights. Attention's time beyond that is gaps.
        seconds_per_weight = main(1) / (3 * spec.hidden_size * (spec.expert_width if sparse else spec.dense_width))
        layer, cache, head, prefill, chunk = self._attention()
        layer_gaps = max(min(layer.values()) - seconds_per_weight * spec.projection_parameters, 0.0)
        return KernelTimes(
            layer=_curve((size, taken - layer_gaps) for size, taken in layer.items()),
            cache=cache,
            head=head,
            expert=main if sparse else nothing,
            dense=mlps[False][0] if False in mlps else nothing,
            layer_gaps=layer_gaps,
            batch_gaps=batch_gaps,
            prefill=prefill,
            chunk=chunk,
        )

    def _truncate(self, spec: ModelSpec, layer_bytes: int, sparse: bool) -> ModelSpec:
        """As many layers with one kind of FFN as the budget holds. The mixers' pattern is repeated whole."""
        own = spec.mixers
        period = next(size for size in range(1, len(own) + 1) if own[size:] == own[: len(own) - size])
        layers = min(self._budget // layer_bytes, _MAX_LAYERS, self._spec.layers)
        mixers = own[: min(period, max(_MAX_LAYERS, own.index(spec.attention) + 1))] * max(layers // period, 1)
        return replace(spec, mixers=mixers, sparse_layers=tuple(range(len(mixers) * sparse)))

    def _sweep(self, sizes: Iterable[int], work: Callable[[int], Callable[[], object]]) -> dict[int, float]:
        found: dict[int, float] = {}
        for size in sizes:
            found[size] = seconds(work(size), self._device, self._evict)
            if found[size] > _SLOW_SECONDS and len(found) > 2:
                break
        return found

    def _attention(self) -> _Attention:
        work, whole, device = self._work, self._spec, self._device
        vocab_size = min(whole.vocab_size, self._budget // (whole.hidden_size * DTYPE_BYTES[work.dtype]))
        layer_bytes = max(
            int(whole.projection_parameters * self._weight_bytes), self._budget // 8 * (device.type == "cuda")
        )
        spec = self._truncate(replace(whole, vocab_size=vocab_size), layer_bytes, bool(whole.sparse_layers))
        decoder = Decoder(spec, self._weights, self._kernels)
        costs = CacheBytes.of(spec, work.kv_dtype)
        states = min(max(self._budget // costs.bounded, 4), _SEQUENCES[-1]) if costs.recurrent else 0
        pool_pages = max(self._budget // (costs.page + (not states) * costs.bounded), _SEQUENCES[-1])
        pages = min(pages_for(work.context), pool_pages // 4)  # of one sequence
        pool_pages = min(pool_pages, pages * _SEQUENCES[-1])
        room = min(max(pages * PAGE, 2 * _CHUNKS[-1]), pool_pages * PAGE)  # for a prompt
        cache = KvCache.allocate(spec, Pools(pool_pages, states or pool_pages), room, work.kv_dtype, device)
        for stored in chain(*cache.layers):
            stored.copy_(torch.randn(stored.shape, device=device).clamp_(-fp8.LARGEST, fp8.LARGEST))
        port = _NoFfn(routed_buffers(work.row, _CHUNKS[-1], device))

        def layers(own_pages: int, sequences: int) -> Callable[[], object]:
            tokens = torch.randint(vocab_size, (sequences,), dtype=torch.int32, device=device)
            batch = _decodes(sequences, own_pages, pool_pages, device)
            return lambda: list(decoder.forward(tokens, batch, cache, port))

        def chunk(before: int, size: int) -> Callable[[], object]:
            tokens = torch.randint(vocab_size, (size,), dtype=torch.int32, device=device)
            batch = _chunk(size, pages_for(before + size), pool_pages, device)
            if spec.expands(size, length := int(batch.lengths)):
                batch = replace(batch, long_chunks=(LongChunk(size, length, 0),))
            return lambda: list(decoder.forward(tokens, batch, cache, port))

        def head(sequences: int) -> Callable[[], object]:
            hidden = torch.randn((sequences, spec.hidden_size), dtype=self._weights.dtype, device=device)
            floats, integers = (torch.zeros(sequences, dtype=t, device=device) for t in (torch.float32, torch.int32))
            greedy, out = Sampling(floats, floats + 1, floats, integers, integers, integers), integers.clone()
            return lambda: self._kernels.sample(decoder.logits(hidden), greedy, out)

        short = self._sweep([size for size in _SEQUENCES if size <= (states or size)], partial(layers, 1))
        long = self._sweep([size for size in short if size * pages <= pool_pages], partial(layers, pages))
        added = [(size * pages * PAGE, (taken - short[size]) / spec.layers) for size, taken in long.items()]
        heads = self._sweep(_SEQUENCES, head)
        early = self._sweep([size for size in _CHUNKS if 2 * size <= room], partial(chunk, 0))
        size = max(own for own in early if own <= _SEQUENCES[-1])
        before = min(max(work.context, 2 * size), room - size) // PAGE * PAGE
        pair = max(seconds(chunk(before, size), device, self._evict) - early[size], 0.0) / (size * before)
        chunks = [(own, (taken - short[1] - pair * own**2 / 2) / spec.layers) for own, taken in early.items()]
        return _Attention(
            {size: taken / spec.layers for size, taken in short.items()},
            _curve([(1, 0.0), *added]),
            _curve((size, taken * whole.vocab_size / vocab_size) for size, taken in heads.items()),
            _curve([(1, 0.0), (before, pair * before / spec.layers)]),
            _curve([(1, 0.0), *chunks]),
        )

    def _mlp(self, sparse: bool) -> tuple[Curve, float]:
        """One expert or dense MLP by its rows, and the gaps of a batch. The shared expert runs as the others do."""
        spec, shard = self._shard(sparse)
        held, weights = LayerSlice.of(spec, shard, sparse), FfnShard(spec, shard, self._weights, self._kernels)
        experts, row = max(held.experts, 1), RowFormat.of(spec, self._work.dtype)
        local_top_k = max(round(spec.top_k * experts / spec.experts), 1) if sparse else 1  # a row's choices here

        def batch(choices: int, rows: int) -> Callable[[], object]:
            frames = [routed_buffers(row, rows, self._device) for _ in shard.layers]
            for routed in frames:
                routed.hidden.normal_()
                routed.weights.fill_(1.0)
                routed.experts.fill_(-1)
                routed.experts[:, :choices] = torch.rand((rows, experts), device=self._device).topk(choices).indices
            return lambda: [weights.forward(layer, routed) for layer, routed in enumerate(frames)]

        # With no expert chosen, all that is left is gaps. A dense MLP has no such case, and is one product.
        gaps = seconds(batch(0, 1), self._device, self._evict) / spec.layers if sparse else 0.0
        batches = (math.ceil(rows * experts / local_top_k) for rows in _ROWS)  # that give each expert that many rows
        sizes = sorted({*_FEW_TOKENS, *(size for size in batches if size <= MAX_ROWS)})
        points = []
        for rows, taken in self._sweep(sizes, partial(batch, local_top_k)).items():
            touched = experts_touched(experts, rows, rows * local_top_k)
            points.append((rows * local_top_k / touched, max(taken / spec.layers - gaps, 0.0) / touched / held.width))
        return _curve(points), gaps

    def _shard(self, sparse: bool) -> tuple[ModelSpec, Shard]:
        """The largest shard of which the budget holds two layers."""
        one = replace(self._spec, mixers=(self._spec.attention,), sparse_layers=(0,) * sparse, shared_width=0)
        parts = -(-2 * shard_bytes(one, Layout.of(one).shards[0], self._work.dtype) // self._budget)
        ep, tp = (min(parts, one.experts), 1) if sparse else (1, parts)
        spec = self._truncate(one, shard_bytes(one, Layout.of(one, ep, tp).shards[-1], self._work.dtype), sparse)
        return spec, Layout.of(spec, ep, tp).shards[-1]


def _decodes(sequences: int, pages: int, pool_pages: int, device: torch.device) -> PagedBatch:
    """Sequences that are about to fill the last of their `pages`, which lie scattered."""
    own = torch.randperm(pool_pages, device=device, dtype=torch.int32)[: sequences * pages]
    starts = torch.arange(sequences + 1, dtype=torch.int32, device=device)
    lengths = torch.full_like(starts[1:], pages * PAGE)
    slots = own[pages - 1 :: pages] * PAGE + PAGE - 1
    tables, states = (starts, lengths, firsts := starts[:-1] * pages, own), starts[:-1, None].repeat(1, 2)
    return PagedBatch(
        starts[-1:].clone(), lengths - 1, slots, starts[:-1], *tables, sequences, 0, slots, firsts, states
    )


def _chunk(tokens: int, pages: int, pool_pages: int, device: torch.device) -> PagedBatch:
    """The last tokens of a prompt that fills its `pages`."""
    own = torch.randperm(pool_pages, device=device, dtype=torch.int32)[:pages]
    positions = torch.arange(pages * PAGE - tokens, pages * PAGE, dtype=torch.int32, device=device)
    starts = torch.tensor([0, tokens], dtype=torch.int32, device=device)
    slots, first = own[positions // PAGE] * PAGE + positions % PAGE, starts[:1]
    tables = torch.zeros_like(slots), starts, positions[-1:] + 1, first, own
    return PagedBatch(starts[1:].clone(), positions, slots, *tables, 0, 1, slots, first, first[:, None].repeat(1, 2))


def _curve(points: Iterable[tuple[float, float]]) -> Curve:
    """Noise can make a small difference negative."""
    sizes, times = zip(*sorted(dict(points).items()), strict=True)
    return Curve(tuple(map(float, sizes)), tuple(max(taken, 0.0) for taken in times))
