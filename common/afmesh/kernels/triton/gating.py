"""Softmax and top-k over the router's logits, written straight into a frame."""

import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.types import Routed


@triton.jit
def _gate(
    logits: tl.tensor, count: tl.tensor, experts: tl.tensor, weights: tl.tensor, stride: int,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    real = token < tl.load(count)
    expert = tl.arange(0, BLOCK_E)
    scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, -float("inf")).to(tl.float32)
    odds = tl.exp(scores - tl.max(scores))
    total = tl.sum(odds)
    # Positive floats order as their bits do, and an integer maximum is one instruction for a warp.
    # It also gives distinct, valid experts for NaN, which a discarded step may hold.
    keys = tl.where(expert < EXPERTS, odds.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    choice = tl.arange(0, BLOCK_K)
    chosen = tl.zeros((BLOCK_K,), tl.int32)
    chosen_keys = tl.zeros((BLOCK_K,), tl.int32)
    for k in tl.static_range(TOP_K):
        key = tl.max(keys)
        best = tl.min(tl.where(keys == key, expert, BLOCK_E))
        chosen = tl.where(choice == k, best, chosen)
        chosen_keys = tl.where(choice == k, key, chosen_keys)
        keys = tl.where(expert == best, -1, keys)
    chosen_odds = chosen_keys.to(tl.float32, bitcast=True)
    if RENORMALIZE:
        total = tl.sum(chosen_odds)
    tl.store(experts + token * stride + choice, tl.where(real, chosen, -1), choice < TOP_K)
    tl.store(weights + token * stride + choice, chosen_odds / total, choice < TOP_K)


def gate(logits: Tensor, count: Tensor, renormalize: bool, into: Routed) -> None:
    tokens, experts = logits.shape
    top_k = into.experts.shape[1]
    _gate[(tokens,)](
        logits, count, into.experts, into.weights, into.experts.stride(0),
        experts, top_k, renormalize, triton.next_power_of_2(experts), triton.next_power_of_2(top_k), num_warps=1,
    )  # fmt: skip
