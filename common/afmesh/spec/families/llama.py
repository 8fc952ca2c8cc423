"""Llama, and the models that have one behind a vision tower."""

from dataclasses import replace

from afmesh.spec.config_reader import ConfigReader
from afmesh.spec.families import blocks
from afmesh.spec.model import ModelSpec, TensorNames


def llama(config: ConfigReader) -> ModelSpec:
    config.absent("mlp_bias")
    return blocks.with_bias_option(config, blocks.decoder(config))


def idefics3(config: ConfigReader) -> ModelSpec:
    """And SmolVLM. Only vLLM runs the vision tower."""
    config.skip("vision_config scale_factor image_seq_len vocab_size tie_word_embeddings")
    text = config.section("text_config")
    text.only("model_type", "llama")
    text.skip("perceiver_config pixel_shuffle_factor neftune_noise_alpha")
    base = llama(text)
    return replace(
        base,
        checkpoint_dtype=config.get("dtype torch_dtype", base.checkpoint_dtype),
        names=TensorNames(root="model.text_model."),
        picture_token=config.size("image_token_id"),
    )
