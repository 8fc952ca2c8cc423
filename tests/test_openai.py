"""The HTTP API, through the official client where it can say what is needed."""

import json
import socket
import time

import openai
import pytest

from support.checkpoints import CONTEXT, VOCAB, random_prompts, reference
from support.mesh import wait_until

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is an expert?"}]
LONG = {"extra_body": {"ignore_eos": True}, "max_tokens": 40}


@pytest.fixture
def api(mesh):
    with openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="unused", max_retries=0) as client:
        yield client
    mesh.wait_idle()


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
        ("completions", {"prompt": "a", "temperature": -1}, "temperature"),
        ("completions", {"prompt": "a", "temperature": "hot"}, "temperature"),
        ("completions", {"prompt": "a", "top_p": 1.5}, "top_p"),
        ("completions", {"prompt": "a", "seed": 2**64}, "seed"),
        ("completions", {"prompt": "a", "n": 129}, "n"),
        ("completions", {"prompt": "a", "stop": [1]}, "stop[0]"),
        ("completions", {"prompt": "a", "stop_token_ids": [VOCAB]}, "stop_token_ids"),
        ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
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
def test_bad_input_gets_a_400_that_names_it(mesh, route, body, param):
    response = mesh.http.post(f"/v1/{route}", json=body | {"stream": True})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert param in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 100_000],
    ids=len,
)
def test_a_malformed_body_gets_a_400(mesh, body):
    assert mesh.http.post("/v1/completions", content=body).status_code == 400


def test_nulls_unknown_fields_and_a_byte_order_mark_are_accepted(mesh):
    body = {"prompt": "a", "stop": None, "temperature": None, "logprobs": None, "user": "x", "made_up": 1}
    assert mesh.http.post("/v1/completions", content=b"\xef\xbb\xbf" + json.dumps(body).encode()).status_code == 200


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


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_is_freed(mesh, stream):
    before = mesh.metrics()["attention_tokens_total"]
    body = json.dumps(mesh.body([5], 1000, n=100, stream=stream)).encode()
    with socket.create_connection((mesh.http.base_url.host, mesh.http.base_url.port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        wait_until(lambda: mesh.metrics()["attention_kv_pages_used"], "the request to start")
    mesh.wait_idle()
    assert mesh.metrics()["attention_tokens_total"] - before < 50_000


def test_an_idle_mesh_sends_no_frame(mesh):
    mesh.wait_idle()
    before = mesh.metrics()["ffn_frames_total"]
    time.sleep(0.5)
    assert mesh.metrics()["ffn_frames_total"] == before
