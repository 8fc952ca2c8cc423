"""Writes what a request demands of its output as one grammar, in llguidance's Lark syntax.

Its lexer is greedy, and never goes back. So free text and whatever may end it are one lazy lexeme.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from llguidance import regex_to_lark

from afmesh.router.internal.params import StructuredOutputs
from afmesh.router.internal.validation import Json
from afmesh.router.text.arguments import BareString, bare_string, dumps
from afmesh.router.text.markup import ARGUMENT_KEYS, END_THINK, THINK, Markup, Tags, split_markers
from afmesh.router.text.schemas import ANNOTATIONS, enforceable, width
from afmesh.runtime.errors import InvalidRequest
from afmesh.spec.vocabulary import WIDE

MAX_GRAMMAR_BYTES = 512 << 10
_NARROW = 256  # alternatives, among which a mask takes about a millisecond
_ANY_OBJECT = {"type": "object"}
_ANYTHING = "/(?s:.*)/"
_GAP = r"[ \n]{0,20}"  # room for a model that indents, but not for ever
_BRACKET = rf"{_GAP}\["
_FEW_TOOLS = 16  # the lexer can follow so many side by side. Among more, a call's name must come first and decide
_ARGUMENTS = f'"({"|".join(ARGUMENT_KEYS)})"'
_DEFINITIONS = ("$defs", "definitions")
_TAGGABLE = {"type", "properties", "required", "additionalProperties", "$schema", "x-guidance", *_DEFINITIONS}


class Constraint(NamedTuple):
    """An expression in Lark, and the parameter that asked for it."""

    param: str
    expression: str
    lexeme: bool = False  # whether the lexer can follow it alone. The parser would try each alternative for each token
    width: int = 0


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern)}/"


def _spaced(*patterns: str) -> str:
    return _regex("".join(_GAP + pattern for pattern in patterns))


def _json(schema: Json) -> str:
    return f"%json {dumps(schema)}"


def answer_constraint(structured: StructuredOutputs, param: str) -> Constraint:
    if structured.regex is not None:
        return Constraint(param, f"/{regex_to_lark(structured.regex, 'dw')}/")
    if structured.choice is not None:
        return Constraint(param, " | ".join(map(json.dumps, structured.choice)), lexeme=True)
    schema = _ANY_OBJECT if structured.json_ is None else structured.json_
    return Constraint(param, _json(enforceable(schema, bool(structured.strict))), width=width(schema))


def build_grammar(answer: Constraint | None, markup: Markup, marker_ids: Mapping[str, int]) -> Constraint | None:
    """The whole grammar, if the reply needs one. Reasoning may come first, and is free."""
    tools = markup.tools
    if answer is None and not tools.constrained:
        return None
    writer = _Writer(markup, marker_ids, after_text=answer is None and not tools.required)
    if tools.required:
        param, body = "tools", writer.calls()
    elif answer is None:
        param, body = "tools", f"{writer.free_text()} | {writer.calls()}"
    else:
        param, body = answer.param, writer.rule(answer.expression, "ANSWER" if answer.lexeme else "rule")
        body += f" | {writer.calls()}" if tools.functions else ""
    grammar = "\n".join([f"start: {writer.reasoning()} ({body})", *writer.rules])
    if (answer.width if answer else 0) + writer.width > _NARROW:
        grammar = WIDE + grammar
    if (size := len(grammar.encode())) > MAX_GRAMMAR_BYTES:
        raise InvalidRequest(f"{param} makes a grammar of {size} bytes; the limit is {MAX_GRAMMAR_BYTES}", param=param)
    return Constraint(param, grammar)


class _Writer:
    """`after_text`: the model may talk, and may begin a call in any way that the reply's parser takes for one."""

    def __init__(self, markup: Markup, marker_ids: Mapping[str, int], after_text: bool) -> None:
        self._markup = markup
        self._form, self._tools = markup.format, markup.tools
        self._ids = marker_ids
        self._after_text = after_text
        self._few = len(markup.tools.functions) <= _FEW_TOOLS
        self._names: dict[tuple[str, str], str] = {}
        self.rules: list[str] = []

    @property
    def width(self) -> int:
        functions = self._tools.functions.values()
        each = [width(function.get("parameters")) for function in functions if self._tools.enforces(function)]
        return len(functions) + (sum(each) if self._few else max(each, default=0))

    def rule(self, expression: str, name: str = "rule", attribute: str = "") -> str:
        if (key := (expression, name + attribute)) not in self._names:
            self._names[key] = f"{name}_{len(self.rules)}"
            self.rules.append(f"{self._names[key]}{attribute}: {expression}")
        return self._names[key]

    def _lazy(self, expression: str) -> str:
        return self.rule(expression, attribute="[lazy]")

    def _marker(self, marker: str) -> str:
        return f"<[{self._ids[marker]}]>" if marker in self._ids else json.dumps(marker)

    def _literal(self, text: str) -> str:
        return " ".join(map(self._marker, split_markers(text)))

    def _text_without(self, *markers: str) -> str:
        """A marker can also be spelled out in ordinary tokens, and the reply's parser would take it for one."""
        any_marker = regex_to_lark("|".join(map(re.escape, markers)))
        return self.rule(f"{_ANYTHING} & ~/(?s:.*)({any_marker})(?s:.*)/", "TEXT")

    def _through(self, text: str, markers: Sequence[str]) -> str:
        """The text, and then any of the markers, as its token or spelled out."""
        spelled = self._lazy(f"{_ANYTHING} ({' | '.join(map(json.dumps, markers))})")
        return self.rule(" | ".join([spelled, *(f"{text} {self._marker(m)}" for m in markers if m in self._ids)]))

    def reasoning(self) -> str:
        if self._markup.reasoning == "none":
            return ""
        rest = f"{self._through(self._text_without(END_THINK), [END_THINK])} /\\n{{1,2}}/?"
        return rest if self._markup.reasoning == "open" else f"({self._marker(THINK)} {rest})?"

    def free_text(self) -> str:
        """Text with no call in it."""
        starts = [*self._form.openers, *self._markup.unopened_starts]
        text = self._text_without(*starts) if starts else r"/\s*[^\s{\[](?s:.*)/"
        if not self._markup.takes_unopened_json:
            return text
        start = r'("type"\s*:\s*"function"\s*,\s*)?"name"'
        if self._few:
            names = "|".join(re.escape(dumps(name)) for name in self._tools.functions)
            start = rf"({start}\s*:\s*({names})\s*,\s*)?{_ARGUMENTS}"
        else:
            start += "|" + _ARGUMENTS
        call = _regex(rf"\s*(```(json)?\s*)?(\[\s*)?\{{\s*({start})(?s:.*)")
        return self.rule(f"{text} & ~{call}", "TEXT")

    def calls(self) -> str:
        opener = lead = ""
        if openers := self._form.openers:
            opener = self._marker(openers[0])
            lead = self._through(self.free_text(), openers) if self._after_text else opener
        if self._form.call_markers:
            return self._marked_calls(lead)
        return self._tagged_calls(lead, opener) if self._form.tags else self._json_calls(lead, opener)

    def _more(self, call: str) -> str:
        return f"({call})*" if self._tools.parallel else ""

    def _each_function(self, name_format: str, end: str) -> str:
        """Any function's name, in a pattern that has `{}` for it, and then its arguments."""
        return self.rule(
            " | ".join(
                f"{_regex(name_format.replace('{}', re.escape(name)))} {end} {self._arguments(function)}"
                for name, function in self._tools.functions.items()
            )
        )

    def _marked_calls(self, lead: str) -> str:
        form, (before, between, after) = self._form, self._form.call_markers
        first, *rest = split_markers(before)
        name = r"functions\.{}:[0-9]{1,5}" if form.ids == "named" else "{}"
        named = self._each_function(name, self._literal(between))
        end = self._literal(after)
        if form.tags:
            end = f"{_spaced(form.tags.call_end)} {self._literal(after.removeprefix(form.tags.call_end))}"
        call = self.rule(f"{self._literal(''.join(rest))} {named} {end}")
        begin = f"{lead} {self._marker(first)}"
        if self._after_text:
            begin = f"({begin} | {self._through(self.free_text(), [first])})"
        more = self._more(f"{self._literal(form.separator + first)} {call}")
        return f"{begin} {call} {more} {self._marker(form.closer)}"

    def _tagged_calls(self, lead: str, opener: str) -> str:
        start, named = _spaced("<function="), self._each_function("{}>", "")
        call = self.rule(f'{named} {_spaced("</function>")} "\\n"? {self._marker(self._form.closer)}')
        begin = f"{lead} {start}"
        if self._after_text:
            begin = f"({begin} | {self._through(self.free_text(), ['<function='])})"
        return f"{begin} {call} " + self._more(f'"\\n" {opener} {start} {call}')

    def _json_calls(self, lead: str, opener: str) -> str:
        form, call = self._form, self._json_call("")
        if not self._after_text:
            first = f"{lead} {self._json_call(_BRACKET) if form.listed else call}"
        else:  # a list or a fence may be missing, or come unasked
            first = self._json_call(f"({_GAP}```(json)?)?({_BRACKET})?")
            first = f"{lead}? {first}" if lead else first
        if form.closer:
            closer = f'"\\n"? {self._marker(form.closer)}'
            return f"{first} {closer} " + self._more(f'"\\n" {opener} {call} {closer}')
        more = self._more(f"{_spaced(form.separator.strip())} {call}")
        return f"{first} {more} {_spaced(re.escape(']')) + '?' * self._after_text if form.listed else ''}"

    def _json_call(self, before: str) -> str:
        """With its name first or last, as models write either. `before` is a pattern."""
        brace = self.rule(_regex(rf"{before}{_GAP}\{{"), "PART")
        kind, colon = self.rule(_spaced('"type"', ":", '"function"', ","), "PART"), self.rule("/: ?/", "PART")
        comma, name_key, arguments_key = (self.rule(_spaced(part), "PART") for part in (",", '"name"', _ARGUMENTS))
        name_first, name_last = [], []
        for function in self._tools.functions.values():
            name, arguments = dumps(dumps(function["name"])), self._arguments(function)
            if self._few:  # until its arguments begin, it could still be text
                head = self._lazy(f"{brace} {kind}? {name_key} {colon} {name} {comma} {arguments_key}")
                name_first.append(f"{head} {colon} {arguments}")
                name_last.append(f"{arguments} {self.rule(f'{comma} {name_key} {colon} {name}', 'PART')}")
            else:
                name_first.append(f"{name} {self.rule(f'{comma} {arguments_key}', 'PART')} {colon} {arguments}")
        call = self.rule(" | ".join(name_first))
        if self._few:
            call += f" | {self._lazy(f'{brace} {arguments_key}')} {colon} {self.rule(' | '.join(name_last))}"
        else:
            call = f"{self._lazy(f'{brace} {kind}? {name_key}')} {colon} {call}"
        return self.rule(f"({call}) {_spaced(re.escape('}'))}")

    def _arguments(self, function: Json) -> str:
        tags = self._form.tags
        if not self._tools.enforces(function):
            if tags is None:
                return self.rule(_json(enforceable(_ANY_OBJECT, strict=False)))
            return self.rule(f"({self._tag(tags, '[^<>]{1,256}')} {self._tag_string(tags, BareString())})*")
        given = function.get("parameters") or {"additionalProperties": False}
        schema = enforceable(_ANY_OBJECT | given, bool(function.get("strict")))
        if tags is None or not _fits_tags(schema):
            return self.rule(('"\\n"? ' if tags else "") + self.rule(_json(schema)))
        shared = {key: schema[key] for key in (*_DEFINITIONS, "x-guidance") if key in schema}
        parts = []
        for key, own in schema.get("properties", {}).items():
            if string := bare_string(schema, own):
                value = self._tag_string(tags, string)
            else:
                value = f'"\\n"? {self.rule(_json(own | shared))} {_spaced(re.escape(tags.closer))}'
            parts.append(
                f"({self._tag(tags, re.escape(key))} {value}){'' if key in schema.get('required', []) else '?'}"
            )
        return self.rule(" ".join(parts) or '""')

    def _tag(self, tags: Tags, key: str) -> str:
        """All keys share the lexeme that has the gap, which the lexer would otherwise follow once for each."""
        return f"{_spaced(re.escape(tags.opener + tags.before_key))} {_regex(key + re.escape(tags.after_key))}"

    def _tag_string(self, tags: Tags, string: BareString) -> str:
        """The value, and the closer."""
        closer, padding = json.dumps(tags.closer), json.dumps(tags.padding)
        if string.choices is not None:
            text = " | ".join(map(json.dumps, string.choices))
        elif string.shortest or string.longest is not None:
            length = f"/(?s:.{{{string.shortest},{'' if string.longest is None else string.longest}}})/"
            text = self.rule(f"{self._text_without(tags.closer)} & {length}", "TEXT")
        else:
            return self._lazy(f"{_ANYTHING} {closer}")
        text += ' | "null" | "None"' * string.nullable
        return self._lazy(f"{padding} ({text}) {padding} {closer}")


def _fits_tags(schema: Json) -> bool:
    """Whether the arguments can be held to the schema one by one. If not, the model writes them as one JSON object."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    return (
        schema.keys() <= _TAGGABLE | ANNOTATIONS
        and schema["type"] == "object"
        and isinstance(properties, dict)
        and (bool(properties) or schema.get("additionalProperties") is False)
        and all(isinstance(own, dict) and re.fullmatch(r"[^\s<>=\"']+", key) for key, own in properties.items())
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and not re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', dumps(schema))
    )
