"""Tile sizes by shape, timed on an H100 or H200. Nothing is tuned at start-up.

GPUs with less shared memory get smaller tiles, which tests/integration/test_tiles.py shows to fit.
tests/benchmarks/tune.py ranks those for experts and for heads up to 128 wide, and mixers.py those of other mixers.
"""

from typing import NamedTuple

import torch

from afmesh.kernels.triton.contexts import Context, Sizes
from afmesh.kernels.triton.gpu import GPU
from afmesh.spec.sizes import FP8_BLOCK


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int  # along the summed dimension
    warps: int
    stages: int


def expert_tiles(pairs: int, experts: int, like: torch.Tensor) -> tuple[Tile, Tile]:
    """For the gate and up projections, and for the down projection, of `pairs` (token, expert) choices.

    Rows that are no power of two are the most of an expert's last tile. Its others have 32 fewer.
    """
    rows = pairs / experts
    if like.element_size() == 1:
        tile = _fp8_expert_tile(rows)
        return tile, tile
    if like.element_size() == 4 or not GPU.roomy:
        tile = Tile(16 if rows <= 16 else 64, 64, 32 if like.element_size() == 4 else 64, 4, 3)
        return tile, tile
    if pairs <= 16:
        return Tile(16, 16, 256, 2, 4), Tile(16, 64, 128, 4, 4)
    if rows <= 8 and like.shape[-1] <= 512:  # a short sum, so each program takes more columns
        return Tile(16, 64, 128, 4, 3), Tile(16, 128, 128, 4, 3)
    if rows <= 8:
        return Tile(16, 64, 128, 4, 4), Tile(16, 64, 128, 4, 4)
    if rows <= 20:
        return Tile(32, 64, 128, 4, 4), Tile(32, 64, 128, 4, 3)
    if rows <= 48:
        return Tile(64, 64, 64, 4, 4), Tile(64, 128, 64, 4, 3)
    if rows <= 80:
        return Tile(96, 64, 64, 4, 4), Tile(96, 128, 64, 4, 3)
    return Tile(160, 128, 64, 8, 4), Tile(160, 256, 64, 8, 4)


def _fp8_expert_tile(rows: float) -> Tile:
    """With room above the mean, so that most experts fit in one tile."""
    if rows <= 21:
        return Tile(16 if rows <= 10 else 32, 64, FP8_BLOCK, 4, 3)
    if not GPU.roomy:
        return Tile(64, 64, FP8_BLOCK, 4, 4)
    if rows <= 48:
        return Tile(64, 128, FP8_BLOCK, 4, 4)
    return Tile(160, 64, FP8_BLOCK, 4, 4) if rows <= 512 else Tile(128, 128, FP8_BLOCK, 8, 4)


def fp8_tile(rows: int) -> Tile:
    """For a product with one FP8 matrix. `depth` is the programs wanted per processor."""
    if rows <= 32:
        return Tile(16 if rows <= 16 else 32, 64, 2, 4, 5)
    return Tile(64, 128, 2, 4, 4) if rows <= 192 else Tile(128, 128, 1, 8, 3)


def single_tile(n: int, k: int, matrices: int = 1) -> tuple[int, int]:
    """For one token: the rows that a program takes of each matrix, and its warps."""
    values = matrices << (k - 1).bit_length()
    rows = max(min(4096 // values, 1 << (n // (2 * GPU.processors)).bit_length() >> 1), 1)
    return rows, min(max(rows * values // 2048, 4), 16)


def row_span(rows: int, width: int) -> tuple[int, int]:
    """The columns and warps of a program that first looks its row up. With many rows, that is best done once."""
    span = 1024 if rows <= 64 else min(max(1 << (width - 1).bit_length(), 1024), 8192)
    return span, 8 if span > 4096 else 4


def attention_tile(like: torch.Tensor, context: Context, own: Sizes, sequences: int) -> Tile:
    """`rows` counts (token, head) pairs and `columns` cached tokens; `depth` is the programs wanted per processor."""
    width, decode = like.shape[-1], own.decode
    heads = min(max(1 << (own.group - 1).bit_length(), 16), 64)  # all that share a KV head, so that it is read once
    if like.element_size() == 4 or not GPU.roomy:
        if width > 128:
            return Tile(16, 16, 4, 4, 1)
        side = 128 // like.element_size()
        return Tile(heads, side, 4, 4, 2) if decode else Tile(side, side, 0, 4, 2)
    if width > 256 and context.values is not None:
        return Tile(heads, 32, 1, 4, 5) if decode else Tile(64, 32, 0, 8, 2)
    if width > 256:
        return Tile(heads if decode else 64, 32, 1, 8, 3)
    if width > 128 and decode:
        few_programs = context.keys.element_size() == 2 and len(context.keys) < 8
        return Tile(heads, 64, 1, 4, 5) if few_programs else Tile(heads, 64, 2, 4, 3)
    if width > 128:
        return Tile(128, 64, 0, 8, 2)
    if width <= 64 and decode:
        return Tile(heads, 128, 4, 4, 2)
    if not decode:
        return Tile(128, 64, 0, 8, 5)
    if (programs := sequences * len(context.keys)) <= GPU.processors // 2:
        return Tile(heads, 32, 2, 4, 7)
    return Tile(heads, 64, 2, 4, 7 if programs <= 2 * GPU.processors else 3)  # so that all run at once


def delta_step_tile(sequences: int) -> Tile:
    """`rows` counts the values of a head that one program takes, and `columns` those that it takes at once.

    With several warps, Triton would pass the state through shared memory to match the keys' layout.
    """
    return Tile(8, 8, 0, 1, 1) if sequences <= 8 else Tile(16, 4, 0, 1, 3)


def delta_tile(like: torch.Tensor) -> Tile:
    """`rows` counts a chunk's tokens, and `columns` the values of a head that one program takes."""
    if like.element_size() == 4:
        return Tile(32, 16, 0, 4, 1)
    return Tile(64, 32, 0, 4, 3 if GPU.roomy else 1)


def index_tile(like: torch.Tensor) -> Tile:
    """`columns` counts the tokens that are scored at once, and `rows` the scores that are ranked at once.

    `depth` is the programs wanted per processor.
    """
    return Tile(4096, 32, 4, 4, 1) if like.element_size() == 4 else Tile(4096, 128, 8, 4, 3)
