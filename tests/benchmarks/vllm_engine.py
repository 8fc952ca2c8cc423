"""`--engine vllm` beside stock vLLM on one GPU, on one random checkpoint of Qwen3-30B-A3B's shape.

Both servers are up at once, and take turns. With 24 layers that takes 70 GB of the GPU, and 31 GB of disk.
The last columns are the worker's own counts while all streams decode. A step's time outside its layers goes to the
output head, to sampling, and to waiting for the host.
"""

import argparse
import contextlib
import json
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import pairwise, product
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

from afmesh.bench import load
from afmesh.models.weights import DummyWeights
from benchmarks.load import bench, row
from benchmarks.shapes import QWEN3_30B_A3B, SPEC
from support.mesh import serve
from support.with_vllm import unsplit

STREAMS, PROMPT, OUTPUT, ROUNDS = 64, 432, 160, 2
COLUMNS = (
    "Streams", "Temperature", "`--engine vllm`, ms a step", "`vllm serve`", "Throughput ratio",
    "Layers on the device, ms", "Of that at the FFN", "Outside the layers", "Steps under graphs",
)  # fmt: skip


def shapes_of(layer):
    """By name: a layer's tensors, or with None those that belong to no layer."""
    hidden, width, heads = SPEC.hidden_size, SPEC.expert_width, SPEC.heads * SPEC.head_dim
    if layer is None:
        table = (SPEC.vocab_size, hidden)
        return {"model.embed_tokens.weight": table, "lm_head.weight": table, "model.norm.weight": (hidden,)}
    keys = (SPEC.kv_heads * SPEC.head_dim, hidden)
    own = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,), "mlp.gate": (SPEC.experts, hidden)}
    attention = {"q_proj": (heads, hidden), "k_proj": keys, "v_proj": keys, "o_proj": (hidden, heads)}
    attention |= dict.fromkeys(("q_norm", "k_norm"), (SPEC.head_dim,))
    own |= {f"self_attn.{name}": shape for name, shape in attention.items()}
    expert = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    own |= {f"mlp.experts.{index}.{name}": shape for index in range(SPEC.experts) for name, shape in expert.items()}
    return {f"model.layers.{layer}.{name}.weight": shape for name, shape in own.items()}


def write_file(path, layer):
    torch.set_num_threads(1)
    weights = DummyWeights(torch.bfloat16, torch.device("cpu"))
    save_file({name: weights.read(name, shape) for name, shape in shapes_of(layer).items()}, path, {"format": "pt"})


def write_checkpoint(folder, layers):
    """Each server's own dummy weights would route differently."""
    files = {Path(folder, f"model-{layer}.safetensors"): layer for layer in (None, *range(layers))}
    with ProcessPoolExecutor(12) as pool:
        list(pool.map(write_file, files, files.values()))
    weight_map = {name: path.name for path, layer in files.items() for name in shapes_of(layer)}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    Path(folder, "config.json").write_text(json.dumps(QWEN3_30B_A3B | {"num_hidden_layers": layers}))


def step_ms(client, streams, temperature):
    greedy = load._body
    with mock.patch.object(load, "_body", lambda *given: greedy(*given) | {"temperature": temperature}):
        return bench(client, max_concurrency=streams, input_len=PROMPT, output_len=OUTPUT)["steady_decode"]["step_ms"]


def step_ms_and_counts(client, streams, temperature):
    """The counts are of the intervals in which every step had one token of each stream."""
    readings = []
    with ThreadPoolExecutor() as pool:
        running = pool.submit(step_ms, client, streams, temperature)
        while not running.done():
            readings.append(client.metrics())
            time.sleep(0.15)
    changes = (after - before for before, after in pairwise(readings))
    steady = (own for own in changes if own["attention_tokens_total"] == streams * own["attention_steps_total"])
    return running.result(), sum(steady, Counter())


def compare(mesh, stock, streams, temperature):
    rounds = [
        (*step_ms_and_counts(mesh, streams, temperature), step_ms(stock, streams, temperature)) for _ in range(ROUNDS)
    ]
    ours, counts, _ = min(rounds, key=lambda each: each[0])
    theirs = min(each[2] for each in rounds)
    steps = counts["attention_steps_total"] or float("nan")
    layers, attention = (1000 * counts[f"attention_{kind}_seconds_total"] / steps for kind in ("step", "busy"))
    figures = ours, theirs, theirs / ours, layers, layers - attention, ours - layers
    graphs = counts["attention_graph_steps_total"] / steps
    row(str(streams), str(temperature), *(f"{figure:.2f}" for figure in figures), f"{graphs:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scratch", help="where the checkpoint is written; /dev/shm is faster than a disk")
    arguments = parser.parse_args()
    pool_bytes = 2 * SPEC.kv_values_per_token // SPEC.layers * arguments.layers * (STREAMS + 2) * (PROMPT + OUTPUT)
    flags = ("--tokenizer", arguments.tokenizer, "--max-model-len", 1024, "--max-num-seqs", STREAMS)
    flags += ("--max-num-batched-tokens", 2048, "--kv-cache-memory-bytes", pool_bytes)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder, contextlib.ExitStack() as up:
        write_checkpoint(folder, arguments.layers)
        # The pools' size is given, so these shares only have to pass the checks at start-up.
        servers = (
            serve(folder, *flags, "--engine", "vllm", "--gpu-memory-utilization", 0.5, device="cuda"),
            unsplit(folder, *flags, "--gpu-memory-utilization", 0.1, device="cuda"),
        )
        with ThreadPoolExecutor() as pool:
            clients = list(pool.map(up.enter_context, servers))
        row(*COLUMNS)
        row(*["---"] * len(COLUMNS))
        for streams, temperature in product((STREAMS, 1), (0, 1)):
            compare(*clients, streams, temperature)


if __name__ == "__main__":
    main()
