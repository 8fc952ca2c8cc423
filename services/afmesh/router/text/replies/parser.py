"""Takes a reply apart as it comes: reasoning, content and tool calls."""

from dataclasses import dataclass, field

from afmesh.router.internal.events import Delta, ToolCallDelta
from afmesh.router.text.markup import JSON_START, Markup
from afmesh.router.text.replies.calls import CallReader
from afmesh.router.text.replies.channels import ChannelReader
from afmesh.router.text.replies.incoming import Incoming, Reading


def _join(calls: dict[int, ToolCallDelta], part: ToolCallDelta) -> None:
    if calls.setdefault(part.index, part) is not part:
        calls[part.index].arguments += part.arguments


@dataclass
class Parts:
    """What a piece of text adds to the reply."""

    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: dict[int, ToolCallDelta] = field(default_factory=dict)

    def add_to(self, delta: Delta) -> None:
        delta.text += "".join(self.content)
        delta.reasoning += "".join(self.reasoning)
        for call in self.calls.values():
            _join(delta.calls, call)


class ReplyParser:
    """Under a grammar it finds a call only where that grammar does, so that no call escapes its schema."""

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._input = Incoming()
        self._parts = Parts()
        self._calls = CallReader(self._input, markup, lambda part: _join(self._parts.calls, part))
        if (channels := markup.format.channels) is None:
            self._reading = self._reply()
        else:
            reader = ChannelReader(self._input, markup, channels, self._calls, self._content, self._reasoning)
            self._reading = reader.read()

    @property
    def calls(self) -> int:
        """How many were begun."""
        return self._calls.count

    def feed(self, text: str, last: bool) -> Parts:
        self._input.text += text
        self._input.ended = last
        next(self._reading, None)
        parts, self._parts = self._parts, Parts()
        return parts

    def _content(self, text: str) -> None:
        self._parts.content.append(text)

    def _reasoning(self, text: str) -> None:
        self._parts.reasoning.append(text)

    def _reply(self) -> Reading[None]:
        text, markup, thought = self._input, self._markup, self._markup.format.thought
        if markup.reasoning == "open":
            yield from self._thought()
        elif (markup.reasoning == "optional" or thought.unasked) and (yield from text.take(thought.opener)):
            yield from text.take(thought.label)
            yield from self._thought()
        openers = markup.format.openers if markup.tools.functions else ()
        if markup.tools.functions and (yield from self._may_begin_with_calls()):
            yield from self._calls.read(opened=False)
        while found := (yield from text.until([*openers, *markup.unopened_starts], self._content)):
            start, after = text.at - len(found), text.at
            if (marker := found.lstrip()) not in openers:
                text.at -= len(marker)
            if marker == JSON_START and not (yield from self._sees_closed_json()):
                after = max(after, text.at)
                self._content(text.text[start:after])
            elif (yield from self._calls.read(opened=marker in openers)):
                continue
            elif self.calls and marker in openers and (yield from text.sees()):  # an opener for the last closer
                return
            else:
                self._content(found)
            text.at = after

    def _thought(self) -> Reading[None]:
        """Calls in it are drafts, unless the reply ends with them and the thought is never closed."""
        text, form, tools = self._input, self._markup.format, self._markup.tools
        openers = form.openers[:1] if tools.functions and form.closer and not tools.constrained else ()
        closer = form.thought.closer
        yield from text.skip_space()
        if (found := (yield from text.until([closer, *openers], self._reasoning))).lstrip() in openers:
            text.at = start = text.at - len(found)
            rest, closed = yield from text.up_to(closer)
            text.at = start
            if closed or not rest.rstrip().endswith(form.closer):
                yield from text.until([closer], self._reasoning)
        yield from text.skip_space()

    def _may_begin_with_calls(self) -> Reading[bool]:
        """Some formats have no opener, and a model may forget that of any other."""
        form, tools = self._markup.format, self._markup.tools
        if not form.openers and (tools.required or not tools.constrained):
            return True
        return self._markup.takes_unopened_json and (yield from self._calls.sees_head())

    def _sees_closed_json(self) -> Reading[bool]:
        """Amid text, only the closer tells a call from an example of one. If it is none, passes what was read."""
        text, start = self._input, self._input.at
        if not (yield from self._calls.sees_head()):
            return False
        yield from text.value()
        if closed := (yield from text.take(self._markup.format.closer)):
            text.at = start
        return closed
