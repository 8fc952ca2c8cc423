"""The plain decoder, and the changes to it that several families make."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from afmesh.runtime.errors import StartupError
from afmesh.spec.config_reader import ConfigReader
from afmesh.spec.mixers import GroupedQuery, Mixer
from afmesh.spec.model import Gating, ModelSpec
from afmesh.spec.rope import SECTIONS, read_rope

FULL, WINDOWED = "full_attention", "sliding_attention"


def decoder(
    config: ConfigReader, *, norm_eps: float = 1e-6, theta: float = 1e4, head_dim: int = 0, head_key: str = "head_dim",
    rotary_share: float = 0.0, rope: Mapping[str, Any] | None = None,
) -> ModelSpec:  # fmt: skip
    """Pre-norm layers of grouped-query attention with rotary positions, and a SwiGLU FFN. Takes a family's defaults."""
    config.only("hidden_act", "silu", "swish")
    heads = config.size("num_attention_heads")
    head_dim = config.get(head_key, head_dim or config.size("hidden_size") // heads)
    if head_dim % 2 or not head_dim:
        raise StartupError(f"config.json: head_dim must be even and positive, not {head_dim}")
    rotary, max_positions = read_rope(config, config.section(SECTIONS, rope), head_dim, theta, rotary_share)
    kv_heads = config.get("num_key_value_heads", heads)
    attention = GroupedQuery(heads=heads, kv_heads=kv_heads, head_dim=head_dim, rope=rotary, scale=head_dim**-0.5)
    return stack(config, (attention,) * config.size("num_hidden_layers"), max_positions, norm_eps)


def stack(config: ConfigReader, mixers: tuple[Mixer, ...], max_positions: int, norm_eps: float) -> ModelSpec:
    """A dense model of these mixers."""
    return ModelSpec(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        mixers=mixers,
        max_positions=max_positions,
        checkpoint_dtype=config.get("dtype torch_dtype", "float32"),
        norm_eps=config.get("rms_norm_eps", norm_eps),
        tied_embeddings=config.get("tie_word_embeddings", False),
        dense_width=config.get("intermediate_size", 0),
    )


def with_attention(base: ModelSpec, **changes: Any) -> ModelSpec:
    """For a model whose layers are all alike."""
    return replace(base, mixers=(replace(base.attention, **changes),) * base.layers)


def with_bias_option(config: ConfigReader, base: ModelSpec, default: bool = False) -> ModelSpec:
    bias = config.get("attention_bias", default)
    return with_attention(base, qkv_bias=bias, out_bias=bias)


def layer_kinds(config: ConfigReader, layers: int, other: str, by_default: Callable[[int], bool]) -> list[bool]:
    """Whether each layer is of the `other` kind, and not full attention."""
    listed = config.kinds("layer_types", layers, FULL, other)
    return [kind == other for kind in listed] or [by_default(layer) for layer in range(layers)]


def with_windows(config: ConfigReader, base: ModelSpec, window: int, by_default: Callable[[int], bool]) -> ModelSpec:
    """`by_default` says which layers have the window if the config does not list them."""
    if not window:
        config.only("layer_types", FULL)
        return base
    windowed = layer_kinds(config, base.layers, WINDOWED, by_default)
    full = base.attention
    assert isinstance(full, GroupedQuery)
    return replace(base, mixers=tuple(replace(full, window=window) if own else full for own in windowed))


def with_window_everywhere(config: ConfigReader, base: ModelSpec, window: int) -> ModelSpec:
    config.only("layer_types", WINDOWED if window else FULL)  # transformers' masks would ignore any other
    return with_attention(base, window=window)


def with_experts(config: ConfigReader, base: ModelSpec, gating: Gating, width: str = "intermediate_size") -> ModelSpec:
    """Every layer has experts."""
    return replace(
        base,
        sparse_layers=tuple(range(base.layers)),
        experts=config.size("num_experts num_local_experts n_routed_experts moe_num_experts"),
        expert_width=config.size(width),
        top_k=config.size("num_experts_per_tok moe_top_k top_k_experts"),
        gating=gating,
    )


def language_model(config: ConfigReader, family: Callable[[ConfigReader], ModelSpec], **names: str) -> ModelSpec:
    """Of a checkpoint that also has towers for pictures or sound. `names` says where its tensors lie."""
    config.skip("vision_config audio_config")
    base = family(config.section("text_config"))
    return replace(
        base,
        checkpoint_dtype=config.get("dtype torch_dtype", base.checkpoint_dtype),
        tied_embeddings=config.get("tie_word_embeddings", base.tied_embeddings),
        names=replace(base.names, **names),  # type: ignore[arg-type]
    )
