"""Says in words whether to split, and what else the reader of a plan must know."""

from afmesh.planner.deployment.memory import host_memory_bytes
from afmesh.planner.deployment.shapes import BesideCpu, Colocated, Prediction, Split
from afmesh.planner.hardware.software import ROUTER_TOKENS_PER_S
from afmesh.planner.prediction.predictor import Predictor
from afmesh.planner.report.commands import commands, needed_utilization
from afmesh.planner.search.best_first import SearchResult
from afmesh.planner.search.demand import AtRate

_FFN_LIMITS = {
    "cpu_bandwidth": "the CPU's memory bandwidth",
    "cpu_arithmetic": "the CPU's arithmetic",
    "gpu": "the GPU's shard",
}


def verdict(
    predictor: Predictor, split: SearchResult, replicated: SearchResult, sharded: SearchResult
) -> dict[str, str]:
    """Colocated deployments have a copy of the model on each GPU, or one across several."""
    baseline = max(replicated.best + sharded.best, key=predictor.score, default=None)
    best = split.best[0] if split.best else None
    no_baseline = sharded.why_none or replicated.why_none
    if best and (baseline is None or predictor.score(best) > predictor.score(baseline)):
        return {
            "kind": "split",
            "text": f"Splitting wins: {_margin(predictor, best, baseline, 'colocated', no_baseline)}.",
        }
    if baseline is None:
        causes = {"Split": split.why_none, "Colocated": no_baseline}
        text = " ".join(f"{kind}: {cause}." for kind, cause in causes.items() if cause)
        lead = "Nothing fits"
        if (slow := split.too_slow) and isinstance(slow.shape, BesideCpu):
            lead = f"The model runs with experts on the CPU, but not within {predictor.missed(slow)}"
        return {"kind": "nothing_fits", "text": f"{lead}. {text}"}
    if predictor.config.colocated:
        return {"kind": "colocated", "text": "Only colocated was asked for."}
    text = f"Colocated wins, so do not split: {_margin(predictor, baseline, best, 'split', split.why_none)}."
    if isinstance(shape := baseline.shape, Colocated) and not shape.runs_in_afmesh:
        size = f"-parallel-size {shape.gpus}"
        flags = f"--tensor{size}" if shape.parallel == "tensor" else f"--data{size} --enable-expert-parallel"
        text += f" But afmesh does not spread a colocated model over GPUs; in vLLM that layout is `{flags}`."
        if best and replicated.best and predictor.score(best) > predictor.score(replicated.best[0]):
            text += f" Within afmesh, splitting wins: {_margin(predictor, best, replicated.best[0], 'colocated', '')}."
    return {"kind": "colocated", "text": text}


def _margin(predictor: Predictor, winner: Prediction, loser: Prediction | None, kind: str, why_none: str) -> str:
    if loser is None:
        return f"no {kind} deployment fits, as {why_none}"
    if predictor.meets_target(winner) and not predictor.meets_target(loser):
        return f"the {kind} deployment misses {predictor.missed(loser)}"
    ratio = predictor.score(winner)[1] / predictor.score(loser)[1]
    return f"it gives {ratio:.2f} times the tokens for each {'dollar' if predictor.by_price else 'GPU'}"


def demand_text(predictor: Predictor, started: Prediction | None, capacity: float, found: AtRate | None) -> str:
    work, rate, gpus = predictor.work, _number(predictor.config.request_rate or 0), _rented(predictor, started)
    if found is None:
        borne = f"bears {_number(capacity)}" if capacity else "has no deployment that meets the targets"
        return f"Not enough for {rate} requests a second: on {gpus}, afmesh {borne}."
    if work.longest > work.spec.max_positions:
        return f"{gpus} would bear {rate} requests a second, if the model had {work.longest:,} positions."
    times = {"a token takes": work.output > 1 and found.step, "the first token takes": found.first_token}
    taken = " and ".join(f"{words} {_number(seconds * 1000)} ms" for words, seconds in times.items() if seconds)
    said = f"Enough for {rate} requests a second: on {gpus}, afmesh bears {_number(capacity)}."
    return said + f" At {rate}, {taken}." * bool(taken)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _rented(predictor: Predictor, started: Prediction | None) -> str:
    cluster, gpus, shape = predictor.cluster, predictor.gpus, started and started.shape
    if cluster.mixed and isinstance(shape, Split):
        ffn = shape.meshes * shape.ffn_workers
        return f"{gpus - ffn:,} x {cluster.attention.name} and {ffn:,} x {cluster.ffn.name}"
    return f"{gpus:,} x {(predictor.device(shape) if shape else cluster.attention).name}"


