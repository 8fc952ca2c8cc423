"""Real checkpoints in float32, against `vllm serve`. Run by `make test-vllm`."""

import json

import jsonschema
import psutil
import pytest
from PIL import Image, ImageDraw

from support.faults import Stream
from support.mesh import HandMadeMesh, serve, wait_until
from support.pictures import asking, data_url, encoded
from support.with_vllm import VLLM, member_of, ranks_of, start_vllm, unsplit

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1200)]

GRANITE, SMOLVLM = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE_LAYERS = 24
QUESTIONS = ["What is the capital of France?", "Count to ten.", "Übersetze ins Englische: Guten Morgen!"]
STORY, STORY_TOKENS = "Once upon a time", 40
LENGTH, POOL = ("--max-model-len", 1024), ("--kv-cache-memory-bytes", 256 << 20)


def answer(client, messages, **more):
    body = {"messages": messages, "temperature": 0, "max_tokens": 16, "return_token_ids": True} | more
    response = client.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    [choice] = response.json()["choices"]
    return choice["message"]["content"], choice["token_ids"], response.json()["usage"]["prompt_tokens"]


def answers(client):
    return [answer(client, [{"role": "user", "content": question}]) for question in QUESTIONS]


@pytest.fixture(scope="module")
def granite():
    """What unsplit vLLM says, and the memory of the process that runs its model."""
    with unsplit(GRANITE, *LENGTH, *POOL) as client:
        said = answers(client), client.tokens(STORY, STORY_TOKENS)
        return *said, max(child.memory_info().rss for child in psutil.Process(client.process.pid).children(True))


@pytest.mark.parametrize("flag", ["", "--tensor-parallel-size", "--pipeline-parallel-size"], ids=["one", "tp", "pp"])
def test_granite_equals_unsplit_vllm(granite, flag):
    expected, story, whole_bytes = granite
    assert "Paris" in expected[0][0]
    with HandMadeMesh(GRANITE, *LENGTH) as mesh:
        client = mesh.client
        for role in ("registry", "router", "ffn", *([] if flag else ["ffn"])):
            mesh.start(role)
        worker = start_vllm(mesh, *POOL, *((flag, 2) if flag else ()))
        assert client.metrics()["ffn_frames_total"] == 0
        assert answers(client) == expected

        def sent_once():  # a step that ran ahead of the last reply's end may still be in flight
            tokens = client.metrics(member_of(mesh, worker)["id"])["attention_tokens_total"]
            return client.metrics()["ffn_tokens_total"] == GRANITE_LAYERS * tokens > 0

        wait_until(sent_once, "the pool to have had each token once")
        memory = [rank.memory_info().rss for rank in ranks_of(worker)]
        print(f"resident MiB: unsplit {whole_bytes >> 20}, each rank {[size >> 20 for size in memory]}")
        assert len(memory) == (2 if flag else 1)
        assert max(memory) < 0.5 * whole_bytes
        if not flag:
            mesh.wait_ready(ffn=2)
            replica = mesh.busiest("ffn")
            stream = Stream(client, STORY, {}, STORY_TOKENS)
            wait_until(lambda: len(stream.tokens) > 5, "the first tokens")
            replica.popen.kill()
            assert stream.finish_reason is None
            assert stream.outcome()[0] == story
            assert client.metrics()["attention_ffn_failovers_total"] == 1


def test_smolvlm_equals_unsplit_vllm():
    picture = Image.new("RGB", (512, 128), "white")  # wide, so that it takes five tiles and not seventeen
    ImageDraw.Draw(picture).ellipse((200, 8, 312, 120), "red")
    chat = asking("What colour is the circle?", data_url(encoded(picture)))
    schema = {
        "type": "object",
        "properties": {"colour": {"enum": ["blue", "green", "red"]}},
        "required": ["colour"],
        "additionalProperties": False,
    }
    length = ("--max-model-len", 2048)
    with unsplit(SMOLVLM, *length, *POOL) as client:
        expected = [answer(client, chat), *answers(client)]
    with serve(SMOLVLM, *VLLM, *length, *POOL) as client:
        assert [answer(client, chat), *answers(client)] == expected
        text = answer(client, chat, response_format={"type": "json_schema", "json_schema": {"schema": schema}})[0]
    jsonschema.validate(json.loads(text), schema)
    assert ("red" in expected[0][0].lower(), json.loads(text)) == (True, {"colour": "red"})
