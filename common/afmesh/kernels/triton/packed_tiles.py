"""Tile sizes for 4-bit matrices, timed on an H200.

`rows` counts tokens, and `columns` a matrix's rows, those of gate and up together.
tests/benchmarks/four_bits.py ranks them.
"""

import torch

from afmesh.kernels.triton.gpu import GPU
from afmesh.kernels.triton.tiles import Tile


def tile_for(rows: float, like: torch.Tensor) -> Tile:
    """For so many tokens an expert, with room above that mean: a second tile would widen the weights again."""
    if like.element_size() == 4:
        return Tile(16, 64, 64, 4, 2)
    if rows <= 0.3:  # so few experts that wider tiles would leave processors idle
        return Tile(16, 64, 256, 4, 3)
    if rows <= 10:
        return Tile(16, 128, 64, 4, 5)
    if rows <= 22:
        return Tile(32, 128, 64, 4, 4)
    if rows <= 96 or not GPU.has_tma:
        return Tile(64, 128, 64, 4, 4)
    return Tile(128, 128, 64, 4, 4)
