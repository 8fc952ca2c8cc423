"""4-bit experts beside bfloat16 ones: a GPU's expert layer, or one stream on the CPU.

make benchmark ARGS="four_bits [gpu | marlin] [cpu]"

`marlin` adds vLLM's kernels on the same shapes and routing to the GPU's table, and needs vLLM's CUDA build.
"""

import json
import statistics
import sys
import tempfile
import time
from functools import cache, partial
from itertools import product
from pathlib import Path

import psutil
import torch

from afmesh.kernels.cpu.panels import PanelKernels
from afmesh.kernels.triton.kernels import TritonKernels
from afmesh.kernels.types import ExpertForm, Routed, widened
from afmesh.spec.families import read_spec
from afmesh.spec.formats import INT4, MXFP4
from benchmarks.cpu import GRANITE, TOKENIZER
from benchmarks.load import bench, row
from benchmarks.shapes import GPT_OSS_120B, QWEN3_30B_A3B, SPEC
from benchmarks.timing import copy_bandwidth, microseconds
from support.mesh import serve
from support.packed import random_packed

SHAPES = {"qwen3-30b-a3b": SPEC, "gpt-oss-120b": read_spec(GPT_OSS_120B)}
FORMATS = {"mxfp4": MXFP4, "int4": INT4}
TOKENS = 1, 16, 64, 256, 1024, 4096
DISTINCT = 4  # experts, which a layer repeats
DEVICE, KERNELS = "cuda", TritonKernels()


def stacks(shape, kind):
    """Three layers, and one in bfloat16 with the same values."""
    spec = SHAPES[shape]
    sizes = (2 * spec.expert_width, spec.hidden_size), (spec.hidden_size, spec.expert_width)
    matrices = [[random_packed(kind, *size, DEVICE) for _ in range(DISTINCT)] for size in sizes]

    def repeated(few):
        return torch.cat([few] * (spec.experts // DISTINCT)) if isinstance(few, torch.Tensor) else few

    narrow = [KERNELS.stack(each) for each in matrices]
    wide = [repeated(torch.stack([widened(own, torch.bfloat16) for own in each])) for each in matrices]
    return [[own._make(map(repeated, own)) for own in narrow] for _ in range(3)], wide


@cache
def batch(shape, tokens):
    spec, randn = SHAPES[shape], partial(torch.randn, device=DEVICE)
    torch.manual_seed(tokens)
    weights, experts = torch.rand(tokens, spec.experts, device=DEVICE).topk(spec.top_k)
    biases = (randn(spec.experts, size) for size in (2 * spec.expert_width, spec.hidden_size) if spec.names.expert_bias)
    load = torch.zeros(2, spec.experts, dtype=torch.int64, device=DEVICE)
    return (
        Routed(randn(tokens, spec.hidden_size).bfloat16(), experts.int(), weights),
        load,
        ExpertForm(spec.activation, *biases),
    )


def layer(routed, load, form, weights):
    """Sorting the tokens, both products, and the weighted sum."""
    return KERNELS.sum_choices(KERNELS.experts(routed, *weights, load, form), routed.experts)


def time_layer(shape, tokens, layers):
    return microseconds(*(partial(layer, *batch(shape, tokens), weights) for weights in layers))


def marlin_timer(shape, kind):
    """On random bits, without biases, and padded to the sizes that its tiles need."""
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.scalar_type import scalar_types

    def weights(n, k):
        codes = torch.randint(-(2**31), 2**31, (spec.experts, k // 16, 2 * n), dtype=torch.int32, device=DEVICE)
        scales = torch.full((spec.experts, k // 32, n), 2.0**-8, dtype=torch.bfloat16, device=DEVICE)
        return codes, scales.to(torch.float8_e8m0fnu) if kind == "mxfp4" else scales

    def timed(tokens):
        routed, x = batch(shape, tokens)[0], torch.randn(tokens, hidden, device=DEVICE).bfloat16()
        call = partial(fused_marlin_moe, x, workspace=workspace)
        choices = routed.weights, routed.experts, element.id
        return microseconds(
            *(partial(call, up[0], down[0], None, None, up[1], down[1], *choices) for up, down in layers)
        )

    spec, element = SHAPES[shape], scalar_types.float4_e2m1f if kind == "mxfp4" else scalar_types.uint4b8
    hidden, width = (size + -size % 128 for size in (spec.hidden_size, spec.expert_width))
    layers = [(weights(2 * width, hidden), weights(hidden, width)) for _ in range(3)]
    workspace = torch.zeros(4096, dtype=torch.int32, device=DEVICE)
    return timed


def gpu(with_marlin=False):
    print(f"{torch.cuda.get_device_name()}: {(bandwidth := copy_bandwidth()) / 1e12:.2f} TB/s")
    row(
        "Shape",
        "Format",
        "Tokens",
        "Off bfloat16's",
        "us",
        "Of bandwidth",
        "bfloat16, us",
        *["Marlin, us"] * with_marlin,
    )
    for (shape, spec), kind in product(SHAPES.items(), FORMATS):
        (layers, wide), others = stacks(shape, kind), [marlin_timer(shape, kind)] if with_marlin else []
        for tokens in TOKENS:
            actual, expected = (layer(*batch(shape, tokens), weights).float() for weights in (layers[0], wide))
            error = (actual - expected).norm() / expected.norm()
            assert error < 0.01
            touched, ours = len(batch(shape, tokens)[0].experts.unique()), time_layer(shape, tokens, layers)
            read = touched * 3 * spec.hidden_size * spec.expert_width * FORMATS[kind].value_bytes
            times = (f"{own:.0f}" for own in (time_layer(shape, tokens, [wide]), *(timed(tokens) for timed in others)))
            row(shape, kind, str(tokens), f"{error:.4f}", f"{ours:.0f}", f"{read / ours * 1e6 / bandwidth:.0%}", *times)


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
        {"gpu": gpu, "marlin": partial(gpu, with_marlin=True), "cpu": cpu}[part]()
