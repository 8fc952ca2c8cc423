"""afmesh beside vLLM on one GPU: one random checkpoint, one client, and one server after the other.

make benchmark ARGS="versus [--servers split colocated vllm] [--models qwen latent] [--keep FOLDER] [FLAGS OF ALL]"

It needs vLLM's CUDA build, and room for checkpoints of 74 GB. Those in FOLDER are not written again.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.checkpoint import write_checkpoint
from benchmarks.gpu import CONTEXT
from benchmarks.load import bench, row
from benchmarks.shapes import LATENT, QWEN3_30B_A3B
from support.mesh import serve
from support.with_vllm import unsplit

LONG = 16384
# The tokens in a step are vLLM's default on these cards.
FLAGS = ("--max-model-len", LONG + 16, "--max-num-seqs", 128, "--max-num-batched-tokens", 8192)
FLAGS += ("--gpu-memory-utilization", 0.95)


def decode(client, streams):
    output = 192 if streams < 128 else 256
    load = bench(client, max_concurrency=streams, input_len=CONTEXT - output, output_len=output)
    return {f"Decode, {streams} streams: ms a step": f"{load['steady_decode']['step_ms']:.2f}"}


def first_token(client, prompt, name="First token"):
    times = [bench(client, max_concurrency=1, input_len=prompt, output_len=1)["ttft_ms"]["p50"] for _ in range(5)]
    return {f"{name}, prompt of {prompt:,}: ms": f"{statistics.median(times):.1f}"}


def in_turn(client):
    """The clients start apart, so that prompts come while others decode."""
    load = bench(client, max_concurrency=8, num_prompts=48, request_rate=20, input_len=256, output_len=64)
    return {
        "8 clients in turn, 256 in and 64 out: tokens/s": f"{load['output_tokens_per_s']:.0f}",
        "The same: p99 between tokens, ms": f"{load['itl_ms']['p99']:.1f}",
    }


def qwen_rows(client):
    bench(client, max_concurrency=8, input_len=700, output_len=8)
    rows = [decode(client, streams) for streams in (1, 16, 64, 128)]
    return [*rows, first_token(client, 32), first_token(client, LONG), in_turn(client)]


def latent_rows(client):
    return [first_token(client, LONG, "8 layers with DeepSeek-V3's attention: first token")]


MODELS = {"qwen": (QWEN3_30B_A3B, qwen_rows), "latent": (LATENT, latent_rows)}


def checkpoint(folder):
    if not (folder / "config.json").exists():  # which is written last
        folder.mkdir(parents=True, exist_ok=True)
        write_checkpoint(folder, MODELS[folder.name][0])
    return folder


def measure(server, folder, flags, rows):
    start, began = unsplit if server == "vllm" else serve, time.monotonic()
    with start(folder, *flags, *["--colocated"] * (server == "colocated"), device="cuda") as client:
        ready = time.monotonic() - began
        print(*re.findall(r"Using .*(?:[Bb]ackend|MoE|FlashAtt).*", client.process.log), sep="\n", file=sys.stderr)
        figures = {name: figure for own in rows(client) for name, figure in own.items()}
    print(f"{server}: ready in {ready:.0f} s", figures, file=sys.stderr, flush=True)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", nargs="+", default=["split", "colocated", "vllm"])
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--keep", metavar="FOLDER", help="/dev/shm is faster than a disk")
    arguments, more = parser.parse_known_args()
    flags, columns = (*FLAGS, "--tokenizer", arguments.tokenizer, *more), {server: {} for server in arguments.servers}
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models:
            folder = checkpoint(Path(arguments.keep or scratch, name))
            for server, column in columns.items():
                column |= measure(server, folder, flags, MODELS[name][1])
    row("", *columns)
    row(*["---"] * (1 + len(columns)))
    for name in columns[arguments.servers[0]]:
        row(name, *(column[name] for column in columns.values()))


if __name__ == "__main__":
    main()
