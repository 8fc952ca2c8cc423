"""The model that GPU figures are measured on, and the least time that its steps can take."""

import json
import tempfile
from pathlib import Path

from afmesh.models.families import read_spec

QWEN3_30B_A3B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "dtype": "bfloat16",
}
SPEC = read_spec(QWEN3_30B_A3B)
EXPERT_BYTES = 2 * 3 * SPEC.hidden_size * SPEC.expert_width


def shape_folder(layers=SPEC.layers):
    folder = tempfile.mkdtemp(prefix="afmesh-shape-")
    Path(folder, "config.json").write_text(json.dumps(QWEN3_30B_A3B | {"num_hidden_layers": layers}))
    return folder


def decode_bytes(streams, context, experts_touched):
    """What one bfloat16 decode step must read: attention's weights, the output head, the experts, the KV cache."""
    weights = SPEC.attention_parameters - SPEC.vocab_size * SPEC.hidden_size  # of the embeddings, only a few rows
    return 2 * (weights + streams * context * SPEC.kv_values_per_token) + SPEC.layers * experts_touched * EXPERT_BYTES
