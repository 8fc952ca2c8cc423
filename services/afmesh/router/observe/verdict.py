"""Names what holds a mesh back, from its workers' load."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal, NamedTuple

from afmesh.router.observe.load import AttentionLoad, FfnLoad, Load


@dataclass(frozen=True)
class Verdict:
    kind: Literal["unavailable", "unreachable", "degraded", "measuring", "idle", "straggler", "bottleneck"]
    subject: str  # a member's id; or attention, ffn, wire, kv_cache or balanced
    text: str  # has no figure of the load, so it stays the same while the verdict does
    evidence: str = ""  # and advice
    since: float | None = None  # for a fault, in seconds since the epoch


class _Threshold(NamedTuple):
    """A finding is made above `on`, and stands until its figure falls to `off`. So noise cannot flip it."""

    on: float
    off: float


_SATURATED = _Threshold(0.85, 0.7)
_AHEAD = _Threshold(1.3, 1.05)  # the ratio of the largest share of the time to the next
_SLOW = _Threshold(1.7, 1.25)  # the ratio of a worker's time to the others' median
_IN_THE_WAY = _Threshold(0.2, 0.1)  # a worker that takes less of the time than this holds nobody up
_SHORT_OF_PAGES = _Threshold(0.5, 0)

_NAMES = {"attention": "Attention", "ffn": "The FFN"}
_ADVICE = {
    "attention": "Add attention workers.",
    "ffn": "Divide it further, or add replicas.",
    "balanced": "Both sides are saturated: add workers to each.",
}
_UNSATURATED = "Neither side is saturated: on separate devices, more requests or --microbatches would fill the gaps."


class Judge:
    """Its verdict depends on the load, and on what it found the last time."""

    def __init__(self, colocated: bool, layers: int) -> None:
        self._colocated = colocated
        self._layers = layers
        self._found: set[tuple[str, _Threshold]] = set()
        self._before: set[tuple[str, _Threshold]] = set()
        self._named = ""  # the last straggler, which is named for as long as it is one

    def verdict(self, loads: Mapping[str, Load], shards: Mapping[str, int], short_of_pages: float = 0.0) -> Verdict:
        """`shards` is by the worker's id. `short_of_pages` is the share of the time in which requests lacked them."""
        self._before, self._found = self._found, set()
        attention = {
            id: load for id, load in loads.items() if isinstance(load, AttentionLoad) and (load.busy or load.running)
        }
        ffn = {id: load for id, load in loads.items() if isinstance(load, FfnLoad) and load.frames_per_s}
        if not attention:
            return Verdict("idle", "", "No request is running, so nothing holds the mesh back.")
        if stragglers := [*self._slow_ffn(ffn, shards), *self._slow_attention(attention)]:
            _, self._named, evidence = max(stragglers, key=lambda found: (found[1] == self._named, found))
            return Verdict("straggler", self._named, f"{self._named} is a straggler.", evidence)
        if self._exceeds("kv_cache", short_of_pages, _SHORT_OF_PAGES):
            evidence = f"Requests wait for pages {short_of_pages:.0%} of the time. {_ADVICE['attention']}"
            return Verdict("bottleneck", "kv_cache", "The KV cache is the bottleneck.", evidence)
        return self._bottleneck(list(attention.values()), list(ffn.values()))

    def _exceeds(self, subject: str, figure: float, threshold: _Threshold) -> bool:
        if exceeds := figure > (threshold.off if (subject, threshold) in self._before else threshold.on):
            self._found.add((subject, threshold))
        return exceeds

    def _straggles(self, worker: str, ratio: float, share: float) -> bool:
        return self._exceeds(worker, share, _IN_THE_WAY) and self._exceeds(worker, ratio, _SLOW)

    def _slow_ffn(self, loads: Mapping[str, FfnLoad], shards: Mapping[str, int]) -> Iterator[tuple[float, str, str]]:
        replicas = len({shards[id] for id in loads}) == 1
        for worker, own in loads.items():
            if not (others := [load for id, load in loads.items() if id != worker]):
                return
            taken, usual = own.batch_ms + own.wire_ms, median(load.batch_ms + load.wire_ms for load in others)
            rows = median(load.tokens_per_batch for load in others)
            # Larger batches explain a slower replica. They do not excuse a shard, since every layer waits for it.
            allowance = max(own.tokens_per_batch / rows, 1) if replicas else 1
            share = taken / 1000 * own.frames_per_s / own.frames_per_batch
            if self._straggles(worker, taken / usual / allowance, share):
                evidence = (
                    f"It answers in {taken:.3g} ms, {own.wire_ms:.2g} of them on the wire, with batches of "
                    f"{own.tokens_per_batch:.0f} tokens. The other FFN workers take {usual:.3g} ms for {rows:.0f}."
                )
                yield taken / usual, worker, evidence

    def _slow_attention(self, loads: Mapping[str, AttentionLoad]) -> Iterator[tuple[float, str, str]]:
        loads = {id: load for id, load in loads.items() if load.compute_ms}
        for worker, own in loads.items():
            if not (others := [load for id, load in loads.items() if id != worker]):
                return
            usual, tokens = median(load.compute_ms for load in others), median(load.tokens_per_step for load in others)
            if self._straggles(worker, own.compute_ms / usual / max(own.tokens_per_step / tokens, 1), own.busy):
                evidence = (
                    f"It computes for {own.compute_ms:.3g} ms in a step of {own.tokens_per_step:.0f} tokens. "
                    f"The other attention workers take {usual:.3g} ms for {tokens:.0f}."
                )
                yield own.compute_ms / usual, worker, evidence

    def _bottleneck(self, attention: list[AttentionLoad], ffn: list[FfnLoad]) -> Verdict:
        own = fmean(load.busy for load in attention)
        if self._colocated:
            text = "The attention workers hold the FFN too, so they are the bottleneck."
            return Verdict("bottleneck", "attention", text, f"They are busy {own:.0%} of the time.")
        theirs = max((load.busy for load in ffn), default=0.0)  # every layer waits for the slowest shard
        # As a share of a step. One worker's microbatches travel at the same time, so their times do not add up.
        travel, step = max((load.wire_ms for load in ffn), default=0.0), max(load.step_ms for load in attention)
        wire = travel * self._layers / step if step else 0.0
        evidence = (
            f"Attention is busy {own:.0%} of the time{' on average' if len(attention) > 1 else ''}, and "
            f"{'the busiest FFN worker' if len(ffn) > 1 else 'the FFN'} {theirs:.0%}."
        )
        saturated = self._exceeds("a side", max(own, theirs), _SATURATED)
        side, busiest, other = ("ffn", theirs, own) if theirs > own else ("attention", own, theirs)
        if not saturated and self._exceeds("wire", wire / (busiest or 1), _AHEAD):
            evidence += f" A frame and its reply travel {travel:.2g} ms."
            return Verdict("bottleneck", "wire", "The wire is the bottleneck.", evidence)
        subject = side if self._exceeds(side, busiest / other if other else math.inf, _AHEAD) else "balanced"
        text = f"{_NAMES[subject]} is the bottleneck." if subject == side else "Attention and the FFN are in balance."
        return Verdict("bottleneck", subject, text, f"{evidence} {_ADVICE[subject] if saturated else _UNSATURATED}")
