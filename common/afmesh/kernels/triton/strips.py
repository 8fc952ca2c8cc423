"""Lays 4-bit matrices out so that a thread loads whole words, and finds in each just what its matrix instruction takes.

A strip is 8 rows, kept as [k / 64, 8 rows, 8 words], so a program reads each of its strips from end to end.
Four words cover 32 columns, and take `run` of them in turn, as the four threads of a quad do of an operand. A word has
its even columns in its low half, and its odd ones in its high. Scales and negated zeros are [strips, groups, 8 rows].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from afmesh.kernels.packed import Packed, float_scales, to_nibbles
from afmesh.kernels.types import Strips

STRIP, CHUNK = 8, 64
# Where FP4 value j of a half has its sign, and the lowest of its other three bits. Two need no shift of their own.
SIGN_BITS = 15, 12, 14, 13
SIZE_BITS = {torch.bfloat16: (6, 3, 0, 9), torch.float16: (9, 6, 3, 0)}
_SCALE_EXPONENT = 29  # of a row's largest FP4 scale, among the 5 bits that a scale has for that


def half_of(dtype: torch.dtype) -> torch.dtype:
    """The type that bits are first read as."""
    return torch.float16 if dtype == torch.float16 else torch.bfloat16


def _has_warp_groups(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


def _words(matrix: Packed, dtype: torch.dtype, run: int) -> Tensor:
    rows = len(matrix.codes)
    halves = torch.zeros((rows, matrix.shape[1] // 32, 4, 2), dtype=torch.int16, device=matrix.codes.device)
    by_word = to_nibbles(matrix.codes).view(rows, -1, 8 // run, 4, run).transpose(2, 3).reshape(rows, -1, 4, 4, 2)
    for j, codes in enumerate(by_word.short().unbind(3)):
        if matrix.fp4:
            halves |= (codes & 7) << SIZE_BITS[half_of(dtype)][j] | codes >> 3 << SIGN_BITS[j]
        else:
            halves |= codes << 4 * j
    return halves.view(torch.int32).view(rows // STRIP, STRIP, -1, CHUNK // 8).transpose(1, 2).contiguous()


def _by_strip(by_row: Tensor) -> Tensor:
    return by_row.reshape(len(by_row) // STRIP, STRIP, -1).mT.contiguous()


def _byte_scales(matrix: Packed) -> tuple[Tensor, Tensor]:
    """Each scale as 5 bits of exponent and 3 of mantissa, which hold MXFP4's and NVFP4's, and a factor for each row.

    The kernel moves an FP4 value's bits into a float's lowest exponents, and its scale's into the highest. Their
    product is value * scale / factor. A scale below 2^-28 of its row's largest is raised to that.
    """
    scales = float_scales(matrix.scales)
    powers = (scales.amax(1).view(torch.int32) & 0x7F800000).clamp_(min=0x800000).view(torch.float32)
    bits = ((scales / powers[:, None]).view(torch.int32) >> 20) - ((127 - _SCALE_EXPONENT) << 3)
    return bits.clamp_(8, 255).to(torch.uint8), powers if matrix.factors is None else powers * matrix.factors


def _one(matrix: Packed, dtype: torch.dtype, run: int) -> tuple[Tensor | None, ...]:
    n, k = matrix.shape
    whole = matrix.padded(n + -n % STRIP, k + -k % CHUNK)
    if whole.fp4:
        scales, factors = _byte_scales(whole)
        return _words(whole, dtype, run), _by_strip(scales), None, factors, matrix.order
    zeros = None if whole.zeros is None else _by_strip(-integer_bias(dtype) - whole.zeros.to(half_of(dtype)))
    return _words(whole, dtype, run), _by_strip(whole.scales.to(dtype)), zeros, None, matrix.order


def integer_bias(dtype: torch.dtype) -> int:
    """The float whose last bit counts one, so that an integer's bits can be put there."""
    return 1024 if dtype == torch.float16 else 128


def stack(matrices: Sequence[Packed], dtype: torch.dtype) -> Strips:
    """For products with inputs of that type."""
    run = 2 if _has_warp_groups(matrices[0].codes.device) else 8 if matrices[0].fp4 else 4  # as Triton chooses
    return _joined([_one(matrix, dtype, run) for matrix in matrices], *matrices[0].shape, matrices[0].group, run)


def pick(chosen: Sequence[tuple[Strips, int]]) -> Strips:
    each = [[None if field is None else field[index] for field in own[:5]] for own, index in chosen]
    return _joined(each, *chosen[0][0][5:])


def _joined(each: Sequence[Sequence[Any]], n: int, k: int, group: int, run: int) -> Strips:
    words, scales, zeros, factors, order = (
        None if own[0] is None else torch.stack(own) for own in zip(*each, strict=True)
    )
    assert words is not None
    assert scales is not None
    return Strips(words, scales, zeros, factors, order, n, k, group, run)
