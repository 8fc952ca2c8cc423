"""The grouped expert kernel: list each expert's tokens, then two matrix products over all experts at once.

Counts never leave the device. The grid is an upper bound, and each program finds its own expert and rows.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.fp8 import Fp8
from afmesh.kernels.triton import tiles
from afmesh.kernels.triton.fp8 import product, quantize
from afmesh.kernels.types import Matrices, Routed

_FEW = tl.constexpr(32)  # rows


@triton.jit(do_not_specialize=["tokens"])
def _list_pairs(
    experts: tl.tensor, lists: tl.tensor, counts: tl.tensor, load: tl.tensor, tokens: int,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each expert. A pair is token * TOP_K + choice."""
    expert = tl.program_id(0)
    count = tl.zeros((), tl.int32)
    for begin in range(0, tokens * TOP_K, BLOCK):
        pair = begin + tl.arange(0, BLOCK)
        mine = tl.load(experts + pair, pair < tokens * TOP_K, -1) == expert
        place = count + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(lists + expert * tokens + place, pair, mine & (place < tokens))
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, tl.minimum(count, tokens))
    tl.atomic_add(load + expert, count.to(tl.int64), sem="relaxed")
    tl.atomic_add(load + tl.num_programs(0) + expert, (count > 0).to(tl.int64), sem="relaxed")


