"""Traces, metrics and `afmesh status`, of a mesh with two microbatches and two shards, and of a colocated one."""

import os
import re
import secrets
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from afmesh.v1 import inference_pb2 as pb
from afmesh.v1.inference_pb2_grpc import InferenceStub
from support.checkpoints import reference
from support.collector import check_layers, check_microbatches, collecting, new_caller, traced_request
from support.faults import SMALL
from support.load import under_load
from support.mesh import free_port, serve, wait_until
from support.scripts import is_gone
from support.status import status, status_json

KEY = "the-key"
LAYERS = 3
PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "50"}


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="module")
def client(model, collector):
    flags = ("--ffn-tp", 2, "--microbatches", 2, "--max-num-batched-tokens", 64, "--served-model-name", "tiny")
    env = collector.env | PROMPTLY | {"OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test"}
    with serve(model, *flags, *SMALL, "--trace-layers", api_key=KEY, env=env) as client:
        yield client


def test_one_trace_runs_from_the_caller_to_the_ffn(client, collector, model):
    prompt = list(range(10, 50))  # two chunks
    caller = traced_request(client, prompt, 5, seed=3)
    assert caller.tokens == reference(model).greedy(prompt, 5)
    microbatches = check_microbatches(collector, caller, steps=6, workers=2, layers=LAYERS)
    check_layers(collector, microbatches, LAYERS)

    [request] = collector.spans(parent=caller.id)
    assert (request.name, request.trace, request.failed) == ("text_completion tiny", caller.trace, False)
    assert request.resource["deployment.environment.name"] == "test"
    expected = {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.model": "tiny",
        "gen_ai.request.max_tokens": 5,
        "gen_ai.request.seed": 3,
        "gen_ai.usage.input_tokens": 40,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.response.finish_reasons": ["length"],
        "afmesh.outcome": "ok",
    }
    assert {name: request.attributes[name] for name in expected} == expected
    queue, prefill, decode = collector.wait(3, parent=request.id)
    assert [span.name for span in (queue, prefill, decode)] == ["queue", "prefill", "decode"]
    assert [span.parent for span in microbatches] == [prefill.id] * 2 + [decode.id] * 4
    assert [span.attributes["afmesh.tokens"] for span in microbatches] == [32, 8, 1, 1, 1, 1]
    spans = collector.spans(trace=caller.trace)
    assert {span.service for span in spans} == {"afmesh-router", "afmesh-attention", "afmesh-ffn"}
    assert {span.member for span in spans} == {m["id"] for m in client.members() if m["role"] != "registry"}
    assert sum(span.attributes["afmesh.wire_seconds"] for span in spans if span.name == "ffn") > 0


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 2}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}),
    ],
)
def test_every_dialect_is_traced(client, collector, path, body):
    caller = new_caller()
    answer = client.http.post(path, json=body | {"temperature": 0}, headers=caller.headers).json()
    [request] = collector.wait(1, parent=caller.id)
    found = [request.attributes[f"gen_ai.{name}"] for name in ("response.id", "request.max_tokens")]
    assert (request.name, *found) == ("chat tiny", answer["id"], 2)
    assert [span.name for span in collector.wait(3, parent=request.id)] == ["queue", "prefill", "decode"]


def test_every_microbatch_is_linked_to_all_its_requests(client, collector):
    before, known = client.metrics(), {span.id for span in collector.spans()}
    client.tokens_at_once([[5, index] for index in range(6)], 60)
    steps = (client.metrics() - before)["attention_steps_total"]

    def fresh(name):
        """By their traces, since spans of earlier requests may still be on their way."""
        traces = {span.trace for span in collector.spans(name="text_completion tiny") if span.id not in known}
        return [span for span in collector.spans(name=name) if span.trace in traces]

    counts = {"microbatch": steps, "ffn": 2 * steps, "text_completion tiny": 6}
    wait_until(lambda: all(len(fresh(name)) == count for name, count in counts.items()), counts)
    links = [link for span in fresh("microbatch") for link in span.links]
    assert sorted(links) == sorted([span.id for span in fresh("text_completion tiny")] * 60)
    assert max(len(span.links) for span in fresh("microbatch")) > 1
    assert {span.parent for span in fresh("ffn")} == {span.id for span in fresh("microbatch")}


def test_no_text_reaches_the_collector(client, collector):
    secret, good, bad = "swordfish", new_caller(), new_caller()
    body = {"messages": [{"role": "user", "content": secret}], "max_tokens": 2, "stop": [secret], "user": secret}
    reply = client.http.post("/v1/chat/completions", json=body, headers=good.headers).json()
    refusal = client.http.post("/v1/chat/completions", json=body | {"model": secret}, headers=bad.headers)
    assert secret in refusal.text
    [answered], [refused] = (collector.wait(1, parent=caller.id) for caller in (good, bad))
    assert (answered.name, answered.attributes["gen_ai.response.id"]) == ("chat tiny", reply["id"])
    assert (refused.failed, refused.attributes["error.type"]) == (False, "UnknownModel")
    collector.wait(1, trace=good.trace, name="prefill")
    assert not any(secret.encode() in request.SerializeToString() for request in collector.requests)


