"""The grammar of a whole reply, from its answer's format and its tools."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from llguidance import regex_to_lark

from afmesh.router.internal.chat import CallableTools
from afmesh.router.internal.params import StructuredOutputs
from afmesh.router.text.grammars.calls import FEW_TOOLS, thought_and_calls
from afmesh.router.text.grammars.channels import messages
from afmesh.router.text.grammars.lark import Rules, as_json
from afmesh.router.text.grammars.values import ANY_OBJECT
from afmesh.router.text.markup import Markup
from afmesh.router.text.schemas import enforceable, width
from afmesh.runtime.errors import InvalidRequest
from afmesh.spec.vocabulary import WIDE

MAX_GRAMMAR_BYTES = 512 << 10
_NARROW = 256  # alternatives, among which a mask takes about a millisecond


class Constraint(NamedTuple):
    """An expression in Lark, and the parameter that asked for it."""

    param: str
    expression: str
    lexeme: bool = False  # whether the lexer can follow it alone. The parser would try each alternative for each token
    width: int = 0


def answer_constraint(structured: StructuredOutputs, param: str) -> Constraint:
    if structured.regex is not None:
        return Constraint(param, f"/{regex_to_lark(structured.regex, 'dw')}/")
    if structured.choice is not None:
        return Constraint(param, " | ".join(map(json.dumps, structured.choice)), lexeme=True)
    schema = ANY_OBJECT if structured.json_ is None else structured.json_
    return Constraint(param, as_json(enforceable(schema, bool(structured.strict))), width=width(schema))


def build_grammar(answer: Constraint | None, markup: Markup, marker_ids: Mapping[str, int]) -> Constraint | None:
    """The whole grammar, if the reply needs one. Reasoning may come first, and is free."""
    tools = markup.tools
    if answer is None and not tools.constrained:
        return None
    rules, channels = Rules(markup.tokens(marker_ids)), markup.format.channels
    param, named = "tools", None
    if answer is not None and not tools.required:
        param, named = answer.param, rules.rule(answer.expression, "ANSWER" if answer.lexeme else "rule")
    start = messages(rules, markup, channels, named) if channels else thought_and_calls(rules, markup, named)
    grammar = "\n".join([f"start: {start}", *rules.lines])
    if (answer.width if answer else 0) + _width(tools) > _NARROW:
        grammar = WIDE + grammar
    if (size := len(grammar.encode())) > MAX_GRAMMAR_BYTES:
        raise InvalidRequest(f"{param} makes a grammar of {size} bytes; the limit is {MAX_GRAMMAR_BYTES}", param=param)
    return Constraint(param, grammar)


def _width(tools: CallableTools) -> int:
    each = [width(function.get("parameters")) for function in tools.functions.values() if tools.enforces(function)]
    return len(tools.functions) + (sum(each) if len(tools.functions) <= FEW_TOOLS else max(each, default=0))
