"""The choice of experts from the router's logits, written straight into a frame."""

import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.triton.chaining import chained, follow
from afmesh.kernels.types import Gate, Routed

_TAKEN = tl.constexpr(-(2**31))  # below every key


@triton.jit
def ordered(x: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats: an integer maximum is one instruction for a warp.

    NaN, which a discarded step may hold, gets a place too, so the experts are always distinct and valid.
    """
    bits = x.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _TAKEN + 1)


@triton.jit
def _keep_groups(
    keys: tl.tensor, merit: tl.tensor, group: tl.tensor,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, LEADERS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    expert = tl.arange(0, keys.shape[0])
    group_keys = tl.full(keys.shape, _TAKEN, tl.int32)
    for index in tl.static_range(GROUPS):
        own = tl.where(group == index, merit, -float("inf"))
        total = tl.max(own)
        if LEADERS == 2:
            total += tl.max(
                tl.where(expert == tl.min(tl.where(own == total, expert, keys.shape[0])), -float("inf"), own)
            )
        group_keys = tl.where(group == index, ordered(total), group_keys)
    kept = tl.full(keys.shape, _TAKEN, tl.int32)
    for _ in tl.static_range(TOP_GROUPS):
        best = tl.min(tl.where(group_keys == tl.max(group_keys), group, GROUPS))
        kept = tl.where(group == best, keys, kept)
        group_keys = tl.where(group == best, _TAKEN, group_keys)
    return kept


@chained
@triton.jit
def _gate(
    logits: tl.tensor, logit_stride: int, count: tl.tensor, bias: tl.tensor, gains: tl.tensor,
    scale: float, experts: tl.tensor, weights: tl.tensor, stride: int,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, CHOICES: tl.constexpr, SHARED_LOGIT: tl.constexpr,
    SIGMOID: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, LEADERS: tl.constexpr,
    RENORMALIZE: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    token = tl.program_id(0).to(tl.int64)
    real = token < tl.load(count)
    expert = tl.arange(0, BLOCK_E)
    own = tl.load(logits + token * logit_stride + expert, expert < EXPERTS, -float("inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(own)
    else:
        scores = tl.exp(own - tl.max(own))
        scores /= tl.sum(scores)
    merit = scores if bias is None else scores + tl.load(bias + expert, expert < EXPERTS, 0.0)
    keys = tl.where(expert < EXPERTS, ordered(merit), _TAKEN)
    if TOP_GROUPS < GROUPS:
        keys = _keep_groups(keys, merit, expert // (EXPERTS // GROUPS), GROUPS, TOP_GROUPS, LEADERS)

    choice = tl.arange(0, BLOCK_K)
    chosen = tl.zeros((BLOCK_K,), tl.int32)
    shares = tl.zeros((BLOCK_K,), tl.float32)
    for k in tl.static_range(TOP_K):
        key = tl.max(keys)
        best = tl.min(tl.where(keys == key, expert, BLOCK_E))
        # Without a bias the key is the score itself, which is never negative.
        score = key.to(tl.float32, bitcast=True) if bias is None else tl.sum(tl.where(expert == best, scores, 0.0))
        chosen = tl.where(choice == k, best, chosen)
        shares = tl.where(choice == k, score, shares)
        keys = tl.where(expert == best, _TAKEN, keys)
    if RENORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    shares *= scale
    if gains is not None:
        shares *= tl.load(gains + chosen)
    if CHOICES > TOP_K:
        shared = choice >= TOP_K
        chosen = tl.where(shared, EXPERTS + choice - TOP_K, chosen)
        share = tl.sigmoid(tl.load(logits + token * logit_stride + EXPERTS).to(tl.float32)) if SHARED_LOGIT else 1.0
        shares = tl.where(shared, share, shares)
    tl.store(experts + token * stride + choice, tl.where(real, chosen, -1), choice < CHOICES)
    tl.store(weights + token * stride + choice, shares, choice < CHOICES)


def gate(logits: Tensor, count: Tensor, gate: Gate, into: Routed) -> None:
    rule, choices = gate.rule, into.experts.shape[1]
    _gate[(len(logits),)](
        logits, logits.stride(0), count, gate.bias, gate.gains, rule.scale,
        into.experts, into.weights, into.experts.stride(0), gate.experts, gate.top_k, choices, gate.shared_logit,
        rule.sigmoid, rule.groups, rule.top_groups, rule.group_top_k, rule.renormalize,
        triton.next_power_of_2(gate.experts), triton.next_power_of_2(choices), num_warps=1,
    )  # fmt: skip
