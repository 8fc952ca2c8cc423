"""How well `afmesh plan` predicts: against real meshes on this machine, and against Step-3's system report.

make benchmark ARGS="plan [--device cpu|cuda] [--gpu NAME] [--keep FOLDER] [--tokenizer NAME] [PART ...]"

`constants` calibrates, and prints the hosts' times as planner/hardware/software.py has them. `meshes` calibrates, and
then times meshes that the calibration never ran, in decode; `traffic` does so while requests keep coming. Timings
that are in FOLDER already, such as its calibration.json, are not taken again, so a change to the planner can be judged
without the machine.
`report`, `scale` and `where` only predict. With --gpu, meshes are predicted from that data sheet.
"""

import argparse
import asyncio
import json
import shlex
import subprocess
import tempfile
from functools import partial
from itertools import chain, product
from pathlib import Path
from statistics import fmean

from afmesh.bench.config import BenchConfig
from afmesh.bench.load import run_load
from afmesh.planner.config import PlanConfig
from afmesh.planner.deployment.shapes import Split
from afmesh.planner.hardware.calibration import Calibration
from afmesh.planner.service import build_predictors, make_plan
from afmesh.planner.simulation.mesh import simulate
from afmesh.runtime.config import EngineConfig
from benchmarks.cpu import GRANITE
from benchmarks.load import bench, row
from benchmarks.shapes import DEEPSEEK_V3, STEP3, shape_folder
from support.mesh import AFMESH, serve

# For each device: the context, the tokens that are timed, and each attention worker's sequences.
LOADS = {"cuda": (1024, 256, (4, 32)), "cpu": (32, 24, (2, 8))}
# For each device: the tokens in and out, and the requests a second.
TRAFFIC = {
    "cuda": [(2048, 256, 8), (2048, 256, 20), (256, 256, 30)],
    "cpu": [(64, 48, 0.3), (64, 48, 0.6), (320, 32, 0.2)],
}
GPU_LAYERS = 16
MESHES = {
    "cuda": [
        "--attention 1 --colocated --microbatches 1",
        "--attention 1 --ffn-ep 1 --microbatches 1",
        "--attention 3 --ffn-ep 4 --microbatches 1",
        "--attention 4 --ffn-tp 2 --microbatches 1",
        "--attention 2 --ffn-pp 2 --microbatches 2",
        "--attention 1 --ffn-ep 2 --microbatches 1 --transport ucx",
    ],
    "cpu": [
        "--attention 1 --colocated --microbatches 1",
        "--attention 1 --ffn-ep 1 --microbatches 1",
        "--attention 2 --ffn-ep 1 --microbatches 1",
        "--attention 1 --ffn-ep 2 --microbatches 1",
        "--attention 2 --ffn-tp 2 --microbatches 1",
    ],
}
WHERE_GPUS = (32, "h100"), (72, "gb200")
WHERE_LOADS = {
    "Fresh": {},
    "Cached": {"input_len": 1024, "output_len": 1024, "context": 32768},
    "Decode": {"input_len": 0},
}
IN_FP8 = "--quantization fp8 --frame-dtype fp8"
# The report's table 8: attention GPUs, sequences in all, the KV cache's type, and tokens/s a GPU.
TABLE_8 = [(16, 6144, "fp8", 4039), (24, 6048, "auto", 3321)]


def plan(model, flags):
    done = subprocess.run([*AFMESH, "plan", model, "--json", *shlex.split(flags)], stdout=subprocess.PIPE)
    assert done.returncode in (0, 1), flags
    return json.loads(done.stdout)


def table_8_flags(attention, batch, cache):
    return (
        f"--gpu h800 --context 4096 --input-len 0 {IN_FP8} --kv-cache-dtype {cache} --attention {attention} "
        f"--ffn-ep 16 --microbatches 3 --max-num-seqs {batch // attention}"
    )


def served(model, flags, arguments):
    dummy = ("--load-format", "dummy", "--tokenizer", arguments.tokenizer) if arguments.device == "cuda" else ()
    return serve(model, *dummy, *flags.split(), device=arguments.device)


def kept(arguments, name, key, measure):
    record = arguments.keep / f"{name}.json"
    measured = json.loads(record.read_text()) if record.exists() else {}
    if key not in measured:
        measured[key] = measure()
        record.write_text(json.dumps(measured, indent=2))
    return measured[key]


