"""Reads a call's arguments where each is in a tag of its own, and a value is not quoted and may hold markup."""

import itertools
import re

from afmesh.router.internal.validation import Json
from afmesh.router.text.arguments import Shape, bare_string, dumps, loads
from afmesh.router.text.markup import Markup, Tags, split_markers
from afmesh.router.text.replies.incoming import Emit, Incoming, Reading

_FEW = 64  # slips are looked for at every token, so only for this many keys, of this length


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
        padding, comma = self._tags.padding, ""
        emit("{")
        while (key := (yield from self._key())) is not None:
            if (written := (yield from self._value(key))) is None:
                return
            written = written.removeprefix(padding).removesuffix(padding)
            if self._enforced and not bare_string(self._schema, self._schema.get("properties", {}).get(key)):
                value = loads(written)
            else:
                value = self._shape.member(key).from_tag(written)
            emit(f"{comma}{dumps(key)}: {dumps(value)}")
            comma = ", "
        emit("}")

    def _key(self) -> Reading[str | None]:
        """Of `<parameter=KEY>` or `<parameter name="KEY">`. If it is the schema's, also of `<KEY>` or `=KEY=`."""
        text = self._text
        start = text.at
        if (yield from text.take(*self._bare_tags)):
            return text.text[start : text.at].strip()[1:-1]
        if not (yield from text.take(self._tags.opener)):
            return None
        start = text.at
        key = re.sub(r"^\s*(name\s*)?=", "", (yield from text.up_to(">", "\n"))[0]).strip().strip("\"'")
        if key not in self._keys and (head := key.partition("=")[0]) in self._keys:
            text.at = text.text.index(key, start) + len(head) + 1
            return head
        return key

    def _value(self, key: str) -> Reading[str | None]:
        """Its closer can be missing, misspelled or part of it: what is around it tells which. None if it is cut."""
        text, tags, whole = self._text, self._tags, ""
        if self._constrained:
            whole, end = yield from text.up_to(tags.closer)
            return whole if end else None
        opener = tags.opener + tags.before_key
        next_tags = [f"\n{opener}", *(opener + own + tags.after_key for own in self._keys if own != key)]
        own_closer = f"</{key}>"
        while True:
            piece, end = yield from text.up_to(tags.closer, own_closer, *next_tags, *self._call_ends)
            whole += piece
            if not end:
                return None
            if end in (tags.closer, own_closer):
                if (yield from self._closes(whole, end)):
                    return whole
            elif end in next_tags or (yield from text.sees(*self._after_call)):
                text.at -= len(end.lstrip())
                return whole + "\n" * end.startswith("\n")
            whole += end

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
