"""Reads tool calls in a family's format, forgiving any slip whose meaning is plain."""

import re
import secrets
from collections.abc import Callable
from typing import Any

from afmesh.router.internal.events import ToolCallDelta
from afmesh.router.internal.validation import Json
from afmesh.router.text.arguments import Shape, dumps, loads
from afmesh.router.text.markup import ARGUMENT_KEYS, QWEN_TAGS, Markup, Tags, split_markers
from afmesh.router.text.replies.incoming import QUOTES, Incoming, Reading
from afmesh.router.text.replies.objects import ObjectReader
from afmesh.router.text.replies.tags import TagReader
from afmesh.router.text.schemas import enforceable

_ARGUMENT_KEYS = (*ARGUMENT_KEYS, "args", "input")
_KEYS = ("name", "function", "type", "id", *_ARGUMENT_KEYS)
_FENCES = ("```json", "```")
_NAME = re.compile(r"[\w.:-]+")
_QUALIFIED = re.compile(r"(?:functions[.:])?(.*?)(?::\d+)?", re.DOTALL)  # as in Kimi's `functions.NAME:0`


class CallReader:
    def __init__(self, text: Incoming, markup: Markup, emit: Callable[[ToolCallDelta], None]) -> None:
        self._text = text
        self._form, self._tools = markup.format, markup.tools
        self._markup = markup
        self._emit = emit
        self._opened = False
        self.count = 0  # of calls that were begun
        # Of the latest call:
        self._name = ""
        self._schema: Json = {}
        self._enforced = False

    def read(self, opened: bool) -> Reading[bool]:
        """Reads a run of calls, or nothing at all. `opened`: an opener came before it."""
        text, form = self._text, self._form
        start, before, self._opened = text.at, self.count, opened
        while opened and (yield from text.take(*form.openers)):
            pass
        fenced = yield from text.take(*_FENCES)
        yield from text.take("[")
        while (yield from self._call()):
            while (yield from text.take("}")):  # one too many
                pass
            start = text.at
            yield from text.take(",", ";")
        text.at = start
        if self.count > before:
            while (yield from text.take("]", *["```"] * fenced, "</function>", *form.closers)):
                pass
            yield from text.skip_space()
        return self.count > before

    def sees_head(self) -> Reading[bool]:
        """Whether a JSON call of a known tool begins here, in one of the ways that a grammar notices too."""
        text, start, keys = self._text, self._text.at, [dumps(key) for key in ARGUMENT_KEYS]
        yield from text.take(*_FENCES)
        yield from text.take("[")
        found = yield from text.take("{")
        if found and not (yield from text.take(*keys)):
            named = [['"name"'], [":"], list(map(dumps, self._tools.functions)), [","], keys]
            for words in [[":"], ['"function"'], [","], *named] if (yield from text.take('"type"')) else named:
                found = found and (yield from text.take(*words))
        text.at = start
        return found

    def _known(self, name: Any) -> str:
        """After an opener any name makes a call, so that the client can tell the model of its mistake."""
        if not isinstance(name, str) or name in self._tools.functions:
            return name if isinstance(name, str) else ""
        name = _unqualified(name)
        return name if self._opened or name in self._tools.functions else ""

    def begin(self, name: str) -> None:
        """Announces a call, to whose arguments `add` and `arguments` then add."""
        function = self._tools.functions.get(name, {})
        self._schema, self._enforced = function.get("parameters") or {}, self._tools.enforces(function)
        if self._enforced and self._form.tags:
            self._schema = enforceable(self._schema, bool(function.get("strict")))  # as the grammar saw it
        self._name = name
        self.count += 1
        self.add(
            id=f"call_{secrets.token_hex(12)}" if self._form.ids != "short" else secrets.token_hex(5)[:9], name=name
        )

    def add(self, arguments: str = "", **head: str) -> None:
        if self._tools.parallel or self.count == 1:
            self._emit(ToolCallDelta(self.count - 1, arguments=arguments, **head))

    def _call(self) -> Reading[bool]:
        if self._form.call_markers:
            return (yield from self._marked_call())
        start = self._text.at
        for read in (self._tagged_call, self._json_call, self._named_call):
            if (yield from read()):
                return True
            self._text.at = start
        return False

    def _marked_call(self) -> Reading[bool]:
        """The name stands between the format's `call_markers`. The arguments are a JSON object, or tags."""
        text, (before, between, after) = self._text, self._form.call_markers
        first, between = self._form.call_start, between.removeprefix('"')  # the name's quotes may be missing
        marked = yield from text.take(first)
        if not marked and not (self._opened and (yield from text.sees("functions."))):
            return False
        for piece in split_markers(before.removeprefix(first)):
            yield from text.take(piece)
        last = split_markers(after)[-1]
        written, end = yield from text.up_to(between, "{", first, last)
        self._opened |= first.endswith(">")  # a token, which no text has by chance
        if end in ("", first) or not (name := self._known(written.partition("```")[0])):
            return False
        text.at -= len(end) * (end != between)
        self.begin(name)
        yield from self.arguments(self._form.tags)
        for piece in split_markers(after):
            yield from text.take(piece.strip())
        return True

    def _tagged_call(self) -> Reading[bool]:
        """Qwen3-Coder's: `<function=NAME>`, then `<parameter=KEY>VALUE</parameter>` for each argument."""
        text = self._text
        if not self._form.closer:
            return False
        keyword = (yield from text.take("<function", "function")) and (yield from text.take("=", "name="))
        if not keyword and not (self._opened and (yield from text.take("<"))):
            return False
        written, end = yield from text.up_to(">", "\n", "<")
        if not end or not (name := self._known(written)) or not (keyword or name in self._tools.functions):
            return False
        text.at -= end == "<"
        self.begin(name)
        yield from self.arguments(QWEN_TAGS)
        yield from text.take("</function>", f"</{name}>")
        return True

    def _named_call(self) -> Reading[bool]:
        """A bare name and then the arguments, as GLM and Gemma write a call, and others by a slip."""
        text, form = self._text, self._form
        prefixed = form.before_name and (yield from text.take(form.before_name, ":"))
        if not (self._opened or prefixed) or not (yield from text.skip_space()):
            return False
        written, end = yield from text.up_to("{", "<", "\n")
        text.at -= len(end)
        name, follows = self._known(written), ["{"]
        if form.before_name is not None:
            follows += [form.closer, *([form.tags.opener] if form.tags else [])]
        plausible = name in self._tools.functions or (form.before_name is not None and _NAME.fullmatch(name))
        if not (end and plausible and (yield from text.sees(*follows))):
            return False
        self.begin(name)
        yield from self.arguments(form.tags)
        return True

    def _json_call(self, nested: bool = False) -> Reading[bool]:
        text, fields, begun = self._text, dict[str, Any](), False
        if not (yield from text.take("{")):
            return False
        yield from text.take("{")  # doubled, as in a format string
        while (first := (yield from text.skip_space())) in (*QUOTES, "{") or (self._opened and first.isalpha()):
            start, name = text.at, self._known(fields.get("name", fields.get("function")))
            key: Any = None if first == "{" else loads((yield from text.value()))
            if not begun and self._opened and (key is None or key not in _KEYS) and self._has_argument(name, key):
                text.at = start  # the arguments have no key of their own, or stand beside the name
                self.begin(name)
                yield from self._json_arguments()
                return True
            if not (begun or key in _KEYS) or not (yield from text.take(":")):
                text.at = start if begun else text.at
                break
            is_object = (yield from text.skip_space()) == "{"
            if is_object and not begun and key in _ARGUMENT_KEYS and name:
                self.begin(name)
                begun = True
                yield from self._json_arguments()
            elif is_object and not begun and key == "function" and not nested:  # as OpenAI's API shows a call
                if not (begun := (yield from self._json_call(nested=True))):
                    return False
            else:
                fields[key] = loads((yield from text.value()))
            yield from text.take(",")
        closed = (yield from text.take("}")) or text.text.startswith("<", text.at)
        if not begun and closed and (name := self._known(fields.get("name", fields.get("function")))):
            # The arguments came first, in a string, or not at all.
            arguments: Any = next((fields[key] for key in _ARGUMENT_KEYS if fields.get(key)), {})
            self.begin(name)
            if not self._enforced:
                arguments = loads(arguments) if isinstance(arguments, str) else arguments
                arguments = Shape(self._schema, self._schema).typed(arguments)
            self.add(arguments if isinstance(arguments, str) else dumps(arguments))
            return True
        return begun

    def _has_argument(self, name: str, key: Any) -> bool:
        """None stands for any."""
        if (function := self._tools.functions.get(name)) is None:
            return False
        schema = function.get("parameters") or {}
        return key is None or key in Shape(schema, schema).names()

    def arguments(self, tags: Tags | None = None) -> Reading[None]:
        if (yield from self._text.skip_space()) == "{":
            yield from self._json_arguments()
        elif tags is not None:
            reader = TagReader(self._text, self._markup, tags, self._name, self._schema, self._enforced)
            yield from reader.read(self.add)
        else:
            self.add("{}")

    def _json_arguments(self) -> Reading[None]:
        if self._enforced and not self._form.quote:
            yield from self._text.value(self.add)
        else:
            schema = {} if self._enforced else self._schema
            yield from ObjectReader(self._text, self._markup, self.add).read(Shape(schema, schema))


def _unqualified(written: str) -> str:
    found = _QUALIFIED.fullmatch(written.strip().strip("\"'"))
    return found[1] if found else ""
