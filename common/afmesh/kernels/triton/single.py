"""Products for a single token, which are all reading of weights.

A program holds whole rows of a matrix in its registers, and fetches them while earlier kernels still run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.triton import tiles
from afmesh.kernels.triton.activation import activated
from afmesh.kernels.triton.chaining import chained, lead
from afmesh.kernels.types import ExpertForm, Routed

_MAX_DEPTH = 32768  # columns of a matrix
_SMALL_PRODUCT = 1 << 23  # up to so many multiplications, as a router's are, each token may read the matrix again


def suits(x: Tensor, matrix: Tensor) -> bool:
    few = len(x) == 1 or (matrix.dim() == 2 and len(x) <= 64 and len(x) * matrix.numel() <= _SMALL_PRODUCT)
    return few and matrix.is_contiguous() and matrix.shape[-1] <= _MAX_DEPTH


@triton.jit
def _rows(matrix: tl.tensor, row: tl.tensor, N: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    depth = tl.arange(0, triton.next_power_of_2(K))[None, :]
    return tl.load(matrix + (row % N).to(tl.int64)[:, None] * K + depth, depth < K, 0.0, eviction_policy="evict_first")


@triton.jit
def _times(rows: tl.tensor, x: tl.tensor, K: tl.constexpr) -> tl.tensor:
    depth = tl.arange(0, rows.shape[1])[None, :]
    return tl.sum(rows.to(tl.float32) * tl.load(x + depth, depth < K, 0.0).to(tl.float32), 1)


@chained
@triton.jit
def _linear(
    x: tl.tensor, stride: int, matrix: tl.tensor, bias: tl.tensor, out: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = _rows(matrix, row, N, K)
    lead()
    result = _times(rows, x + tl.program_id(1) * stride, K)
    if bias is not None:
        result += tl.load(bias + row % N).to(tl.float32)
    tl.store(out + tl.program_id(1) * N + row, result, row < N)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    (n, k), out = weight.shape, x.new_empty((len(x), len(weight)), dtype=dtype)
    rows, warps = tiles.single_tile(n, k)
    _linear[(triton.cdiv(n, rows), len(x))](x, x.stride(0), weight, bias, out, n, k, rows, num_warps=warps)
    return out


@chained
@triton.jit
def _gate_and_up(
    x: tl.tensor, experts: tl.tensor, matrices: tl.tensor, bias: tl.tensor, out: tl.tensor, load: tl.tensor,
    EXPERTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
) -> None:  # fmt: skip
    lead()
    choice, row = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    expert = tl.load(experts + choice).to(tl.int64)
    if (expert < 0) | (expert >= EXPERTS):
        return
    matrices += expert * (2 * N * K)
    gate_rows, up_rows = _rows(matrices, row, N, K), _rows(matrices + N * K, row, N, K)
    gate, up = _times(gate_rows, x, K), _times(up_rows, x, K)
    if bias is not None:
        gate += tl.load(bias + expert * (2 * N) + row % N)
        up += tl.load(bias + expert * (2 * N) + N + row % N)
    tl.store(out + choice * N + row, activated(gate, up, SLOPE, CUBIC, LIMIT, SHIFT), row < N)
    if tl.program_id(0) == 0:
        tl.atomic_add(load + expert + tl.arange(0, 2) * EXPERTS, 1, sem="relaxed")


@chained
@triton.jit
def _down(
    x: tl.tensor, experts: tl.tensor, weights: tl.tensor, matrices: tl.tensor, bias: tl.tensor, out: tl.tensor,
    EXPERTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    choice, row = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    expert = tl.load(experts + choice, volatile=True).to(tl.int64)  # `_gate_and_up` has waited for it
    if (expert < 0) | (expert >= EXPERTS):
        lead()
        return
    rows = _rows(matrices + expert * (N * K), row, N, K)
    lead()
    result = _times(rows, x + choice * K, K)
    if bias is not None:
        result += tl.load(bias + expert * N + row % N)
    tl.store(out + choice * N + row, result * tl.load(weights + choice), row < N)


def experts(routed: Routed, gate_up: Tensor, down: Tensor, load: Tensor, form: ExpertForm) -> Tensor:
    (x, chosen, weights), choices, (count, hidden, width) = routed, routed.experts.shape[1], down.shape
    inner, out = x.new_empty((choices, width)), x.new_empty((1, choices, hidden))
    rows, warps = tiles.single_tile(choices * width, hidden, matrices=2)
    _gate_and_up[(triton.cdiv(width, rows), choices)](
        x, chosen, gate_up, form.gate_up_bias, inner, load, count, width, hidden, rows, *form.activation,
        num_warps=warps,
    )  # fmt: skip
    rows, warps = tiles.single_tile(choices * hidden, width)
    _down[(triton.cdiv(hidden, rows), choices)](
        inner, chosen, weights, down, form.down_bias, out, count, hidden, width, rows, num_warps=warps
    )
    return out
