"""The worker that runs vLLM, under its CUDA graphs. Needs vLLM's CUDA build."""

import signal
from functools import partial

import pytest

from support import logits
from support.checkpoints import random_prompts
from support.faults import SMALL, Trial, settled_links
from support.mesh import HandMadeMesh
from support.with_vllm import START_SECONDS

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


@pytest.mark.parametrize(("transport", "experts"), [("auto", 1), ("ucx", 2)])
def test_whole_steps_are_graphs_and_survive_the_pools_faults(model, transport, experts):
    with HandMadeMesh(model, "--dtype", "float32", "--ffn-ep", experts, device="cuda") as mesh:
        client, link = mesh.client, ("--transport", transport)
        mesh.start("registry"), mesh.start("router")
        for _ in range(2 * experts):
            mesh.start("ffn", *link)
        small = (*SMALL, "--max-num-seqs", 8, "--gpu-memory-utilization", 0.1)
        worker = mesh.start("attention", "--engine", "vllm", *small, *link)
        worker.wait_for_log("attention ready", START_SECONDS)
        mesh.wait_ready(attention=1, ffn=2 * experts)
        assert "CUDA graphs FULL" in worker.log

        prompts = random_prompts(5, 40, 150)
        for prompt, output in zip(prompts, client.tokens_at_once(prompts, 12), strict=True):
            logits.check_greedy(model, prompt, output, {})
        trial = Trial(client)
        linked = {link["ffn"] for link in settled_links(client)}
        victim = mesh.processes[next(member["pid"] for member in client.members("ffn") if member["id"] in linked)].popen
        given_up = partial(worker.wait_for_log, "no link to ffn")
        trial.through(partial(victim.send_signal, signal.SIGSTOP), given_up, victim.kill)
        metrics = client.metrics()
        assert (metrics["attention_ffn_failovers_total"], metrics["router_failovers_total"]) == (1, 0)
        assert metrics["attention_retried_steps_total"] in (1, 2)  # the next may have been launched behind it
        assert metrics["attention_graph_steps_total"] > 0.9 * metrics["attention_steps_total"]

        # Penalties and grammars need the token of a step that is still running when the next is launched.
        assert logits.run_together(client, model, 60) == logits.run_alone(client, model, 60)
