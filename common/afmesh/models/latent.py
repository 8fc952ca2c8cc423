"""Latent attention, over the whole context or over the tokens that an indexer picks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from afmesh.kernels.types import PagedBatch, widened
from afmesh.models.kv_cache import Step
from afmesh.models.layer_weights import LayerWeights
from afmesh.spec.mixers import Indexer, Latent

_EPS = 1e-6  # the inner norms do not follow the config


class LatentAttention:
    """With absorbed weights: queries are projected into the latent space, so the cache is never expanded."""

    def __init__(self, own: Latent, weights: LayerWeights) -> None:
        self._own = own
        self._kernels = weights.kernels
        down, norm, up = own.query_names
        self._in = weights.projection(down if own.query_rank else "q_proj", "kv_a_proj_with_mqa")
        self._query = (weights.norm(norm), weights.projection(up)) if own.query_rank else None
        self._out = weights.projection("o_proj")
        self._norm = weights.norm("kv_a_layernorm")
        # The key half is used transposed, where a format's blocks would not lie along the sum.
        expansion = widened(weights.matrix("kv_b_proj"), weights.weights.dtype).view(own.heads, -1, own.rank)
        self._keys, self._values = expansion[:, : own.nope_dim], expansion[:, own.nope_dim :].mT
        self._indexer = _Indexer(own.indexer, own.top_k, weights) if own.indexer else None

    def forward(self, x: Tensor, step: Step, caches: list[Tensor]) -> Tensor:
        own, kernels, tokens, width = self._own, self._kernels, len(x), caches[0].shape[-1]
        projected = kernels.linear(x, self._in)
        q, cached = projected[:, :-width], projected[:, -width:]
        if self._query is not None:
            norm, up = self._query
            kernels.norm(q, norm, _EPS)
            if self._indexer is not None:
                step.picked = self._indexer.pick(x, q, step, caches[1])
            q = kernels.linear(q, up)
        q, queries = q.view(tokens, own.heads, -1), q.new_empty((tokens, own.heads, width))
        kernels.norm(cached[:, : own.rank], self._norm, _EPS)
        _for_each_head(q[..., : own.nope_dim], self._keys, queries[..., : own.rank])
        rotating, rotary = (q[..., own.nope_dim :], queries[..., own.rank :]), step.cache.rotaries[own.rope]
        kernels.rotate_and_store_latent(*rotating, cached, rotary, caches[0], step.batch)
        attended = kernels.attend(queries, caches[0], step.picked, own.scale, own.rank)
        values = _for_each_head(attended, self._values, q.new_empty((tokens, own.heads, own.value_dim)))
        return kernels.linear(values.flatten(1), self._out)


class _Indexer:
    """Leaves out the positive constants that scale all scores alike."""

    def __init__(self, own: Indexer, top_k: int, weights: LayerWeights) -> None:
        self._own = own
        self._top_k = top_k
        self._kernels = weights.kernels
        self._queries = weights.projection("indexer.wq_b")
        self._in = weights.joined(weights.tensor(f"indexer.{name}.weight") for name in ("wk", "weights_proj"))
        self._norm = weights.tensor("indexer.k_norm.weight"), weights.tensor("indexer.k_norm.bias")

    def pick(self, x: Tensor, low_rank: Tensor, step: Step, cache: Tensor) -> PagedBatch:
        kernels, (heads, width, rope) = self._kernels, self._own
        projected, q = kernels.linear(x, self._in), kernels.linear(low_rank, self._queries).view(-1, heads, width)
        key = F.layer_norm(projected[:, :width], (width,), *self._norm, eps=_EPS)
        kernels.rotate_and_store(q, key[:, None], None, _EPS, step.cache.rotaries[rope], cache, step.batch)
        return kernels.pick_tokens(q, projected[:, width:], cache, step.batch, self._top_k, step.cache.positions)


def _for_each_head(x: Tensor, matrices: Tensor, out: Tensor) -> Tensor:
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out
