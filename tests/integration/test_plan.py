"""`afmesh plan`, from data sheets."""

import os
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
import typer

from afmesh.cli.main import app
from afmesh.planner.config import PlanConfig
from afmesh.planner.deployment.shapes import Colocated, Split
from afmesh.planner.hardware.gpus import BUILT_IN
from afmesh.planner.hardware.software import SOFTWARE
from afmesh.planner.report.commands import commands
from afmesh.planner.service import build_predictors
from afmesh.planner.simulation.mesh import simulate
from afmesh.planner.workload import Workload
from afmesh.runtime.config import EngineConfig
from afmesh.runtime.hardware import cpu_threads
from afmesh.spec.families import read_spec
from afmesh.spec.footprint import attention_footprint, colocated_footprint, ffn_footprint, shard_bytes
from afmesh.spec.shards import Layout
from benchmarks.plan import DEEPSEEK_V3, TABLE_8, table_8_flags
from benchmarks.shapes import QWEN3_30B_A3B, STEP3
from support.plans import SHORT, plan, run, started, write_config

DENSE = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
RUN_AFMESH = "from afmesh.cli.main import main; main()"
OWN_GPU = "[gpus.l40s]\nmemory_gib = 44\nmemory_gb_per_s = 864\ntflops = 362\n"


@pytest.fixture
def folder(tmp_path):
    return lambda config, name="model": write_config(tmp_path / name, config)


@pytest.mark.parametrize(
    ("config", "reported"),
    [(STEP3, (2.56e8, 3.27e10, 2.07e10, 5.33e10)), (DEEPSEEK_V3, (2.88e8, 1.39e11, 2.28e10, 4.84e10))],
)
def test_the_work_of_a_token_is_that_of_step3s_report_even_where_nothing_fits(folder, config, reported):
    found = plan(folder(config), "--gpus 2 --context 8192 --kv-cache-dtype fp8", code=1)
    expected = dict(zip(("kv_bytes", "attention_flops", "linear_flops", "ffn_flops"), reported, strict=True))
    assert found["per_token"] == pytest.approx(expected, rel=0.02)
    assert found["verdict"]["kind"] == "nothing_fits"
    assert "GiB for weights" in found["verdict"]["text"]


@pytest.mark.parametrize(("attention", "batch", "cache", "reported"), TABLE_8)
def test_tuned_software_gives_the_reports_throughput_and_the_plan_says_what_afmesh_would(
    folder, attention, batch, cache, reported
):
    found = plan(folder(STEP3), f"{table_8_flags(attention, batch, cache)} --software tuned")
    (row,) = found["split"]
    assert row["tokens_per_s_per_gpu"] == pytest.approx(reported, rel=0.2)
    assert row["current"]["tokens_per_s_per_gpu"] < 0.95 * row["tokens_per_s_per_gpu"]
    assert "does not have yet" in found["notes"][0]


def test_a_plan_needs_no_flags_no_torch_and_nothing_but_the_config(folder, tmp_path):
    maps = tmp_path / "maps"
    code = f"import atexit, shutil; atexit.register(shutil.copyfile, '/proc/self/maps', {str(maps)!r}); {RUN_AFMESH}"
    output = subprocess.check_output([sys.executable, "-c", code, "plan", folder(DENSE)], text=True)
    assert "Colocated wins, so do not split" in output
    assert ("numpy" in maps.read_text(), "libtorch" in maps.read_text()) == (True, False)
    ((name, given),) = started(output.partition("The best that afmesh runs:")[2].splitlines())
    assert (name, given["colocated"], given["attention"]) == ("serve", True, 8)


