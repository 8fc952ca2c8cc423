"""`afmesh plan` for requests: their prompts, the first token, a rate of them, and a rack's NVLink."""

import heapq
import random
from statistics import fmean

import pytest

from afmesh.attention.kvcache.manager import KvManager
from afmesh.attention.scheduler.scheduler import Request, Scheduler
from afmesh.planner.config import PlanConfig
from afmesh.planner.deployment.shapes import Colocated, Split, SteadyState
from afmesh.planner.deployment.traffic import Mix
from afmesh.planner.prediction.places import bearable_load, chance_of_waiting
from afmesh.planner.search import best_first
from afmesh.planner.search.demand import fewest_gpus
from afmesh.planner.service import build_predictors
from afmesh.planner.simulation import mesh
from afmesh.spec.pools import Pools
from benchmarks.shapes import DEEPSEEK_V3, GPT_OSS_20B, LATENT, QWEN3_5_35B_A3B, QWEN3_30B_A3B, STEP3
from support.plans import SHORT, plan, run, started, write_config

ONE_H200 = "--gpu h200 --gpus 1 --attention 1 --microbatches 1"


@pytest.fixture
def model(tmp_path):
    return write_config(tmp_path, SHORT)


@pytest.mark.parametrize(
    ("given", "lengths"),
    [
        ({}, (3584, 1024, 4096)),
        ({"context": 8192}, (7168, 2048, 8192)),
        ({"context": 1}, (1, 1, 1)),
        ({"input_len": 100, "output_len": 50}, (100, 50, 125)),
        ({"input_len": 0}, (0, 1024, 4096)),
        ({"input_len": 1000, "context": 1010}, (1000, 20, 1010)),
        ({"input_len": 100, "output_len": 50, "context": 9000}, (100, 50, 9000)),
    ],
)
def test_lengths_that_are_left_out_follow_from_the_others(given, lengths):
    assert PlanConfig(**given).lengths == lengths


@pytest.mark.parametrize(("prompt", "output", "places"), [(100, 200, 16), (5000, 400, 24), (700, 40, 8), (3000, 20, 1)])
def test_the_mix_of_steps_is_the_real_schedulers(model, prompt, output, places):
    """A plain step takes one unit of time here, and one with a chunk three."""
    predictor, _ = build_predictors(model, PlanConfig(input_len=prompt, output_len=output))
    shape, chance = Colocated(1, 1), random.Random(0)
    mix = Mix.of(predictor.work, predictor.cluster.attention, shape, places)
    predicted = mix.steady_state(SteadyState(1, {}), SteadyState(3, {}))

    budget, weigh = predictor.step_tokens(predictor.guess(shape, places)), predictor.work.spec.token_weight
    scheduler = Scheduler(KvManager(Pools(20_000), prefix_caching=False), 1, places, budget, weigh)
    now, tokens, latest, gaps = 0, [], {}, []
    for step in range(9 * output + 400):
        while len(scheduler.running) + len(scheduler.waiting) < places:
            length = chance.randint(1, output) if step == 0 else round(chance.uniform(0.8, 1.2) * output)
            scheduler.add(Request([1] * prompt, max_length=prompt + length))
        chunks = scheduler.plan(0)
        now += 3 if chunks[-1].size > 1 else 1
        for result in scheduler.apply(chunks, [1] * len(chunks)):
            if step > 2 * output:
                tokens.append(now)
                gaps += [now - latest[result.request]] if result.request in latest else []
            latest[result.request] = now
    assert fmean(gaps) == pytest.approx(predicted.step, rel=0.05)
    assert len(tokens) / (now - tokens[0]) == pytest.approx(places * predicted.duty / predicted.step, rel=0.05)


def test_prompts_take_a_share_of_both_sides_in_every_layout(model):
    flags = "--gpus 2 --context 4096 --tpot-ms 500 --microbatches 1"
    decode, short, long = (plan(model, f"{flags} --output-len 128 --input-len {size}") for size in (0, 256, 4000))
    for kind in ("split", "colocated"):
        none, few, many = (found[kind][0] for found in (decode, short, long))
        assert (none["prefill"], none["ttft_ms"]) == ({"attention": 0, "ffn": 0}, None)
        assert all(0 < few["prefill"][side] < many["prefill"][side] < 1 for side in ("attention", "ffn"))
        assert none["tokens_per_s_per_gpu"] > few["tokens_per_s_per_gpu"] > many["tokens_per_s_per_gpu"]


