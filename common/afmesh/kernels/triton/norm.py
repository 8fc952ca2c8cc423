"""The residual add and RMS norm, in one pass."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _add_norm(
    x: tl.tensor, x_stride: int, scale: float, residual: tl.tensor, weight: tl.tensor, eps: float,
    out: tl.tensor, out_stride: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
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


def norm(x: Tensor, weight: Tensor, eps: float) -> None:
    add_norm(x, 1.0, None, weight, eps, x)
