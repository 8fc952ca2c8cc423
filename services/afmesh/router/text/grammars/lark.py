"""A grammar's rules, and the pieces that they are made of.

llguidance's lexer is greedy, and never goes back. So free text and whatever may end it are one lazy lexeme.
"""

import json
import re
from collections.abc import Mapping, Sequence

from llguidance import regex_to_lark

from afmesh.router.internal.validation import Json
from afmesh.router.text.arguments import dumps

ANYTHING = "/(?s:.*)/"
GAP = r"[ \n]{0,20}"  # room for a model that indents, but not for ever


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern)}/"


def spaced(*patterns: str) -> str:
    return regex("".join(GAP + pattern for pattern in patterns))


def as_json(schema: Json) -> str:
    return f"%json {dumps(schema)}"


class Rules:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the markers, or parts of markers, that no text can stand for."""
        self._tokens = tokens
        self._any_token = re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self.lines: list[str] = []

    def reserve(self) -> str:
        """A name for `define`, for a rule that refers to itself."""
        self.lines.append("")
        return f"rule_{len(self.lines) - 1}"

    def define(self, name: str, expression: str) -> None:
        self.lines[int(name.removeprefix("rule_"))] = f"{name}: {expression}"

    def rule(self, expression: str, name: str = "rule", attribute: str = "") -> str:
        """One whose name is in capitals is a single lexeme."""
        if (key := (expression, name + attribute)) not in self._names:
            self._names[key] = f"{name}_{len(self.lines)}"
            self.lines.append(f"{self._names[key]}{attribute}: {expression}")
        return self._names[key]

    def lazy(self, expression: str) -> str:
        return self.rule(expression, attribute="[lazy]")

    def _split(self, text: str) -> tuple[str, str]:
        """What comes before its first token, and the rest."""
        at = found.start() if (found := self._any_token.search(text)) else len(text)
        return text[:at], text[at:]

    def literal(self, text: str) -> str:
        pieces = filter(None, self._any_token.split(text))
        return " ".join(
            f"<[{self._tokens[piece]}]>" if piece in self._tokens else json.dumps(piece) for piece in pieces
        )

    def after_gap(self, text: str) -> str:
        head, rest = self._split(text)
        return f"{spaced(re.escape(head))} {self.literal(rest)}"

    def text_without(self, *markers: str) -> str:
        """A marker can also be spelled out in ordinary tokens, and the reply's parser would take it for one."""
        any_marker = regex_to_lark("|".join(map(re.escape, markers)))
        return self.rule(f"{ANYTHING} & ~/(?s:.*)({any_marker})(?s:.*)/", "TEXT")

    def through(self, text: str, markers: Sequence[str], before_spelled: str = ANYTHING) -> str:
        """A text, and then any of the markers, with its tokens or spelled out."""
        ways = [self.lazy(f"{before_spelled} ({' | '.join(map(json.dumps, markers))})")]
        for head, rest in map(self._split, markers):
            if rest:
                ways.append(f"{self.rule(f'{text} {json.dumps(head)}', 'TEXT') if head else text} {self.literal(rest)}")
        return self.rule(" | ".join(ways))
