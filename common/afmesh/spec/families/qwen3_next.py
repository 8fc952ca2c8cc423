"""Qwen3-Next and Qwen3.5: gated delta layers, with gated attention in every few."""

from dataclasses import replace

from afmesh.runtime.errors import StartupError
from afmesh.spec.config_reader import ConfigReader
from afmesh.spec.families import blocks
from afmesh.spec.families.qwen import with_qwen_experts, with_shared_expert
from afmesh.spec.mixers import GatedDelta
from afmesh.spec.model import Gating, ModelSpec
from afmesh.spec.rope import SECTIONS


def _hybrid(config: ConfigReader, by_key_head: bool) -> ModelSpec:
    config.only("attn_output_gate", True)
    config.only("output_gate_type", "silu", "swish")
    config.skip("mamba_ssm_dtype")  # states are always float32
    config.skip("mtp_num_hidden_layers mtp_use_dedicated_embeddings")  # layers that draft tokens are not loaded
    base = blocks.with_bias_option(config, blocks.decoder(config, head_dim=256, rotary_share=0.25))
    config.section(SECTIONS).skip("mrope_section mrope_interleaved")  # in text, all three axes have one position
    base = blocks.with_attention(base, kv_heads=config.size("num_key_value_heads"), qk_norm="head", gated=True)
    delta = GatedDelta(
        heads=config.size("linear_num_value_heads"),
        key_heads=config.size("linear_num_key_heads"),
        key_dim=config.size("linear_key_head_dim"),
        value_dim=config.size("linear_value_head_dim"),
        taps=config.size("linear_conv_kernel_dim"),
        by_key_head=by_key_head,
    )
    if delta.heads % delta.key_heads:
        raise StartupError("config.json: linear_num_key_heads must divide linear_num_value_heads")
    if delta.taps < 2:
        raise StartupError("config.json: linear_conv_kernel_dim must be 2 or more")
    interval = config.get("full_attention_interval", 4)
    recurrent = blocks.layer_kinds(config, base.layers, "linear_attention", lambda layer: (layer + 1) % interval > 0)
    if all(recurrent):
        raise StartupError(f"config.json: layer_types must have {blocks.FULL} in one of the {base.layers} layers")
    return replace(base, mixers=tuple(delta if own else base.attention for own in recurrent), norm_offset=1.0)


def qwen3_next(config: ConfigReader) -> ModelSpec:
    return with_shared_expert(config, with_qwen_experts(config, _hybrid(config, by_key_head=True), renormalize=True))


def qwen3_5(config: ConfigReader) -> ModelSpec:
    config.absent("mlp_only_layers")
    return _hybrid(config, by_key_head=False)


def qwen3_5_moe(config: ConfigReader) -> ModelSpec:
    base = blocks.with_experts(config, qwen3_5(config), Gating(renormalize=True), "moe_intermediate_size")
    return with_shared_expert(config, base)


def qwen3_5_with_vision(config: ConfigReader) -> ModelSpec:
    return blocks.language_model(config, qwen3_5, root="model.language_model.")


def qwen3_5_moe_with_vision(config: ConfigReader) -> ModelSpec:
    return blocks.language_model(config, qwen3_5_moe, root="model.language_model.")
