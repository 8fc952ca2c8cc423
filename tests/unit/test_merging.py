"""The FFN worker's merging policy, on simulated arrivals at one shard and at several."""

import math
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afmesh.spec.sizes import MAX_FRAMES, MAX_ROWS
from afmesh.transport.merging import Merger, library
from support.arrivals import HEAD_LAYERS, LARGE, Lane, Mesh, least_step, mean_frames, mean_step, prefilling

MAX_HOLD_SECONDS = 0.1  # as docs/architecture.md says
ONE = Mesh()
SHARDED = {
    "tp": Mesh(tp=2),
    "ep": Mesh(ep=3, reach=0.3),
    "pp": Mesh(pp=2),
    "all": Mesh(tp=2, ep=2, pp=2, wire=20e-6),
}


def seeded(examples):
    return settings(max_examples=examples, deadline=None, derandomize=True)


def alone(mesh=ONE):
    mesh.run([lane := Lane()], 0.3)
    return lane.layers_a_second(0.1, 0.3)


def apart(count, spread, **settings):
    chance = random.Random(count)
    return [Lane(chance.uniform(0, spread), **settings) for _ in range(count)]


def step_with_a_barrier(mesh, lanes):
    """In which every layer waits for its slowest sender."""
    slowest = max(lane.attention for lane in lanes) * (1 + mesh.jitter)
    batch = mesh.batch_seconds(sum(lane.rows for lane in lanes)) * (1 + mesh.jitter / 4)
    return mesh.layers * (slowest + 2 * mesh.wire + batch) + (HEAD_LAYERS - 1) * slowest


@seeded(15)
@given(
    starts=st.lists(st.floats(0, 0.1), min_size=2, max_size=12), attention=st.floats(30e-6, 600e-6), seed=st.integers()
)
def test_senders_that_start_apart_end_up_in_one_batch(starts, attention, seed):
    batches = ONE.run([Lane(start, attention) for start in starts], 0.3, seed)
    assert mean_frames(batches, 0.2) > 0.95 * len(starts)


@pytest.mark.parametrize("mesh", [Mesh(tp=4), Mesh(ep=4), Mesh(tp=2, ep=2, wire=20e-6)], ids=["tp", "ep", "both"])
@pytest.mark.parametrize("seed", range(2))
def test_all_shards_of_a_layer_merge_the_same_senders(mesh, seed):
    assert mean_frames(mesh.run(apart(6 + seed, 0.05, attention=300e-6), 0.2, seed), 0.13) > 0.95 * (6 + seed)


def test_senders_that_often_have_no_rows_for_a_shard_stay_in_step():
    mesh, lanes = Mesh(ep=4, reach=0.3), apart(8, 0.05, attention=300e-6, rows=1)
    assert mean_frames(mesh.run(lanes, 0.25), 0.13) > 0.9 * 8 * mesh.reach
    assert mean_step(lanes, 0.13) < step_with_a_barrier(mesh, lanes)


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("mesh", [ONE, Mesh(48, weights=30e-6, row=0.05e-6, jitter=0.6)], ids=["thick", "thin"])
def test_pipeline_stages_do_not_wait_for_senders_that_each_other_holds(mesh, stages):
    mesh = replace(mesh, pp=stages)
    lanes = apart(6, 50 * mesh.weights, attention=mesh.weights)
    mesh.run(lanes, 600 * mesh.weights)
    assert mean_step(lanes, 200 * mesh.weights) < 1.15 * step_with_a_barrier(mesh, lanes)


any_lanes = st.lists(
    st.builds(
        Lane,
        start=st.floats(0, 0.2),
        attention=st.floats(20e-6, 20e-3),
        rows=st.sampled_from([1, 16, 200, 5000]),
        microbatch=st.integers(0, 1),
        stop=st.floats(0, 1),
    ),
    min_size=1,
    max_size=8,
)


@pytest.mark.parametrize("mesh", [ONE, *SHARDED.values()], ids=["one", *SHARDED])
@seeded(12)
@given(lanes=any_lanes, seed=st.integers())
def test_nobody_starves_or_deadlocks_and_waiting_is_bounded(mesh, lanes, seed):
    replace(mesh, jitter=0.9).run(lanes, 0.7, seed)
    bound = MAX_HOLD_SECONDS + 2 * sum(mesh.batch_seconds(lane.rows) for lane in lanes)
    for lane in lanes:
        assert max(lane.waits) <= bound
        assert lane.answered[-1] >= min(lane.stop, 0.7 - bound - 10 * lane.attention)


@pytest.mark.parametrize("mesh", [ONE, *SHARDED.values()], ids=["one", *SHARDED])
@seeded(5)
@given(stop=st.floats(0.01, 0.05), seed=st.integers())
def test_a_sender_that_falls_silent_costs_the_others_one_short_wait(mesh, stop, seed):
    mesh.run([lane := Lane(), Lane(stop=stop)], 0.2, seed)
    assert lane.layers_a_second(stop, 0.2) > 0.95 * alone(mesh)
    assert max(lane.waits) < 10 * mesh.batch_seconds(32)


