"""The attention worker's gRPC service: routers' requests in, tokens out."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from afmesh.attention.scheduler import MAX_ATTEMPTS, Request, Result, Sampler, Scheduler
from afmesh.runtime.engine_thread import EngineThread
from afmesh.runtime.lifecycle import Changes, first_of
from afmesh.v1 import attention_pb2 as pb
from afmesh.v1.attention_pb2_grpc import AttentionServicer

_ENDS = {None: pb.END_UNSPECIFIED, "stop": pb.END_STOP, "length": pb.END_LENGTH, "failed": pb.END_FAILED}


class _Router:
    """One router's stream."""

    def __init__(self) -> None:
        self.requests: dict[int, Request] = {}
        self.outputs: list[pb.Output] = []


class AttentionService(AttentionServicer):
    def __init__(
        self, thread: EngineThread, scheduler: Scheduler, vocab_size: int, max_length: int, blocked: Callable[[], str]
    ) -> None:
        self._thread = thread
        self._scheduler = scheduler
        self._vocab_size = vocab_size
        self._max_length = max_length
        self._blocked = blocked
        self._owners: dict[Request, tuple[_Router, int]] = {}
        self._unsent = 0
        self.changes = Changes()

    @property
    def idle(self) -> bool:
        return not self._owners and not self._unsent

    async def Serve(self, commands: AsyncIterator[pb.Commands], context: Any) -> None:  # type: ignore[override]
        router = _Router()
        try:
            await first_of(self._read(router, commands), self._write(router, context))
        finally:
            self._cancel(router, list(router.requests))
            self._unsent -= len(router.outputs)
            self.changes.notify()

    async def _read(self, router: _Router, commands: AsyncIterator[pb.Commands]) -> None:
        async for command in commands:
            added = [request for submit in command.submit if (request := self._accept(router, submit))]
            if added:
                self._thread.post(partial(self._scheduler.add, *added))
            self._cancel(router, list(command.cancel))
            self.changes.notify()

    async def _write(self, router: _Router, context: Any) -> None:
        sent = None
        while True:
            status = pb.Status(max_model_len=self._max_length, blocked=self._blocked(), requests=len(self._owners))
            if router.outputs or status != sent:
                count, sent = len(router.outputs), status
                await context.write(pb.Report(outputs=router.outputs, status=status))
                del router.outputs[:count]
                self._unsent -= count
            else:
                await self.changes.wait()

    def _accept(self, router: _Router, submit: pb.Submit) -> Request | None:
        if problem := self._problem(router, submit):
            self._send(router, pb.Output(id=submit.id, end=pb.END_INVALID, error=problem))
            return None
        given = submit.sampler
        seed = given.seed - (given.seed >> 31 << 32)  # the same 32 bits, as the device's signed integer
        request = Request(
            tokens=[*submit.prompt, *submit.output],
            max_length=len(submit.prompt) + submit.max_tokens,
            stop_tokens=frozenset(submit.stop_token_ids),
            sampler=Sampler(given.temperature, given.top_p, given.min_p, min(given.top_k, self._vocab_size), seed),
        )
        router.requests[submit.id] = request
        self._owners[request] = router, submit.id
        return request

    def _problem(self, router: _Router, submit: pb.Submit) -> str:
        """The router has checked all this. It is checked again because a slip would take every stream down."""
        sampler = submit.sampler
        if submit.id in router.requests:
            return "the request's id is in use"
        if not submit.prompt or submit.max_tokens <= len(submit.output):
            return "the request has no prompt, or nothing left to generate"
        if len(submit.prompt) + submit.max_tokens > self._max_length:
            return f"the request does not fit this worker's context of {self._max_length} tokens"
        if max(max(submit.prompt), max(submit.output, default=0)) >= self._vocab_size:
            return f"a token id is not below {self._vocab_size}"
        if not (0 <= sampler.temperature < math.inf and 0 < sampler.top_p <= 1 and 0 <= sampler.min_p <= 1):
            return "a sampling parameter is out of range"
        return ""

    def _cancel(self, router: _Router, ids: list[int]) -> None:
        for request in [router.requests.pop(request_id) for request_id in ids if request_id in router.requests]:
            del self._owners[request]
            self._thread.post(partial(self._scheduler.remove, request))

    def _send(self, router: _Router, output: pb.Output) -> None:
        router.outputs.append(output)
        self._unsent += 1

    def deliver(self, results: list[Result]) -> None:
        """Takes a step's results, on the event loop."""
        for request, token, ending in results:
            if (owner := self._owners.get(request)) is None:  # cancelled meanwhile
                continue
            router, request_id = owner
            output = pb.Output(id=request_id, token=token, end=_ENDS[ending], cached_tokens=request.cached or 0)
            if ending == "failed":
                output.error = f"an FFN worker failed {MAX_ATTEMPTS} times in a row during one step of this request"
            self._send(router, output)
            if ending:
                del self._owners[request], router.requests[request_id]
        self.changes.notify()

    async def drained(self) -> None:
        while not self.idle:
            await asyncio.sleep(0.05)
