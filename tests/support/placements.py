"""Placements that are not equal ranges."""

from dataclasses import replace

import numpy as np

from afmesh.spec.families import read_spec
from afmesh.spec.placement import COMMON, Placement

CONFIG = {
    "model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_hidden_layers": 6, "mlp_only_layers": [0],
    "hidden_size": 2048, "intermediate_size": 2048, "moe_intermediate_size": 8192, "num_experts": 32,
    "num_experts_per_tok": 4, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 1000,
    "max_position_embeddings": 4096,
}  # fmt: skip
SPEC = read_spec(CONFIG)  # with 15 GiB of experts in bfloat16


def scattered(spec, ep, tp=1, pp=1, seed=0, copied=0.3):
    """Each expert lies anywhere, and some in several places."""
    rng, even = np.random.default_rng(seed), Placement.of(spec, ep, tp, pp)
    held, layers = even.held.copy(), list(spec.sparse_layers)
    owners = rng.integers(ep, size=(len(layers), spec.experts))
    held[:, layers, :COMMON] = (owners == np.arange(ep)[:, None, None]) | (rng.random((ep, *owners.shape)) < copied)
    return replace(even, held=held)
