"""What the split adds to a step, on a model with so little arithmetic that the data path is most of its time.

On a GPU each attention worker has 16 streams at context 400. On a CPU there is one stream, and the model is smaller.
Eight workers can make tokens faster than a router passes them on, and then only their own clocks time a step.
"""

import argparse

import numpy as np

from benchmarks.load import bench, row
from benchmarks.shapes import THIN, shape_folder
from support.mesh import serve

TINY = THIN | {"hidden_size": 128, "head_dim": 32, "moe_intermediate_size": 32, "num_hidden_layers": 48}
MESHES = {
    "cuda": [
        (1, "--transport ucx"),
        (1, "--ffn-ep 4 --transport ucx"),
        (8, "--ffn-ep 4"),
        (8, "--ffn-ep 4 --transport ucx"),
        (1, ""),
    ],
    "cpu": [(1, ""), (1, "--ffn-ep 4")],
}
ROUNDS = 3


def measure(device, tokenizer, workers, flags):
    """The median round's microseconds a layer, by the workers' clocks and by the client's, and what they go to."""
    config, streams, prompt, output = (THIN, 16, 150, 500) if device == "cuda" else (TINY, 1, 16, 100)
    layers = config["num_hidden_layers"]
    common = ("--load-format", "dummy", "--tokenizer", tokenizer, "--kv-cache-memory-bytes", 1 << 29)
    common += ("--attention", workers, "--max-num-seqs", 16, "--max-model-len", 1024)
    with serve(shape_folder(layers, config), *common, *flags.split(), device=device) as client:
        load = {"max_concurrency": streams * workers, "input_len": prompt}
        bench(client, **load, output_len=20)
        before, rounds = client.metrics(), []
        for _ in range(ROUNDS):
            start = client.metrics()
            seen = bench(client, **load, output_len=output)["steady_decode"]["step_ms"] / 1000
            own = client.metrics() - start
            rounds.append((own["attention_step_seconds_total"] / own["attention_steps_total"], seen))
        change = client.metrics() - before
    notes = ""
    if frames := change["ffn_frames_total"]:
        wire, queue = (change[f"ffn_{name}_seconds_total"] / frames * 1e6 for name in ("wire", "queue"))
        batch = change["ffn_busy_seconds_total"] / change["ffn_batches_total"] * 1e6
        notes += f"wire {wire:.0f}, queue {queue:.0f}, batch {batch:.0f}"
        notes += f"; {frames / change['ffn_batches_total']:.2f} frames a batch"
    return np.median(rounds, 0) * 1e6 / layers, notes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=MESHES)
    parser.add_argument("rows", nargs="*", type=int, help="which rows of the table, from 1. Default: all")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    print("| Mesh | us a layer | Over colocated | At the client | Over colocated | us |\n|---|---|---|---|---|---|")
    colocated = {}
    for number, (workers, flags) in enumerate(MESHES[arguments.device], 1):
        if number not in (arguments.rows or [number]):
            continue
        for own in [flags] if workers in colocated else ["--colocated", flags]:
            taken, notes = measure(arguments.device, arguments.tokenizer, workers, own)
            ratios = taken / colocated.setdefault(workers, taken)
            cells = (
                cell for time, ratio in zip(taken, ratios, strict=True) for cell in (f"{time:.0f}", f"{ratio:.2f}")
            )
            row(f"--attention {workers} {own}", *cells, notes)


if __name__ == "__main__":
    main()
