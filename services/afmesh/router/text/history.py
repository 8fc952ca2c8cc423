"""Fits a conversation, whichever model or client made it, to what one chat template can show."""

import hashlib
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from afmesh.router.internal.chat import THOUGHT_KEYS
from afmesh.router.internal.validation import Json
from afmesh.router.text.arguments import dumps
from afmesh.router.text.markup import CallFormat

_USER = {"role": "user", "content": "Ask."}
_MARK = "afmesh_probe"
_TEXT, _THOUGHT, _RESULT = "afmesh_text", "afmesh_thought", "afmesh_result"


class History:
    """Learns what the template does with each kind of message by trying it. `render` raises what the template does."""

    def __init__(self, source: str, form: CallFormat, render: Callable[[list[Json], list[Json] | None], str]) -> None:
        self._form = form
        self._render = render
        self._ignores_calls = "tool_calls" not in source
        self._wants_text_arguments = "['arguments'] +" in source  # as DeepSeek's do
        # Ways to say that calls have no content. The first is what transformers makes of a null.
        ways: list[Json] = [{}, {"content": None}, {"content": ""}]
        prompts, nones = [self._try_calls(way, 1) for way in ways], self._try([_USER]).count("None")
        shown = [way for way, text in zip(ways, prompts, strict=True) if _MARK in text and text.count("None") <= nones]
        self._null = next(iter(shown), ways[-1])
        self._empty = ways[-1] if ways[-1] in shown else self._null
        beside = self._try_calls({"content": _TEXT}, 1)
        # Gemma's shows the text after the results, and then ends the turn that the model should go on with.
        self._text_goes_apart = bool(shown) and (_MARK not in beside or 0 <= beside.find(_RESULT) < beside.find(_TEXT))
        both = {"content": _TEXT} | dict.fromkeys(THOUGHT_KEYS, _THOUGHT)
        self._text_joins_thought = bool(beside) and not self._try_calls(both, 1)
        self._shows_lone_thought = _THOUGHT in self._try([_USER, {"role": "assistant"} | both])
        self._takes_one_call = bool(shown) and f"{_MARK}1" not in self._try_calls(self._null, 2)
        terse = {"name": _MARK, "parameters": {"type": "object", "properties": {"a": {"enum": [1], "default": 1}}}}
        tool = {"type": "function", "function": terse}
        self._wants_wordy_tools = not self._try([_USER], [tool]) and bool(self._try([_USER], [_wordy(tool)]))
        hides_ids = bool(beside) and self._id({"function": {"name": f"{_MARK}0"}}, 0) not in beside
        self._pairs_by_order = hides_ids or "tool_call_id" not in source
        system = {"role": "system", "content": "Rule."}
        late = self._try([system, _USER, {"role": "assistant", "content": "Text."}, system | {"content": _MARK}, _USER])
        self._takes_one_system = "Rule." in self._try([system, _USER]) and _MARK not in late

    def _try(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        try:
            return self._render(messages, tools)
        except Exception:  # a template is a program, and may raise anything
            return ""

    def _try_calls(self, content: Json, count: int) -> str:
        calls = [{"type": "function", "function": {"name": f"{_MARK}{i}", "arguments": {"a": 1}}} for i in range(count)]
        turn: list[Json] = [
            {"role": "assistant", "tool_calls": calls} | content,
            *[{"role": "tool", "content": _RESULT}] * count,
        ]
        return self._try([_USER, *map(self._spell_arguments, self._with_ids(turn))])

    def fit(self, messages: list[Json]) -> list[Json]:
        messages = list(self._with_ids(messages))
        if self._takes_one_system:
            messages = _one_system_message(messages)
        if self._pairs_by_order:
            messages = list(_results_in_order(messages))
        if self._takes_one_call:
            messages = list(_one_call_a_message(messages))
        return [fitted for message in messages for fitted in self._fit_content(message)]

    def fit_tools(self, tools: list[Json]) -> list[Json]:
        return list(map(_wordy, tools)) if self._wants_wordy_tools else tools

    def _with_ids(self, messages: list[Json]) -> Iterator[Json]:
        """Gives calls the ids that the template needs, and each result its call's. One with no id answers the next."""
        numbers, renamed, unanswered = itertools.count(), dict[str, str](), deque[str]()
        for message in messages:
            if calls := message.get("tool_calls"):
                ids = [self._id(call, next(numbers)) for call in calls]
                renamed |= {call["id"]: new for call, new in zip(calls, ids, strict=True) if call.get("id")}
                unanswered = deque(ids)
                message = message | {"tool_calls": [call | {"id": new} for call, new in zip(calls, ids, strict=True)]}
            elif message["role"] == "tool":
                following = unanswered.popleft() if unanswered else None
                if own := renamed.get(given, given) if (given := message.get("tool_call_id")) else following:
                    message = message | {"tool_call_id": own}
            yield message

    def _id(self, call: Json, number: int) -> str:
        given: str = call.get("id") or f"call_{number}"
        if self._form.ids == "named":
            return f"functions.{call['function']['name']}:{number}"
        if self._form.ids == "short" and not re.fullmatch("[A-Za-z0-9]{9}", given):
            return hashlib.blake2b(given.encode()).hexdigest()[:9]
        return given

    def _fit_content(self, message: Json) -> list[Json]:
        text = message["content"] or ""
        if not message.get("tool_calls"):
            return [message | {"content": text}]
        if self._ignores_calls:
            return [message | {"content": text + self._written(message["tool_calls"])}]
        calls = {key: value for key, value in self._spell_arguments(message).items() if key != "content"}
        if not text:
            return [calls | (self._null if message["content"] is None else self._empty)]
        if self._text_goes_apart:
            thought = {key: calls.pop(key) for key in THOUGHT_KEYS if key in calls and self._shows_lone_thought}
            return [{"role": "assistant", "content": text} | thought, calls | self._null]
        if self._text_joins_thought and "reasoning" in calls:
            return [calls | self._null | dict.fromkeys(THOUGHT_KEYS, f"{calls['reasoning']}\n\n{text}")]
        return [calls | {"content": text}]

    def _spell_arguments(self, message: Json) -> Json:
        if not self._wants_text_arguments or not message.get("tool_calls"):
            return message
        calls = [
            call | {"function": call["function"] | {"arguments": dumps(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
        return message | {"tool_calls": calls}

    def _written(self, tool_calls: list[Json]) -> str:
        """Earlier calls as the model would have written them."""
        form, functions = self._form, [call["function"] for call in tool_calls]
        calls = [dumps({"name": function["name"], form.arguments_key: function["arguments"]}) for function in functions]
        opener = "".join(form.openers[:1])
        text = form.separator.join(f"{opener}\n{call}\n{form.closer}" if form.closer else call for call in calls)
        return f"{opener}[{text}]" if form.listed else text


def _wordy(tool: Json) -> Json:
    """gpt-oss's template joins a description, and a default beside alternatives, to text as if they were text."""
    function = tool["function"] | {"description": tool["function"].get("description", "")}
    if isinstance(properties := function.get("parameters", {}).get("properties"), dict):
        properties = {key: _with_text_default(schema) for key, schema in properties.items()}
        function["parameters"] = function["parameters"] | {"properties": properties}
    return tool | {"function": function}


def _with_text_default(schema: Any) -> Any:
    if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": dumps(schema["default"])} if schema.keys() & {"enum", "oneOf"} else schema


def _one_system_message(messages: list[Json]) -> list[Json]:
    texts = [message["content"] or "" for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others] if texts else others


def _results_in_order(messages: list[Json]) -> Iterator[Json]:
    """That of their calls. Agents send them as they finish."""
    places: dict[str, int] = {}
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            yield from sorted(run, key=lambda result: places.get(result.get("tool_call_id", ""), len(places)))
            continue
        for message in run:
            places = {call["id"]: place for place, call in enumerate(message.get("tool_calls") or [])}
            yield message


def _one_call_a_message(messages: list[Json]) -> Iterator[Json]:
    """Each call is followed by its own result."""
    later: dict[str, Json] = {}  # the last message's calls that are not yet shown, by id
    for message in messages:
        if message["role"] != "tool":
            yield from later.values()
            later = {}
        if len(calls := message.get("tool_calls") or []) > 1:
            later = {call["id"]: {"role": "assistant", "content": None, "tool_calls": [call]} for call in calls}
            later[calls[0]["id"]] = message | {"tool_calls": calls[:1]}
            continue
        if (call := later.pop(message.get("tool_call_id", ""), None)) is not None:
            yield call
        yield message
    yield from later.values()
