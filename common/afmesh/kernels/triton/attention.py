"""Causal attention over the paged KV cache, for decode and prefill alike.

A program takes the query heads that share one KV head, for a few tokens, so the cache is read once for them all.
Decode has too few such programs to fill the GPU, so it splits each context and merges the parts afterwards.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.triton import tiles
from afmesh.kernels.types import PagedBatch

_MAX_SPLITS = 32
_MAX_SEQUENCES = 65535  # along a grid's second axis. With picked tokens, each is a sequence
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit(do_not_specialize=["first_sequence", "splits"])
def _attend(
    q: tl.tensor, q_stride: int, cache: tl.tensor, head_stride: tl.int64, out: tl.tensor, log_sums: tl.tensor,
    starts: tl.tensor, lengths: tl.tensor, page_starts: tl.tensor, pages: tl.tensor, sinks: tl.tensor,
    scale: float, first_sequence: int, splits: int, WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, MORE: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_MORE: tl.constexpr,
) -> None:  # fmt: skip
    """In a cache of latents, a key is its value and `MORE` further columns."""
    WIDTH: tl.constexpr = DIM + MORE
    # Widening the cache costs more than reading it. So 16-bit queries meet FP8 keys as the sum of two FP8 parts,
    # and values become float16, which takes one instruction where bfloat16 takes several.
    NARROW: tl.constexpr = cache.dtype.element_ty.is_fp8() and not q.dtype.element_ty.is_fp32()
    WORKING: tl.constexpr = tl.float16 if NARROW else q.dtype.element_ty
    # Later tiles see more of the context, so they start first.
    work = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = work % KV_HEADS
    split = work // KV_HEADS % splits
    tile = work // KV_HEADS // splits
    sequence = first_sequence + tl.program_id(1)
    start = tl.load(starts + sequence)
    new = tl.load(starts + sequence + 1) - start
    length = tl.load(lengths + sequence)
    own_pages = pages + tl.load(page_starts + sequence)
    if tile * BLOCK_M >= new * GROUP:
        return

    row = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    token = (start + row // GROUP).to(tl.int64)
    head = kv_head * GROUP + row % GROUP
    position = length - new + row // GROUP
    column = tl.arange(0, BLOCK_D)
    wanted = (row < new * GROUP)[:, None] & (column < DIM)[None, :]
    q += (token * q_stride + head * WIDTH)[:, None]
    queries = tl.load(q + column[None, :], wanted, 0.0)
    if NARROW:
        size = tl.maximum(tl.max(tl.abs(queries), 1).to(tl.float32), 1e-10)[:, None] / 448
        stretched = queries.to(tl.float32) / size
        coarse = stretched.to(tl.float8e4nv)
        fine = (stretched - coarse.to(tl.float32)).to(tl.float8e4nv)
    more = DIM + tl.arange(0, BLOCK_MORE)[None, :]
    if MORE:
        more_queries = tl.load(q + more, (row < new * GROUP)[:, None] & (more < WIDTH), 0.0).to(WORKING)
    keys = cache + kv_head.to(tl.int64) * head_stride
    values = cache + (KV_HEADS + kv_head).to(tl.int64) * head_stride

    visible = tl.minimum(length, length - new + (tile * BLOCK_M + BLOCK_M - 1) // GROUP + 1)
    lowest = tl.maximum(length - new + tile * BLOCK_M // GROUP - WINDOW + 1, 0) if WINDOW else 0
    span = tl.cdiv(tl.cdiv(visible - lowest, splits), BLOCK_N) * BLOCK_N
    end = tl.minimum(visible, lowest + (split + 1) * span)
    peak = tl.full((BLOCK_M,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + head) * _LOG2_E, peak)
        total = tl.where(split == 0, 1.0, total)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for begin in range(lowest + split * span, end, BLOCK_N):
        at = begin + tl.arange(0, BLOCK_N)
        page = tl.load(own_pages + at // PAGE, at < end, 0).to(tl.int64)
        # Not slot * WIDTH, for which Triton 3.6 takes every row to be as well aligned as a page.
        rows = (page * (PAGE * WIDTH) + at % PAGE * WIDTH)[:, None]
        filled = (at < end)[:, None] & (column < DIM)[None, :]
        k = tl.load(keys + rows + column[None, :], filled, 0.0)
        v = (k if MORE else tl.load(values + rows + column[None, :], filled, 0.0)).to(WORKING)
        if NARROW:
            scores = tl.dot(coarse, tl.trans(k), tl.dot(fine, tl.trans(k))) * (size * scale)
        else:
            scores = tl.dot(queries, tl.trans(k.to(WORKING)), input_precision="ieee") * scale
        if MORE:
            more_keys = tl.load(keys + rows + more, (at < end)[:, None] & (more < WIDTH), 0.0).to(WORKING)
            scores += tl.dot(more_queries, tl.trans(more_keys), input_precision="ieee") * scale
        seen = at[None, :] <= position[:, None]
        if WINDOW:
            seen &= at[None, :] > position[:, None] - WINDOW
        scores = tl.where(seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        odds = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(odds, 1)
        acc = tl.dot(odds.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1e-30)  # a split past the end of a short context saw nothing
    target = (token * KV_HEADS * GROUP + head) * splits + split
    tl.store(out + target[:, None] * DIM + column[None, :], acc / total[:, None], wanted)
    if log_sums is not None:
        tl.store(log_sums + target, peak + tl.log2(total), row < new * GROUP)


@triton.jit(do_not_specialize=["rows", "splits"])
def _merge(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, rows: int, splits: int,
    DIM: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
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
    (tokens, heads, width), dim = q.shape, value_dim
    kv_heads = cache.shape[1]
    group = heads // kv_heads
    block_d, block_more = (max(triton.next_power_of_2(size), 32) for size in (dim, width - dim))
    out = q.new_empty((tokens, heads, dim))

    def launch(
        tile: tiles.Tile, first: int, sequences: int, new: int, splits: int, into: Tensor, log_sums: Tensor | None
    ) -> None:
        _attend[(triton.cdiv(new * group, tile.rows) * splits * kv_heads, sequences)](
            q, q.stride(0), cache, cache.stride(1), into, log_sums,
            batch.starts, batch.lengths, batch.page_starts, batch.pages, sinks, scale * _LOG2_E.value, first, splits,
            batch.window, kv_heads, group, dim, width - dim, batch.page, tile.rows, tile.columns, block_d, block_more,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    if decodes := batch.decodes:
        tile = tiles.attention_tile(True, q, cache, group)
        programs = decodes * kv_heads * triton.cdiv(group, tile.rows)
        most = min(triton.cdiv(batch.window, 2 * tile.columns) or _MAX_SPLITS, _MAX_SPLITS)
        splits = min(max(tile.depth * tiles.processors(q.device) // programs, 1), most)
        if splits == 1:
            for first in range(0, decodes, _MAX_SEQUENCES):
                launch(tile, first, min(decodes - first, _MAX_SEQUENCES), 1, 1, out, None)
        else:
            parts = q.new_empty((decodes * heads, splits, dim))
            log_sums = q.new_empty((decodes * heads, splits), dtype=torch.float32)
            launch(tile, 0, decodes, 1, splits, parts, log_sums)
            block_r, block_s = (8, 2) if splits == 2 else (1, _MAX_SPLITS)
            _merge[(triton.cdiv(len(parts), block_r),)](
                parts, log_sums, out, len(parts), splits, dim, block_r, block_s, block_d
            )
    if prefills := len(batch.lengths) - decodes:
        launch(tiles.attention_tile(False, q, cache, group), decodes, prefills, batch.longest_chunk, 1, out, None)
    return out
