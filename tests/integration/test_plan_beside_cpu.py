"""`afmesh plan` for one GPU, with the experts that do not fit on its host's CPU."""

import json
import shlex
from dataclasses import fields

import pytest
import typer
from typer.testing import CliRunner

from afmesh.cli.main import app
from afmesh.local.config import ServeConfig
from afmesh.local.sharing import for_streaming, with_gpu_share
from afmesh.planner.config import PlanConfig
from afmesh.planner.deployment.shapes import BesideCpu, Split
from afmesh.planner.report.commands import commands
from afmesh.planner.service import build_predictors
from afmesh.runtime.config import EngineConfig
from afmesh.spec.footprint import attention_footprint, ffn_footprint
from afmesh.spec.placement import Placement, gpu_experts
from afmesh.spec.shards import check_layout
from benchmarks.plan import DEEPSEEK_V3
from benchmarks.shapes import EXPERT_BYTES, QWEN3_30B_A3B, SPEC
from support import plans
from support.surface import RELEASED

GIB = 2**30
NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
DENSE = {key: value for key, value in QWEN3_30B_A3B.items() if "expert" not in key and "moe" not in key} | {
    "architectures": ["LlamaForCausalLM"],
    "intermediate_size": 4096,
}


@pytest.fixture
def model(tmp_path):
    return lambda config=QWEN3_30B_A3B: plans.write_config(tmp_path, config)


@pytest.fixture
def run(model, tmp_path):
    def invoke(flags="", config=QWEN3_30B_A3B, gib=24):
        (path := tmp_path / "own.toml").write_text(f"[gpus.h100]\nmemory_gib = {gib}")
        return plans.run(model(config), f"--hardware {shlex.quote(str(path))} --gpus 1 {flags}")

    return invoke


@pytest.fixture
def plan(run):
    def report(flags="", *more, code=0, **named):
        result = run(f"{flags} --json", *more, **named)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout)

    return report


@pytest.fixture
def row(plan):
    def fixed(share, sequences=1, flags="", config=QWEN3_30B_A3B):
        flags = f"--ffn-gpu-share {share} --max-num-seqs {sequences} --context 32 --input-len 0 {flags}"
        (found,) = plan(flags, config, gib=2000)["split"]
        return found | found["beside_cpu"]

    return fixed


def served(line):
    """What `afmesh serve` makes of a command."""
    given = typer.main.get_command(app).commands["serve"].make_context("serve", shlex.split(line)[2:]).params

    def settings(group):
        return group(**{item.name: given[item.name] for item in fields(group) if given[item.name] is not None})

    return ServeConfig(given["name"], *(settings(item.type) for item in fields(ServeConfig)[1:]))


def launched(line, gib):
    """The experts of each layer that the launcher leaves on a GPU of that size."""
    layout = with_gpu_share(served(f"{line} --dtype bfloat16"), SPEC, [(int(gib * GIB), int(gib * GIB))], 1)
    check_layout(SPEC, layout)
    if layout.beside_cpu:
        return gpu_experts(SPEC, layout.ffn_gpu_share)
    return 0 if layout.ffn_gpu_share == 0 else SPEC.experts


@pytest.mark.parametrize(
    ("gib", "flags"), [(8, ""), (24, ""), (44, "--kv-cache-dtype fp8"), (24, "--quantization fp8")]
)
def test_a_model_that_does_not_fit_gets_the_share_that_serve_would_choose(plan, gib, flags):
    found = plan(flags, gib=gib)
    (best,), chosen = found["split"], launched(f"afmesh serve model {flags}", gib)
    assert (found["verdict"]["kind"], found["colocated"]) == ("split", [])
    assert round(best["beside_cpu"]["ffn_gpu_share"] * SPEC.experts) == chosen < SPEC.experts
    assert (chosen == 0) == (gib == 8)
    assert launched(found["commands"][-1], gib) == chosen
    engine = served(found["commands"][-1]).engine
    assert (engine.microbatches, engine.max_num_seqs) == (1, best["max_num_seqs"])
    assert best["step_ms"] <= 50


