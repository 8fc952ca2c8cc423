"""4-bit experts beside bfloat16 ones: a GPU's expert layer with its tiles ranked, or one stream on the CPU.

make benchmark ARGS="four_bits [gpu] [marlin] [cpu]"

`marlin` times vLLM's kernels on the same shapes, and needs vLLM's CUDA build.
"""

import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from functools import cache, partial
from itertools import product
from pathlib import Path
from unittest import mock

import psutil
import torch

from afmesh.kernels.cpu.panels import PanelKernels
from afmesh.kernels.reference import Kernels
from afmesh.kernels.triton import packed_tiles
from afmesh.kernels.triton.kernels import TritonKernels
from afmesh.kernels.triton.tiles import Tile
from afmesh.kernels.types import ExpertForm, Routed, widened
from afmesh.spec.families import read_spec
from afmesh.spec.formats import INT4, MXFP4
from benchmarks.cpu import GRANITE, TOKENIZER
from benchmarks.load import bench, row
from benchmarks.shapes import GPT_OSS_20B, QWEN3_30B_A3B, SPEC
from benchmarks.timing import copy_bandwidth, microseconds
from support.mesh import serve
from support.packed import random_packed

SHAPES = {"qwen3-30b-a3b": SPEC, "gpt-oss-120b": read_spec(GPT_OSS_20B | {"num_local_experts": 128})}
FORMATS = {"mxfp4": MXFP4, "int4": INT4}
TOKENS = 2, 16, 64, 256, 1024, 4096
TILES = [
    *(Tile(16, *rest) for rest in ((128, 128, 4, 4), (128, 128, 4, 3), (128, 64, 4, 5))),
    *(Tile(16, *rest) for rest in ((64, 128, 4, 4), (64, 256, 4, 3))),
    *(Tile(32, *rest) for rest in ((128, 128, 4, 3), (128, 64, 4, 4), (64, 128, 4, 4))),
    *(Tile(64, *rest) for rest in ((128, 64, 4, 4), (128, 128, 4, 3), (256, 64, 8, 4))),
    *(Tile(128, *rest) for rest in ((128, 64, 4, 4), (256, 64, 8, 4), (128, 128, 8, 3), (64, 128, 4, 3))),
]  # fmt: skip
DISTINCT = 4  # experts, which a layer repeats
DEVICE, KERNELS = "cuda", TritonKernels()
SECONDS = 75  # after which no further tiles are ranked


@cache
def matrices(shape, kind):
    hidden, width = SHAPES[shape].hidden_size, SHAPES[shape].expert_width
    sizes = (2 * width, hidden), (hidden, width)
    if kind == "bfloat16":
        return [[widened(own, torch.bfloat16) for own in each] for each in matrices(shape, "int4")]
    return [[random_packed(kind, *size, DEVICE) for _ in range(DISTINCT)] for size in sizes]


