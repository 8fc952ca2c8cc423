"""The attention worker's gRPC service: routers' requests in, tokens out."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable, Hashable
from functools import partial
from typing import Any, Protocol
from weakref import WeakValueDictionary

import grpc

from afmesh.attention.sampling.grammars import GrammarError, Grammars
from afmesh.attention.sampling.logits_processors import LogitsProcessors
from afmesh.attention.sampling.lookahead import Lookahead
from afmesh.attention.scheduler.phases import Phases
from afmesh.attention.scheduler.scheduler import MAX_ATTEMPTS, Request, Result, SamplingSettings
from afmesh.runtime import telemetry
from afmesh.runtime.errors import InvalidRequest
from afmesh.runtime.lifecycle import Changes, first_of
from afmesh.spec.sizes import TOP_LOGPROBS
from afmesh.spec.vocabulary import WIDE
from afmesh.v1 import attention_pb2 as pb
from afmesh.v1.attention_pb2_grpc import AttentionServicer
from afmesh.worker.thread import EngineThread

log = logging.getLogger(__name__)

_FINISH_REASONS = {
    None: pb.END_UNSPECIFIED,
    "stop": pb.END_STOP,
    "length": pb.END_LENGTH,
    "failed": pb.END_FAILED,
    "invalid": pb.END_INVALID,
    "corrupted": pb.END_FAILED,
}
_REPORT_BYTES = 4 << 20  # a backlog of prompts' scores could pass gRPC's limit
_NO_PICTURES = "this worker takes no pictures"
_CORRUPTED = "the model's logits are NaN or infinite: its weights may be damaged, overflow the dtype, or a device fails"


class RequestQueue(Protocol):
    """An engine's requests. Called on the engine thread."""

    def add(self, *requests: Request) -> None: ...

    def remove(self, request: Request) -> None: ...


class _RouterStream:
    """One router's stream."""

    def __init__(self) -> None:
        self.requests: dict[int, Request] = {}
        self.outputs: list[pb.Output] = []


