"""Qwen2 and Qwen3, dense and with experts."""

from dataclasses import replace

from afmesh.spec.config_reader import ConfigReader
from afmesh.spec.families import blocks
from afmesh.spec.model import Gating, ModelSpec, TensorNames


def _qwen(config: ConfigReader, head_dim: int = 0) -> ModelSpec:
    return blocks.with_attention(blocks.decoder(config, head_dim=head_dim), kv_heads=config.size("num_key_value_heads"))


def _window(config: ConfigReader) -> tuple[int, int]:
    """Its size, and the layer at which it begins or ends."""
    if not config.get("use_sliding_window", False, or_zero=True):
        config.skip("sliding_window max_window_layers")
        return 0, 0
    return config.optional("sliding_window", 4096), config.get("max_window_layers", 28, or_zero=True)


def _with_late_windows(config: ConfigReader, base: ModelSpec) -> ModelSpec:
    window, first = _window(config)
    return blocks.with_windows(config, base, window, lambda layer: layer >= first)


def with_qwen_experts(config: ConfigReader, base: ModelSpec, renormalize: bool = False) -> ModelSpec:
    step, dense = config.get("decoder_sparse_step", 1), config.indices("mlp_only_layers")
    gating = Gating(renormalize=config.get("norm_topk_prob", renormalize))
    return replace(
        blocks.with_experts(config, base, gating, "moe_intermediate_size"),
        sparse_layers=tuple(layer for layer in range(base.layers) if (layer + 1) % step == 0 and layer not in dense),
    )


def with_shared_expert(config: ConfigReader, base: ModelSpec) -> ModelSpec:
    names = TensorNames(shared="mlp.shared_expert.{projection}.weight", shared_gate="mlp.shared_expert_gate.weight")
    return replace(base, shared_width=config.size("shared_expert_intermediate_size"), names=names)


def qwen2(config: ConfigReader) -> ModelSpec:
    return _with_late_windows(config, blocks.with_attention(_qwen(config), qkv_bias=True))


def qwen2_moe(config: ConfigReader) -> ModelSpec:
    base, (window, end) = blocks.with_attention(_qwen(config), qkv_bias=config.get("qkv_bias", True)), _window(config)
    base = blocks.with_windows(config, base, window, lambda layer: layer % 2 == 0 and layer < end)
    return with_shared_expert(config, with_qwen_experts(config, base))


def _qwen3(config: ConfigReader, head_dim: int = 0) -> ModelSpec:
    return blocks.with_attention(blocks.with_bias_option(config, _qwen(config, head_dim)), qk_norm="head")


def qwen3(config: ConfigReader) -> ModelSpec:
    return _with_late_windows(config, _qwen3(config, head_dim=128))


def qwen3_moe(config: ConfigReader) -> ModelSpec:
    config.only("shared_expert_intermediate_size", 0)
    config.only("use_qk_norm", True)
    return with_qwen_experts(config, blocks.with_window_everywhere(config, _qwen3(config), _window(config)[0]))
