"""Gemma 4: windowed and full layers with heads of their own, and norms on both sides of every block."""

import math
from dataclasses import replace

from afmesh.runtime.errors import StartupError
from afmesh.spec.config_reader import ConfigReader
from afmesh.spec.families import blocks
from afmesh.spec.mixers import GroupedQuery
from afmesh.spec.model import FUSED, Activation, Gating, ModelSpec, TensorNames
from afmesh.spec.rope import SECTIONS, Rope, read_rope

_SLOPE = math.sqrt(8 / math.pi)
_GELU = Activation(_SLOPE, 0.044715 * _SLOPE)  # its approximation by tanh
_ROPES = {
    blocks.WINDOWED: {"rope_type": "default", "rope_theta": 1e4},
    blocks.FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_NAMES = TensorNames(
    router="router.proj.weight",
    router_norm="router.scale",
    expert_gains="router.per_expert_scale",
    expert="experts.{projection}",
    projections=FUSED,
)


def _rope(config: ConfigReader, kind: str, head_dim: int) -> Rope:
    by_kind = config.section(SECTIONS, _ROPES)
    by_kind.absent("rope_type type rope_theta")  # each kind of layer has its own
    section = by_kind.section(kind)
    if section.get("rope_type", "default") != "proportional":
        return read_rope(config, section, head_dim, section.number("rope_theta"))[0]
    section.only("factor", 1)
    dim = 2 * int(min(section.get("partial_rotary_factor", 1.0), 1) * head_dim // 2)
    return Rope(section.number("rope_theta"), dim, pairing="spread", spaced_for=head_dim)


def _attention(config: ConfigReader, layer: int, windowed: bool) -> GroupedQuery:
    """The publisher gives the full layers' sizes two keys, which transformers saves as each layer's own."""
    head_dim, kv_heads = config.get("head_dim", 256), config.size("num_key_value_heads")
    one_projection = config.get("attention_k_eq_v", False) and not windowed
    full_dim, full_heads = config.get("global_head_dim", 512), config.get("num_global_key_value_heads", kv_heads)
    if config.has("per_layer_config"):
        layers = config.section("per_layer_config")
        own = layers.section(next((name for name in layers if name.lstrip("0") == str(layer or "")), str(layer)))
        head_dim, kv_heads = own.get("head_dim", head_dim), own.get("num_key_value_heads", kv_heads)
        own.absent(" ".join(own))
    elif not windowed:
        head_dim, kv_heads = full_dim, full_heads if one_projection else kv_heads
    bias = config.get("attention_bias", False)
    return GroupedQuery(
        heads=config.size("num_attention_heads"),
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=_rope(config, blocks.WINDOWED if windowed else blocks.FULL, head_dim),
        scale=1.0,
        window=config.get("sliding_window", 512) * windowed,
        qkv_bias=bias,
        out_bias=bias,
        qk_norm="head",
        value_norm=True,
        value_name="k_proj" if one_projection else "v_proj",
    )


def gemma4(config: ConfigReader) -> ModelSpec:
    config.only("hidden_activation", "gelu_pytorch_tanh")
    config.only("use_bidirectional_attention", "vision")
    config.absent("num_kv_shared_layers")
    if config.get("hidden_size_per_layer_input", 256, or_zero=True):
        raise StartupError("config.json: hidden_size_per_layer_input is not supported, unless it is 0")
    config.skip("vocab_size_per_layer_input use_double_wide_mlp")  # these concern the two features above
    config.skip("num_experts top_k_experts moe_intermediate_size")
    windowed = blocks.layer_kinds(config, config.size("num_hidden_layers"), blocks.WINDOWED, lambda at: at % 6 < 5)
    windowed[-1] = False  # as transformers has it
    mixers = tuple(_attention(config, layer, own) for layer, own in enumerate(windowed))
    base = replace(
        blocks.stack(config, mixers, config.size("max_position_embeddings"), norm_eps=1e-6),
        tied_embeddings=config.get("tie_word_embeddings", True),
        sandwich=True,
        activation=_GELU,
        embedding_scale=config.size("hidden_size") ** 0.5,
        logit_cap=config.get("final_logit_softcapping", 0.0),
    )
    if not config.get("enable_moe_block", False):
        return base
    base = blocks.with_experts(config, base, Gating(renormalize=True), "moe_intermediate_size")
    return replace(base, side_width=config.size("intermediate_size"), dense_width=0, names=_NAMES)


def gemma4_with_vision(config: ConfigReader) -> ModelSpec:
    config.skip("eoa_token_index vision_soft_tokens_per_image")
    return blocks.language_model(config, gemma4, root="model.language_model.")
