"""The grouped expert kernel for block-scaled FP8 matrices.

Rounding the inputs to FP8 also sorts them by expert. Both sides of a product are then plain blocks, which Hopper's
copy engine (TMA) fetches while the processors multiply. Ada has none, and loads them itself.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from afmesh.kernels.fp8 import DTYPE, Fp8
from afmesh.kernels.triton import tiles
from afmesh.kernels.triton.activation import activated
from afmesh.kernels.triton.chaining import chained, follow, lead
from afmesh.kernels.triton.fp8 import FP8_BLOCK, round_blocks
from afmesh.kernels.triton.gpu import GPU
from afmesh.kernels.triton.grouping import Groups, find_tile, group
from afmesh.kernels.types import ExpertForm, Routed
from afmesh.spec import sizes
from afmesh.spec.model import Activation

# Hopper's matrix instruction wants a multiple of _TALL on one side, and takes these few rows on the other.
_TALL, _SOME, _FEW, _FEWEST = 64, tl.constexpr(64), tl.constexpr(32), tl.constexpr(16)


def _aligned(rows: Sequence[int], width: int, device: torch.device) -> Tensor:
    """TMA reads only rows that start at multiples of 16 bytes."""
    return torch.empty((*rows, triton.cdiv(width, 16) * 16), dtype=DTYPE, device=device)[..., :width]


def stack(matrices: Sequence[Fp8]) -> Fp8:
    first = matrices[0].values
    values = _aligned((len(matrices), len(first)), first.shape[1], first.device)
    for target, matrix in zip(values, matrices, strict=True):
        target.copy_(matrix.values)
    return Fp8(values, torch.stack([matrix.scales for matrix in matrices]))


@chained
@triton.jit(do_not_specialize=["tokens"])
def _round(
    x: tl.tensor, lists: tl.tensor, counts: tl.tensor, values: tl.tensor, stride: int, scales: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK_E: tl.constexpr, BLOCKS: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
) -> None:  # fmt: skip
    """Makes one sorted row: with `lists` from its token, and without by activating the same row of x."""
    follow()
    row = tl.program_id(0)
    each = tl.arange(0, BLOCK_E)
    sizes = tl.load(counts + each, each < EXPERTS, 0)
    before = tl.cumsum(sizes, 0) <= row
    expert = tl.sum(before.to(tl.int32))
    if expert >= EXPERTS:
        return
    block = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    column = block[:, None] * FP8_BLOCK + tl.arange(0, FP8_BLOCK)[None, :]
    if lists is None:
        x += row.to(tl.int64) * 2 * WIDTH
        gate = tl.load(x + column, column < WIDTH, 0.0).to(tl.float32)
        up = tl.load(x + WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        wide = activated(gate, up, SLOPE, CUBIC, LIMIT, SHIFT)
    else:
        pair = tl.load(lists + expert * tokens + row - tl.sum(tl.where(before, sizes, 0)))
        wide = tl.load(x + (pair // TOP_K).to(tl.int64) * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    narrow, scale = round_blocks(wide)
    tl.store(values + row.to(tl.int64) * stride + column, narrow, column < WIDTH)
    tl.store(scales + block * tl.num_programs(0) + row, scale, block * FP8_BLOCK < WIDTH)


@chained
@triton.jit(do_not_specialize=["tokens", "pairs"])
def _project(
    tall: tl.tensor, some: tl.tensor, few: tl.tensor, fewest: tl.tensor, x_scales: tl.tensor,
    matrices: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    out: tl.tensor, pair_weights: tl.tensor, lists: tl.tensor, counts: tl.tensor, tokens: int, pairs: int,
    EXPERTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr, TALL: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Without `pair_weights`: through gate and up, into sorted rows. With them: through down, into each pair's row.

    The first four all read the sorted inputs. BLOCK_M is TALL, which may be zero, and up to _FEW more.
    With both, an expert's last tile stretches to _SOME more, which costs less than a further tile.
    """
    lead()
    SPARE: tl.constexpr = _SOME - _FEW if TALL and BLOCK_M > TALL else 0
    expert, column, row, rows, earlier = find_tile(counts, tl.arange(0, BLOCK_E), EXPERTS, N, BLOCK_M, BLOCK_N, SPARE)
    if expert >= EXPERTS:
        return
    scales += (expert * tl.cdiv(N, FP8_BLOCK) + column // FP8_BLOCK) * tl.cdiv(K, FP8_BLOCK)
    inputs, weights = (x_scales, pairs, earlier + row, rows), (matrices, scales, expert * N + column, N - column)
    if bias is not None:
        bias += expert * N
    listed = lists + expert * tokens + row
    # Unlike a 16-bit product, this one pays for empty rows even in decode. So it takes the least shape that fits.
    if BLOCK_M == _FEWEST:
        _project_rows(
            tall, fewest, *inputs, *weights, out, bias, pair_weights, listed, column, N, K, 0, _FEWEST, BLOCK_N
        )
    elif BLOCK_M == _FEW or rows <= _FEW:
        _project_rows(tall, few, *inputs, *weights, out, bias, pair_weights, listed, column, N, K, 0, _FEW, BLOCK_N)
    elif BLOCK_M == TALL or rows <= TALL:
        _project_rows(tall, few, *inputs, *weights, out, bias, pair_weights, listed, column, N, K, TALL, 0, BLOCK_N)
    elif rows <= TALL + _FEWEST:
        _project_rows(
            tall, fewest, *inputs, *weights, out, bias, pair_weights, listed, column, N, K, TALL, _FEWEST, BLOCK_N
        )
    elif rows <= BLOCK_M or rows > BLOCK_M + SPARE:
        _project_rows(tall, few, *inputs, *weights, out, bias, pair_weights, listed, column, N, K, TALL, _FEW, BLOCK_N)
    else:  # with fewer stages, so that two programs still fit in a processor's shared memory
        _project_rows(
            tall, some, *inputs, *weights, out, bias, pair_weights, listed, column, N, K, TALL, _SOME, BLOCK_N, 3
        )


@triton.jit
def _project_rows(
    tall: tl.tensor, flat: tl.tensor, x_scales: tl.tensor, pairs: int, first: tl.tensor, rows: tl.tensor,
    matrices: tl.tensor, scales: tl.tensor, matrix_row: tl.tensor, matrix_rows: tl.tensor,
    out: tl.tensor, bias: tl.tensor, pair_weights: tl.tensor, listed: tl.tensor, column: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TALL: tl.constexpr, FLAT: tl.constexpr, BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr = None,
) -> None:  # fmt: skip
    """TALL rows, and then FLAT more in a transposed product. So an expert with just over TALL needs no second tile.

    Scales are read a block ahead, so that no product waits for them.
    """
    BLOCKS: tl.constexpr = (K + FP8_BLOCK - 1) // FP8_BLOCK
    x_scales += first
    scale = tl.load(scales)
    if TALL:
        high = tl.arange(0, TALL)
        high_scale, high_sum = tl.load(x_scales + high, high < rows, 0.0), tl.zeros((TALL, BLOCK_N), tl.float32)
    if FLAT:
        low = TALL + tl.arange(0, FLAT)
        low_scale, low_sum = tl.load(x_scales + low, low < rows, 0.0), tl.zeros((BLOCK_N, FLAT), tl.float32)
    if TALL and FLAT:
        late, late_factor = tl.zeros_like(high_sum), tl.zeros_like(high_scale)
    for block in tl.range(BLOCKS, num_stages=STAGES):
        following, depth = tl.minimum(block + 1, BLOCKS - 1), block * FP8_BLOCK
        if TALL:
            high_factor, high_scale = high_scale * scale, tl.load(x_scales + following * pairs + high, high < rows, 0.0)
        if FLAT:
            low_factor, low_scale = low_scale * scale, tl.load(x_scales + following * pairs + low, low < rows, 0.0)
        scale = tl.load(scales + following)
        weights = _load(matrices, matrix_row, matrix_rows, depth, BLOCK_N, K)
        if TALL:
            x = _load(tall, first, rows, depth, TALL, K)
        if FLAT:
            product = tl.dot(weights, tl.trans(_load(flat, first + TALL, rows - TALL, depth, FLAT, K)))
            if TALL:  # Triton lets a product run on in the background only if its result is next used a turn later
                high_sum += late * late_factor[:, None]
                late, late_factor = tl.dot(x, tl.trans(weights)), high_factor
            low_sum += product * low_factor[None, :]
        else:
            high_sum += tl.dot(x, tl.trans(weights)) * high_factor[:, None]
    if TALL and FLAT:
        high_sum += late * late_factor[:, None]
    if TALL:
        _store(high_sum, high, first, rows, out, bias, pair_weights, listed, column, N)
    if FLAT:
        _store(tl.trans(low_sum), low, first, rows, out, bias, pair_weights, listed, column, N)


@triton.jit
def _load(
    source: tl.tensor, first: tl.tensor, rows: tl.tensor, depth: tl.tensor, ROWS: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """[ROWS, FP8_BLOCK] of an `_aligned` matrix. Columns past K are zero, and rows past `rows` may be anything."""
    if isinstance(source, tl.tensor_descriptor):
        block = source.load([first, depth])
    else:
        row, column = tl.arange(0, ROWS)[:, None], depth + tl.arange(0, FP8_BLOCK)[None, :]
        source += (first + row).to(tl.int64) * ((K + 15) // 16 * 16)
        block = tl.load(source + column, (row < rows) & (column < K), 0.0)
    return block


@triton.jit
def _store(
    values: tl.tensor, row: tl.tensor, first: tl.tensor, rows: tl.tensor,
    out: tl.tensor, bias: tl.tensor, pair_weights: tl.tensor, listed: tl.tensor, first_column: tl.tensor,
    N: tl.constexpr,
) -> None:  # fmt: skip
    column, filled = first_column + tl.arange(0, values.shape[1]), row < rows
    if bias is not None:
        values += tl.load(bias + column, column < N, 0.0)[None, :]
    if pair_weights is None:
        target = first + row
    else:
        target = tl.load(listed + row, filled, 0)
        values *= tl.load(pair_weights + target, filled, 0.0)[:, None]
    tl.store(out + target.to(tl.int64)[:, None] * N + column[None, :], values, filled[:, None] & (column < N)[None, :])


def _rounded(
    x: Tensor, groups: Groups, pairs: int, width: int, gated: bool, activation: Activation
) -> tuple[Tensor, Tensor]:
    """Values [pairs, width] sorted by expert, and their scales [blocks, pairs]."""
    (experts, tokens), blocks = groups.lists.shape, triton.cdiv(width, sizes.FP8_BLOCK)
    values, scales = _aligned((pairs,), width, x.device), x.new_empty((blocks, pairs), dtype=torch.float32)
    span, warps = tiles.row_span(pairs, width)
    _round[(pairs, triton.cdiv(width, span))](
        x, None if gated else groups.lists, groups.counts, values, values.stride(0), scales, tokens,
        experts, pairs // tokens, width, triton.next_power_of_2(experts), span // sizes.FP8_BLOCK, *activation,
        num_warps=warps,
    )  # fmt: skip
    return values, scales


def _in_blocks(matrix: Tensor, rows: int) -> TensorDescriptor | Tensor:
    return TensorDescriptor.from_tensor(matrix, [rows, sizes.FP8_BLOCK]) if GPU.has_tma else matrix


def experts(routed: Routed, gate_up: Fp8, down: Fp8, load: Tensor, form: ExpertForm) -> Tensor:
    (tokens, top_k), count = routed.experts.shape, len(down.values)
    pairs, groups = tokens * top_k, group(routed.experts, count, load)

    def project(x: Tensor, matrices: Fp8, bias: Tensor | None, pair_weights: Tensor | None, tile: tiles.Tile) -> Tensor:
        _, n, k = matrices.values.shape
        values, scales = _rounded(x, groups, pairs, k, pair_weights is not None, form.activation)
        out, tall = x.new_empty((pairs, n)), tile.rows // _TALL * _TALL
        _project[groups.grid(pairs, n, tile, stretches=False)](
            *(_in_blocks(values, rows) for rows in (tall or _TALL, _SOME.value, _FEW.value, _FEWEST.value)), scales,
            _in_blocks(matrices.values.flatten(0, 1), tile.columns), matrices.scales, bias,
            out, pair_weights, *groups, tokens, pairs, count, n, k, triton.next_power_of_2(count),
            tile.rows, tall, tile.columns, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out

    first, second = tiles.expert_tiles(pairs, count, down.values)
    inner = project(routed.hidden, gate_up, form.gate_up_bias, None, first)
    return project(inner, down, form.down_bias, routed.weights, second).view(tokens, top_k, -1)
