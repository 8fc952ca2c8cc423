"""The bodies of OpenAI's requests."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator

from afmesh.router.frontend import Chat, Prompt
from afmesh.router.params import SamplingParams, Strict, naming_the_parameter
from afmesh.runtime.errors import InvalidRequest

# Parameters of OpenAI's or vLLM's that afmesh cannot honour, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "use_beam_search": (False,),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
    "truncate_prompt_tokens": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "modalities": (["text"],),
    "audio": (),
}


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAiRequest(SamplingParams):
    default_max_tokens: ClassVar[int | None] = None

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        with naming_the_parameter():
            request = cls.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        for name, value in (request.model_extra or {}).items():
            asks = (
                value is not False if name == "logprobs" else name in _UNSUPPORTED and value not in _UNSUPPORTED[name]
            )
            if asks and value is not None:
                raise InvalidRequest(f"{name} is not supported", param=name, code="unsupported_parameter")
        return request

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError


class CompletionRequest(OpenAiRequest):
    default_max_tokens: ClassVar[int | None] = 16

    prompt: Any = Field(description="A string, a list of token ids, or a list of either.")

    def prompts(self) -> list[Prompt]:
        def is_one(item: Any) -> bool:
            return isinstance(item, str) or (isinstance(item, list) and all(type(token) is int for token in item))

        if is_one(self.prompt):
            return [self.prompt]
        if isinstance(self.prompt, list) and all(map(is_one, self.prompt)):
            return self.prompt
        raise InvalidRequest("prompt must be a string, a list of token ids, or a list of either", param="prompt")


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise ValueError('this model takes only parts of the form {"type": "text", "text": "..."}')
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, Any]:
        given = {name: value for name, value in (self.model_extra or {}).items() if value is not None}
        return given | {"role": "system" if self.role == "developer" else self.role, "content": self.content or ""}


class ChatRequest(OpenAiRequest):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)

    def model_post_init(self, context: Any) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    def prompts(self) -> list[Prompt]:
        return [Chat([message.for_template() for message in self.messages])]
