"""DeepSeek V2, V3 and V3.2, whose blocks several other families use."""

from dataclasses import replace

from afmesh.runtime.errors import StartupError
from afmesh.spec.config_reader import ConfigReader
from afmesh.spec.families import blocks
from afmesh.spec.mixers import Indexer, Latent
from afmesh.spec.model import Gating, ModelSpec, TensorNames
from afmesh.spec.rope import Pairing


def with_deepseek_experts(
    config: ConfigReader, base: ModelSpec, gating: Gating, dense_layers: int, shared_experts: int = 1
) -> ModelSpec:
    config.only("moe_layer_freq", 1)
    config.absent("mlp_bias")
    config.skip("num_nextn_predict_layers num_mtp_layers")  # layers that draft tokens are not loaded
    base = blocks.with_experts(config, base, gating, "moe_intermediate_size")
    return replace(
        base,
        sparse_layers=base.sparse_layers[config.get("first_k_dense_replace", dense_layers, or_zero=True) :],
        shared_width=base.expert_width * config.get("n_shared_experts", shared_experts, or_zero=True),
        names=TensorNames(router_bias="mlp.gate.e_score_correction_bias" if gating.sigmoid else ""),
    )


def with_listed_experts(config: ConfigReader, base: ModelSpec) -> ModelSpec:
    """A list of the layers' kinds counts for more than the number of dense ones."""
    listed = config.kinds("mlp_layer_types", base.layers, "dense", "sparse")
    sparse = tuple(layer for layer, kind in enumerate(listed) if kind == "sparse")
    return replace(base, sparse_layers=sparse) if listed else base


def biased_gating(config: ConfigReader, scale: float) -> Gating:
    config.only("scoring_func", "sigmoid")
    config.only("topk_method", "noaux_tc")
    return Gating(
        sigmoid=True,
        groups=config.size("n_group"),
        top_groups=config.size("topk_group"),
        group_top_k=2,
        renormalize=config.get("norm_topk_prob", True),
        scale=config.get("routed_scaling_factor", scale),
        float32=True,
    )


def latent_decoder(config: ConfigReader, norm_eps: float = 1e-6) -> ModelSpec:
    config.absent("attention_bias")
    config.skip("qk_head_dim")
    base = blocks.decoder(config, norm_eps=norm_eps, head_dim=64, head_key="qk_rope_head_dim head_dim")
    heads, rope, nope_dim = base.attention.heads, base.attention.rope, config.size("qk_nope_head_dim")
    config.only("num_key_value_heads", heads)
    latent = Latent(
        heads=heads,
        rope=replace(rope, pairing="neighbours" if config.get("rope_interleave", True) else "halves"),
        scale=(nope_dim + rope.dim) ** -0.5 * rope.mscale_all_dim**2,
        query_rank=config.get("q_lora_rank", 0),
        rank=config.size("kv_lora_rank"),
        nope_dim=nope_dim,
        value_dim=config.size("v_head_dim"),
    )
    return replace(base, mixers=(latent,) * base.layers)


def with_indexer(config: ConfigReader, base: ModelSpec, pairing: Pairing) -> ModelSpec:
    config.only("rope_interleave", True)
    config.only("layer_types", "indexed_attention", "deepseek_sparse_attention", blocks.FULL)
    rope = replace(base.attention.rope, pairing=pairing)
    indexer = Indexer(config.size("index_n_heads"), config.size("index_head_dim"), rope)
    if indexer.width % 2 or indexer.width < rope.dim:
        raise StartupError("config.json: index_head_dim must be even, and at least qk_rope_head_dim")
    rank = config.size("q_lora_rank")
    return blocks.with_attention(base, query_rank=rank, top_k=config.size("index_topk"), indexer=indexer)


def deepseek_v2(config: ConfigReader) -> ModelSpec:
    config.only("scoring_func", "softmax")
    config.only("norm_topk_prob", False)  # DeepSeek's code and transformers disagree on what true means
    config.only("topk_method", "greedy", "group_limited_greedy")
    config.skip("n_group topk_group")
    gating = Gating(scale=config.get("routed_scaling_factor", 1.0), float32=True)
    if config.get("topk_method", "greedy") != "greedy":
        gating = replace(gating, groups=config.size("n_group"), top_groups=config.size("topk_group"))
    return with_deepseek_experts(config, latent_decoder(config), gating, dense_layers=0, shared_experts=2)


def deepseek_v3(config: ConfigReader) -> ModelSpec:
    return with_deepseek_experts(config, latent_decoder(config), biased_gating(config, 2.5), dense_layers=3)


def deepseek_v32(config: ConfigReader) -> ModelSpec:
    return with_indexer(config, with_listed_experts(config, deepseek_v3(config)), "halves")
