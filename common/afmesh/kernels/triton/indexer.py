"""Picks the tokens that each token attends to: scores its whole context, and then finds the best without sorting."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.triton import tiles
from afmesh.kernels.triton.gating import ordered
from afmesh.kernels.triton.gpu import GPU
from afmesh.kernels.types import PAGE, PagedBatch
from afmesh.spec.sizes import INDEX_BYTES

_LOWEST = tl.constexpr(-(2**31))  # below every score


@triton.jit
def _padded(length: tl.tensor) -> tl.tensor:
    """Scores are read in whole vectors."""
    return (length + 15) // 16 * 16


@triton.jit
def _context(
    token: tl.tensor, positions: tl.tensor, slots: tl.tensor, owners: tl.tensor, page_starts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """How many tokens it could see, which is none for padding, and where its sequence's pages begin."""
    length = tl.where(tl.load(slots + token) >= 0, tl.load(positions + token) + 1, 0)
    return length, tl.load(page_starts + tl.load(owners + token))


@triton.jit(do_not_specialize=["first_token"])
def _score(
    q: tl.tensor, weights: tl.tensor, weight_stride: int, keys: tl.tensor, scores: tl.tensor, longest: int,
    positions: tl.tensor, slots: tl.tensor, owners: tl.tensor, page_starts: tl.tensor, pages: tl.tensor,
    first_token: int,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """The programs of one token divide its context."""
    token = (first_token + tl.program_id(0)).to(tl.int64)
    length, first_page = _context(token, positions, slots, owners, page_starts)
    span = tl.cdiv(tl.cdiv(length, tl.num_programs(1)), BLOCK_N) * BLOCK_N
    if length <= TOP_K or tl.program_id(1) * span >= length:
        return
    head, column = tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_D)[None, :]
    queries = tl.load(
        q + (token * HEADS + head[:, None]) * WIDTH + column, (head < HEADS)[:, None] & (column < WIDTH), 0.0
    )
    weight = tl.load(weights + token * weight_stride + head, head < HEADS, 0.0).to(tl.float32)
    scores += tl.program_id(0).to(tl.int64) * longest
    end = tl.minimum(length, (tl.program_id(1) + 1) * span)
    for begin in range(tl.program_id(1) * span, end, BLOCK_N):
        at = begin + tl.arange(0, BLOCK_N)
        page = tl.load(pages + first_page + at // PAGE, at < end, 0).to(tl.int64)
        rows = (page * (PAGE * WIDTH) + at % PAGE * WIDTH)[:, None]
        k = tl.load(keys + rows + column, (at < end)[:, None] & (column < WIDTH), 0.0).to(queries.dtype)
        total = tl.sum(tl.maximum(tl.dot(k, tl.trans(queries), input_precision="ieee"), 0.0) * weight[None, :], 1)
        ranked = ordered(tl.where(total == 0, 0.0, total))  # -0 would rank below 0
        tl.store(scores + at, tl.where(at < end, ranked, _LOWEST), at < _padded(end))


@triton.jit
def _count(scores: tl.tensor, length: tl.tensor, base: tl.tensor, step: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The scores that reach one, two and three steps above the base, in 21 bits each."""
    first, second, third = (base + step).to(tl.int32), (base + 2 * step).to(tl.int32), (base + 3 * step).to(tl.int32)
    counts = tl.zeros((BLOCK,), tl.int64)
    for begin in range(0, length, BLOCK):
        at = begin + tl.arange(0, BLOCK)
        own = tl.load(scores + at, at < _padded(length), _LOWEST)
        counts += (own >= first).to(tl.int64) | (own >= second).to(tl.int64) << 21 | (own >= third).to(tl.int64) << 42
    return tl.sum(counts)


@triton.jit(do_not_specialize=["first_token"])
def _pick(
    scores: tl.tensor, longest: int, picked: tl.tensor, lengths: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, owners: tl.tensor, page_starts: tl.tensor, pages: tl.tensor,
    first_token: int, TOP_K: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Narrows a range of scores by two bits a pass, until all that are in it are wanted, or are equal."""
    token = (first_token + tl.program_id(0)).to(tl.int64)
    length, first_page = _context(token, positions, slots, owners, page_starts)
    tl.store(lengths + token, tl.minimum(length, TOP_K))
    scores += tl.program_id(0).to(tl.int64) * longest
    base, width = tl.full((), _LOWEST, tl.int64), tl.full((), 2**32, tl.int64)
    reaching, above = length, tl.zeros((), tl.int32)  # the base, and the range's end
    while (reaching > TOP_K) & (width > 1):
        width //= 4
        counts = _count(scores, length, base, width, BLOCK)
        for index in tl.static_range(3):
            count = (counts >> 21 * index & 0x1FFFFF).to(tl.int32)
            base += tl.where(count >= TOP_K, width, 0)
            reaching = tl.where(count >= TOP_K, count, reaching)
            above = tl.where(count >= TOP_K, above, tl.maximum(above, count))

    lowest, highest = base.to(tl.int32), (base + width - 1).to(tl.int32)
    taken, within = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for begin in range(0, length, BLOCK):
        at = begin + tl.arange(0, BLOCK)
        own = tl.load(scores + at, at < _padded(tl.where(length > TOP_K, length, 0)), 0)
        sure, tied = (at < length) & (own > highest), (at < length) & (own >= lowest) & (own <= highest)
        flags = sure.to(tl.int32) | tied.to(tl.int32) << 16  # one scan counts both
        so_far, total = tl.cumsum(flags, 0), tl.sum(flags)
        rank = within + (so_far >> 16)
        wanted = sure | (tied & (rank <= TOP_K - above))
        slot = tl.load(pages + first_page + at // PAGE, wanted, 0) * PAGE + at % PAGE
        tl.store(picked + token * TOP_K + taken + (so_far & 0xFFFF) + tl.minimum(rank, TOP_K - above) - 1, slot, wanted)
        taken, within = taken + (total & 0xFFFF), within + (total >> 16)


def pick_tokens(q: Tensor, weights: Tensor, keys: Tensor, batch: PagedBatch, top_k: int, longest: int) -> PagedBatch:
    assert q.is_contiguous()
    assert longest < 2**21
    (tokens, heads, width), longest = q.shape, triton.cdiv(longest, 16) * 16
    picked, lengths = batch.slots.new_empty((tokens, top_k)), batch.slots.new_empty(tokens)
    scores = q.new_empty((min(tokens, INDEX_BYTES // (4 * longest)), longest), dtype=torch.int32)
    tile, block_h, block_d = tiles.index_tile(q), *(max(triton.next_power_of_2(size), 16) for size in (heads, width))
    tables = batch.positions, batch.slots, batch.owners, batch.page_starts, batch.pages
    for first in range(0, tokens, len(scores)):
        rows = min(len(scores), tokens - first)
        _score[(rows, triton.cdiv(tile.depth * GPU.processors, rows))](
            q, weights, weights.stride(0), keys, scores, longest, *tables, first,
            heads, width, top_k, PAGE, block_h, tile.columns, block_d, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        _pick[(rows,)](scores, longest, picked, lengths, *tables, first, top_k, PAGE, tile.rows, num_warps=8)
    return batch.picking(picked, lengths)
