"""The HTTP API, through the official client where it can say what is needed."""

import itertools
import json
import re
import socket

import openai
import pytest

from support.checkpoints import CONTEXT, VOCAB, random_prompts, reference
from support.mesh import wait_until

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is an expert?"}]
LONG = {"extra_body": {"ignore_eos": True}, "max_tokens": 40}


@pytest.fixture
def api(shared):
    with openai.OpenAI(base_url=f"{shared.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def text_of(model, tokens):
    return reference(model).tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")


def test_chat_is_the_template_and_the_model(api, model):
    prompt = reference(model).tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    answer = api.chat.completions.create(model="tiny", messages=MESSAGES, temperature=0, **LONG)
    choice = answer.choices[0]
    assert choice.message.content == text_of(model, reference(model).greedy(prompt, 40))
    assert (choice.message.role, choice.finish_reason, answer.object) == ("assistant", "length", "chat.completion")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 40)


def test_streamed_chat_equals_plain(api):
    request = {"model": "tiny", "messages": MESSAGES, "seed": 3, **LONG}
    plain = api.chat.completions.create(**request)
    *chunks, last = api.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == plain.choices[0].message.content
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], plain.usage.total_tokens)


def test_text_and_token_prompts_agree(api, model):
    tokens = reference(model).tokenizer.encode("Attention reads")
    answer = api.completions.create(model="tiny", prompt=["Attention reads"] * 2, temperature=0, **LONG)
    chunks = api.completions.create(model="tiny", prompt=tokens, temperature=0, stream=True, **LONG)
    expected = text_of(model, reference(model).greedy(tokens, 40))
    assert [choice.text for choice in answer.choices] == [expected] * 2
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected


@pytest.mark.usefixtures("shared")
def test_seeds(mesh):
    prompt = random_prompts(9)[0]

    def sample(**more):
        return mesh.tokens(prompt, 20, **{"temperature": 1.0} | more)

    greedy = mesh.tokens(prompt, 20)
    assert sample(seed=1) == sample(seed=1) != sample(seed=2) != greedy
    assert sample() != sample()
    assert sample(top_p=1e-9) == sample(top_p=0.001) == sample(temperature=1e-30) == sample(top_k=1) == greedy
    assert mesh.tokens_at_once([prompt] * 3, 20, temperature=1.0, seed=1) == [sample(seed=1)] * 3


def test_a_stop_string_ends_the_text_before_it(api):
    request = {"model": "tiny", "prompt": "A mixture", "temperature": 0, **LONG}
    whole = api.completions.create(**request).choices[0].text
    stop = whole[20:27]
    plain = api.completions.create(**request, stop=stop).choices[0]
    streamed = "".join(chunk.choices[0].text for chunk in api.completions.create(**request, stop=[stop], stream=True))
    assert plain.text == streamed == whole[: whole.index(stop)]
    assert plain.finish_reason == "stop"


def test_the_end_token_stops_unless_ignored(mesh):
    outputs = mesh.complete([5], 200, temperature=50, seed=0, n=16)["choices"]
    expected = [
        (c["token_ids"][: c["token_ids"].index(0) + 1], "stop") if 0 in c["token_ids"] else (c["token_ids"], "length")
        for c in outputs
    ]
    stopped = mesh.complete([5], 200, temperature=50, seed=0, n=16, ignore_eos=False)["choices"]
    assert [(choice["token_ids"], choice["finish_reason"]) for choice in stopped] == expected
    assert {reason for _, reason in expected} == {"stop", "length"}


