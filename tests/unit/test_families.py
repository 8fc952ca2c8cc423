"""Each family's replies, through the parser and through grammars, whatever kind of token its markers are."""

import json
import random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afmesh.router.internal.chat import MAX_TOOLS, CallableTools, Chat
from afmesh.router.internal.params import StructuredOutputs
from afmesh.router.text.grammars.reply import answer_constraint
from afmesh.router.text.markup import Markup
from afmesh.router.text.replies.parser import ReplyParser
from afmesh.router.text.tokenizer import Tokenizer
from afmesh.spec.source import ModelSource
from afmesh.spec.vocabulary import grammar_vocabulary
from support.checkpoints import VOCAB, wide
from support.families import DSML, FAMILIES, MARKERS, copy_with_family_markers
from support.replies import BY_NAME, accepts, allowed_tokens, matcher_of, parse

STOP = {"type": "object", "properties": {"at": {"type": "string"}, "next": {"$ref": "#/$defs/stop"}}}
SCHEMA = {
    "type": "object",
    "$defs": {"stop": STOP | {"additionalProperties": False}},
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "hot": {"type": "boolean"},
        "note": {"type": ["string", "null"]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
        "unit": {"enum": ["C", "7"]},
        "zip": {"type": "string", "pattern": "^[0-9]{2}$"},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
FUNCTIONS = {"f": {"name": "f", "parameters": SCHEMA}, "f_2": {"name": "f_2"}}
STRICT = {name: function | {"strict": True} for name, function in FUNCTIONS.items()}
STOPS = [{"at": "a,b:}", "next": {"at": "1"}}, {}]
ARGUMENTS = {"city": ' "Łódź" <b>\\n\n{ ', "days": 7, "hot": True, "note": None, "stops": STOPS, "unit": "7"}
CALLS = [("f", ARGUMENTS), ("f_2", {}), ("f", {"city": "12", "days": 1})]
OSLO = [("f", '{"city": "Oslo", "days": 7}')]
each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def markup_of(family, functions=FUNCTIONS, thinks=True, formatted=False, **choice):
    reasoning = family.reasoning if thinks else "none"
    return Markup(reasoning, BY_NAME[family.format], CallableTools(functions, **choice), formatted)


def read(markup, text):
    """The same whole and a character at a time."""
    *texts, calls = whole = parse(markup, text)
    assert parse(markup, text, range(len(text))) == whole
    return *texts, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.fixture(scope="module")
def folders(model, tmp_path_factory):
    kinds = {"special": True, "added": False, "spelled": None}
    return {kind: copy_with_family_markers(model, tmp_path_factory.mktemp(kind), kinds[kind]) for kind in kinds}


class Tokens:
    def __init__(self, folder):
        self.tokenizer = Tokenizer(ModelSource(folder))
        self._vocabulary = grammar_vocabulary(ModelSource(folder), "", VOCAB)

    def matcher(self, markup, answer=None):
        return matcher_of(markup, self.tokenizer, self._vocabulary, answer)

    def allow(self, markup, *texts, answer=None):
        matcher = self.matcher(markup, answer)
        return [accepts(matcher, self.tokenizer.encode(text, False)) for text in texts]


@pytest.fixture(scope="module", params=["special", "added", "spelled"])
def tokens(folders, request):
    return Tokens(folders[request.param])


@pytest.fixture(scope="module")
def special(folders):
    return Tokens(folders["special"])


@each_family
@pytest.mark.parametrize(("text", "calls"), [("So: 1 < 2.", []), ("", CALLS), ("One moment.", CALLS)])
def test_what_was_written_is_found(family, text, calls):
    assert read(markup_of(family), family.write("Hm, <b>.", text, calls)) == ("Hm, <b>.", text, calls)
    assert read(markup_of(family, thinks=False), family.write("", text, calls)) == ("", text, calls)


@each_family
def test_arguments_get_the_types_of_their_schema(family):
    written = family.write("", "", [("f", {"city": 12, "days": "7", "hot": "true"})])
    assert read(markup_of(family, thinks=False), written)[2] == [("f", {"city": "12", "days": 7, "hot": True})]


@each_family
def test_a_thought_and_a_string_stream_and_a_cut_loses_neither(family):
    text = family.write("Look it up", "", [("f", {"city": "Far away", "days": 7, "stops": STOPS})])
    assert "".join(ReplyParser(markup_of(family)).feed(text.partition(" up")[0], False).reasoning) == "Look it"
    assert ReplyParser(markup_of(family)).feed(text.partition(" away")[0], False).calls[0].arguments == '{"city": "Far'
    for word in ("Look", "Far", "a,b"):
        for end in range(text.index(word) + len(word), len(text)):
            assert word in str(parse(markup_of(family), text[:end]))


@each_family
def test_without_tools_a_call_is_text(family):
    reasoning, content, calls = parse(markup_of(family, {}), family.write("Hm", "", [("f", {"city": "Oslo"})]))
    assert (reasoning, "Oslo" in content, calls) == ("Hm", True, [])


PIECES = [*MARKERS, *'{}[]",:<>= \n7fé', "call:f", "city", "thought", "final", "analysis", " to=functions.f"]


@settings(max_examples=500, deadline=None, derandomize=True)
@given(family=st.sampled_from(list(FAMILIES.values())), data=st.data())
def test_a_damaged_reply_is_read_alike_however_it_is_cut(family, data):
    text = family.write("Hm", "So", CALLS[::2])
    for at, length, piece in data.draw(
        st.lists(st.tuples(st.integers(0, len(text)), st.integers(0, 30), st.sampled_from(PIECES)), max_size=4)
    ):
        text = text[:at] + piece + text[at + length :]
    assert parse(markup_of(family), text) == parse(markup_of(family), text, range(len(text)))


JSON = '{"city":"Oslo","days":7}'
NEXT = "<|end|><|start|>assistant"
INVOKED = '<parameter name="city">Oslo</parameter><parameter name=days>7</parameter></invoke>'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gpt-oss", f" to=functions.f<|channel|>commentary json<|message|>{JSON}<|call|>"),
        ("gpt-oss", f"<|channel|>commentary to=functions.f<|constrain|>json<|message|>{JSON}}}"),
        ("gpt-oss", f"<|start|>assistant<|channel|>analysis to=f code<|message|>\n{JSON}<|end|>"),
        ("gpt-oss", f"<|channel|>commentary to=functions.f<|channel|>commentary<|message|>{JSON}"),
        ("gpt-oss", f"<|channel|>commentary to=functions.f {JSON}<|call|>"),
        ("Gemma-4", '<|channel>thought\n<channel|>call:f{city:<|"|>Oslo<|"|>,days:7}'),
        ("Gemma-4", '<|tool_call>:f{<|"|>city<|"|>: "Oslo", days: <|"|>7<|"|><tool_call|>'),
        ("Gemma-4", f"<|tool_call>call:f{JSON}<tool_call|>"),
        ("GLM", "<tool_call>f<arg_key>city<arg_value>Oslo<arg_key>days</arg_key><arg_value>7</tool_call>"),
        ("GLM", f"<tool_call>\nf\n{JSON}</tool_call>"),
        ("GLM", f'<tool_call>{{"name": "f", "arguments": {JSON}}}</tool_call>'),
        ("MiniMax-M2", f'<invoke name="f">{INVOKED}</minimax:tool_call>'),
        ("MiniMax-M2", f"<minimax:tool_call><invoke name=f>{INVOKED}"),
        ("DeepSeek-V3.2", f'<{DSML}invoke name="f">{INVOKED}'.replace("<p", f"<{DSML}p").replace("</", f"</{DSML}")),
        ("DeepSeek-V3.2", f'<{DSML}function_calls><{DSML}invoke name="f">\n{JSON}\n</{DSML}invoke>'),
    ],
)
def test_a_slip_whose_meaning_is_plain_is_a_call(name, text):
    for cuts in ((), range(len(text))):
        assert parse(Markup("none", BY_NAME[name], CallableTools(FUNCTIONS)), text, cuts) == ("", "", OSLO)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gpt-oss", "No header, and <|end|> amid it."),
        ("Gemma-4", "I recall: f is fine. You call:other{a:1}, after <|tool_call> or so."),
        ("GLM", "Write <tool_call> to call, as in <tool_call>name\nand so on."),
        ("MiniMax-M2", 'Ant has <invoke name="other">, and <minimax:tool_call> is mine.'),
    ],
)
def test_what_only_resembles_a_call_is_text(name, text):
    assert read(Markup("none", BY_NAME[name], CallableTools(FUNCTIONS)), text) == ("", text, [])


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"<|channel|>analysis<|message|>a{NEXT}<|channel|>analysis<|message|>b", "a\nb", "", []),
        (f"<|channel|>commentary<|message|>a{NEXT}<|channel|>final<|message|>b<|return|>", "", "a\nb", []),
        ("<|channel|>analysis<|message|>a<|channel|>final <|constrain|>JSON<|message|>{}", "a", "{}", []),
        ("<|channel|>final<|message|> <|channel|>final, <|end|>!", "", " <|channel|>final, <|end|>!", []),
        (f"<|channel|>We think.{NEXT}<|channel|>final Yes", "", "We think.\nYes", []),
        ("<|channel|>analysis We think.<|message|>So", "We think.\nSo", "", []),
        ("<|channel|>analysis to=python code<|message|>print(1)", "print(1)", "", []),
        ("<|channel|>commentary to=assistant<|message|>{}", "", "{}", []),
        ("<|channel|>commentary to=functions.we", "", "to=functions.we", []),
        ("<|channel|>analysis to=browser.open<|message|>{}", "", "", [("browser.open", "{}")]),
        ("<|channel|>commentary to=functions.f<|message|>Oslo", "", "", [("f", "Oslo")]),
        (" to=f<|message|><|call|><|start|>assistant to=f_2<|message|>{}", "", "", [("f", "{}"), ("f_2", "{}")]),
    ],
)
def test_where_each_of_gpt_osss_messages_goes(text, reasoning, content, calls):
    for cuts in ((), range(len(text))):
        assert parse(markup_of(FAMILIES["gpt-oss"]), text, cuts) == (reasoning, content, calls)


