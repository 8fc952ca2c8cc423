"""The kernels of windowed, recurrent and sparse layers on a GPU, beside their memory floors.

make benchmark ARGS="mixers [--tune]". With --tune it also ranks tile sizes for kernels/triton/tiles.py.
"""

import sys
from dataclasses import replace
from functools import partial
from itertools import product
from unittest.mock import patch

import torch
from triton.runtime.errors import OutOfResources

from afmesh.kernels.triton import tiles
from afmesh.kernels.triton.tiles import Tile
from benchmarks.kernels import KERNELS, arange, paged_batch, randn
from benchmarks.load import row
from benchmarks.timing import copy_bandwidth, microseconds

COPIES = 6  # of a cache, so that none is found in the L2 cache


def delta(sequences, new):
    """Qwen3.5's: the convolution, the rule and the norm."""
    batch = replace(paged_batch(sequences, 2048, new), states=arange(sequences)[:, None].repeat(1, 2))
    batch.states[:, 1] += sequences * (new > 1)
    x, taps, norm, rates = randn(sequences * new, 12352), randn(4, 8192), randn(128), -randn(2, 32).abs().float()

    def layer(inputs, states):
        mixed = KERNELS.convolve(x[:, :8192], taps, inputs, batch)
        KERNELS.gated_norm(KERNELS.delta_rule(mixed, x[:, -64:], rates, states, batch), x[:, 8192:-64], norm, 1e-6)

    caches = [[randn(2 * sequences, *shape).float() for shape in ((3, 8192), (32, 128, 128))] for _ in range(COPIES)]
    return [partial(layer, *own) for own in caches], sum(own.nbytes for own in caches[0]) + x.nbytes


def attention(heads, kv_heads, dim, window, sequences, context, new=1):
    batch, q = replace(paged_batch(sequences, context, new), window=window), randn(sequences * new, heads, dim)
    caches, sinks = [randn(2, kv_heads, sequences * context, dim) for _ in range(COPIES)], randn(heads).float()
    calls = [partial(KERNELS.attend, q, cache, batch, dim**-0.5, dim, sinks) for cache in caches]
    return calls, caches[0].nbytes * min((window or context) + new - 1, context) // context + 2 * q.nbytes


def picking(sequences, context, new=1):
    """DeepSeek V3.2's."""
    batch, q, weights = (
        paged_batch(sequences, context, new),
        randn(sequences * new, 64, 128),
        randn(sequences * new, 64),
    )
    caches = [randn(1, 1, sequences * context, 128) for _ in range(COPIES)]
    return [partial(KERNELS.pick_tokens, q, weights, keys, batch, 2048, 32768) for keys in caches], caches[0].nbytes


def sparse(sequences, context, new=1):
    picked, q = picking(sequences, context, new)[0][0](), randn(sequences * new, 128, 576)
    caches = [randn(1, 1, sequences * context, 576) for _ in range(2)]
    calls = [partial(KERNELS.attend, q, cache, picked, 0.1, 512) for cache in caches]
    return calls, sequences * min(2048 * new, context) * 1152 + 2 * q.nbytes


def tiles_of(*choices):
    return [Tile(*sizes) for sizes in product(*choices)]


DECODE = "attention_tile", tiles_of([16], [32, 64, 128], [2, 4], [4], [2, 3, 5])
WIDE = "attention_tile", DECODE[1][:12]
WIDEST = "attention_tile", tiles_of([16], [16, 32], [1, 2], [4, 8], [3, 5])
STEP = "delta_step_tile", tiles_of([16, 32, 64], [4, 8, 16], [0], [1], [1, 3])
WALK = "delta_tile", tiles_of([32, 64], [16, 32], [0], [4], [2, 3])
INDEX = "index_tile", tiles_of([2048, 8192], [64, 128], [4, 8], [4], [3, 5])
FIXED = "", []
# What each times, the function that gives its tile, and others to try.
CASES = {
    "gated delta, 64 streams": (partial(delta, 64, 1), STEP),
    "gated delta, 1 stream": (partial(delta, 1, 1), STEP),
    "gated delta, prompt of 2,048": (partial(delta, 1, 2048), WALK),
    "gpt-oss, window, 64 x 1,024": (partial(attention, 64, 8, 64, 128, 64, 1024), DECODE),
    "gpt-oss, full, 64 x 1,024": (partial(attention, 64, 8, 64, 0, 64, 1024), DECODE),
    "Qwen3.5, full, 64 x 1,024": (partial(attention, 16, 2, 256, 0, 64, 1024), WIDE),
    "Gemma 4, window, 64 x 2,048": (partial(attention, 16, 8, 256, 1024, 64, 2048), WIDE),
    "Gemma 4, full, 64 x 2,048": (partial(attention, 16, 2, 512, 0, 64, 2048), WIDEST),
    "indexer, 64 x 16,384": (partial(picking, 64, 16384), INDEX),
    "indexer, 2,048 new of 16,384": (partial(picking, 1, 16384, 2048), INDEX),
    "sparse attention, 64 x 16,384": (partial(sparse, 64, 16384), FIXED),
    "sparse attention, 2,048 new of 16,384": (partial(sparse, 1, 16384, 2048), FIXED),
}


def ranked(calls, chooser, candidates):
    for tile in candidates:
        with patch.object(tiles, chooser, lambda *_, tile=tile: tile):
            try:
                yield round(microseconds(*calls), 1), tuple(tile)
            except OutOfResources:
                continue


def main():
    bandwidth = copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}\n\n| Layer | us | Memory floor, us |\n|---|---|---|")
    for name, (make, (chooser, candidates)) in CASES.items():
        calls, moved = make()
        row(name, f"{microseconds(*calls):.0f}", f"{moved / bandwidth * 1e6:.0f}")
        if "--tune" in sys.argv and candidates:
            print("   ", *sorted(ranked(calls, chooser, candidates))[:5], flush=True)


if __name__ == "__main__":
    main()
