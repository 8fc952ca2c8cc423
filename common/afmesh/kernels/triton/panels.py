"""Fetches matrices that the CPU keeps as panels, straight from its pinned memory, and widens them on the way.

cpu/panels.c and cpu/packed.c have the layouts. A program's reads are contiguous, as the bus needs them.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels import packed
from afmesh.kernels.cpu.panels import SCALES
from afmesh.kernels.triton.frames import pointer
from afmesh.kernels.types import Panels

_DEPTH, _MIDDLE = tl.constexpr(128), tl.constexpr(packed.MIDDLE)


@triton.jit
def _floats(panel: tl.tensor, narrow: tl.tensor, depth: tl.tensor, K: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    if narrow:
        words = tl.load(pointer(panel, tl.int32) + depth * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :], depth < K)
        bits = tl.join(words << 16, words >> 16 << 16).permute(0, 2, 1).reshape(_DEPTH, WIDTH)
    else:
        bits = tl.load(pointer(panel, tl.int32) + depth * WIDTH + tl.arange(0, WIDTH)[None, :], depth < K)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _spread(
    first: tl.tensor, begin: tl.tensor, K: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """Of entries [K / SPAN, WIDTH], each of which stands for SPAN columns."""
    entry = begin // SPAN + tl.arange(0, _DEPTH // SPAN)[:, None]
    entries = tl.load(first + entry * WIDTH + tl.arange(0, WIDTH)[None, :], entry * SPAN < K, 0)
    return tl.broadcast_to(entries[:, None, :], (_DEPTH // SPAN, SPAN, WIDTH)).reshape(_DEPTH, WIDTH)


@triton.jit
def _unpacked(
    panel: tl.tensor, begin: tl.tensor, K: tl.constexpr, WIDTH: tl.constexpr,
    GROUP: tl.constexpr, FP4: tl.constexpr, SCALE: tl.constexpr, ZEROS: tl.constexpr, FACTORS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    ENTRIES: tl.constexpr = (K + GROUP - 1) // GROUP * WIDTH
    codes = _spread(pointer(panel, tl.int32), begin, K, WIDTH, 8) >> (tl.arange(0, _DEPTH) % 8 * 4)[:, None] & 15
    panel += K * WIDTH // 2
    scales = _spread(panel.to(tl.pointer_type(SCALE)), begin, K, WIDTH, GROUP)
    scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True) if tl.uint8 == SCALE else scales.to(tl.float32)
    panel += ENTRIES * SCALE.primitive_bitwidth // 8
    if FP4:  # as the lowest exponents of a float16
        values = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 16384
    elif ZEROS:
        values = (codes - _spread(panel.to(tl.pointer_type(tl.uint8)), begin, K, WIDTH, GROUP).to(tl.int32)).to(
            tl.float32
        )
    else:
        values = (codes - _MIDDLE).to(tl.float32)
    if FACTORS:
        scales *= tl.load((panel + ZEROS * ENTRIES).to(tl.pointer_type(tl.float32)) + tl.arange(0, WIDTH))[None, :]
    return values * scales


@triton.jit
def _fetch(
    table: tl.tensor, out: tl.tensor, N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
    FP4: tl.constexpr, SCALE: tl.constexpr, ZEROS: tl.constexpr, FACTORS: tl.constexpr, ORDERED: tl.constexpr,
) -> None:  # fmt: skip
    """`table` has four entries for each matrix: its address, a panel's bytes, whether it is narrow, and its order."""
    begin, number, matrix = tl.program_id(0) * _DEPTH, tl.program_id(1), tl.program_id(2).to(tl.int64)
    table += 4 * matrix
    panel, depth = tl.load(table) + number * tl.load(table + 1), begin + tl.arange(0, _DEPTH)[:, None]
    if GROUP:
        values = _unpacked(panel, begin, K, WIDTH, GROUP, FP4, SCALE, ZEROS, FACTORS)
    else:
        values = _floats(panel, tl.load(table + 2), depth, K, WIDTH)
    column = tl.load(pointer(tl.load(table + 3), tl.int32) + depth, depth < K, 0) if ORDERED else depth
    row = number * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(out + (matrix * N + row) * K + column, values, (row < N) & (depth < K))


def table_of(panels: Panels, reach: Callable[[int], int]) -> Tensor:
    """A row for each matrix. `reach` turns an address of the host's into the device's."""
    size = len(panels.held) // len(panels.table)
    count = triton.cdiv(panels.n, panels.width)
    own = zip(panels.held[::size], panels.table.tolist(), strict=True)
    return torch.tensor(
        [(reach(at), len(held) // count, narrow, order and reach(order)) for held, (at, narrow, *_, order) in own]
    )


def fetch(panels: Panels, table: Tensor, out: Tensor) -> None:
    """Into the first of `out` [matrices, n, k]. `table` has some rows of `table_of`, on the device."""
    group, fp4, scale, zeros, factors, _, order = panels.table[0, 2:].tolist()
    scale = getattr(tl, str(SCALES[scale]).removeprefix("torch."))
    grid = triton.cdiv(panels.k, _DEPTH.value), triton.cdiv(panels.n, panels.width), len(table)
    _fetch[grid](table, out, panels.n, panels.k, panels.width, group, fp4, scale, zeros, factors, bool(order))
