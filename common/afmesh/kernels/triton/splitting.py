"""Splits a small product along its sum, so that it fills the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.triton.chaining import chained, follow

_MAX_SPLITS = 8


@chained
@triton.jit(do_not_specialize=["splits"])
def _add_splits(parts: tl.tensor, out: tl.tensor, splits: int, WIDTH: tl.constexpr, SPLITS: tl.constexpr) -> None:
    follow()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * 512 + tl.arange(0, 512)
    split = tl.arange(0, SPLITS)[:, None]
    place = parts + (split * tl.num_programs(0) + row) * WIDTH + column[None, :]
    total = tl.sum(tl.load(place, (split < splits) & (column < WIDTH)[None, :], 0.0), 0)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)


def plan_splits(x: Tensor, n: int, blocks: int, wanted: int) -> tuple[int, Tensor]:
    """For a sum of so many blocks: how many each split takes, and room [splits, rows, n] for their results."""
    span = triton.cdiv(blocks, min(max(wanted, 1), _MAX_SPLITS))
    splits = triton.cdiv(blocks, span)
    return span, x.new_empty((splits, len(x), n), dtype=x.dtype if splits == 1 else torch.float32)


def add_splits(parts: Tensor, dtype: torch.dtype) -> Tensor:
    splits, rows, n = parts.shape
    if splits == 1:
        return parts[0]
    out = parts.new_empty((rows, n), dtype=dtype)
    _add_splits[(rows, triton.cdiv(n, 512))](parts, out, splits, n, _MAX_SPLITS)
    return out