def test_every_layout_keeps_to_the_limits_and_the_best_comes_first(folder):
    found = plan(folder(QWEN3_30B_A3B), "--gpus 4 --context 8192 --tpot-ms 25 --input-len 0")
    rates = [row["tokens_per_s_per_gpu"] for row in found["split"]]
    assert len(rates) > 1
    assert rates == sorted(rates, reverse=True)
    for row in found["split"]:
        assert row["attention"] + row["ffn_ep"] * row["ffn_tp"] * row["ffn_pp"] * row["ffn_replicas"] == 4
        assert row["max_num_seqs"] * found["per_token"]["kv_bytes"] < 0.92 * 79 * 2**30
        assert row["step_ms"] <= 25
        assert row["tokens_per_s_per_gpu"] == pytest.approx(
            row["attention"] * row["max_num_seqs"] * 250 / row["step_ms"]
        )
        assert row["dollars_per_million_tokens"] == pytest.approx(2e6 / 3600 / row["tokens_per_s_per_gpu"])
    (copies,) = [row for row in found["colocated"] if row["parallel"] == "none"]
    assert rates[0] > copies["tokens_per_s_per_gpu"]  # which have little room left for their KV cache


def test_the_limit_is_what_holds_a_layout_back(folder, monkeypatch):
    def best(flags):
        return plan(folder(SHORT), f"--attention 8 --ffn-ep 1 --microbatches 3 --input-len 0 {flags}")["split"][0]

    wide, narrow = (best(f"--context 32768 --tpot-ms 500 --kv-cache-dtype {dtype}") for dtype in ("auto", "fp8"))
    assert wide["limit"] == narrow["limit"] == "kv_memory"
    assert narrow["max_num_seqs"] == pytest.approx(2 * wide["max_num_seqs"], rel=0.03)
    assert best("--context 32768 --tpot-ms 20")["limit"] == "attention"
    assert best("--network-gbps 5")["limit"] == "network"
    assert best("--context 64 --max-num-seqs 96 --gpu b200 --ffn-gpu a100")["limit"] == "ffn"
    assert best("--context 64 --max-num-seqs 1")["limit"] == "round_trip"
    assert best("--context 64 --tpot-ms 500")["limit"] == "microbatch_size"
    current = SOFTWARE["current"]
    slow = replace(current.host.ucx, frame=200e-6)
    monkeypatch.setitem(SOFTWARE, "current", replace(current, host=replace(current.host, ucx=slow, shortcut=slow)))
    assert best("--context 64 --max-num-seqs 3")["limit"] == "host"


def test_workers_on_the_ffns_host_do_not_hide_those_behind_a_slow_network(folder):
    flags = "--attention 8 --ffn-ep 1 --microbatches 1 --max-num-seqs 8 --network-gbps 0.001"
    assert plan(folder(SHORT), flags)["split"][0]["step_ms"] > 1000


def test_each_gpu_is_as_fast_as_its_memory_where_one_sequence_runs(folder):
    steps = {
        gpu: plan(folder(DENSE), f"--gpu {gpu.upper()} --colocated --max-num-seqs 1")["colocated"][0]["step_ms"]
        for gpu in BUILT_IN
    }
    assert set(steps) == {"h100", "h200", "h800", "h20", "a100", "a800", "b200", "gb200"}
    assert steps["b200"] < steps["h200"] < steps["h20"] < steps["h100"] == steps["h800"] < steps["a100"]


def test_commands_for_several_hosts_start_every_worker_and_leave_the_models_name_alone(folder):
    name = folder(SHORT | {"num_experts": 2048, "num_hidden_layers": 12}, "[bold]a b'$(false)\x1b[2J")
    flags = "--gpu h20 --ffn-gpu h800 --attention 5 --ffn-ep 2 --quantization fp8 --kv-cache-dtype fp8 --transport ucx"
    found = plan(name, f"{flags} --context 50000 --max-num-seqs 4 --tpot-ms 1000")
    row, run_by_shell = found["split"][0], list(started(found["commands"]))
    assert row["dollars_per_million_tokens"] == pytest.approx(
        (5 * 0.8 + 2 * 2) / 7 / 3.6e-3 / row["tokens_per_s_per_gpu"]
    )
    assert sorted(name for name, _ in run_by_shell) == ["attention"] * 5 + ["ffn"] * 2 + ["registry", "router"]
    registry, attention = dict(run_by_shell)["registry"], dict(run_by_shell)["attention"]
    assert (registry["name"], registry["ffn_ep"], registry["quantization"]) == (name, 2, "fp8")
    assert (attention["max_num_seqs"], attention["kv_cache_dtype"], attention["transport"]) == (4, "fp8", "ucx")
    assert "positions" in " ".join(found["notes"])
    text = run(name, flags).stdout
    assert "[bold]a b" in text
    assert "\x1b" not in text