def test_the_context_can_be_filled_exactly(api):
    prompt = random_prompts(CONTEXT - 3)[0]
    answer = api.completions.create(model="tiny", prompt=prompt, max_tokens=3, extra_body={"ignore_eos": True})
    assert answer.usage.total_tokens == CONTEXT
    with pytest.raises(openai.BadRequestError, match=f"{CONTEXT} tokens.*{CONTEXT - 3} in prompt and 4") as error:
        api.completions.create(model="tiny", prompt=prompt, max_tokens=4)
    assert error.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("completions", {}, "prompt"),
        ("completions", {"prompt": ""}, "prompt"),
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": [[]]}, "prompt"),
        ("completions", {"prompt": 7}, "prompt"),
        ("completions", {"prompt": [1.5]}, "prompt"),
        ("completions", {"prompt": [True]}, "prompt"),
        ("completions", {"prompt": [-1]}, "prompt"),
        ("completions", {"prompt": [VOCAB]}, "prompt"),
        ("completions", {"prompt": [2**70]}, "prompt"),
        ("completions", {"prompt": "x" * 200_000}, "prompt"),
        ("completions", {"prompt": "a", "max_tokens": -1}, "max_tokens"),
        ("completions", {"prompt": "a", "max_tokens": 2**40}, "max_tokens"),
        ("completions", {"prompt": "a", "max_tokens": 10**100}, "max_tokens"),
        ("completions", {"prompt": "a", "temperature": -1}, "temperature"),
        ("completions", {"prompt": "a", "temperature": "hot"}, "temperature"),
        ("completions", {"prompt": "a", "top_p": 1.5}, "top_p"),
        ("completions", {"prompt": "a", "seed": 2**64}, "seed"),
        ("completions", {"prompt": "a", "n": 129}, "n"),
        ("completions", {"prompt": "a", "stop": [1]}, "stop[0]"),
        ("completions", {"prompt": "a", "stop_token_ids": [VOCAB]}, "stop_token_ids"),
        ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("completions", {"prompt": "a", "logit_bias": {str(VOCAB): 1}}, "logit_bias"),
        ("completions", {"prompt": "a", "logit_bias": {"-1": 1}}, "logit_bias"),
        ("completions", {"prompt": "a", "logit_bias": {"x": 1}}, "logit_bias.x"),
        ("completions", {"prompt": "a", "logit_bias": {"1": 1e300}}, "logit_bias.1"),
        ("completions", {"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ("completions", {"prompt": "a", "min_tokens": 2**40}, "min_tokens"),
        ("completions", {"prompt": "a", "repetition_penalty": 0}, "repetition_penalty"),
        ("completions", {"prompt": "a", "logprobs": 21}, "logprobs"),
        ("completions", {"prompt": "a", "prompt_logprobs": 21}, "prompt_logprobs"),
        ("completions", {"prompt": [5] * 1000, "n": 128, "prompt_logprobs": 20}, "prompt_logprobs"),
        ("completions", {"prompt": "a", "allowed_token_ids": []}, "allowed_token_ids"),
        ("completions", {"prompt": "a", "allowed_token_ids": [VOCAB]}, "allowed_token_ids"),
        ("completions", {"prompt": "a", "bad_words": [" "]}, "bad_words"),
        ("completions", {"prompt": "a", "bad_words": ["a"] * 257}, "bad_words"),
        ("completions", {"prompt": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ("completions", {"prompt": "a", "truncation_side": "right"}, "truncation_side"),
        ("completions", {"prompt": "a", "priority": 2**63}, "priority"),
        ("completions", {"prompt": "a", "cache_salt": ""}, "cache_salt"),
        ("chat/completions", {"messages": MESSAGES, "reasoning_effort": "great"}, "reasoning_effort"),
        ("chat/completions", {"messages": MESSAGES, "tool_choice": {"allowed_tools": {"tools": 1}}}, "tool_choice"),
        (
            "chat/completions",
            {"messages": MESSAGES, "continue_final_message": True, "add_generation_prompt": True},
            "continue_final_message",
        ),
        ("completions", {"prompt": ["a"] * 9, "n": 128}, "n"),
        ("completions", {"prompt": [5] * 1000, "n": 128, "echo": True, "logprobs": 20}, "logprobs"),
        ("chat/completions", {"messages": MESSAGES, "echo": True}, "echo"),
        ("chat/completions", {"messages": MESSAGES, "top_logprobs": 2}, "top_logprobs"),
        ("chat/completions", {"messages": MESSAGES, "tool_choice": "required"}, "tool_choice"),
        ("chat/completions", {"messages": MESSAGES, "tools": [{"function": {"name": "f"}}]}, "tool_choice"),
        ("chat/completions", {"messages": MESSAGES, "chat_template": "{{ 1 }}"}, "chat_template"),
        (
            "chat/completions",
            {"messages": MESSAGES, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
            "chat_template_kwargs",
        ),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        ("chat/completions", {"messages": [{"role": "tool", "content": "a"}]}, "messages"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.usefixtures("shared")
def test_bad_input_gets_a_400_that_names_it(mesh, route, body, param):
    response = mesh.http.post(f"/v1/{route}", json=body | {"stream": True})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert param in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 100_000],
    ids=len,
)
@pytest.mark.usefixtures("shared")
def test_a_malformed_body_gets_a_400(mesh, body):
    assert mesh.http.post("/v1/completions", content=body).status_code == 400


@pytest.mark.usefixtures("shared")
def test_nulls_unknown_fields_and_a_byte_order_mark_are_accepted(mesh):
    body = {"prompt": "a", "stop": None, "temperature": None, "logprobs": None, "user": "x", "made_up": 1}
    assert mesh.http.post("/v1/completions", content=b"\xef\xbb\xbf" + json.dumps(body).encode()).status_code == 200


@pytest.mark.usefixtures("shared")
@pytest.mark.parametrize("field", [{"echo": True}, {"best_of": 2}])
def test_what_a_chat_cannot_do_has_its_own_code(mesh, field):
    error = mesh.http.post("/v1/chat/completions", json={"messages": MESSAGES} | field).json()["error"]
    assert (error["param"], error["code"]) == (*field, "unsupported_parameter")


@pytest.mark.usefixtures("shared")
def test_a_client_that_splits_lines_as_python_does_gets_whole_events(mesh):
    text = "a\x85b\u2028c\u2029d"
    assert "".join(event["choices"][0]["text"] for event in mesh.events(text, 1, echo=True)).startswith(text)


@pytest.mark.usefixtures("shared")
def test_an_oversized_body_gets_a_413(mesh):
    assert mesh.http.post("/v1/completions", content=iter([b" " * (1 << 20)] * 17)).status_code == 413


def test_models_health_and_mesh(api, mesh):
    assert [(card.id, card.max_model_len) for card in api.models.list()] == [("tiny", CONTEXT)]
    with pytest.raises(openai.NotFoundError, match="serves 'tiny'"):
        api.completions.create(model="other", prompt="a")
    assert mesh.healthy()
    members = mesh.members(state="ready")
    assert sorted(member["role"] for member in members) == ["attention", "ffn", "registry", "router"]
    assert len({member["pid"] for member in members}) == 4


def test_the_date_header_keeps_time(mesh):
    first = mesh.http.get("/health").headers["date"]
    wait_until(lambda: mesh.http.get("/health").headers["date"] != first, "a later date", 5)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("prompts", "n", "waits"),
    [([[5]], 100, False), (random_prompts(*[900] * 60), 1, True)],
    ids=["in decode", "in prefill and queued"],
)
def test_a_client_that_hangs_up_is_freed(mesh, prompts, n, waits, stream):
    before = mesh.metrics()["attention_tokens_total"]
    # Scoring a prompt goes past the prefix cache, so each case has its whole prefill to do.
    body = json.dumps(mesh.body(prompts, CONTEXT - len(prompts[0]), n=n, stream=stream, echo=True, logprobs=0)).encode()
    with socket.create_connection((mesh.http.base_url.host, mesh.http.base_url.port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        gauge = "attention_requests_waiting" if waits else "attention_kv_pages_used"
        wait_until(lambda: mesh.metrics()[gauge], "the request to arrive")
    mesh.wait_idle(timeout=2)
    assert mesh.metrics()["attention_tokens_total"] - before < (CONTEXT - 1) * n * len(prompts)


def test_messages_as_clients_send_them(api):
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": ""}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}], "name": None},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "user", "content": "\ufeffWell?"},
    ]
    answer = api.chat.completions.create(
        model="tiny", messages=messages, max_completion_tokens=3, stop=None, extra_body={"ignore_eos": True}
    )
    assert answer.usage.completion_tokens == 3


def test_two_live_requests_may_share_a_request_id(api):
    request = {"model": "tiny", "prompt": "a", "seed": 1, "stream": True, "extra_headers": {"X-Request-Id": "same"}}
    streams = [api.completions.create(**request, **LONG) for _ in range(2)]
    first, second = (list(stream) for stream in streams)
    assert "".join(chunk.choices[0].text for chunk in first) == "".join(chunk.choices[0].text for chunk in second)
    assert first[-1].choices[0].finish_reason == second[-1].choices[0].finish_reason == "length"
    assert first[0].id != second[0].id


def test_what_load_generators_read(shared):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = shared.events(["a", "b c"], 5, stream_options=options, stop=None, repetition_penalty=1.0)
    counts = itertools.accumulate(len(chunk["choices"][0]["token_ids"]) for chunk in chunks)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(counts)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 10)
    assert {chunk["object"] for chunk in chunks} == {"text_completion"}
    assert shared.http.get("/v1/models").json()["data"][0]["root"].endswith("qwen0")


def test_what_gateways_read(mesh):
    stream = mesh.events([5], 1000, n=2)
    next(stream)
    now = mesh.metrics()
    assert (now["vllm:num_requests_running"], now["vllm:num_requests_waiting"]) == (2, 0)
    assert now["vllm:kv_cache_usage_perc"] == now["attention_kv_pages_used"] / now["attention_kv_pages"] > 0
    config = f'vllm:cache_config_info{{block_size="16",num_gpu_blocks="{now["attention_kv_pages"]:.0f}"}} 1'
    assert config in mesh.http.get("/metrics").text
    stream.close()
    mesh.wait_idle()


def test_tokenize_and_detokenize(shared, model):
    tokenizer, text = reference(model).tokenizer, "Naïve 混合 🙂<|end|>"
    answer = shared.http.post("/tokenize", json={"prompt": text}).json()
    tokens = tokenizer.encode(text)
    assert answer == {"tokens": tokens, "count": len(tokens), "max_model_len": CONTEXT}
    assert shared.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    chat = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert shared.http.post("/tokenize", json={"messages": MESSAGES}).json()["tokens"] == chat
    for route, body in [("tokenize", {}), ("detokenize", {"tokens": [-1]}), ("detokenize", {"tokens": [2**40]})]:
        assert shared.http.post(f"/{route}", json=body).status_code == 400


def test_the_openapi_page_describes_the_bodies(mesh):
    assert "/openapi.json" in mesh.http.get("/docs").text
    response = mesh.http.get("/openapi.json")
    schemas = response.json()["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/(\w+)"', response.text)) <= schemas.keys()
    assert {"messages", "tools", "response_format", "min_p"} <= schemas["ChatRequest"]["properties"].keys()


def test_an_idle_mesh_sends_no_frame(mesh):
    mesh.wait_idle()
    before = mesh.metrics()["ffn_frames_total"]
    wait_until(lambda: mesh.http.get("/ui/state").json()["verdict"]["kind"] == "idle", "a window without a step")
    assert mesh.metrics()["ffn_frames_total"] == before
