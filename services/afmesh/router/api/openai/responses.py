"""A reply in OpenAI's shapes, whole or as a stream of events."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator

from afmesh.router.api.openai.errors import error_body
from afmesh.router.api.openai.logprobs import CompletionLogprobs, chat_logprobs, prompt_logprobs
from afmesh.router.api.openai.requests import ChatRequest, OpenAiRequest
from afmesh.router.internal.events import Delta, Reply, ToolCallDelta
from afmesh.router.internal.validation import Json
from afmesh.router.server.replies import server_sent_event
from afmesh.router.text.tokenizer import Tokenizer
from afmesh.runtime.errors import RequestError

_INLINE_TOKENS = 256  # the logprobs of more are laid out on a thread, so that other streams go on
_DONE = b"data: [DONE]\n\n"


def _call(call: ToolCallDelta, streamed: bool) -> Json:
    """Clients join repeated strings, so only the arguments may come twice."""
    shown: Json = {"index": call.index} if streamed else {}
    if not call.id:
        return shown | {"function": {"arguments": call.arguments}}
    return shown | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _message(delta: Delta, streamed: bool) -> Json:
    message: Json = {"role": "assistant", "content": delta.text} if delta.first else {"content": delta.text}
    if delta.reasoning:
        message["reasoning"] = message["reasoning_content"] = delta.reasoning
    if delta.calls:
        message["tool_calls"] = [_call(call, streamed) for call in delta.calls.values()]
    if not delta.text and (delta.calls or delta.reasoning):
        message["content"] = None
    return message


class OpenAiResponder:
    def __init__(self, request: OpenAiRequest, reply: Reply, model: str, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._scored = request.num_logprobs() is not None
        special = request.skip_special_tokens is False
        self._logprobs = defaultdict[int, CompletionLogprobs](lambda: CompletionLogprobs(tokenizer, special))
        self._request = request
        self._reply = reply
        self._chat = isinstance(request, ChatRequest)
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self.id = f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head: Json = {
            "id": self.id,
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def _usage(self) -> Json:
        usage = self._reply.usage
        details = {"completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens}}
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        } | (details if usage.reasoning_tokens else {})

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {"index": delta.choice, "logprobs": None, "finish_reason": delta.finish_reason}
        if self._chat:
            streamed = bool(self._request.stream)
            choice["delta" if streamed else "message"] = _message(delta, streamed)
        else:
            choice["text"] = delta.text
        if self._scored:
            own = self._logprobs[delta.choice]
            choice["logprobs"] = chat_logprobs(self._tokenizer, delta) if self._chat else own.add(delta)
        if self._request.prompt_logprobs is not None and delta.first and not (self._chat and delta.choice):
            choice["prompt_logprobs"] = prompt_logprobs(self._tokenizer, delta)
        if self._request.return_token_ids:
            choice["token_ids"] = delta.tokens
        return choice

    async def _body(self, deltas: list[Delta]) -> Json:
        if sum(len(delta.logprobs) + len(delta.prompt_logprobs) for delta in deltas) > _INLINE_TOKENS:
            choices: list[Json] = await asyncio.to_thread(list, map(self._choice, deltas))
        else:
            choices = list(map(self._choice, deltas))
        body = self._head | {"choices": choices}
        if self._chat and "prompt_logprobs" in choices[0]:  # a chat's choices share one prompt
            body["prompt_logprobs"] = choices[0].pop("prompt_logprobs")
        return body

    async def whole(self) -> Json:
        return await self._body(await self._reply.whole()) | {"usage": self._usage()}

    async def stream(self) -> AsyncIterator[bytes]:
        options = self._request.stream_options
        async for delta in self._reply.deltas():
            chunk = await self._body([delta])
            if options and options.continuous_usage_stats:
                chunk["usage"] = self._usage()
            yield server_sent_event(chunk)
        if options and options.include_usage:
            yield server_sent_event(self._head | {"choices": [], "usage": self._usage()})
        yield _DONE

    def failure(self, error: RequestError) -> bytes:
        return server_sent_event(error_body(error)) + _DONE
