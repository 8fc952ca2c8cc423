"""On a GPU too, every family and every kind of link gives transformers' tokens and logprobs."""

import pytest
import torch

from support.agreement import SMALL, assert_equals_reference, error_of_transformers_in_bfloat16, logprob_errors
from support.checkpoints import FAMILIES
from support.mesh import START_SECONDS, HandMadeMesh, serve

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("family", "flags", "link"),
    [
        ("qwen", "", "shortcut"),
        ("granite", "--no-mps", "shortcut"),
        ("llama", "--no-mps", "shortcut"),
        ("deepseek-v2", "--no-mps --enforce-eager", "shortcut"),
        ("granite", "--colocated", None),
        ("deepseek-v3", "--no-mps --transport ucx", "UCX"),
        ("olmoe", "--no-mps --transport ucx --enforce-eager", "UCX"),
        ("step3", "--no-mps --transport ucx --attention 2 --ffn-ep 2 --microbatches 2", "UCX"),
        ("qwen2-moe", "--no-mps --attention 2 --ffn-ep 2 --ffn-tp 2 --microbatches 2", "shortcut"),
        ("gemma4-moe", "--no-mps --max-num-seqs 8 --ffn-ep 2 --microbatches 2", "shortcut"),
        ("qwen3-next", "--no-mps --max-num-seqs 8 --microbatches 2", "shortcut"),
        ("deepseek-v3.2", "--no-mps --max-num-seqs 8", "shortcut"),
        ("mixtral", "--ffn-device cpu", "UCX"),
        ("qwen2", "--attention-device cpu", "UCX"),
    ],
)
def test_on_the_gpu(checkpoint, family, flags, link):
    with serve(checkpoint(family), *SMALL, *flags.split(), device="cuda") as client:
        assert_equals_reference(client, checkpoint(family))
        assert link is None or client.process.wait_for_log(f"reaches shard .* by .*{link}", 1)
        graphs = "--enforce-eager" not in flags and "--attention-device cpu" not in flags
        assert (client.metrics()["attention_graph_steps_total"] > 0) == graphs


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3.5-moe", "glm5"])
def test_kernels_compile_before_the_pools_size_is_known(checkpoint, family):
    share = (8 << 30) / torch.cuda.get_device_properties(0).total_memory
    flags = "--max-num-batched-tokens", 48, "--max-num-seqs", 4, "--gpu-memory-utilization", share
    with HandMadeMesh(checkpoint(family), "--dtype", "float32", device="cuda") as mesh:
        mesh.start("registry"), mesh.start("router")
        attention = mesh.start("attention", *flags)
        attention.wait_for_log("waiting for an FFN worker", START_SECONDS)  # so that it is the first to have loaded
        mesh.start("ffn")
        mesh.wait_ready(attention=1, ffn=1)
        assert_equals_reference(mesh.client, checkpoint(family))
        assert attention.wait_for_log(r"(?s)compiled the kernels.*KV pool:", 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_on_the_gpu_is_as_close_as_its_rounding_allows(checkpoint, family):
    flags = ("--dtype", "bfloat16", "--no-mps", "--max-num-seqs", 8)
    with serve(checkpoint(family), *SMALL, *flags, device="cuda") as client:
        errors = logprob_errors(client, checkpoint(family))
    print(f"{family}: median error {errors.median():.4f}")
    # The median, since rounding now and then changes a token's experts. Unrelated logprobs differ by about one.
    assert errors.median() < 0.04 or errors.median() < error_of_transformers_in_bfloat16(checkpoint(family))
