"""GraniteMoE."""

from dataclasses import replace

from afmesh.spec.config_reader import ConfigReader
from afmesh.spec.families import blocks
from afmesh.spec.families.llama import llama
from afmesh.spec.model import Gating, ModelSpec, TensorNames


def granite_moe(config: ConfigReader) -> ModelSpec:
    base = blocks.with_attention(llama(config), scale=config.get("attention_multiplier", 1.0))
    return replace(
        blocks.with_experts(config, base, Gating(renormalize=True)),
        embedding_scale=config.get("embedding_multiplier", 1.0),
        residual_scale=config.get("residual_multiplier", 1.0),
        logit_scale=1 / config.get("logits_scaling", 1.0),
        names=TensorNames(
            router="block_sparse_moe.router.layer.weight",
            expert="block_sparse_moe.{projection}.weight",
            projections=("input_linear", "input_linear", "output_linear"),
        ),
    )
