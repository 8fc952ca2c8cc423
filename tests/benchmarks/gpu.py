"""Serving figures on one GPU, through HTTP, for Qwen3-30B-A3B's shape in bfloat16 on dummy weights.

make benchmark ARGS="gpu [--tokenizer NAME] [split] [colocated] [ucx] [traced] [merging] [step3]"
"""

import argparse
import asyncio
import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from afmesh.bench.config import BenchConfig
from afmesh.bench.load import run_load
from afmesh.bench.report import summarize
from benchmarks.load import bench, counters_during, row
from benchmarks.shapes import QWEN3_30B_A3B, SPEC, STEP3, decode_bytes, shape_folder
from benchmarks.tracing import check_complete
from support.collector import collecting
from support.mesh import serve, wait_until

CONTEXT = 1024
STEP3_LAYERS = 15


def decode(client, streams, spec=SPEC):
    """Figures for the time in which all streams decode, with the FFN's counters read inside it."""
    output = 256 if streams > 1 else 512
    prompt = CONTEXT - output // 2
    with ThreadPoolExecutor() as pool:
        running = pool.submit(bench, client, max_concurrency=streams, input_len=prompt, output_len=output)
        change = counters_during(client, running, streams * (prompt + output // 5), streams * (prompt + output // 3))
        steady = running.result()["steady_decode"]
    batches = change["ffn_batches_total"]
    layers = change["attention_steps_total"] * spec.layers / 1e6
    attention, wire = change["attention_busy_seconds_total"], change["ffn_wire_seconds_total"]
    shares = attention, wire, change["attention_step_seconds_total"] - attention - wire
    return steady | {
        "layer": "attention {:.0f}, wire {:.0f}, FFN {:.0f}".format(*(share / layers for share in shares)),
        "experts": change["ffn_experts_touched_total"] / batches,
        "frames": change["ffn_frames_total"] / batches,
    }


def decode_row(name, client, streams, bandwidth, spec=SPEC):
    got = decode(client, streams, spec)
    floor = decode_bytes(streams, got["mean_context"], got["experts"], spec) / bandwidth * 1000
    row(
        f"{name}: decode, {streams} streams",
        f"{got['step_ms']:.2f} ms a step, {got['tokens_per_s']:,.0f} tokens/s",
        f"floor {floor:.2f} ms; {got['experts']:.1f} experts a layer; context {got['mean_context']:.0f}; "
        f"us a layer: {got['layer']}",
    )


def standard(name, client, bandwidth):
    bench(client, max_concurrency=8, input_len=700, output_len=8)
    for streams in (64, 1):
        decode_row(name, client, streams, bandwidth)
    prefill_row(name, client)


def prefill_row(name, client):
    prefill = max(
        bench(client, max_concurrency=8, input_len=2048, output_len=1)["input_tokens_per_s"] for _ in range(2)
    )
    row(f"{name}: prefill, 8 prompts of 2,048", f"{prefill:,.0f} tokens/s", "")


def interference(client):
    """The streams' latency, while prompts keep coming."""
    with ThreadPoolExecutor() as pool:
        start = client.metrics()["attention_tokens_total"]
        config = BenchConfig(client.url, max_concurrency=64, input_len=CONTEXT - 128, output_len=256)
        streams = pool.submit(lambda: asyncio.run(run_load(config)))
        wait_until(lambda: client.metrics()["attention_tokens_total"] - start > 64 * (config.input_len + 20), "prefill")
        began = time.perf_counter()
        prompts = bench(client, num_prompts=12, request_rate=2, input_len=2048, output_len=1)
        ended = time.perf_counter()
    for stream in streams.result():
        stream.arrivals = [arrival for arrival in stream.arrivals if began <= arrival[0] <= ended]
    gaps = summarize(streams.result())["itl_ms"]
    row(
        "split: 64 streams and two 2,048-token prompts a second",
        f"between tokens: p50 {gaps['p50']:.1f} ms, p99 {gaps['p99']:.1f} ms",
        f"the prompts' first token: p50 {prompts['ttft_ms']['p50']:.0f} ms",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["split", "colocated", "ucx", "traced", "merging", "step3"])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    # In a process of its own, so that this one holds no GPU memory.
    bandwidth = float(subprocess.check_output([sys.executable, "-m", "benchmarks.timing"]))
    print(f"Copy bandwidth: {bandwidth / 1e12:.2f} TB/s\n\n| Work | Measured | Notes |\n|---|---|---|")

    def mesh(*flags, layers=SPEC.layers, config=QWEN3_30B_A3B, env=None):
        dummy = ("--load-format", "dummy", "--tokenizer", arguments.tokenizer)
        return serve(shape_folder(layers, config), *dummy, *flags, device="cuda", env=env)

    for part in arguments.parts:
        if part in ("split", "colocated", "ucx"):
            with mesh(*{"split": (), "colocated": ("--colocated",), "ucx": ("--transport", "ucx")}[part]) as client:
                standard(part, client, bandwidth)
                if part == "split":
                    interference(client)
        elif part == "traced":
            with contextlib.ExitStack() as up:
                collector = up.enter_context(collecting())
                with mesh(env=collector.env) as client:
                    bench(client, max_concurrency=8, input_len=700, output_len=8)
                    decode_row("traced", client, 64, bandwidth)
                    check_complete(client, collector)
                    up.close()
                    decode_row("traced, collector down", client, 64, bandwidth)
        elif part == "merging":
            for workers in (1, 4):
                with mesh("--attention", workers, layers=24) as client:
                    bench(client, max_concurrency=8, input_len=700, output_len=8)
                    got = decode(client, 64)
                row(
                    f"24 layers: 64 streams on {workers} attention workers",
                    f"{got['step_ms']:.2f} ms a step, {got['tokens_per_s']:,.0f} tokens/s",
                    f"{got['frames']:.2f} frames a batch",
                )
        elif part == "step3":
            in_fp8 = ("--quantization", "fp8", "--kv-cache-dtype", "fp8", "--frame-dtype", "fp8")
            with mesh(*in_fp8, layers=STEP3_LAYERS, config=STEP3) as client:
                got = decode(client, 64)
            row(
                f"Step-3 in FP8, its first {STEP3_LAYERS} layers: decode, 64 streams",
                f"{got['step_ms']:.2f} ms a step, {got['tokens_per_s']:,.0f} tokens/s",
                "",
            )
        else:
            parser.error(f"there is no part {part}")


if __name__ == "__main__":
    main()
