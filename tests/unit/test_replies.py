"""The parser of reasoning and tool calls finds the same reply however the text is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afmesh.router.internal.chat import CallableTools
from afmesh.router.text.markup import Markup
from afmesh.router.text.replies.parser import ReplyParser
from support.checkpoints import wide
from support.replies import BY_NAME, parse

seeded = settings(max_examples=150, deadline=None, derandomize=True)

WITH_JSON = ["DeepSeek-V3", "DeepSeek-V3.1", "Step-3", "Kimi-K2", "Qwen3-Coder", "Mistral", "Qwen", "Granite", "Llama"]
TYPES = {"city": {"type": "string"}, "days": {"type": "integer"}, "hot": {"type": "boolean"}}
TOOLS = CallableTools({"f": {"parameters": {"properties": TYPES}}, "g": {}})
INVOKE = "<|tool_call_begin|>function<|tool_sep|><steptml:invoke name="
FRAGMENTS = [
    *map(wide, ("<|tool~calls~begin|><|tool~call~begin|>f", "<|tool~sep|>", f'<|tool_calls_begin|>{INVOKE}"f">')),
    *("\n```json\n", '<steptml:parameter name="city">', "</steptml:parameter>", "[TOOL_CALLS]"),
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<function=f>", "<parameter=city>"),
    *("</parameter>", "</function>", '{"name": "f"', '"arguments": ', '"parameters":', *'{}[]",;:\\<é \n'),
    *(
        "<|tool_call_begin|>functions.f:0",
        "<|tool_call_argument_begin|>",
        *("<city>", "</city>", "<f>", "<tools>", "\\u00", "e9", "name", "f"),
        "'",
        "True",
        "7",
        '{"days": ',
        "\n<parameter=",
    ),
]

cuts = st.lists(st.integers(0, 300))
values = st.recursive(
    st.none() | st.integers() | st.lists(st.sampled_from(FRAGMENTS), max_size=3).map("".join),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text('a"}', max_size=2), inner, max_size=2),
    max_leaves=4,
)
calls = st.lists(
    st.tuples(st.sampled_from("fg"), st.dictionaries(st.text("ab", max_size=2), values, max_size=2)), max_size=3
)


def written(name, calls):
    """As each family's template shows them."""
    key = "parameters" if name == "Llama" else "arguments"
    objects = [json.dumps({"name": function, key: arguments}) for function, arguments in calls]
    fenced = "\n".join(
        f"<|tool~call~begin|>function<|tool~sep|>{f}\n```json\n{{{i}}}\n```<|tool~call~end|>"
        for i, (f, _) in enumerate(calls)
    )
    bare = "".join(f"<|tool~call~begin|>{f}<|tool~sep|>{{{i}}}<|tool~call~end|>" for i, (f, _) in enumerate(calls))
    invoked = "".join(f'{INVOKE}"{f}">{{{i}}}</steptml:invoke><|tool_call_end|>' for i, (f, _) in enumerate(calls))
    kimi = "".join(
        f"<|tool_call_begin|>functions.{f}:{i}<|tool_call_argument_begin|>{{{i}}}<|tool_call_end|>"
        for i, (f, _) in enumerate(calls)
    )
    texts = [json.dumps(arguments) for _, arguments in calls]
    return {
        "DeepSeek-V3": wide(f"<|tool~calls~begin|>{fenced}<|tool~calls~end|>").format(*texts),
        "DeepSeek-V3.1": wide(f"<|tool~calls~begin|>{bare}<|tool~calls~end|>").format(*texts),
        "Step-3": wide(f"<|tool_calls_begin|>{invoked}<|tool_calls_end|>").format(*texts),
        "Kimi-K2": f"<|tool_calls_section_begin|>{kimi}<|tool_calls_section_end|>".format(*texts),
        "Qwen3-Coder": "\n".join(f"<tool_call>\n{item}\n</tool_call>" for item in objects),
        "Mistral": f"[TOOL_CALLS] [{', '.join(objects)}]",
        "Qwen": "\n".join(f"<tool_call>\n{item}\n</tool_call>" for item in objects),
        "Granite": f"<|tool_call|>[{', '.join(objects)}]",
        "Llama": "; ".join(objects),
        "none": f"[{', '.join(objects)}]",
    }[name]


