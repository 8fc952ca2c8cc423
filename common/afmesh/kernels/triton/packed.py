"""Products with 4-bit matrices: a projection, and the grouped expert kernel.

The weights always take the side of the product that tensor cores read from registers, where widening leaves them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.triton import hopper, packed_tiles, strips
from afmesh.kernels.triton.activation import activated
from afmesh.kernels.triton.chaining import chained, follow, lead
from afmesh.kernels.triton.gpu import GPU
from afmesh.kernels.triton.grouping import find_tile, group
from afmesh.kernels.triton.splitting import add_splits, plan_splits
from afmesh.kernels.triton.widening import widen
from afmesh.kernels.types import ExpertForm, Routed, Strips

STRIP, CHUNK = tl.constexpr(strips.STRIP), tl.constexpr(strips.CHUNK)
_PROGRAMS = 4  # wanted for each processor, in a projection


@triton.jit
def _product(
    inputs: tl.tensor, filled: tl.tensor, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, factors: tl.tensor,
    strip: tl.tensor, begin: tl.tensor, end: tl.tensor,
    K: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, tokens], over the columns from `begin` to `end`. `strip` is each row's, and `inputs` each token's."""
    STRIPS: tl.constexpr = strip.shape[0] // STRIP
    CHUNKS: tl.constexpr = (K + CHUNK - 1) // CHUNK
    GROUPS: tl.constexpr = (CHUNKS * CHUNK + GROUP - 1) // GROUP
    # Triton fetches ahead only what gives each thread 4 bytes, so a group's scale may be read more than once.
    BITS: tl.constexpr = scales.dtype.element_ty.primitive_bitwidth
    EACH: tl.constexpr = min(GROUP, max(BLOCK_K * min(strip.shape[0], 128) * BITS // (128 * 32), 16), BLOCK_K)
    within, depth = tl.arange(0, strip.shape[0]) % STRIP, tl.arange(0, BLOCK_K)
    words += tl.max(strip.reshape(STRIPS, STRIP), 1)[:, None] * (CHUNKS * CHUNK) + depth[None, :]
    first_scale = (strip * GROUPS * STRIP + within)[:, None]
    inputs = inputs[:, None] + depth[None, :]
    acc = tl.zeros((strip.shape[0], filled.shape[0]), tl.float32)
    for at in range(begin, end, BLOCK_K):
        at = tl.multiple_of(at, BLOCK_K)
        scale = (
            first_scale + tl.minimum((at + tl.arange(0, BLOCK_K // EACH) * EACH) // GROUP, GROUPS - 1)[None, :] * STRIP
        )
        if K % BLOCK_K == 0:
            x, codes = tl.load(inputs + at, filled[:, None], 0.0), tl.load(words + at)
        else:
            x = tl.load(inputs + at, filled[:, None] & (depth < K - at)[None, :], 0.0)
            codes = tl.load(words + at, (depth < CHUNKS * CHUNK - at)[None, :], 0)
        codes = codes.reshape(STRIPS, BLOCK_K // CHUNK, STRIP, 4).permute(0, 2, 1, 3)
        codes = codes.reshape(STRIPS * STRIP, BLOCK_K // 8)
        if zeros is None:
            weights = widen(codes, tl.load(scales + scale), None, RUN, x.dtype)
        else:
            weights = widen(codes, tl.load(scales + scale), tl.load(zeros + scale), RUN, x.dtype)
        acc = tl.dot(weights, tl.trans(x), acc, input_precision="ieee")
    return acc * tl.load(factors + strip * STRIP + within)[:, None]


@chained
@triton.jit(do_not_specialize=["rows", "span"])
def _linear(
    x: tl.tensor, stride: int, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, factors: tl.tensor,
    out: tl.tensor, rows: int, span: int, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """`out` is [splits, rows, N]. Each split adds up `span` blocks."""
    lead()
    row = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    column, split = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(2)
    strip, begin = tl.minimum(column // STRIP, (N - 1) // STRIP), split * span * BLOCK_K
    end = tl.minimum(begin + span * BLOCK_K, K)
    acc = _product(
        x + row * stride, row < rows, words, scales, zeros, factors, strip, begin, end, K, GROUP, RUN, BLOCK_K
    )
    inside = (row < rows)[:, None] & (column < N)[None, :]
    tl.store(out + (split * rows + row)[:, None] * N + column[None, :], tl.trans(acc), inside)


def linear(x: Tensor, weight: Strips) -> Tensor:
    """A small product is split along its sum, to fill the GPU."""
    x = x if weight.order is None else x.index_select(1, weight.order[0])
    rows, n, k, tile = len(x), weight.n, weight.k, packed_tiles.tile_for(0.6 * len(x), x)
    grid = triton.cdiv(rows, tile.rows), triton.cdiv(n, tile.columns)
    span, parts = plan_splits(x, n, triton.cdiv(k, tile.depth), _PROGRAMS * GPU.processors // (grid[0] * grid[1]))
    _linear[(*grid, len(parts))](
        x, x.stride(0), *weight[:4], parts, rows, span, *weight[5:], tile.rows, tile.columns, tile.depth,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return add_splits(parts, x.dtype)


@chained
@triton.jit(do_not_specialize=["tokens"])
def _project(
    x: tl.tensor, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, factors: tl.tensor, bias: tl.tensor,
    out: tl.tensor, pair_weights: tl.tensor, lists: tl.tensor, counts: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, PAIRS_A_ROW: tl.constexpr, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Through matrices of N rows. Without `pair_weights`: gate and up, activated. With them: down, weighted."""
    lead()
    HALVES: tl.constexpr = 2 if pair_weights is None else 1
    WIDTH: tl.constexpr = N // HALVES
    expert, first_column, first_row, rows, _ = find_tile(counts, tl.arange(0, BLOCK_E), EXPERTS, N, BLOCK_M, BLOCK_N)
    if expert >= EXPERTS:
        return
    filled, lane = tl.arange(0, BLOCK_M) < rows, tl.arange(0, BLOCK_N)
    pair = tl.load(lists + expert * tokens + first_row + tl.arange(0, BLOCK_M), filled, 0).to(tl.int64)
    # Strips of gate and of up take turns. A thread holds rows 8 apart, and so both of what it activates.
    strip = tl.minimum((first_column + lane) // (HALVES * STRIP), WIDTH // STRIP - 1)
    strip += lane // STRIP % HALVES * (WIDTH // STRIP) + expert.to(tl.int64) * (N // STRIP)
    acc = _product(
        x + pair // PAIRS_A_ROW * K, filled, words, scales, zeros, factors, strip, 0, K, K, GROUP, RUN, BLOCK_K
    )
    if bias is not None:
        acc += tl.load(bias + strip * STRIP + lane % STRIP)[:, None]
    if pair_weights is None:
        gate, up = tl.split(acc.reshape(BLOCK_N // (2 * STRIP), 2, STRIP, BLOCK_M).permute(0, 2, 3, 1))
        result = activated(gate, up, SLOPE, CUBIC, LIMIT, SHIFT).reshape(BLOCK_N // 2, BLOCK_M)
    else:
        result = acc * tl.load(pair_weights + pair, filled, 0.0)[None, :]
    column = first_column // HALVES + tl.arange(0, BLOCK_N // HALVES)
    inside = filled[:, None] & (column < WIDTH)[None, :]
    tl.store(out + pair[:, None] * WIDTH + column[None, :], tl.trans(result.to(out.dtype.element_ty)), inside)


def experts(routed: Routed, gate_up: Strips, down: Strips, load: Tensor, form: ExpertForm) -> Tensor:
    assert all(tensor.is_contiguous() for tensor in routed)
    assert down.order is None  # the loader has put gate's and up's rows in that order
    (tokens, top_k), count, x = routed.experts.shape, len(down.words), routed.hidden
    pairs, groups = tokens * top_k, group(routed.experts, count, load)
    kernel, tile = hopper.for_packed(pairs, count, x) or (_project, packed_tiles.tile_for(pairs / count, x))

    def project(x: Tensor, pairs_a_row: int, own: Strips, bias: Tensor | None, weights: Tensor | None) -> Tensor:
        out = x.new_empty((pairs, down.k if weights is None else down.n))
        kernel[groups.grid(pairs, own.n, tile)](
            x, *own[:4], bias, out, weights, *groups, tokens, count, pairs_a_row, *own[5:],
            triton.next_power_of_2(count), tile.rows, tile.columns, tile.depth, *form.activation, tile.stages,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out

    if gate_up.order is None:
        inner = project(x, top_k, gate_up, form.gate_up_bias, None)
    else:
        inner = project(_in_order(x, routed.experts, gate_up.order), 1, gate_up, form.gate_up_bias, None)
    return project(inner, 1, down, form.down_bias, routed.weights).view(tokens, top_k, down.n)


@chained
@triton.jit
def _gather(
    x: tl.tensor, experts: tl.tensor, orders: tl.tensor, out: tl.tensor,
    TOP_K: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    pair, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(experts + pair)
    if expert >= 0:
        source = tl.load(orders + expert * K + column, column < K, 0)
        tl.store(out + pair * K + column, tl.load(x + pair // TOP_K * K + source), column < K)


def _in_order(x: Tensor, chosen: Tensor, orders: Tensor) -> Tensor:
    """For each pair, its token in the order of its expert's columns."""
    out = torch.empty((chosen.numel(), k := x.shape[1]), dtype=x.dtype, device=x.device)
    _gather[(len(out), triton.cdiv(k, 1024))](x, chosen, orders, out, chosen.shape[1], k, 1024)
    return out
