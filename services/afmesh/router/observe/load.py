"""The workers' load over the last few seconds. Every figure and verdict is of this one window."""

from collections import deque
from dataclasses import dataclass

from afmesh.membership.survey import Survey
from afmesh.v1.monitor_pb2 import Measurements

WINDOW_SECONDS = 5
_SLACK_SECONDS = 0.5  # surveys are not quite a second apart
_LONGEST_SECONDS = 7.5  # a worker that does not answer spaces them out
_KV_FULL = 0.8  # a request is admitted only if its whole prompt fits, so a full pool still has free pages


@dataclass(frozen=True)
class AttentionLoad:
    busy: float  # the share of the window in which its device computed, from 0 to 1
    tokens_per_s: float  # all that went through the layers
    prompt_tokens_per_s: float  # without those from the prefix cache
    output_tokens_per_s: float
    tokens_per_step: float
    step_ms: float
    compute_ms: float  # the part of a step for which this worker was busy
    running: int
    waiting: int
    kv_used: float  # from 0 to 1


@dataclass(frozen=True)
class FfnLoad:
    busy: float
    frames_per_s: float
    frames_per_batch: float
    tokens_per_batch: float
    batch_ms: float
    queue_ms: float  # for a frame
    wire_ms: float  # likewise, there and back


Load = AttentionLoad | FfnLoad


class Window:
    """The latest surveys."""

    def __init__(self) -> None:
        self._surveys: deque[tuple[float, Survey]] = deque()

    def forget(self, now: float) -> None:
        """Drops those that a window which ends now does not need."""
        surveys = self._surveys
        while surveys and now - surveys[0][0] > _LONGEST_SECONDS:
            surveys.popleft()
        while len(surveys) > 1 and now - surveys[1][0] >= WINDOW_SECONDS - _SLACK_SECONDS:
            surveys.popleft()

    def add(self, now: float, found: Survey) -> None:
        self._surveys.append((now, found))
        self.forget(now)

    @property
    def surveys(self) -> list[tuple[float, Survey]]:
        return list(self._surveys)

    @property
    def end(self) -> float | None:
        return self._surveys[-1][0] if self._surveys else None

    @property
    def seconds(self) -> int:
        """That it covers. Workers remember their last steps, so a quiet mesh needs no watching."""
        watched = int(self._surveys[-1][0] - self._surveys[0][0] + _SLACK_SECONDS)
        answers = [own for own in self._surveys[-1][1].values() if own]
        working = any(own.values.get("attention_requests_running") for own in answers)
        stepped = any(step.ended > own.now - WINDOW_SECONDS for own in answers for step in own.steps)
        return watched if working or stepped else max(watched, WINDOW_SECONDS)

    def load(self, worker: str, role: str) -> Load | None:
        """Of a newcomer, since it first answered."""
        after = self._surveys[-1][1].get(worker)
        before = next((own for _, found in self._surveys if (own := found.get(worker))), None)
        return _load_between(role, before, after) if before and after and before is not after else None

    @property
    def short_of_pages(self) -> float:
        """The share of its surveys at which requests waited for a full KV pool."""
        return sum(any(map(_lacks_pages, found.values())) for _, found in self._surveys) / len(self._surveys)


def _lacks_pages(own: Measurements | None) -> bool:
    if own is None or not own.values.get("attention_requests_waiting"):
        return False
    return own.values["attention_kv_pages_used"] >= _KV_FULL * own.values["attention_kv_pages"]


def _load_between(role: str, before: Measurements, after: Measurements) -> Load:
    gained = {name.removeprefix(f"{role}_"): value - before.values[name] for name, value in after.values.items()}
    gained["seconds"] = after.now - before.now

    def per(part: str, whole: str) -> float:
        return gained[part] / gained[whole] if gained[whole] else 0.0

    # Time is counted when a piece of work ends, so a window may be credited with more than its length.
    busy = min(per("busy_seconds_total", "seconds"), 1.0)
    if role == "ffn":
        return FfnLoad(
            busy,
            frames_per_s=per("frames_total", "seconds"),
            frames_per_batch=per("frames_total", "batches_total"),
            tokens_per_batch=per("tokens_total", "batches_total"),
            batch_ms=1000 * per("busy_seconds_total", "batches_total"),
            queue_ms=1000 * per("queue_seconds_total", "frames_total"),
            wire_ms=1000 * per("wire_seconds_total", "frames_total"),
        )
    return AttentionLoad(
        busy,
        tokens_per_s=per("tokens_total", "seconds"),
        prompt_tokens_per_s=per("prompt_tokens_total", "seconds"),
        output_tokens_per_s=per("output_tokens_total", "seconds"),
        tokens_per_step=per("tokens_total", "steps_total"),
        step_ms=1000 * per("step_seconds_total", "steps_total"),
        compute_ms=1000 * per("busy_seconds_total", "steps_total"),
        running=int(after.values["attention_requests_running"]),
        waiting=int(after.values["attention_requests_waiting"]),
        kv_used=after.values["attention_kv_pages_used"] / after.values["attention_kv_pages"],
    )
