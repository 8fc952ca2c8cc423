"""Attention workers of different kinds on one FFN worker, and their loops on too few cores."""

import os

import pytest

from support.checkpoints import random_prompts, reference
from support.faults import SMALL
from support.mesh import HandMadeMesh, loop_threads, wait_until

pytestmark = pytest.mark.gpu


@pytest.fixture
def five_cores():
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 5:
        pytest.skip("needs five cores")
    os.sched_setaffinity(0, cores := set(sorted(allowed)[:5]))
    yield cores
    os.sched_setaffinity(0, allowed)


def test_one_worker_with_graphs_and_one_eager_share_an_ffn_worker(model, five_cores):
    with HandMadeMesh(model, "--dtype", "float32", device="cuda") as mesh:
        for arguments in (
            ["registry"],
            ["router"],
            ["ffn"],
            ["attention", *SMALL],
            ["attention", *SMALL, "--enforce-eager"],
        ):
            mesh.start(*arguments)
        mesh.wait_ready(attention=2)
        prompts = random_prompts(3, 9, 200, 20, 1, 50)
        assert mesh.client.tokens_at_once(prompts, 100) == [reference(model).greedy(prompt, 100) for prompt in prompts]
        assert min(mesh.client.each("attention", "attention_steps_total").values()) > 0
        assert sorted(map(bool, mesh.client.each("attention", "attention_graph_steps_total").values())) == [
            False,
            True,
        ]

        def cores():
            return [os.sched_getaffinity(thread) for pid in mesh.processes for thread in loop_threads(pid)]

        assert cores() == [set(sorted(five_cores)[-2:])] * 3
        mesh.processes.pop(mesh.client.members("attention")[0]["pid"]).popen.terminate()
        wait_until(lambda: cores() == [five_cores] * 2, "the two loops that remain to have their own cores")
