"""Every operation in plain torch. This defines what they mean; other backends are tested against it."""

from collections.abc import Iterable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from afmesh.kernels.types import PAGE, Adjustments, Matrices, PagedBatch, Routed, Sampling


class Kernels:
    def prepare(self, weight: Tensor) -> Tensor:
        """A matrix in the form that `linear` reads fastest. Nothing else may use the result."""
        return weight

    def stack(self, matrices: Iterable[Tensor]) -> Matrices:
        """One matrix for each expert, in the form that `experts` takes."""
        return [self.prepare(matrix) for matrix in matrices]

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def add_norm(self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, eps: float, out: Tensor) -> Tensor:
        """Adds `x * scale` to `residual` in place, and writes the sum's RMS norm to `out`."""
        residual.add_(x, alpha=scale)
        return out.copy_(_rms_norm(residual, weight, eps))

    def rotate_and_store(
        self, qkv: Tensor, norms: Tensor | None, eps: float, angles: Tensor, cache: Tensor, batch: PagedBatch
    ) -> Tensor:
        """Applies each head's norm and rotary position, writes K and V to the cache, and returns Q.

        qkv: [tokens, heads + 2 * kv_heads, head_dim], overwritten. norms: [2, head_dim], for Q and K.
        angles: [positions, head_dim], cosines then sines. cache: [2, kv_heads, slots, head_dim].
        """
        kv_heads = cache.shape[1]
        heads = qkv.shape[1] - 2 * kv_heads
        qk = qkv[:, : heads + kv_heads]
        if norms is not None:
            qk = torch.cat([_rms_norm(qk[:, :heads], norms[0], eps), _rms_norm(qk[:, heads:], norms[1], eps)], 1)
        cos, sin = angles[batch.positions, None].chunk(2, -1)
        low, high = qk.chunk(2, -1)
        qkv[:, : heads + kv_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
        count = int(batch.count)
        cache.flatten(0, 1)[:, batch.slots[:count]] = qkv[:count, heads:].transpose(0, 1)
        return qkv[:, :heads]

    def attend(self, q: Tensor, cache: Tensor, batch: PagedBatch, scale: float) -> Tensor:
        """Causal attention of q [tokens, heads, head_dim] over each sequence's pages."""
        _, kv_heads, _, head_dim = cache.shape
        paged = cache.view(2 * kv_heads, -1, PAGE * head_dim)
        out = q.new_zeros(q.shape)
        starts = batch.starts.tolist()
        for index, (length, first) in enumerate(zip(batch.lengths.tolist(), batch.page_starts.tolist(), strict=True)):
            if not length:
                continue
            rows = slice(starts[index], starts[index + 1])
            pages = batch.pages[first : first - (-length // PAGE)]
            k, v = paged.index_select(1, pages).view(2, 1, kv_heads, -1, head_dim)[..., :length, :]
            if index < batch.decodes:  # the heads that share a KV head act as its queries
                grouped = q[rows].view(1, kv_heads, -1, head_dim)
                out[rows] = F.scaled_dot_product_attention(grouped, k, v, scale=scale).reshape(1, -1, head_dim)
            else:
                visible = torch.arange(length, device=q.device) <= batch.positions[rows, None]
                chunk = q[rows].transpose(0, 1)[None]
                attended = F.scaled_dot_product_attention(chunk, k, v, visible, scale=scale, enable_gqa=True)
                out[rows] = attended[0].transpose(0, 1)
        return out

    def gate(self, logits: Tensor, count: Tensor, renormalize: bool, into: Routed) -> None:
        """Chooses each token's experts by softmax and top-k. Tokens past `count` get none."""
        weights, experts = logits.float().softmax(-1).topk(into.experts.shape[1])
        into.weights.copy_(weights / weights.sum(-1, keepdim=True) if renormalize else weights)
        into.experts.copy_(experts)
        into.experts[int(count) :] = -1

    def swiglu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    def experts(self, routed: Routed, gate_up: Matrices, down: Matrices, load: Tensor) -> Tensor:
        """Each chosen expert's weighted output, [tokens, top_k, hidden]; undefined where the choice is -1.

        load: [2, experts] int64, to which it adds the tokens that each expert got, and 1 if it got any.
        """
        tokens, top_k = routed.experts.shape
        chosen, pairs = routed.experts.flatten().sort(stable=True)
        counts = torch.bincount(chosen + 1, minlength=len(down) + 1)
        load[0] += counts[1:]
        load[1] += counts[1:] > 0
        skipped, *sizes = counts.tolist()
        pairs = pairs[skipped:]
        out = routed.hidden.new_empty(tokens * top_k, routed.hidden.shape[1])
        if len(pairs):
            groups = routed.hidden[pairs // top_k].split([size for size in sizes if size])
            used = [expert for expert, size in enumerate(sizes) if size]
            up = torch.cat([self.linear(x, gate_up[expert]) for expert, x in zip(used, groups, strict=True)])
            groups = self.swiglu(up).split([len(x) for x in groups])
            result = torch.cat([self.linear(x, down[expert]) for expert, x in zip(used, groups, strict=True)])
            out[pairs] = result.mul_(routed.weights.flatten()[pairs, None])
        return out.view(tokens, top_k, -1)

    def sum_choices(self, parts: Tensor, experts: Tensor) -> Tensor:
        """Adds up parts [tokens, choices, hidden] wherever experts [tokens, >= choices] is not -1."""
        return torch.where(experts[:, : parts.shape[1], None] >= 0, parts, 0).sum(1)

    def adjust(self, logits: Tensor, adjustments: Adjustments) -> Tensor:
        """A float32 copy of the logits, masked and edited."""
        mask_rows, starts, masks, tokens, penalties, shifts = adjustments
        out = logits.to(torch.float32, copy=True)
        bits = 1 << torch.arange(32, dtype=torch.int32, device=out.device)
        for row, mask, (start, end) in zip(out, mask_rows.tolist(), pairwise(starts.tolist()), strict=True):
            if mask >= 0:
                row.masked_fill_((masks[mask, :, None] & bits).flatten()[: len(row)] == 0, -torch.inf)
            if start < end:
                x, penalty = row[tokens[start:end]], penalties[start:end]
                row[tokens[start:end]] = torch.where(x > 0, x / penalty, x * penalty) + shifts[start:end]
        return out

    def sample(self, logits: Tensor, sampling: Sampling, out: Tensor) -> None:
        """Writes a token for each row: min_p, top_k and top_p filter in that order, and Gumbel noise chooses."""
        logits = logits.float().nan_to_num(-torch.inf, 1e30, -torch.inf)
        out.copy_(logits.argmax(-1))
        for row in sampling.temperature.nonzero().flatten().tolist():
            temperature, top_p, min_p, top_k, seed, position = (column[row] for column in sampling)
            scores = (logits[row] - logits[row].max()) / temperature
            scores[scores < min_p.log()] = -torch.inf
            if 0 < top_k < len(scores):
                scores[scores < scores.topk(int(top_k)).values[-1]] = -torch.inf
            if top_p < 1:
                ranked = scores.sort(descending=True).values
                kept = int((ranked.softmax(-1).cumsum(-1) < top_p).sum())
                scores[scores < ranked[min(kept, len(ranked) - 1)]] = -torch.inf
            out[row] = (scores + gumbel_noise(int(seed), int(position), len(scores), logits.device)).argmax()


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype) * weight


def _mix(x: Tensor) -> Tensor:
    """A bijective scrambling of 32 bits, held in int64."""
    x = ((x ^ (x >> 16)) * 0x7FEB352D) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x846CA68B) & 0xFFFFFFFF
    return x ^ (x >> 16)


def gumbel_noise(seed: int, position: int, width: int, device: torch.device) -> Tensor:
    """Noise for each token id that depends on nothing else, so a replayed request draws the same text."""
    key = _mix(torch.tensor(seed & 0xFFFFFFFF, device=device))
    bits = _mix(_mix(torch.arange(width, device=device) ^ key) ^ _mix((key + position) & 0xFFFFFFFF))
    return -torch.log(-torch.log(((bits >> 9) + 0.5) / (1 << 23)))
