"""Each family's reasoning and calls through a real router: from a scripted model, and forced out of a random one."""

import contextlib
import json

import anthropic
import openai
import pytest

from support.families import FAMILIES, copy_with_family_markers
from support.mesh import Client, assemble, free_port, wait_until
from support.scripted import scripted

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Łódź", "7"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
QUESTION = {"role": "user", "content": "Weather?"}
CALLS = [("weather", {"city": "Łódź", "days": 7}), ("weather", {"city": "7", "days": 1})]
RESULTS = ["Sleet", "Hail"]
# What a model writes after its calls, though the folder does not list it as an end.
TURN_ENDS = {"gpt-oss": "<|call|>Not this", "Gemma-4": "<|tool_response>Not this"}


@pytest.fixture(scope="module")
def family_model(model, tmp_path_factory):
    return copy_with_family_markers(model, tmp_path_factory.mktemp("families"))


@pytest.fixture(scope="module")
def puppeteer(family_model, tmp_path_factory):
    with scripted(family_model, tmp_path_factory.mktemp("script"), context=4096) as client:
        yield client


@pytest.fixture(scope="module")
def random_mesh(family_model):
    with assemble(family_model, "--colocated", "--served-model-name", "tiny") as client:
        yield client


@contextlib.contextmanager
def router_for(family, mesh):
    port, flags = free_port(), ["--chat-template", family.template] if family.template else []
    router, client = mesh.start("router", "--port", port, *flags), Client(f"http://127.0.0.1:{port}")
    with client.http, openai.OpenAI(base_url=f"{client.url}/v1", api_key="unused", max_retries=0) as api:
        wait_until(client.healthy, "the router", 120)
        yield api
    router.popen.kill()


@pytest.fixture(scope="module", params=FAMILIES.values(), ids=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def served(family, puppeteer):
    with router_for(family, puppeteer.mesh) as api:
        yield api


@pytest.fixture
def api(served, family, puppeteer):
    """Its model thinks, talks and calls. When it has the results, it answers, and the whole turn must be its prompt."""
    calling = family.write("Ask twice.", "One moment.", CALLS) + TURN_ENDS.get(family.format, "")
    answer = family.write("Cold.", "Stay in.", []).removeprefix("<|channel>thought\n")  # as Gemma's prompt has that
    puppeteer.script.says(calling, after={RESULTS[-1]: answer})
    yield served
    prompt = puppeteer.script.prompts[-1].rpartition(QUESTION["content"])[2]
    places = [prompt.index(text) for text in ("One moment.", "Łódź", *RESULTS)]
    assert ("Ask twice." in prompt, places) == (True, sorted(places))


def test_a_tool_loop_in_chat(api):
    ask = {"model": "tiny", "messages": [QUESTION], "tools": TOOLS, "reasoning_effort": "high"}
    whole = api.chat.completions.create(**ask)
    with api.chat.completions.stream(**ask) as stream:
        streamed = stream.get_final_completion()
    for choice in (*whole.choices, *streamed.choices):
        message = choice.message
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
        assert (message.reasoning, message.content, calls) == ("Ask twice.", "One moment.", CALLS)
        assert choice.finish_reason == "tool_calls"
    assert 0 < whole.usage.completion_tokens_details.reasoning_tokens < whole.usage.completion_tokens / 3
    message = whole.choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": result}
        for call, result in zip(message.tool_calls, RESULTS, strict=True)
    ]
    last = api.chat.completions.create(**ask | {"messages": [QUESTION, message.to_dict(), *results]}).choices[0]
    assert (last.message.reasoning, last.message.content, last.finish_reason) == ("Cold.", "Stay in.", "stop")


def test_a_tool_loop_in_responses(api):
    ask = {"model": "tiny", "tools": [{"type": "function"} | FUNCTION], "reasoning": {"effort": "high"}}
    with api.responses.stream(**ask, input=[QUESTION]) as stream:
        first = stream.get_final_response()
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text) == ("Ask twice.", "One moment.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": result}
        for call, result in zip(calls, RESULTS, strict=True)
    ]
    assert api.responses.create(**ask, input=results, previous_response_id=first.id).output_text == "Stay in."


def test_a_tool_loop_in_messages(api):
    ask = {"model": "tiny", "max_tokens": 900, "thinking": {"type": "adaptive"}}
    ask["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
    with anthropic.Anthropic(base_url=api.base_url.join("/"), api_key="unused", max_retries=0) as client:
        with client.messages.stream(**ask, messages=[QUESTION]) as stream:
            first = stream.get_final_message()
        thought, text, *calls = first.content
        assert (thought.thinking, text.text, first.stop_reason) == ("Ask twice.", "One moment.", "tool_use")
        assert [(call.name, call.input) for call in calls] == CALLS
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": result}
            for call, result in zip(calls, RESULTS, strict=True)
        ]
        turn = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        assert client.messages.create(**ask, messages=[QUESTION, *turn]).content[-1].text == "Stay in."


@pytest.mark.parametrize("name", ["gpt-oss", "Gemma 4", "GLM-5", "MiniMax-M2", "DeepSeek V3.2"])
def test_a_random_model_is_held_to_a_named_tool_and_to_a_format(random_mesh, name):
    ask = {"model": "tiny", "messages": [QUESTION], "reasoning_effort": "none", "seed": 1, "n": 2}
    form = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
    with router_for(FAMILIES[name], random_mesh.mesh) as api:
        named = {"type": "function", "function": {"name": "weather"}}
        called = api.chat.completions.create(**ask, tools=TOOLS, tool_choice=named).choices
        answered = api.chat.completions.create(**ask, response_format=form).choices
    assert {(choice.finish_reason, choice.message.content) for choice in called} == {("tool_calls", None)}
    texts = [call.function.arguments for choice in called for call in choice.message.tool_calls]
    values = list(map(json.loads, texts + [choice.message.content for choice in answered]))
    assert [value["city"] in ("Łódź", "7") and value["days"] in range(1, 10) for value in values] == [True] * 4
