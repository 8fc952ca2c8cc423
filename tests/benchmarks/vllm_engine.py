"""`--engine vllm` beside stock vLLM on one GPU, on one random checkpoint of Qwen3-30B-A3B's shape.

Both servers are up at once, and take turns. With 24 layers that takes 70 GB of the GPU, and 31 GB of disk.
The last columns are the worker's own counts while all streams decode. A step's time outside its layers goes to the
output head, to sampling, and to waiting for the host.
"""

import argparse
import contextlib
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product
from unittest import mock

from afmesh.bench import load
from benchmarks.checkpoint import write_checkpoint
from benchmarks.load import bench, row
from benchmarks.shapes import QWEN3_30B_A3B, SPEC
from support.mesh import serve
from support.with_vllm import unsplit

STREAMS, PROMPT, OUTPUT, ROUNDS = 64, 432, 160, 2
COLUMNS = (
    "Streams", "Temperature", "`--engine vllm`, ms a step", "`vllm serve`", "Throughput ratio",
    "Layers on the device, ms", "Of that at the FFN", "Outside the layers", "Steps under graphs",
)  # fmt: skip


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
    pool_bytes = arguments.layers * (STREAMS + 2) * SPEC.attention.traffic(PROMPT + OUTPUT, 2)
    flags = ("--tokenizer", arguments.tokenizer, "--max-model-len", 1024, "--max-num-seqs", STREAMS)
    flags += ("--max-num-batched-tokens", 2048, "--kv-cache-memory-bytes", pool_bytes)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder, contextlib.ExitStack() as up:
        write_checkpoint(folder, QWEN3_30B_A3B | {"num_hidden_layers": arguments.layers})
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