@seeded
@given(name=st.sampled_from([*WITH_JSON, "none"]), calls=calls, thought=st.sampled_from(["", "a <b"]), cuts=cuts)
def test_what_was_written_is_found(name, calls, thought, cuts):
    content = "Sure: 1 < 2." if BY_NAME[name].openers or not calls else ""
    text = (f"<think>\n{thought}\n</think>\n\n" if thought else "") + content
    text += "\n" + written(name, calls) if calls else ""
    expected = [(function, json.dumps(arguments)) for function, arguments in calls]
    *rest, found = parse(Markup("optional", BY_NAME[name], TOOLS), text, cuts)
    assert (*rest, [(f, json.dumps(json.loads(arguments))) for f, arguments in found]) == (thought, content, expected)


@settings(seeded, max_examples=600)
@given(
    name=st.sampled_from(list(BY_NAME)),
    reasoning=st.sampled_from(["none", "optional", "open"]),
    text=st.lists(st.sampled_from([*FRAGMENTS, '<tool_call>{"name": "f", "arguments": {']), max_size=20).map("".join),
    cuts=cuts,
)
def test_any_text_gives_one_reply_however_it_is_cut(name, reasoning, text, cuts):
    markup = Markup(reasoning, BY_NAME[name], TOOLS)
    assert parse(markup, text) == parse(markup, text, cuts) == parse(markup, text, range(len(text)))


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("Llama", '{"name": "Ada", "parameters": {}}', None, []),
        ("Llama", '[1, {"a": 2}] is a list ', None, []),
        ("Llama", '{"type": "function", "name": "f", "parameters": {"a": 1}}', "", [("f", '{"a": 1}')]),
        ("Qwen", "Write <tool_call> to call, or <tool", None, []),
        ("Qwen", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call> Done.', "Done.", [("f", '{"a": 1}')]),
        ("Qwen", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [("f", '{"a": 1}')]),
        ("Qwen", '<tool_call>\n{"name": "f", "arguments": {"a": "cut', "", [("f", '{"a": "cut')]),
        ("Mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]', "", [("f", '{"a": 1}')]),
        (
            "Step-3",
            wide(
                f'Now.\n<|tool_calls_begin|>\n{INVOKE}"f">\n<steptml:parameter name="city">a < 7</steptml:parameter>\n'
                '<steptml:parameter name="days">7</steptml:parameter>\n</steptml:invoke><|tool_call_end|>\n'
                '<|tool_call_begin|><steptml:invoke name="g"></steptml:invoke><|tool_call_end|><|tool_calls_end|>'
            ),
            "Now.",
            [("f", '{"city": "a < 7", "days": 7}'), ("g", "{}")],
        ),
        ("Granite", '<tool_call>[{"name": "g"}]', "", [("g", "{}")]),
        ("Kimi-K2", "<|tool_call_begin|>functions.g:1<|tool_call_end|>", "", [("g", "{}")]),
        (
            "Qwen3-Coder",
            "<tool_call><function=f><parameter=days>7</parameter>\n<tool_call><function=g></function></tool_call>",
            "",
            [("f", '{"days": 7}'), ("g", "{}")],
        ),
        ("Qwen", '<tools>{"name": "f", "description": "Tells."}</tools> is what I have.', None, []),
        (
            "Qwen",
            "<tool_call>\n<function=f>\n<parameter=city>\n7\n two\n</parameter>\n<parameter=days>\n7\n</parameter>\n"
            "<parameter=hot>\nTrue\n</parameter>\n</function>\n</tool_call>",
            "",
            [("f", '{"city": "7\\n two", "days": 7, "hot": true}')],
        ),
    ],
)
def test_what_models_also_write(name, text, content, calls):
    expected = ("", text if content is None else content, calls)
    assert parse(Markup("none", BY_NAME[name], TOOLS), text, range(len(text))) == expected


