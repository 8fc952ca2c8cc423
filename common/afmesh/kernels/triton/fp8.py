"""Products with block-scaled FP8 matrices, on FP8 tensor cores.

The input is rounded to FP8 too, with a scale for each token and block. Each block's product is scaled and added up
in float32, since the tensor cores' own sums keep only about 14 bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.fp8 import DTYPE, Fp8
from afmesh.kernels.triton import tiles
from afmesh.kernels.triton.chaining import chained, follow, lead
from afmesh.kernels.triton.gpu import GPU
from afmesh.kernels.triton.splitting import add_splits, plan_splits
from afmesh.spec import sizes

FP8_BLOCK = tl.constexpr(sizes.FP8_BLOCK)
_BLOCKS_A_PROGRAM = 8


@triton.jit
def round_blocks(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For float32 [blocks, FP8_BLOCK]: its FP8 values and scales, as `afmesh.kernels.fp8.quantize` makes them."""
    least = tl.maximum(tl.max(tl.abs(x), 1) * (1 / 448), 2.0**-40)
    exponent = (least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    inverse = (0x7F000000 - exponent).to(tl.float32, bitcast=True)
    return (x * inverse[:, None]).to(tl.float8e4nv), exponent.to(tl.float32, bitcast=True)


@chained
@triton.jit
def _quantize(
    x: tl.tensor, stride: int, values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCKS: tl.constexpr
) -> None:
    follow()
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    column = block[:, None] * FP8_BLOCK + tl.arange(0, FP8_BLOCK)[None, :]
    narrow, scale = round_blocks(tl.load(x + row * stride + column, column < WIDTH, 0.0).to(tl.float32))
    tl.store(values + row * WIDTH + column, narrow, column < WIDTH)
    tl.store(scales + row * tl.cdiv(WIDTH, FP8_BLOCK) + block, scale, block * FP8_BLOCK < WIDTH)


def quantize(x: Tensor) -> Fp8:
    rows, width = x.shape
    blocks = triton.cdiv(width, sizes.FP8_BLOCK)
    out = Fp8(x.new_empty((rows, width), dtype=DTYPE), x.new_empty((rows, blocks), dtype=torch.float32))
    _quantize[(rows, triton.cdiv(blocks, _BLOCKS_A_PROGRAM))](x, x.stride(0), *out, width, _BLOCKS_A_PROGRAM)
    return out


@chained
@triton.jit(do_not_specialize=["rows", "span"])
def _linear(
    x: tl.tensor, x_scales: tl.tensor, weights: tl.tensor, weight_scales: tl.tensor, out: tl.tensor,
    rows: int, span: int, N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """`out` is [splits, rows, N]. Each split adds up `span` blocks."""
    lead()
    BLOCKS: tl.constexpr = (K + FP8_BLOCK - 1) // FP8_BLOCK
    # With few rows the weights take the tall side of the product, which Hopper's matrix instruction needs.
    FLIP: tl.constexpr = BLOCK_M < 64
    row = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    first, split = tl.program_id(1) * BLOCK_N, tl.program_id(2)
    column, depth, filled = first + tl.arange(0, BLOCK_N), tl.arange(0, FP8_BLOCK), row < rows
    begin, end = split * span, tl.minimum((split + 1) * span, BLOCKS)
    inputs = x + row[:, None] * K + depth[None, :]
    weights += (column % N).to(tl.int64)[:, None] * K + depth[None, :]
    x_scales += row * BLOCKS
    weight_scales += first // FP8_BLOCK * BLOCKS
    acc = tl.zeros((BLOCK_N, BLOCK_M) if FLIP else (BLOCK_M, BLOCK_N), tl.float32)
    # Scales are read a block ahead, so that no product waits for them.
    x_scale, weight_scale = tl.load(x_scales + begin, filled, 0.0), tl.load(weight_scales + begin)
    for block in range(begin, end):
        scale = x_scale * weight_scale
        following = tl.minimum(block + 1, end - 1)
        x_scale, weight_scale = tl.load(x_scales + following, filled, 0.0), tl.load(weight_scales + following)
        if FP8_BLOCK * BLOCKS == K:
            a, b = tl.load(inputs + block * FP8_BLOCK, filled[:, None], 0.0), tl.load(weights + block * FP8_BLOCK)
        else:
            inside = (depth < K - block * FP8_BLOCK)[None, :]
            a = tl.load(inputs + block * FP8_BLOCK, filled[:, None] & inside, 0.0)
            b = tl.load(weights + block * FP8_BLOCK, inside, 0.0)
        if FLIP:
            acc += tl.dot(b, tl.trans(a)) * scale[None, :]
        else:
            acc += tl.dot(a, tl.trans(b)) * scale[:, None]
    if FLIP:
        acc = tl.trans(acc)
    tl.store(out + (split * rows + row)[:, None] * N + column[None, :], acc, filled[:, None] & (column < N)[None, :])


def linear(x: Tensor, weight: Fp8) -> Tensor:
    """A small product is split along its sum, to fill the GPU."""
    rows, (n, k) = len(x), weight.values.shape
    tile, blocks = tiles.fp8_tile(rows), weight.scales.shape[1]
    grid = triton.cdiv(rows, tile.rows), triton.cdiv(n, tile.columns)
    span, parts = plan_splits(x, n, blocks, tile.depth * GPU.processors // (grid[0] * grid[1]))
    _linear[(*grid, len(parts))](
        *quantize(x), *weight, parts, rows, span, n, k, tile.rows, tile.columns,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return add_splits(parts, x.dtype)
