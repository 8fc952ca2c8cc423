"""RMS norms, each in one pass with what comes before or after it."""

import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.triton.chaining import chained, follow


@chained
@triton.jit
def _add_norm(
    x: tl.tensor, x_stride: int, scale: float, residual: tl.tensor, weight: tl.tensor, eps: float,
    out: tl.tensor, out_stride: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gain = tl.load(weight + columns, inside).to(tl.float32)
    total = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        total = total * scale + tl.load(residual + row * WIDTH + columns, inside, 0.0).to(tl.float32)
        tl.store(residual + row * WIDTH + columns, total, inside)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    tl.store(out + row * out_stride + columns, normed * gain, inside)


def add_norm(x: Tensor, scale: float, residual: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> Tensor:
    tokens, width = x.shape
    block = triton.next_power_of_2(width)
    warps = min(max(block // 256, 1), 16)
    _add_norm[(tokens,)](
        x, x.stride(0), scale, residual, weight, eps, out, out.stride(0), width, block, num_warps=warps
    )
    return out


def norm(x: Tensor, weight: Tensor, eps: float, out: Tensor | None = None) -> None:
    add_norm(x, 1.0, None, weight, eps, x if out is None else out)


@chained
@triton.jit
def _gated_norm(
    x: tl.tensor, gate: tl.tensor, gate_stride: int, weight: tl.tensor, eps: float,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    token = tl.program_id(0).to(tl.int64)
    head, column = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS) & (column < WIDTH)
    x += (token * HEADS + head) * WIDTH + column
    values = tl.load(x, inside, 0.0).to(tl.float32)
    gates = tl.load(gate + token * gate_stride + head * WIDTH + column, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    tl.store(x, values * tl.load(weight + column, column < WIDTH).to(tl.float32) * gates * tl.sigmoid(gates), inside)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> None:
    tokens, heads, width = x.shape
    _gated_norm[(tokens, triton.cdiv(heads, 8))](
        x, gate, gate.stride(0), weight, eps, heads, width, 8, triton.next_power_of_2(width)
    )
