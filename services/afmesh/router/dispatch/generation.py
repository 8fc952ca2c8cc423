"""A request from dispatch to its last token. It keeps its tokens, so that another worker can take it over."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from afmesh.router.dispatch.backlog import Backlog
from afmesh.router.dispatch.workers import MAX_WORKER_FAILURES, Workers, WorkerStream, prefix_hashes
from afmesh.router.internal.events import Delta, FinishReason, Usage
from afmesh.router.observe.observation import Observation
from afmesh.router.text.detokenizer import Detokenizer, StopStrings
from afmesh.router.text.markup import Markup
from afmesh.router.text.replies.parser import ReplyParser
from afmesh.router.text.tokenizer import Tokenizer
from afmesh.runtime.errors import InvalidRequest, RequestError, Unavailable
from afmesh.v1 import attention_pb2 as pb

_CHECK_SECONDS = 0.5
_BLOCKED_SECONDS = 5.0  # that a choice waits on a blocked worker before it moves
_GROUPS = itertools.count(1)


@dataclass(frozen=True)
class Job:
    """One choice of a validated request."""

    prompt: list[int]
    max_tokens: int
    sampling: pb.SamplingSettings
    stop_token_ids: Sequence[int]
    stops: Sequence[str]
    processors: pb.LogitsProcessors | None = None
    markup: Markup = Markup()
    echo: str | None = None  # the prompt as text, if it is to come first
    pictures: pb.Pictures | None = None  # what `prompt` was expanded from
    engine: str = ""  # the attention engine that it needs; empty if any will do
    logprobs: int | None = None  # likeliest tokens to report with each token. `processors` may ask for more
    prompt_logprobs: int | None = None  # the same for the prompt's tokens
    priority: int = 0
    cache_salt: bytes = b""
    stands_alone: bool = False  # whether the reply is a text of its own, which some tokenizers begin without a space
    shows_special_tokens: bool = False
    shows_stop: bool = False
    shows_reasoning: bool = True


class Choice:
    """Runs a job on one worker at a time, and turns its tokens into deltas."""

    def __init__(self, generation: "Generation", index: int, job: Job, tokenizer: Tokenizer) -> None:
        self._generation = generation
        self.index = index
        self.job = job
        self.tokens: list[int] = []
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stream: WorkerStream | None = None
        self.stalled_since: float | None = None
        self.paused = False  # whether it has left its worker until the client catches up
        self._prefixes = prefix_hashes(job.prompt, job.pictures, job.cache_salt)
        self._request_id = 0
        self._worker_failures = 0
        self._metrics = generation.observation.metrics
        self._first_token_at = self._last_token_at = self._prefill_seconds = 0.0
        markup = job.markup
        shown = tokenizer.special if job.shows_special_tokens else set(markup.tokens(tokenizer.markers).values())
        # A grammar's text is spelled in full, even after a prompt that ends inside a character.
        follows = job.prompt and tokenizer.is_text(job.prompt[-1]) and not (job.processors and job.processors.grammar)
        context = () if job.stands_alone else job.prompt if follows else tokenizer.anchor
        self._detokenizer = Detokenizer(tokenizer, context, shown)
        self._stops = StopStrings(job.stops, job.shows_stop)
        self._min_tokens = job.processors.min_tokens if job.processors else 0
        self._parser = ReplyParser(markup) if markup != Markup() else None
        self.backlog = Backlog(Delta(index, text=job.echo or "", first=True, prompt_tokens=job.prompt, echo=job.echo))

    def dispatch(self, workers: Workers) -> None:
        if (stream := workers.choose(self._prefixes, self.job.engine)) is not None:
            self.cancel()
            job = self.job
            if not self.tokens:
                self.backlog.open.prompt_logprobs = ()  # the new worker starts over
            submit = pb.Submit(
                prompt=job.prompt,
                output=self.tokens,
                max_tokens=job.max_tokens,
                stop_token_ids=job.stop_token_ids,
                sampling=job.sampling,
                processors=job.processors,
                score_prompt=job.prompt_logprobs is not None and not self.tokens,
                trace_context=self._generation.observation.context,
                pictures=job.pictures,
                priority=job.priority,
                cache_salt=job.cache_salt,
                group=self._generation.group,
            )
            self.stream, self._request_id = stream, stream.submit(submit, self._prefixes, self)

    def cancel(self) -> None:
        if self.stream is not None:
            self.stream.cancel(self._request_id)
            self.stream = None

    def on_output(self, output: pb.Output) -> None:
        if output.end in (pb.END_INVALID, pb.END_FAILED):
            return self._generation.fail(
                (InvalidRequest if output.end == pb.END_INVALID else Unavailable)(output.error)
            )
        delta = self.backlog.open
        if not output.HasField("token"):
            return self.backlog.add_prompt_logprobs(output.scores, self.job.prompt_logprobs or 0)
        self._record_metrics(output)
        self._worker_failures, self.stalled_since = 0, None
        if not self.job.max_tokens:
            self.finish_reason = delta.finish_reason = "length"
        else:
            self.tokens.append(output.token)
            delta.tokens.append(output.token)
            if self.job.logprobs is not None:
                self.backlog.add_logprobs(output.scores, self.job.logprobs)
            self._add_text(output)
        if self.finish_reason:
            self.cancel()
            self._record_end(self.finish_reason)
        elif self._generation.streamed:
            self.backlog.cut()
            if self.backlog.full:
                self.cancel()
                self.paused = True
        return self._generation.on_delta(self)

    def _record_metrics(self, output: pb.Output) -> None:
        metrics, observation, now = self._metrics, self._generation.observation, time.monotonic()
        if self.tokens:
            metrics.between_tokens.observe(now - self._last_token_at)
        else:
            self.cached_tokens = output.cached_tokens
            self._first_token_at = now
            self._prefill_seconds = max(now - self._generation.began - output.queue_seconds, 0)
            observation.first_token = observation.first_token or (now - observation.arrived, output.queue_seconds)
            metrics.first_token.observe(now - observation.arrived)
            metrics.queue.observe(output.queue_seconds)
            metrics.prompt_tokens.inc(len(self.job.prompt))
            metrics.cached_tokens.inc(output.cached_tokens)
        self._last_token_at = now
        if self.job.max_tokens:
            metrics.generation_tokens.inc()

    def _record_end(self, reason: FinishReason) -> None:
        total = self._last_token_at - self._generation.observation.arrived
        decode = self._last_token_at - self._first_token_at
        self._metrics.vllm.finish(reason, len(self.job.prompt), len(self.tokens), total, self._prefill_seconds, decode)

    def _add_text(self, output: pb.Output) -> None:
        delta = self.backlog.open
        text = "" if output.end == pb.END_STOP and not self.job.shows_stop else self._detokenizer.add(output.token)
        if len(self.tokens) > self._min_tokens:
            text = self._stops.add(text)
        if output.end or self._stops.hit:
            text += self._stops.held
            self.finish_reason = "length" if output.end == pb.END_LENGTH and not self._stops.hit else "stop"
        if self._parser is None:
            delta.text += text
        else:
            parts = self._parser.feed(text, last=self.finish_reason is not None)
            parts.add_to(delta)
            if any(parts.reasoning):
                self.reasoning_tokens = len(self.tokens)
            if not self.job.shows_reasoning:
                delta.reasoning = ""
            if self._parser.calls and self.finish_reason == "stop":
                self.finish_reason = "tool_calls"
        delta.finish_reason, delta.stop_string = self.finish_reason, self._stops.hit

    def on_lost(self, suspect: bool) -> None:
        self.stream = None
        self._worker_failures += suspect
        self._metrics.failovers.inc()
        if self._worker_failures >= MAX_WORKER_FAILURES:
            message = f"{MAX_WORKER_FAILURES} attention workers in a row failed on this request"
            self._generation.fail(Unavailable(message))
        else:
            self._generation.place(self)

    def take(self) -> Delta:
        delta = self.backlog.take()
        if self.paused and self.backlog.nearly_read:
            self.paused = False
            self._generation.place(self)
        return delta


class Generation:
    """A request's choices, read as a `Reply`.

    Workers never wait for a reader. One that lags gets larger deltas, and a choice whose backlog is full leaves its
    worker, to be continued as after a failure.
    """

    def __init__(
        self, jobs: Sequence[Job], n: int, tokenizer: Tokenizer, workers: Workers, recovery_timeout: float,
        observation: Observation,
    ) -> None:  # fmt: skip
        self.observation = observation
        self.began = time.monotonic()
        self.group = next(_GROUPS)
        self.streamed = False
        self.choices = [Choice(self, index, job, tokenizer) for index, job in enumerate(jobs)]
        self._prompt_tokens = sum(len(job.prompt) for job in jobs[::n])
        self._completion_tokens = 0  # as far as the reader has got
        self.closed = False
        self._n = n
        self._workers = workers
        self._recovery_timeout = recovery_timeout
        self._unread: dict[Choice, None] = {}  # those with a delta to take, as an ordered set
        self._error: RequestError | None = None
        self._changed = asyncio.Event()
        for choice in self.choices:
            self.place(choice)

    @property
    def usage(self) -> Usage:
        cached = sum(choice.cached_tokens for choice in self.choices[:: self._n])
        reasoning = min(sum(choice.reasoning_tokens for choice in self.choices), self._completion_tokens)
        return Usage(self._prompt_tokens, self._completion_tokens, cached, reasoning)

    @property
    def unfinished(self) -> list[Choice]:
        return [] if self.closed else [choice for choice in self.choices if not choice.finish_reason]

    def place(self, choice: Choice) -> None:
        if not self.closed:
            choice.dispatch(self._workers)

    def on_delta(self, choice: Choice) -> None:
        self._unread[choice] = None
        self._changed.set()

    def fail(self, error: RequestError) -> None:
        self._error = self._error or error
        self._changed.set()
        self.close()

    def close(self) -> None:
        """Frees whatever is still running."""
        self.closed = True
        for choice in self.choices:
            choice.cancel()

    def report(self) -> None:
        """Records the outcome and the usage in the request's observation."""
        observation, reasons = self.observation, [choice.finish_reason for choice in self.choices]
        generated = sum(len(choice.tokens) for choice in self.choices)
        observation.answered = all(reasons) and self._completion_tokens == generated
        if self._error is not None and not observation.answered:
            observation.fail(self._error)
        if all(reasons):
            observation.metrics.vllm.longest.observe(max(len(choice.tokens) for choice in self.choices))
        observation.attributes |= {
            "gen_ai.usage.input_tokens": self._prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": self.usage.cached_tokens,
            "gen_ai.usage.output_tokens": generated,
            "gen_ai.response.finish_reasons": [reason for reason in reasons if reason],
        }

    def check_stalled(self, now: float) -> None:
        """Moves choices that cannot advance to a worker that can serve, and fails those that have waited too long."""
        for choice in self.unfinished:
            if choice.paused:
                continue
            status = choice.stream.status if choice.stream else None
            if status is not None and not status.blocked:
                choice.stalled_since = None
                continue
            choice.stalled_since = choice.stalled_since or now
            # A blocked worker keeps the KV cache and usually recovers soon, so the choice does not move at once.
            if choice.stream is None or now - choice.stalled_since > _BLOCKED_SECONDS:
                self.place(choice)
            timed_out = now - choice.stalled_since > self._recovery_timeout
            if timed_out and (missing := self._workers.missing(choice.job.engine)):
                self.fail(Unavailable(f"waited {self._recovery_timeout:g} s for {missing}"))

    async def whole(self) -> list[Delta]:
        while not all(choice.finish_reason for choice in self.choices):
            if self._error is not None:
                raise self._error
            self._changed.clear()
            await self._changed.wait()
        self._completion_tokens = sum(len(choice.tokens) for choice in self.choices)
        return [choice.take() for choice in self.choices]

    async def deltas(self) -> AsyncIterator[Delta]:
        remaining, self.streamed = len(self.choices), True
        while remaining:
            if self._unread:
                choice = next(iter(self._unread))
                del self._unread[choice]
                delta = choice.take()
                if choice.backlog:
                    self._unread[choice] = None
                self._completion_tokens += len(delta.tokens)
                remaining -= delta.finish_reason is not None
                yield delta
            elif self._error is not None:
                raise self._error
            else:
                self._changed.clear()
                await self._changed.wait()


async def supervise(generations: set[Generation], workers: Workers) -> None:
    while True:
        await workers.changes.wait(_CHECK_SECONDS)
        for generation in list(generations):
            generation.check_stalled(time.monotonic())