def test_a_file_adds_a_gpu_or_changes_a_price(folder, tmp_path):
    def row(text, flags=""):
        (path := tmp_path / "own.toml").write_text(text)
        found = plan(folder(DENSE), f"--hardware {path} --colocated --max-num-seqs 8 {flags}")
        return found["gpu"], found["colocated"][0]

    (name, own), (_, cheap) = row("\ufeff" + OWN_GPU.replace("\n", "\r\n")), row("[gpus.H100]\ndollars_per_hour = 1")
    _, usual = row(OWN_GPU, "--gpu h100")
    assert (name, own["dollars_per_million_tokens"]) == ("l40s", None)
    assert own["step_ms"] > 3 * usual["step_ms"] == 3 * cheap["step_ms"]
    assert cheap["dollars_per_million_tokens"] == pytest.approx(usual["dollars_per_million_tokens"] / 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"gpus": {}}', "not valid TOML"),
        ("memory_gib = 80", "[gpus.NAME]"),
        (OWN_GPU + "memory_gb = 48", "gpus.l40s.memory_gb"),
        (OWN_GPU.replace("362", "nan"), "gpus.l40s.tflops"),
        (OWN_GPU.replace("362", '"362"'), "gpus.l40s.tflops"),
        (OWN_GPU + OWN_GPU.replace("l40s", "l4"), "choose one with --gpu"),
        ("version = 2\n" + OWN_GPU, "version"),
    ],
)
def test_a_wrong_hardware_file_is_refused_with_the_cause(folder, tmp_path, text, cause):
    (path := tmp_path / "own.toml").write_text(text)
    result = run(folder(DENSE), f"--hardware {path}")
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("flags", "code", "cause"),
    [
        ("--gpu h101", 2, "choose from h100"),
        ("--gpus 5000", 2, "4096"),
        ("--tpot-ms nan", 2, "--tpot-ms"),
        ("--gpu a100 --kv-cache-dtype fp8", 2, "a100 lacks"),
        ("--dtype float32", 2, "--calibrate"),
        ("--ffn-ep 200", 2, "impossible"),
        ("--attention 30 --ffn-ep 4 --gpus 16", 2, "too few"),
        ("--attention 256 --ffn-ep 128", 2, "the simulation covers up to"),
        ("--plot plan.txt", 2, ".png"),
        ("--hardware absent.toml", 2, "cannot read"),
        (f"--calibration {os.devnull}", 2, "pass --calibrate"),
        ("--input-len 5000 --context 4096", 2, "raise --context"),
        ("--input-len 4096 --context 4096", 2, "raise --context"),
        ("--input-len 0 --ttft-ms 100", 2, "no first token"),
        ("--request-rate nan", 2, "--request-rate"),
        ("--gpus 2 --ttft-ms 10", 1, "the first token takes"),
        ("--gpus 2 --tpot-ms 1", 1, "even with one sequence"),
        ("--gpus 2 --context 10000000", 1, "a lower --context"),
        ("--colocated --max-num-seqs 600", 1, "up to 512"),
    ],
)
def test_what_cannot_be_planned_says_why(folder, flags, code, cause):
    result = run(folder(QWEN3_30B_A3B), flags)
    assert (result.exit_code, cause in result.output) == (code, True), result.output


def test_the_plot_has_the_split_and_the_colocated_curves(folder, tmp_path):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        found = plan(folder(SHORT, "$\\broken$"), f"--gpus 2 --plot {tmp_path}/plan.svg")
    drawn = (tmp_path / "plan.svg").read_text()
    for text in (found["split"][0]["layout"], found["colocated"][0]["layout"], "ms a token", "$\\broken$"):
        assert text in drawn