@pytest.mark.parametrize(
    ("shape", "flags", "figure", "measured"),
    [
        (QWEN3_30B_A3B, "--max-num-seqs 1 --input-len 32", "ttft_ms", 22.0),
        (QWEN3_30B_A3B, "--max-num-seqs 1 --input-len 16384", "ttft_ms", 410),
        (QWEN3_30B_A3B, "--max-num-seqs 1 --input-len 0 --context 930", "step_ms", 3.47),
        (QWEN3_30B_A3B, "--max-num-seqs 16 --input-len 0 --context 930", "step_ms", 13.05),
        (QWEN3_30B_A3B, "--max-num-seqs 128 --input-len 0 --context 930", "step_ms", 20.48),
        (QWEN3_30B_A3B, "--max-num-seqs 1 --input-len 0 --context 1024 --colocated", "step_ms", 2.50),
        (QWEN3_30B_A3B, "--max-num-seqs 64 --input-len 0 --context 1024 --colocated", "step_ms", 17.27),
        (QWEN3_30B_A3B, "--max-num-seqs 16 --input-len 0 --context 930 --colocated", "step_ms", 11.54),
        (QWEN3_30B_A3B, "--max-num-seqs 128 --input-len 0 --context 930 --colocated", "step_ms", 19.30),
        (QWEN3_30B_A3B, "--max-num-seqs 1 --input-len 16384 --colocated", "ttft_ms", 396),
        (LATENT, "--max-num-seqs 1 --input-len 16384", "ttft_ms", 295),
        (GPT_OSS_20B, "--max-num-seqs 1 --input-len 0 --context 1024", "step_ms", 2.76),
        (QWEN3_5_35B_A3B, "--max-num-seqs 1 --input-len 0 --context 1024", "step_ms", 3.17),
    ],
)
def test_an_h200_takes_what_was_measured(tmp_path, shape, flags, figure, measured):
    found = plan(write_config(tmp_path, shape), f"{flags} {ONE_H200} --max-num-batched-tokens 8192")
    assert (found["split"] or found["colocated"])[0][figure] == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(
    ("flags", "step", "first"),
    [
        ("--input-len 2048 --request-rate 8 --colocated", 2.68, 24.7),
        ("--input-len 2048 --request-rate 20 --colocated", 6.42, 36.6),
        ("--input-len 256 --request-rate 30 --colocated", 5.50, 24.0),
        ("--input-len 2048 --request-rate 8", 3.47, 27.6),
        ("--input-len 2048 --request-rate 20", 7.23, 39.4),
        ("--input-len 256 --request-rate 30", 6.04, 24.4),
    ],
)
def test_an_h200_takes_what_was_measured_while_requests_keep_coming(tmp_path, flags, step, first):
    load = f"{flags} --output-len 256 --max-num-seqs 128 --max-num-batched-tokens 2048"
    found = plan(write_config(tmp_path, QWEN3_30B_A3B | {"num_hidden_layers": 16}), f"{load} {ONE_H200}")
    times = (found["split"] or found["colocated"])[0]["at_rate"]
    assert (times["step_ms"], times["ttft_ms"]) == pytest.approx((step, first), rel=0.15)


def test_only_the_chunks_that_the_engine_expands_save_arithmetic_and_lose_their_graph(tmp_path):
    predictor, _ = build_predictors(write_config(tmp_path, LATENT), PlanConfig(input_len=4096))
    work, cluster = predictor.work, predictor.cluster
    # Chunks of 1,024 expand from the second on, and those of 256 never get to a context that is long enough.
    eager = [cluster.launching(work, 0, chunk) / cluster.eager_layer for chunk in (0, 256, 1024, 2048)]
    assert eager == pytest.approx([0, 0, 0.75, 1])
    short, longer, expanded = (cluster.attention.prompt(chunk) / chunk for chunk in (16, 256, 2048))
    assert short == pytest.approx(longer)
    assert 1 / 3.4 < expanded / short < 0.5


