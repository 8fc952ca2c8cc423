"""A gated delta layer in plain torch. Each sequence reads the state in its source slot, and writes its target slot."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from afmesh.kernels.reference.attention import rms_norm
from afmesh.kernels.types import L2_EPS, PagedBatch

_CHUNK = 64


def _sequences(states: Tensor, batch: PagedBatch) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each one's rows, its state so far, and where its next state goes. Those two may be the same memory."""
    starts = batch.starts.tolist()
    for index, (source, target) in enumerate(batch.states.tolist()):
        if starts[index] < starts[index + 1]:
            before = states[source] if source >= 0 else torch.zeros_like(states[target])
            yield slice(starts[index], starts[index + 1]), before, states[target]


def convolve(x: Tensor, weight: Tensor, states: Tensor, batch: PagedBatch) -> Tensor:
    """SiLU of each channel's causal convolution. weight: [taps, channels]. states: [slots, taps - 1, channels]."""
    out = x.new_zeros(x.shape)
    for rows, before, after in _sequences(states, batch):
        inputs, tokens = torch.cat([before, x[rows].float()]), rows.stop - rows.start
        total = inputs[:tokens] * weight[0]
        for tap in range(1, len(weight)):
            total.addcmul_(inputs[tap : tap + tokens], weight[tap])
        out[rows] = F.silu(total)
        after.copy_(inputs[tokens:])
    return out


def delta_rule(mixed: Tensor, gates: Tensor, rates: Tensor, states: Tensor, batch: PagedBatch) -> Tensor:
    """Each token decays a head's state, moves its answer for the key toward the value, and then asks it the query.

    mixed: [tokens, channels], queries, keys and values. gates: [tokens, 2 * heads], for the move and for the decay.
    rates: [2, heads] float32, the decay's factor and bias. states: [slots, heads, value_dim, key_dim].
    """
    (_, heads, value_dim, key_dim), tokens = states.shape, len(mixed)
    both = mixed[:, : -heads * value_dim].float().view(tokens, 2, -1, key_dim)
    both = both * both.square().sum(-1, keepdim=True).add_(L2_EPS).rsqrt_()
    q, k = both.repeat_interleave(heads // both.shape[2], 2).permute(1, 2, 0, 3)  # [heads, tokens, key_dim]
    v = mixed[:, -heads * value_dim :].float().view(tokens, heads, value_dim).transpose(0, 1)
    move, decay = gates[:, :heads].float().sigmoid().T, (rates[0] * F.softplus(gates[:, heads:] + rates[1])).T
    out = mixed.new_zeros((tokens, heads, value_dim))
    for rows, before, after in _sequences(states, batch):
        after.copy_(before)
        for start in range(rows.start, rows.stop, _CHUNK):
            own = slice(start, min(start + _CHUNK, rows.stop))
            answers = _chunk(q[:, own], k[:, own], v[:, own], move[:, own, None], decay[:, own, None], after)
            out[own] = answers.transpose(0, 1) * key_dim**-0.5
    return out


def _chunk(q: Tensor, k: Tensor, v: Tensor, move: Tensor, log_decay: Tensor, state: Tensor) -> Tensor:
    """Updates the state in place. Each token's move depends on those before it, which is a triangular system."""
    so_far = log_decay.cumsum(1)
    between = (so_far - so_far.mT).clamp_(max=0).exp_().tril_()
    answers, recalled = (torch.cat([q, k], 1) @ state.mT).chunk(2, 1)
    moves = move * (v - so_far.exp() * recalled)
    if q.shape[1] > 1:
        moves = torch.linalg.solve_triangular(move * between * (k @ k.mT), moves, upper=False, unitriangular=True)
    state.mul_(so_far[:, -1:].exp()).baddbmm_((moves * between[:, -1, :, None]).mT, k)
    return so_far.exp() * answers + (between * (q @ k.mT)) @ moves


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> None:
    """Replaces each head of x [tokens, heads, width] by its RMS norm, times the SiLU of gate [tokens, all heads]."""
    x.copy_(rms_norm(x, weight, eps) * F.silu(gate.float()).view(x.shape))
