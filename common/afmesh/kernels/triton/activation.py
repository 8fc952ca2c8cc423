"""What joins an MLP's gate and up projections."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.triton.chaining import chained, follow
from afmesh.spec.model import SWIGLU, Activation


@triton.jit
def activated(
    gate: tl.tensor, up: tl.tensor, SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr
) -> tl.tensor:
    if LIMIT != 0:
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    if SHIFT != 0:
        up += SHIFT
    return gate * tl.sigmoid(gate * (SLOPE + CUBIC * gate * gate) if CUBIC != 0 else gate * SLOPE) * up


@chained
@triton.jit
def _activate(
    x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + row * 2 * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    up = tl.load(x + row * 2 * WIDTH + WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, activated(gate, up, SLOPE, CUBIC, LIMIT, SHIFT), column < WIDTH)


def activate(x: Tensor, activation: Activation = SWIGLU) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    out = torch.empty((rows, width), dtype=x.dtype, device=x.device)
    _activate[(rows, triton.cdiv(width, 1024))](x, out, width, 1024, *activation)
    return out