@pytest.mark.parametrize("mesh", [ONE, SHARDED["tp"]], ids=["one", "tp"])
@seeded(10)
@given(attention=st.floats(2e-3, 50e-3), seed=st.integers())
def test_a_slow_sender_costs_the_others_no_more_than_its_own_batches(mesh, attention, seed):
    mesh.run([lane := Lane(), slow := Lane(attention=attention)], 0.5, seed)
    taken = slow.layers_a_second(0.2, 0.5) * mesh.batch_seconds(16)
    assert lane.layers_a_second(0.2, 0.5) > 0.97 * alone(mesh) * (1 - taken)


def test_the_time_for_which_a_sender_was_idle_is_not_waited_for():
    merger, now = Merger([0, 0], layers=1), 0.0
    for _ in range(20):
        merger.arrive(0, 0, 16, 100e-6, now)
        merger.arrive(1, 0, 16, 0.08, now)
        merger.finish(merger.decide(now + MAX_HOLD_SECONDS).batch, 400e-6, now := now + 1e-3)
    merger.arrive(0, 0, 16, 100e-6, now)
    assert merger.decide(now).until < now + 2e-3


@pytest.mark.parametrize("mesh", [ONE, SHARDED["tp"]], ids=["one", "tp"])
@pytest.mark.parametrize("rows", [2048, 8000])
def test_decode_keeps_its_share_of_the_time_beside_a_prefill(mesh, rows):
    batches = mesh.run([lane := Lane(), prefill := Lane(rows=rows)])
    assert lane.layers_a_second() > 0.45 * alone(mesh)
    assert prefill.layers_a_second() > 0.45 / mesh.batch_seconds(rows)
    assert all(len(batch.lanes) == 1 for batch in batches if batch.began > 0.1)


@pytest.mark.parametrize(("microbatches", "shards"), [(1, 1), (1, 2), (2, 1)])
def test_a_merged_step_stays_fast_while_some_sender_is_in_prefill(microbatches, shards):
    mesh, lanes = replace(LARGE, layers=48, tp=shards), prefilling(8, microbatches, period=4 * 8 * microbatches)
    mesh.run(lanes, 0.5)
    assert mean_step(lanes, 0.03, prefill=False) < 1.3 * least_step(mesh, lanes)
    unhindered = mesh.layers * (lanes[0].attention + mesh.chunk_attention + mesh.batch_seconds(mesh.chunk))
    assert mean_step(lanes, 0.03, prefill=True) < 1.5 * unhindered


def test_prefills_that_have_to_queue_merge_and_leave_decode_its_share():
    mesh, lanes = replace(LARGE, layers=24), prefilling(8, 2, period=4)
    mesh.run(lanes, 1.2)
    assert mean_step(lanes, 0.1, prefill=False) < least_step(mesh, lanes)
    assert mean_step(lanes, 0.1) < 1.45 * least_step(mesh, lanes)


@pytest.mark.parametrize("mesh", [ONE, SHARDED["tp"]], ids=["one", "tp"])
def test_microbatches_merge_across_workers_and_keep_the_ffn_busy(mesh):
    lanes = [Lane(0.003 * worker, 450e-6, microbatch=lane) for worker in range(4) for lane in range(3)]
    batches = mesh.run(lanes, 0.4)
    assert mean_frames(batches, 0.2) > 3.8
    assert sum(batch.seconds for batch in batches if batch.began > 0.2) > 0.9 * 0.2 * mesh.tp


@pytest.mark.parametrize("rows", [1, 16])
def test_short_and_noisy_layers_go_as_fast_as_with_a_barrier(rows):
    mesh = Mesh(48, ep=4, weights=30e-6, row=0.05e-6, wire=8e-6, jitter=0.6, stalls=0.01)
    lanes = apart(8, 0.005, attention=50e-6, rows=rows)
    mesh.run(lanes, 0.05)
    assert mean_step(lanes, 0.02) < 1.1 * step_with_a_barrier(mesh, lanes)


@pytest.mark.parametrize(("workers", "cores"), [(2, 2), (4, 2), (8, 4)])
def test_workers_that_queue_for_cores_merge_all_the_same(workers, cores):
    mesh = Mesh(weights=3e-3, row=20e-6, jitter=0.3, stalls=0.01, cores=cores)
    assert mean_frames(mesh.run(apart(workers, 0.3, attention=1.5e-3), 3.0), 1.5) > 0.9 * workers


@pytest.mark.parametrize(("senders", "rows"), [(MAX_FRAMES + 9, 1), (20, 500)])
def test_a_crowd_that_fits_no_batch_takes_two(senders, rows):
    merger = Merger([0] * senders, layers=94)
    for sender in range(senders):
        merger.arrive(sender, 1, rows, 100e-6, 1.0)
    first = merger.decide(1.0).batch
    merger.finish(first, 1e-3, 1.001)
    assert len(first) == min(MAX_FRAMES, MAX_ROWS // rows)
    assert first + merger.decide(1.001).batch == list(range(senders))


@pytest.mark.parametrize("computed", [math.nan, math.inf, -1.0])
def test_a_sender_cannot_stall_the_policy_with_a_false_time(computed):
    merger = Merger([0, 0], layers=4)
    merger.arrive(0, 1, 16, computed, 1.0)
    merger.arrive(1, 2, 16, 100e-6, 1.0)
    assert merger.decide(1.0).batch == [0]
    assert merger.decide(1.0 + MAX_HOLD_SECONDS).reason == library.HELD_TOO_LONG
