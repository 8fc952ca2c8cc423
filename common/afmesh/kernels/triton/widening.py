"""Turns words of 4-bit values into a product's operand, in registers, two values to an instruction.

strips.py has the layout. Only a GPU has arithmetic on pairs: in float32, and in Triton's interpreter, the same bits are
taken apart first.
"""

import triton
import triton.language as tl

from afmesh.kernels import packed

_BOTH = tl.constexpr(0x10001)
_LESS_MIDDLE = tl.constexpr((0x8000 | packed.MIDDLE) * _BOTH.value)
_PAIRS = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def _fp4_halves(words: tl.tensor, J: tl.constexpr, FLOAT16: tl.constexpr) -> tl.tensor:
    """The bits of two floats. The last pair has the bits that the others leave, which one product puts in place."""
    if J == 3:
        words = (words & 0b11011 * _BOTH) * (1 << 3 | 1 << 8 | 1 << 14)
    elif J and _PAIRS:  # the compiler would split a rotation that is masked
        PTX: tl.constexpr = "shf.r.wrap.b32 $0, $1, $1, 3;" if J == 1 else "shf.r.wrap.b32 $0, $1, $1, 6;"
        words = tl.inline_asm_elementwise(PTX, "=r,r", [words], tl.uint32, True, 1)
    elif J:
        words = words >> 3 * J | words << 32 - 3 * J
    halves = words & 0x81C0 * _BOTH
    return halves * 9 & 0x8E00 * _BOTH if FLOAT16 else halves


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
def _times(a: tl.tensor, b: tl.tensor, FLOAT16: tl.constexpr) -> tl.tensor:
    return _fma(a, b, tl.cast(0, tl.uint32), FLOAT16)


@triton.jit
def _pair(
    words: tl.tensor, scale: tl.tensor, less: tl.tensor, J: tl.constexpr, FP4: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """[..., 2]. Any `less` has the bits of minus the zero in both halves, and so has a `scale` of 16 bits."""
    FLOAT16: tl.constexpr = tl.float16 == DTYPE
    # Every other integer stays where it is, and so comes out 16 times too large.
    halves = _fp4_halves(words, J, FLOAT16) if FP4 else words >> J // 2 * 8 & (15 * _BOTH << J % 2 * 4)
    middle = tl.cast(_LESS_MIDDLE, tl.uint32)
    if _PAIRS and tl.float32 != DTYPE:
        ONE: tl.constexpr = (0x3C00 - J % 2 * 0x1000 if FLOAT16 else 0x3F80 - J % 2 * 0x200) * _BOTH
        one = tl.cast(ONE, tl.uint32)
        if FP4:
            halves = _times(halves, scale, FLOAT16)
        elif less is None:  # a scale's product with this zero is exact, so one instruction does
            halves = _fma(
                halves, _times(scale, one, FLOAT16) if J % 2 else scale, _times(scale, middle, FLOAT16), FLOAT16
            )
        else:
            halves = _times(_fma(halves, one, less, FLOAT16), scale, FLOAT16)
        pair = tl.join(halves.to(tl.uint16), (halves >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)
    else:
        low, high = _floats(halves, FLOAT16), _floats(halves >> 16, FLOAT16)
        if not FP4:
            negated = _floats(middle if less is None else less, FLOAT16)
            low, high = low * 16.0 ** -(J % 2) + negated, high * 16.0 ** -(J % 2) + negated
        times = scale if scale.dtype == tl.float32 else _floats(scale, FLOAT16)
        pair = tl.join(low * times, high * times).to(DTYPE)
    return pair


@triton.jit
def _doubled(halves: tl.tensor) -> tl.tensor:
    bits = halves.to(tl.uint16, bitcast=True)
    if _PAIRS:  # which costs nothing, as an instruction can name one half of a register for both
        both = tl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", [bits], tl.uint32, True, 1)
    else:
        both = bits.to(tl.uint32) * _BOTH
    return both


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
def widen(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, RUN: tl.constexpr, DTYPE: tl.constexpr,
    for_words: tl.constexpr = _for_words,
) -> tl.tensor:  # fmt: skip
    """[rows, depth], of words [rows, depth / 8] and of scales and any zeros, which `for_words` spreads over those."""
    ROWS: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    FP4: tl.constexpr = scales.dtype == tl.uint8
    FLOAT16: tl.constexpr = tl.float16 == DTYPE
    words = words.to(tl.uint32, bitcast=True)
    if FP4:
        scales = scales.to(tl.uint32) * (_BOTH << (7 if FLOAT16 else 4)) + (0 if FLOAT16 else 0x7000 * _BOTH)
    elif tl.float32 != DTYPE:
        scales = _doubled(scales)
    early, late = for_words(scales, WORDS, RUN)
    less_early, less_late = (None, None) if zeros is None else for_words(_doubled(zeros), WORDS, RUN)
    even = tl.join(_pair(words, early, less_early, 0, FP4, DTYPE), _pair(words, late, less_late, 2, FP4, DTYPE))
    odd = tl.join(_pair(words, early, less_early, 1, FP4, DTYPE), _pair(words, late, less_late, 3, FP4, DTYPE))
    values = tl.join(even, odd).reshape(ROWS, WORDS, 2, 4).permute(0, 1, 3, 2)  # [rows, word, pair, half]
    return values.reshape(ROWS, WORDS // 4, 4, 8 // RUN, RUN).permute(0, 1, 3, 2, 4).reshape(ROWS, 8 * WORDS)
