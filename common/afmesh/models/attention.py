"""Grouped-query attention, over the whole context or a window, from a layer's normed input to its output."""

import torch
from torch import Tensor

from afmesh.models.kv_cache import Step
from afmesh.models.layer_weights import LayerWeights, regrouped
from afmesh.spec.mixers import GroupedQuery


class GroupedQueryAttention:
    """One fused projection gives the queries (or their low-rank form), any gates, the keys and the values."""

    def __init__(self, own: GroupedQuery, weights: LayerWeights) -> None:
        self._own = own
        self._kernels = weights.kernels
        self._eps = weights.spec.norm_eps
        down, norm, up = own.query_names
        queries = regrouped(own.heads, own.head_dim, own.head_dim) if own.gated else [None]
        parts = [(down if own.query_rank else "q_proj", rows) for rows in queries]
        parts += [("k_proj", None), (own.value_name, None)]
        self._in = weights.joined(weights.matrix(*part) for part in parts)
        self._query = (weights.norm(norm), weights.projection(up)) if own.query_rank else None
        self._out = weights.projection("o_proj")
        self._in_bias = self._head_norms = self._whole_norms = None
        if own.qkv_bias:
            self._in_bias = torch.cat([weights.tensor(f"{name}.bias")[rows or slice(None)] for name, rows in parts])
        self._out_bias = weights.tensor("o_proj.bias") if own.out_bias else None
        self._sinks = weights.floats("sinks")
        norms = [weights.norm(name) for name in ("q_norm", "k_norm") if own.qk_norm]
        if own.qk_norm == "head":
            self._head_norms = torch.stack(norms + [torch.ones_like(norms[0])] * own.value_norm)
        elif own.qk_norm == "whole":
            self._whole_norms = norms

    def forward(self, x: Tensor, step: Step, caches: list[Tensor]) -> Tensor:
        own, kernels, [cache] = self._own, self._kernels, caches
        projected, batch = kernels.linear(x, self._in, self._in_bias), step.windowed if own.window else step.batch
        queries, cached = own.query_rank or own.heads * own.head_dim, 2 * own.kv_heads * own.head_dim
        q, kv = projected[:, :queries], projected[:, -cached:]
        if self._query is not None:
            norm, up = self._query
            kernels.norm(q, norm, self._eps)
            q = kernels.linear(q, up)
        for part, weight in zip((q, kv), self._whole_norms or (), strict=False):
            kernels.norm(part[:, : len(weight)], weight, self._eps)
        if limit := own.clip_qkv:
            q.clamp_(-limit, limit)
            kv.clamp_(-limit, limit)
        q, kv = q.view(len(x), -1, own.head_dim), kv.view(len(x), -1, own.head_dim)
        kernels.rotate_and_store(q, kv, self._head_norms, self._eps, step.cache.rotaries[own.rope], cache, batch)
        attended = kernels.attend(q, cache, batch, own.scale, own.head_dim, self._sinks).flatten(1)
        if own.gated:
            attended *= projected[:, queries:-cached].sigmoid()
        return kernels.linear(attended, self._out, self._out_bias)
