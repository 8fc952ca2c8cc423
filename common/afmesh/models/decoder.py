"""The attention side of a model: everything but the FFN's weights."""

from collections.abc import Callable, Generator
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import PagedBatch, Routed
from afmesh.membership.layout import Layout
from afmesh.models.kv_cache import KvCache
from afmesh.models.spec import ModelSpec
from afmesh.models.weights import Weights

T = TypeVar("T")

# A computation that may pause. It yields the condition on which it can go on.
Pausing = Generator[Callable[[], bool], None, T]


class FfnPort(Protocol):
    """Where a microbatch's tokens go for their FFN: to other workers, or to this process's own weights."""

    copies: int  # how many shards hold a copy of each dense MLP

    def outbox(self, layer: int, tokens: int) -> Routed:
        """The buffers to fill."""

    def exchange(self, layer: int, routed: Routed, count: Tensor) -> Pausing[Tensor]:
        """The FFN's output for the filled buffers, whose first `count` rows are real."""


class _Layer:
    def __init__(self, spec: ModelSpec, index: int, weights: Weights, kernels: Kernels) -> None:
        def read(name: str, *shape: int) -> Tensor:
            return weights.read(f"model.layers.{index}.{name}", shape)

        hidden, q_width, kv_width = spec.hidden_size, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        widths = {"q": q_width, "k": kv_width, "v": kv_width}
        self.attention_norm = read("input_layernorm.weight", hidden)
        self.ffn_norm = read("post_attention_layernorm.weight", hidden)
        self.qkv = kernels.prepare(
            torch.cat([read(f"self_attn.{x}_proj.weight", n, hidden) for x, n in widths.items()])
        )
        self.out = kernels.prepare(read("self_attn.o_proj.weight", hidden, q_width))
        self.qkv_bias = self.out_bias = self.qk_norms = self.router = None
        if spec.attention_bias:
            self.qkv_bias = torch.cat([read(f"self_attn.{x}_proj.bias", n) for x, n in widths.items()])
            self.out_bias = read("self_attn.o_proj.bias", hidden)
        if spec.qk_norm:
            self.qk_norms = torch.stack([read(f"self_attn.{x}_norm.weight", spec.head_dim) for x in "qk"])
        if spec.is_sparse(index):
            self.router = kernels.prepare(read(spec.names.router, spec.experts, hidden))


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights, kernels: Kernels, layout: Layout) -> None:
        self.spec = spec
        self.kernels = kernels
        table = (spec.vocab_size, spec.hidden_size)
        self.embeddings = weights.read("model.embed_tokens.weight", table)
        self._head = self.embeddings if spec.tied_embeddings else kernels.prepare(weights.read("lm_head.weight", table))
        self._norm = weights.read("model.norm.weight", (spec.hidden_size,))
        self._layers = [_Layer(spec, index, weights, kernels) for index in weights.each_layer(range(spec.layers))]

    def forward(
        self, tokens: Tensor, batch: PagedBatch, cache: KvCache, ffn: FfnPort, out: Tensor | None = None
    ) -> Pausing[Tensor]:
        """The tokens' final hidden states. Pauses wherever the FFN does, so that microbatches can interleave."""
        spec, kernels, eps = self.spec, self.kernels, self.spec.norm_eps
        x, scale = self.embeddings.index_select(0, tokens), spec.embedding_scale
        residual, normed = torch.zeros_like(x), torch.empty_like(x)
        for index, layer in enumerate(self._layers):
            kernels.add_norm(x, scale, residual, layer.attention_norm, eps, normed)
            qkv = kernels.linear(normed, layer.qkv, layer.qkv_bias).view(len(tokens), -1, spec.head_dim)
            q = kernels.rotate_and_store(qkv, layer.qk_norms, eps, cache.angles, cache.layers[index], batch)
            attended = kernels.attend(q, cache.layers[index], batch, spec.attention_scale)
            x, scale = kernels.linear(attended.flatten(1), layer.out, layer.out_bias), spec.branch_scale

            routed = ffn.outbox(index, len(tokens))
            kernels.add_norm(x, scale, residual, layer.ffn_norm, eps, routed.hidden)
            if layer.router is not None:
                kernels.gate(kernels.linear(routed.hidden, layer.router), batch.count, spec.renormalize, routed)
            else:
                _choose_copies(routed, batch, ffn.copies)
            x = yield from ffn.exchange(index, routed, batch.count)
        return kernels.add_norm(x, scale, residual, self._norm, eps, normed if out is None else out)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.kernels.linear(hidden, self._head)
        return logits if self.spec.logit_scale == 1 else logits.mul_(self.spec.logit_scale)


def _choose_copies(routed: Routed, batch: PagedBatch, copies: int) -> None:
    """Spreads the tokens of a dense layer over the MLP's copies."""
    if routed.experts.shape[1] > 1:
        routed.experts.fill_(-1)
    routed.experts[:, 0] = torch.where(batch.slots >= 0, batch.positions % copies, -1)