def test_deepseek_says_which_values_are_strings():
    family, calls = FAMILIES["DeepSeek V3.2"], [("f_2", {"a": "7", "b": 7, "c": "[]", "d": []})]
    assert read(markup_of(family), family.write("Hm", "", calls))[2] == calls


@each_family
@pytest.mark.parametrize("thought", ["Hm, <b>.", ""])
def test_a_grammar_takes_calls_as_the_family_writes_them(tokens, family, thought):
    wrong = [("f", ARGUMENTS | {"stops": [{"at": 1}]})], [("f", {"city": "Oslo"})], [("g", {})]
    texts = [family.write(thought, "", calls) for calls in (CALLS, CALLS[:1], *wrong)]
    texts += [family.write(thought, "So.", calls) for calls in (CALLS, [])]
    refused, thinks = [False] * len(wrong), bool(thought)
    required, strict = markup_of(family, thinks=thinks, required=True), markup_of(family, STRICT, thinks)
    assert tokens.allow(required, *texts) == [True, True, *refused, False, False]
    assert tokens.allow(strict, *texts) == [True, True, *refused, True, True]
    assert tokens.allow(markup_of(family, thinks=thinks, required=True, parallel=False), *texts[:2]) == [False, True]
    assert read(required, texts[0]) == read(strict, texts[0]) == (thought, "", CALLS)


