"""The Python API's values, to gRPC's messages and back."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from afmesh.local.values import CompletionOutput, RequestOutput, SamplingParams
from afmesh.v1 import inference_pb2 as pb

Json = Mapping[str, Any]
Prompt = str | Sequence[int] | Json


@contextlib.contextmanager
def naming(what: str) -> Iterator[None]:
    """For a value that no message can carry: protobuf's errors do not say which it was."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{what}: {error} is missing") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{what}: {error}") from None


def prompt_request(prompt: Prompt) -> pb.GenerateRequest:
    if isinstance(prompt, str):
        return pb.GenerateRequest(text=prompt)
    if not isinstance(prompt, Mapping):
        return pb.GenerateRequest(token_ids=pb.TokenIds(ids=prompt))
    given = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if given is None or prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
        raise ValueError(f"a prompt has prompt or prompt_token_ids, and may have cache_salt; this has {list(prompt)}")
    request = prompt_request(given)
    if (salt := prompt.get("cache_salt")) is not None:
        request.sampling.cache_salt = salt
    return request


def shared_by_chats(tools: Sequence[Json], choice: str | Json | None, kwargs: Json | None, **rest: Any) -> pb.Messages:
    shared = pb.Messages(tools=map(_tool, tools), chat_template_kwargs=_json(kwargs), **rest)
    match choice:
        case None:
            pass
        case str(word):
            shared.tool_choice = word
        case {"function": {"name": str(name)}}:
            shared.tool_name = name
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": allowed}}:
            names = [tool["function"]["name"] for tool in allowed]
            shared.allowed_tools.CopyFrom(pb.AllowedTools(names=names, required=mode == "required"))
        case _:
            raise ValueError('tool_choice must be a word, or a dictionary whose type is "function" or "allowed_tools"')
    return shared


def chat_request(shared: pb.Messages, conversation: Sequence[Json]) -> pb.GenerateRequest:
    request = pb.GenerateRequest(messages=shared)
    request.messages.messages.extend(map(_message, conversation))
    return request


def _json(value: Any) -> str:
    return value or "" if value is None or isinstance(value, str) else json.dumps(value)


def sampling(params: SamplingParams) -> pb.SamplingParams:
    given = dict(vars(params))
    if isinstance(params.stop, str):
        given["stop"] = [params.stop]
    if isinstance(params.bad_words, str):
        raise ValueError("bad_words must be a list of strings")
    if params.allowed_token_ids is not None and not len(params.allowed_token_ids):  # it would arrive as unset
        raise ValueError("allowed_token_ids is empty")
    message = pb.SamplingParams()
    for name, value in given.items():
        if value is not None:
            with naming(name):
                field = {name: value}
                if name == "structured_outputs":
                    field[name] = {**value, "json": _json(value.get("json")) or None}
                message.MergeFrom(pb.SamplingParams(**field))
    return message


def _tool(tool: Json) -> pb.Tool:
    return pb.Tool(**{**tool["function"], "parameters": _json(tool["function"].get("parameters"))})


def _part(part: Json) -> pb.Part:
    match part:
        case {"type": "text", "text": str(text)}:
            return pb.Part(text=text)
        case {"type": "image_url", "image_url": {"url": str(url), **rest}} if rest.get("detail") != "low":
            return pb.Part(image_url=url)
    raise ValueError('a part must be a text, or an image_url whose detail is not "low"')


def _message(message: Json) -> pb.Message:
    content = message.get("content")
    body: Json = {"parts": list(map(_part, content))} if isinstance(content, list) else {"content": content or ""}
    calls = [
        pb.ToolCall(
            id=call.get("id"), name=call["function"]["name"], arguments=_json(call["function"].get("arguments"))
        )
        for call in message.get("tool_calls") or ()
    ]
    rest: Json = {name: message.get(name) or "" for name in ("role", "tool_call_id")}
    return pb.Message(
        tool_calls=calls, reasoning=message.get("reasoning") or message.get("reasoning_content") or "", **body, **rest
    )


def _logprobs(token: int, own: pb.Logprob) -> dict[int, float]:
    return {token: own.logprob, **dict(zip(own.top_token_ids, own.top_logprobs, strict=True))}


def collect(request: pb.GenerateRequest, responses: Iterable[pb.GenerateResponse]) -> RequestOutput:
    scored = request.sampling.HasField("logprobs")
    result = RequestOutput(request.text or None, [], [])
    choices = result.outputs
    for response in responses:
        result.prompt_token_ids += response.prompt_token_ids
        if response.prompt_token_ids and request.sampling.HasField("prompt_logprobs"):
            result.prompt_logprobs = [None, *map(_logprobs, response.prompt_token_ids[1:], response.prompt_logprobs)]
        result.num_cached_tokens = response.usage.cached_tokens
        choices += [
            CompletionOutput(i, logprobs=[] if scored else None) for i in range(len(choices), response.index + 1)
        ]
        choice = choices[response.index]
        choice.text += response.text
        choice.reasoning += response.reasoning
        choice.token_ids += response.token_ids
        choice.finish_reason = pb.FinishReason.Name(response.finish_reason).removeprefix("FINISH_REASON_").lower()
        if choice.logprobs is not None:
            choice.logprobs += map(_logprobs, response.token_ids, response.logprobs)
        for call in response.tool_calls:
            if call.id:
                function = {"name": call.name, "arguments": ""}
                choice.tool_calls.append({"id": call.id, "type": "function", "function": function})
            choice.tool_calls[call.index]["function"]["arguments"] += call.arguments
    return result