def test_the_caller_decides_on_sampling_over_http_and_grpc(client, collector):
    unsampled, sampled = new_caller(sampled=False), new_caller()
    for headers in (unsampled.headers, {"traceparent": "00-nonsense"}):
        assert client.http.post("/v1/completions", json=client.body([5], 2), headers=headers).status_code == 200
    request = pb.GenerateRequest(token_ids=pb.TokenIds(ids=[5]), sampling=pb.SamplingParams(max_tokens=1))
    with grpc.insecure_channel(client.grpc_address) as channel:
        metadata = [("authorization", f"Bearer {KEY}"), *sampled.headers.items()]
        assert list(InferenceStub(channel).Generate(request, metadata=metadata))
    check_microbatches(collector, sampled, steps=1, workers=2, layers=LAYERS)
    assert not collector.spans(trace=unsampled.trace)


def test_malformed_trace_headers_never_reach_the_log(client):
    caller = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-00"}
    for value in (b"forged\tline\x9b31m", b"forged=" + b"a" * 9000, b"forged"):
        headers = caller | {"tracestate": value, "baggage": value, "x-request-id": f"malformed-{len(value)}"}
        assert client.http.post("/v1/completions", json=client.body([5], 1), headers=headers).status_code == 200
        client.process.wait_for_log(f"id=malformed-{len(value)} ")
    assert "forged" not in client.process.log


def test_metrics_count_what_was_served(client):
    before = client.metrics()
    client.complete([[5, 6, 7], [8]], 10)
    client.http.post("/v1/completions", json={"prompt": ""})
    gained = client.metrics() - before
    expected = {
        "requests_total": 2,
        "request_duration_seconds_count": 1,
        "request_queue_seconds_count": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 18,
        "prompt_tokens_total": 4,
        "generation_tokens_total": 20,
        "ffn_expert_tokens_total": 22 * 2 * 2 * 2,  # tokens, sparse layers, choices, slices
    }
    assert {name: gained[name] for name in expected} == expected
    assert 0 < gained["request_queue_seconds_sum"] < gained["time_to_first_token_seconds_sum"]
    assert min(gained["attention_busy_seconds_total"], gained["ffn_wire_seconds_total"]) > 0
    families = {family.name: family for family in text_string_to_metric_families(client.http.get("/metrics").text)}
    assert {sample.labels["expert"] for sample in families["afmesh_ffn_expert_tokens"].samples} == set("0123456")
    assert {sample.labels["role"]: sample.value for sample in families["afmesh_members"].samples}["ffn"] == 2


def test_status_shows_the_mesh_as_it_is(client):
    assert "the API key is missing or wrong" in status(client.url).stderr
    with under_load(client, 4):
        report = status_json(client.url + "/v1", "--api-key", KEY)
    [attention], ffn = client.members("attention"), client.members("ffn")
    assert {member["id"] for member in report["members"]} == {member["id"] for member in client.members()}
    assert [shard["workers"] for shard in report["shards"]] == [
        [m["id"]] for m in sorted(ffn, key=lambda m: m["shard"])
    ]
    assert (len(report["links"]), report["missing"]) == (4, [])
    for link in report["links"]:
        assert link["attention"] == attention["id"]
        assert f"on {link['ffn']} by {link['transport']}" in client.process.log
    assert all(member["load"]["busy"] > 0 for member in report["members"] if member["role"] in ("attention", "ffn"))
    assert report["verdict"]["kind"] in ("bottleneck", "straggler")
    assert report["window_s"] >= 5


def test_prompt_and_output_rates_are_apart(client):
    def apart():
        """No request spans a report, so a window that has only these has them whole."""
        client.tokens(list(range(10, 50)), 5, cache_salt=secrets.token_hex())
        [load] = [m["load"] for m in client.http.get("/ui/state").json()["members"] if m["role"] == "attention"]
        rates = [load[f"{kind}tokens_per_s"] for kind in ("prompt_", "output_", "")]
        return rates[0] and rates == pytest.approx([count * rates[0] / 40 for count in (40, 5, 44)])

    wait_until(apart, "8 prompt tokens for each output token", 60)


def test_the_root_and_the_first_message_lead_to_the_page(client):
    client.process.wait_for_log(re.escape(f"chat with it, at {client.url}/ui"))
    assert client.http.get("/", follow_redirects=True).url == f"{client.url}/ui"


