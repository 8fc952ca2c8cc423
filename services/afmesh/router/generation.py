"""A request from dispatch to its last token. It keeps its tokens, so that another worker can take it over."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from afmesh.router.detokenizer import Detokenizer, StopStrings
from afmesh.router.text import Tokenizer
from afmesh.router.workers import Workers, WorkerStream, prefix_hashes
from afmesh.runtime.errors import InvalidRequest, RequestError, Unavailable
from afmesh.v1 import attention_pb2 as pb

MAX_STRIKES = 2  # workers that may go down under a request, with no token in between
_CHECK_SECONDS = 0.5

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Job:
    """One choice of a validated request."""

    prompt: list[int]
    max_tokens: int
    sampler: pb.Sampler
    stop_token_ids: Sequence[int]
    stops: Sequence[str]


class Delta(NamedTuple):
    """What a choice has gained."""

    choice: int
    text: str
    tokens: list[int]
    finish_reason: FinishReason | None


class Choice:
    def __init__(self, generation: "Generation", index: int, job: Job, tokenizer: Tokenizer) -> None:
        self._generation = generation
        self.index = index
        self.job = job
        self.tokens: list[int] = []
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stream: WorkerStream | None = None
        self.stalled_since: float | None = None
        self._prefixes = prefix_hashes(job.prompt)
        self._request_id = 0
        self._strikes = 0
        self._detokenizer = Detokenizer(tokenizer, job.prompt)
        self._stops = StopStrings(job.stops)
        self._text: list[str] = []
        self._taken = 0

    def dispatch(self, workers: Workers) -> None:
        if (stream := workers.choose(self._prefixes)) is not None:
            self.cancel()
            job = self.job
            submit = pb.Submit(
                prompt=job.prompt,
                output=self.tokens,
                max_tokens=job.max_tokens,
                stop_token_ids=job.stop_token_ids,
                sampler=job.sampler,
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
        if not self.tokens:
            self.cached_tokens = output.cached_tokens
        self.tokens.append(output.token)
        self._strikes, self.stalled_since = 0, None
        if output.end != pb.END_STOP:
            self._text.append(self._stops.add(self._detokenizer.add(output.token)))
        if output.end or self._stops.hit:
            self._text.append(self._stops.held)
            self.finish_reason = "length" if output.end == pb.END_LENGTH and not self._stops.hit else "stop"
            self.cancel()
        return self._generation.gained(self)

    def on_lost(self, blame: bool) -> None:
        self.stream = None
        self._strikes += blame
        if self._strikes >= MAX_STRIKES:
            self._generation.fail(Unavailable(f"{MAX_STRIKES} attention workers in a row failed on this request"))
        else:
            self._generation.place(self)

    def take(self) -> Delta:
        delta = Delta(self.index, "".join(self._text), self.tokens[self._taken :], self.finish_reason)
        self._text, self._taken = [], len(self.tokens)
        return delta


class Generation:
    """Workers never wait for the reader. One that falls behind gets larger deltas, and holds only its own text."""

    def __init__(self, jobs: Sequence[Job], n: int, tokenizer: Tokenizer, workers: Workers, patience: float) -> None:
        self.choices = [Choice(self, index, job, tokenizer) for index, job in enumerate(jobs)]
        self.prompt_tokens = sum(len(job.prompt) for job in jobs[::n])
        self.completion_tokens = 0  # as far as the reader has got
        self.closed = False
        self._n = n
        self._workers = workers
        self._patience = patience
        self._gained: dict[Choice, None] = {}
        self._error: RequestError | None = None
        self._news = asyncio.Event()
        for choice in self.choices:
            self.place(choice)

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached_tokens for choice in self.choices[:: self._n])

    @property
    def unfinished(self) -> list[Choice]:
        return [] if self.closed else [choice for choice in self.choices if not choice.finish_reason]

    def place(self, choice: Choice) -> None:
        if not self.closed:
            choice.dispatch(self._workers)

    def gained(self, choice: Choice) -> None:
        self._gained[choice] = None
        self._news.set()

    def fail(self, error: RequestError) -> None:
        self._error = self._error or error
        self._news.set()
        self.close()

    def close(self) -> None:
        """Frees whatever is still running."""
        self.closed = True
        for choice in self.choices:
            choice.cancel()

    def check(self, now: float) -> None:
        """Moves choices that cannot advance to a worker that can serve, and fails those that have waited too long."""
        for choice in self.unfinished:
            status = choice.stream.status if choice.stream else None
            if status is not None and not status.blocked:
                choice.stalled_since = None
                continue
            choice.stalled_since = choice.stalled_since or now
            # A blocked worker keeps the KV cache and usually recovers in a moment, so it gets that moment.
            if choice.stream is None or now - choice.stalled_since > 10 * _CHECK_SECONDS:
                self.place(choice)
            if now - choice.stalled_since > self._patience and (missing := self._workers.missing()):
                self.fail(Unavailable(f"waited {self._patience:g} s for {missing}"))

    async def deltas(self) -> AsyncIterator[Delta]:
        """Ends when every choice has finished, or raises after the last text that was generated."""
        remaining = len(self.choices)
        while remaining:
            if self._gained:
                choice = next(iter(self._gained))
                del self._gained[choice]
                delta = choice.take()
                self.completion_tokens += len(delta.tokens)
                remaining -= delta.finish_reason is not None
                yield delta
            elif self._error is not None:
                raise self._error
            else:
                self._news.clear()
                await self._news.wait()


async def supervise(generations: set[Generation], workers: Workers) -> None:
    while True:
        await workers.changes.wait(_CHECK_SECONDS)
        for generation in list(generations):
            generation.check(time.monotonic())
