"""The supported architectures, each declared, in a file of this folder, by how it differs from the plain decoder."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from afmesh.runtime.errors import StartupError
from afmesh.spec.config_reader import ConfigReader
from afmesh.spec.families import (
    blocks,
    deepseek,
    gemma4,
    glm,
    gpt_oss,
    granite,
    kimi,
    llama,
    minimax,
    mistral,
    olmoe,
    qwen,
    qwen3_next,
    step3,
)
from afmesh.spec.mixers import GroupedQuery
from afmesh.spec.model import ModelSpec
from afmesh.spec.quantization import read_quantization

FAMILIES: dict[str, Callable[[ConfigReader], ModelSpec]] = {
    "DeepseekV2ForCausalLM": deepseek.deepseek_v2,
    "DeepseekV3ForCausalLM": deepseek.deepseek_v3,
    "DeepseekV32ForCausalLM": deepseek.deepseek_v32,
    "Gemma4ForCausalLM": gemma4.gemma4,
    "Gemma4ForConditionalGeneration": gemma4.gemma4_with_vision,
    "Glm4MoeForCausalLM": glm.glm4_moe,
    "Glm4MoeLiteForCausalLM": glm.glm4_moe_lite,
    "GlmMoeDsaForCausalLM": glm.glm5,
    "GptOssForCausalLM": gpt_oss.gpt_oss,
    "GraniteMoeForCausalLM": granite.granite_moe,
    "Idefics3ForConditionalGeneration": llama.idefics3,
    "Kimi_K25ForConditionalGeneration": kimi.kimi_k25,
    "KimiK25ForConditionalGeneration": kimi.kimi_k25,
    "LlamaForCausalLM": llama.llama,
    "MiniMaxM2ForCausalLM": minimax.minimax_m2,
    "MistralForCausalLM": mistral.mistral,
    "MixtralForCausalLM": mistral.mixtral,
    "OlmoeForCausalLM": olmoe.olmoe,
    "Qwen2ForCausalLM": qwen.qwen2,
    "Qwen2MoeForCausalLM": qwen.qwen2_moe,
    "Qwen3ForCausalLM": qwen.qwen3,
    "Qwen3MoeForCausalLM": qwen.qwen3_moe,
    "Qwen3NextForCausalLM": qwen3_next.qwen3_next,
    "Qwen3_5ForCausalLM": qwen3_next.qwen3_5,
    "Qwen3_5ForConditionalGeneration": qwen3_next.qwen3_5_with_vision,
    "Qwen3_5MoeForCausalLM": qwen3_next.qwen3_5_moe,
    "Qwen3_5MoeForConditionalGeneration": qwen3_next.qwen3_5_moe_with_vision,
    "Step3TextForCausalLM": step3.step3,
    "Step3VLForConditionalGeneration": step3.step3_with_vision,
}


def read_spec(values: Mapping[str, Any], modelopt: Mapping[str, Any] | None = None) -> ModelSpec:
    """The spec of a parsed config.json and hf_quant_config.json, or a StartupError that names what is not supported."""
    return _read(values, modelopt or {})[0]


def unused_keys(values: Mapping[str, Any]) -> list[str]:
    """Those that have no effect on transformers' model either. A family reads or refuses all others."""
    return _read(values, {})[1].unread()


def _read(values: Mapping[str, Any], modelopt: Mapping[str, Any]) -> tuple[ModelSpec, ConfigReader]:
    listed = values.get("architectures")
    architecture = str(listed[0]) if isinstance(listed, list) and listed else None
    if architecture not in FAMILIES:
        problem = f"the architecture {architecture} is not supported" if architecture else "no architecture is named"
        raise StartupError(f"config.json: {problem}; afmesh runs {', '.join(FAMILIES)}")
    config = ConfigReader(values)
    spec = FAMILIES[architecture](config)
    text = config.section("text_config") if config.has("text_config") and "Conditional" in architecture else config
    _refuse_the_rest(text)
    inner, outer = read_quantization(text, {}), read_quantization(config, modelopt)
    spec = replace(spec, architecture=architecture, quantization=outer if outer.rules else inner)
    _check(spec)
    return spec, config


def _refuse_the_rest(config: ConfigReader) -> None:
    """transformers' masks and caches heed these in every family."""
    if not config.was_read("layer_types"):
        config.only("layer_types", blocks.FULL)
    config.only("is_causal", True)
    config.absent("sliding_window attention_chunk_size per_layer_config kv_sharing_modes pruned_heads")


def _check(spec: ModelSpec) -> None:
    if not spec.dense_width and len(spec.sparse_layers) < spec.layers:
        raise StartupError("config.json lacks intermediate_size")
    if any(isinstance(mixer, GroupedQuery) and mixer.heads % mixer.kv_heads for mixer in spec.mixers):
        raise StartupError("config.json: num_key_value_heads must divide num_attention_heads")
    gating, group = spec.gating, spec.experts // spec.gating.groups
    if spec.experts and (spec.experts % gating.groups or gating.top_groups > gating.groups):
        raise StartupError("config.json: n_group must divide the number of experts, and be at least topk_group")
    if spec.experts and group < gating.group_top_k:
        raise StartupError(f"config.json: n_group must leave {gating.group_top_k} or more experts in a group")
    if spec.top_k > max(choosable := group * gating.top_groups, 1):
        raise StartupError(
            f"config.json: num_experts_per_tok is {spec.top_k}, but there are {choosable} to choose from"
        )
