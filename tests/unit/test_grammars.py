"""A grammar lets through every valid call that the parser would take, and the parser takes no other under it."""

import json
import random

import jsonschema
import pytest

from afmesh.router.internal.chat import MAX_TOOLS, CallableTools
from afmesh.router.internal.params import StructuredOutputs
from afmesh.router.text.grammars.reply import answer_constraint
from afmesh.router.text.markup import Markup
from afmesh.router.text.tokenizer import Tokenizer
from afmesh.spec.source import ModelSource
from afmesh.spec.vocabulary import compile_grammar, grammar_error, grammar_vocabulary
from support.checkpoints import VOCAB, wide
from support.replies import BY_NAME, accepts, allowed_tokens, matcher_of, parse

SCHEMA = {
    "type": "object",
    "$defs": {"unit": {"enum": ["C", "7"]}},
    "properties": {
        "city": {"type": "string", "minLength": 1, "maxLength": 6},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
FUNCTIONS = {"f": {"name": "f", "parameters": SCHEMA, "strict": True}, "g": {"name": "g", "strict": True}}
ARGUMENTS = '{"city": "Oslo", "days": 7}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
TAGGED = "<function=f>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n7\n</parameter>\n</function>\n"
KIMI = f"<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>"
STEP = wide(
    '<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|><steptml:invoke name="f">\n'
    '<steptml:parameter name="city">Oslo</steptml:parameter>\n<steptml:parameter name="days">7</steptml:parameter>\n'
    "</steptml:invoke><|tool_call_end|><|tool_calls_end|>"
)


@pytest.fixture(scope="module")
def tokenizer(marked_model):
    return Tokenizer(ModelSource(marked_model))


@pytest.fixture(scope="module")
def vocabulary(marked_model):
    return grammar_vocabulary(ModelSource(marked_model), "", VOCAB)


def calls_in(markup, text):
    return [(name, json.loads(arguments)) for name, arguments in parse(markup, text)[2]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Granite", f"<|tool_call|>[{CALL}]"),
        ("Granite", f'Sure. <tool_call>[{{"arguments": {ARGUMENTS}, "name": "f"}}]'),
        ("Granite", f'<tool_call>\n[\n  {{\n    "name": "f",\n    "arguments": {ARGUMENTS}\n  }}\n]'),
        ("Granite", f"[{CALL}]"),
        ("Mistral", f"[TOOL_CALLS] [{CALL}]"),
        ("Llama", f'{{"type": "function", "name": "f", "parameters": {ARGUMENTS}}}'),
        ("Qwen", f"Sure.\n<tool_call>\n{CALL}\n</tool_call>"),
        ("Qwen", f"{CALL}</tool_call>"),
        ("Qwen3-Coder", f"<tool_call>\n{TAGGED}</tool_call>"),
        ("Qwen3-Coder", f"I will look.\n{TAGGED}</tool_call>"),
        ("Kimi-K2", f"Now.<|tool_calls_section_begin|>{KIMI}<|tool_calls_section_end|>"),
        ("Kimi-K2", f"{KIMI}<|tool_calls_section_end|>"),
        ("Step-3", STEP),
    ],
)
def test_strictness_takes_a_call_as_the_model_writes_it(tokenizer, vocabulary, name, text):
    markup = Markup("none", BY_NAME[name], CallableTools(FUNCTIONS))
    matcher = matcher_of(markup, tokenizer, vocabulary)
    assert calls_in(markup, text) == [("f", json.loads(ARGUMENTS))]
    assert accepts(matcher, tokenizer.encode(text, False))
    assert not accepts(matcher, tokenizer.encode(text.replace("7", "70"), False))
    assert accepts(matcher, tokenizer.encode('Say {"name": "Ada"} or <b>.', False))
    pieces = text.replace("<tool_", "<\0tool_").split("\0")  # the opener in ordinary tokens
    assert accepts(matcher, [token for piece in pieces for token in tokenizer.encode(piece, False)])


@pytest.mark.parametrize("text", [f"Sure. <tool_call>[{CALL}]", f"[{CALL}]"])
def test_the_most_tools_still_make_a_grammar(tokenizer, vocabulary, text):
    others = {f"tool_{index}": FUNCTIONS["f"] | {"name": f"tool_{index}"} for index in range(MAX_TOOLS - 2)}
    matcher = matcher_of(Markup("none", BY_NAME["Granite"], CallableTools(FUNCTIONS | others)), tokenizer, vocabulary)
    assert [accepts(matcher, tokenizer.encode(text.replace("7", days), False)) for days in ("7", "0")] == [True, False]


@pytest.mark.parametrize("count", [255, 2000])  # the most that is not wide, and the most
@pytest.mark.parametrize("name", ["Qwen", "Qwen3-Coder", "Step-3"])
def test_a_tool_may_have_many_optional_arguments(tokenizer, vocabulary, name, count):
    properties = {f"{index * 7919 % 10_007}": {"type": "integer"} for index in range(count)}
    functions = {"f": {"name": "f", "parameters": {"properties": properties, "additionalProperties": False}}}
    matcher = matcher_of(Markup("none", BY_NAME[name], CallableTools(functions, required=True)), tokenizer, vocabulary)
    chance = random.Random(0)
    for _ in range(150):
        assert matcher.consume_token(chance.choice(allowed_tokens(matcher))), grammar_error(matcher)


@pytest.mark.parametrize("name", BY_NAME)
def test_whatever_a_grammar_allows_is_parsed_to_valid_calls(tokenizer, vocabulary, name):
    markup = Markup("none", BY_NAME[name], CallableTools(FUNCTIONS, required=True))
    fresh, chance = matcher_of(markup, tokenizer, vocabulary), random.Random(0)
    for _ in range(20):
        matcher, tokens = fresh.deep_copy(), []
        while not matcher.is_accepting():
            tokens.append(chance.choice(allowed_tokens(matcher)))
            assert matcher.consume_token(tokens[-1])
        calls = calls_in(markup, tokenizer.decode(tokens))
        assert calls
        for function, arguments in calls:
            jsonschema.validate(arguments, SCHEMA if function == "f" else {"const": {}})


@pytest.mark.parametrize(
    ("schema", "idle"),
    [
        ({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}}, True),
        ({"anyOf": [{"type": "string", "format": "path"}, {"type": "array", "uniqueItems": False}]}, True),
        ({"type": "number", "minimum": -1.7976931348623157e308, "if": {"const": 1}, "dependentRequired": {}}, True),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, True),
        ({"not": {}}, True),
        ({"type": "OBJECT", "properties": [], "required": None}, True),
        ({"type": ["list", "float"], "contains": {"const": 1}, "minContains": 0}, True),
        ({"not": {"type": "string"}}, False),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, False),
        ({"type": "array", "uniqueItems": True}, False),
        ({"type": "string", "format": "uri-reference"}, False),
        ({"type": "string", "pattern": r"^(?!\.)[a-z.]+$"}, False),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, False),
        ({"patternProperties": {"a": {}, "b": {}}, "additionalProperties": False}, False),
    ],
)
def test_only_strictness_refuses_a_schema_and_only_for_a_real_constraint(vocabulary, schema, idle):
    def compiles(strict):
        asked = StructuredOutputs.check({"json": {"properties": {"a": schema}}, "strict": strict})
        return not grammar_error(compile_grammar(vocabulary, "start: " + answer_constraint(asked, "").expression))

    assert (compiles(False), compiles(True)) == (True, idle)


def test_a_property_may_be_named_like_a_keyword(tokenizer, vocabulary):
    schema = {"properties": {"format": {"const": {"format": "path"}}, "then": {"type": "null"}}}
    grammar = "start: " + answer_constraint(StructuredOutputs.check({"json": schema}), "").expression
    texts = ('{"format": {"format": "path"}, "then": null}', '{"format": {}}', '{"then": 1}')
    matcher = compile_grammar(vocabulary, grammar)
    assert [accepts(matcher, tokenizer.encode(text, False)) for text in texts] == [True, False, False]
