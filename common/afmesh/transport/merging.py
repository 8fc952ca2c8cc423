"""The FFN worker's batching policy: which waiting frames run next, or why none should yet.

A pass over a layer's weights costs about the same for one frame as for many, so senders should move through the
layers together. `decide` is a pure function of the senders' states and the time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_FRAMES = 128  # in one batch
MAX_ROWS = 8192  # likewise, though a single frame may have more
HOLD_ROUNDS = 3  # a frame is held for at most this many of its sender's own layer times...
MAX_HOLD_SECONDS = 0.1  # ...and never longer than this
_HEAVY_RATIO = 4  # a frame that costs this many times another would slow it too much to share its batch
_ALWAYS_LIGHT_ROWS = 32


@dataclass
class Costs:
    """How long a batch takes, learned for each power of two of its rows."""

    _seconds: dict[int, float] = field(default_factory=dict)

    def observe(self, rows: int, seconds: float) -> None:
        # Quick to fall and slow to rise, since outliers are all slow: a first compilation, a lost time slice.
        size = rows.bit_length()
        known = self._seconds.get(size, seconds)
        self._seconds[size] = known = known + (seconds - known) * (0.5 if seconds < known else 0.1)
        for smaller, stale in self._seconds.items():
            if smaller < size and stale > known:
                self._seconds[smaller] = known

    def __call__(self, rows: int) -> float:
        size = rows.bit_length()
        if size in self._seconds:
            return self._seconds[size]
        # Unmeasured: as if all the time went to arithmetic. Unlike sizes then run apart, and so get measured.
        nearest = min(self._seconds, key=lambda known: abs(known - size), default=size)
        return self._seconds.get(nearest, 0.0) * 2.0 ** (size - nearest)


@dataclass(eq=False)
class Sender:
    """One microbatch lane of one attention worker, as an FFN worker sees it."""

    microbatch: int
    layers: range  # the shard's
    layer: int = -1  # of the waiting frame, or else of the expected one
    rows: int = 0  # of the latest frame
    waiting: bool = False
    since: float = 0.0  # when the waiting frame came, or else when the last was answered
    pace: float = 0.0  # the usual time from a reply to the next frame, within a step
    lap: float = 0.0  # the same between two steps

    def arrive(self, layer: int, rows: int, now: float, turnaround: float | None = None) -> None:
        """`turnaround` is the sender's own measure, which is better where the receiver was too busy to look."""
        taken = now - self.since if turnaround is None else turnaround
        if self.rows and layer != self.layers.start:
            self.pace += (taken - self.pace) * (0.25 if self.pace else 1.0)
        elif self.rows and taken < MAX_HOLD_SECONDS:  # a longer gap is idleness
            self.lap += (taken - self.lap) * (0.25 if self.lap else 1.0)
        self.layer, self.rows, self.waiting, self.since = layer, rows, True, now

    def answer(self, now: float) -> None:
        self.layer = self.layer + 1 if self.layer + 1 in self.layers else self.layers.start
        self.waiting, self.since = False, now

    @property
    def turnaround(self) -> float:
        return max(self.lap, self.pace) if self.layer == self.layers.start else self.pace


class Decision(NamedTuple):
    batch: Sequence[Sender]  # empty: wait
    reason: str
    until: float | None = None  # decide again by then, or when a frame comes


def decide(senders: Sequence[Sender], costs: Costs, now: float) -> Decision:
    waiting = [sender for sender in senders if sender.waiting]
    if not waiting:
        return Decision((), "no frame is waiting")
    if len(senders) == 1:
        return Decision(waiting, "the only sender")
    if len(waiting) == len(senders) and belong_together(waiting, costs):
        return Decision(waiting, "all are in step")
    waiting.sort(key=lambda sender: sender.since)
    # One worker's microbatches must stay apart to overlap, so only equal lanes of different workers merge.
    waits = []
    for lane in dict.fromkeys(sender.microbatch for sender in waiting):
        decision = _decide_lane(
            [sender for sender in waiting if sender.microbatch == lane],
            [s for s in senders if s.microbatch == lane and s.rows and not s.waiting and now < _due(s, costs)],
            costs,
            now,
        )
        if decision.batch:
            return decision
        waits.append(decision)
    return min(waits, key=lambda wait: wait.until or now)


