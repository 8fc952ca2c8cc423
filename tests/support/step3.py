"""Step-3, which transformers lacks: a small random checkpoint, and a forward pass that shares nothing with afmesh."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

ARCHITECTURE = "Step3VLForConditionalGeneration"
SMALL = {
    "architectures": ["Step3TextForCausalLM"],
    "model_type": "step3_text",
    "vocab_size": 512,
    "hidden_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_attention_groups": 1,
    "head_dim": 32,
    "share_q_dim": 48,
    "intermediate_size": 144,
    "moe_intermediate_size": 80,
    "share_expert_dim": 80,
    "moe_num_experts": 7,
    "moe_top_k": 3,
    "norm_expert_weight": False,
    "moe_layers_enum": "1,2",
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000,
    "max_position_embedding": 1024,
}


def _sparse(config, layer):
    return str(layer) in config["moe_layers_enum"].split(",")


def save(folder, **changes):
    config = SMALL | changes
    hidden, dim, rank = config["hidden_size"], config["head_dim"], config["share_q_dim"]
    queries, experts = config["num_attention_heads"] * dim, config["moe_num_experts"]

    def mlp(name, width, *stack):
        up = (*stack, width, hidden)
        return {f"{name}.gate_proj": up, f"{name}.up_proj": up, f"{name}.down_proj": (*stack, hidden, width)}

    table = (config["vocab_size"], hidden)
    shapes = {"model.embed_tokens": table, "lm_head": table, "model.norm": (hidden,), "vision_model.patches": (8, 3)}
    for layer in range(config["num_hidden_layers"]):
        attention = {"q_proj": (rank, hidden), "inter_norm": (rank,), "wq": (queries, rank)}
        attention |= {"k_proj": (dim, hidden), "v_proj": (dim, hidden), "o_proj": (hidden, queries)}
        own = {f"self_attn.{name}": shape for name, shape in attention.items()}
        own |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        if _sparse(config, layer):
            own |= {"moe.gate": (experts, hidden)} | mlp("moe", config["moe_intermediate_size"], experts)
            own |= mlp("share_expert", config["share_expert_dim"])
        else:
            own |= mlp("mlp", config["intermediate_size"])
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    tensors = {
        f"{name}.weight": torch.randn(shape) * 0.2 + 1 if len(shape) == 1 else torch.randn(shape) * shape[-1] ** -0.5
        for name, shape in shapes.items()
    }
    save_file(tensors, Path(folder, "model.safetensors"))
    outer = {"architectures": [ARCHITECTURE], "eos_token_id": 0, "vision_config": {"hidden_size": 8}}
    outer |= {"model_type": "step3_vl", "auto_map": {"AutoConfig": "configuration_step3.Step3VLConfig"}}  # never run
    Path(folder, "config.json").write_text(json.dumps(outer | {"text_config": config}))


class Step3:
    def __init__(self, folder):
        self._config = json.loads(Path(folder, "config.json").read_text())["text_config"]
        self._weights = load_file(Path(folder, "model.safetensors"))

    def _norm(self, x, name):
        mean_square = x.square().mean(-1, keepdim=True)
        return x / (mean_square + self._config["rms_norm_eps"]).sqrt() * self._weights[f"{name}.weight"]

    def _project(self, x, name, *expert):
        return x @ self._weights[f"{name}.weight"][expert].T

    def _mlp(self, x, name, *expert):
        gate, up = (self._project(x, f"{name}.{kind}_proj", *expert) for kind in ("gate", "up"))
        return self._project(F.silu(gate) * up, f"{name}.down_proj", *expert)

    def _attention(self, x, name):
        dim, count = self._config["head_dim"], len(x)
        speeds = self._config["rope_theta"] ** (-torch.arange(dim // 2) * 2 / dim)
        turns = torch.exp(1j * torch.arange(count)[:, None] * speeds)

        def rotated(y):
            turned = torch.complex(*y.chunk(2, -1)) * turns
            return torch.cat([turned.real, turned.imag], -1)

        q = self._project(self._norm(self._project(x, f"{name}.q_proj"), f"{name}.inter_norm"), f"{name}.wq")
        k, v = rotated(self._project(x, f"{name}.k_proj")), self._project(x, f"{name}.v_proj")
        future = torch.full((count, count), -torch.inf).triu(1)
        heads = [(rotated(head) @ k.T * dim**-0.5 + future).softmax(-1) @ v for head in q.split(dim, -1)]
        return self._project(torch.cat(heads, -1), f"{name}.o_proj")

    def _experts(self, x, layer):
        odds = self._project(x, f"{layer}.moe.gate").softmax(-1)
        odds[odds < odds.topk(self._config["moe_top_k"]).values[:, -1:]] = 0
        routed = sum(share[:, None] * self._mlp(x, f"{layer}.moe", expert) for expert, share in enumerate(odds.T))
        return routed + self._mlp(x, f"{layer}.share_expert")

    def logits(self, tokens):
        x = self._weights["model.embed_tokens.weight"][tokens]
        for index in range(self._config["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            x = x + self._attention(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            normed = self._norm(x, f"{layer}.post_attention_layernorm")
            x = x + (
                self._experts(normed, layer) if _sparse(self._config, index) else self._mlp(normed, f"{layer}.mlp")
            )
        return self._project(self._norm(x, "model.norm"), "lm_head")
