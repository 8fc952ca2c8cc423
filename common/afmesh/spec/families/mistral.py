"""Mistral and Mixtral."""

from dataclasses import replace

from afmesh.spec.config_reader import ConfigReader
from afmesh.spec.families import blocks
from afmesh.spec.model import Gating, ModelSpec, TensorNames

NAMES = TensorNames(
    router="block_sparse_moe.gate.weight",
    expert="block_sparse_moe.experts.{expert}.{projection}.weight",
    projections=("w1", "w3", "w2"),
)


def mistral(config: ConfigReader) -> ModelSpec:
    return blocks.with_windows(config, blocks.decoder(config), config.optional("sliding_window", 4096), lambda _: True)


def mixtral(config: ConfigReader) -> ModelSpec:
    base = blocks.decoder(config, norm_eps=1e-5, theta=1e6)
    base = blocks.with_window_everywhere(config, base, config.optional("sliding_window", 0))
    return replace(blocks.with_experts(config, base, Gating(renormalize=True)), names=NAMES)
