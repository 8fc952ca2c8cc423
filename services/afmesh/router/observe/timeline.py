"""Joins the workers' recent steps and frames into one timeline. Between hosts it is as exact as their clocks."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby, pairwise, product
from operator import itemgetter
from statistics import median
from typing import Any, NamedTuple

from afmesh.membership.survey import Survey
from afmesh.v1.monitor_pb2 import Measurements, PastStep

_STEPS_SHOWN = 5
_SENDERS_SHOWN = 4

Lane = tuple[str, int]  # an attention worker's id, and its microbatch
Span = tuple[float, float]  # in seconds since the epoch
Part = tuple[str, int, float, float]  # its kind, its layer and its span


class _Frame(NamedTuple):
    lane: Lane
    step: int
    layer: int
    arrived: float
    began: float
    ended: float


class _Batch(NamedTuple):
    worker: str
    layer: int
    began: float
    ended: float
    frames: int
    tokens: int
    shown: list[_Frame]


class _Step(NamedTuple):
    lane: Lane
    number: int
    began: float
    ended: float
    past: PastStep | None = None  # None if only its frames are known


def timeline(found: Survey, colocated: bool, senders: Sequence[str], first: int = 0) -> dict[str, Any] | None:
    """The latest few steps, however long ago they were, in milliseconds from their start.

    It shows a few of the attention workers, `senders`: those around number `first`.
    """
    first = max(min(first, len(senders) - 1), 0) // _SENDERS_SHOWN * _SENDERS_SHOWN
    shown = senders[first : first + _SENDERS_SHOWN]
    answers = {worker: own for worker, own in found.items() if own is not None}
    steps = [
        _Step((worker, past.microbatch), past.step, past.began + own.epoch, past.ended + own.epoch, past)
        for worker, own in answers.items()
        for past in own.steps
    ]
    if not steps:
        return None
    # What each FFN worker remembers, if that is not all that it did.
    kept = {
        worker: (own.frames.began[0] + own.epoch, own.frames.ended[-1] + own.epoch)
        for worker, own in answers.items()
        if 0 < len(own.frames.began) < own.values.get("ffn_frames_total", 0)
    }
    (start, end), whole = _window(steps, kept.values())

    def ms(*times: float) -> list[float]:
        return [round((time - start) * 1000, 4) for time in times]

    batches = [batch for worker, own in answers.items() for batch in _batches(worker, own, shown)]
    frames: dict[tuple[Lane, int], list[_Frame]] = defaultdict(list)
    for batch in batches:
        for frame in batch.shown:
            frames[frame.lane, frame.step].append(frame)
    if not whole:
        steps = [
            _Step(lane, number, min(frame.arrived for frame in own), max(frame.ended for frame in own))
            for (lane, number), own in frames.items()
        ]
    steps = [step for step in steps if step.lane[0] in shown and step.ended > start and step.began < end]
    # Outside these stretches, a worker that shows no work need not have been idle.
    known = {worker: [ms(span[0], end if whole else span[1])] for worker, span in kept.items()}
    if not whole:
        known |= {worker: [ms(*span) for span in _in_every_lane(steps, worker)] for worker in shown}
    return {
        "ended": end,
        "ms": ms(end)[0],
        "senders": {"shown": shown, "first": first, "at_most": _SENDERS_SHOWN},
        "known": known,
        "steps": [
            {
                "lane": step.lane,
                "step": step.number,
                "tokens": step.past.tokens if step.past else None,
                "ms": ms(step.began, step.ended),
                "parts": [
                    (kind, layer, *ms(began, ended))
                    for kind, layer, began, ended in _parts(step, frames[step.lane, step.number], colocated)
                ],
            }
            for step in steps
        ],
        "batches": [
            {
                "worker": batch.worker,
                "layer": batch.layer,
                "ms": ms(batch.began, batch.ended),
                "frames": batch.frames,
                "tokens": batch.tokens,
                "lanes": [frame.lane for frame in batch.shown],
            }
            for batch in batches
            if batch.ended > start and batch.began < end
        ],
    }


def _batches(worker: str, own: Measurements, shown: Collection[str]) -> Iterator[_Batch]:
    log, epoch = own.frames, own.epoch
    columns = log.began, log.ended, log.layer, log.rows, log.sender, log.microbatch, log.step, log.arrived
    for (began, ended, layer), group in groupby(zip(*columns, strict=True), itemgetter(0, 1, 2)):
        merged, span = list(group), (began + epoch, ended + epoch)
        frames = [
            _Frame((sender, lane), step, layer, arrived + epoch, *span)
            for _, _, _, _, sender, lane, step, arrived in merged
            if sender in shown
        ]
        yield _Batch(worker, layer, *span, len(merged), sum(map(itemgetter(3), merged)), frames)


def _window(steps: Sequence[_Step], kept: Collection[Span]) -> tuple[Span, bool]:
    """Leaves out what only some workers still remember, or have finished, which would look like bubbles.

    Also says whether that leaves finished steps. In a large mesh an FFN worker remembers only a part of one.
    """
    lanes = _by_lane(steps)
    newest = max(lanes, key=lambda own: own[-1].ended)
    usual = median(step.ended - step.began for step in newest)
    end = min(own[-1].ended for own in lanes if own[-1].ended > newest[-1].ended - 1.5 * usual)
    late = [span for span in kept if span[0] >= end - usual / 2]
    if 2 * len(late) > len(kept):
        return sorted(late)[len(late) // 2], False
    firsts = [*(own[0].began for own in lanes), *(span[0] for span in kept)]
    wanted = min(end - _STEPS_SHOWN * usual, *(own[-1].began for own in lanes if own[-1].ended == end))
    return (max([wanted, *(first for first in firsts if first < end - usual / 2)]), end), True


def _by_lane(steps: Iterable[_Step]) -> list[list[_Step]]:
    lanes: dict[Lane, list[_Step]] = defaultdict(list)
    for step in steps:
        lanes[step.lane].append(step)
    return list(lanes.values())


def _in_every_lane(steps: Sequence[_Step], worker: str) -> Iterator[Span]:
    """When each of the worker's lanes was in one of the steps."""
    for together in filter(None, product(*_by_lane(step for step in steps if step.lane[0] == worker))):
        if (began := max(step.began for step in together)) < (ended := min(step.ended for step in together)):
            yield began, ended


