"""Rows that a program reads from end to end through shared memory, a stretch in each turn, and 4-bit strips as such."""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from afmesh.kernels.triton.hopper.pipes import copy, room
from afmesh.kernels.triton.strips import STRIP
from afmesh.kernels.triton.widening import widen

_STRIP = gl.constexpr(STRIP)

# Shared memory [stages, rows, a stretch]; the first stretch's addresses, and their places in it; a row's length;
# which rows are wanted; and the turns that a stretch lasts. Triton 3.6 forgets the names in a nested tuple.
Stream: TypeAlias = gl.tuple


@gluon.constexpr_function
def copying(rows: int, columns: int, bits: int, warps: int) -> gl.BlockedLayout:
    """A thread takes 4 to 16 bytes."""
    each = min(max(rows * columns // (32 * warps), 32 // bits), 128 // bits)
    across = min(columns // each, 32)
    return gl.BlockedLayout([1, each], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def _quads(warps: int) -> gl.BlockedLayout:
    """[strips, chunks * 8 rows, 4 words]. A warp's part of a product is two strips."""
    return gl.BlockedLayout([2, 1, 1], [1, 8, 4], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def of_strips(
    source: gl.tensor, strips: gl.tensor, LENGTH: gl.constexpr, STAGES: gl.constexpr, STRETCH: gl.constexpr,
    TURNS: gl.constexpr,
) -> Stream:  # fmt: skip
    entry = gl.arange(0, STRETCH, gl.SliceLayout(0, strips.type.layout.parent))[None, :]
    SHAPE: gl.constexpr = STAGES, strips.shape[0], STRETCH
    stages = gl.allocate_shared_memory(source.dtype.element_ty, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    return stages, source + (strips * LENGTH)[:, None] + entry, entry, LENGTH, True, TURNS


@gluon.jit
def of_tokens(
    x: gl.tensor, listed: gl.tensor, rows: gl.tensor, PAIRS_A_ROW: gl.constexpr, K: gl.constexpr,
    STAGES: gl.constexpr, HEIGHT: gl.constexpr, DEPTH: gl.constexpr,
) -> Stream:  # fmt: skip
    """A tall one reads the first token for its spare rows, which costs less than their masks."""
    LAYOUT: gl.constexpr = copying(HEIGHT, DEPTH, 16, gl.num_warps())
    row, entry = gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT)), gl.arange(0, DEPTH, gl.SliceLayout(0, LAYOUT))
    token = (gl.load(listed + row, row < rows, 0) // PAIRS_A_ROW).to(gl.int64)
    addresses, wanted = x + (token * K)[:, None] + entry[None, :], True if HEIGHT > 32 else (row < rows)[:, None]
    return room(x.dtype.element_ty, [STAGES, HEIGHT, DEPTH]), addresses, entry[None, :], K, wanted, 1


@gluon.jit
def fetch(streams: gl.tuple, turn: gl.tensor, stage: gl.tensor) -> None:
    """Starts to. What lies past a row's end becomes zeros."""
    for each in gl.static_range(len(streams)):
        stages, addresses, entry, length, wanted, turns = streams[each]
        at = turn // turns * stages.shape[2]
        copy(stages.index(stage), addresses + at, (entry < length - at) & wanted)


@gluon.jit
def _part(own: Stream, stage: gl.tensor, PART: gl.constexpr, PARTS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    WHOLE: gl.constexpr = own[0].shape[2]
    SIZE: gl.constexpr = max(WHOLE // PARTS, _STRIP)
    return own[0].index(stage).slice(PART * WHOLE // PARTS // SIZE * SIZE, SIZE, 1).load(LAYOUT)


@gluon.jit
def _for_quads(by_row: gl.tensor) -> gl.tensor:
    own = gl.convert_layout(by_row, gl.SliceLayout(2, _quads(gl.num_warps())), assert_trivial=True)
    return own[:, :, None].broadcast_to(own.shape[0], _STRIP, 4).reshape(own.shape[0] * _STRIP, 4)


@gluon.jit
def _for_words(by_group: gl.tensor, WORDS: gl.constexpr, RUN: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """As in widening.py, from one chunk's [strips, one or two groups * 8 rows]."""
    if by_group.shape[1] > _STRIP:
        first, second = gl.split(by_group.reshape(by_group.shape[0], 2, _STRIP).permute(0, 2, 1))
    else:
        first, second = by_group, by_group
    return _for_quads(first), _for_quads(second)


@gluon.jit
def chunk_of(
    matrix: gl.tuple, stage: gl.tensor, CHUNK: gl.constexpr, CHUNKS: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tensor:
    """[rows, 32], widened. `matrix` has the streams of words, scales and any zeros."""
    QUADS: gl.constexpr = _quads(gl.num_warps())
    words = _part(matrix[0], stage, CHUNK, CHUNKS, gl.BlockedLayout([2, 1], [1, 32], [gl.num_warps(), 1], [1, 0]))
    words = gl.convert_layout(words.reshape(words.shape[0], _STRIP, 4), QUADS, assert_trivial=True)
    scales = _part(matrix[1], stage, CHUNK, CHUNKS, gl.SliceLayout(2, QUADS))
    zeros = _part(matrix[2], stage, CHUNK, CHUNKS, gl.SliceLayout(2, QUADS)) if len(matrix) == 3 else None
    return widen(words.reshape(words.shape[0] * _STRIP, 4), scales, zeros, 2, DTYPE, _for_words)
