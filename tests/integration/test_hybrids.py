"""Windows, recurrent states and indexers through split meshes, with all that can happen to a sequence's cache."""

import os
import signal

import pytest

from afmesh.spec.pools import CacheBytes
from afmesh.spec.source import ModelSource
from support.agreement import assert_greedy
from support.checkpoints import WINDOWS, random_prompts
from support.faults import SMALL, Stream, settled_links, start_mesh
from support.mesh import HandMadeMesh, wait_until

LENGTH = 400
FAMILIES = ["gpt-oss", "gemma4-moe", "mistral", "qwen3-next", "qwen3.5-moe", "deepseek-v3.2", "glm5", "kimi-k2.5"]
if os.environ.get("ALL_FAMILIES"):  # these bring no other kind of cache
    FAMILIES += ["mixtral", "qwen2", "gemma4", "qwen3.5", "glm4.5", "minimax-m2", "glm4.7-flash", "deepseek-v3"]


@pytest.mark.parametrize(
    ("family", "device"),
    [(family, "cpu") for family in FAMILIES]
    + [pytest.param(family, "cuda", marks=pytest.mark.gpu) for family in ("gpt-oss", "qwen3.5-moe", "glm5")],
)
def test_next_turns_preemption_and_an_ffn_workers_death_change_no_token(checkpoint, family, device):
    model = checkpoint(family, **WINDOWS.get(family, {}))
    costs = CacheBytes.of(ModelSource(model).spec(), "float32")
    flags = (SMALL[0], costs.least(LENGTH) + 6 * costs.bounded, "--max-num-batched-tokens", 48, "--max-num-seqs", 4)
    with HandMadeMesh(model, "--dtype", "float32", "--max-model-len", LENGTH, device=device) as mesh:
        client = start_mesh(mesh, ffn=2, attention_flags=flags)

        def turn(prompt):
            answer = client.complete(prompt, 40)
            assert_greedy(model, prompt, output := answer["choices"][0]["token_ids"])
            return prompt + output, answer["usage"]["prompt_tokens_details"]["cached_tokens"]

        [first] = random_prompts(130)
        whole, _ = turn(first)
        assert turn([*whole, 5, 6, 7])[1] == 160
        assert turn([*first[:-3], *[9] * 20])[1] == 112  # as when a template drops the reply's reasoning

        # Where every layer has a window, a long prompt waits until all that it will ever need is free.
        prompts = random_prompts(*((1, 33, 90, 60) if costs.page else (1, 9, 5, 3)), seed=2)
        for prompt, output in zip(prompts, client.tokens_at_once(prompts, 120), strict=True):
            assert_greedy(model, prompt, output)
        assert client.metrics()["attention_preemptions_total"] > 0

        [link] = settled_links(client)
        victim = next(mesh.processes[own["pid"]] for own in client.members("ffn") if own["id"] == link["ffn"])
        stream = Stream(client, prompts[1], {}, 360)
        wait_until(lambda: len(stream.tokens) > 20, "the first tokens")
        victim.popen.send_signal(signal.SIGKILL)
        assert_greedy(model, prompts[1], stream.outcome()[0])
        assert len(stream.tokens) == 360
        assert client.metrics()["attention_retried_steps_total"] > 0
        client.wait_idle()
