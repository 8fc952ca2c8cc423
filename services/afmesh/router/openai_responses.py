"""A generation's deltas in OpenAI's shapes, whole or as a stream of events."""

import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from afmesh.router.generation import Delta, Generation
from afmesh.router.openai_requests import ChatRequest, OpenAiRequest
from afmesh.runtime import errors

Json = dict[str, Any]

_STATUSES: dict[type[errors.RequestError], tuple[int, str]] = {
    errors.InvalidRequest: (400, "invalid_request_error"),
    errors.Unauthorized: (401, "authentication_error"),
    errors.UnknownModel: (404, "invalid_request_error"),
    errors.TooLarge: (413, "invalid_request_error"),
    errors.Overloaded: (429, "rate_limit_error"),
    errors.Unavailable: (503, "server_error"),
}


def error_body(error: errors.RequestError) -> tuple[int, Json]:
    status, kind = _STATUSES[type(error)]
    return status, {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class Responder:
    def __init__(self, request: OpenAiRequest, generation: Generation, model: str) -> None:
        self._request = request
        self._generation = generation
        self._chat = isinstance(request, ChatRequest)
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def _usage(self) -> Json:
        generation = self._generation
        return {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.completion_tokens,
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }

    def _choice(self, delta: Delta, first: bool) -> Json:
        choice: Json = {"index": delta.choice, "logprobs": None, "finish_reason": delta.finish_reason}
        if self._chat:
            message = {"role": "assistant", "content": delta.text} if first else {"content": delta.text}
            choice["delta" if self._request.stream else "message"] = message
        else:
            choice["text"] = delta.text
        if self._request.return_token_ids:
            choice["token_ids"] = delta.tokens
        return choice

    async def whole(self) -> Json:
        parts: list[list[Delta]] = [[] for _ in self._generation.choices]
        async for delta in self._generation.deltas():
            parts[delta.choice].append(delta)
        joined = [
            own[-1]._replace(text="".join(d.text for d in own), tokens=[token for d in own for token in d.tokens])
            for own in parts
        ]
        return self._head | {"choices": [self._choice(delta, True) for delta in joined], "usage": self._usage()}

    async def events(self) -> AsyncIterator[Json]:
        """A failure is an event too: clients take a stream that merely ends for a complete one."""
        options = self._request.stream_options
        begun: set[int] = set()
        try:
            async for delta in self._generation.deltas():
                event = self._head | {"choices": [self._choice(delta, delta.choice not in begun)]}
                begun.add(delta.choice)
                yield event | {"usage": self._usage()} if options and options.continuous_usage_stats else event
        except errors.RequestError as error:
            yield error_body(error)[1]
            return
        if options and options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}