OSLO = [("f", '{"city": "Oslo", "days": 7}')]
CALL = '{"name": "f", "arguments": {"city": "Oslo", "days": 7}}'
TAGGED = "<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n7\n</parameter>\n"
KIMI = '<|tool_call_begin|> functions.f:12 <|tool_call_argument_begin|> {"city": "Oslo", "days": 7} <|tool_call_end|>'


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        *(
            (name, "I will look.", text)
            for name in ("Qwen", "Qwen3-Coder")
            for text in [
                f"\n<function=f>\n{TAGGED}</function>\n</tool_call>",
                f"<function=f>{TAGGED}</function>",
                f"<tool_call><tool_call><function=f>{TAGGED}</tool_call>",
                "<tool_call><function=f><parameter=city>\nOslo\n<parameter=days>\n7\n</function>\n</tool_call>",
                "<tool_call><function=f\n<parameter=city>Oslo</parameter><parameter=days\n7</tool_call>",
                '<tool_call><function name="f"><parameter name="city">Oslo</parameter><parameter=days>7.0</parameter>',
                '<tool_call><function=functions.f>{"city": "Oslo", "days": 7}</function></tool_call>',
                f"<tool_call>\nfunction=f>\n{TAGGED}</function>\n</function>\n</tool_call>",
                f"<tool_call>\n<function = f>\n{TAGGED}</parameter>\n</function>\n<tool_call>",
                f"<tool_call>\n<f>\n{TAGGED}</f>\n</tool_call>",
                "<tool_call><function=f><parameter=city>\nOslo\n</city>\n<parameter=days>7</days></function>",
                "<tool_call><function=f>\n<city>Oslo</city>\n<days>7</days>\n</function></tool_call>",
                "<tool_call><function=f><parameter=city>Oslo<parameter=days>7</function></tool_call>",
                "<tool_call><function=f><parameter=city=Oslo</parameter><parameter=days=7</parameter></tool_call>",
                f"<tool_call>{{{CALL}}}\n<tool_call>\n",
                '<tool_call>{name: "f", arguments: {city: "Oslo" "days": 7}}</tool_call>',
                '<tool_call>{"name": "f", "city": "Oslo", "days": 7}</tool_call>',
                '<tool_call>{"name": "f", {"city": "Oslo", "days": 7}}</tool_call>',
                '<tool_call>f\n{"city": "Oslo", "days": 7}</tool_call>',
                f"\n{CALL}\n</tool_call>",
                f"<tool_call>\n```json\n{CALL}\n```\n</tool_call>",
                f"<tool_call>{CALL}}}</tool_call>",
                f"<tool_call>{CALL[:-2]}\n</tool_call>",
                "<tool_call>{'name': 'f', 'args': {'city': 'Oslo', days: '7',},}</tool_call>",
                f'<tool_call>{{"type": "function", "function": {CALL}}}</tool_call>',
                '<tool_call>{"arguments": {"city": "Oslo", "days": "7"}, "name": "f"</tool_call>',
            ]
        ),
        ("Qwen", "", f"```json\n{CALL}\n```"),
        ("Qwen", "Now.", f"<tools>\n{CALL}\n</tools>"),
        ("Qwen", "Now.", f"<function_call>\n{CALL}\n</function_call>"),
        ("Granite", "", f"[{CALL}]"),
        ("Granite", "", f"<tool_call>[{CALL}]</tool_call>"),
        ("Mistral", "", f" [{CALL}]"),
        ("Llama", "", '{"name": "f", "parameters": {"city": "Oslo", "days": "7"}}'),
        ("Kimi-K2", "Now.", f"<|tool_calls_section_begin|>\n{KIMI}\n<|tool_calls_section_end|>"),
        ("Kimi-K2", "Now.", KIMI),
        ("Kimi-K2", "Now.", KIMI.replace("<|tool_call_begin|>", "<|tool_calls_section_begin|>")),
        ("DeepSeek-V3", "", wide('<|tool~call~begin|>function<|tool~sep|>f\n{"city": "Oslo", "days": 7}')),
    ],
)
def test_a_slip_whose_meaning_is_plain_is_a_call(name, content, text):
    for cuts in ((), range(len(content + text))):
        assert parse(Markup("none", BY_NAME[name], TOOLS), content + text, cuts) == ("", content, OSLO)


