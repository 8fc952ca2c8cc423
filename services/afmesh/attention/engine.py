"""The attention worker's engine. Each microbatch lane plans, launches and applies steps at its own pace."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from afmesh.attention.progress import Progress
from afmesh.attention.recorder import Recorder, Trace
from afmesh.attention.runner.inputs import Shape
from afmesh.attention.runner.runner import Launched, Runner
from afmesh.attention.scheduler.scheduler import Plan, Result, Scheduler
from afmesh.models.decoder import Pausing
from afmesh.worker.thread import EngineThread
from afmesh.worker.watchdog import Activity

_POLL_SECONDS = 0.0002


@dataclass
class _Step:
    plan: Plan
    graph: Shape | None  # none: it runs eagerly
    needs_eager: bool  # whether no graph could run it
    started: bool = False
    trace: Trace = Trace()
    launched: Launched | None = None


class _Lane:
    def __init__(self, index: int, runner: Runner) -> None:
        self.index = index
        self.runner = runner
        self.steps: deque[_Step] = deque()
        self.work: Pausing[None] | None = None  # launching the newest step
        self.may_resume: Callable[[], bool] = lambda: True
        self.moves = 0


class Engine:
    """Runs on the engine thread. `deferred` is the FFN pool's work on its links, or None if the FFN is held here."""

    def __init__(
        self,
        thread: EngineThread,
        scheduler: Scheduler,
        runners: Sequence[Runner],
        deferred: deque[Callable[[], None]] | None,
        deliver: Callable[[list[Result]], None],
        trace_layers: bool = False,
    ) -> None:
        self.scheduler = scheduler
        self._thread = thread
        self._lanes = [_Lane(index, runner) for index, runner in enumerate(runners)]
        self._deferred = deferred
        self._deliver = deliver
        self._on_gpu = runners[0].depth > 1
        self.steps = self.tokens = self.graph_steps = self.retried_steps = 0
        self.recorder = Recorder(len(runners), deferred is None, trace_layers)
        self._launch_seconds = 0.0

    @property
    def busy_seconds(self) -> float:
        """The device's time in computing. A CPU does all of that while it launches."""
        return self.recorder.busy_seconds if self._on_gpu else self._launch_seconds

    def activities(self, progress: Progress) -> Iterator[Activity]:
        """For the event loop."""
        steps = [(lane, lane.steps.copy()) for lane in self._lanes]
        return progress.activities(
            [step.plan for _, own in steps for step in own],
            [lane.runner.route.position for lane in self._lanes],
            [(lane.index, lane.moves) for lane, own in steps if own and own[0].started],
        )

    def turn(self) -> None:
        moved = False
        for lane in self._lanes:
            if self._advance(lane):
                lane.moves += 1
                moved = True
        if moved:
            return
        if any(lane.steps for lane in self._lanes):
            self._thread.sleep(_POLL_SECONDS if self._on_gpu else None)  # a GPU has its next step already
        elif self._deferred:
            self._deferred.popleft()()
        else:
            self.scheduler.check_idle()
            self._thread.sleep(None)

    def _advance(self, lane: _Lane) -> bool:
        """Does the lane's next piece of work, if it has one."""
        if lane.steps and (launched := lane.steps[0].launched) is not None and launched.done():
            self._land(lane, lane.steps.popleft(), launched)
            return True
        if lane.work is None:
            lane.work, lane.may_resume = self._next_work(lane), lambda: True
            return lane.work is not None
        if not lane.may_resume():
            return False
        start = time.monotonic()
        lane.runner.activate()
        try:
            lane.may_resume = next(lane.work)
        except StopIteration:
            lane.work = None
        self._launch_seconds += time.monotonic() - start
        return True

    def _land(self, lane: _Lane, step: _Step, launched: Launched) -> None:
        route, replay = lane.runner.route, bool(step.graph)
        waited = route.end(launched.step)
        if route.broken:
            self.retried_steps += 1
            self.recorder.discard(lane.index, step.plan, step.trace)
            results = self.scheduler.discard(step.plan)
        else:
            self.steps += 1
            self.graph_steps += replay
            self.tokens += sum(chunk.size for chunk in step.plan)
            self.recorder.count(step.plan)
            timing = launched.stopwatch.read()
            self.recorder.land(lane.index, launched.step, step.plan, step.trace, replay, timing, waited)
            results = self.scheduler.apply(step.plan, launched.sampled[: len(step.plan)].tolist(), launched.scores())
        if results:
            self._deliver(results)

    def _next_work(self, lane: _Lane) -> Pausing[None] | None:
        if len(lane.steps) == lane.runner.depth or not (self.scheduler.running or self.scheduler.waiting):
            return None
        if self._deferred or any(other.runner.route.broken for other in self._lanes):
            return None
        if not (plan := self.scheduler.plan(lane.index)):
            return None
        graph = lane.runner.graph_for(plan)
        lane.steps.append(_Step(plan, graph, needs_eager=not graph))
        return self._launch(lane, lane.steps[-1])

    def _launch(self, lane: _Lane, step: _Step) -> Pausing[None]:
        if lane.runner.route.calls_cuda:
            yield lambda: self._may_start(step)
        step.started, step.trace = True, self.recorder.begin(step.plan)
        step.launched = yield from lane.runner.launch(
            step.plan, step.graph, lambda: lane.steps[0] is step, step.trace.context
        )

    def _may_start(self, step: _Step) -> bool:
        """Keeps graphs apart from eager work, where the loop needs the CUDA driver to deliver their replies."""
        others = [other for lane in self._lanes for other in lane.steps if other is not step]
        if any(other.needs_eager for other in others):
            step.graph = None  # beside such a step, running eagerly beats waiting
        if step.graph:
            return all(other.graph for other in others)  # unstarted ones count too, so that they cannot starve
        return not any(other.started and other.graph for other in others)
