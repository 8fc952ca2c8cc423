"""What attention's kernels are given: where keys and values lie, and which part of the work is a program's."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.triton.chunks import find_chunk, find_decode

LOG2_E = tl.constexpr(math.log2(math.e))
_HEADS_AT_ONCE = tl.constexpr(8)  # so few KV heads that a prompt's tiles find each other's keys in the L2 cache


class Context(NamedTuple):
    """The cache, or what a prompt's latents have been expanded to. Each tensor is [KV heads, slots, columns]."""

    keys: Tensor
    values: Tensor | None  # latents are their own values
    more_keys: Tensor | None  # the keys' last columns, which all heads share

    @classmethod
    def of_cache(cls, cache: Tensor, value_dim: int) -> "Context":
        if len(cache) == 2:
            return cls(cache[0], cache[1], None)
        return cls(cache[0, ..., :value_dim], None, cache[0, ..., value_dim:])


class Sizes(NamedTuple):
    """What a kernel is compiled for. It gets each as a `tl.constexpr`."""

    decode: bool
    window: int
    page: int
    group: int  # the query heads of a KV head
    dim: int  # the columns of `Context.keys`
    more: int
    value_dim: int
    stride: int  # from one slot to the next, in keys and values
    more_stride: int
    heads: int  # of a token in the result, which may have more than those at hand
    rows: int = 0  # of a tile. A row is a token with one of a group's heads
    columns: int = 0


class Lists(NamedTuple):
    """Of a `PagedBatch`."""

    tokens: Tensor  # its `count`
    owners: Tensor
    starts: Tensor
    lengths: Tensor
    page_starts: Tensor
    pages: Tensor


class Work(NamedTuple):
    """A program's. Only scalars, so Gluon's kernels can find theirs in the same way."""

    kv_head: tl.tensor
    split: tl.tensor
    start: tl.tensor  # its sequence's first new token
    before: tl.tensor  # that token's position
    rows: tl.tensor  # its sequence's, or zero if it has nothing to do
    first: tl.tensor  # its own first among those
    begin: tl.tensor  # the positions that it reads
    end: tl.tensor
    pages: tl.tensor


@triton.jit
def find_work(lists: Lists, spans: tl.tensor, splits: tl.tensor, kv_heads: tl.tensor, S: Sizes) -> Work:
    if S.decode:
        TILES: tl.constexpr = (S.group + S.rows - 1) // S.rows
        kv_head, own = tl.program_id(0) % kv_heads, tl.program_id(0) // kv_heads
        sequence, split, first = own // TILES // splits, own // TILES % splits, own % TILES * S.rows
        start, alone = find_decode(sequence, lists.starts)
        new = alone.to(tl.int32)
    else:
        section = tl.num_programs(0) // kv_heads * _HEADS_AT_ONCE
        first_head, within = tl.program_id(0) // section * _HEADS_AT_ONCE, tl.program_id(0) % section
        together = tl.minimum(kv_heads - first_head, _HEADS_AT_ONCE)
        kv_head, own = first_head + within % together, within // together
        sequence, start, new, first = find_chunk(own, spans, lists.tokens, lists.owners, lists.starts, S.group, S.rows)
        split = own * 0
    length = tl.load(lists.lengths + sequence)
    before = length - new
    end = tl.minimum(length, before + (first + S.rows - 1) // S.group + 1)
    begin = tl.maximum(before + first // S.group - S.window + 1, 0) if S.window else own * 0
    if S.decode:
        each = ((end - begin + splits - 1) // splits + S.columns - 1) // S.columns * S.columns
        begin, end = begin + split * each, tl.minimum(end, begin + (split + 1) * each)
    pages = lists.pages + tl.load(lists.page_starts + sequence)
    return Work(kv_head, split, start, before, new * S.group, first, begin, end, pages)