@each_family
def test_a_tool_that_is_not_strict_takes_any_arguments_beside_one_that_is(tokens, family):
    markup = markup_of(family, STRICT | {"g": {"name": "g"}})
    calls = [("g", {"a": "text", "b": [1.5, {"c": None, "d": "e"}]})]
    assert tokens.allow(markup, text := family.write("Hm", "", calls)) == [True]
    assert read(markup, text)[2] == calls


@each_family
@pytest.mark.parametrize("functions", [{}, STRICT], ids=["alone", "beside tools"])
def test_a_format_holds_the_answer_after_the_reasoning(tokens, family, functions):
    answer = answer_constraint(StructuredOutputs.check({"json": {"const": {"a": 1}}}), "")
    texts = [family.write("Hm", *reply) for reply in (('{"a": 1}', []), ('{"a": 2}', []), ("", CALLS))]
    markup = markup_of(family, functions, formatted=True)
    assert tokens.allow(markup, *texts, answer=answer) == [True, False, bool(functions)]
    assert read(markup, texts[0]) == ("Hm", '{"a": 1}', [])


@each_family
def test_whatever_a_grammar_allows_is_parsed_to_valid_calls(special, family):
    markup, chance = markup_of(family, required=True), random.Random(0)
    fresh = special.matcher(markup)
    likely = [special.tokenizer.encode(text, False) for text in (*MARKERS, '"', "</parameter>", f"</{DSML}parameter>")]
    for _ in range(25):
        matcher, drawn = fresh.deep_copy(), []
        while not matcher.is_accepting():
            run = chance.choice(likely)  # or free text would hardly ever end
            run = run if matcher.validate_tokens(run) == len(run) else [chance.choice(allowed_tokens(matcher))]
            assert matcher.consume_tokens(run)
            drawn += run
        _, content, calls = read(markup, special.tokenizer.decode(drawn))
        assert (content, bool(calls)) == ("", True)
        for name, arguments in calls:
            jsonschema.validate(arguments, SCHEMA if name == "f" else {"const": {}})


