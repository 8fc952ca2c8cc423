"""The models that GPU figures are measured on, and the least time that a step can take."""

import json
import tempfile
from pathlib import Path

from afmesh.spec.families import read_spec
from afmesh.spec.model import value_bytes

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
STEP3 = {
    "architectures": ["Step3TextForCausalLM"],
    "vocab_size": 128815,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "max_position_embedding": 65536,
    "num_attention_heads": 64,
    "head_dim": 256,
    "share_q_dim": 2048,
    "intermediate_size": 18432,
    "moe_intermediate_size": 5120,
    "share_expert_dim": 5120,
    "moe_num_experts": 48,
    "moe_top_k": 3,
    "moe_layers_enum": list(range(4, 60)),
    "dtype": "bfloat16",
}
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "num_hidden_layers": 24,
    "max_position_embeddings": 131072,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0}
    | {"original_max_position_embeddings": 4096, "truncate": False},
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "dtype": "bfloat16",
}
GPT_OSS_120B = GPT_OSS_20B | {
    "num_hidden_layers": 36,
    "num_local_experts": 128,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}
QWEN3_5_35B_A3B = {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "max_position_embeddings": 262144,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "dtype": "bfloat16",
}
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "vocab_size": 129280,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "max_position_embeddings": 163840,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "dtype": "bfloat16",
}
# Its attention alone. Its experts would not fit, and would hide the attention's time.
LATENT = DEEPSEEK_V3 | {
    "num_hidden_layers": 8,
    "max_position_embeddings": 32768,
    "intermediate_size": 2048,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 512,
    "n_routed_experts": 32,
    "num_experts_per_tok": 4,
    # The rest leaves neither server to its defaults.
    "model_type": "deepseek_v3",
    "num_key_value_heads": 128,
    "rope_theta": 1e4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
# Made up, with so little arithmetic that a step's time is the data path's.
THIN = QWEN3_30B_A3B | {
    "vocab_size": 49152,
    "num_hidden_layers": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "moe_intermediate_size": 128,
    "num_experts": 32,
}
MODELS = {"qwen3-30b-a3b": QWEN3_30B_A3B, "gpt-oss-20b": GPT_OSS_20B, "qwen3.5-35b-a3b": QWEN3_5_35B_A3B}
MODELS |= {"gpt-oss-120b": GPT_OSS_120B}
SPEC = read_spec(QWEN3_30B_A3B)
EXPERT_BYTES = 2 * 3 * SPEC.hidden_size * SPEC.expert_width


def shape_folder(layers, config=QWEN3_30B_A3B):
    folder = tempfile.mkdtemp(prefix="afmesh-shape-")
    Path(folder, "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    return folder


def decode_bytes(streams, context, experts_touched, spec=SPEC):
    """What one bfloat16 decode step must move: attention's weights, the output head, the experts, the KV cache."""
    weights = spec.attention_parameters - spec.vocab_size * spec.hidden_size  # of the embeddings, only a few rows
    weights += spec.layers * 3 * spec.hidden_size * spec.shared_width
    experts = spec.layers * 3 * spec.hidden_size * experts_touched * spec.expert_width
    experts *= value_bytes(spec.usual_formats.experts, "bfloat16")
    return 2 * weights + experts + streams * spec.cache_traffic(context, "bfloat16")