def stacks(shape, kind, copied=True):
    """Without copies, only the first expert may be chosen."""

    def repeated(few):
        if not isinstance(few, torch.Tensor):
            return few
        experts = SHAPES[shape].experts
        return torch.cat([few] * (experts // DISTINCT)) if copied else few[:1].expand(experts, *few.shape[1:])

    few = map(KERNELS.stack, matrices(shape, kind))
    return [repeated(own) if kind == "bfloat16" else own._make(map(repeated, own)) for own in few]


@cache
def batch(shape, tokens):
    spec, randn = SHAPES[shape], partial(torch.randn, device=DEVICE)
    weights, experts = torch.rand(tokens, spec.experts, device=DEVICE).topk(spec.top_k)
    biases = (randn(spec.experts, size) for size in (2 * spec.expert_width, spec.hidden_size) if spec.names.expert_bias)
    load = torch.zeros(2, spec.experts, dtype=torch.int64, device=DEVICE)
    return (
        Routed(randn(tokens, spec.hidden_size).bfloat16(), experts.int(), weights),
        load,
        ExpertForm(spec.activation, *biases),
    )


def layer(routed, load, form, weights, tile=None, kernels=KERNELS):
    """Sorting the tokens, both products, and the weighted sum."""
    with mock.patch.object(packed_tiles, "tile_for", (lambda *_: tile) if tile else packed_tiles.tile_for):
        return kernels.sum_choices(kernels.experts(routed, *weights, load, form), routed.experts)


def compile_ahead(shape, kind, tokens, tile):
    """Into Triton's cache on the disk."""
    routed, load, form = batch(shape, tokens)
    layer(routed._replace(experts=routed.experts * 0), load, form, stacks(shape, kind, copied=False), tile)


def candidates(shape, tokens):
    mean = tokens * SHAPES[shape].top_k / SHAPES[shape].experts
    return [tile for tile in TILES if min(mean / 2, 64) <= tile.rows <= max(4 * mean, 16)]


def rank(shape, kind, tokens, layers, baseline, bandwidth, with_others):
    (routed, load, form), spec = batch(shape, tokens), SHAPES[shape]
    wide = [
        [widened(own, torch.float32) for own in each] * (spec.experts // DISTINCT) for each in matrices(shape, kind)
    ]
    expected = layer(routed._replace(hidden=routed.hidden.float()), load, form, wide, kernels=Kernels())
    times, errors = {}, []
    for tile in [None, *candidates(shape, tokens) * with_others]:
        calls = [partial(layer, routed, load, form, weights, tile) for weights in layers]
        errors.append((calls[0]() - expected).norm() / expected.norm())
        times[tile] = microseconds(*calls)
    now, error = times.pop(None), torch.stack(errors).max()
    read = len(routed.experts.unique()) * 3 * spec.hidden_size * spec.expert_width * FORMATS[kind].value_bytes
    best = ", ".join(f"{tuple(tile)} {times[tile]:.0f}" for tile in sorted(times, key=times.get)[:3])
    checked = f"{error:.4f}" + ("" if error < 0.01 else " WRONG")
    row(
        shape,
        kind,
        str(tokens),
        checked,
        f"{now:.0f}",
        f"{read / now * 1e6 / bandwidth:.0%}",
        f"{now / baseline:.2f}",
        best,
    )


def gpu():
    start = time.monotonic()
    jobs = [(shape, kind, 16, tile) for shape, kind, tile in product(SHAPES, FORMATS, TILES)]
    jobs += [(shape, "bfloat16", tokens, None) for shape, tokens in product(SHAPES, TOKENS)]
    with multiprocessing.get_context("spawn").Pool(min(len(psutil.Process().cpu_affinity()), 12)) as pool:
        pool.starmap(compile_ahead, jobs, chunksize=1)
    bandwidth = copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}: {bandwidth / 1e12:.2f} TB/s; compiled in {time.monotonic() - start:.0f} s")
    row("Shape", "Format", "Tokens", "Error", "us", "Of bandwidth", "Of bfloat16's time", "Best tiles, us")
    for shape in SHAPES:
        wide = stacks(shape, "bfloat16")
        baselines = {tokens: microseconds(partial(layer, *batch(shape, tokens), wide)) for tokens in TOKENS}
        for kind in FORMATS:
            layers = [stacks(shape, kind) for _ in range(3)]
            for tokens, baseline in baselines.items():
                rank(shape, kind, tokens, layers, baseline, bandwidth, time.monotonic() - start < SECONDS)


def marlin():
    """On random bits, without biases, and padded to the sizes that its tiles need."""
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.scalar_type import scalar_types

    def weights(kind, experts, n, k):
        codes = torch.randint(-(2**31), 2**31, (experts, k // 16, 2 * n), dtype=torch.int32, device=DEVICE)
        scales = torch.full((experts, k // 32, n), 2.0**-8, dtype=torch.bfloat16, device=DEVICE)
        return codes, scales.to(torch.float8_e8m0fnu) if kind == "mxfp4" else scales

    types = {"mxfp4": scalar_types.float4_e2m1f.id, "int4": scalar_types.uint4b8.id}
    workspace = torch.zeros(4096, dtype=torch.int32, device=DEVICE)
    for (shape, spec), kind in product(SHAPES.items(), FORMATS):
        hidden, width = (size + -size % 128 for size in (spec.hidden_size, spec.expert_width))
        layers = [
            [weights(kind, spec.experts, *size) for size in ((2 * width, hidden), (hidden, width))] for _ in range(3)
        ]
        for tokens in TOKENS:
            routed, x = batch(shape, tokens)[0], torch.randn(tokens, hidden, device=DEVICE).bfloat16()
            choices = routed.weights, routed.experts, types[kind]
            calls = (
                partial(fused_marlin_moe, x, up[0], down[0], None, None, up[1], down[1], *choices, workspace=workspace)
                for up, down in layers
            )
            row(shape, f"{kind}, Marlin", str(tokens), f"{microseconds(*calls):.0f} us")


def stream(name, model, *flags):
    """By the FFN worker's time and memory. The best of several rounds counts."""
    for option in ("", *FORMATS):
        with serve(model, *flags, *(("--quantization", option) if option else ())) as client:
            rounds = []
            for seed in range(12):
                before = client.metrics()
                rate = bench(client, seed=seed, max_concurrency=1, input_len=1, output_len=12)["output_tokens_per_s"]
                change = client.metrics() - before
                rounds.append((change["ffn_busy_seconds_total"] / change["attention_steps_total"], rate))
            memory = psutil.Process(client.members("ffn")[0]["pid"]).memory_info().rss
        busy, rates = zip(*rounds, strict=True)
        row(name, option or "bfloat16", f"{min(busy) * 1000:.1f}", f"{max(rates):.1f}", f"{memory / 2**30:.2f}")


def cpu_layer():
    """By one thread's CPU time, which other work on the host disturbs least."""

    def milliseconds(kernels, weights, tokens):
        routing = torch.rand(tokens, SPEC.experts).topk(SPEC.top_k)
        routed = Routed(torch.randn(tokens, SPEC.hidden_size), routing.indices.int(), routing.values)
        load, start = torch.zeros(2, SPEC.experts, dtype=torch.int64), time.thread_time()
        kernels.experts(routed, *weights, load)
        return 1000 * (time.thread_time() - start)

    torch.set_num_threads(1)
    sizes = (2 * SPEC.expert_width, SPEC.hidden_size), (SPEC.hidden_size, SPEC.expert_width)
    row("A layer of Qwen3-30B-A3B", "dtype", "1 token, ms", "32 tokens", "512 tokens")
    for kind, dtype in [("bfloat16", torch.float32), *product((*FORMATS, "nvfp4"), (torch.float32, torch.bfloat16))]:
        kernels = PanelKernels(dtype)
        each = (torch.randn(size).bfloat16() if kind == "bfloat16" else random_packed(kind, *size) for size in sizes)
        weights = [kernels.stack([matrix] * SPEC.experts) for matrix in each]
        runs = ([milliseconds(kernels, weights, tokens) for _ in range(3 + 200 // tokens)] for tokens in (1, 32, 512))
        row(kind, str(dtype), *(f"{statistics.median(own):.2f}" for own in runs))


def cpu():
    cpu_layer()
    row("Model", "Experts", "FFN, ms a step", "Tokens/s", "FFN worker, GiB")
    stream("granite in float32", GRANITE)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(QWEN3_30B_A3B | {"num_hidden_layers": 4}))
        flags = "--load-format", "dummy", "--tokenizer", TOKENIZER, "--dtype", "bfloat16", "--max-model-len", 1024
        stream("4 layers of Qwen3-30B-A3B in bfloat16", folder, *flags)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["gpu" if torch.cuda.is_available() else "cpu"]:
        {"gpu": gpu, "marlin": marlin, "cpu": cpu}[part]()
