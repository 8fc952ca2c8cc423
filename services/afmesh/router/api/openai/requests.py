"""The bodies of OpenAI's requests with vLLM's additions, and the internal request that each makes."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, WithJsonSchema, field_validator, model_validator

from afmesh.router.internal.chat import (
    MAX_MESSAGES,
    MAX_TOOLS,
    AllowedTools,
    Chat,
    Message,
    NamedTool,
    ReasoningEffort,
    Tool,
)
from afmesh.router.internal.params import Choices, SamplingParams, StructuredOutputs
from afmesh.router.internal.request import MAX_TOKENIZED, MAX_TOTAL_CHOICES, Prompt, Request
from afmesh.router.internal.validation import JsonObject, StrictModel
from afmesh.router.server.bodies import Body
from afmesh.runtime.errors import InvalidRequest
from afmesh.spec.sizes import TOP_LOGPROBS

# Parameters of OpenAI's or vLLM's that afmesh cannot honour, with the values that ask for nothing.
# A route that can honour one declares it as a field.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "top_logprobs": (0,),
    "suffix": ("",),
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "guided_grammar": (),
    "guided_whitespace_pattern": (),
    "structural_tag": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "documents": ([],),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "reasoning_effort": (),
    "return_tokens_as_token_ids": (False,),
    "truncation_side": ("left",),
    "prompt_embeds": (),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}
_IDS = {"type": "array", "items": {"type": "integer", "minimum": 0}}
_ONE_PROMPT = [{"type": "string"}, _IDS]


class OpenAiBody(Body):
    @classmethod
    def check(cls, values: Any) -> Self:
        request = super().check(values)
        for name, harmless in _UNSUPPORTED.items():
            if (request.model_extra or {}).get(name) not in (None, *harmless):
                raise InvalidRequest(f"{name} is not supported", param=name, code="unsupported_parameter")
        return request


class NamedSchema(StrictModel):
    name: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("json_schema is missing")
        return self


class StreamOptions(StrictModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAiRequest(SamplingParams, OpenAiBody):
    default_max_tokens: ClassVar[int | None] = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def num_logprobs(self) -> int | None:
        """As `Request.logprobs`."""
        raise NotImplementedError

    def to_request(self) -> Request:
        prompts = self.prompts()
        param, structured = self._structured_outputs()
        return Request(
            model=self.model,
            prompts=prompts,
            params=SamplingParams.model_construct(
                **{name: getattr(self, name) for name in SamplingParams.model_fields}
            ),
            default_max_tokens=self.default_max_tokens,
            logprobs=self.num_logprobs(),
            structured_outputs=structured,
            structured_outputs_param=param,
            stream=bool(self.stream),
        )

    def _structured_outputs(self) -> tuple[str, StructuredOutputs | None]:
        """Five parameters can constrain the answer. Returns the one that does, and what it asks."""
        asked: dict[str, StructuredOutputs] = {}
        if (form := self.response_format) and form.type != "text":
            named = form.json_schema if form.type == "json_schema" else None
            asked["response_format"] = StructuredOutputs.check(
                {"json": named.schema_, "strict": named.strict} if named else {"json_object": True}
            )
        if self.structured_outputs:
            asked["structured_outputs"] = self.structured_outputs
        for kind in ("json", "regex", "choice"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                asked[f"guided_{kind}"] = StructuredOutputs.check({kind: value})
        if len(asked) > 1:
            first, second, *_ = asked
            raise InvalidRequest(f"{first} and {second} cannot be combined", param=second)
        return next(iter(asked.items()), ("", None))


class CompletionRequest(OpenAiRequest):
    default_max_tokens: ClassVar[int | None] = 16
    lists_tokens: ClassVar[bool] = True

    prompt: Annotated[
        Any, WithJsonSchema({"anyOf": [*_ONE_PROMPT, {"type": "array", "items": {"anyOf": _ONE_PROMPT}}]})
    ] = Field(description="A string, a list of token ids, or a list of either.")
    logprobs: int | None = Field(None, ge=0, le=TOP_LOGPROBS)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, value: Any) -> Any:
        return None if value is False else value

    def num_logprobs(self) -> int | None:
        return self.logprobs

    def prompts(self) -> list[Prompt]:
        def is_one(item: Any) -> bool:
            return isinstance(item, str) or (isinstance(item, list) and set(map(type, item)) <= {int})

        if is_one(self.prompt):
            return [self.prompt]
        # Prompts past the limit need no look, as the frontend refuses so many.
        if isinstance(self.prompt, list) and all(map(is_one, self.prompt[:MAX_TOTAL_CHOICES])):
            return self.prompt
        raise InvalidRequest("prompt must be a string, a list of token ids, or a list of either", param="prompt")


class Conversation(StrictModel):
    """What the chat template reads besides the messages."""

    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)
    chat_template_kwargs: JsonObject | None = None
    reasoning_effort: ReasoningEffort | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = Field(None, description="Default: unless the final message is continued.")

    def chat(self, messages: list[Message], tool_choice: Any = None, parallel_tool_calls: bool | None = None) -> Chat:
        return Chat(
            messages=messages,
            tools=self.tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
        )


class ChatRequest(OpenAiRequest, Conversation):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**63)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=TOP_LOGPROBS)
    tool_choice: Annotated[
        Any, WithJsonSchema({"anyOf": [{"enum": ["none", "auto", "required", None]}, {"type": "object"}]})
    ] = Field(None, description='A word, or an object whose type is "function" or "allowed_tools".')
    parallel_tool_calls: bool | None = None
    echo: Literal[False] | None = None

    @classmethod
    def check(cls, values: Any) -> Self:
        if isinstance(values, dict) and values.get("echo") is True:
            raise InvalidRequest("echo is not supported in a chat", param="echo", code="unsupported_parameter")
        return super().check(values)

    def model_post_init(self, context: Any) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    def num_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", param="top_logprobs")
        return self.top_logprobs or 0 if self.logprobs else None

    def prompts(self) -> list[Prompt]:
        return [self.chat(self.messages, _tool_choice(self.tool_choice), self.parallel_tool_calls)]


def _tool_choice(given: Any) -> Any:
    """What has no known shape is left for `Chat` to refuse."""
    match given:
        case {"function": {"name": str(name)}}:
            return NamedTool(name)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}} if len(tools) <= MAX_TOOLS:
            named = list(map(_tool_choice, tools))
            if all(isinstance(tool, NamedTool) for tool in named):
                return AllowedTools(tuple(tool.name for tool in named), mode == "required")
    return given


class TokenizeRequest(OpenAiBody, Conversation):
    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool | None = Field(None, description="Default: true for a prompt, false for messages.")

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("exactly one of prompt and messages must be set")
        return self

    def input(self) -> str | Chat:
        return self.chat(self.messages) if self.messages else self.prompt or ""


class DetokenizeRequest(OpenAiBody):
    lists_tokens: ClassVar[bool] = True

    tokens: list[int] = Field(max_length=MAX_TOKENIZED, fail_fast=True)