def tuned_note(today: Prediction | None, why_none: str) -> str:
    """`today` is the best deployment of afmesh as it was measured."""
    lead = "The rows assume software that afmesh does not have yet."
    if today is None:
        return f"{lead} Today's has no deployment, so there are no commands: {why_none}."
    return (
        f"{lead} The commands below are the best for today's, and would give {today.tokens_per_s_per_gpu:,.0f} "
        f"tokens/s a GPU at {today.steady.step * 1000:,.1f} ms a token."
    )


def notes(predictor: Predictor, started: Prediction | None, replicated: SearchResult) -> list[str]:
    """`started` is what the commands start."""
    work, cluster, lines = predictor.work, predictor.cluster, []
    if cluster.outdated:
        lines.append("The calibration timed an earlier afmesh, whose hops were slower. Pass --calibrate to renew it.")
    elif work.prompt and not cluster.attention.kernels.prefill:
        lines.append("The calibration did not time prompts, so their attention is estimated. Pass --calibrate.")
    if work.spec.quantization.has_packed and not cluster.calibrated:
        lines.append("The 4-bit kernels were timed only on an H200. Pass --calibrate on another GPU to measure them.")
    if work.longest > work.spec.max_positions:
        lines.append(f"The model has {work.spec.max_positions:,} positions, so afmesh would refuse such requests.")
    for device in (cluster.attention, cluster.ffn)[: 1 + cluster.mixed]:
        kernels = {own.kernel: own.name for own in work.spec.quantization.formats}
        if "fp8" in kernels and not device.has_fp8:
            lines.append(f"{device.name} has no FP8 tensor cores, so it holds the weights in {work.dtype}.")
        if None in kernels:
            lines.append(f"No kernel reads this kind of {kernels[None]}, so {device.name} holds it in {work.dtype}.")
        if device.on_gpu and device.dollars_per_hour is None:
            lines.append(f"No price is known for {device.name}: give one in --hardware, and name that GPU with --gpu.")
    if started is None:
        return lines
    if replicated.why_none:
        lines.append(f"`afmesh serve --colocated` does not fit: {replicated.why_none}.")
    if not predictor.meets_target(started):
        flag = predictor.missed(started)
        lines.append(f"No deployment of afmesh with that --max-num-seqs meets {flag}. The commands below miss it.")
    if (utilization := needed_utilization(predictor, started)) > predictor.config.utilization:
        lines.append(f"That many sequences need --gpu-memory-utilization {utilization}.")
    if type(started.shape) is Split and started.shape.shares_gpus:
        lines.append("There are more workers than devices, so they share.")
    if idle := predictor.gpus - started.copies * started.shape.gpus:
        lines.append(f"The commands below leave {idle} of the GPUs idle, and the figures count those too.")
    if (rate := started.tokens_per_s / started.copies) > ROUTER_TOKENS_PER_S and isinstance(started.shape, Split):
        lines.append(
            f"A mesh would make {rate:,.0f} tokens/s, and one router streams about {ROUTER_TOKENS_PER_S:,} as single "
            "events. The figures assume enough routers."
        )
    return lines


def beside_cpu_notes(model: str, predictor: Predictor, split: SearchResult, started: Prediction | None) -> list[str]:
    """For the deployment with experts on the CPU, even if it is too slow to be a row."""
    found = next((own for own in (*split.best, split.too_slow) if own and isinstance(own.shape, BesideCpu)), None)
    if not (found and isinstance(shape := found.shape, BesideCpu) and found.steady.ffn_limit):
        return []
    work, config = predictor.work, predictor.config
    experts, host_gib = work.spec.experts, host_memory_bytes(work, shape) / 2**30
    held = f"{experts - shape.gpu_experts} of each layer's {experts} experts" if shape.gpu_experts else "the whole FFN"
    lines = [f"The CPU would hold {held}, in {host_gib:,.1f} GiB of host memory."]
    if found is not started:
        lines.append(
            f"That gives {found.tokens_per_s:,.1f} tokens/s at {found.steady.step * 1000:,.1f} ms a token, and its FFN "
            f"waits for {_FFN_LIMITS[found.steady.ffn_limit]}. To start it: {commands(model, predictor, found)[-1]}"
        )
    if any(own.kernel == "fp8" for own in work.spec.quantization.formats):
        lines.append(f"The CPU has no FP8 kernels, so it holds and reads such weights in {work.dtype}.")
    lines.append(
        f"The figures assume that all experts are equally popular, and a CPU of {config.cpu_memory_gb_per_s:g} GB/s "
        f"and {config.cpu_tflops:g} TFLOPS: --cpu-memory-gb-per-s and --cpu-tflops state yours."
    )
    return lines
