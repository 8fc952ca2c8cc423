"""Lays 4-bit matrices out so that a thread loads whole words, and finds in each just what its matrix instruction takes.

A strip is 8 rows, kept as [k / 32, 8 rows, 4 words], so a program reads each of its strips from end to end.
Those words cover 32 columns, and take `run` of them in turn, as the four threads of a quad do of an operand. A word has
four pairs of neighbours. Scales and negated zeros are [strips, groups, 8 rows].

The kernel reads a value's bits as a float with the lowest exponents, where floats are evenly spaced. So scales have the
highest exponents, and each row has a factor that puts its products right.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from afmesh.kernels.packed import Packed, float_scales
from afmesh.kernels.triton.gpu import GPU
from afmesh.kernels.types import Strips

STRIP, CHUNK = 8, 32
# For each pair of a word, where the even column has its four bits. The odd one's lie 16 further round the word.
_FP4_BITS = (6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (3, 4, 0, 1)
_INTEGER_BITS = tuple(tuple(range(first, first + 4)) for first in range(0, 16, 4))
_SCALE_EXPONENT = 29  # of a row's largest FP4 scale, among the 5 bits that a scale has for that


def _has_warp_groups() -> bool:
    return GPU.generation in (0, 9)


@functools.cache
def _pair_bits(fp4: bool, device: torch.device) -> Tensor:
    """[4, 256]: what a byte of codes adds to its word, as each of its pairs."""
    own = torch.tensor(_FP4_BITS if fp4 else _INTEGER_BITS)
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    return (bits << torch.cat([own, (own + 16) % 32], 1)[:, None]).sum(2).to(device, torch.int32)


def _words(matrix: Packed, run: int) -> Tensor:
    rows, table = len(matrix.codes), _pair_bits(matrix.fp4, matrix.codes.device)
    pairs = matrix.codes.view(rows, -1, 8 // run, 4, run // 2).transpose(2, 3).reshape(rows, -1, 4)
    words: Tensor = functools.reduce(torch.bitwise_or, (own[pairs[..., j].int()] for j, own in enumerate(table)))
    return words.view(rows // STRIP, STRIP, -1, CHUNK // 8).transpose(1, 2).contiguous()


def _by_strip(by_row: Tensor) -> Tensor:
    return by_row.reshape(len(by_row) // STRIP, STRIP, -1).mT.contiguous()


def _scales(matrix: Packed, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """With each row's factor. FP4's have 5 bits of exponent and 3 of mantissa, which hold MXFP4's and NVFP4's.

    One of those below 2^-28 of its row's largest is raised to that.
    """
    scales = float_scales(matrix.scales)
    powers = (scales.abs().amax(1).view(torch.int32) & 0x7F800000).clamp_(min=0x800000).view(torch.float32)
    scales, factors = scales / powers[:, None], powers if matrix.factors is None else powers * matrix.factors
    if matrix.fp4:
        bits = (scales.view(torch.int32) >> 20) - ((127 - _SCALE_EXPONENT) << 3)
        return bits.clamp_(8, 255).to(torch.uint8), factors
    half = torch.finfo(torch.float16 if dtype == torch.float16 else torch.bfloat16)
    return (scales / half.smallest_normal).to(dtype), factors / half.eps


def _one(matrix: Packed, dtype: torch.dtype, run: int) -> tuple[Tensor | None, ...]:
    n, k = matrix.shape
    whole = matrix.padded(n + -n % STRIP, k + -k % CHUNK)
    scales, factors = _scales(whole, dtype)
    zeros = None if whole.zeros is None else _by_strip(whole.zeros.short() | -0x8000)
    return _words(whole, run), _by_strip(scales), zeros, factors, matrix.order


def stack(matrices: Sequence[Packed], dtype: torch.dtype) -> Strips:
    """For products with inputs of that type."""
    run = 2 if _has_warp_groups() else 8 if matrices[0].fp4 else 4  # as Triton chooses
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
    assert factors is not None
    return Strips(words, scales, zeros, factors, order, n, k, group, run)