def test_steps_are_longer_where_experts_stream(plan):
    budgets = [plan(flags, gib=24)["split"][0]["max_num_batched_tokens"] for flags in ("", "--dtype float16")]
    assert budgets == [for_streaming(EngineConfig()).max_num_batched_tokens, 2048] == [4096, 2048]
    assert for_streaming(EngineConfig(max_num_batched_tokens=512)).max_num_batched_tokens == 512


def test_people_read_the_share_the_limit_the_hosts_memory_and_what_is_assumed(run):
    text = run().stdout
    for part in ("of 128 experts on the GPU", "CPU bandwidth", "GiB of host memory", "equally popular", "153 GB/s"):
        assert part in text


def test_a_model_that_fits_stays_on_the_gpu(plan):
    assert [row["beside_cpu"] for row in plan(gib=79)["split"]] == [None]
    assert plan("--ffn-gpu-share 1", code=1)["verdict"]["text"].startswith("Nothing fits")


def test_a_command_for_the_gpu_alone_keeps_serve_from_moving_experts(model):
    predictor, _ = build_predictors(model(), PlanConfig(gpus=1))
    *_, line = commands("model", predictor, predictor.guess(Split(1, 1), 1))
    assert launched("afmesh serve model --max-num-seqs 1", 66) < launched(line, 66) == SPEC.experts


def test_more_or_longer_sequences_take_room_from_the_experts(plan):
    def share(flags):
        return plan(f"--tpot-ms 5000 {flags}")["split"][0]["beside_cpu"]["ffn_gpu_share"]

    assert share("--max-num-seqs 32") < share("--max-num-seqs 16") < share("")
    assert share("--context 100000") < share("")


def test_a_layout_that_misses_the_latency_is_no_row_but_is_described(plan):
    found = plan("--tpot-ms 10", code=1)
    assert (found["split"], found["commands"], found["verdict"]["kind"]) == ([], [], "nothing_fits")
    assert "runs with experts on the CPU" in found["verdict"]["text"]
    (note,) = [note for note in found["notes"] if "To start it" in note]
    assert "the CPU's memory bandwidth" in note
    assert launched(note.partition("To start it: ")[2], 24) == launched("afmesh serve model", 24)


@pytest.mark.parametrize(
    ("share", "streams", "measured"), [(0, 1, 11.83), (0, 16, 106.8), (0.5, 1, 7.49), (0.5, 16, 59.0)]
)
def test_steps_are_near_those_that_were_measured(row, share, streams, measured):
    found = row(share, streams, "--gpu h200 --cpu-memory-gb-per-s 105", QWEN3_30B_A3B | {"num_hidden_layers": 12})
    assert found["step_ms"] == pytest.approx(measured, rel=0.15)


def test_the_cpu_reads_each_expert_that_is_chosen_once(row):
    def reading(share, sequences):
        slow, fast = (row(share, sequences, f"--cpu-memory-gb-per-s {rate}")["step_ms"] for rate in (1, 2))
        return slow - fast

    one = reading(0, 1) / SPEC.top_k
    assert reading(0.5, 1) == pytest.approx(4 * one, rel=0.01)
    assert reading(0.75, 2) == pytest.approx(32 * (1 - (15 / 16) ** 2) * one, rel=0.01)
    assert reading(0.75, 256) == pytest.approx(32 * one, rel=0.01)


def test_the_slower_shard_sets_the_pace(row, model):
    few, some, fast_cpu = row(0.5), row(0.5, 192), row(0.5, 16, "--cpu-memory-gb-per-s 1e6 --cpu-tflops 1e6 --gpu a100")
    assert [own["ffn_limit"] for own in (few, some, fast_cpu)] == ["cpu_bandwidth", "cpu_arithmetic", "gpu"]
    assert row(0.5, 192, "--cpu-tflops 2.3")["step_ms"] < 0.8 * some["step_ms"]
    assert row(0.5, 1, "--cpu-tflops 2.3")["step_ms"] > 0.98 * few["step_ms"]


def test_a_large_batch_streams_at_the_speed_of_the_bus(row, model):
    many, weights = row(0.5, 512), SPEC.layers * 64 * 3 * SPEC.hidden_size * SPEC.expert_width * 2
    assert weights / 55e6 < many["step_ms"] < 1.6 * weights / 55e6
    assert row(0.5, 512, "--cpu-tflops 0.1")["step_ms"] == many["step_ms"]

    predictor, _ = build_predictors(model(), PlanConfig(gpus=1, cpu_memory_gb_per_s=1e6, cpu_tflops=1e6))
    simulated, summed = (predictor.predict(shape, 32) for shape in (Split(1, 1), BesideCpu(gpu_experts=127)))
    assert summed.steady.step == pytest.approx(simulated.steady.step, rel=0.05)


