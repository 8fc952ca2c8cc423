"""Split or not, the model is the same: every family and every shape of mesh gives transformers' tokens and logprobs."""

import pytest

from afmesh.spec.source import ModelSource
from support.agreement import SMALL, assert_equals_reference, assert_greedy
from support.checkpoints import random_prompts
from support.mesh import assemble, serve


def test_qwen(mesh, model):
    assert_equals_reference(mesh, model)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", "--ffn-tp 2"),
        ("granite", "--colocated"),
        ("qwen2", "--attention 2"),
        ("qwen3", ""),
        ("mixtral", "--attention 3 --ffn-pp 2 --microbatches 3"),
        ("olmoe", ""),
        ("qwen2-moe", "--ffn-ep 2 --ffn-tp 2 --microbatches 2"),
        ("deepseek-v2", ""),
        ("deepseek-v3", "--ffn-ep 2"),
        ("step3", "--ffn-ep 3 --microbatches 4"),
        ("mistral", ""),
        ("gpt-oss", "--ffn-ep 2 --ffn-tp 2"),
        ("qwen3-next", "--microbatches 2"),
        ("qwen3.5", ""),
        ("qwen3.5-moe", "--ffn-ep 2"),
        ("glm4.5", ""),
        ("glm4.7-flash", ""),
        ("minimax-m2", ""),
        ("deepseek-v3.2", "--microbatches 2"),
        ("glm5", ""),
        ("kimi-k2.5", ""),
        ("gemma4", ""),
        ("gemma4-moe", "--ffn-ep 2 --microbatches 2"),
    ],
)
def test_on_the_cpu(checkpoint, family, flags):
    with assemble(checkpoint(family), *SMALL, *flags.split()) as client:
        assert_equals_reference(client, checkpoint(family))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_long_chunks_expand_their_latents_beside_others_that_do_not(checkpoint, device):
    folder = checkpoint("glm4.7-flash", max_position_embeddings=4096)
    assert ModelSource(folder).spec().expands(1500, 1500)
    flags = ("--dtype", "float32", "--max-num-batched-tokens", 3300, "--kv-cache-memory-bytes", 64 << 20)
    with assemble(folder, *flags) if device == "cpu" else serve(folder, *flags, device=device) as client:
        # One request, so that its prompts share a step. The last takes a second, which expands its whole context.
        prompts = random_prompts(1, 40, 1500, 3500)
        for prompt, choice in zip(prompts, client.complete(prompts, 4)["choices"], strict=True):
            assert_greedy(folder, prompt, choice["token_ids"])
