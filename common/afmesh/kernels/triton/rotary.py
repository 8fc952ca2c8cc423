"""The per-head norm, the rotary position and the write to the KV cache, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.types import PagedBatch

_HEADS_A_PROGRAM = 8


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor, norms: tl.tensor, eps: float, angles: tl.tensor, cache: tl.tensor, head_stride: int,
    positions: tl.tensor, slots: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (column < HALF)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + column
    slot = tl.load(slots + token).to(tl.int64)
    angle = angles + tl.load(positions + token).to(tl.int64) * 2 * HALF + column
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    cos = tl.load(angle, column < HALF, 0.0)
    sin = tl.load(angle + HALF, column < HALF, 0.0)

    a, b = low, high
    if norms is not None:
        shrink = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + eps)
        gain = norms + tl.where(head < HEADS, 0, 2 * HALF) + column
        a = low * shrink * tl.load(gain, inside, 0.0).to(tl.float32)
        b = high * shrink * tl.load(gain + HALF, inside, 0.0).to(tl.float32)
    is_value = head >= HEADS + KV_HEADS
    low = tl.where(is_value, low, a * cos - b * sin)
    high = tl.where(is_value, high, b * cos + a * sin)

    tl.store(source, low, inside & (head < HEADS))
    tl.store(source + HALF, high, inside & (head < HEADS))
    target = cache + (head - HEADS).to(tl.int64) * head_stride + slot * 2 * HALF + column
    cached = inside & (tl.where(head >= HEADS, slot, -1) >= 0)
    tl.store(target, low, cached)
    tl.store(target + HALF, high, cached)


def rotate_and_store(
    qkv: Tensor, norms: Tensor | None, eps: float, angles: Tensor, cache: Tensor, batch: PagedBatch
) -> Tensor:
    tokens, all_heads, head_dim = qkv.shape
    kv_heads = cache.shape[1]
    heads = all_heads - 2 * kv_heads
    _rotate_and_store[(tokens, triton.cdiv(all_heads, _HEADS_A_PROGRAM))](
        qkv, norms, eps, angles, cache, cache.stride(1), batch.positions, batch.slots,
        heads, kv_heads, head_dim // 2, _HEADS_A_PROGRAM, triton.next_power_of_2(head_dim // 2), num_warps=2,
    )  # fmt: skip
    return qkv[:, :heads]
