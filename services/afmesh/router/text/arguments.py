"""A call's arguments as a model spells them, to the JSON values that their schema asks for."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic_core import from_json

from afmesh.router.internal.validation import Json
from afmesh.router.text.schemas import ANNOTATIONS, TYPES, type_name

_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_LOOSE = re.compile(r"""(["'])((?:\\.|(?!\1).)*+)(\1?)|[A-Za-z]+|,(?=\s*[\]}])""", re.DOTALL)
_NOT_PLAIN = re.compile(r'\\u[0-9A-Fa-f]{4}|\\.|["\x00-\x1f]', re.DOTALL)


def escaped(text: str) -> str:
    """The inside of a string as JSON has it, though the model left a line break bare or made up an escape."""

    def mend(found: re.Match[str]) -> str:
        slash, character = found[0][:-1], found[0][-1]
        if len(slash) > 1 or (slash and character in "\"\\/bfnrt'"):
            return "'" if character == "'" else found[0]
        plain = {'"': '\\"', "\n": "\\n"}.get(character, character if character >= " " else f"\\u{ord(character):04x}")
        return "\\\\" * len(slash) + plain

    return _NOT_PLAIN.sub(mend, text)


def loads(text: str) -> Any:
    """Reads JSON, also with Python's quotes and words, or with trailing commas. Any other text is returned as it is."""

    def mend(found: re.Match[str]) -> str:
        if found[1]:
            return f'"{escaped(found[2])}"' if found[3] else found[0]
        return "" if found[0] == "," else _WORDS.get(found[0].lower(), found[0])

    try:
        value = from_json(_LOOSE.sub(mend, text), allow_inf_nan=False)
        json.dumps(value, allow_nan=False)  # 1e999 is read as infinity, which JSON cannot hold
    except ValueError:
        return text
    return value


def resolve(root: Json, reference: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


class Shape:
    """What schemas say of one value's type, through all their references and alternatives. They may be invalid."""

    def __init__(self, root: Json, *schemas: Any) -> None:
        self._root = root
        found: dict[int, Json] = {}
        pending = list(schemas)
        while pending:
            if isinstance(schema := pending.pop(), dict) and id(schema) not in found:
                found[id(schema)] = schema
                pending.append(resolve(root, schema.get("$ref")))
                pending += [item for key in ("anyOf", "oneOf", "allOf") for item in _listed(schema.get(key))]
        self._schemas = list(found.values())
        self._constants = [value for schema in self._schemas for value in _constants(schema)]
        self.types = {TYPES[type(value)] for value in self._constants}  # empty if any will do
        for schema in self._schemas:
            named = [name for name in _listed(schema.get("type")) or [schema.get("type")] if type(name) is str]
            self.types |= set(map(type_name, named))
            self.types |= {name for key, name in _IMPLIED_TYPES.items() if key in schema and not named}
            self.types |= {"null"} if named and schema.get("nullable") is True else set()
        self.types |= {"integer"} if "number" in self.types else set()

    def names(self) -> Iterator[str]:
        """Of the properties."""
        return (key for s in self._schemas if isinstance(own := s.get("properties"), dict) for key in own)

    def member(self, key: str) -> "Shape":
        named = [own[key] for s in self._schemas if isinstance(own := s.get("properties"), dict) and key in own]
        return Shape(self._root, *(named or [schema.get("additionalProperties") for schema in self._schemas]))

    def item(self, index: int) -> "Shape":
        placed = [_listed(s.get("prefixItems", s.get("items")))[index : index + 1] for s in self._schemas]
        return Shape(
            self._root, *(own[0] if own else s.get("items") for own, s in zip(placed, self._schemas, strict=True))
        )

    def admits(self, value: Any) -> bool:
        return not self.types or TYPES[type(value)] in self.types

    def typed(self, value: Any, text: str | None = None) -> Any:
        """The value in a type that the schema admits, if it plainly stands for one. `text` is how it was written."""
        if not self.admits(value):
            other = loads(value) if isinstance(value, str) else value
            if isinstance(other, float) and other.is_integer() and not self.admits(other):
                other = int(other)
            if self.admits(other):
                value = other
            elif "string" in self.types and value is not None:
                return dumps(value) if text is None else text
        if self.types and isinstance(value, dict):
            return {key: self.member(key).typed(item) for key, item in value.items()}
        if self.types and isinstance(value, list):
            return [self.item(index).typed(item) for index, item in enumerate(value)]
        return value

    @property
    def is_text(self) -> bool:
        """Whether a tag's value is a string, whatever it says."""
        return self.types == {"string"} and not self._constants

    def from_tag(self, text: str) -> Any:
        """Tags do not quote strings, so only the schema can tell 7 from "7"."""
        value = loads(text)
        if "string" not in self.types:
            return self.typed(value)
        plainly_other = isinstance(value, list | dict | None) or value in self._constants
        return self.typed(value) if plainly_other and self.admits(value) and text not in self._constants else text


def _constants(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def unquoted(text: str) -> str:
    """The inside of the JSON string for a text."""
    return dumps(text)[1:-1]


class BareString(NamedTuple):
    """A string that a grammar can hold to its schema with no quotes around it."""

    choices: list[str] | None = None  # None: any text of the right length
    shortest: int = 0
    longest: int | None = None
    nullable: bool = False


def bare_string(root: Json, schema: Any) -> BareString | None:
    """None if, under a grammar, a tag must hold this value as JSON."""
    nullable = False
    for _ in range(4):  # enough for an optional reference, and an end to circular ones
        own = {key: item for key, item in schema.items() if key not in ANNOTATIONS} if isinstance(schema, dict) else {}
        match own:
            case {"$ref": reference} if len(own) == 1:
                schema = resolve(root, reference)
            case {"anyOf": [schema, {"type": "null"}] | [{"type": "null"}, schema]} if len(own) == 1:
                nullable = True
            case {"enum": [_, *_] as choices} if own in ({"enum": choices}, {"enum": choices, "type": "string"}):
                plain = all(isinstance(choice, str) and "</" not in choice for choice in choices)
                return BareString(choices, nullable=nullable) if plain else None
            case {"type": "string" | ["string", "null"] | ["null", "string"] as kind}:
                shortest, longest = own.get("minLength", 0), own.get("maxLength")
                if own.keys() - {"type", "minLength", "maxLength"} or {type(shortest), type(longest or 0)} != {int}:
                    return None
                return BareString(None, shortest, longest, nullable or kind != "string")
    return None
