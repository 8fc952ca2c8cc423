"""The grouped expert kernel: two matrix products, each over all experts at once."""

import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.fp8 import Fp8
from afmesh.kernels.triton import fp8_experts, tiles
from afmesh.kernels.triton.activation import activated
from afmesh.kernels.triton.chaining import chained, follow, lead
from afmesh.kernels.triton.grouping import find_tile, group, spare_of
from afmesh.kernels.types import PLAIN, ExpertForm, Matrices, Routed

_SOME = tl.constexpr(64)


@chained
@triton.jit(do_not_specialize=["tokens"])
def _project(
    x: tl.tensor, matrices: tl.tensor, bias: tl.tensor, out: tl.tensor, pair_weights: tl.tensor,
    lists: tl.tensor, counts: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
) -> None:  # fmt: skip
    """Without `pair_weights`: tokens through gate and up, activated. With them: pairs through down, weighted."""
    SPARE: tl.constexpr = spare_of(BLOCK_M)
    ROWS: tl.constexpr = BLOCK_M - SPARE
    lead()
    every = tl.arange(0, triton.next_power_of_2(EXPERTS))
    expert, column, row, rows, _ = find_tile(counts, every, EXPERTS, N, ROWS, BLOCK_N, SPARE)
    if expert >= EXPERTS:
        return
    listed = lists + expert * tokens + row
    # A tile of ROWS, one that stretches, or one of only a few.
    shape = 0 if not SPARE else tl.where(rows <= SPARE, 2, tl.where((rows > ROWS) & (rows <= BLOCK_M), 1, 0))
    for each in tl.static_range(3 if SPARE else 1):
        if shape == each:
            _project_rows(
                x, matrices, bias, out, pair_weights, listed, expert, column, rows,
                SPARE if each == 2 else ROWS, SPARE if each == 1 else 0,
                TOP_K, N, K, BLOCK_N, BLOCK_K, SLOPE, CUBIC, LIMIT, SHIFT,
            )  # fmt: skip


@triton.jit
def _project_rows(
    x: tl.tensor, matrices: tl.tensor, bias: tl.tensor, out: tl.tensor, pair_weights: tl.tensor, listed: tl.tensor,
    expert: tl.tensor, first_column: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr, MORE: tl.constexpr,
    TOP_K: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
) -> None:  # fmt: skip
    """Up to ROWS rows, and MORE in a product of their own."""
    GATED: tl.constexpr = pair_weights is None
    HALVES: tl.constexpr = 2 if GATED else 1
    column, depth = first_column + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    first = expert.to(tl.int64) * (HALVES * N)
    weights = matrices + first * K + ((column % N)[:, None] * K + depth[None, :])
    pair, gate = _listed(listed, rows, 0, ROWS), _zeros(ROWS, BLOCK_N)
    inputs, up = x + (pair // TOP_K if GATED else pair)[:, None] * K + depth[None, :], gate
    if MORE:
        more_pair, more_gate = _listed(listed, rows, ROWS, MORE), _zeros(MORE, BLOCK_N)
        more_inputs, more_up = x + (more_pair // TOP_K if GATED else more_pair)[:, None] * K + depth[None, :], more_gate
    for begin in range(0, K, BLOCK_K):
        inside = (depth < (BLOCK_K if K % BLOCK_K == 0 else K - begin))[None, :]
        a = tl.load(inputs + begin, (tl.arange(0, ROWS) < rows)[:, None] & inside, 0.0)
        gate_weights = tl.load(weights + begin, inside, 0.0)
        gate = _accumulate(a, gate_weights, gate)
        if GATED:
            up_weights = tl.load(weights + N * K + begin, inside, 0.0)
            up = _accumulate(a, up_weights, up)
        if MORE:
            b = tl.load(more_inputs + begin, (tl.arange(0, MORE) + ROWS < rows)[:, None] & inside, 0.0)
            more_gate = _accumulate(b, gate_weights, more_gate)
            if GATED:
                more_up = _accumulate(b, up_weights, more_up)

    if bias is not None:
        bias += first + column % N
    _store(gate, up, bias, out, pair_weights, pair, rows, column, N, SLOPE, CUBIC, LIMIT, SHIFT)
    if MORE:
        _store(
            more_gate, more_up, bias, out, pair_weights, more_pair, rows - ROWS, column, N, SLOPE, CUBIC, LIMIT, SHIFT
        )


@triton.jit
def _listed(listed: tl.tensor, rows: tl.tensor, FIRST: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    row = tl.arange(0, ROWS) + FIRST
    return tl.load(listed + row, row < rows, 0).to(tl.int64)


@triton.jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """With few rows the weights take the tall side of the product, which Hopper's matrix instruction needs."""
    return tl.zeros((COLUMNS, ROWS) if ROWS < _SOME else (ROWS, COLUMNS), tl.float32)


@triton.jit
def _accumulate(x: tl.tensor, weights: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if x.shape[0] < _SOME:
        acc = tl.dot(weights, tl.trans(x), acc, input_precision="ieee")
    else:
        acc = tl.dot(x, tl.trans(weights), acc, input_precision="ieee")
    return acc


@triton.jit
def _store(
    acc: tl.tensor, up: tl.tensor, bias: tl.tensor, out: tl.tensor, pair_weights: tl.tensor, pair: tl.tensor,
    rows: tl.tensor, column: tl.tensor, N: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
) -> None:  # fmt: skip
    filled = tl.arange(0, pair.shape[0]) < rows
    if pair.shape[0] < _SOME:
        acc, up = tl.trans(acc), tl.trans(up)
    if bias is not None:
        acc += tl.load(bias)[None, :]
    if pair_weights is None:
        if bias is not None:
            up += tl.load(bias + N)[None, :]
        acc = activated(acc, up, SLOPE, CUBIC, LIMIT, SHIFT)
    else:
        acc *= tl.load(pair_weights + pair, filled, 0.0)[:, None]
    tl.store(out + pair[:, None] * N + column[None, :], acc, filled[:, None] & (column < N)[None, :])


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
            tile.rows, tile.columns, tile.depth, *form.activation,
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


@chained
@triton.jit
def _sum_choices(
    parts: tl.tensor, experts: tl.tensor, out: tl.tensor,
    CHOICES: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = add_choices(parts, experts, token, column, CHOICES, TOP_K, WIDTH)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


def sum_choices(parts: Tensor, experts: Tensor) -> Tensor:
    tokens, choices, width = parts.shape
    out = parts.new_empty((tokens, width))
    _sum_choices[(tokens, triton.cdiv(width, 1024))](parts, experts, out, choices, experts.shape[1], width, 1024)
    return out
