"""Attention over the paged KV cache in plain torch: writing to the cache, choosing what to read, and reading it."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from afmesh.kernels import fp8
from afmesh.kernels.types import PAGE, PagedBatch, Rotary


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype) * weight


def _rotate(x: Tensor, rotary: Rotary, batch: PagedBatch) -> None:
    """x: [tokens, heads, width], in place."""
    cos, sin = rotary.angles[batch.positions, None].chunk(2, -1)
    pairs = cos.shape[-1]
    if rotary.pairing == "neighbours":
        low, high = x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    else:
        low, high = x[..., :pairs], x[..., pairs if rotary.pairing == "halves" else x.shape[-1] // 2 :][..., :pairs]
    turned = low * cos - high * sin, high * cos + low * sin
    low.copy_(turned[0])
    high.copy_(turned[1])


def _store(rows: Tensor, cache: Tensor, batch: PagedBatch) -> None:
    """An FP8 cache has no scales: what is too large for it is clipped."""
    count = int(batch.count)
    rows = rows[:count].transpose(0, 1)
    if cache.dtype == fp8.DTYPE:
        rows, cache = rows.clamp(-fp8.LARGEST, fp8.LARGEST).to(fp8.DTYPE).view(torch.uint8), cache.view(torch.uint8)
    cache.flatten(0, 1)[:, batch.slots[:count]] = rows


def rotate_and_store(
    q: Tensor, kv: Tensor, norms: Tensor | None, eps: float, rotary: Rotary, cache: Tensor, batch: PagedBatch
) -> None:
    """Applies each head's norm and rotary position, to Q in place, and writes K and V to the cache.

    q: [tokens, heads, head_dim]. kv: [tokens, kinds * kv_heads, head_dim], overwritten.
    norms: [2 or 3, head_dim], for Q, K and perhaps V. cache: [kinds, kv_heads, slots, head_dim].
    """
    keys, values = kv[:, : cache.shape[1]], kv[:, cache.shape[1] :]
    for x, weight in zip((q, keys, values), () if norms is None else norms, strict=False):
        x.copy_(rms_norm(x, weight, eps))
    _rotate(q, rotary, batch)
    _rotate(keys, rotary, batch)
    _store(kv, cache, batch)


def rotate_and_store_latent(
    q: Tensor, out: Tensor, latent: Tensor, rotary: Rotary, cache: Tensor, batch: PagedBatch
) -> None:
    """Rotates q [tokens, heads, dim] into `out`, which may be q, and caches `latent` with its last dim values rotated.

    Neighbours come out as two halves, in queries and keys alike. cache: [1, 1, slots, latent width].
    """
    key = latent[:, None, -q.shape[2] :]
    for x, target in ((q, out), (key, key)):
        target.copy_(torch.cat([x[..., ::2], x[..., 1::2]], -1) if rotary.pairing == "neighbours" else x)
        _rotate(target, Rotary(rotary.angles), batch)
    _store(latent[:, None], cache, batch)


def _contexts(cache: Tensor, batch: PagedBatch) -> Iterator[tuple[int, slice, int, Tensor]]:
    """For each sequence: its index, its rows, the first position that they see, and the cache from there on."""
    kinds, kv_heads, _, width = cache.shape
    paged, starts = cache.view(kinds * kv_heads, -1, batch.page * width), batch.starts.tolist()
    for index, (length, first) in enumerate(zip(batch.lengths.tolist(), batch.page_starts.tolist(), strict=True)):
        if length:
            rows = slice(starts[index], starts[index + 1])
            begin = max(length - (rows.stop - rows.start) - batch.window + 1, 0) if batch.window else 0
            pages = batch.pages[first + begin // batch.page : first - (-length // batch.page)]
            held = paged.index_select(1, pages).view(kinds, kv_heads, -1, width)
            yield index, rows, begin, held[:, :, begin % batch.page :][:, :, : length - begin]


def attend(
    q: Tensor, cache: Tensor, batch: PagedBatch, scale: float, value_dim: int, sinks: Tensor | None = None
) -> Tensor:
    """Causal attention of q [tokens, heads, width] over each sequence's pages.

    A cache of latents holds keys alone, and their first `value_dim` columns serve as the values.
    sinks: [heads] float32, each the score of one more key, whose value is zero.
    """
    (_, kv_heads, _, width), out = cache.shape, q.new_zeros(q.shape)
    for _, rows, begin, stored in _contexts(cache, batch):
        held, length = stored.to(q.dtype)[:, None], stored.shape[2]
        if decodes := rows.stop - rows.start == 1:  # the heads that share a KV head act as its queries
            queries = q[rows].view(1, kv_heads, -1, width)
            # With no mask, torch turns NaN scores into zeros if there are too few to fill a vector.
            mask = q.new_zeros(1, length) if length < 32 or sinks is not None else None
        else:
            queries = q[rows].transpose(0, 1)[None]
            at, positions = torch.arange(begin, begin + length, device=q.device), batch.positions[rows, None]
            unseen = at > positions
            if batch.window:
                unseen |= at <= positions - batch.window
            mask = q.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)
        if sinks is not None and mask is not None:  # by one more column, as a mask for each head would be huge
            own = (sinks / scale).to(q.dtype).view(1, queries.shape[1], -1, 1).expand(*queries.shape[:3], 1)
            queries, held, mask = torch.cat([queries, own], -1), F.pad(held, (0, 1, 0, 1)), F.pad(mask, (0, 1))
            held[0, ..., -1, -1] = 1
        attended = F.scaled_dot_product_attention(queries, held[0], held[-1], mask, scale=scale, enable_gqa=True)
        attended = attended[0, ..., :width]
        out[rows] = attended.reshape(1, -1, width) if decodes else attended.transpose(0, 1)
    return out[..., :value_dim]


def attend_expanded(
    q: Tensor, expanded: Tensor, rotary_keys: Tensor, batch: PagedBatch, scale: float, out: Tensor
) -> None:
    """Causal attention of a context's last tokens q [tokens, heads, width], where each head has keys of its own.

    expanded: [heads, context, a key's other columns and then the value]. rotary_keys: [context, its last columns].
    batch: `PagedBatch.of_prompt`. out: [tokens, heads, a value's width], which may be some of a tensor's heads.
    """
    (heads, length, _), dim = expanded.shape, q.shape[2] - rotary_keys.shape[1]
    keys, values = torch.cat([expanded[..., :dim], rotary_keys.expand(heads, -1, -1)], -1), expanded[..., dim:]
    seen = torch.ones((len(q), length), dtype=torch.bool, device=q.device).tril_(length - len(q))
    # torch's tiled kernel for CPUs wants all three of one width.
    width = max(q.shape[2], values.shape[2])
    queries, keys, padded = (F.pad(x, (0, width - x.shape[2]))[None] for x in (q.transpose(0, 1), keys, values))
    attended = F.scaled_dot_product_attention(queries, keys, padded, seen, scale=scale)
    out.copy_(attended[0, ..., : values.shape[2]].transpose(0, 1))


def pick_tokens(q: Tensor, weights: Tensor, keys: Tensor, batch: PagedBatch, top_k: int, longest: int) -> PagedBatch:
    """A batch in which each token sees only its `top_k` best of those up to it. Of equals, the earlier is better.

    A score is the sum over heads of weights [tokens, heads] times relu(q . key). No context is past `longest`.
    q: [tokens, heads, width]. keys: [1, 1, slots, width].
    """
    picked, page_starts = batch.slots.new_zeros((len(q), top_k)), batch.page_starts.tolist()
    for index, rows, _, held in _contexts(keys, batch):
        at = torch.arange(held.shape[2], device=q.device)
        slots, own = batch.pages[page_starts[index] + at // PAGE] * PAGE + at % PAGE, held[0, 0].float().T
        for row in range(rows.start, rows.stop):
            best = at[: len(at) - (rows.stop - 1 - row)]
            if len(best) > top_k:
                scores = weights[row].float() @ (q[row].float() @ own[:, : len(best)]).relu_()
                best = scores.argsort(descending=True, stable=True)[:top_k].sort().values
            picked[row, : len(best)] = slots[best]
    return batch.picking(picked, torch.where(batch.slots >= 0, (batch.positions + 1).clamp_(max=top_k), 0))
