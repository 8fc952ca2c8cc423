"""Step-3."""

from dataclasses import replace

from afmesh.spec.config_reader import ConfigReader
from afmesh.spec.families import blocks
from afmesh.spec.model import Gating, ModelSpec, TensorNames


def step3(config: ConfigReader) -> ModelSpec:
    config.only("num_attention_groups", 1)
    config.skip("max_seq_len")
    base = blocks.with_attention(
        blocks.decoder(config, norm_eps=1e-5, theta=5e5, head_dim=256),
        kv_heads=1,
        query_rank=config.size("share_q_dim"),
        query_names=("q_proj", "inter_norm", "wq"),
    )
    sparse = config.indices("moe_layers_enum") or range(1, base.layers)
    gating = Gating(renormalize=config.get("norm_expert_weight", False))
    return replace(
        blocks.with_experts(config, base, gating, "moe_intermediate_size"),
        sparse_layers=tuple(layer for layer in range(base.layers) if layer in sparse),
        shared_width=config.size("share_expert_dim"),
        names=TensorNames(
            router="moe.gate.weight", expert="moe.{projection}.weight", shared="share_expert.{projection}.weight"
        ),
    )


def step3_with_vision(config: ConfigReader) -> ModelSpec:
    """Only the language model is served. These keys concern pictures."""
    config.skip("vision_config understand_projector_stride projector_bias hidden_size dtype torch_dtype")
    config.skip("im_start_token im_end_token im_patch_token image_token_len patch_token_len use_im_start_end")
    return step3(config.section("text_config"))
