"""Reads a call's arguments where each is in a tag of its own, and a value is not quoted and may hold markup."""

import itertools
import re

from afmesh.router.internal.validation import Json
from afmesh.router.text.arguments import Shape, bare_string, dumps, loads, unquoted
from afmesh.router.text.markup import Markup, Tags, split_markers
from afmesh.router.text.replies.incoming import Emit, Incoming, Reading

_FEW = 64  # slips are looked for at every token, so only for this many keys, of this length


class _Value:
    """Gathers a tag's text. What is known to be a string is passed on as it comes, less its padding."""

    def __init__(self, padding: str, stream: Emit | None) -> None:
        self._padding, self._stream = padding, stream
        self.written = ""
        self._sent = 0

    @property
    def text(self) -> str:
        return self.written.removeprefix(self._padding).removesuffix(self._padding)

    def add(self, piece: str) -> None:
        written = self.written = self.written + piece
        start = max(self._sent, len(self._padding) * written.startswith(self._padding))
        end = len(written) - len(self._padding) * written.endswith(self._padding)
        if self._stream is not None and start < end:
            self._stream(unquoted(written[start:end]))
            self._sent = end


class TagReader:
    def __init__(self, text: Incoming, markup: Markup, tags: Tags, name: str, schema: Json, enforced: bool) -> None:
        """For one call, of the function `name`. `enforced`: a grammar holds the arguments to their schema."""
        self._text, self._tags = text, tags
        self._schema, self._enforced = schema, enforced
        self._shape = Shape(schema, schema)
        self._constrained = markup.tools.constrained
        form = markup.format
        self._call_ends = [tags.call_end, form.closer]
        self._after_call = [form.closer, *form.openers, *split_markers("".join(form.call_markers))]
        self._after_value = [tags.opener, *self._call_ends, f"</{name}>", "<function", *form.openers[:1]]
        self._keys = [key for key in itertools.islice(self._shape.names(), _FEW) if len(key) <= _FEW]
        self._bare_tags = [f"<{key}>" for key in self._keys]

    def read(self, emit: Emit) -> Reading[None]:
        """Emits them as a JSON object, which stays unclosed if the text is cut."""
        comma = ""
        emit("{")
        while (written := (yield from self._key())) is not None:
            key, flag = self._flagged(written)
            emit(f"{comma}{dumps(key)}: ")
            if not (yield from self._argument(key, flag, emit)):
                return
            comma = ", "
        emit("}")

    def _key(self) -> Reading[str | None]:
        """Of `<parameter=KEY>` or `<parameter name="KEY">`. If it is the schema's, also of `<KEY>` or `=KEY=`."""
        text, tags = self._text, self._tags
        start = text.at
        if not self._constrained and (yield from text.take(*self._bare_tags)):
            return text.text[start : text.at].strip()[1:-1]
        if not (yield from text.take(tags.opener)):
            return None
        if tags.value_opener:
            key, end = yield from text.up_to(tags.after_key, tags.value_opener)
            if end == tags.after_key:
                yield from text.take(tags.value_opener)
            return key.strip()
        start = text.at
        key = re.sub(r"^\s*(name\s*)?=", "", (yield from text.up_to(">", "\n"))[0]).strip().strip("\"'")
        if key not in self._keys and (head := key.partition("=")[0]) in self._keys:
            text.at = text.text.index(key, start) + len(head) + 1
            return head
        return key

    def _flagged(self, written: str) -> tuple[str, bool | None]:
        """The key, and whether its tag says that the value is a string."""
        flag = self._tags.string_flag
        found = flag and re.fullmatch(rf"""(.*?)["']?\s+{flag}=["']?(true|false)""", written)
        return (found[1], found[2] == "true") if found else (written, None)

    def _argument(self, key: str, flag: bool | None, emit: Emit) -> Reading[bool]:
        """Emits its value. False if that is cut."""
        shape = self._shape.member(key)
        if self._enforced and not bare_string(self._schema, self._schema.get("properties", {}).get(key)):
            yield from self._text.value(emit)  # JSON, whose strings may hold the closer
            return (yield from self._text.take(self._tags.closer))
        streams = shape.is_text or (flag is True and shape.admits(""))
        value = _Value(self._tags.padding, emit if streams else None)
        emit('"' * streams)
        if not (yield from self._value(key, value)):
            emit("" if streams else value.text)
            return False
        if streams:
            emit('"')
        else:
            emit(dumps(shape.typed(loads(value.text), value.text) if flag is False else shape.from_tag(value.text)))
        return True

    def _value(self, key: str, value: _Value) -> Reading[bool]:
        """Its closer can be missing, misspelled or part of it: what is around it tells which. False if it is cut."""
        text, tags = self._text, self._tags
        if self._constrained:
            return bool((yield from text.until([tags.closer], value.add, trim=False)))
        opener = tags.opener + tags.before_key
        next_tags = [f"\n{opener}", *(opener + own + tags.after_key for own in self._keys if own != key)]
        own_closer = f"</{key}>"
        ends = [tags.closer, own_closer, *next_tags, *self._call_ends]
        while end := (yield from text.until(ends, value.add, trim=False)):
            if end in (tags.closer, own_closer):
                if (yield from self._closes(value.written, end)):
                    return True
            elif end in next_tags or (yield from text.sees(*self._after_call)):
                text.at -= len(end.lstrip())
                value.add(tags.padding * end.startswith("\n"))
                return True
            value.add(end)
        return False

    def _closes(self, value: str, closer: str) -> Reading[bool]:
        """Whether the closer that was just read ends the value, which may be XML with the same tags."""
        text, tags, start = self._text, self._tags, self._text.at
        if value.count(f"<{closer[2:-1]}") > value.count(closer):  # it matches a tag in the value
            return closer == tags.closer and (yield from text.sees(tags.opener + tags.before_key, *self._call_ends))
        if closer == tags.closer and value.endswith("\n"):
            yield from text.take(closer)  # doubled
        if (yield from text.sees(*self._after_value, *self._bare_tags)):
            return True
        text.at = start
        return False
