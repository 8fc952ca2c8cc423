"""Verdicts, their window, and what a mesh is said to lack."""

import random
from dataclasses import replace

import pytest

from afmesh.cli import status as command
from afmesh.client.config import StatusConfig
from afmesh.router.observe.load import AttentionLoad, FfnLoad, Window
from afmesh.router.observe.shortfall import Absences, lacks_in
from afmesh.router.observe.status import Status
from afmesh.router.observe.verdict import Judge
from afmesh.v1.monitor_pb2 import Measurements, PastStep
from support import large_mesh

ATTENTION = AttentionLoad(
    0.3, 800, 0, 800, tokens_per_step=8, step_ms=10, compute_ms=3, running=8, waiting=0, kv_used=0
)
FFN = FfnLoad(0.5, 1000, frames_per_batch=1, tokens_per_batch=8, batch_ms=0.5, queue_ms=0, wire_ms=0.05)


def verdict_on(judge, attention, ffn, short_of_pages=0):
    loads = {f"a{index}": replace(ATTENTION, **own) for index, own in enumerate(attention)}
    loads |= {f"f{index}": replace(FFN, **own) for index, own in enumerate(ffn)}
    return judge.verdict(loads, {f"f{index}": index for index in range(len(ffn))}, short_of_pages)


@pytest.fixture
def judge():
    return Judge(colocated=False, layers=10)


@pytest.mark.parametrize(
    ("load", "verdict"),
    [
        (([{"busy": 0, "running": 0}], [{}]), ("idle", "")),
        (([{}], [{"busy": 0.95}]), ("bottleneck", "ffn")),
        (([{"busy": 0.95}, {"busy": 0, "running": 0}], [{}]), ("bottleneck", "attention")),
        (([{"busy": 0.9}], [{"busy": 0.95}]), ("bottleneck", "balanced")),
        (([{}], [{"busy": 0.95}], 0.8), ("bottleneck", "kv_cache")),
        (([{"busy": 0.1}], [{"busy": 0.1, "wire_ms": 0.7}]), ("bottleneck", "wire")),
        (([{"busy": 0.6}], [{"busy": 0.2, "wire_ms": 0.5, "frames_per_s": 2000}]), ("bottleneck", "attention")),
        (([{}], [{}, {"batch_ms": 1}, {}]), ("straggler", "f1")),
        (([{}], [{"wire_ms": 0.5}, {}]), ("straggler", "f0")),
        (([{}, {"compute_ms": 9}], [{}]), ("straggler", "a1")),
        (([{}, {"compute_ms": 9, "tokens_per_step": 500}], [{}]), ("bottleneck", "ffn")),
    ],
)
def test_verdicts(judge, load, verdict):
    found = verdict_on(judge, *load)
    assert (found.kind, found.subject) == verdict


@pytest.mark.parametrize(
    ("load", "highest"),
    [
        (lambda x: ([{"busy": x}], [{}]), 1),
        (lambda x: ([{}], [{"wire_ms": x}]), 1),
        (lambda x: ([{}], [{"batch_ms": x}, {}]), 1.5),
        (lambda x: ([{}], [{"batch_ms": 2 + x}, {"batch_ms": 2.5}, {}, {}, {}]), 1),
        (lambda x: ([{"compute_ms": x}, {}], [{}]), 9),
        (lambda x: ([{}], [{}], x), 1),
    ],
    ids=["sides", "wire", "slow shard", "two slow shards", "slow sender", "pages"],
)
def test_noise_does_not_flip_a_verdict_at_any_level(load, highest):
    noise, texts = random.Random(0), set()
    for level in range(1, 101):
        judge = Judge(colocated=False, layers=10)
        seen = [verdict_on(judge, *load(highest * level / 100 * noise.uniform(0.92, 1.08))).text for _ in range(40)]
        assert seen == sorted(seen, key=seen.index), "it came back to a verdict that it had left"
        texts.update(seen)
    assert len(texts) > 1