def test_a_folded_model_behaves_as_the_whole_one(tmp_path, monkeypatch):
    predictor, _ = build_predictors(write_config(tmp_path, QWEN3_30B_A3B), PlanConfig(output_len=256))
    given = predictor.work, predictor.cluster, Split(8, 6, 2, microbatches=2), 32
    folded = mesh.simulate(*given)
    monkeypatch.setattr(mesh, "_FOLDED_LAYERS", (48, 48))
    monkeypatch.setattr(mesh, "_TRAFFIC_STEPS", (20, 20))
    whole = mesh.simulate(*given)
    assert (folded.step, folded.first_token) == pytest.approx((whole.step, whole.first_token), rel=0.12)


def test_a_target_for_the_first_token_is_met_at_some_cost(model):
    free, bound = (plan(model, f"--gpus 2 --input-len 20000 {flags}") for flags in ("", "--ttft-ms 200"))
    assert free["split"][0]["ttft_ms"] > 200
    assert all(row["ttft_ms"] <= 200 and row["step_ms"] <= 50 for row in bound["split"] + bound["colocated"])
    assert bound["split"][0]["tokens_per_s_per_gpu"] < free["split"][0]["tokens_per_s_per_gpu"]


def test_todays_software_is_the_default_and_gives_the_commands_of_a_tuned_plan_too(tmp_path):
    model, flags = write_config(tmp_path, QWEN3_30B_A3B), "--gpus 4 --ffn-ep 1 --transport ucx --tpot-ms 25"
    today, tuned = plan(model, flags), plan(model, f"{flags} --software tuned")
    best = max(
        (row for row in today["split"] + today["colocated"] if row.get("parallel", "none") == "none"),
        key=lambda row: row["tokens_per_s_per_gpu"],
    )
    assert (today["software"], best["current"]["step_ms"]) == ("current", best["step_ms"])
    assert tuned["split"][0]["current"]["step_ms"] > 25 >= max(best["step_ms"], tuned["split"][0]["step_ms"])
    assert tuned["commands"] == today["commands"]
    ((_, given),) = started(today["commands"])
    assert (given["max_num_seqs"], given["max_num_batched_tokens"] or 2048) == (
        best["max_num_seqs"],
        best["max_num_batched_tokens"],
    )


def test_commands_that_miss_the_target_are_said_to(model):
    found = plan(model, "--colocated --max-num-seqs 64 --ttft-ms 1")
    assert "No deployment of afmesh with that --max-num-seqs meets --ttft-ms" in " ".join(found["notes"])


def test_a_rate_gets_the_fewest_gpus_that_bear_it(model):
    flags = "--colocated --request-rate 150 --tpot-ms 10"
    found = plan(model, flags)
    demand, row = found["demand"], found["colocated"][0]
    assert demand["met"]
    assert 150 <= demand["requests_per_s"] < row["tokens_per_s_per_gpu"] * found["gpus"] / 1024
    light = row["at_rate"]
    assert light["step_ms"] < row["step_ms"]
    held = (light["ttft_ms"] + 1023 * light["step_ms"]) / 1000
    assert light["sequences"] * found["gpus"] == pytest.approx(150 * held, rel=0.02)  # Little's law
    fewer = run(model, f"{flags} --gpus {found['gpus'] - (8 if found['gpus'] > 8 else 1)}")
    assert (fewer.exit_code, "Not enough for 150 requests a second" in fewer.stdout) == (1, True)
    assert plan(model, "--colocated --request-rate 0.01")["gpus"] == 1
    assert not plan(model, "--colocated --request-rate 1 --tpot-ms 0.01", code=1)["demand"]["met"]


@pytest.mark.parametrize(("rate", "gpus"), [(0.5, 24), (90, 32), (500, 136), (1e9, 4096)])
def test_the_count_is_found_where_small_clusters_hold_nothing(rate, gpus):
    assert fewest_gpus(lambda count: 4.0 * (count - 8) * (count > 16), rate, 8, 8) == gpus


def test_a_mesh_within_a_racks_domain_needs_no_network(model, tmp_path):
    def slowdown(flags):
        flags += " --ffn-ep 2 --microbatches 1 --max-num-seqs 16 --tpot-ms 1000"
        fast, slow = (plan(model, f"{flags} --network-gbps {rate}")["split"][0]["step_ms"] for rate in (400, 1))
        return slow / fast

    (own := tmp_path / "own.toml").write_text("[gpus.gb200]\nper_domain = 8")
    assert slowdown("--gpu gb200 --attention 10") == 1
    assert min(slowdown("--gpu b200 --attention 10"), slowdown(f"--hardware {own} --attention 10")) > 2


