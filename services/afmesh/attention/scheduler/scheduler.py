"""Continuous batching: one token budget covers decode, prefill and its chunks. No tensor is seen here."""

import math
from bisect import insort_right
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from afmesh.attention.kvcache.holder import Holder
from afmesh.attention.kvcache.manager import KvManager
from afmesh.attention.sampling.logits_processors import LogitsProcessors
from afmesh.attention.scheduler.phases import Phases
from afmesh.kernels.types import NO_TOKEN
from afmesh.runtime.fair_queue import FairQueue
from afmesh.spec.sizes import chunk_within

MAX_ATTEMPTS = 4  # for one step: more suggest that the request itself takes FFN workers down

FinishReason = Literal["stop", "length", "failed", "invalid", "corrupted"]  # the last: by NaN or infinite logits


class SamplingSettings(NamedTuple):
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    seed: int = 0


@dataclass(eq=False)
class Request(Holder):
    max_length: int
    stop_tokens: frozenset[int] = frozenset()
    sampling: SamplingSettings = SamplingSettings()
    processors: LogitsProcessors | None = None
    unscored: range = range(0)  # positions in the prompt whose log-probabilities are yet to be reported
    phases: Phases = field(default_factory=Phases)
    priority: int = 0  # the lowest is admitted first and preempted last
    group: Hashable = field(default_factory=object)  # shared by the choices of a client's request

    computed: int = 0  # tokens whose K and V are in the cache
    planned: int = 0  # the same, once the steps in flight have finished
    placeholders: int = 0  # output tokens that those steps will sample, whose ids are not known yet
    in_flight: int = 0  # steps that were planned, and are not yet applied or discarded
    lane: int = 0  # of those steps
    row: int = 0  # in the latest of them
    cached: int | None = None  # tokens that the prefix cache had at first admission
    attempts: int = 0  # failures in a row of its current step
    failed_at: int = 0  # where that step began. Tokens that are computed again before it are no progress
    running: bool = False

    @property
    def unplanned(self) -> int:
        """Tokens that no step has been planned for: one in decode, and more in prefill."""
        known = len(self.tokens) + self.placeholders
        return known - self.planned if known < self.max_length else 0

    @property
    def awaits_mask(self) -> bool:
        return self.processors is not None and self.processors.awaits_mask(len(self.tokens) + self.placeholders)


class Chunk(NamedTuple):
    """A request's part in a step."""

    request: Request
    start: int
    size: int
    samples: bool  # whether it reaches the request's end, and so yields a token
    previous_row: int  # for a placeholder, the row in which the lane's previous step samples its token; else -1
    states: tuple[int, int] = (-1, -1)  # the slots of the recurrent states that it reads and writes

    @property
    def scored(self) -> range:
        """The positions of `Request.unscored` that its hidden states predict."""
        unscored = self.request.unscored
        return range(max(self.start + 1, unscored.start), min(self.start + self.size + 1, unscored.stop))


class Scores(NamedTuple):
    """Log-probabilities of a run of tokens, and the same number of likeliest tokens for each."""

    logprobs: list[float]
    top_tokens: list[int]
    top_logprobs: list[float]
    ranks: Sequence[int] = ()  # of a prompt's tokens among all tokens, from 1; 0 where the logits are not finite


class StepScores(NamedTuple):
    prompts: Mapping[Request, Scores] = {}
    sampled: Mapping[Request, Scores] = {}


class Result(NamedTuple):
    request: Request
    token: int | None
    finish_reason: FinishReason | None
    scores: Scores | None = None  # of the token; without one, of the prompt's next tokens


Plan = list[Chunk]  # the shortest chunks come first

_NO_SCORES = StepScores()


def _priority(request: Request) -> int:
    return request.priority


