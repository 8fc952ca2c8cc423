"""Turns words of 4-bit values into a product's operand, in registers, two values to an instruction.

strips.py has the layout. Only a GPU has arithmetic on pairs: in float32, and in Triton's interpreter, the same bits are
taken apart first.
"""

import torch
import triton
import triton.language as tl

from afmesh.kernels import packed
from afmesh.kernels.triton import strips

_SIGN_BITS = tl.constexpr(strips.SIGN_BITS)
_BFLOAT_BITS, _FLOAT_BITS = (tl.constexpr(strips.SIZE_BITS[half]) for half in (torch.bfloat16, torch.float16))
_MIDDLE = tl.constexpr(packed.MIDDLE)
_BOTH = tl.constexpr(0x10001)
_PAIRS = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def _moved(words: tl.tensor, SOURCE: tl.constexpr, TARGET: tl.constexpr, MASK: tl.constexpr) -> tl.tensor:
    """In both halves."""
    shifted = words << (TARGET - SOURCE) if TARGET >= SOURCE else words >> (SOURCE - TARGET)
    return shifted & ((MASK << TARGET) * _BOTH)


@triton.jit
def _halves(words: tl.tensor, J: tl.constexpr, FP4: tl.constexpr, FLOAT16: tl.constexpr) -> tl.tensor:
    """The bits of two floats: FP4 values with the lowest exponents, or integers plus strips.integer_bias."""
    if FP4:
        BITS: tl.constexpr = _FLOAT_BITS if FLOAT16 else _BFLOAT_BITS
        halves = _moved(words, BITS[J], BITS[0], 7) | _moved(words, _SIGN_BITS[J], 15, 1)
    else:
        BIAS: tl.constexpr = (0x6400 if FLOAT16 else 0x4300) * _BOTH
        if _PAIRS:  # (a & b) | c, of which the compiler makes two instructions if b and c are constants
            others = tl.full(words.shape, 15 * _BOTH, tl.uint32), tl.full(words.shape, BIAS, tl.uint32)
            PTX: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
            halves = tl.inline_asm_elementwise(
                PTX, "=r,r,r,r", [words >> 4 * J, others[0], others[1]], tl.uint32, True, 1
            )
        else:
            halves = _moved(words, 4 * J, 0, 15) | BIAS
    return halves


@triton.jit
def _floats(bits: tl.tensor, FLOAT16: tl.constexpr) -> tl.tensor:
    """Of the low half."""
    if FLOAT16:
        floats = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        floats = (bits << 16).to(tl.float32, bitcast=True)
    return floats


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, FLOAT16: tl.constexpr) -> tl.tensor:
    PTX: tl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;" if FLOAT16 else "fma.rn.bf16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def _pair(
    words: tl.tensor, scale: tl.tensor, less: tl.tensor, J: tl.constexpr, FP4: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """[..., 2]. `less` has the bits of minus the zero in both halves, and so has a `scale` of 16 bits."""
    FLOAT16: tl.constexpr = tl.float16 == DTYPE
    halves = _halves(words, J, FP4, FLOAT16)
    if _PAIRS and tl.float32 != DTYPE:
        if not FP4:
            halves = _fma(
                halves, tl.full(words.shape, (0x3C00 if FLOAT16 else 0x3F80) * _BOTH, tl.uint32), less, FLOAT16
            )
        halves = _fma(halves, scale, tl.zeros_like(halves), FLOAT16)
        pair = tl.join(halves.to(tl.uint16), (halves >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)
    else:
        low, high = _floats(halves, FLOAT16), _floats(halves >> 16, FLOAT16)
        if not FP4:
            low, high = low + _floats(less, FLOAT16), high + _floats(less, FLOAT16)
        times = scale if scale.dtype == tl.float32 else _floats(scale, FLOAT16)
        pair = tl.join(low * times, high * times).to(DTYPE)
    return pair


@triton.jit
def _doubled(halves: tl.tensor) -> tl.tensor:
    return halves.to(tl.uint16, bitcast=True).to(tl.uint32) * _BOTH


@triton.jit
def _for_words(by_group: tl.tensor, WORDS: tl.constexpr, RUN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """From [rows, groups] to [rows, WORDS]: for the first two of a word's pairs, and for the others."""
    ROWS: tl.constexpr = by_group.shape[0]
    if by_group.shape[1] * 2 == WORDS and RUN < 8:  # a word then spans two groups of 16
        first, second = tl.split(by_group.reshape(ROWS, WORDS // 4, 2))
    else:
        first, second = by_group, by_group
    SHAPE: tl.constexpr = ROWS, first.shape[1], WORDS // first.shape[1]
    first = tl.broadcast_to(first.reshape(ROWS, first.shape[1], 1), SHAPE).reshape(ROWS, WORDS)
    return first, tl.broadcast_to(second.reshape(ROWS, second.shape[1], 1), SHAPE).reshape(ROWS, WORDS)


@triton.jit
def widen(words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, RUN: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """[rows, depth], of words [rows, depth / 8] and of scales and any zeros [rows, groups]."""
    ROWS: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    FP4: tl.constexpr = scales.dtype == tl.uint8
    FLOAT16: tl.constexpr = tl.float16 == DTYPE
    words = words.to(tl.uint32, bitcast=True)
    if FP4:
        scales = scales.to(tl.uint32) * (_BOTH << (7 if FLOAT16 else 4)) + (0 if FLOAT16 else 0x7000 * _BOTH)
    elif tl.float32 != DTYPE:
        scales = _doubled(scales)
    early, late = _for_words(scales, WORDS, RUN)
    if zeros is None:
        less_early = tl.full(words.shape, ((0xE400 if FLOAT16 else 0xC300) + _MIDDLE) * _BOTH, tl.uint32)
        less_late = less_early
    else:
        less_early, less_late = _for_words(_doubled(zeros), WORDS, RUN)
    even = tl.join(_pair(words, early, less_early, 0, FP4, DTYPE), _pair(words, late, less_late, 2, FP4, DTYPE))
    odd = tl.join(_pair(words, early, less_early, 1, FP4, DTYPE), _pair(words, late, less_late, 3, FP4, DTYPE))
    values = tl.join(even, odd).reshape(ROWS, WORDS, 2, 4).permute(0, 1, 3, 2)  # [rows, word, pair, half]
    return values.reshape(ROWS, WORDS // 4, 4, 8 // RUN, RUN).permute(0, 1, 3, 2, 4).reshape(ROWS, 8 * WORDS)