def test_the_timeline_has_each_layer_in_order(client):
    client.tokens([5, 6], 30)
    state = client.http.get("/ui/state").json()
    step = state["timeline"]["steps"][-1]
    parts = sorted((part for part in step["parts"] if part[0] != "queue"), key=lambda part: part[3])
    in_turn = [[kind, layer] for layer in range(LAYERS) for kind in ("attention", "ffn")]
    assert sorted(part[:2] for part in parts) == sorted([*in_turn, ["attention", -1]])
    assert [part[1] for part in parts if part[0] == "ffn"] == list(range(LAYERS))
    assert {batch["worker"] for batch in state["timeline"]["batches"]} == {m["id"] for m in client.members("ffn")}


def test_a_worker_that_keeps_losing_its_core_is_named(client):
    victim = client.members("ffn")[1]

    def named():
        asking = pool.submit(client.http.get, "/ui/state")
        while not asking.done():
            os.kill(victim["pid"], signal.SIGSTOP)
            time.sleep(0.05)
            os.kill(victim["pid"], signal.SIGCONT)
            time.sleep(0.002)
        verdict = asking.result().json()["verdict"]
        return (verdict["kind"], verdict["subject"]) == ("straggler", victim["id"])

    with under_load(client, 4), ThreadPoolExecutor(1) as pool:
        wait_until(named, "the straggler to be named", 60)


def test_a_lost_shard_shows_everywhere(client, collector):
    victim = client.members("ffn")[0]
    exporters = psutil.Process(victim["pid"]).children()
    with under_load(client, 4):
        client.process.popen.send_signal(signal.SIGSTOP)  # so that nothing replaces it
        try:
            os.kill(victim["pid"], signal.SIGKILL)
            wait_until(lambda: client.metrics()["attention_ffn_failovers_total"] == 2, "both links to fail")
            wait_until(lambda: not client.healthy() and len(client.members("ffn")) == 1, "the router to learn of it")
            shown = status(client.url, "--api-key", KEY)
        finally:
            client.process.popen.send_signal(signal.SIGCONT)
    assert shown.returncode == 1
    assert f"Missing: FFN workers for shard {victim['shard']} (layers 0-2, experts 0-6, slice" in shown.stdout
    assert f"The mesh cannot serve: waiting for an FFN worker for shard {victim['shard']}" in shown.stdout
    retried = int(client.metrics()["attention_retried_steps_total"])
    assert all(span.attributes["error.type"] for span in collector.wait(retried, name="microbatch", failed=True))
    assert [is_gone(process) for process in exporters] == [True]


def test_a_trace_follows_its_request_to_another_worker(client, collector):
    caller, [victim] = new_caller(), client.members("attention")
    body = client.body([5], 1000, stream=True, seed=2**64 - 1)
    with client.http.stream("POST", "/v1/completions", json=body, headers=caller.headers) as response:
        collector.wait(1, trace=caller.trace, name="prefill")
        os.kill(victim["pid"], signal.SIGKILL)
        first, second = collector.wait(2, trace=caller.trace, name="prefill")
        assert response.status_code == 200
    [request] = collector.wait(1, parent=caller.id)
    assert (first.member, first.parent, second.parent) == (victim["id"], request.id, request.id)
    assert second.member == client.members("attention")[0]["id"]
    assert request.attributes["afmesh.outcome"] == "cancelled"
    assert client.metrics()["router_failovers_total"] == 1


def test_a_colocated_mesh_whose_collector_comes_late(model):
    port = free_port()
    env = PROMPTLY | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_EXPORTER_OTLP_TIMEOUT": "0.2"}
    with serve(model, "--colocated", "--trace-layers", *SMALL, env=env) as client:
        with under_load(client, 2):
            shown = status(client.url)
            state = client.http.get("/ui/state").json()
        assert "The attention workers hold the FFN too" in shown.stdout
        assert (state["shards"], state["links"], state["missing"]) == ([], [], [])
        assert [part[0] for part in state["timeline"]["steps"][-1]["parts"]].count("ffn") == LAYERS
        assert state["balance"]["hottest"]
        wait_until(lambda: client.process.log.count("Failed to export") >= 2, "both services to complain")
        assert sum(f"127.0.0.1:{port}" in line for line in client.process.log.splitlines()) == 2

        with collecting(port) as collector:
            wait_until(lambda: client.tokens([5], 1) and len({s.service for s in collector.spans()}) == 2, "spans")
            caller = traced_request(client, [5, 6], 3)
            family = psutil.Process(client.process.pid).children(recursive=True)
            client.process.popen.terminate()  # before the spans have left
            assert client.process.wait() == 0
            check_layers(collector, check_microbatches(collector, caller, 3, workers=0, layers=LAYERS), LAYERS)
            wait_until(lambda: all(map(is_gone, family)), "the exporters to end")
