"""Reads a call's arguments where they are one object: JSON, or Gemma's, with bare keys and a marker for a quote."""

from afmesh.router.text.arguments import Shape, dumps, escaped, loads, unquoted
from afmesh.router.text.markup import Markup
from afmesh.router.text.replies.incoming import QUOTES, Emit, Incoming, Reading


class ObjectReader:
    def __init__(self, text: Incoming, markup: Markup, emit: Emit) -> None:
        self._text = text
        self._quote = markup.format.quote
        self._markers = [marker for marker in markup.markers if marker != self._quote]
        self._emit = emit

    def read(self, shape: Shape) -> Reading[None]:
        """A string is passed on as it comes, and any other value once it is whole. Cut text stays unclosed."""
        text, emit, comma = self._text, self._emit, ""
        yield from text.take("{")
        emit("{")
        while (written := (yield from self._value())) and (yield from text.take(":")):
            key = str(loads(written))
            emit(f"{comma}{dumps(key)}: ")
            own, comma = shape.member(key), ", "
            if own.admits("") and self._quote and (yield from text.take(self._quote)):
                yield from self._marked_string(emit)
            elif own.admits("") and (yield from text.skip_space()) in QUOTES:
                yield from self._json_string()
            else:
                value = loads(written := (yield from self._value()))
                broken = value == written and written.startswith(("{", "[", *QUOTES))
                emit(written if broken or not written else dumps(own.typed(value, written)))
            yield from text.take(",")
        if written:  # it has no key, so nothing says what was meant
            emit(comma + written)
        if (yield from text.take("}")) or text.text.startswith(("<", "`", "]"), text.at):
            emit("}")

    def _value(self) -> Reading[str]:
        """The next value or key, spelled as `loads` reads it."""
        text, parts, depth = self._text, list[str](), 0
        if not self._quote:
            return (yield from text.value())
        while character := (yield from text.skip_space()):
            if (yield from text.take(self._quote)):
                yield from self._marked_string(parts.append)
            elif character in ("[{]},:" if depth else "[{"):
                parts.append(character)
                text.at += 1
                depth += (character in "[{") - (character in "]}")
            elif not (word := (yield from text.value())):
                break
            elif depth and character not in QUOTES:
                parts.append(dumps(word if (yield from text.skip_space()) == ":" else loads(word)))
            else:
                parts.append(word)
            if not depth:
                break
        return "".join(parts)

    def _marked_string(self, emit: Emit) -> Reading[None]:
        emit('"')
        if (yield from self._text.until([self._quote], lambda piece: emit(unquoted(piece)), trim=False)):
            emit('"')

    def _json_string(self) -> Reading[None]:
        """A quote that the string cannot end at, by what follows it, was meant to be escaped."""
        text, emit = self._text, self._emit
        quote = text.text[text.at]
        emit('"')
        while (yield from text.string(lambda piece: emit(escaped(piece)))):
            if (yield from text.peek()) != quote and (yield from text.sees(*",}]`", "</", *QUOTES, *self._markers)):
                emit('"')
                return
            emit(escaped(quote))
            text.at -= 1
