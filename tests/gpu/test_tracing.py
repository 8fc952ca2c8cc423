"""Spans, busy times and the timeline under CUDA graphs, where the attention worker's host sees no layer."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import reference
from support.collector import check_layers, check_microbatches, collecting, traced_request
from support.mesh import serve, wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

LAYERS, TOKENS = 3, 20
FLAGS = ["--dtype", "float32", "--no-mps", "--kv-cache-memory-bytes", 32 << 20, "--max-num-seqs", 4]
FLAGS += ["--max-num-batched-tokens", 64]
MESHES = {
    "shortcut": [],
    "ucx": ["--transport", "ucx", "--microbatches", 2],
    "shortcut, layers": ["--trace-layers"],
    "colocated, layers": ["--colocated", "--trace-layers"],
}


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="module", params=MESHES)
def client(request, model, collector):
    env = collector.env | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
    with serve(model, *FLAGS, *MESHES[request.param], device="cuda", env=env) as client:
        client.kind, client.workers = request.param, int("colocated" not in request.param)
        yield client


def test_each_step_of_a_graph_has_its_own_spans(client, collector, model):
    before = client.metrics()
    caller = traced_request(client, [5, 6, 7], TOKENS)
    assert caller.tokens == reference(model).greedy([5, 6, 7], TOKENS)
    microbatches = check_microbatches(collector, caller, TOKENS, client.workers, LAYERS)
    print(*(span.attributes for span in (microbatches[-1], *collector.spans(parent=microbatches[-1].id))), sep="\n")
    assert [span.attributes["afmesh.graph"] for span in microbatches] == [True] * TOKENS
    if "layers" in client.kind:
        check_layers(collector, microbatches, LAYERS)
    wire = sum(span.attributes["afmesh.wire_seconds"] for span in collector.spans(trace=caller.trace, name="ffn"))
    assert (wire > 0) == bool(client.workers)  # on the shortcut, the bells' time

    gained = client.metrics() - before
    computing = sum(s.attributes["afmesh.attention_seconds"] if client.workers else s.seconds for s in microbatches)
    assert 0 < gained["attention_busy_seconds_total"] <= computing + 1e-3
    assert gained["attention_step_seconds_total"] == pytest.approx(sum(s.seconds for s in microbatches), abs=1e-3)


def test_streams_that_come_and_go_keep_their_contexts(client, collector):
    with ThreadPoolExecutor(4) as pool:
        callers = list(pool.map(lambda count: traced_request(client, [5, count], count), (10, 20, 30, 40)))
    requests = [collector.wait(1, parent=caller.id)[0] for caller in callers]

    def spans(name):
        return [span for caller in callers for span in collector.spans(trace=caller.trace, name=name)]

    def complete():
        links = [link for span in spans("microbatch") for link in span.links]
        counted = [links.count(request.id) for request in requests] == [10, 20, 30, 40]
        return counted and len(spans("ffn")) == client.workers * len(spans("microbatch"))

    wait_until(complete, "a span for every step, with its child")
    tokens = {span.id: span.attributes["afmesh.tokens"] for span in spans("microbatch")}
    assert all(span.attributes["afmesh.tokens"] == LAYERS * tokens[span.parent] for span in spans("ffn"))


def test_the_timeline_has_every_layer(client):
    client.tokens([5, 6], TOKENS)
    state = client.http.get("/ui/state").json()
    assert {"shortcut" in link["transport"] for link in state["links"]} <= {"shortcut" in client.kind}
    assert len(state["links"]) == {"ucx": 2}.get(client.kind, client.workers)
    step = max(state["timeline"]["steps"], key=lambda step: step["ms"][1])
    kinds = [part[0] for part in step["parts"]]
    assert (kinds.count("attention"), kinds.count("ffn")) == (LAYERS + 1, LAYERS)
