"""The ways in which a reply can mark up its reasoning and tool calls. `formats.py` has each family's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from afmesh.router.internal.chat import CallableTools

Reasoning = Literal["none", "optional", "open"]  # open: the prompt has begun a thought
ARGUMENT_KEYS = ("arguments", "parameters")
JSON_START = '{"name"'


class Thought(NamedTuple):
    """How a family marks its reasoning."""

    opener: str = "<think>"
    closer: str = "</think>"
    label: str = ""  # a word after the opener, which is no part of the reasoning
    unasked: bool = False  # whether the model may write a thought, mostly an empty one, with thinking switched off
    empty: str = ""  # ends the prompt to switch thinking off, if the family's template has no switch
    efforts: tuple[tuple[str, str], ...] = ()  # those that the model does not know, each with the nearest that it does


class Tags(NamedTuple):
    """How a family writes each argument in a tag of its own, with no quotes around a string."""

    opener: str
    before_key: str
    after_key: str
    closer: str
    call_end: str
    padding: str = ""  # on either side of the value
    value_opener: str = ""  # if the value has a tag of its own, after the key's
    string_flag: str = ""  # an attribute after the key, which is "true" for a string and "false" for JSON


class Channels(NamedTuple):
    """The markers of a reply that is a row of messages, each with a header that names its channel and recipient."""

    start: str
    channel: str
    content_type: str
    body: str
    ends: tuple[str, ...]  # the first is the one after which the reply goes on


QWEN_TAGS = Tags("<parameter", "=", ">", "</parameter>", "</function>", "\n")


@dataclass(frozen=True)
class CallFormat:
    """How a family writes tool calls. Unless a field says otherwise, each is a JSON object, or Qwen3-Coder's tags."""

    name: str
    openers: tuple[str, ...] = ()  # the first is canonical. With none, calls can only begin a reply
    closer: str = ""
    listed: bool = False  # whether all calls share one opener, in a JSON list
    separator: str = ", "
    arguments_key: str = "arguments"
    # What comes before a call's name, before its arguments, and after them. All calls share an opener and a closer.
    call_markers: tuple[str, ...] = ()
    before_name: str | None = None  # or a call is the opener, this, the bare name, the arguments and the closer
    channels: Channels | None = None  # or a call is a message to its function
    tags: Tags | None = None  # None: the arguments are an object
    quote: str = ""  # on either side of a string in that object, which then has no escapes, and bare keys
    # What the template needs of a call's id: nine letters and digits, or `functions.NAME:INDEX` in place of its name.
    ids: Literal["any", "short", "named"] = "any"
    thought: Thought = Thought()
    turn_ends: tuple[str, ...] = ()  # tokens that end a reply, which a folder's configs do not always list

    @property
    def closers(self) -> list[str]:
        """Its own, and those that a model makes up to match an opener."""
        made_up = [f"</{opener[1:]}" for opener in self.openers if re.fullmatch(r"<\w+>", opener)]
        return list(filter(None, dict.fromkeys([self.closer, *made_up])))

    @property
    def call_start(self) -> str:
        """As much of the first of `call_markers` as shows that a call begins."""
        return split_markers(self.call_markers[0])[0].removesuffix('"')


PLAIN_JSON = CallFormat("none", listed=True)  # for models that know no tools, whose calls a grammar forces


def split_markers(text: str) -> list[str]:
    """Cuts text around the barred markers in it, each of which is a token of its own."""
    return [piece for piece in re.split(r"(<[|\uff5c][^>\s]+>)", text) if piece]


@dataclass(frozen=True)
class Markup:
    """What a reply may hold besides its answer."""

    reasoning: Reasoning = "none"
    format: CallFormat = PLAIN_JSON
    tools: CallableTools = CallableTools()
    formatted: bool = False  # whether the answer is structured, and so could look like a call
    continued: bool = False  # whether the prompt ends inside the reply

    @property
    def takes_unopened_json(self) -> bool:
        """Whether the reply may begin with a JSON call that has no opener."""
        form = self.format
        steered = (form.tags or form.quote) and self.tools.constrained
        return not (form.call_markers or steered or (form.openers and self.formatted))

    @property
    def unopened_starts(self) -> list[str]:
        """What may begin a call amid text, if the model forgets the opener."""
        form = self.format
        if not self.tools.functions or not form.closer or self.formatted:
            return []
        if form.call_markers:
            return [form.call_start]
        if form.before_name is not None:
            return [form.before_name] if form.before_name and not self.tools.constrained else []
        if self.tools.constrained:
            return ["<function="] if form.tags else []
        return ["<function=", JSON_START]

    @property
    def markers(self) -> list[str]:
        form, thought = self.format, self.format.thought
        if (channels := form.channels) is not None:
            return [channels.start, channels.channel, channels.content_type, channels.body, *channels.ends]
        markers = [thought.opener, thought.closer] if self.reasoning != "none" or thought.unasked else []
        if self.tools.functions:
            markers += [*form.openers, form.closer, form.quote, *split_markers("".join(form.call_markers))]
        return list(filter(None, markers))

    def tokens(self, added: Mapping[str, int]) -> dict[str, int]:
        """Those of a tokenizer's added tokens that are this markup, or a part of it."""
        tags = self.format.tags if self.tools.functions else None
        of_tags = (tags.opener, tags.after_key, tags.value_opener, tags.closer) if tags else ()
        text = "\0".join([*self.markers, *of_tags])
        return {marker: token for marker, token in added.items() if marker in text} if text else {}
