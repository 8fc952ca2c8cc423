"""Tries tile sizes, and prints the best for each shape: the source of afmesh/kernels/triton/tiles.py."""

from functools import partial
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources

from afmesh.kernels.triton import tiles
from afmesh.kernels.triton.tiles import Tile
from benchmarks.kernels import time_attention, time_experts
from benchmarks.shapes import SPEC

_FEW = [(32, 256, 4, 4), (16, 256, 2, 4), (32, 128, 4, 6), (64, 128, 4, 4), (16, 128, 2, 6), (64, 256, 4, 3)]
_THIN = [(64, 128, 4, 3), (64, 64, 4, 4), (64, 128, 4, 4), (128, 64, 4, 3), (128, 128, 8, 3), (64, 256, 4, 3)]
_WIDE = [(64, 64, 4, 4), (128, 64, 8, 3), (128, 64, 8, 4), (128, 64, 4, 3), (256, 64, 8, 3), (64, 64, 8, 3)]
EXPERT_TILES = {
    1: [Tile(16, *rest) for rest in _FEW],
    16: [Tile(16, *rest) for rest in _THIN],
    64: [Tile(16, *rest) for rest in _THIN],
    256: [Tile(32, *rest) for rest in _THIN],
    512: [Tile(64, *rest) for rest in _WIDE],
    1024: [Tile(rows, *rest) for rows in (64, 128) for rest in _WIDE],
    2048: [Tile(rows, *rest) for rows in (64, 128) for rest in _WIDE],
    4096: [Tile(rows, *rest) for rows in (64, 128) for rest in _WIDE],
}
_DECODE = [(64, 4, 3), (64, 4, 5), (64, 4, 7), (128, 4, 3), (128, 4, 5), (32, 2, 5), (64, 2, 3)]
DECODE_TILES = [Tile(16, columns, fill, *rest) for columns, *rest in _DECODE for fill in (1, 2, 4, 8)]
PREFILL_TILES = [
    Tile(rows, columns, 0, warps, stages)
    for rows, warps in ((128, 8), (64, 4))
    for columns in (64, 128)
    for stages in (3, 5)
]


def rank(label, candidates, chooser, choose, measure):
    times = {}
    for tile in candidates:
        with mock.patch.object(tiles, chooser, return_value=choose(tile)):
            try:
                times[tuple(tile)] = measure()
            except OutOfResources:
                continue
    best = sorted(times, key=times.get)[:4]
    print(f"{label}: now {measure():.1f} us;", ", ".join(f"{tile} {times[tile]:.1f}" for tile in best), flush=True)


def main():
    like = torch.empty(1, dtype=torch.bfloat16, device="cuda")
    for tokens, candidates in EXPERT_TILES.items():
        up, down = tiles.expert_tiles(tokens * SPEC.top_k, SPEC.experts, like)
        measure = partial(time_experts, tokens)
        rank(f"up {tokens}", candidates, "expert_tiles", lambda tile: (tile, down), measure)  # noqa: B023
        rank(f"down {tokens}", candidates, "expert_tiles", lambda tile: (up, tile), measure)  # noqa: B023
    for shape in ((1, 1024), (16, 1024), (64, 1024), (64, 4096)):
        rank(f"decode {shape}", DECODE_TILES, "attention_tile", lambda tile: tile, partial(time_attention, *shape))
    rank("prefill", PREFILL_TILES, "attention_tile", lambda tile: tile, partial(time_attention, 1, 2048, 2048))


if __name__ == "__main__":
    main()
