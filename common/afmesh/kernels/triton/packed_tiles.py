"""Tile sizes for 4-bit matrices, timed on an H200.

`rows` counts tokens, and `columns` a matrix's rows, those of gate and up together.
tests/benchmarks/tune.py ranks Hopper's.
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


def hopper_tile(pairs: int, experts: int) -> Tile:
    """For Hopper's own expert kernel, which takes the least of a few heights that holds a tile's tokens."""
    if pairs <= 16:
        return Tile(8, 64, 256, 4, 3)
    if (rows := pairs / experts) <= 20:
        return Tile(16 if rows <= 7 else 32, 128, 128, 4, 3)
    return Tile(48 if rows <= 40 else 160, 128, 64, 4, 4)