@each_family
def test_the_most_tools_and_many_optional_arguments_still_make_a_grammar(special, family):
    small = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
    wide_schema = {"properties": {f"p{index:03}": {"type": "integer"} for index in range(500)}}
    functions = {
        f"tool_{i}": {"name": f"tool_{i}", "parameters": small if i else wide_schema} for i in range(MAX_TOOLS)
    }
    calls = [("tool_0", {"p007": 1, "p499": 2}), ("tool_51", {"city": "Oslo"})]
    assert special.allow(markup_of(family, functions, required=True), family.write("Hm", "", calls)) == [True]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "array", "items": {"const": "a"}, "minItems": 2}, '[<|"|>a<|"|>,<|"|>a<|"|>]', '[<|"|>a<|"|>]'),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, '{a:1,<|"|>b c<|"|>:2}', "{a:true}"),
        ({"anyOf": [{"not": {}}, {"type": "integer"}, {"type": "string"}]}, '<|"|>a<|"|>', "null"),
        ({"type": ["array", "null"], "items": {"type": "string"}}, '[<|"|><|"|>]', "[1]"),
        ({}, '{a:[1,<|"|>b<|"|>]}', "b"),
        ({"type": "string", "format": "date"}, '"2025-01-31"', '"soon"'),
        ({"type": "object", "properties": {"b c": {"type": "null"}}, "required": ["b c"]}, '{"b c": null}', "{}"),
    ],
)
def test_gemmas_notation_is_held_to_a_schema_and_is_json_where_it_cannot_be(special, schema, valid, invalid):
    parameters = {"properties": {"a": schema}}
    markup = markup_of(FAMILIES["Gemma 4"], {"f": {"name": "f", "parameters": parameters}}, required=True)
    texts = [f"<|tool_call>call:f{{a:{value}}}<tool_call|>" for value in (valid, invalid)]
    assert special.allow(markup, *texts) == [True, False]
    jsonschema.validate(read(markup, texts[0])[2][0][1], parameters)


