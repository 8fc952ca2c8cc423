"""OLMoE."""

from afmesh.spec.config_reader import ConfigReader
from afmesh.spec.families import blocks
from afmesh.spec.model import Gating, ModelSpec


def olmoe(config: ConfigReader) -> ModelSpec:
    base = blocks.with_bias_option(config, blocks.decoder(config, norm_eps=1e-5))
    base = blocks.with_attention(base, qk_norm="whole", clip_qkv=config.get("clip_qkv", 0.0))
    return blocks.with_experts(config, base, Gating(renormalize=config.get("norm_topk_prob", False)))
