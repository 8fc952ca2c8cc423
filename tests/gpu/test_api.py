"""Rules, grammars and logprobs under CUDA graphs, on both kinds of route, and the Python API's exit."""

import pytest

from support import logits
from support.bystander import bystander
from support.checkpoints import random_prompts, reference
from support.mesh import serve
from support.scripts import run_to_its_end

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

POOL_BYTES = 2048 * 3 * 2 * 2 * 32 * 4  # 2,048 tokens
FLAGS = ["--dtype", "float32", "--no-mps", "--kv-cache-memory-bytes", POOL_BYTES, "--max-num-seqs", 80]


@pytest.fixture(scope="module", params=[[], ["--transport", "ucx", "--microbatches", 2]], ids=["shortcut", "ucx"])
def client(request, model):
    with serve(model, *FLAGS, *request.param, device="cuda") as client:
        yield client


def test_each_kind_alone_and_in_one_batch(client, model):
    alone = logits.run_alone(client, model, 60)
    with bystander(client, model):
        assert logits.run_together(client, model, 60) == alone


def test_rules_keep_the_graphs(client):
    before = client.metrics()
    client.complete([5, 6], 50, **logits.KINDS[-1])
    client.wait_idle()
    gained = client.metrics() - before
    assert gained["attention_graph_steps_total"] == gained["attention_steps_total"] == 50


def test_a_wide_grammar_whose_masks_are_made_beside_the_steps(client, model):
    narrow = {"type": "array", "items": {"enum": [10, 21, 32]}, "minItems": 12, "maxItems": 12}
    wide = narrow | {"$defs": {"unused": {"enum": [[index] for index in range(300)]}}}
    with bystander(client, model):
        answers = [client.complete(logits.PROMPTS, 60, ignore_eos=False, guided_json=own) for own in (narrow, wide)]
    assert answers[0]["choices"] == answers[1]["choices"]


def test_many_rows_under_preemption(client, model):
    prompts, asked = random_prompts(*[10] * 72, seed=8), logits.KINDS[4] | {"logprobs": 2}
    before = client.metrics()["attention_preemptions_total"]
    for prompt, choice in zip(prompts, client.complete(prompts, 30, **asked)["choices"], strict=True):
        logits.check_choice(model, prompt, choice, asked)
    assert client.metrics()["attention_preemptions_total"] > before


def test_a_long_prompt_is_scored_beside_a_stream(client, model):
    prompt, asked = random_prompts(1000, seed=9)[0], {"echo": True, "logprobs": 5}
    with bystander(client, model):
        logits.check_logprobs(model, prompt, client.complete(prompt, 3, **asked)["choices"][0], asked)


def test_a_script_with_cuda_graphs_leaves_nothing_behind(model, tmp_path):
    options = {"attention_device": "cuda", "ffn_device": "cuda", "dtype": "float32", "max_num_seqs": 8}
    log = run_to_its_end(tmp_path, model, options | {"kv_cache_memory_bytes": POOL_BYTES})
    assert "captured the CUDA graphs" in log
    assert f"tokens {reference(model).greedy([5, 6, 7], 8)}" in log
