"""Tries tile sizes, and prints the best for each shape: the source of afmesh/kernels/triton/tiles.py.

make benchmark ARGS="tune [experts] [fp8_experts] [packed_experts] [attention]"
"""

import sys
from functools import partial
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources

from afmesh.kernels import fp8
from afmesh.kernels.triton import hopper, packed_tiles, tiles
from afmesh.kernels.triton.tiles import Tile
from afmesh.kernels.types import Routed
from benchmarks import four_bits
from benchmarks.kernels import KERNELS, randn, time_attention, time_experts
from benchmarks.shapes import SPEC, STEP3
from benchmarks.timing import microseconds

_FEW = [(32, 256, 4, 4), (16, 256, 2, 4), (32, 128, 4, 6), (64, 128, 4, 4), (16, 128, 2, 6), (64, 256, 4, 3)]
_THIN = [(64, 128, 4, 3), (64, 64, 4, 4), (64, 128, 4, 4), (128, 64, 4, 3), (128, 128, 8, 3), (64, 256, 4, 3)]
_WIDE = [(64, 64, 4, 4), (128, 64, 8, 3), (128, 64, 8, 4), (128, 64, 4, 3), (256, 64, 8, 4), (64, 64, 8, 3)]
EXPERT_TILES = {
    2: [Tile(16, *rest) for rest in _FEW],
    16: [Tile(16, *rest) for rest in _THIN],
    64: [Tile(16, *rest) for rest in _THIN],
    256: [Tile(32, *rest) for rest in _THIN],
    512: [Tile(64, *rest) for rest in _WIDE],
    1024: [Tile(rows, *rest) for rows in (64, 96, 128, 160) for rest in _WIDE],
    2048: [Tile(rows, *rest) for rows in (64, 96, 128, 160) for rest in _WIDE],
    4096: [Tile(rows, *rest) for rows in (64, 96, 128, 160) for rest in _WIDE],
}
_FP8_THIN = [(64, 128, 4, 3), (64, 128, 4, 5), (128, 128, 4, 4)]
_FP8_WIDE = [Tile(160, 64, 128, 4, 4), Tile(160, 128, 128, 8, 4), Tile(128, 128, 128, 8, 4), Tile(128, 128, 128, 8, 3)]
FP8_EXPERT_TILES = {  # by each expert's rows
    8: [Tile(16, *rest) for rest in _FP8_THIN],
    20: [Tile(32, *rest) for rest in _FP8_THIN],
    44: [Tile(64, *rest) for rest in _FP8_THIN],
    80: [Tile(96, 64, 128, 4, 4), Tile(128, 64, 128, 4, 4), *_FP8_WIDE],
    140: _FP8_WIDE,
    400: _FP8_WIDE,
    1024: _FP8_WIDE,
}
PACKED_TILES = [Tile(rows, *rest, 4, 3) for rows in (8, 16, 32) for rest in ((64, 256), (128, 128), (256, 128))]
PACKED_TILES += [Tile(rows, 128, 64, 4, stages) for rows in (32, 48, 96, 160) for stages in (3, 4)]
_DECODE = [(64, 4, 3), (64, 4, 5), (64, 4, 7), (128, 4, 3), (128, 4, 5), (32, 2, 5), (64, 2, 3)]
DECODE_TILES = [Tile(16, columns, fill, *rest) for columns, *rest in _DECODE for fill in (1, 2, 4, 8)]
PREFILL_TILES = [
    Tile(rows, columns, 0, warps, stages)
    for rows, warps in ((128, 8), (64, 4))
    for columns in (64, 128)
    for stages in (3, 5)
]


def rank(label, candidates, chooser, choose, measure, module=tiles):
    times = {}
    for tile in candidates:
        with mock.patch.object(module, chooser, return_value=choose(tile)):
            try:
                times[tuple(tile)] = measure()
            except OutOfResources:
                continue
    best = sorted(times, key=times.get)[:4]
    print(f"{label}: now {measure():.1f} us;", ", ".join(f"{tile} {times[tile]:.1f}" for tile in best), flush=True)


def experts():
    like = torch.empty(1, dtype=torch.bfloat16, device="cuda")
    for tokens, candidates in EXPERT_TILES.items():
        up, down = tiles.expert_tiles(tokens * SPEC.top_k, SPEC.experts, like)
        measure = partial(time_experts, tokens)
        rank(f"up {tokens}", candidates, "expert_tiles", lambda tile: (tile, down), measure)  # noqa: B023
        rank(f"down {tokens}", candidates, "expert_tiles", lambda tile: (up, tile), measure)  # noqa: B023


def fp8_experts():
    """Four of Step-3's."""
    hidden, width = STEP3["hidden_size"], STEP3["moe_intermediate_size"]
    shapes, load = ((2 * width, hidden), (hidden, width)), torch.zeros(2, 4, dtype=torch.int64, device="cuda")
    layers = [[KERNELS.stack([fp8.quantize(randn(shape) / 64)] * 4) for shape in shapes] for _ in range(3)]
    for rows, candidates in FP8_EXPERT_TILES.items():
        weights, chosen = torch.rand(rows, 4, device="cuda").sort()
        routed = Routed(randn(rows, hidden), chosen.int(), weights)
        measure = partial(microseconds, *(partial(KERNELS.experts, routed, *layer, load) for layer in layers))
        rank(f"fp8 {rows}", candidates, "expert_tiles", lambda tile: (tile, tile), measure)


def packed_experts():
    """On Hopper."""
    for shape, spec in four_bits.SHAPES.items():
        layers, _ = four_bits.stacks(shape, "mxfp4")
        for tokens in four_bits.TOKENS:
            mean, measure = tokens * spec.top_k / spec.experts, partial(four_bits.time_layer, shape, tokens, layers)
            candidates = [tile for tile in PACKED_TILES if min(mean, 96) <= tile.rows <= max(4 * mean, 16)]
            rank(f"{shape} {tokens}", candidates, "hopper_tile", lambda tile: tile, measure, packed_tiles)


def attention():
    for shape in ((1, 1024), (16, 1024), (64, 1024), (64, 4096)):
        rank(f"decode {shape}", DECODE_TILES, "attention_tile", lambda tile: tile, partial(time_attention, *shape))
    with mock.patch.object(hopper, "for_attention", return_value=None):  # whose kernel has only one size
        rank("prefill", PREFILL_TILES, "attention_tile", lambda tile: tile, partial(time_attention, 1, 2048, 2048))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (experts, fp8_experts, packed_experts, attention)}
    for name in sys.argv[1:] or parts:
        parts[name]()