@triton.jit
def _find_tile(
    counts: tl.tensor, EXPERTS: tl.constexpr, N: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """This program's expert (none if past the last), its first column, its first row, and the rows from there on.

    Programs that read the same weights are neighbours, so all but the first find them in the L2 cache.
    """
    each = tl.arange(0, BLOCK_E)
    sizes = tl.load(counts + each, each < EXPERTS, 0)
    ends = tl.cumsum(tl.cdiv(sizes, BLOCK_M), 0) * tl.cdiv(N, BLOCK_N)
    before = ends <= tl.program_id(0)
    expert = tl.sum(before.to(tl.int32))
    size = tl.sum(tl.where(each == expert, sizes, 0))
    tile, row_tiles = tl.program_id(0) - tl.max(tl.where(before, ends, 0)), tl.maximum(tl.cdiv(size, BLOCK_M), 1)
    row = tile % row_tiles * BLOCK_M
    return expert, tile // row_tiles * BLOCK_N, row, size - row


@triton.jit(do_not_specialize=["tokens"])
def _project(
    x: tl.tensor, matrices: tl.tensor, out: tl.tensor, pair_weights: tl.tensor, lists: tl.tensor, counts: tl.tensor,
    tokens: int, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Without `pair_weights`: tokens through gate and up, and SwiGLU. With them: pairs through down, weighted."""
    GATED: tl.constexpr = pair_weights is None
    # With few rows the weights take the tall side of the product, which Hopper's matrix instruction needs.
    FLIP: tl.constexpr = BLOCK_M < 64
    expert, first_column, first_row, rows = _find_tile(counts, EXPERTS, N, BLOCK_E, BLOCK_M, BLOCK_N)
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

    if GATED:
        acc = acc * tl.sigmoid(acc) * up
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


@triton.jit(do_not_specialize=["tokens"])
def _project_fp8(
    x: tl.tensor, x_scales: tl.tensor, matrices: tl.tensor, scales: tl.tensor,
    out: tl.tensor, pair_weights: tl.tensor, lists: tl.tensor, counts: tl.tensor,
    tokens: int, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Like `_project`, but SwiGLU is left to the kernel that rounds its result to FP8."""
    expert, column, first_row, rows = _find_tile(counts, EXPERTS, N, BLOCK_E, BLOCK_M, BLOCK_N)
    if expert >= EXPERTS:
        return
    matrices += expert.to(tl.int64) * N * K
    scales += expert * tl.cdiv(N, BLOCK_K) * tl.cdiv(K, BLOCK_K)
    operands = x, x_scales, matrices, scales
    listed = lists + expert * tokens + first_row
    # FP8 products are bound by arithmetic even in decode, so a few leftover rows must not cost a whole tile.
    if BLOCK_M > _FEW and rows <= _FEW:
        _project_rows(*operands, out, pair_weights, listed, rows, column, TOP_K, N, K, _FEW, BLOCK_N, BLOCK_K)
    else:
        _project_rows(*operands, out, pair_weights, listed, rows, column, TOP_K, N, K, BLOCK_M, BLOCK_N, BLOCK_K)


@triton.jit
def _project_rows(
    x: tl.tensor, x_scales: tl.tensor, matrix: tl.tensor, scales: tl.tensor, out: tl.tensor, pair_weights: tl.tensor,
    listed: tl.tensor, rows: tl.tensor, first_column: tl.tensor, TOP_K: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    column, filled = first_column + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_M) < rows
    pair = tl.load(listed + tl.arange(0, BLOCK_M), filled, 0).to(tl.int64)
    row = pair // TOP_K if pair_weights is None else pair
    acc = product(x, x_scales, row, filled, matrix, scales, first_column, 0, tl.cdiv(K, BLOCK_K), N, K, BLOCK_N)
    if pair_weights is not None:
        acc *= tl.load(pair_weights + pair, filled, 0.0)[:, None]
    tl.store(out + pair[:, None] * N + column[None, :], acc, filled[:, None] & (column < N)[None, :])


def experts(routed: Routed, gate_up: Matrices, down: Matrices, load: Tensor) -> Tensor:
    assert all(tensor.is_contiguous() for tensor in routed)
    held = down.values if isinstance(down, Fp8) else down
    assert isinstance(held, Tensor)
    tokens, top_k = routed.experts.shape
    count, hidden, width = held.shape
    pairs = tokens * top_k
    lists = routed.experts.new_empty((count, tokens))
    counts = routed.experts.new_empty(count)
    block, warps = (512, 4) if pairs <= 1024 else (4096, 16)
    _list_pairs[(count,)](routed.experts, lists, counts, load, tokens, top_k, block, num_warps=warps)

    def project(kernel: Any, *operands: object, n: int, k: int, weights: Tensor | None, tile: tiles.Tile) -> Tensor:
        out = routed.hidden.new_empty((pairs, n))
        row_tiles = min(count + pairs // tile.rows, count * triton.cdiv(tokens, tile.rows), pairs)
        kernel[(row_tiles * triton.cdiv(n, tile.columns),)](
            *operands, out, weights, lists, counts, tokens, count, top_k, n, k,
            triton.next_power_of_2(count), tile.rows, tile.columns, tile.depth,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out

    first, second = tiles.expert_tiles(pairs, count, held)
    if isinstance(down, Fp8):
        x = quantize(routed.hidden)
        x = quantize(
            project(_project_fp8, *x, *gate_up, n=2 * width, k=hidden, weights=None, tile=first), routed.experts
        )
        out = project(_project_fp8, *x, *down, n=hidden, k=width, weights=routed.weights, tile=second)
    else:
        inner = project(_project, routed.hidden, gate_up, n=width, k=hidden, weights=None, tile=first)
        out = project(_project, inner, down, n=hidden, k=width, weights=routed.weights, tile=second)
    return out.view(tokens, top_k, hidden)


@triton.jit
def add_choices(
    parts: tl.tensor, experts: tl.tensor, token: tl.tensor, column: tl.tensor,
    CHOICES: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros(column.shape, tl.float32)
    for choice in tl.static_range(CHOICES):
        part = tl.load(parts + (token * CHOICES + choice) * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        total += tl.where(tl.load(experts + token * TOP_K + choice) >= 0, part, 0.0)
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


@triton.jit
def _swiglu(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + row * 2 * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    up = tl.load(x + row * 2 * WIDTH + WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, column < WIDTH)


def swiglu(x: Tensor) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    out = torch.empty((rows, width), dtype=x.dtype, device=x.device)
    _swiglu[(rows, triton.cdiv(width, 1024))](x, out, width, 1024)
    return out
