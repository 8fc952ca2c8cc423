"""The worker that runs vLLM, on small random checkpoints. Run by `make test-vllm`."""

import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from afmesh.attention.vllm.remote import OPERATOR, RemoteFfn, sending
from support import logits
from support.checkpoints import random_prompts, reference, save_checkpoint
from support.collector import check_layers, check_microbatches, collecting, traced_request
from support.faults import SMALL, Trial, settled_links, start_streams
from support.mesh import HandMadeMesh, Process, command_of, is_running, serve, wait_until
from support.with_vllm import VLLM, member_of, ranks_of, start_vllm

pytestmark = pytest.mark.timeout(900)

LAYERS = 3


def test_the_operator_compiles_into_one_graph_that_vllm_splits_around_it(monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")  # this process keeps the platform that it finds first
    from vllm.compilation.backends import split_graph

    pieces, sent = [], []

    def split(graph, _):
        whole, parts = split_graph(graph, [OPERATOR])
        pieces.append([part.is_splitting_graph for part in parts])
        return whole

    def exchange(layer, hidden, out):
        sent.append((layer, len(hidden)))
        out.copy_(hidden * (layer + 2))

    layers = torch.nn.Sequential(torch.nn.Tanh(), RemoteFfn(0), torch.nn.Tanh(), RemoteFfn(1), torch.nn.Tanh())
    x = torch.randn(5, 8)
    for backend in (split, "inductor"):
        torch.compiler.reset()
        sent.clear()
        compiled = torch.compile(layers, fullgraph=True, backend=backend, dynamic=False)
        assert not compiled(x).any()  # a dummy run
        with sending(exchange):
            torch.testing.assert_close(compiled(x), (3 * (2 * x.tanh()).tanh()).tanh())
            assert compiled(x[:0]).shape == (0, 8)
        assert sent == [(0, 5), (1, 5)]
    assert pieces[0] == [False, True, False, True, False]


def test_the_plugin_does_nothing_in_a_vllm_that_afmesh_did_not_start():
    script = """
import sys
from vllm import ModelRegistry
from vllm.plugins import load_general_plugins
before = dict(ModelRegistry.models)
load_general_plugins()
assert ModelRegistry.models == before
print(*(name for name in sys.modules if name.startswith("afmesh.attention.vllm.")))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split()[-1:] == [
        "afmesh.attention.vllm.plugin"
    ]


def test_only_real_tokens_reach_the_pool(mesh):
    """This mesh compiles its model, so vLLM has made dummy runs. After a request's end it runs a step of no tokens."""
    assert "Warming up model" in mesh.process.log
    assert re.search(rf"'splitting_ops': \[[^]]*'{OPERATOR}'", mesh.process.log)  # in vLLM's account of its settings
    mesh.tokens_at_once(random_prompts(3, 100, 200), 5)
    mesh.wait_idle()
    wait_until(lambda: (now := mesh.metrics())["ffn_tokens_total"] == LAYERS * now["attention_tokens_total"], "a match")
    now = mesh.metrics()
    assert now["ffn_frames_total"] == LAYERS * now["attention_steps_total"]


def test_a_cached_prefix_is_reused(mesh, model):
    [prompt] = random_prompts(300, seed=77)
    answers = [mesh.complete(prompt, 6) for _ in range(2)]
    assert [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers] == [0, 256]
    assert [answer["choices"][0]["token_ids"] for answer in answers] == [reference(model).greedy(prompt, 6)] * 2


def test_what_only_the_native_engine_can_do_gets_a_400(mesh):
    [prompt] = random_prompts(1024)
    error = mesh.http.post("/v1/completions", json=mesh.body(prompt, 0, echo=True, logprobs=1, stream=True))
    assert (error.status_code, error.json()["error"]["code"]) == (400, "unsupported_parameter")
    assert len(mesh.complete(prompt[1:], 0, echo=True, logprobs=1)["choices"][0]["logprobs"]["tokens"]) == 1023


def in_use(mesh, worker, shard=0):
    """The FFN worker of the newest link."""
    name = worker.log.rpartition(f" reaches shard {shard} ")[2].split(" on ")[1].split()[0]
    return next(mesh.processes[member["pid"]] for member in mesh.client.members("ffn") if member["id"] == name)


def test_streams_survive_the_pools_faults_and_move_between_the_engines(model):
    with HandMadeMesh(model, "--ffn-ep", 2) as mesh:
        client = mesh.client
        for role in ("registry", "router", "ffn", "ffn", "ffn", "ffn"):
            mesh.start(role)
        worker = start_vllm(mesh, *SMALL)
        trial = Trial(client)

        frozen = in_use(mesh, worker).popen
        given_up = partial(worker.wait_for_log, "no link to ffn")
        trial.through(partial(frozen.send_signal, signal.SIGSTOP), given_up, frozen.kill)
        trial.through(in_use(mesh, worker, shard=1).popen.kill)
        assert client.metrics()["attention_ffn_failovers_total"] == 2
        assert client.metrics()["attention_retried_steps_total"] >= 1

        def replace():
            wait_until(lambda: "shard 0" in client.http.get("/health").text, "/health to name the shard")
            mesh.start("ffn")

        trial.through(in_use(mesh, worker).popen.kill, replace)  # the last replica

        # Both engines on the one pool, and then the native one continues what vLLM began.
        alone = logits.run_alone(client, model, 150)
        native = mesh.start("attention", *SMALL)
        mesh.wait_ready(attention=2)
        assert {member["engine"] for member in client.members("attention")} == {"native", "vllm"}
        names, [rank] = [member_of(mesh, process)["id"] for process in (worker, native)], ranks_of(worker)
        before = client.metrics(names[0])["attention_steps_total"]

        def freeze_the_rank():
            wait_until(lambda: client.metrics(names[0])["attention_steps_total"] > before + 20, "vLLM's steps")
            assert client.metrics(names[1])["attention_steps_total"]
            rank.suspend()

        assert logits.run_together(client, model, 150, freeze_the_rank) == alone
        assert client.metrics()["router_failovers_total"] >= 1
        assert worker.wait() == 1
        assert "rank 0 has ended, or does not answer" in worker.log
        wait_until(lambda: not is_running(rank), "the frozen rank to be killed")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_lost_step_and_the_one_after_it_leave_no_trace(model, ranks):
    with HandMadeMesh(model) as mesh, ThreadPoolExecutor() as pool:
        client = mesh.client
        for role in ("registry", "router", "ffn", "ffn", "ffn"):
            mesh.start(role)
        worker = start_vllm(mesh, *SMALL, "--max-num-batched-tokens", 160, "--tensor-parallel-size", ranks)

        # The prompt takes two steps. Each fills a block, which vLLM caches as it plans the step.
        settled_links(client)
        [prompt], frozen = random_prompts(300, seed=3), in_use(mesh, worker).popen
        frozen.send_signal(signal.SIGSTOP)
        first = pool.submit(client.complete, prompt, 6)
        worker.wait_for_log("no link to ffn")
        frozen.kill()
        answers = [first.result(), client.complete(prompt, 6)]
        assert [answer["choices"][0]["token_ids"] for answer in answers] == [reference(model).greedy(prompt, 6)] * 2
        assert [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers] == [0, 256]
        assert client.metrics()["attention_retried_steps_total"] == 1

        alone = logits.run_alone(client, model, 150)
        before = client.metrics()["attention_steps_total"]

        def freeze():
            wait_until(lambda: client.metrics()["attention_steps_total"] > before + 20, "some steps")
            in_use(mesh, worker).popen.send_signal(signal.SIGSTOP)

        assert logits.run_together(client, model, 150, freeze) == alone
        client.wait_idle()
        metrics = client.metrics()
        assert metrics["attention_retried_steps_total"] == metrics["attention_ffn_failovers_total"] == 2
        assert not metrics["router_failovers_total"]


def test_vllm_continues_what_the_native_engine_began_under_a_small_pool(model):
    token_bytes = LAYERS * 2 * 2 * 32 * 4
    with collecting() as collector, HandMadeMesh(model, "--max-model-len", 256, env=collector.env) as mesh:
        client = mesh.client
        for role in ("registry", "router", "ffn"):
            mesh.start(role)
        native = mesh.start("attention", *SMALL)
        mesh.wait_ready(attention=1)
        alone = logits.run_alone(client, model, 150)
        worker = start_vllm(mesh, "--kv-cache-memory-bytes", 640 * token_bytes, "--trace-layers")
        name = member_of(mesh, native)["id"]
        before = client.metrics(name)["attention_steps_total"]

        def kill():
            wait_until(lambda: client.metrics(name)["attention_steps_total"] > before + 20, "the native steps")
            native.popen.kill()

        assert logits.run_together(client, model, 150, kill) == alone
        assert client.metrics()["router_failovers_total"] >= 1
        assert client.metrics()["attention_preemptions_total"] >= 1
        client.wait_idle()

        caller = traced_request(client, [5, 6, 7], 4)
        check_layers(collector, check_microbatches(collector, caller, 4, 1, LAYERS), LAYERS)
        for phase in ("queue", "prefill", "decode"):
            collector.wait(1, trace=caller.trace, name=phase)
        assert client.http.get("/ui/state").json()["timeline"]["steps"]

        [stream] = start_streams(client, [([5, 6, 7], {})])
        children = psutil.Process(worker.pid).children()
        worker.popen.terminate()
        assert (stream.outcome()[2:], worker.wait()) == (("length", None), 0)
        wait_until(lambda: not any(map(is_running, children)), "its children to end")


def test_pipeline_stages_are_lanes_with_their_own_spans_and_failover(model):
    with collecting() as collector, HandMadeMesh(model, env=collector.env) as mesh:
        client = mesh.client
        for role in ("registry", "router", "ffn", "ffn"):
            mesh.start(role)
        worker = start_vllm(
            mesh, *SMALL, "--pipeline-parallel-size", 2, "--trace-layers", "--max-num-batched-tokens", 32
        )
        caller = traced_request(client, [5, 6, 7], 4)
        steps = collector.wait(2 * 4, trace=caller.trace, name="microbatch")
        visits = collector.wait(2 * 4, trace=caller.trace, name="ffn")
        assert {visit.parent for visit in visits} == {step.id for step in steps}
        assert sum(visit.attributes["afmesh.tokens"] for visit in visits) == LAYERS * (3 + 3)
        layers = collector.wait(LAYERS * 4, trace=caller.trace, name="layer")
        assert [span.attributes["afmesh.layer"] for span in layers] == list(range(LAYERS)) * 4
        state = client.http.get("/ui/state").json()
        assert (state["missing"], [link["microbatch"] for link in state["links"]]) == ([], [0, 1])

        assert logits.run_together(client, model, 24) == logits.run_alone(client, model, 24)
        Trial(client).through(in_use(mesh, worker).popen.kill)
        children = psutil.Process(worker.pid).children()
        worker.popen.kill()
        wait_until(lambda: not any(map(is_running, children)), "the ranks to end")


def test_nothing_outlives_a_launcher_that_is_killed_while_vllm_starts(model):
    with Process("serve", model, "--port", 0, *VLLM) as launcher:

        def family():
            found = psutil.Process(launcher.pid).children(recursive=True)
            return found if any("spawn_main" in " ".join(command_of(child)) for child in found) else None

        children = wait_until(family, "a rank", 200)
        launcher.popen.kill()
        wait_until(lambda: not any(map(is_running, children)), "every process to end")


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [
        ("olmoe", (), "ignores this model's clip_qkv"),
        ("qwen3-next", (), "does not run Qwen3NextForCausalLM"),
        ("qwen", ("--tensor-parallel-size", 4), "divisible"),
        ("deepseek-v3", (), "Head dimension 56"),
    ],
)
def test_what_vllm_cannot_run_stops_the_start_with_its_reason(checkpoint, family, flags, cause):
    with Process("serve", checkpoint(family), "--port", 0, *VLLM, *SMALL, *flags) as launcher:
        assert launcher.wait(400) == 78
        assert cause in launcher.log.strip().splitlines()[-1]


# Sizes that vLLM's attention kernels for the CPU take. Qwen3-MoE, GraniteMoE and Llama run in other tests.
_WIDER = {"hidden_size": 192}
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
FAMILIES = {
    "qwen2": _WIDER,
    "qwen3": {},
    "mixtral": _WIDER,
    "olmoe": _WIDER | {"clip_qkv": None, "num_key_value_heads": 6},
    "qwen2-moe": _WIDER,
    "deepseek-v2": _LATENT,
    "deepseek-v3": _LATENT,
    "step3": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_transformers_tokens(family, tmp_path):
    model = save_checkpoint(family, tmp_path, **FAMILIES[family])
    if family == "step3":  # vLLM builds the vision tower before it drops it
        config = json.loads(Path(model, "config.json").read_text())
        config["vision_config"] = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
        Path(model, "config.json").write_text(json.dumps(config))
    prompts = random_prompts(5, 40, 150)
    with serve(model, *VLLM, *SMALL, "--ffn-ep", 1 if family in ("qwen2", "qwen3") else 2) as client:
        outputs = client.tokens_at_once(prompts, 12)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output) == 12
        logits.check_greedy(model, prompt, output, {})
