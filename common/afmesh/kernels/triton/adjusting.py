"""Grammar masks, penalties and biases. How many there are is read on the device, so one graph serves any batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.types import Adjustments

_BLOCK = 1024


@triton.jit
def _mask(
    logits: tl.tensor, mask_rows: tl.tensor, masks: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(1).to(tl.int64)
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < WIDTH
    own = tl.load(mask_rows + row)
    words = tl.load(masks + tl.maximum(own, 0) * WORDS + token // 32, inside, 0)
    words = tl.where(own >= 0, words, -1)
    x = tl.load(logits + row * WIDTH + token, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + token, tl.where(((words >> (token % 32)) & 1) != 0, x, -float("inf")), inside)


@triton.jit
def _edit(
    out: tl.tensor, starts: tl.tensor, tokens: tl.tensor, penalties: tl.tensor, shifts: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    end = tl.load(starts + row + 1)
    for begin in range(tl.load(starts + row), end, BLOCK):
        at = begin + tl.arange(0, BLOCK)
        inside = at < end
        place = out + row * WIDTH + tl.load(tokens + at, inside, 0)
        x = tl.load(place, inside, 0.0)
        penalty = tl.load(penalties + at, inside, 1.0)
        tl.store(place, tl.where(x > 0, x / penalty, x * penalty) + tl.load(shifts + at, inside, 0.0), inside)


def adjust(logits: Tensor, adjustments: Adjustments) -> Tensor:
    mask_rows, starts, masks, tokens, penalties, shifts = adjustments
    rows, width = logits.shape
    out = torch.empty((rows, width), dtype=torch.float32, device=logits.device)
    _mask[(triton.cdiv(width, _BLOCK), rows)](logits, mask_rows, masks, out, width, masks.shape[1], _BLOCK)
    _edit[(rows,)](out, starts, tokens, penalties, shifts, width, _BLOCK)
    return out