@pytest.mark.parametrize("config", [STEP3, DEEPSEEK_V3, DENSE])
@pytest.mark.parametrize("sequences", [100, 3000])  # the second needs more than the default budget of tokens
@pytest.mark.parametrize("shape", [Colocated(1, 1, microbatches=8), Split(1, 3, tp=2, replicas=2, microbatches=8)])
def test_memory_is_what_the_workers_that_the_commands_start_would_declare(folder, config, sequences, shape):
    predictor, _ = build_predictors(folder(config), PlanConfig(gpu_memory_utilization=0.9))
    spec, row = predictor.work.spec, predictor.work.row
    *_, line = commands("model", predictor, predictor.guess(shape, sequences))
    given = typer.main.get_command(app).commands["serve"].make_context("serve", shlex.split(line)[2:]).params
    tokens = EngineConfig(max_num_batched_tokens=given["max_num_batched_tokens"]).step_tokens(on_gpu=True)
    shards = Layout.of(spec, given["ffn_ep"], given["ffn_tp"], given["ffn_pp"]).shards
    if given["colocated"]:
        workers = [colocated_footprint(spec, row.dtype, tokens, given["max_num_seqs"], shards[0])]
    else:
        attention, replicas = given["attention"], given["ffn_replicas"]
        workers = [attention_footprint(spec, row, tokens, given["max_num_seqs"], len(shards))] * attention
        workers += [ffn_footprint(spec, row, shard, attention, replicas, tokens) for shard in shards] * replicas
    [memory] = predictor.memory_of(shape)
    assert memory.declared(sequences) == sum(worker.total for worker in workers)


@pytest.mark.parametrize("config", [STEP3, DEEPSEEK_V3, DENSE])
def test_a_shards_bytes_are_those_of_its_layers(config):
    work = Workload.of(read_spec(config), PlanConfig(), on_gpu=True)
    spec = work.spec
    for shard in Layout.of(spec, 5 if spec.experts else 1, 3, 2).shards:
        widths = [
            len(shard.columns(spec.ffn_width(i)))
            * (len(shard.experts) + spec.shared_pieces if spec.is_sparse(i) else 1)
            for i in shard.layers
        ]
        assert shard_bytes(spec, shard, work.dtype) == 2 * 3 * spec.hidden_size * sum(widths)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_cores_are_divided_as_the_launcher_divides_them(microbatches):
    slowdowns = Split(1, 2, ep=3, microbatches=microbatches).cpu_slowdowns(16)
    assert tuple(16 / slowdown for slowdown in slowdowns.values()) == cpu_threads(16, 2, 3, microbatches)


def test_workers_that_outnumber_their_cores_get_a_part_of_one():
    assert Split(1, 4, ep=2, microbatches=2).cpu_slowdowns(3) == {"attention": 12, "ffn": 3}


class TestThePolicyAtScale:
    """64 attention and 16 FFN workers, on a model with fewer layers than senders."""

    @pytest.fixture
    def steady(self, folder):
        model = folder(DEEPSEEK_V3 | {"num_hidden_layers": 8, "first_k_dense_replace": 1})
        config = PlanConfig(quantization="fp8", kv_cache_dtype="fp8", context=1024, input_len=0, software="tuned")
        predictor, _ = build_predictors(model, config)
        return lambda sequences, **more: simulate(
            predictor.work, predictor.cluster, Split(80, 64, 16), sequences, **more
        )

    def test_senders_that_start_anywhere_come_together_despite_jitter(self, steady):
        in_step, apart = steady(64, jitter=0.1), steady(64, jitter=0.1, apart=3)
        assert apart.frames_per_batch > 56
        assert apart.step < 1.15 * in_step.step

    def test_senders_that_skip_shards_do_not_make_them_wait_for_each_other(self, steady):
        few = steady(3)
        assert few.step < steady(64).step
        assert few.frames_per_batch > 24  # of the 45 that have a row for a shard
