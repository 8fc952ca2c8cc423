"""Latent attention, over the whole context or over the tokens that an indexer picks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from afmesh.kernels.types import PAGE, PagedBatch, widened
from afmesh.models.kv_cache import Step
from afmesh.models.layer_weights import LayerWeights
from afmesh.spec.mixers import Indexer, Latent
from afmesh.spec.sizes import EXPANDED_BYTES

_EPS = 1e-6  # the inner norms do not follow the config


class LatentAttention:
    """Most queries absorb the weights that would expand the cache, and attend in the latent space.

    That takes three times the arithmetic for each pair of tokens. So for a long chunk the context is expanded instead.
    """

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
        self._expansion = expansion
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
        q, rotary, batch = q.view(tokens, own.heads, -1), step.cache.rotaries[own.rope], step.batch
        short, rotating = len(step.picked.slots), q[..., own.nope_dim :]
        queries, values = q.new_empty((short, own.heads, width)), q.new_empty((tokens, own.heads, own.value_dim))
        kernels.norm(cached[:, : own.rank], self._norm, _EPS)
        rotated = rotating if batch.long_chunks else queries[..., own.rank :]
        kernels.rotate_and_store_latent(rotating, rotated, cached, rotary, caches[0], batch)
        if short:
            if batch.long_chunks:
                queries[..., own.rank :] = rotated[:short]
            _for_each_head(q[:short, :, : own.nope_dim], self._keys, queries[..., : own.rank])
            attended = kernels.attend(queries, caches[0], step.picked, own.scale, own.rank)
            _for_each_head(attended, self._values, values[:short])
        first = short
        for (new, length, first_page), chunk in zip(batch.long_chunks, step.expanded, strict=True):
            pages = batch.pages[first_page : first_page - (-length // PAGE)]
            context = caches[0].view(-1, PAGE * width).index_select(0, pages).view(-1, width)[:length].to(q.dtype)
            self._attend_expanded(q[first : first + new], context, chunk, values[first : first + new])
            first += new
        return kernels.linear(values.flatten(1), self._out)

    def _attend_expanded(self, q: Tensor, context: Tensor, chunk: PagedBatch, out: Tensor) -> None:
        own, latents, rotary_keys = self._own, context[:, : self._own.rank], context[:, self._own.rank :]
        turns = -(-len(context) * self._expansion[..., 0].nbytes // EXPANDED_BYTES)
        for first in range(0, own.heads, at_once := -(-own.heads // turns)):
            weights, heads = self._expansion[first : first + at_once], slice(first, first + at_once)
            expanded = torch.bmm(latents.expand(len(weights), -1, -1), weights.mT)
            self._kernels.attend_expanded(q[:, heads], expanded, rotary_keys, chunk, own.scale, out[:, heads])
            del expanded  # before the next is made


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


def _for_each_head(x: Tensor, matrices: Tensor, out: Tensor) -> None:
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
