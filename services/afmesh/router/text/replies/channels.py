"""Reads a reply that is a row of messages, as gpt-oss writes it: a header says what each is."""

import re

from afmesh.router.text.markup import Channels, Markup
from afmesh.router.text.replies.calls import CallReader
from afmesh.router.text.replies.incoming import Emit, Incoming, Reading

_NAMES = ("analysis", "commentary", "final")


class _Joined:
    """The messages of one kind as one text, with a line break between them."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._written = self._apart = False

    def begin(self) -> Emit:
        self._apart = self._written
        return self._add

    def _add(self, piece: str) -> None:
        if piece:
            self._emit("\n" * self._apart + piece)
            self._written, self._apart = True, False


class ChannelReader:
    """Analysis is reasoning. The final answer is content, and so is commentary that is addressed to no tool."""

    def __init__(
        self, text: Incoming, markup: Markup, channels: Channels, calls: CallReader, content: Emit, reasoning: Emit
    ) -> None:
        self._text, self._markup, self._channels, self._calls = text, markup, channels, calls
        self._content, self._reasoning = _Joined(content), _Joined(reasoning)
        self._header_starts = (channels.start, channels.channel)
        markers = map(re.escape, self._header_starts)
        typed = rf"{re.escape(channels.content_type)}(\w+\b(?!=))?"
        words = [*markers, typed, *(rf"{word}\b" for word in ("assistant", "json", *_NAMES)), r"to=[^\s<{]*"]
        self._words = re.compile(rf"(\s*({'|'.join(words)}))*\s*")  # what a header should consist of

    def read(self) -> Reading[None]:
        text, channels = self._text, self._channels
        if self._markup.continued:
            yield from self._answer()
        elif not (yield from text.sees(*self._header_starts, channels.content_type, channels.body, "to=")):
            yield from self._body(self._content.begin())
        while (yield from text.skip_space()):
            yield from self._message()

    def _message(self) -> Reading[None]:
        text, channels, start = self._text, self._channels, self._text.at
        header, end = yield from text.up_to(channels.body, *channels.ends)
        found = self._words.match(header)
        words = found[0] if found else ""
        if end != channels.body:  # the body, if there is one, follows the header's words directly
            header, text.at = words, start + len(words)
        channel = next(iter(re.findall("|".join(_NAMES), re.sub(r"to=[^\s<]*", "", words))), "")
        if (recipient := self._recipient(header)) and (yield from self._call(recipient, end == channels.body)):
            return
        if recipient and end != channels.body:  # a call that was cut
            text.at = start + words.index("to=")
        elif not recipient:
            self._reasoning.begin()(header.removeprefix(words))  # the model began to think too early
        if channel == "final":
            yield from self._answer()
        else:
            yield from self._body((self._reasoning if channel == "analysis" else self._content).begin())

    def _recipient(self, header: str) -> str:
        """It may come before the channel or after it."""
        found = re.search(r"\bto=(?!assistant\b)([^\s<]+)([^<]*)", header)
        if found is None:
            return ""
        whole = (found[1] + found[2]).removesuffix(" json").rstrip()  # a tool's name may have a space
        return whole if whole.removeprefix("functions.") in self._markup.tools.functions else found[1]

    def _call(self, recipient: str, whole_header: bool) -> Reading[bool]:
        """Any recipient of an object is called, so that the client can tell the model of its mistake."""
        text, functions = self._text, self._markup.tools.functions
        name = recipient if recipient in functions else recipient.removeprefix("functions.")
        start, is_object = text.at, (yield from text.skip_space()) == "{"
        if not functions or not (is_object or (whole_header and name in functions)):
            text.at = start
            return False
        self._calls.begin(name)
        if is_object or (yield from text.sees(*self._channels.ends)):
            yield from self._calls.arguments()
            while (yield from text.take("}")):  # one too many
                pass
            yield from text.skip_space()
            yield from self._body(self._content.begin())
        else:
            yield from self._body(self._calls.add)
        return True

    def _answer(self) -> Reading[None]:
        """Only an end marker ends it, so it can tell of the others. A structured one is all that follows."""
        ends = () if self._markup.formatted else self._channels.ends
        yield from self._until(ends, self._content.begin())

    def _body(self, emit: Emit) -> Reading[None]:
        """The model may leave out the end marker before the next header."""
        channels = self._channels
        headers = (f"{channels.start}assistant", *(channels.channel + name for name in _NAMES))
        yield from self._until((*channels.ends, *headers), emit)

    def _until(self, markers: tuple[str, ...], emit: Emit) -> Reading[None]:
        """An end marker amid text is text."""
        text, ends = self._text, self._channels.ends
        while found := (yield from text.until(markers, emit, trim=False)):
            if found not in ends:
                text.at -= len(found)
                return
            if (yield from text.sees(*self._header_starts, *ends)):
                return
            emit(found)
