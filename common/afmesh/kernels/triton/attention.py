"""Causal attention over the paged KV cache, for decode and prefill alike.

A program takes the query heads that share one KV head, for a few tokens, so the cache is read once for them all.
Decode has too few such programs to fill the GPU, so it splits each context and merges the parts afterwards.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.triton import hopper, tiles
from afmesh.kernels.triton.chaining import chained, follow
from afmesh.kernels.triton.chunks import spans_of
from afmesh.kernels.triton.contexts import LOG2_E, Context, Lists, Sizes, find_work
from afmesh.kernels.triton.gpu import GPU
from afmesh.kernels.types import PagedBatch

_MAX_SPLITS = 32


@chained
@triton.jit(do_not_specialize=["spans", "splits", "kv_heads"])
def _attend(
    q: tl.tensor, q_stride: int, keys: tl.tensor, values: tl.tensor, more_keys: tl.tensor, head_stride: tl.int64,
    out: tl.tensor, log_sums: tl.tensor, lists: Lists, sinks: tl.tensor, scale: float,
    spans: int, splits: int, kv_heads: int, S: Sizes,
) -> None:  # fmt: skip
    BLOCK_D: tl.constexpr = max(triton.next_power_of_2(S.dim), 32)
    BLOCK_V: tl.constexpr = max(triton.next_power_of_2(S.value_dim), 32)
    BLOCK_MORE: tl.constexpr = max(triton.next_power_of_2(S.more), 32)
    # Widening the cache costs more than reading it. So 16-bit queries meet FP8 keys as the sum of two FP8 parts,
    # and values become float16, which takes one instruction where bfloat16 takes several.
    NARROW: tl.constexpr = keys.dtype.element_ty.is_fp8() and not q.dtype.element_ty.is_fp32()
    WORKING: tl.constexpr = tl.float16 if NARROW else q.dtype.element_ty
    follow()
    work = find_work(lists, spans, splits, kv_heads, S)
    if work.rows == 0:
        return

    row = work.first + tl.arange(0, S.rows)
    token = (work.start + row // S.group).to(tl.int64)
    head = work.kv_head * S.group + row % S.group
    position, wanted = work.before + row // S.group, (row < work.rows)[:, None]
    column, value, more = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_V)[None, :], tl.arange(0, BLOCK_MORE)
    q += (token * q_stride + head * (S.dim + S.more))[:, None]
    queries = tl.load(q + column, wanted & (column < S.dim), 0.0)
    if NARROW:
        size = tl.maximum(tl.max(tl.abs(queries), 1).to(tl.float32), 1e-10)[:, None] / 448
        stretched = queries.to(tl.float32) / size
        coarse = stretched.to(tl.float8e4nv)
        fine = (stretched - coarse.to(tl.float32)).to(tl.float8e4nv)
    if S.more:
        more_queries = tl.load(q + S.dim + more[None, :], wanted & (more < S.more)[None, :], 0.0).to(WORKING)
    own_head = work.kv_head.to(tl.int64) * head_stride

    peak = tl.full((S.rows,), -1e30, tl.float32)
    total = tl.zeros((S.rows,), tl.float32)
    if sinks is not None:
        peak = tl.where(work.split == 0, tl.load(sinks + head) * LOG2_E, peak)
        total = tl.where(work.split == 0, 1.0, total)
    acc = tl.zeros((S.rows, BLOCK_V), tl.float32)
    for begin in range(work.begin, work.end, S.columns):
        at = begin + tl.arange(0, S.columns)
        page, filled = tl.load(work.pages + at // S.page, at < work.end, 0).to(tl.int64), (at < work.end)[:, None]
        # Not slot * stride, for which Triton 3.6 takes every row to be as well aligned as a page.
        rows = (page * (S.page * S.stride) + at % S.page * S.stride)[:, None]
        k = tl.load(keys + own_head + rows + column, filled & (column < S.dim), 0.0)
        v = k if values is None else tl.load(values + own_head + rows + value, filled & (value < S.value_dim), 0.0)
        if NARROW:
            scores = tl.dot(coarse, tl.trans(k), tl.dot(fine, tl.trans(k))) * (size * scale)
        else:
            scores = tl.dot(queries, tl.trans(k.to(WORKING)), input_precision="ieee") * scale
        if S.more:
            rest = more_keys + (page * (S.page * S.more_stride) + at % S.page * S.more_stride)[:, None] + more[None, :]
            rest = tl.load(rest, filled & (more < S.more)[None, :], 0.0).to(WORKING)
            scores += tl.dot(more_queries, tl.trans(rest), input_precision="ieee") * scale
        seen = at[None, :] <= position[:, None]
        if S.window:
            seen &= at[None, :] > position[:, None] - S.window
        scores = tl.where(seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        odds = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(odds, 1)
        acc = tl.dot(odds.to(WORKING), v.to(WORKING), acc * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1e-30)  # a split past the end of a short context saw nothing
    target = (token * S.heads + head) * splits + work.split
    tl.store(out + target[:, None] * S.value_dim + value, acc / total[:, None], wanted & (value < S.value_dim))
    if log_sums is not None:
        tl.store(log_sums + target, peak + tl.log2(total), row < work.rows)


@chained
@triton.jit(do_not_specialize=["rows", "splits"])
def _merge(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, rows: int, splits: int,
    DIM: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    row = (tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)).to(tl.int64)[:, None, None]
    split = tl.arange(0, BLOCK_S)[None, :, None]
    column = tl.arange(0, BLOCK_D)[None, None, :]
    part = tl.minimum(row, rows - 1) * splits + split
    values = tl.load(parts + part * DIM + column, (split < splits) & (column < DIM), 0.0).to(tl.float32)
    log_sum = tl.load(log_sums + part, split < splits, -float("inf"))
    shares = tl.exp2(log_sum - tl.max(log_sum, 1, keep_dims=True))
    merged = tl.sum(values * shares, 1, keep_dims=True) / tl.sum(shares, 1, keep_dims=True)
    tl.store(out + row * DIM + column, merged, (row < rows) & (column < DIM))


def attend(
    q: Tensor, cache: Tensor, batch: PagedBatch, scale: float, value_dim: int, sinks: Tensor | None = None
) -> Tensor:
    out = q.new_empty((*q.shape[:2], value_dim))
    _attend_to(q, Context.of_cache(cache, value_dim), batch, scale, sinks, out)
    return out


def attend_expanded(
    q: Tensor, expanded: Tensor, rotary_keys: Tensor, batch: PagedBatch, scale: float, out: Tensor
) -> None:
    dim = q.shape[2] - rotary_keys.shape[1]
    _attend_to(q, Context(expanded[..., :dim], expanded[..., dim:], rotary_keys[None]), batch, scale, None, out)


def _attend_to(q: Tensor, context: Context, batch: PagedBatch, scale: float, sinks: Tensor | None, out: Tensor) -> None:
    (_, heads, width), (keys, _, more_keys) = q.shape, context
    kv_heads, _, dim = keys.shape
    group, value = heads // kv_heads, out.shape[2]
    strides = keys.stride(1), 0 if more_keys is None else more_keys.stride(1), out.stride(0) // value
    lists = Lists(batch.count, batch.owners, batch.starts, batch.lengths, batch.page_starts, batch.pages)
    # Beside prompts a graph's count is a loose bound. Spare programs end at once, but too few splits cost dearly.
    likely = min(batch.decodes, max(batch.decodes // 8, 8)) if batch.prefills else batch.decodes

    def choose(decode: bool) -> tuple[chained, tiles.Tile, Sizes]:
        sizes = Sizes(decode, batch.window, batch.page, group, dim, width - dim, value, *strides)
        kernel, tile = hopper.for_attention(q, context, sizes) or (
            _attend,
            tiles.attention_tile(q, context, sizes, likely),
        )
        return kernel, tile, Sizes(*map(tl.constexpr, sizes._replace(rows=tile.rows, columns=tile.columns)))

    def launch(programs: int, spans: int, splits: int, into: Tensor, log_sums: Tensor | None) -> None:
        kernel[(programs,)](
            q, q.stride(0), *context, keys.stride(0), into, log_sums, lists, sinks, scale * LOG2_E.value,
            spans, splits, kv_heads, sizes, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    if batch.decodes:
        kernel, tile, sizes = choose(decode=True)
        each = kv_heads * triton.cdiv(group, tile.rows)
        most = min(triton.cdiv(batch.window, 2 * tile.columns) or _MAX_SPLITS, _MAX_SPLITS)
        programs, splits = batch.decodes * each, min(max(tile.depth * GPU.processors // (likely * each), 1), most)
        if splits == 1:
            launch(programs, 0, 1, out, None)
        else:
            parts = q.new_empty((batch.decodes * heads, splits, value))
            log_sums = q.new_empty(parts.shape[:2], dtype=torch.float32)
            launch(programs * splits, 0, splits, parts, log_sums)
            block_r, block_s = (8, 2) if splits == 2 else (4, 4) if splits <= 4 else (1, _MAX_SPLITS)
            _merge[(triton.cdiv(len(parts), block_r),)](
                parts, log_sums, out, len(parts), splits, value, block_r, block_s, triton.next_power_of_2(value)
            )
    if batch.prefills:  # second, as in a padded batch the merge writes over prompts' rows
        kernel, tile, sizes = choose(decode=False)
        spans = spans_of(batch, group, tile.rows)
        launch((spans + batch.prefills) * kv_heads, spans, 1, out, None)