ASKED = {"role": "user", "content": "Go"}
TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"enum": [1], "default": 1}}}}}
]
CALLED = [{"id": name, "function": {"name": name, "arguments": '{"a": "é", "b": [1]}'}} for name in "fg"]
TURN = [
    ASKED,
    {"role": "assistant", "reasoning": "Hm", "content": "Wait", "tool_calls": CALLED},
    *({"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"),
]


def prompt_and_markup(folders, family, messages, **more):
    template, chat = Tokenizer(ModelSource(folders["special"]), family.template).template, {"messages": messages} | more
    prompt = template.render(chat := Chat.check(chat))
    return prompt, template.markup(chat.callable_tools(), prompt, chat.begun)


@each_family
def test_the_template_tells_the_format_and_whether_the_model_thinks(folders, family):
    asked = [{"role": "user", "content": "".join(MARKERS)}]  # which changes nothing
    for effort, reasoning in (("high", family.reasoning), ("none", "none")):
        markup = prompt_and_markup(folders, family, asked, tools=TOOLS, reasoning_effort=effort)[1]
        assert (markup.format.name, markup.reasoning) == (family.format, reasoning)


@each_family
def test_a_continued_answer_is_content(folders, special, family):
    messages = [ASKED, {"role": "assistant", "content": "It is"}]
    prompt, markup = prompt_and_markup(folders, family, messages, continue_final_message=True, reasoning_effort="high")
    assert (prompt.endswith("It is"), read(markup, " to=day")) == (True, ("", " to=day", []))
    answer = answer_constraint(StructuredOutputs.check({"choice": [" so"]}), "")
    assert special.allow(markup, " so", answer=answer) == [True]


@pytest.mark.parametrize(("asked", "shown"), [("none", "low"), ("minimal", "low"), ("medium",) * 2, ("max", "high")])
def test_gpt_oss_gets_an_effort_that_it_knows(folders, asked, shown):
    prompt = prompt_and_markup(folders, FAMILIES["gpt-oss"], [ASKED], reasoning_effort=asked)[0]
    assert prompt.startswith(f"Effort: {shown}<")
    assert prompt.endswith(f"Go{NEXT}" + f"<|channel|>analysis<|message|>{NEXT}" * (asked == "none"))


def test_a_turn_is_fitted_to_gpt_osss_template(folders):
    assert prompt_and_markup(folders, FAMILIES["gpt-oss"], TURN, tools=TOOLS)[0] == (
        "Effort: medium[tool f]=1<|start|>user<|message|>Go<|end|>"
        '<|start|>assistant(Hm\n\nWait|f {"a": "é", "b": [1]})<|end|><|start|>tool<|message|>F<|end|>'
        '<|start|>assistant(|g {"a": "é", "b": [1]})<|end|><|start|>tool<|message|>G<|end|><|start|>assistant'
    )


def test_text_stays_before_its_calls_and_results_in_their_order_in_gemmas_template(folders):
    prompt, markup = prompt_and_markup(folders, FAMILIES["Gemma 4"], TURN, reasoning_effort="low")
    assert prompt.startswith("[user]Go[assistant]HmWait[assistant](f ")
    assert (prompt.endswith("=F=G<|channel>thought\n"), markup.reasoning) == (True, "open")


def test_deepseek_gets_a_template_though_it_ships_none(folders):
    def prompt(messages, **more):
        return prompt_and_markup(folders, FAMILIES["DeepSeek V3.2"], messages, **more)[0]

    parameters = '<|DSML|parameter name="a" string="true">é</|DSML|parameter>\n'
    parameters += '<|DSML|parameter name="b" string="false">[1]</|DSML|parameter>\n'
    calls = "".join(f'<|DSML|invoke name="{name}">\n{parameters}</|DSML|invoke>\n' for name in "fg")
    turn = wide(
        "<|begin~of~sentence|><|User|>Go<|Assistant|><think>Hm</think>Wait\n\n"
        f"<|DSML|function_calls>\n{calls}</|DSML|function_calls><|end~of~sentence|>\n\n"
        "<function_results>\n<result>F</result>\n<result>G</result>\n</function_results>\n\n"
    )
    assert prompt(TURN, reasoning_effort="high") == turn + "<think>"
    later = prompt([*TURN, {"role": "assistant", "content": "So"}, ASKED], chat_template_kwargs={"thinking": True})
    assert later == turn.replace("<think>Hm", "") + wide("</think>So<|end~of~sentence|><|User|>Go<|Assistant|><think>")
    with_tools = prompt([{"role": "system", "content": "Rule"}, ASKED], tools=TOOLS)
    assert with_tools.startswith(wide("<|begin~of~sentence|>Rule\n\n## Tools"))
    assert with_tools.endswith(
        json.dumps(TOOLS[0]["function"]) + wide("\n</functions>\n<|User|>Go<|Assistant|></think>")
    )
