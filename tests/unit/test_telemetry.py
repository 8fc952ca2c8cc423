"""The arithmetic behind spans, busy time and timelines."""

from types import SimpleNamespace

import pytest

from afmesh.attention.recorder import Recorder, Trace
from afmesh.attention.runner.stopwatch import HostStopwatch, MarkedPort, Timing
from afmesh.attention.scheduler.phases import Phases
from afmesh.attention.scheduler.scheduler import Chunk
from afmesh.router.observe.timeline import timeline
from afmesh.v1.monitor_pb2 import Measurements, PastFrames, PastStep
from support import large_mesh


@pytest.mark.parametrize(("lanes", "waited", "busy"), [(1, 0.7, 0.3), (2, 0.7, 0.6), (3, 0.2, 1.0)])
def test_a_gpu_is_busy_while_a_lane_does_not_wait(monkeypatch, lanes, waited, busy):
    recorder = Recorder(lanes, colocated=False)
    for step in range(100):  # of a second each, launched one step ahead
        monkeypatch.setattr("time.monotonic", lambda: step + 1.001)  # noqa: B023
        for lane in range(lanes):
            recorder.land(lane, step, [], Trace(), True, Timing(max(step - 1, 0), 1.0, ()), waited)
    assert recorder.busy_seconds == pytest.approx(100 * busy, abs=0.01)
    assert recorder.history()[-1].began == pytest.approx(99, abs=0.002)


def test_a_cpu_is_away_only_while_it_waits(monkeypatch):
    clock = [0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])

    def exchange(*_):
        clock[0] += 1  # packs the rows
        yield
        clock[0] += 2  # adds the replies

    stopwatch = HostStopwatch(1)
    for _ in MarkedPort(SimpleNamespace(copies=1, exchange=exchange), stopwatch, at_pause=True).exchange(0, None, None):
        clock[0] += 10
    assert stopwatch.read().marks == [1, 11]


def test_prompt_and_output_tokens_are_counted_apart():
    recorder, request = Recorder(1, colocated=False), SimpleNamespace(phases=Phases(prompt_tokens=49))
    for start, size, samples in [(16, 32, False), (48, 1, True), (49, 1, True), (50, 1, True)]:  # 16 were cached
        recorder.count([Chunk(request, start, size, samples, -1)])
    assert recorder.tokens() == {"attention_prompt_tokens_total": 33, "attention_output_tokens_total": 3}


def computing(shown, lane=0):
    steps = [step for step in shown["steps"] if step["lane"][1] == lane]
    return [[ms / 1000 for ms in part[2:]] for step in steps for part in step["parts"] if part[0] == "attention"]


@pytest.mark.parametrize(
    ("waited", "parts"), [(4, [[0, 1], [3, 4], [6, 7]]), (5, [[0, 0.75], [3.25, 3.75], [6.25, 7]])]
)
def test_a_graph_computes_for_as_long_as_it_does_not_wait(waited, parts):
    frames = PastFrames(
        sender=["a", "a"], microbatch=[0, 0], step=[9, 9], layer=[0, 1], rows=[1, 1],
        arrived=[1, 4], began=[2, 4], ended=[3, 6],
    )  # fmt: skip
    steps = [PastStep(step=9, tokens=1, began=100, ended=107, waited=waited)]
    found = {"a": Measurements(steps=steps), "f": Measurements(frames=frames, epoch=100)}
    assert computing(timeline(found, False, ["a"])) == parts
    assert sum(end - start for start, end in parts) == 7 - waited


def test_the_forgotten_steps_of_a_quick_lane_are_no_bubble():
    slow = [PastStep(microbatch=0, began=4 * n, ended=4 * n + 4) for n in range(8)]
    quick = [PastStep(microbatch=1, began=n - 0.5, ended=n + 0.5) for n in range(24, 32)]
    shown = timeline({"a": Measurements(steps=slow + quick)}, True, ["a"])
    assert (computing(shown, lane=1)[0][0], shown["ms"]) == (0, 8000)


def test_a_large_mesh_shows_a_few_senders_for_as_long_as_frames_are_remembered():
    shown = timeline(large_mesh.survey(100.03), False, large_mesh.SENDERS, first=1000)
    last = large_mesh.SENDERS[-4:]
    assert shown["senders"]["shown"] == sorted({step["lane"][0] for step in shown["steps"]}) == last
    assert shown["ms"] == pytest.approx(16 * 1000 * large_mesh.LAYER_SECONDS, rel=0.02)
    assert {(batch["frames"], len(batch["lanes"])) for batch in shown["batches"]} == {(64, 4)}
    assert max(end - start for start, end in computing(shown)) < large_mesh.LAYER_SECONDS
    [(start, end)] = shown["known"][last[0]]
    assert 0 < start < end < shown["ms"]
