"""Kimi K2.5. Its language model, like all of Kimi K2, is a DeepSeek V3."""

from afmesh.spec.config_reader import ConfigReader
from afmesh.spec.families import blocks
from afmesh.spec.families.deepseek import deepseek_v3
from afmesh.spec.model import ModelSpec


def kimi_k25(config: ConfigReader) -> ModelSpec:
    config.skip("ignore_index use_unified_vision_chunk video_placeholder")
    config.skip("projection_hidden_size projection_layer_norm_eps")
    config.section("text_config").only("model_type", "kimi_k2", "deepseek_v3")
    names = {"root": "language_model.model.", "head": "language_model.lm_head.weight"}
    return blocks.language_model(config, deepseek_v3, **names)
