"""Decode through the split on one GPU, for models with windows or recurrent states, beside the memory floor.

make benchmark ARGS="families [--tokenizer NAME] [gpt-oss-20b] [qwen3.5-35b-a3b]". In bfloat16, on dummy weights.
"""

import argparse
import subprocess
import sys

from afmesh.spec.families import read_spec
from afmesh.spec.pools import CacheBytes
from benchmarks.gpu import CONTEXT, decode_row, prefill_row
from benchmarks.load import bench
from benchmarks.shapes import MODELS, shape_folder
from support.mesh import serve

STREAMS = 64


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["gpt-oss-20b", "qwen3.5-35b-a3b"])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    bandwidth = float(subprocess.check_output([sys.executable, "-m", "benchmarks.timing"]))
    print(f"Copy bandwidth: {bandwidth / 1e12:.2f} TB/s\n\n| Work | Measured | Notes |\n|---|---|---|")
    for name in arguments.models:
        spec = read_spec(MODELS[name])
        pool = CacheBytes.of(spec, "bfloat16").needed(STREAMS, 2048, CONTEXT + 256)
        flags = ("--load-format", "dummy", "--tokenizer", arguments.tokenizer, "--max-num-seqs", STREAMS)
        flags += ("--kv-cache-memory-bytes", pool, "--max-model-len", 4096)
        with serve(shape_folder(spec.layers, MODELS[name]), *flags, device="cuda") as client:
            bench(client, max_concurrency=8, input_len=700, output_len=8)
            for streams in (STREAMS, 1):
                decode_row(name, client, streams, bandwidth, spec)
            prefill_row(name, client)


if __name__ == "__main__":
    main()
