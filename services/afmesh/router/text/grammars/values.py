"""The rules for a call's arguments: JSON, a tag for each, or Gemma's notation."""

import json
import re
from typing import Any

from afmesh.router.internal.validation import Json
from afmesh.router.text.arguments import BareString, bare_string, dumps, resolve
from afmesh.router.text.grammars.lark import ANYTHING, Rules, as_json, regex
from afmesh.router.text.markup import Markup, Tags
from afmesh.router.text.schemas import ANNOTATIONS, enforceable

ANY_OBJECT = {"type": "object"}
_SHARED = ("$defs", "definitions", "x-guidance")  # what a part of a schema needs of its root
_REMARKS = {*ANNOTATIONS, *_SHARED, "$schema"}
_OBJECT = {"type", "properties", "required", "additionalProperties"}
_TAG_KEY = r"[^\s<>=\"']+"
_BARE_KEY = r"[A-Za-z_$][A-Za-z0-9_$.\-]*"
_MAX_DEPTH = 32  # of Gemma's notation. What lies deeper is JSON


def arguments(rules: Rules, markup: Markup, function: Json) -> str:
    """What a family's own way cannot hold to the schema, the model writes as JSON."""
    tags, quote = markup.format.tags, markup.format.quote
    enforced = markup.tools.enforces(function)
    given = (function.get("parameters") or {"additionalProperties": False}) if enforced else {}
    schema = enforceable(ANY_OBJECT | given, enforced and bool(function.get("strict")))
    if tags and not enforced:
        head = _tag(rules, tags, "[^<>]{1,256}", "")
        return rules.rule(f"({head} {_string(rules, BareString(), tags.closer, tags.padding)})*")
    if tags and _comes_apart(schema) and _lists_properties(schema, _TAG_KEY):
        return _tagged(rules, tags, schema)
    if quote and _comes_apart(schema):
        return _Notation(rules, quote, schema).value(schema, 0)
    return rules.rule(('"\\n"? ' if tags else "") + rules.rule(as_json(schema)))


def _comes_apart(schema: Json) -> bool:
    """Whether each part keeps its meaning beside the root's definitions alone."""
    return not re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', dumps(schema))


def _part(root: Json, schema: Json) -> str:
    needed = _SHARED if '"$ref"' in dumps(schema) else ("x-guidance",)
    return as_json(schema | {key: root[key] for key in needed if key in root})


