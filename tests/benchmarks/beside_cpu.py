"""Attention on a GPU, with all or half of the experts on its host's CPU: 12 layers of Qwen3-30B-A3B's shape.

make benchmark ARGS="beside_cpu [--tokenizer NAME] [FLAGS OF BOTH]"
"""

import argparse
import re
import statistics
import sys

from benchmarks.load import bench, row
from benchmarks.shapes import EXPERT_BYTES, SPEC, shape_folder
from benchmarks.timing import host_bandwidth
from support.mesh import serve

LAYERS, PROMPT = 12, 4096
MESHES = {"All": ("--ffn-device", "cpu"), "Half": ("--ffn-device", "auto", "--ffn-gpu-share", 0.5)}


def decode(client, streams):
    """The best of three rounds, since the host is shared."""
    load = {"max_concurrency": streams, "input_len": 8, "output_len": 128 if streams == 1 else 24}
    return min(bench(client, **load)["steady_decode"]["step_ms"] for _ in range(3))


def measure(client):
    print(
        *re.findall(r"ffn +(kernels: torch.*|.* stream .*|its threads .*)", client.process.log),
        sep="\n",
        file=sys.stderr,
    )
    bench(client, max_concurrency=16, input_len=8, output_len=4)
    before, step = client.metrics(), decode(client, 1)
    change = client.metrics() - before
    each = (
        change[f"ffn_{part}_seconds_total"] / change["ffn_frames_total"] * 1e6 for part in ("wire", "queue", "busy")
    )
    print("us a frame: wire {:.0f}, queue {:.0f}, batch {:.0f}".format(*each), file=sys.stderr)
    prefill = max(
        bench(client, max_concurrency=1, input_len=PROMPT, output_len=1)["input_tokens_per_s"] for _ in range(3)
    )
    return f"{step:.2f}", f"{decode(client, 16):.1f}", f"{prefill:,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments, more = parser.parse_known_args()
    flags = "--load-format", "dummy", "--tokenizer", arguments.tokenizer, "--max-model-len", 2 * PROMPT
    flags += "--max-num-seqs", 16, "--kv-cache-memory-bytes", 1 << 30, *more
    readings, figures = [host_bandwidth()], {}
    for name, own in MESHES.items():
        with serve(shape_folder(LAYERS), *flags, *own, device="cuda") as client:
            print(name, figures.setdefault(name, measure(client)), file=sys.stderr)
        readings.append(host_bandwidth())
    print("The host's memory gives", *(f"{own / 1e9:.0f}" for own in readings), "GB/s, of which the median counts\n")
    row("Experts on the CPU", "The CPU's memory floor, ms", "1 stream, ms a step", "16 streams", "Prefill, tokens/s")
    for share, (name, own) in enumerate(figures.items(), 1):
        row(name, f"{LAYERS * SPEC.top_k * EXPERT_BYTES / share / statistics.median(readings) * 1000:.2f}", *own)


if __name__ == "__main__":
    main()
