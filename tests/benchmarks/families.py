"""Decode through the split on one GPU, for models with windows or recurrent states, in bfloat16 on made-up weights.

make benchmark ARGS="families [gpt-oss-20b] [qwen3.5-35b-a3b] [gpt-oss-120b]" times whole models beside the memory
floor. The last has its experts in MXFP4.
With --beside-vllm LAYERS, afmesh and vLLM serve one checkpoint of each model's first layers, and take turns.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from afmesh.spec.families import read_spec
from afmesh.spec.pools import CacheBytes
from benchmarks.checkpoint import write_checkpoint
from benchmarks.gpu import CONTEXT, decode_row, prefill_row
from benchmarks.load import bench, row
from benchmarks.shapes import MODELS, shape_folder
from support.mesh import serve
from support.with_vllm import unsplit

STREAMS, OUTPUT = 64, 256


def flags_for(config, tokenizer, spare=1):
    pool = spare * CacheBytes.of(read_spec(config), "bfloat16").needed(STREAMS, 2048, CONTEXT + OUTPUT)
    sizes = ("--max-num-seqs", STREAMS, "--max-model-len", 4096, "--max-num-batched-tokens", 2048)
    return ("--tokenizer", tokenizer, "--kv-cache-memory-bytes", pool, *sizes)


def beside_the_floor(arguments):
    bandwidth = float(subprocess.check_output([sys.executable, "-m", "benchmarks.timing"]))
    print(f"Copy bandwidth: {bandwidth / 1e12:.2f} TB/s\n\n| Work | Measured | Notes |\n|---|---|---|")
    for name in arguments.models:
        spec, flags = read_spec(MODELS[name]), flags_for(MODELS[name], arguments.tokenizer)
        with serve(shape_folder(spec.layers, MODELS[name]), "--load-format", "dummy", *flags, device="cuda") as client:
            bench(client, max_concurrency=8, input_len=700, output_len=8)
            for streams in (STREAMS, 1):
                decode_row(name, client, streams, bandwidth, spec)
            prefill_row(name, client)


def step_ms(client, streams):
    load = {"max_concurrency": streams, "input_len": CONTEXT - OUTPUT // 2, "output_len": OUTPUT}
    return min(bench(client, **load)["steady_decode"]["step_ms"] for _ in range(2))


def beside_vllm(arguments):
    """All servers start at once, as vLLM takes minutes."""
    with contextlib.ExitStack() as up, ThreadPoolExecutor() as pool:
        started = {}
        folders = [up.enter_context(tempfile.TemporaryDirectory(dir=arguments.scratch)) for _ in arguments.models]
        configs = [MODELS[name] | {"num_hidden_layers": arguments.beside_vllm} for name in arguments.models]
        for folder, config in zip(folders, configs, strict=True):
            write_checkpoint(folder, config)
        for name, folder, config in zip(arguments.models, folders, configs, strict=True):
            flags = (*flags_for(config, arguments.tokenizer, spare=2), "--gpu-memory-utilization", 0.1)
            without_flashinfer = "--gdn-prefill-backend", "triton"
            servers = serve(folder, *flags, device="cuda"), unsplit(folder, *flags, *without_flashinfer, device="cuda")
            started[name] = [pool.submit(up.enter_context, server) for server in servers]
        failures = {name: own[0].exception() or own[1].exception() for name, own in started.items()}
        print("| Model | Streams | afmesh, split, ms a step | `vllm serve` |\n|---|---|---|---|")
        for name, servers in started.items():
            if failures[name]:
                row(name, f"a server did not start: {failures[name]}")
            for streams in () if failures[name] else (STREAMS, 1):
                row(name, str(streams), *(f"{step_ms(server.result(), streams):.2f}" for server in servers))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["gpt-oss-20b", "qwen3.5-35b-a3b"])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--beside-vllm", type=int, metavar="LAYERS")
    parser.add_argument("--scratch", help="where checkpoints are written; /dev/shm is faster than a disk")
    arguments = parser.parse_args()
    (beside_vllm if arguments.beside_vllm else beside_the_floor)(arguments)


if __name__ == "__main__":
    main()
