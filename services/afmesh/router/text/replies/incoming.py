"""Text that is still arriving, and readers of it: generators that yield whenever they need more.

So what they find cannot depend on how the text was cut, and a streamed reply equals an unstreamed one.
"""

import re
from collections.abc import Callable, Generator, Sequence
from string import hexdigits
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], None]

QUOTES = ('"', "'")
_HEX = frozenset(hexdigits)


class Incoming:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False

    def peek(self) -> Reading[str]:
        """The next character; empty at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def skip_space(self) -> Reading[str]:
        while (character := (yield from self.peek())).isspace():
            self.at += 1
        return character

    def take(self, *words: str) -> Reading[bool]:
        """Passes whitespace and the first of the words that follows it, or nothing at all."""
        start = self.at
        yield from self.skip_space()
        for word in words:
            while len(self.text) - self.at < len(word) and word.startswith(self.text[self.at :]) and not self.ended:
                yield
            if self.text.startswith(word, self.at):
                self.at += len(word)
                return True
        self.at = start
        return False

    def sees(self, *words: str) -> Reading[bool]:
        """Whether one of the words or the end comes next, after any whitespace."""
        start = self.at
        found = (yield from self.take(*words)) or not (yield from self.skip_space())
        self.at = start
        return found

    def until(self, markers: Sequence[str], emit: Emit, trim: bool = True) -> Reading[str]:
        """Emits the text before the first marker, and returns that with the space before it; empty if none comes."""
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        longest = max(map(len, markers), default=0)
        while True:
            if found := pattern.search(self.text, self.at):
                before = self.text[self.at : found.start()]
                emit(before := before.rstrip() if trim else before)
                start, self.at = self.at + len(before), found.end()
                return self.text[start : self.at]
            safe = rest = self.text[self.at :]
            if markers and not self.ended:
                starts = range(max(len(rest) - longest, 0), len(rest))
                safe = rest[: next((at for at in starts if any(m.startswith(rest[at:]) for m in markers)), None)]
                safe = safe.rstrip() if trim else safe
            emit(safe)
            self.at += len(safe)
            if self.ended:
                return ""
            yield

    def up_to(self, *markers: str) -> Reading[tuple[str, str]]:
        """The text before the first marker, and that marker; empty if none comes."""
        parts: list[str] = []
        found = yield from self.until(markers, parts.append, trim=False)
        return "".join(parts), found

    def string(self, emit: Emit) -> Reading[bool]:
        """Emits what is between the next character and its twin, an escape at a time. False if the text ends first."""
        quote, escape = self.text[self.at], ""
        self.at += 1
        while character := (yield from self.peek()):
            self.at += 1
            if character == quote and not escape:
                return True
            if character == "\\" and not escape:
                escape = character
            elif escape and character == "u":
                start, escape = self.at - 2, ""
                while self.at - start < 6 and (yield from self.peek()) in _HEX:
                    self.at += 1
                emit(self.text[start : self.at])
            else:
                emit(escape + character)
                escape = ""
        return False

    def value(self, emit: Emit = lambda _: None) -> Reading[str]:
        """Emits one value as it comes, and returns it. It only matches brackets and quotes, and stops at any markup."""
        yield from self.skip_space()
        depth, start = 0, self.at
        while (character := (yield from self.peek())) and character not in ("<`" if depth else "<`,:]}\n"):
            emit(character)
            if character not in QUOTES:
                self.at += 1
                depth += (character in "[{") - (character in "]}")
            elif (yield from self.string(emit)):
                emit(character)
            if not depth and character in "\"']}":
                break
        return self.text[start : self.at].rstrip()