@pytest.mark.parametrize(
    "text", ["Write <function=other> so.", f"You could send {CALL} to it.", '{"name": "f", "age": 7}', "[1] ```json"]
)
def test_what_only_resembles_a_call_is_text(text):
    assert parse(Markup("none", BY_NAME["Qwen"], TOOLS), text, range(len(text))) == ("", text, [])


def test_a_call_in_a_thought_counts_only_if_it_ends_the_reply():
    markup, text = Markup("open", BY_NAME["Qwen"], TOOLS), f"Hm.\n<tool_call>{CALL}</tool_call>"
    assert parse(markup, text, range(len(text))) == ("Hm.", "", OSLO)
    assert parse(markup, text + "</think>No.", range(len(text))) == (text, "No.", [])


def test_a_structured_answer_is_never_taken_for_a_call():
    assert parse(Markup("none", BY_NAME["Qwen"], TOOLS, formatted=True), CALL) == ("", CALL, [])


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('"say "hi" now"', 'say "hi" now'),
        ('"say "hi""', 'say "hi"'),
        ("'it's'", "it's"),
        ('""', ""),
        (r'"C:\users \u00e9\ud83d\ude00"', "C:\\users é😀"),
    ],
)
def test_a_string_with_a_slip_becomes_json(written, value):
    text = f'<tool_call>{{"name": "f", "arguments": {{"city": {written}, "days": 7}}}}</tool_call>'
    for cuts in ((), range(len(text))):
        [(_, arguments)] = parse(Markup("none", BY_NAME["Qwen"], TOOLS), text, cuts)[2]
        assert json.loads(arguments) == {"city": value, "days": 7}


def test_a_string_streams_and_is_made_valid():
    parser = ReplyParser(Markup("none", BY_NAME["Qwen"], TOOLS))
    parts = parser.feed('<tool_call>{"name": "f", "arguments": {"city": "a\n\\d\\\'\\"', last=False)
    assert json.loads(parts.calls[0].arguments + '"}') == {"city": "a\n\\d'\""}


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"$ref": "#/$defs/code"}, "007", "007"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "true", "true"),
        ({"oneOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}, "7", "7"),
        ({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}, "None", None),
        ({"type": "STRING", "nullable": True}, "null", None),
        ({"type": "str"}, "null", "null"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, "a"]}, "1", 1),
        ({"const": "2.0"}, "2.0", "2.0"),
        ({"type": "string"}, '{"a":1}', '{"a":1}'),
        ({"type": "string"}, "<a>\n</parameter> <b></function> b", "<a>\n</parameter> <b></function> b"),
        ({"type": "string"}, "<a>1</a>", "<a>1</a>"),
        ({"type": "string"}, "<parameter>1</parameter>", "<parameter>1</parameter>"),
        *(
            ({"type": "string"}, xml, xml)
            for xml in ("1</a>", "  </parameter>", '<parameter name="x">1</parameter>\n<parameter name="y"/>')
        ),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": ["string", "array"]}, "[1]", [1]),
        ({"type": "boolean"}, "FALSE", False),
        ({"type": "integer"}, '"7"', 7),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, " 1e3 ", 1000.0),
        ({"items": {"type": "integer"}}, "['1', 2.0,]", [1, 2]),
        (
            {"additionalProperties": {"type": "string"}, "type": "object"},
            "{'a': 1, 'b': \"it's\"}",
            {"a": "1", "b": "it's"},
        ),
        ({"$ref": "#/properties/a"}, "{'on': True}", {"on": True}),
    ],
)
def test_an_argument_gets_the_type_of_its_schema(schema, written, value):
    tools = CallableTools({"f": {"parameters": {"$defs": {"code": {"type": "string"}}, "properties": {"a": schema}}}})
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert parse(Markup("none", BY_NAME["Qwen3-Coder"], tools), text)[2] == [("f", json.dumps({"a": value}))]


def test_only_the_first_call_counts_without_parallel_calls():
    markup = Markup("none", BY_NAME["Qwen"], CallableTools(TOOLS.functions, parallel=False))
    assert parse(markup, written("Qwen", [("f", {"a": 1}), ("g", {"b": 2})])) == ("", "", [("f", '{"a": 1}')])
