"""MiniMax-M2."""

from dataclasses import replace

from afmesh.spec.config_reader import ConfigReader
from afmesh.spec.families import blocks
from afmesh.spec.families.mistral import NAMES
from afmesh.spec.model import Gating, ModelSpec


def minimax_m2(config: ConfigReader) -> ModelSpec:
    # transformers takes these for granted. The publisher's own code reads them.
    config.only("use_qk_norm", True)
    config.only("qk_norm_type", "per_layer")
    config.only("use_routing_bias", True)
    config.only("scoring_func", "sigmoid")
    config.only("attn_type_list", 1)
    config.absent("shared_intermediate_size")
    config.skip("use_mtp mtp_transformer_layers num_mtp_modules")  # layers that draft tokens are not loaded
    head_dim = config.get("head_dim", 128)
    share = config.get("rotary_dim", head_dim) / head_dim
    base = blocks.decoder(config, theta=5e6, head_dim=head_dim, rotary_share=share)
    base = blocks.with_attention(base, kv_heads=config.size("num_key_value_heads"), qk_norm="whole")
    return replace(
        blocks.with_experts(config, base, Gating(sigmoid=True, renormalize=True, float32=True)),
        names=replace(NAMES, router_bias="block_sparse_moe.e_score_correction_bias"),
    )
