"""gpt-oss: windowed and full layers in turn, sinks, and biased experts with a clipped activation."""

from dataclasses import replace

from afmesh.spec.config_reader import ConfigReader
from afmesh.spec.families import blocks
from afmesh.spec.model import FUSED, Activation, Gating, ModelSpec, TensorNames

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(config: ConfigReader) -> ModelSpec:
    config.skip("experts_per_token initial_context_length")  # repeat other keys, for the publisher's own code
    base = blocks.decoder(config, norm_eps=1e-5, theta=1.5e5, head_dim=64, rope=_YARN)
    base = blocks.with_bias_option(config, base, default=True)
    base = blocks.with_attention(base, kv_heads=config.size("num_key_value_heads"), sinks=True)
    base = blocks.with_windows(config, base, config.optional("sliding_window", 128), lambda layer: layer % 2 == 0)
    return replace(
        blocks.with_experts(config, base, Gating(renormalize=True)),
        activation=Activation(config.get("swiglu_alpha", 1.702), limit=config.get("swiglu_limit", 7.0), shift=1.0),
        names=TensorNames(
            router="mlp.router.weight",
            router_logit_bias="mlp.router.bias",
            expert="mlp.experts.{projection}",
            expert_bias="mlp.experts.{projection}_bias",
            projections=FUSED,
            transposed=True,
        ),
    )
