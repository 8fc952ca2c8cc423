"""The chat template: it turns a conversation into a prompt, and tells how the model marks up its reply."""

import inspect
import logging
import re
from typing import Any

from jinja2 import TemplateSyntaxError

from afmesh.router.internal.chat import CallableTools, Chat
from afmesh.router.internal.validation import Json
from afmesh.router.text.formats import format_of
from afmesh.router.text.history import History
from afmesh.router.text.markup import PLAIN_JSON, Markup, Reasoning, Thought
from afmesh.runtime.errors import InvalidRequest, StartupError
from afmesh.spec.vocabulary import read_template

log = logging.getLogger(__name__)

_SWITCHES = ("enable_thinking", "thinking")


class ChatTemplate:
    def __init__(self, tokenizer: Any, given: str | None, pictures: bool = False) -> None:
        """`tokenizer` is transformers', and `given` is `--chat-template`. `pictures`: the model takes them."""
        self._tokenizer = tokenizer
        if given is not None:
            tokenizer.chat_template = read_template(given)
            self._check_syntax()
        own = tokenizer.chat_template or ""
        self._source: str = "".join(own.values()) if isinstance(own, dict) else own
        self._format = format_of(self._source)
        self._reasons = self._format.thought.closer in self._source
        self.turn_ends = self._format.turn_ends
        self._shows_tools = bool(re.search(r"\btools\b", self._source))
        self._shows_pictures = pictures and "image" in self._source
        self._wants_parts = self._shows_pictures and not self._shows_plain_text()
        self._history = History(self._source, self._format, self._apply)
        # These would be taken as arguments of the renderer. One of them replaces the template itself.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"} - {"documents"}
        marks = "yes" if self._reasons else "no"
        log.info("chat template: tool-call format: %s; marks reasoning: %s", self._format.name, marks)

    def _apply(self, messages: list[Json], tools: list[Any] | None = None, **variables: Any) -> str:
        tokenizer = self._tokenizer
        messages = [_in_parts(message, self._wants_parts) for message in messages]
        if all(message.get("content", "") is not None for message in messages):
            return str(tokenizer.apply_chat_template(messages, tools, tokenize=False, **variables))
        # This template needs a real null, which newer versions of that method drop.
        from transformers.utils.chat_template_utils import render_jinja_template

        source, variables = tokenizer.get_chat_template(None, tools), tokenizer.special_tokens_map | variables
        return str(render_jinja_template([messages], tools, chat_template=source, **variables)[0][0])

    def _shows_plain_text(self) -> bool:
        try:
            return "Ask." in self._tokenizer.apply_chat_template([{"role": "user", "content": "Ask."}], tokenize=False)
        except Exception:  # a template is a program, and may raise anything
            return False

    def _check_syntax(self) -> None:
        try:
            self._tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        except TemplateSyntaxError as error:
            raise StartupError(f"--chat-template, line {error.lineno}: {error.message}") from None
        except Exception as error:  # it compiles, and may only want other messages
            log.warning("--chat-template refuses a lone user message: %s", error)

    def render(self, chat: Chat) -> str:
        if not self._source:
            message = "this model has no chat template: use a plain prompt, or start the server with --chat-template"
            raise InvalidRequest(message, param="messages")
        kwargs = _variables(chat, self._format.thought)
        if taken := self._reserved & kwargs.keys():
            raise InvalidRequest(f"chat_template_kwargs cannot set {min(taken)}", param="chat_template_kwargs")
        messages = self._history.fit([message.for_template() for message in chat.messages])
        tools = self._history.fit_tools(chat.tools_for_template())
        if chat.pictures and not self._shows_pictures:
            raise InvalidRequest("the chat template has no place for pictures", param="messages")
        continued = bool(chat.continue_final_message)
        prompted = not continued if chat.add_generation_prompt is None else chat.add_generation_prompt
        try:
            text = self._apply(
                messages, tools or None, add_generation_prompt=prompted, continue_final_message=continued, **kwargs
            )
            text.encode()
        except Exception as error:  # a template is a program, and may raise anything at messages it does not expect
            cause = str(error)[:500].encode(errors="replace").decode()
            raise InvalidRequest(f"the chat template refused these messages: {cause}", param="messages") from None
        switched_off = prompted and any(kwargs.get(name) is False for name in _SWITCHES)
        return self._without_thought(text) if switched_off else text

    def _without_thought(self, prompt: str) -> str:
        """A model that always thinks is shown a thought that is already over."""
        thought = self._format.thought
        if not thought.empty or self._reasoning(prompt) == "none":
            return prompt
        return (prompt.rpartition(thought.opener)[0] if self._reasoning(prompt) == "open" else prompt) + thought.empty

    def markup(self, tools: CallableTools, prompt: str, begun: str = "") -> Markup:
        """`begun` is the message that the reply continues."""
        if tools.functions and not tools.required and (self._format is PLAIN_JSON or not self._shows_tools):
            raise InvalidRequest(
                'tool_choice "auto" needs a chat template that shows the tools and has a known format for calls: '
                'use "required", name a tool, or start the server with --chat-template',
                param="tool_choice",
            )
        return Markup(self._reasoning(prompt, begun), self._format, tools, continued=bool(begun))

    def _reasoning(self, prompt: str, begun: str = "") -> Reasoning:
        """Only the prompt's end counts, so no marker in an earlier message does."""
        thought, ending = self._format.thought, prompt[-128:].rstrip()
        if not self._reasons or ending.endswith((thought.closer, thought.empty.rstrip() or thought.closer)):
            return "none"
        if begun.strip():
            return "open" if begun.rfind(thought.opener) > begun.rfind(thought.closer) else "none"
        return "open" if ending.endswith(thought.opener + thought.label) else "optional"


def _variables(chat: Chat, thought: Thought) -> Json:
    """A template takes the effort, or a switch by either of its usual names, or neither. The client's own win."""
    given, effort = chat.chat_template_kwargs or {}, chat.reasoning_effort
    if effort is None:
        return given
    switches = {} if given.keys() & _SWITCHES else dict.fromkeys(_SWITCHES, effort != "none")
    return {"reasoning_effort": dict(thought.efforts).get(effort, effort)} | switches | given


def _in_parts(message: Json, text_too: bool) -> Json:
    if (content := message.get("content")) is None or (isinstance(content, str) and not text_too):
        return message
    if isinstance(content, str):
        return message | {"content": [{"type": "text", "text": content}]}
    return message | {"content": [{"type": "image"} if "url" in part else part for part in content]}