class AttentionService(AttentionServicer):
    looks_ahead = True  # whether the engine leaves a request out of its steps while that awaits a mask

    def __init__(
        self,
        thread: EngineThread,
        scheduler: RequestQueue,
        grammars: Grammars,
        vocab_size: int,
        max_length: int,
        blocked: Callable[[], str],
    ) -> None:
        self._grammars = grammars
        self._lookahead = Lookahead(partial(thread.post, lambda: None))
        self._preparing: dict[Request, asyncio.Task[None]] = {}
        self._turns: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()  # to prepare, by group
        self._thread = thread
        self._scheduler = scheduler
        self._vocab_size = vocab_size
        self._max_length = max_length
        self._blocked = blocked
        self._owners: dict[Request, tuple[_RouterStream, int]] = {}
        self._routers = 0
        self._draining = False
        self.changes = Changes()

    async def Serve(self, commands: AsyncIterator[pb.Commands], context: Any) -> None:  # type: ignore[override]
        router = _RouterStream()
        self._routers += 1
        try:
            await first_of(self._read(router, commands), self._write(router, context))
        finally:
            self._cancel(router, list(router.requests))
            self._routers -= 1
            self.changes.notify()

    async def Expand(self, pictures: pb.Pictures, context: Any) -> Any:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, _NO_PICTURES)

    async def read_pictures(self, request: Request, submit: pb.Submit) -> None:
        """Readies a request's pictures for the engine."""
        raise InvalidRequest(_NO_PICTURES)

    async def _read(self, router: _RouterStream, commands: AsyncIterator[pb.Commands]) -> None:
        async for command in commands:
            added = [request for submit in command.submit if (request := self._accept(router, submit))]
            if added:
                self._thread.post(partial(self._scheduler.add, *added))
            self._cancel(router, list(command.cancel))
            self.changes.notify()

    async def _write(self, router: _RouterStream, context: Any) -> None:
        sent = None
        while True:
            status = pb.Status(
                max_model_len=self._max_length,
                blocked=self._blocked(),
                requests=len(self._owners),
                draining=self._draining,
            )
            if router.outputs or status != sent:
                count, sent = len(router.outputs), status
                while (report := pb.Report(outputs=router.outputs[:count], status=status)).ByteSize() > _REPORT_BYTES:
                    if count == 1:
                        break
                    count //= 2
                await context.write(report)
                del router.outputs[:count]
            else:
                await self.changes.wait()

    def _accept(self, router: _RouterStream, submit: pb.Submit) -> Request | None:
        """The request, if it can start at once."""
        if error := self._validation_error(router, submit):
            router.outputs.append(pb.Output(id=submit.id, end=pb.END_INVALID, error=error))
            return None
        given = submit.sampling
        seed = given.seed - (given.seed >> 31 << 32)  # the same 32 bits, as the device's signed integer
        traced = telemetry.enabled() and len(submit.trace_context) == telemetry.CONTEXT_BYTES
        request = Request(
            tokens=[*submit.prompt, *submit.output],
            max_length=len(submit.prompt) + max(submit.max_tokens, 1),
            stop_tokens=frozenset(submit.stop_token_ids),
            sampling=SamplingSettings(
                given.temperature, given.top_p, given.min_p, min(given.top_k, self._vocab_size), seed
            ),
            phases=Phases(submit.trace_context if traced else b"", len(submit.prompt) + len(submit.output)),
            priority=submit.priority,
            group=(id(router), submit.group),
            cache_salt=submit.cache_salt,
        )
        router.requests[submit.id] = request
        self._owners[request] = router, submit.id
        if submit.HasField("processors"):
            request.processors = LogitsProcessors(submit.processors, submit.prompt, request.stop_tokens)
            request.unscored = range(1, len(submit.prompt) if submit.score_prompt else 0)
        if submit.processors.grammar or submit.HasField("pictures"):
            self._preparing[request] = asyncio.create_task(self._prepare(request, submit))
            return None
        return request

    async def _prepare(self, request: Request, submit: pb.Submit) -> None:
        """One choice of a group at a time, so that it cannot fill the queues for grammars and pictures."""
        try:
            async with self._turns.setdefault(request.group, asyncio.Lock()):
                if (processors := request.processors) and submit.processors.grammar:
                    processors.matcher = await self._grammars.matcher(submit.processors.grammar, list(submit.output))
                    processors.matched, processors.mask_words = len(request.tokens), self._grammars.mask_words
                    if self.looks_ahead and submit.processors.grammar.startswith(WIDE):
                        await self._lookahead.take_over(processors)
                if submit.HasField("pictures"):
                    await self.read_pictures(request, submit)
            self._thread.post(partial(self._scheduler.add, request))
        except (GrammarError, InvalidRequest) as error:
            self.refuse(request, str(error))
        del self._preparing[request]

    def refuse(self, request: Request, error: str) -> None:
        """Ends a request that the engine never got."""
        request.processors = request.processors or LogitsProcessors(pb.LogitsProcessors(), (), ())
        request.processors.error = error
        self.deliver([Result(request, None, "invalid")])

    def _validation_error(self, router: _RouterStream, submit: pb.Submit) -> str:
        """The router checks all this too, but one bad request on the device would end every stream."""
        sampling, processors = submit.sampling, submit.processors
        if submit.id in router.requests:
            return "the request's id is in use"
        if not submit.prompt or max(submit.max_tokens, 1) <= len(submit.output):
            return "the request has no prompt, or nothing left to generate"
        if len(submit.prompt) + submit.max_tokens > self._max_length:
            return f"the request does not fit this worker's context of {self._max_length} tokens"
        bad_words = [run.tokens for run in processors.bad_words]
        if not all(bad_words) or len(processors.allowed_tokens) not in (0, -(-self._vocab_size // 32) * 4):
            return "a bad word is empty, or the mask of allowed tokens has the wrong size"
        lists = (submit.prompt, submit.output, submit.stop_token_ids, processors.logit_bias, *bad_words)
        if max(max(tokens, default=0) for tokens in lists) >= self._vocab_size:
            return f"a token id is not below {self._vocab_size}"
        if not (0 <= sampling.temperature < math.inf and 0 < sampling.top_p <= 1 and 0 <= sampling.min_p <= 1):
            return "a sampling parameter is out of range"
        if processors.logprobs > TOP_LOGPROBS or (submit.score_prompt and not processors.HasField("logprobs")):
            return "the number of log-probabilities is missing or out of range"
        return ""

    def _cancel(self, router: _RouterStream, ids: list[int]) -> None:
        for request in [router.requests.pop(request_id) for request_id in ids if request_id in router.requests]:
            del self._owners[request]
            request.phases.end(len(request.tokens), request.cached or 0)
            if preparing := self._preparing.pop(request, None):
                preparing.cancel()
            self._thread.post(partial(self._scheduler.remove, request))

    def deliver(self, results: list[Result]) -> None:
        """Takes a step's results, on the event loop."""
        if corrupted := sum(result.finish_reason == "corrupted" for result in results):
            log.error("ended %d of a step's requests, as %s", corrupted, _CORRUPTED)
        for request, token, finish_reason, scores in results:
            if (owner := self._owners.get(request)) is None:  # cancelled meanwhile
                continue
            router, request_id = owner
            output = pb.Output(
                id=request_id, token=token, end=_FINISH_REASONS[finish_reason], cached_tokens=request.cached or 0
            )
            if request.processors and token is not None and not finish_reason:
                self._lookahead.follow(request.processors, token)
            phases = request.phases
            if token is not None and not phases.prefilled:
                phases.end_prefill(output.cached_tokens)
                output.queue_seconds = phases.started - phases.queued
            if scores:
                output.scores.MergeFrom(pb.Scores(**scores._asdict()))
            if finish_reason == "invalid" and request.processors:
                output.error = request.processors.error
            elif finish_reason == "failed":
                output.error = f"an FFN worker failed {MAX_ATTEMPTS} times in a row during one step of this request"
            elif finish_reason == "corrupted":
                output.error = _CORRUPTED
            router.outputs.append(output)
            if finish_reason:
                del self._owners[request], router.requests[request_id]
                phases.end(len(request.tokens), output.cached_tokens, finish_reason if output.error else "")
        self.changes.notify()

    async def drain(self) -> None:
        """Having no request is not enough, since one may be on its way."""
        self._draining = True
        self.changes.notify()
        while self._routers:
            await self.changes.wait()