@pytest.mark.parametrize(
    ("flags", "more", "bits"),
    [("", {}, 16), ("--quantization fp8", {}, 16), ("--quantization mxfp4", {}, 4.25), ("", NVFP4, 5)],
)
def test_the_cpu_holds_and_reads_the_bits_of_its_own_kernels(row, flags, more, bits):
    slow = "--cpu-memory-gb-per-s 1"
    half, quarter = (row(share, 1, f"{flags} {slow}", QWEN3_30B_A3B | more) for share in (0.5, 0.75))
    assert half["host_memory_bytes"] - quarter["host_memory_bytes"] == SPEC.layers * 32 * EXPERT_BYTES * bits / 16
    assert half["step_ms"] == pytest.approx(row(0.5, 1, slow)["step_ms"] * bits / 16, rel=0.02)


def test_dense_mlps_and_shared_experts_reach_the_cpu_only_with_a_share_of_zero(row):
    expert, dense = (2 * 3 * 7168 * width for width in (2048, 18432))
    none, one = (row(share, 1, "--cpu-memory-gb-per-s 1", DEEPSEEK_V3) for share in (0, 0.001))
    assert none["host_memory_bytes"] - one["host_memory_bytes"] == 58 * 2 * expert + 3 * dense
    read = 58 * 9 * expert + 3 * dense, 58 * 8 * 255 / 256 * expert
    assert none["step_ms"] / one["step_ms"] == pytest.approx(read[0] / read[1], rel=0.005)
    assert row(0, config=DENSE)["host_memory_bytes"] > SPEC.layers * 2 * 3 * SPEC.hidden_size * 4096


def test_the_gpus_memory_is_what_its_two_workers_declare(model):
    predictor, _ = build_predictors(model(DEEPSEEK_V3), PlanConfig(gpus=1, quantization="fp8"))
    spec, row = predictor.work.spec, predictor.work.row
    shards = Placement.of(spec, 2, gpu_share=0.1).shards
    workers = attention_footprint(spec, row, 2048, 5, len(shards)), ffn_footprint(spec, row, shards[0], 1, 1)
    [memory] = predictor.memory_of(BesideCpu(gpu_experts=len(shards[0].experts)))
    assert memory.declared(5) == sum(worker.total for worker in workers)


@pytest.mark.parametrize(
    ("flags", "code", "cause"),
    [
        ("--ffn-gpu-share 0.9", 1, "; try --quantization fp8 or --quantization int4 or a lower --ffn-gpu-share"),
        ("--ffn-gpu-share 1.5", 2, "--ffn-gpu-share"),
        ("--ffn-gpu-share nan", 2, "--ffn-gpu-share"),
        ("--cpu-tflops nan", 2, "--cpu-tflops"),
        ("--cpu-memory-gb-per-s 0", 2, "--cpu-memory-gb-per-s"),
        ("--ffn-gpu-share 0.2 --gpus 2", 2, "--gpus above 1"),
        ("--ffn-gpu-share 0 --microbatches 2", 2, "--microbatches above 1"),
        ("--ffn-gpu-share 0.2 --ffn-ep 2", 2, "--ffn-ep above 1"),
        ("--ffn-gpu-share 0.2 --colocated", 2, "no FFN workers"),
        ("--ffn-gpu-share 0.2 --ffn-gpu a100", 2, "--ffn-gpu or"),
    ],
)
def test_what_cannot_be_planned_says_why(run, flags, code, cause):
    result = run(flags)
    assert (result.exit_code, cause in result.output) == (code, True), result.output


def test_a_share_needs_experts_and_a_gpu(run):
    assert "has no experts" in run("--ffn-gpu-share 0.5", DENSE).stderr
    arguments = [RELEASED / "model", "--calibration", RELEASED / "calibration.json", "--ffn-gpu-share", 0]
    assert "calibration of a CPU" in CliRunner().invoke(app, ["plan", *map(str, arguments)]).stderr
