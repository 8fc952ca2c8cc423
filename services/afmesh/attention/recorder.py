"""What is kept of each step: the GPU's busy time, its tokens, the timeline, and the `microbatch` span."""

import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from afmesh.attention.runner.stopwatch import Timing
from afmesh.attention.scheduler.scheduler import Plan
from afmesh.runtime import telemetry
from afmesh.v1.monitor_pb2 import PastStep

_STEPS_KEPT = 8  # of each lane
_BETWEEN_STEPS_SECONDS = 20e-6  # no less than a GPU takes from one step to the next that it already has


class Trace(NamedTuple):
    """A step's place among the spans."""

    context: telemetry.Context = b""
    parent: telemetry.Context = b""
    requests: Sequence[telemetry.Context] = ()
    began: float = 0.0


class Recorder:
    """Runs on the engine thread, twice a step."""

    def __init__(self, lanes: int, colocated: bool, trace_layers: bool = False) -> None:
        self._colocated = colocated
        self._trace_layers = trace_layers
        self._history: list[deque[tuple[int, int, float, float, Sequence[float], float]]] = [
            deque(maxlen=_STEPS_KEPT) for _ in range(lanes)
        ]
        self._ended = [0.0] * lanes
        self._busy_until = 0.0
        self.busy_seconds = self.step_seconds = 0.0
        self._prompt_tokens = self._output_tokens = 0

    def begin(self, plan: Plan) -> Trace:
        """A step is traced if any of its requests is.

        A span has one parent, so that is the request that joined last: most requests then see their own prefill.
        """
        now, last, requests = time.monotonic(), None, {}
        for chunk in plan:
            phases = chunk.request.phases
            phases.started = phases.started or now
            if phases.parent:
                last, requests[phases.parent] = chunk, True
        if last is None:
            return Trace()
        parent = last.request.phases.context_at(last.start)
        return Trace(telemetry.new_context(parent), parent, list(requests), now)

    def land(self, lane: int, step: int, plan: Plan, trace: Trace, graph: bool, timing: Timing, waited: float) -> None:
        """`waited` is the links' account of the time at the FFN, for a step whose layers were not marked."""
        seconds, marks = timing.seconds, timing.marks
        # Events give durations only. A step began once it was launched and its lane was free, and is over by now.
        began = max(timing.launched, self._ended[lane] + _BETWEEN_STEPS_SECONDS)
        self._ended[lane] = ended = min(began + seconds, time.monotonic())
        began = ended - seconds
        at_ffn = sum(marks[1::2]) - sum(marks[::2]) if marks else min(waited, seconds)
        # Lanes compute at the same time on a GPU, and such time must not count twice.
        idle_from = max(self._busy_until, began)
        self._busy_until = max(min(idle_from + seconds - (0.0 if self._colocated else at_ffn), ended), idle_from)
        self.busy_seconds += self._busy_until - idle_from
        self.step_seconds += seconds
        tokens = sum(chunk.size for chunk in plan)
        self._history[lane].append((step, tokens, began, ended, marks, waited))
        if not trace.context:
            return
        attributes = _describe(lane, plan) | {"afmesh.step": step, "afmesh.graph": graph}
        if marks or not self._colocated:
            attributes |= {"afmesh.attention_seconds": seconds - at_ffn, "afmesh.ffn_seconds": at_ffn}
        telemetry.emit("microbatch", trace.context, trace.parent, began, ended, attributes, trace.requests)
        if self._trace_layers:
            _emit_layers(trace.context, began, marks)

    def count(self, plan: Plan) -> None:
        """Once for a completed step, however many pipeline stages it landed in."""
        for request, start, size, samples, _, _ in plan:
            self._output_tokens += samples
            if (left := request.phases.prompt_tokens - start) > 0:
                self._prompt_tokens += min(size, left)

    def tokens(self) -> dict[str, int]:
        return {
            "attention_prompt_tokens_total": self._prompt_tokens,
            "attention_output_tokens_total": self._output_tokens,
        }

    def discard(self, lane: int, plan: Plan, trace: Trace) -> None:
        if trace.context:
            attributes = _describe(lane, plan) | {"error.type": "link_broken"}
            now = time.monotonic()
            telemetry.emit("microbatch", trace.context, trace.parent, trace.began, now, attributes, trace.requests)

    def history(self) -> list[PastStep]:
        """Safe from any thread."""
        return [
            PastStep(microbatch=lane, step=step, tokens=tokens, began=began, ended=ended, marks=marks, waited=waited)
            for lane, steps in enumerate(self._history)
            for step, tokens, began, ended, marks, waited in steps.copy()
        ]


def _describe(lane: int, plan: Plan) -> telemetry.Attributes:
    sizes = [chunk.size for chunk in plan]
    return {
        "afmesh.microbatch": lane,
        "afmesh.sequences": len(sizes),
        "afmesh.tokens": sum(sizes),
        "afmesh.prefill_tokens": sum(sizes) - sizes.count(1),
    }


def _emit_layers(parent: telemetry.Context, began: float, marks: Sequence[float]) -> None:
    start = 0.0
    for layer, (sent, back) in enumerate(zip(marks[::2], marks[1::2], strict=True)):
        if not back:  # an earlier pipeline stage's
            continue
        attributes: telemetry.Attributes = {
            "afmesh.layer": layer,
            "afmesh.attention_seconds": sent - start,
            "afmesh.ffn_seconds": back - sent,
        }
        telemetry.emit("layer", telemetry.new_context(parent), parent, began + start, began + back, attributes)
        start = back