def belong_together(senders: Sequence[Sender], costs: Costs) -> bool:
    """Whether these senders are at one layer, fit in one batch, and would not slow each other."""
    first = senders[0]
    if any(sender.layer != first.layer or sender.microbatch != first.microbatch for sender in senders):
        return False
    rows, paces = [sender.rows for sender in senders], [sender.pace for sender in senders]
    lightest = costs(min(rows))
    fits = len(senders) <= MAX_FRAMES and sum(rows) <= MAX_ROWS
    return fits and not _is_heavy(max(rows), lightest, costs) and _keep_pace(min(paces), max(paces), lightest)


def _is_heavy(rows: int, lightest: float, costs: Costs) -> bool:
    return rows > _ALWAYS_LIGHT_ROWS and costs(rows) > _HEAVY_RATIO * lightest


def _keep_pace(one: float, other: float, cost: float) -> bool:
    """Moving together is at the slower one's pace. That pays only if the gap is about a pass over the weights."""
    return abs(one - other) <= cost + min(one, other) / 2


def _due(sender: Sender, costs: Costs) -> float:
    """When to stop counting on a sender's next frame."""
    return sender.since + min(2 * sender.turnaround + costs(sender.rows), MAX_HOLD_SECONDS)


def _decide_lane(waiting: list[Sender], expected: list[Sender], costs: Costs, now: float) -> Decision:
    lightest = min(costs(sender.rows) for sender in waiting + expected)
    heavy = {sender for sender in waiting + expected if _is_heavy(sender.rows, lightest, costs)}

    def limit(sender: Sender) -> float:
        if sender in heavy:  # it gets half of the time, and the light senders the other half
            return sender.since + costs(sender.rows)
        return sender.since + min(HOLD_ROUNDS * (costs(sender.rows) + sender.turnaround), MAX_HOLD_SECONDS)

    def run(first: Sender, reason: str) -> Decision:
        batch, rows = [first], first.rows
        for other in waiting:
            fits = len(batch) < MAX_FRAMES and rows + other.rows <= MAX_ROWS
            if fits and other is not first and other.layer == first.layer and (other in heavy) == (first in heavy):
                batch.append(other)
                rows += other.rows
        return Decision(batch, reason)

    urgent = min(waiting, key=limit)
    if now >= limit(urgent):
        return run(urgent, "held for as long as allowed")

    light = [sender for sender in waiting if sender not in heavy]
    close = [sender for sender in expected if sender not in heavy]
    if not light:
        return _wait(close, "lighter senders go first", limit(urgent), costs)
    pace = min(sender.pace for sender in light)
    close = [sender for sender in close if _keep_pace(sender.pace, pace, costs(sender.rows))]
    layer = _hindmost(light + close)
    if awaited := [sender for sender in close if sender.layer == layer]:
        return _wait(awaited, "a sender is close behind", limit(urgent), costs)
    return run(next(sender for sender in light if sender.layer == layer), "the hindmost")


def _wait(awaited: list[Sender], reason: str, limit: float, costs: Costs) -> Decision:
    return Decision((), reason, min(limit, *(_due(sender, costs) for sender in awaited)))


def _hindmost(senders: list[Sender]) -> int:
    """Layers form a circle, so "behind" is a choice: take the one by which all meet after the least waiting."""
    circle = len(senders[0].layers)
    layers = [sender.layer for sender in senders]
    return min(sorted(set(layers)), key=lambda start: sum((layer - start) % circle for layer in layers))
