"""The supported architectures, each declared by how it differs from the plain decoder."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from afmesh.models.config_reader import ConfigReader
from afmesh.models.spec import ModelSpec, TensorNames
from afmesh.runtime.errors import StartupError


def _decoder(config: ConfigReader, architecture: str) -> ModelSpec:
    """Pre-norm layers of grouped-query attention with rotary positions, and a SwiGLU FFN."""
    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = config.get("head_dim", hidden_size // heads)
    rope = config.section("rope_scaling rope_parameters")
    rope.only("rope_type type", "default")
    rope.only("partial_rotary_factor", 1)
    config.only("partial_rotary_factor", 1)
    config.only("hidden_act", "silu", "swish")
    config.only("layer_types", "full_attention")
    return ModelSpec(
        architecture=architecture,
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden_size,
        layers=config.size("num_hidden_layers"),
        max_positions=config.size("max_position_embeddings"),
        checkpoint_dtype=config.get("dtype torch_dtype", "float32"),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        tied_embeddings=config.get("tie_word_embeddings", False),
        heads=heads,
        kv_heads=config.get("num_key_value_heads", heads),
        head_dim=head_dim,
        rope_theta=rope.get("rope_theta", config.get("rope_theta", 10000.0)),
        attention_scale=head_dim**-0.5,
        attention_bias=config.get("attention_bias", False),
    )


def _llama(config: ConfigReader, base: ModelSpec) -> ModelSpec:
    return replace(base, dense_width=config.size("intermediate_size"))


def _granite_moe(config: ConfigReader, base: ModelSpec) -> ModelSpec:
    return replace(
        base,
        sparse_layers=tuple(range(base.layers)),
        experts=config.size("num_local_experts"),
        expert_width=config.size("intermediate_size"),
        top_k=config.size("num_experts_per_tok"),
        renormalize=True,
        attention_scale=config.get("attention_multiplier", 1.0),
        embedding_scale=config.get("embedding_multiplier", 1.0),
        branch_scale=config.get("residual_multiplier", 1.0),
        logit_scale=1 / config.get("logits_scaling", 1.0),
        names=TensorNames(
            router="block_sparse_moe.router.layer.weight",
            stacked_gate_up="block_sparse_moe.input_linear.weight",
            stacked_down="block_sparse_moe.output_linear.weight",
        ),
    )


def _qwen3_moe(config: ConfigReader, base: ModelSpec) -> ModelSpec:
    config.only("use_sliding_window", False)
    config.skip("sliding_window max_window_layers")
    step, dense = config.get("decoder_sparse_step", 1), config.indices("mlp_only_layers")
    return replace(
        base,
        qk_norm=True,
        kv_heads=config.size("num_key_value_heads"),
        dense_width=config.size("intermediate_size"),
        sparse_layers=tuple(layer for layer in range(base.layers) if (layer + 1) % step == 0 and layer not in dense),
        experts=config.size("num_experts num_local_experts"),
        expert_width=config.size("moe_intermediate_size"),
        top_k=config.size("num_experts_per_tok"),
        renormalize=config.get("norm_topk_prob", False),
    )


FAMILIES: dict[str, Callable[[ConfigReader, ModelSpec], ModelSpec]] = {
    "LlamaForCausalLM": _llama,
    "GraniteMoeForCausalLM": _granite_moe,
    "Qwen3MoeForCausalLM": _qwen3_moe,
}


def read_spec(values: Mapping[str, Any]) -> ModelSpec:
    """The spec of a parsed config.json, or a StartupError that names what is not supported."""
    listed = values.get("architectures")
    architecture = str(listed[0]) if isinstance(listed, list) and listed else None
    if architecture not in FAMILIES:
        problem = f"the architecture {architecture} is not supported" if architecture else "no architecture is named"
        raise StartupError(f"config.json: {problem}; afmesh runs {', '.join(FAMILIES)}")
    config = ConfigReader(values)
    spec = FAMILIES[architecture](config, _decoder(config, architecture))
    if unread := config.unread():
        raise StartupError(f"config.json uses features that afmesh lacks for {architecture}: {', '.join(unread)}")
    if spec.heads % spec.kv_heads or spec.head_dim % 2 or not spec.head_dim:
        raise StartupError("config.json: num_key_value_heads must divide num_attention_heads, and head_dim be even")
    if spec.top_k > max(spec.experts, 1):
        raise StartupError(f"config.json: num_experts_per_tok is {spec.top_k}, but there are {spec.experts} experts")
    return spec
