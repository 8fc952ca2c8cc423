"""Lists each expert's tokens, and deals the tiles of a product over all experts out to programs.

Counts never leave the device. A grid is an upper bound, and each program finds its own expert and rows.
A pair is token * top_k + choice.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.triton.chaining import chained, follow
from afmesh.kernels.triton.tiles import Tile


@triton.constexpr_function
def spare_of(rows: int) -> int:
    """The rows past a power of two. Only an expert's last tile stretches by them, which saves it a further one."""
    return rows - (1 << rows.bit_length() >> 1)


class Groups(NamedTuple):
    lists: Tensor  # [experts, tokens] each expert's pairs
    counts: Tensor  # [experts]

    def grid(self, pairs: int, columns: int, tile: Tile, stretches: bool = True) -> tuple[int]:
        experts, tokens = self.lists.shape
        rows = tile.rows - stretches * spare_of(tile.rows)
        row_tiles = min(experts + pairs // rows, experts * triton.cdiv(tokens, rows), pairs)
        return (row_tiles * triton.cdiv(columns, tile.columns),)


@chained
@triton.jit(do_not_specialize=["tokens"])
def _list_pairs(
    experts: tl.tensor, lists: tl.tensor, counts: tl.tensor, load: tl.tensor, tokens: int,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each expert."""
    follow()
    expert = tl.program_id(0)
    count = tl.zeros((), tl.int32)
    choice = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    for begin in range(0, tokens, BLOCK):
        token = (begin + tl.arange(0, BLOCK))[:, None]
        chosen = tl.load(experts + token * TOP_K + choice, (token < tokens) & (choice < TOP_K), -1)
        pair = tl.max(tl.where(chosen == expert, token * TOP_K + choice, -1), 1)  # a token chooses it at most once
        mine = (pair >= 0).to(tl.int32)
        tl.store(lists + expert * tokens + count + tl.cumsum(mine, 0) - 1, pair, pair >= 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)
    tl.atomic_add(load + expert, count.to(tl.int64), sem="relaxed")
    tl.atomic_add(load + tl.num_programs(0) + expert, (count > 0).to(tl.int64), sem="relaxed")


def group(chosen: Tensor, experts: int, load: Tensor) -> Groups:
    tokens, top_k = chosen.shape
    groups = Groups(chosen.new_empty((experts, tokens)), chosen.new_empty(experts))
    block, warps = (128, 4) if tokens <= 128 else (512, 8) if tokens <= 512 else (2048, 16)
    _list_pairs[(experts,)](chosen, *groups, load, tokens, top_k, block, num_warps=warps)
    return groups


@triton.jit
def find_tile(
    counts: tl.tensor, each: tl.tensor, EXPERTS: tl.constexpr, N: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPARE: tl.constexpr = 0, EARLY: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """This program's expert (none if past the last), its first column, its first row, the rows from there on, and
    the rows of all earlier experts. An expert's last tile takes up to SPARE rows more than the others.

    `each` counts from zero to at least the last expert. EARLY reads past the L1 cache, for a kernel that has
    not waited for the one before it.
    Programs that read the same weights are neighbours, so all but the first find them in the L2 cache.
    """
    sizes = tl.load(counts + each, each < EXPERTS, 0, volatile=EARLY)
    heights = tl.cdiv(tl.where(sizes > SPARE, sizes - SPARE, sizes) if SPARE else sizes, BLOCK_M)
    ends = tl.cumsum(heights, 0) * tl.cdiv(N, BLOCK_N)
    before = ends <= tl.program_id(0)
    expert = tl.sum(before.to(tl.int32))
    size = tl.sum(tl.where(each == expert, sizes, 0))
    tile = tl.program_id(0) - tl.max(tl.where(before, ends, 0))
    row_tiles = tl.maximum(tl.cdiv(size - SPARE, BLOCK_M), 1)
    row = tile % row_tiles * BLOCK_M
    return expert, tile // row_tiles * BLOCK_N, row, size - row, tl.sum(tl.where(before, sizes, 0))
