"""GLM-4.5, GLM-4.7-Flash and GLM-5."""

from dataclasses import replace

from afmesh.runtime.errors import StartupError
from afmesh.spec.config_reader import ConfigReader
from afmesh.spec.families import blocks, deepseek
from afmesh.spec.mixers import Latent
from afmesh.spec.model import ModelSpec


def glm4_moe(config: ConfigReader) -> ModelSpec:
    base = blocks.with_attention(
        blocks.decoder(config, norm_eps=1e-5, rotary_share=0.5),
        kv_heads=config.size("num_key_value_heads"),
        qkv_bias=config.get("attention_bias", False),
        qk_norm="head" if config.get("use_qk_norm", False) else "",
    )
    return deepseek.with_deepseek_experts(config, base, deepseek.biased_gating(config, 1.0), dense_layers=1)


def _latent(config: ConfigReader, scale: float, dense_layers: int) -> ModelSpec:
    base, gating = deepseek.latent_decoder(config, norm_eps=1e-5), deepseek.biased_gating(config, scale)
    return deepseek.with_listed_experts(config, deepseek.with_deepseek_experts(config, base, gating, dense_layers))


def glm4_moe_lite(config: ConfigReader) -> ModelSpec:
    return _latent(config, 1.8, dense_layers=1)


def glm5(config: ConfigReader) -> ModelSpec:
    config.only("indexer_rope_interleave", True)
    base = deepseek.with_indexer(config, _latent(config, 2.5, dense_layers=3), "neighbours")
    picks, picking = _picking_layers(config, base.layers), base.attention
    if not picks[0]:
        raise StartupError("config.json: indexer_types must give the first layer an indexer")
    assert isinstance(picking, Latent)
    return replace(base, mixers=tuple(picking if own else replace(picking, indexer=None) for own in picks))


def _picking_layers(config: ConfigReader, layers: int) -> list[bool]:
    """Whether each has an indexer, or else uses the tokens that the last one picked."""
    listed, pattern = config.kinds("indexer_types", layers, "full", "shared"), config.get("index_topk_pattern", "")
    if pattern and (len(pattern) < layers or set(pattern) - set("FS")):
        raise StartupError(f"config.json: index_topk_pattern must have F or S for each of the {layers} layers")
    every, offset = config.get("index_topk_freq", 1), config.get("index_skip_topk_offset", 2, or_zero=True)
    given = [kind in ("full", "F") for kind in listed or pattern[:layers]]
    return given or [max(layer - offset + 1, 0) % every == 0 for layer in range(layers)]