def _lists_properties(schema: Json, key_pattern: str) -> bool:
    """Whether an object can be held to the schema one property at a time."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    return (
        schema.keys() <= _OBJECT | _REMARKS
        and schema.get("type") == "object"
        and isinstance(properties, dict)
        and (bool(properties) or schema.get("additionalProperties") is False)
        and all(isinstance(own, dict) and re.fullmatch(key_pattern, key) for key, own in properties.items())
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
    )


def _string(rules: Rules, string: BareString, closer: str, padding: str = "", others: str = "") -> str:
    """The text, and the closer. `others` are further alternatives."""
    if string.choices is not None:
        text = " | ".join(map(json.dumps, string.choices))
    elif string.shortest or string.longest is not None:
        length = f"/(?s:.{{{string.shortest},{'' if string.longest is None else string.longest}}})/"
        text = rules.rule(f"{rules.text_without(closer)} & {length}", "TEXT")
    else:
        return rules.through(rules.text_without(closer), [closer], ANYTHING)
    padded = rules.rule(f"{json.dumps(padding)} ({text}{others}) {json.dumps(padding)}", "TEXT")
    return rules.through(padded, [closer], padded)


def _tagged(rules: Rules, tags: Tags, schema: Json) -> str:
    parts = []
    for key, own in schema.get("properties", {}).items():
        name, string = re.escape(key), bare_string(schema, own)
        if string is None:
            value = f'"\\n"? {rules.rule(_part(schema, own))} {rules.after_gap(tags.closer)}'
            part = f"{_tag(rules, tags, name, 'false')} {value}"
        else:
            null = ' | "null" | "None"' * (string.nullable and not tags.string_flag)
            part = f"{_tag(rules, tags, name, 'true')} {_string(rules, string, tags.closer, tags.padding, null)}"
            if string.nullable and tags.string_flag:
                part += f" | {_tag(rules, tags, name, 'false')} {rules.literal('null' + tags.closer)}"
        parts.append(f"({part}){'' if key in schema.get('required', []) else '?'}")
    return rules.rule(" ".join(parts) or '""')


def _tag(rules: Rules, tags: Tags, key: str, is_string: str) -> str:
    """All keys share the lexeme that has the gap, which the lexer would otherwise follow once for each."""
    opener = rules.after_gap(tags.opener + tags.before_key)
    if tags.value_opener:
        return f"{opener} {regex(key)} {rules.literal(tags.after_key)} {rules.after_gap(tags.value_opener)}"
    flag = f'" {tags.string_flag}="{is_string}' if tags.string_flag and is_string else ""
    return f"{opener} {regex(key + re.escape(flag + tags.after_key))}"


class _Notation:
    """Gemma's: like JSON, but with bare keys in alphabetical order, and with a marker for a quote."""

    def __init__(self, rules: Rules, quote: str, root: Json) -> None:
        self._rules, self._quote, self._root = rules, quote, root
        self._named: dict[str, str] = {}  # the rules of references

    def value(self, schema: Any, depth: int) -> str:
        own = {key: item for key, item in schema.items() if key not in _REMARKS} if isinstance(schema, dict) else schema
        if own is True or own == {}:
            return self._anything()
        if not isinstance(own, dict):
            return self._rules.rule(_part(self._root, {"allOf": [own]}))
        written = self._written(own, depth + 1) if depth < _MAX_DEPTH else None
        return self._rules.rule(written or _part(self._root, own))

    def _written(self, own: Json, depth: int) -> str | None:
        """None where it is written as in JSON, or has to be."""
        if (string := bare_string(self._root, own)) and not any(self._quote in text for text in string.choices or ()):
            return self._quoted(string) + ' | "null"' * string.nullable
        match own:
            case {"const": str()} if own.keys() <= {"const", "type"}:
                return self._written({"enum": [own["const"]], "type": own.get("type", "string")}, depth)
            case {"$ref": str(reference)} if len(own) == 1 and (target := resolve(self._root, reference)) is not None:
                if reference not in self._named:
                    self._named[reference] = self._rules.reserve()
                    self._rules.define(self._named[reference], self.value(target, depth))
                return self._named[reference]
            case {"anyOf": list(options)} if len(own) == 1:
                return " | ".join(self.value(option, depth) for option in options if not _admits_nothing(option))
            case {"type": [_, *_] as kinds} if not own.keys() & {"enum", "const"}:
                each = ({"type": k} if k == "null" else own | {"type": k} for k in dict.fromkeys(map(str, kinds)))
                return " | ".join(self.value(option, depth) for option in each)
            case {"type": "array"} if own.keys() <= {"type", "items", "minItems", "maxItems"}:
                return self._array(own, depth)
            case {"type": "object"} if _lists_properties(own, _BARE_KEY):
                return self._object(own, depth)
            case {"type": "object"} if own.keys() <= _OBJECT and not (own.get("properties") or own.get("required")):
                return self._map(self.value(own.get("additionalProperties", True), depth))
        return None

    def _quoted(self, string: BareString) -> str:
        return f"{self._rules.literal(self._quote)} {_string(self._rules, string, self._quote)}"

    def _array(self, own: Json, depth: int) -> str | None:
        fewest, most, items = own.get("minItems", 0), own.get("maxItems"), own.get("items", True)
        if type(fewest) is not int or fewest < 0 or isinstance(items, list) or _admits_nothing(items):
            return None
        if most is not None and (type(most) is not int or most < max(fewest, 1)):
            return None
        item = self.value(items, depth)
        more = f'("," {item}){{{max(fewest - 1, 0)},{"" if most is None else most - 1}}}' if most != 1 else ""
        return f'"[" ({item} {more}){"" if fewest else "?"} "]"'

    def _object(self, own: Json, depth: int) -> str:
        """From the last property back: `first` begins at one of those so far, and `rest` follows an earlier one."""
        first, rest = '""', ""
        for key in sorted(own.get("properties", {}), key=str.lower, reverse=True):
            required, schema = key in own.get("required", []), own["properties"][key]
            if _admits_nothing(schema) and not required:
                continue
            member = f"{json.dumps(key + ':')} {self.value(schema, depth)}"
            first = self._rules.rule(f"{member} {rest}" + ("" if required else f" | {first}"))
            rest = self._rules.rule(f'("," {member}){"" if required else "?"} {rest}')
        return f'"{{" {first} "}}"'

    def _map(self, value: str) -> str:
        member = self._rules.rule(f'({regex(_BARE_KEY)} | {self._quoted(BareString())}) ":" {value}')
        return f'"{{" ({member} ("," {member})*)? "}}"'

    def _anything(self) -> str:
        if "" not in self._named:
            name = self._named[""] = self._rules.reserve()
            scalar = self._rules.rule(as_json({"type": ["number", "boolean", "null"]}))
            ways = [scalar, self._quoted(BareString()), f'"[" ({name} ("," {name})*)? "]"', self._map(name)]
            self._rules.define(name, " | ".join(ways))
        return self._named[""]


def _admits_nothing(schema: Any) -> bool:
    """As `enforceable` writes it. Such a schema cannot be a rule of its own."""
    return schema is False or schema == {"allOf": [False]}