@pytest.mark.parametrize(("places", "most_wait"), [(1, 1.0), (2, 0.002), (30, 1.0)])
def test_random_arrivals_at_the_load_that_is_borne_seldom_wait(places, most_wait):
    load, chance, now, free, waits = bearable_load(places, 1.0, most_wait), random.Random(0), 0.0, [0.0] * places, []
    for _ in range(100_000):
        now += chance.expovariate(load)
        waits.append(max(free[0] - now, 0))
        heapq.heapreplace(free, now + waits[-1] + 1)
    assert fmean(map(bool, waits)) == pytest.approx(chance_of_waiting(places, load), rel=0.25)
    assert (fmean(map(bool, waits)) < 0.03, fmean(waits) < 1.4 * most_wait) == (True, True)
    assert bearable_load(10**6, 1.0, 1.0) == pytest.approx(10**6 - 2030, abs=100)


def test_one_request_must_fit_to_its_end(tmp_path):
    model, flags = write_config(tmp_path, QWEN3_30B_A3B), "--gpus 1 --colocated --gpu-memory-utilization 0.78"
    assert plan(model, f"{flags} --input-len 1000 --output-len 25000")["commands"]
    assert not plan(model, f"{flags} --input-len 1000 --output-len 38000", code=1)["commands"]
    demand = plan(model, "--colocated --gpus 8 --gpu h200 --input-len 50000 --request-rate 0.1", code=1)["demand"]
    assert (demand["met"], "51,024 positions" in demand["text"]) == (False, True)


def test_a_rate_takes_the_dearer_kind_of_gpu_if_only_that_bears_it(tmp_path):
    flags = "--gpus 2 --gpu h20 --ffn-gpu gb200 --colocated --request-rate"
    light, heavy = (plan(write_config(tmp_path, QWEN3_30B_A3B), f"{flags} {rate}")["demand"] for rate in (1, 5))
    assert ("2 x h20" in light["text"], "2 x gb200" in heavy["text"]) == (True, True)


def test_a_plan_says_so_if_only_another_server_runs_its_winner(tmp_path):
    found = plan(write_config(tmp_path, QWEN3_30B_A3B | {"num_hidden_layers": 80}), "--gpus 2")
    assert ([row["parallel"] != "none" for row in found["colocated"]], found["commands"]) == ([True], [])
    assert "afmesh itself has no deployment" in found["notes"][0]


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        (DEEPSEEK_V3, "--attention 15 --ffn-ep 7 --ffn-replicas 3 --microbatches 2 --max-num-seqs 64"),
        (STEP3, "--attention 6 --ffn-ep 3 --ffn-tp 2 --microbatches 1 --max-num-seqs 128"),
    ],
    ids=["deepseek-v3", "step3"],
)
def test_the_search_recovers_where_the_estimate_is_far_off(tmp_path, shape, layout):
    """Here arithmetic promises 52 ms for layouts that the simulation runs in 70 to 85."""
    flags = "--gpu gb200 --gpus 72 --quantization fp8 --kv-cache-dtype fp8 --frame-dtype fp8"
    model = write_config(tmp_path, shape)
    known = plan(model, f"{flags} {layout}")["split"][0]
    assert known["step_ms"] < 50
    assert plan(model, flags)["split"][0]["tokens_per_s_per_gpu"] > known["tokens_per_s_per_gpu"]


def test_a_large_mesh_that_uses_up_the_search_does_not_hide_a_better_small_one(tmp_path, monkeypatch):
    in_fp8 = dict.fromkeys(("quantization", "kv_cache_dtype", "frame_dtype"), "fp8")
    config = PlanConfig("gb200", gpus=72, software="tuned", input_len=1024, output_len=1024, context=32768, **in_fp8)
    predictor, _ = build_predictors(write_config(tmp_path, DEEPSEEK_V3), config)
    large, small = Split(72, 56, 16, microbatches=3), Split(12, 6, 6, microbatches=2, meshes=6, least_tokens=8192)
    monkeypatch.setattr(best_first, "_CLOSED", (1, 0))  # after the large one, which promises more
    assert [found.shape for found in best_first.Search(predictor, None).best([large, small], 2).best] == [small, large]