class Scheduler:
    """A step is `plan`, then `apply` or `discard`. A lane may plan its next step while one is still in flight."""

    def __init__(
        self, cache: KvManager, lanes: int, max_sequences: int, budget: int,
        weigh: Callable[[int], float] = lambda position: 1.0,
    ) -> None:  # fmt: skip
        """`weigh` says how many tokens of the budget one at some position of a prompt takes, while streams decode."""
        self._weigh = weigh
        self.cache = cache
        self._lanes = lanes
        self._max_sequences = max_sequences
        self._budget = budget  # tokens in one step
        self.waiting = FairQueue[Request]()
        self.running: list[Request] = []  # in order of priority, and then the oldest first
        self._deferred_releases = 0  # stopped requests whose pages a step in flight still uses
        self.preemptions = self.corrupted = 0

    def add(self, *requests: Request) -> None:
        for request in requests:
            self.waiting.add(request, request.priority, request.group)

    def remove(self, request: Request) -> None:
        if request.running:
            self._stop(request)
        else:
            self.waiting.discard(request)

    def plan(self, lane: int) -> Plan:
        """The lane's next step; empty if it has nothing to run."""
        total = min(len(self.running) + len(self.waiting), self._max_sequences)
        max_chunks = -(-total // self._lanes) if lane < total else 0  # the lanes share the requests evenly
        plan: Plan = []
        budget = self._budget
        available = [
            r for r in self.running if r.unplanned and not r.awaits_mask and (not r.in_flight or r.lane == lane)
        ]
        weigh = self._weigh if any(request.unplanned == 1 for request in self.running) else None

        def add(request: Request, extend: Callable[[Request, int], int]) -> bool:
            nonlocal budget
            weight = weigh(request.planned) if weigh and request.unplanned > 1 else 1
            if size := extend(request, chunk_within(budget, weight)):
                plan.append(self._plan_chunk(request, size, lane))
                budget = max(budget - math.ceil(size * weight), 0)
            return bool(size)

        out_of_pages = False
        for request in sorted(available, key=lambda request: request.unplanned > 1):
            if len(plan) == max_chunks or not budget:
                break
            out_of_pages |= not (request.running and add(request, self._extend_or_preempt))
        while not out_of_pages and budget and len(plan) < max_chunks and (admitted := self._admit()):
            add(admitted, self._extend)

        plan.sort(key=lambda chunk: chunk.size)
        for row, chunk in enumerate(plan):
            chunk.request.row = row
        return plan

    def apply(self, plan: Plan, sampled: Sequence[int], scores: StepScores = _NO_SCORES) -> list[Result]:
        """Every chunk has a token, even one that does not sample: that vouches for its pages before they are cached."""
        results = []
        for (request, start, size, samples, *_), token in zip(plan, sampled, strict=False):
            request.placeholders -= samples
            gained = scores.prompts.get(request) if request.unscored else None
            if request.running and (token == NO_TOKEN or (gained and 0 in gained.ranks)):
                results.append(Result(request, None, "corrupted"))
                self.corrupted += 1
                self.cache.forget(request)  # the damage may lie in any of its pages, even one that it found there
                self._stop(request)
            elif request.running:
                request.computed = start + size
                request.attempts *= request.computed <= request.failed_at
                self.cache.commit(request, start, request.computed)
                if gained:
                    request.unscored = request.unscored[len(gained.logprobs) :]
                    results.append(Result(request, None, None, gained))
                if request.processors and request.processors.error:
                    results.append(Result(request, None, "invalid"))
                    self._stop(request)
                elif samples:
                    request.tokens.append(token)
                    finish_reason: FinishReason | None = "length" if len(request.tokens) >= request.max_length else None
                    finish_reason = "stop" if token in request.stop_tokens else finish_reason
                    results.append(Result(request, token, finish_reason, scores.sampled.get(request)))
                    if finish_reason:
                        self._stop(request)
            self._end_step(request)
        return results

    def discard(self, plan: Plan) -> list[Result]:
        """Forgets a step that failed, so that it is planned again. Later steps of its lane must be discarded too."""
        results = []
        for request, start, _, samples, *_ in plan:
            request.placeholders -= samples
            request.planned = request.computed
            request.attempts += start == request.computed
            request.failed_at = max(request.failed_at, request.computed)
            if request.running and request.attempts >= MAX_ATTEMPTS:
                results.append(Result(request, None, "failed"))
                self._stop(request)
            self._end_step(request)
            if request.running and not request.in_flight:
                request.computed = request.planned = self.cache.bounded.rewind(request, request.computed)
        return results

    def check_idle(self) -> None:
        if not self.running and not self._deferred_releases and self.cache.used:
            raise AssertionError(f"{self.cache.used:.2%} of the KV cache has leaked")

    def _plan_chunk(self, request: Request, size: int, lane: int) -> Chunk:
        previous_row, states = request.row if request.placeholders else -1, self.cache.bounded.slots(request)
        chunk = Chunk(request, request.planned, size, size == request.unplanned, previous_row, states)
        request.planned += size
        request.placeholders += chunk.samples
        request.in_flight += 1
        request.lane = lane
        return chunk

    def _extend(self, request: Request, budget: int) -> int:
        return self.cache.extend(request, request.planned, min(request.unplanned, budget), len(self.running) - 1)

    def _extend_or_preempt(self, request: Request, budget: int) -> int:
        """The size of the request's next chunk, or zero. To make room, it preempts the last in `running`."""
        while not (size := self._extend(request, budget)):
            if self._deferred_releases or request.in_flight:  # room may come when those steps end
                return 0
            victim = self.running[-1]
            self._stop(victim)
            self.waiting.add(victim, victim.priority, victim.group, first=True)
            self.preemptions += 1
            if victim is request:
                return 0
        return size

    def _admit(self) -> Request | None:
        """Starts the next waiting request, if it fits."""
        if not self.waiting or len(self.running) >= self._max_sequences or (request := self.waiting.peek()).in_flight:
            return None
        if request.awaits_mask:  # it was preempted meanwhile
            return None
        wanted = request.unscored.start if request.unscored else len(request.tokens)
        if (cached := self.cache.admit(request, wanted - 1)) is None:  # the token before is computed, to give logits
            return None
        insort_right(self.running, self.waiting.pop(), key=_priority)
        request.running, request.computed, request.planned = True, cached, cached
        if request.cached is None:
            request.cached = cached
        return request

    def _stop(self, request: Request) -> None:
        self.running.remove(request)
        request.running = False
        if request.in_flight:
            self._deferred_releases += 1
        else:
            self.cache.release(request)

    def _end_step(self, request: Request) -> None:
        request.in_flight -= 1
        if not request.in_flight and not request.running:
            self._deferred_releases -= 1
            self.cache.release(request)
