"""Block-scaled FP8, in plain torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from afmesh.spec.sizes import FP8_BLOCK

DTYPE = torch.float8_e4m3fn
LARGEST = 448.0


class Fp8(NamedTuple):
    """Stands for each value times the scale of its block. Blocks at the edges may be cut short."""

    values: Tensor  # [..., rows, columns]
    scales: Tensor  # [..., blocks of rows, blocks of columns] float32


def _in_blocks(matrix: Tensor, rows: int) -> Tensor:
    padded = F.pad(matrix.float(), (0, -matrix.shape[1] % FP8_BLOCK, 0, -len(matrix) % rows))
    return padded.view(len(padded) // rows, rows, -1, FP8_BLOCK)


def _from_blocks(blocks: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return blocks.flatten(2).flatten(0, 1)[: shape[0], : shape[1]].contiguous().to(dtype)


def quantize(matrix: Tensor, rows: int = FP8_BLOCK) -> Fp8:
    """Scales are powers of two. So a value keeps its digits whatever shares its block, and however often it is done."""
    blocks = _in_blocks(matrix, rows)
    least = (blocks.abs().amax((1, 3)) / LARGEST).clamp_(min=2.0**-40)
    scales = ((least.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return Fp8(_from_blocks(blocks / scales[:, None, :, None], matrix.shape, DTYPE), scales)


def dequantize(matrix: Fp8, dtype: torch.dtype, rows: int = FP8_BLOCK) -> Tensor:
    return _from_blocks(_in_blocks(matrix.values, rows) * matrix.scales[:, None, :, None], matrix.values.shape, dtype)