def test_a_verdict_quotes_the_workers_own_figures(judge):
    found = verdict_on(judge, [{"busy": 0.2}, {"busy": 0.4}], [{"busy": 0.9}, {"busy": 0.7}])
    assert found.evidence.startswith("Attention is busy 30% of the time on average, and the busiest FFN worker 90%.")


def test_a_verdict_follows_the_mesh(judge):
    subjects = [verdict_on(judge, [{"busy": busy}], [{}]).subject for busy in (0.9, 0.55, 0.5, 0.55, 0.2, 0.9)]
    assert subjects == ["attention", "attention", "balanced", "balanced", "ffn", "attention"]


def measured(now, busy, last_step=None):
    names = ("steps", "tokens", "prompt_tokens", "output_tokens", "step_seconds")
    values = {f"attention_{name}_total": 0 for name in names} | {"attention_busy_seconds_total": busy}
    steps = [PastStep(ended=now if last_step is None else last_step)]
    return {"a": Measurements(now=now, values=values | {"attention_kv_pages": 1}, steps=steps)}


def test_the_window_fills_slides_and_lapses():
    window, seen = Window(), []
    for now in range(12):
        window.add(now, measured(now, busy=min(now, 6)))
        seen.append((window.seconds, now and window.load("a", "attention").busy))
    assert seen[1:] == [(1, 1), (2, 1), (3, 1), (4, 1), (5, 1), (5, 1), (5, 0.8), (5, 0.6), (5, 0.4), (5, 0.2), (5, 0)]
    window.forget(60)
    assert window.end is None


@pytest.mark.parametrize(("last_step", "seconds"), [(90, 5), (98, 1)])
def test_a_pause_between_requests_is_not_taken_for_an_idle_window(last_step, seconds):
    window = Window()
    for now in (100, 101):
        window.add(now, measured(now, 0, last_step))
    assert window.seconds == seconds


def test_a_worker_that_died_is_missed_until_another_comes_and_one_that_drained_is_not():
    mesh = large_mesh.membership()
    members, absences = mesh.view.members, Absences(mesh)
    shards = mesh.placement.shards

    def after(now, **spares):
        del members[2 + large_mesh.ATTENTION + large_mesh.SHARDS :]
        for id, state in spares.items():
            members.add(id=id, role="ffn", state=state, shard=0)
        return absences.note(shards, now)

    assert after(1, x="ready", y="ready") == after(2, x="ready", y="draining") == after(3, x="ready") == []
    assert after(4) == after(5, z="loading") == [("x, which left without draining", 4)]
    assert after(6, z="ready") == []
    assert (len(after(7)), after(1000)) == (1, [])
    del members[2]
    assert after(1001) == after(1002) == [("attention workers: 63 of 64 ready", 1001)]


def test_a_shard_that_nobody_reaches_is_one_line():
    mesh, found = large_mesh.membership(), large_mesh.survey(100)
    for sender in large_mesh.SENDERS:
        del found[sender].links[0]
    assert list(lacks_in(found, mesh, mesh.placement.shards).values()) == [
        "a link from attention-000000 and 63 more to shard 0 (layers 0-59, experts 0-15)"
    ]


def test_a_silent_worker_degrades_the_mesh_and_the_load_is_still_judged():
    status, window, silent = Status(large_mesh.membership(), lambda: ""), Window(), large_mesh.SENDERS[0]
    for now in (100, 105):
        window.add(now, found := large_mesh.survey(now) | {silent: None})
    first, second = (status.summarize(window, found) for _ in range(2))
    assert [own["kind"] for own in (second["verdict"], *second["also"])] == ["degraded", "straggler"]
    since = {member["id"]: member["unreachable_since"] for member in second["members"] if member["unreachable_since"]}
    assert since == {silent: first["time"]} == {silent: second["verdict"]["since"]}


def test_the_command_sums_up_the_links_of_a_large_mesh(monkeypatch, capsys):
    async def fetch(_):
        return large_mesh.reporter()()

    monkeypatch.setattr(command, "fetch_status", fetch)
    assert command.main(StatusConfig(), as_json=False) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 250
    assert lines[-1].startswith(f"{large_mesh.SLOW} is a straggler.")