def time_mesh(model, flags, arguments):
    """The step's time and the mean context, for each load."""
    context, output, loads = LOADS[arguments.device]
    workers = int(flags.split()[1])
    with served(model, f"{flags} --max-num-seqs {max(loads)}", arguments) as client:
        bench(client, max_concurrency=workers * max(loads), input_len=context // 2, output_len=4)
        load = {"input_len": context - output // 2, "output_len": output}
        return [bench(client, max_concurrency=workers * each, **load)["steady_decode"] for each in loads]


def calibrate(arguments):
    """Returns the model, and the flags that plan with its calibration."""
    model = shape_folder(GPU_LAYERS) if arguments.device == "cuda" else GRANITE
    if arguments.gpu:
        return model, f"--gpu {arguments.gpu} --gpus 1 --tpot-ms 10000"
    flags = f"--calibration {shlex.quote(str(arguments.calibration))} --gpus 1 --tpot-ms 10000"
    if not arguments.calibration.exists():
        plan(model, f"{flags} --context {LOADS[arguments.device][0]} --calibrate --device {arguments.device}")
    return model, flags


def constants(arguments):
    def hop(times):
        return times and (
            f"Hop(round_trip={times.round_trip * 1e6:.1f}e-6, launch={times.launch * 1e6:.1f}e-6, "
            f"frame={times.frame * 1e6:.1f}e-6, byte={times.byte * 1e12:.1f}e-12)"
        )

    calibrate(arguments)
    host = Calibration.load(arguments.calibration).host
    print(f"_UCX = {hop(host.ucx)}\n_SHORTCUT = {hop(host.shortcut)}")
    print(
        f"_HOST = HostTimes(_UCX, _SHORTCUT, policy={host.policy * 1e6:.3f}e-6, sequence={host.sequence * 1e6:.1f}e-6)"
    )


def meshes(arguments):
    (model, calibrated), (_, _, loads) = calibrate(arguments), LOADS[arguments.device]
    print("| Mesh | Sequences a worker | Measured, ms | Predicted, ms | Error |\n|---|---|---|---|---|")
    for flags in MESHES[arguments.device]:
        measured = kept(arguments, "meshes", flags, partial(time_mesh, model, flags, arguments))
        for sequences, got in zip(loads, measured, strict=True):
            load = f"--max-num-seqs {sequences} --context {got['mean_context']:.0f} --input-len 0"
            found = plan(model, f"{calibrated} {flags} {load}")
            step = (found["split"] or found["colocated"])[0]["step_ms"]
            row(
                f"`{flags}`",
                str(sequences),
                f"{got['step_ms']:.2f}",
                f"{step:.2f}",
                f"{step / got['step_ms'] - 1:+.1%}",
            )


def time_traffic(model, flags, arguments):
    """The mean times between tokens and to the first, of the requests that met a full server."""

    def timed(prompt, output, rate):
        count = max(round(10 * rate), 14)
        load = {"input_len": prompt, "output_len": output, "request_rate": rate, "num_prompts": count}
        streams = asyncio.run(run_load(BenchConfig(client.url, max_concurrency=count, **load)))
        assert not any(stream.error for stream in streams)
        filled, last = streams[0].arrivals[-1][0], streams[-1].started
        inside = [own for own in streams if filled <= own.started and own.arrivals[-1][0] <= last + 1 / rate]
        return {
            "step_ms": 1000 * fmean((own.arrivals[-1][0] - own.arrivals[0][0]) / (output - 1) for own in inside),
            "ttft_ms": 1000 * fmean(own.arrivals[0][0] - own.started for own in inside),
        }

    with served(model, flags, arguments) as client:
        bench(client, max_concurrency=4, input_len=TRAFFIC[arguments.device][0][0], output_len=4)
        return [timed(*load) for load in TRAFFIC[arguments.device]]


def traffic(arguments):
    (model, calibrated), device = calibrate(arguments), arguments.device
    print("| Mesh | In, out, a second | ms a token | Predicted | First token, ms | Predicted |")
    print("|---|---|---|---|---|---|")
    for name, flags in zip(("`--colocated`", "Split"), MESHES[device], strict=False):
        tokens = EngineConfig().step_tokens(device == "cuda")
        flags += f" --max-num-seqs {4 * max(LOADS[device][2])} --max-num-batched-tokens {tokens}"
        measured = kept(arguments, "traffic", flags, partial(time_traffic, model, flags, arguments))
        for (prompt, output, rate), got in zip(TRAFFIC[device], measured, strict=True):
            load = f"--input-len {prompt} --output-len {output} --request-rate {rate}"
            found = plan(model, f"{calibrated} {flags} {load}")
            found = (found["split"] or found["colocated"])[0]["at_rate"]
            cells = ((f"{own:,.1f}", f"{found[key]:,.1f} ({found[key] / own - 1:+.0%})") for key, own in got.items())
            row(name, f"{prompt:,}, {output}, {rate}", *chain(*cells))


def where(_):
    """Tokens/s a GPU of the best split and the best unsplit layout, at 50 ms a token and in FP8."""

    def best(found):
        kinds = found.split, found.colocated, [own for own in found.colocated if own.shape.runs_in_afmesh]
        return [max((own.tokens_per_s_per_gpu for own in rows), default=0) for rows in kinds]

    print("| Model and GPUs | Load | Split | Unsplit | Ratio | With `tuned` | Over `--colocated` |")
    print("|---|---|---|---|---|---|---|")
    models = {"Qwen3-30B-A3B": (48,), "Step-3": (61, STEP3), "DeepSeek-V3": (61, DEEPSEEK_V3)}
    formats = {"quantization": "fp8", "kv_cache_dtype": "fp8", "frame_dtype": "fp8"}
    for (name, shape), (gpus, gpu), (label, load) in product(models.items(), WHERE_GPUS, WHERE_LOADS.items()):
        tuned = make_plan(shape_folder(*shape), PlanConfig(gpu, gpus=gpus, software="tuned", **formats, **load))
        split, unsplit, copies = best(tuned.today)
        pairs = (split, unsplit), best(tuned)[:2], (split, copies)
        ratios = (f"{one / other:.2f}" if one and other else "" for one, other in pairs)
        rates = (f"{rate:,.0f}" if rate else "None" for rate in (split, unsplit))
        row(f"{name}, {gpus} x `{gpu}`", label, *rates, *ratios)


def report(_):
    step3 = shape_folder(61, STEP3)
    print("| Model | kv_bytes | attention_flops | linear_flops | ffn_flops |\n|---|---|---|---|---|")
    for name, model in (("Step-3", step3), ("DeepSeek-V3", shape_folder(61, DEEPSEEK_V3))):
        found = plan(model, "--gpus 8 --context 8192 --quantization fp8 --kv-cache-dtype fp8 --gpu b200")
        row(name, *(f"{value:.3g}" for value in found["per_token"].values()))
    print("\n| Attention + FFN GPUs | The report | `--software tuned` | `--software current` |\n|---|---|---|---|")
    for attention, batch, cache, reported in TABLE_8:
        flags = table_8_flags(attention, batch, cache)
        rates = [plan(step3, f"{flags} --software {kind}")["split"][0] for kind in ("tuned", "current")]
        cells = (
            f"{(rate := one['tokens_per_s_per_gpu']):,.0f} ({rate / reported - 1:+.0%}), {one['limit']}"
            for one in rates
        )
        row(f"{attention} + 16", f"{reported:,}", *cells)


def scale(_):
    """DeepSeek-V3 on 64 attention and 16 FFN workers, with three microbatches."""
    model, shape = shape_folder(61, DEEPSEEK_V3), Split(80, 64, ep=16, microbatches=3)
    print("| Software | Sequences a worker | Start | ms a token | Frames a batch | FFN busy | Host busy |")
    print("|---|---|---|---|---|---|---|")
    for software in ("tuned", "current"):
        config = PlanConfig(quantization="fp8", kv_cache_dtype="fp8", frame_dtype="fp8", software=software, input_len=0)
        predictor, _ = build_predictors(model, config)
        for sequences, apart in ((192, 0), (192, 3), (24, 0)):
            steady = simulate(predictor.work, predictor.cluster, shape, sequences, apart=apart)
            busy = (f"{steady.busy[resource]:.0%}" for resource in ("ffn", "host"))
            start = "anywhere" if apart else "in step"
            row(software, str(sequences), start, f"{steady.step * 1000:.0f}", f"{steady.frames_per_batch:.1f}", *busy)


def main():
    parts = {part.__name__: part for part in (constants, meshes, traffic, report, scale, where)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--device", choices=list(MESHES), default="cuda")
    parser.add_argument("--gpu")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    arguments.keep = arguments.keep or Path(tempfile.mkdtemp(prefix="afmesh-plan-"))
    if arguments.gpu and "constants" in arguments.parts:
        parser.error("constants come from a calibration, which --gpu replaces")
    arguments.keep.mkdir(exist_ok=True)
    arguments.calibration = arguments.keep / "calibration.json"
    for name in arguments.parts:
        parts[name](arguments)
        print()


if __name__ == "__main__":
    main()
