"""A conversation and its tools, in the shapes that transformers' chat templates read."""

import contextlib
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from afmesh.router.internal.parsing import parse_json
from afmesh.router.internal.validation import Json, JsonObject, StrictModel
from afmesh.runtime.errors import InvalidRequest

MAX_MESSAGES = 16_384
MAX_TOOLS = 512
THOUGHT_KEYS = ("reasoning", "reasoning_content", "thinking")  # a template reads a message's reasoning from one

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class CalledFunction(StrictModel):
    name: str
    arguments: Json = Field(default_factory=dict)

    @field_validator("arguments", mode="before", json_schema_input_type=str | dict[str, Any] | None)
    @classmethod
    def _as_object(cls, value: Any) -> Any:
        """Templates need one. A model once wrote these, and refusing them would end the conversation for good."""
        given = value
        with contextlib.suppress(ValueError):
            while isinstance(value, str):  # some clients encode twice
                value = parse_json(value.strip() or "{}")
        return value if isinstance(value, dict) else {} if value in (None, []) else {"arguments": given}


class ToolCall(StrictModel):
    id: str | None = None
    type: str | None = None
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, call: Any) -> Any:
        match call:
            case {"type": "custom", "custom": {"name": name, "input": text}}:
                return {"id": call.get("id"), "function": {"name": name, "arguments": {"input": text}}}
        return call


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning", "redacted_thinking")


def _thought(part: Json) -> str:
    """Empty if it is encrypted."""
    text = part.get("thinking") or part.get("reasoning") or part.get("text")
    if isinstance(text, list):  # as Mistral's API has it
        return "".join(_part(inner).get("text", "") for inner in text)
    return text if isinstance(text, str) else ""


def _part(part: Any) -> dict[str, str]:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)} | {"refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(url)} as picture}:
            if picture.get("detail") not in (None, "auto", "high"):
                raise ValueError('a picture is always read in full, so its detail must be "auto" or "high"')
            return {"type": "image", "url": url}
    raise ValueError('a part must be {"type": "text", "text": ...} or {"type": "image_url", "image_url": {"url": ...}}')


class Message(StrictModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, str]] | None = None  # a list only if there are pictures
    tool_calls: list[ToolCall] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_other_apis(cls, message: Any) -> Any:
        """OpenAI's older calls of functions, and thoughts among the parts."""
        match message:
            case {"role": "function"}:
                return message | {"role": "tool"}
            case {"role": "assistant", "function_call": dict(function)} if not message.get("tool_calls"):
                return message | {"tool_calls": [{"function": function}], "function_call": None}
            case {"role": "assistant", "content": list(parts)} if any(map(_is_thought, parts)):
                thought = "".join(map(_thought, filter(_is_thought, parts)))
                rest = [part for part in parts if not _is_thought(part)]
                return message | {"content": rest, "reasoning": message.get("reasoning") or thought}
        return message

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, Any]] | None)
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            if not isinstance(content, str | None):
                raise ValueError("must be a string or a list of parts")
            return content
        parts = list(map(_part, content))
        return parts if any("url" in part for part in parts) else "\n".join(part["text"] for part in parts)

    @model_validator(mode="after")
    def _pictures_are_the_users(self) -> Self:
        if isinstance(self.content, list) and (self.role != "user" or self.tool_calls):
            raise ValueError("only a user's message can have pictures")
        return self

    def for_template(self) -> Json:
        """Templates ask whether a key is there, so what is empty is left out."""
        shown = {name: value for name, value in self.model_dump().items() if value}
        if reasoning := self.reasoning or self.reasoning_content:
            shown |= dict.fromkeys(THOUGHT_KEYS, reasoning)
        for call in shown.get("tool_calls", ()):
            call["type"] = "function"
        return shown | {"role": "system" if self.role == "developer" else self.role, "content": self.content}


class Function(StrictModel):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(StrictModel):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(NamedTuple):
    """The choice of one tool, which must be called once."""

    name: str


class AllowedTools(NamedTuple):
    """The choice of some tools. The template still sees all, so the prompt stays in the prefix cache."""

    names: tuple[str, ...]
    required: bool = False


@dataclass(frozen=True)
class CallableTools:
    """The tools that a reply may call: each `Function` as a dictionary, by its name."""

    functions: dict[str, Json] = field(default_factory=dict)
    required: bool = False
    parallel: bool = True
    restricted: bool = False  # whether the template shows others too

    @property
    def constrained(self) -> bool:
        """Whether the calls need a grammar."""
        return self.required or any(self.restricted or tool.get("strict") for tool in self.functions.values())

    def enforces(self, function: Json) -> bool:
        """Whether that grammar holds a function's arguments to its schema."""
        return self.required or bool(function.get("strict"))


class Chat(StrictModel):
    tools: list[Tool] | None = Field(default=None, max_length=MAX_TOOLS, fail_fast=True)
    chat_template_kwargs: JsonObject | None = None
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    # "none", "auto", "required", a `NamedTool` or `AllowedTools`. `callable_tools` refuses anything else.
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued

    @model_validator(mode="after")
    def _one_ending(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise InvalidRequest(message, param="continue_final_message")
        return self

    @property
    def pictures(self) -> list[tuple[str, str]]:
        """The parameter that holds each, and its URL."""
        return [
            (f"messages[{index}].content", part["url"])
            for index, message in enumerate(self.messages)
            if isinstance(message.content, list)
            for part in message.content
            if "url" in part
        ]

    @property
    def begun(self) -> str:
        """The text that the reply continues."""
        content = self.messages[-1].content
        return content if self.continue_final_message and isinstance(content, str) else ""

    def tools_for_template(self) -> list[Json]:
        """`strict` is the server's business: the model gets the same prompt with it and without."""
        tools = [] if self.tool_choice == "none" else self.tools or []
        return [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools]

    def callable_tools(self) -> CallableTools:
        functions = {tool.function.name: tool.function.model_dump() for tool in self.tools or []}
        if len(functions) < len(self.tools or []):
            raise InvalidRequest("two of the tools have the same name", param="tools")
        parallel = self.parallel_tool_calls is not False
        match self.tool_choice:
            case "none":
                return CallableTools()
            case None | "auto":
                return CallableTools(functions, required=False, parallel=parallel)
            case "required" if functions:
                return CallableTools(functions, required=True, parallel=parallel)
            case NamedTool(name) if name in functions:
                return CallableTools({name: functions[name]}, required=True, parallel=False)
            case AllowedTools(names, required) if functions.keys() >= set(names) and (names or not required):
                allowed = {name: functions[name] for name in names}
                return CallableTools(allowed, required, parallel, restricted=len(allowed) < len(functions))
        message = 'tool_choice must be "none" or "auto", or with tools "required", or name functions that are in tools'
        raise InvalidRequest(message, param="tool_choice")