def _parts(step: _Step, frames: Sequence[_Frame], colocated: bool) -> Iterator[Part]:
    """What the microbatch did in each layer. The rest of its time it was on the wire, or waited for its own worker.

    The parts of its own worker are the time that the worker counts as busy.
    """
    slowest = {frame.layer: frame for frame in sorted(frames, key=lambda frame: frame.ended)}
    for layer, frame in slowest.items():
        yield "queue", layer, frame.arrived, frame.began
        yield "ffn", layer, frame.began, frame.ended
    if step.past is None:
        for before, after in pairwise(slowest.values()):
            if after.layer == before.layer + 1:
                yield "attention", after.layer, min(before.ended, after.arrived), after.arrived
        return
    if marks := [step.began + mark for mark in step.past.marks]:
        away = list(enumerate(zip(marks[::2], marks[1::2], strict=True)))
    else:  # a GPU's host sees no layer, but a stream computes whenever it is not waiting
        at_ffn = sum(frame.ended - frame.arrived for frame in slowest.values())
        wire = max(step.past.waited - at_ffn, 0) / (2 * len(slowest)) if 0 in slowest else 0  # for a frame, each way
        away = [(layer, (frame.arrived - wire, frame.ended + wire)) for layer, frame in sorted(slowest.items())]
    since = step.began
    for layer, (sent, back) in away:
        yield "attention", layer, min(since, sent), sent
        if colocated:
            yield "ffn", layer, sent, back
        since = back
    yield "attention", -1, min(since, step.ended), step.ended
