"""Every operation in plain torch. This defines what they mean; other backends are tested against it."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from afmesh.kernels.reference import attention, delta
from afmesh.kernels.types import (
    NO_TOKEN,
    PLAIN,
    Adjustments,
    ExpertForm,
    Gate,
    Matrices,
    Matrix,
    Prepared,
    Routed,
    Sampling,
    widened,
)
from afmesh.spec.model import SWIGLU, Activation


class Kernels:
    keeps_fp8 = False  # whether matrices may be given in FP8
    keeps_packed = False  # whether they may be given in 4 bits
    keeps_bfloat16 = False  # whether they may be given in bfloat16, though the model computes in float32

    rotate_and_store = staticmethod(attention.rotate_and_store)
    rotate_and_store_latent = staticmethod(attention.rotate_and_store_latent)
    pick_tokens = staticmethod(attention.pick_tokens)
    attend = staticmethod(attention.attend)
    attend_expanded = staticmethod(attention.attend_expanded)
    convolve = staticmethod(delta.convolve)
    delta_rule = staticmethod(delta.delta_rule)
    gated_norm = staticmethod(delta.gated_norm)

    def upload(self, staged: Tensor, out: Tensor) -> None:
        """Copies a vector from the host to the start of `out`. For a GPU it must be pinned, and last until then."""
        out[: len(staged)] = staged

    def prepare(self, weight: Matrix) -> Prepared:
        """A matrix in the form that `linear` reads fastest. Nothing else may use the result."""
        return weight

    def stack(self, matrices: Iterable[Matrix]) -> Matrices:
        """One matrix for each expert, in the form that `experts` takes."""
        return [cast(Tensor, self.prepare(matrix)) for matrix in matrices]

    def pick(self, chosen: Sequence[tuple[Matrices, int]]) -> Matrices:
        """A stack of these matrices of other stacks, all of one kind. It keeps none of the others in memory."""
        return [cast(list[Tensor], stack)[index] for stack, index in chosen]

    def linear(self, x: Tensor, weight: Prepared, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, widened(cast(Matrix, weight), x.dtype), bias)

    def linear_in_float32(self, x: Tensor, weight: Prepared) -> Tensor:
        """For a matrix that was not prepared."""
        return F.linear(x.float(), widened(cast(Matrix, weight), torch.float32).float())

    def norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor | None = None) -> None:
        """Writes each row's RMS norm to `out`, or else in its place."""
        (x if out is None else out).copy_(attention.rms_norm(x, weight, eps))

    def add_norm(self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, eps: float, out: Tensor) -> Tensor:
        """Adds `x * scale` to `residual` in place, and writes the sum's RMS norm to `out`."""
        residual.add_(x, alpha=scale)
        return out.copy_(attention.rms_norm(residual, weight, eps))

    def gate(self, logits: Tensor, count: Tensor, gate: Gate, into: Routed) -> None:
        """Chooses each token's experts, the best first. Tokens past `count` get none."""
        rule, top_k, own = gate.rule, gate.top_k, logits[:, : gate.experts].float()
        scores = own.sigmoid() if rule.sigmoid else own.softmax(-1)
        merit = scores if gate.bias is None else scores + gate.bias
        if rule.top_groups < rule.groups:
            grouped = merit.view(len(merit), rule.groups, -1)
            ranked = grouped.topk(rule.group_top_k).values.sum(-1).argsort(dim=-1, descending=True, stable=True)
            merit = grouped.masked_fill(ranked.argsort()[..., None] >= rule.top_groups, -torch.inf).flatten(1)
        experts = merit.topk(top_k).indices
        weights = scores.gather(1, experts)
        if rule.renormalize:
            weights /= weights.sum(-1, keepdim=True) + 1e-20
        if gate.gains is not None:
            weights *= gate.gains[experts]
        into.weights[:, :top_k] = weights if rule.scale == 1 else weights * rule.scale
        if pieces := into.experts.shape[1] - top_k:
            into.experts[:, top_k:] = gate.experts + torch.arange(pieces, device=experts.device)
            into.weights[:, top_k:] = logits[:, gate.experts, None].float().sigmoid() if gate.shared_logit else 1.0
        into.experts[:, :top_k] = experts
        into.experts[int(count) :] = -1

    def activate(self, x: Tensor, activation: Activation = SWIGLU) -> Tensor:
        """Joins each row's two halves: the gate, and up."""
        gate, up = x.chunk(2, -1)
        if activation == SWIGLU:
            return F.silu(gate) * up
        (slope, cubic, limit, shift), gate, up = activation, gate.float(), up.float()
        if limit:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return (gate * (gate * (slope + cubic * gate * gate)).sigmoid() * (up + shift)).to(x.dtype)

    def experts(
        self, routed: Routed, gate_up: Matrices, down: Matrices, load: Tensor, form: ExpertForm = PLAIN
    ) -> Tensor:
        """Each chosen expert's weighted output, [tokens, top_k, hidden]; undefined where the choice is -1.

        load: [2, experts] int64, to which it adds the tokens that each expert got, and 1 if it got any.
        """
        assert isinstance(gate_up, list)
        assert isinstance(down, list)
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
            if form.gate_up_bias is not None:
                up += form.gate_up_bias[chosen[skipped:]]
            groups = self.activate(up, form.activation).split([len(x) for x in groups])
            result = torch.cat([self.linear(x, down[expert]) for expert, x in zip(used, groups, strict=True)])
            if form.down_bias is not None:
                result += form.down_bias[chosen[skipped:]]
            out[pairs] = result.mul_(routed.weights.flatten()[pairs, None])
        return out.view(tokens, top_k, -1)

    def bind_experts(
        self, rows: Routed, out: Tensor, gate_up: Matrices, down: Matrices, load: Tensor, form: ExpertForm
    ) -> Callable[[int], None] | None:
        """One call for `experts` and `sum_choices`, from the first so many `rows` into `out`, if this backend has one.

        The caller keeps all the tensors.
        """
        return None

    def keep_cores(self, keep: bool) -> None:
        """Says whether idle threads may spin between batches, as no other worker needs their cores."""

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

    def sample(self, logits: Tensor, sampling: Sampling, out: Tensor, adjusted: Tensor | None = None) -> None:
        """Writes a token for each row: min_p, top_k and top_p filter in that order, and Gumbel noise chooses.

        It draws from `adjusted` if that is given. A row whose own `logits` are not all finite gets NO_TOKEN.
        """
        finite = finite_rows(logits)
        logits = (logits if adjusted is None else adjusted).float().nan_to_num(-torch.inf, 1e30, -torch.inf)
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
        out.masked_fill_(~finite, NO_TOKEN)


def finite_rows(logits: Tensor) -> Tensor:
    """Whether each row is all finite. Both extremes carry a NaN, and `isfinite` would copy the rows several times."""
    return logits.amin(-1).isfinite() & logits.amax(-1).isfinite()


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
