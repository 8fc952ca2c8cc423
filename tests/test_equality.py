"""Split or not, the model is the same: float32 greedy tokens equal transformers' for every shape of mesh."""

import pytest

from support.checkpoints import random_prompts, reference
from support.mesh import serve

PROMPTS = random_prompts(1, 5, 16, 17, 40, 150, 33)
COUNT = 24
SMALL = ("--dtype", "float32", "--max-num-batched-tokens", 64, "--kv-cache-memory-bytes", 32 << 20)


def assert_equals_transformers(client, folder):
    expected = [reference(folder).greedy(prompt, COUNT) for prompt in PROMPTS]
    assert len({token for tokens in expected for token in tokens}) > 30, "this model would hide mistakes"
    assert client.tokens(PROMPTS[4], COUNT) == expected[4]
    assert client.tokens_at_once(PROMPTS, COUNT) == expected
    assert client.metrics()["attention_retried_steps_total"] == 0


def test_qwen(mesh, model):
    assert_equals_transformers(mesh, model)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", "--ffn-tp 2"),
        ("granite", "--ffn-ep 2 --ffn-tp 2 --microbatches 2"),
        ("granite", "--colocated"),
        ("qwen", "--ffn-ep 3 --microbatches 4"),
        ("qwen", "--attention 2"),
        ("qwen", "--attention 3 --ffn-pp 2 --microbatches 3"),
    ],
)
def test_on_the_cpu(checkpoint, family, flags):
    with serve(checkpoint(family), *SMALL, *flags.split()) as client:
        assert_equals_transformers(client, checkpoint(family))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "flags", "link"),
    [
        ("qwen", "", "shortcut"),
        ("granite", "--no-mps", "shortcut"),
        ("llama", "--no-mps", "shortcut"),
        ("qwen", "--no-mps --enforce-eager", "shortcut"),
        ("granite", "--colocated", None),
        ("qwen", "--no-mps --transport ucx", "UCX"),
        ("granite", "--no-mps --transport ucx --enforce-eager", "UCX"),
        ("qwen", "--no-mps --transport ucx --ffn-ep 2 --microbatches 2", "UCX"),
        ("qwen", "--no-mps --attention 2 --ffn-ep 2 --ffn-tp 2 --microbatches 2", "shortcut"),
        ("qwen", "--ffn-device cpu", "UCX"),
        ("qwen", "--attention-device cpu", "UCX"),
    ],
)
def test_on_the_gpu(checkpoint, family, flags, link):
    with serve(checkpoint(family), *SMALL, *flags.split(), device="cuda") as client:
        assert_equals_transformers(client, checkpoint(family))
        assert link is None or client.process.wait_for_log(f"reaches shard .* by .*{link}", 1)
        graphs = "--enforce-eager" not in flags and "--attention-device cpu" not in flags
        assert (client.metrics()["attention_graph_steps_total"] > 0) == graphs


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen", "llama"])
def test_bfloat16_on_the_gpu_picks_tokens_whose_logits_are_at_the_top(checkpoint, family):
    with serve(checkpoint(family), *SMALL, "--dtype", "bfloat16", "--no-mps", device="cuda") as client:
        outputs = client.tokens_at_once(PROMPTS, COUNT)
    regrets = [reference(checkpoint(family)).regret(*pair) for pair in zip(PROMPTS, outputs, strict=True)]
    # A token taken at random lies about three deviations below the best.
    assert sum(float(regret.mean()) for regret in regrets) / len(regrets) < 0.02
