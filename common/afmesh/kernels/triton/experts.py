"""The grouped expert kernel: two matrix products, each over all experts at once."""

import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.fp8 import Fp8
from afmesh.kernels.triton import fp8_experts, tiles
from afmesh.kernels.triton.activation import activated
from afmesh.kernels.triton.grouping import find_tile, group
from afmesh.kernels.types import PLAIN, ExpertForm, Matrices, Routed


@triton.jit(do_not_specialize=["tokens"])
def _project(
    x: tl.tensor, matrices: tl.tensor, bias: tl.tensor, out: tl.tensor, pair_weights: tl.tensor,
    lists: tl.tensor, counts: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
) -> None:  # fmt: skip
    """Without `pair_weights`: tokens through gate and up, activated. With them: pairs through down, weighted."""
    GATED: tl.constexpr = pair_weights is None
    # With few rows the weights take the tall side of the product, which Hopper's matrix instruction needs.
    FLIP: tl.constexpr = BLOCK_M < 64
    expert, first_column, first_row, rows, _ = find_tile(counts, EXPERTS, N, BLOCK_E, BLOCK_M, BLOCK_N)
    if expert >= EXPERTS:
        return
    column, filled = first_column + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_M) < rows
    pair = tl.load(lists + expert * tokens + first_row + tl.arange(0, BLOCK_M), filled, 0).to(tl.int64)
    depth = tl.arange(0, BLOCK_K)
    inputs = x + (pair // TOP_K if GATED else pair)[:, None] * K + depth[None, :]
    weights = matrices + expert.to(tl.int64) * (2 * N * K if GATED else N * K)
    weights += (column % N)[:, None] * K + depth[None, :]
    acc = tl.zeros((BLOCK_N, BLOCK_M) if FLIP else (BLOCK_M, BLOCK_N), tl.float32)
    up = tl.zeros_like(acc)
    for begin in range(0, K, BLOCK_K):
        inside = (depth < (BLOCK_K if K % BLOCK_K == 0 else K - begin))[None, :]
        a = tl.load(inputs + begin, filled[:, None] & inside, 0.0)
        acc = _accumulate(a, tl.load(weights + begin, inside, 0.0), acc, FLIP)
        if GATED:
            up = _accumulate(a, tl.load(weights + N * K + begin, inside, 0.0), up, FLIP)

    if bias is not None:
        bias += expert * (2 * N if GATED else N) + ((column % N)[:, None] if FLIP else (column % N)[None, :])
        acc += tl.load(bias)
        if GATED:
            up += tl.load(bias + N)
    if GATED:
        acc = activated(acc, up, SLOPE, CUBIC, LIMIT, SHIFT)
    if FLIP:
        acc = tl.trans(acc)
    if not GATED:
        acc *= tl.load(pair_weights + pair, filled, 0.0)[:, None]
    tl.store(out + pair[:, None] * N + column[None, :], acc, filled[:, None] & (column < N)[None, :])


@triton.jit
def _accumulate(x: tl.tensor, weights: tl.tensor, acc: tl.tensor, FLIP: tl.constexpr) -> tl.tensor:
    if FLIP:
        acc = tl.dot(weights, tl.trans(x), acc, input_precision="ieee")
    else:
        acc = tl.dot(x, tl.trans(weights), acc, input_precision="ieee")
    return acc


def experts(routed: Routed, gate_up: Matrices, down: Matrices, load: Tensor, form: ExpertForm = PLAIN) -> Tensor:
    assert all(tensor.is_contiguous() for tensor in routed)
    if isinstance(gate_up, Fp8) and isinstance(down, Fp8):
        return fp8_experts.experts(routed, gate_up, down, load, form)
    assert isinstance(down, Tensor)
    (tokens, top_k), (count, hidden, width) = routed.experts.shape, down.shape
    pairs, groups = tokens * top_k, group(routed.experts, count, load)

    def project(
        x: Tensor, matrices: Matrices, bias: Tensor | None, n: int, weights: Tensor | None, tile: tiles.Tile
    ) -> Tensor:
        out = x.new_empty((pairs, n))
        _project[groups.grid(pairs, n, tile)](
            x, matrices, bias, out, weights, *groups, tokens, count, top_k, n, x.shape[1],
            triton.next_power_of_2(count), tile.rows, tile.columns, tile.depth, *form.activation,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out

    first, second = tiles.expert_tiles(pairs, count, down)
    inner = project(routed.hidden, gate_up, form.gate_up_bias, width, None, first)
    return project(inner, down, form.down_bias, hidden, routed.weights, second).view(tokens, top_k, hidden)


@triton.jit
def add_choices(
    parts: tl.tensor, experts: tl.tensor, token: tl.tensor, column: tl.tensor,
    CHOICES: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros(column.shape, tl.float32)
    for choice in tl.static_range(CHOICES):
        chosen = tl.where(tl.load(experts + token * TOP_K + choice) >= 0, 1, 0)
        part = tl.load(parts + (token * CHOICES + choice) * WIDTH + column, column < chosen * WIDTH, 0.0)
        total += part.to(tl.float32)
    return total


@triton.jit
def _sum_choices(
    parts: tl.tensor, experts: tl.tensor, out: tl.tensor,
    CHOICES: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = add_choices(parts, experts, token, column, CHOICES, TOP_K, WIDTH)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


def sum_choices(parts: Tensor, experts: Tensor) -> Tensor:
    tokens, choices, width = parts.shape
    out = parts.new_empty((tokens, width))
    _sum_choices[(tokens, triton.cdiv(width, 1024))](parts, experts, out, choices, experts.shape[1], width, 1024)
    return out
