"""The per-head norm, the rotary position and the write to the KV cache, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.triton.chaining import chained, follow
from afmesh.kernels.types import PagedBatch, Rotary

_HEADS_A_PROGRAM = 8


@triton.jit
def _cache(target: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if target.dtype.element_ty.is_fp8():
        values = tl.clamp(values, -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL)  # or NaN would pass for a number
    tl.store(target, values.to(target.dtype.element_ty), mask)


@triton.jit
def _angles(
    angles: tl.tensor, position: tl.tensor, column: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    at = angles + tl.load(position).to(tl.int64) * 2 * HALF + column
    return tl.load(at, column < HALF, 1.0), tl.load(at + HALF, column < HALF, 0.0)


@chained
@triton.jit
def _rotate_and_store(
    q: tl.tensor, q_stride: int, kv: tl.tensor, kv_stride: int, norms: tl.tensor, eps: float, angles: tl.tensor,
    cache: tl.tensor, head_stride: tl.int64, positions: tl.tensor, slots: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, CACHED: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr,
    PAIRING: tl.constexpr, NORMS: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs of a token take its queries, and the rest its keys and values.

    Values that do not rotate are paired up too, at an angle of zero.
    """
    follow()
    token = tl.program_id(0).to(tl.int64)
    is_query = tl.program_id(1) < tl.cdiv(HEADS, BLOCK_H)
    first = (tl.program_id(1) - tl.where(is_query, 0, tl.cdiv(HEADS, BLOCK_H))) * BLOCK_H
    head = first + tl.arange(0, BLOCK_H)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    if PAIRING == "neighbours":
        lows, highs = 2 * column, 2 * column + 1
    elif PAIRING == "halves" and PAIRS < HALF:
        lows, highs = column + tl.where(column < PAIRS, 0, PAIRS), column + tl.where(column < PAIRS, PAIRS, HALF)
    else:
        lows, highs = column, column + HALF
    inside = (head < tl.where(is_query, HEADS, CACHED)) & (column < HALF)
    row = q + token * q_stride if is_query else kv + token * kv_stride
    source = row + head * 2 * HALF
    slot = tl.load(slots + token).to(tl.int64)
    low = tl.load(source + lows, inside, 0.0).to(tl.float32)
    high = tl.load(source + highs, inside, 0.0).to(tl.float32)
    cos, sin = _angles(angles, positions + token, column, PAIRS)

    a, b = low, high
    if NORMS:
        shrink = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + eps)
        gain = norms + tl.where(is_query, 0, 2 * HALF)
        a = low * shrink * tl.load(gain + lows, column < HALF, 0.0).to(tl.float32)
        b = high * shrink * tl.load(gain + highs, column < HALF, 0.0).to(tl.float32)
    if NORMS == 3:
        low *= shrink * tl.load(norms + 4 * HALF + lows, column < HALF, 0.0).to(tl.float32)
        high *= shrink * tl.load(norms + 4 * HALF + highs, column < HALF, 0.0).to(tl.float32)
    is_value = head >= tl.where(is_query, HEADS, KV_HEADS)
    low = tl.where(is_value, low, a * cos - b * sin)
    high = tl.where(is_value, high, b * cos + a * sin)

    if is_query:
        tl.store(source + lows, low, inside)
        tl.store(source + highs, high, inside)
    elif slot >= 0:
        target = cache + head.to(tl.int64) * head_stride + slot * 2 * HALF
        _cache(target + lows, low, inside)
        _cache(target + highs, high, inside)


def rotate_and_store(
    q: Tensor, kv: Tensor, norms: Tensor | None, eps: float, rotary: Rotary, cache: Tensor, batch: PagedBatch
) -> None:
    (tokens, heads, head_dim), (angles, pairing) = q.shape, rotary
    _rotate_and_store[(tokens, triton.cdiv(heads, _HEADS_A_PROGRAM) + triton.cdiv(kv.shape[1], _HEADS_A_PROGRAM))](
        q, q.stride(0), kv, kv.stride(0), norms, eps, angles, cache, cache.stride(1), batch.positions, batch.slots,
        heads, cache.shape[1], kv.shape[1], head_dim // 2, angles.shape[1] // 2, pairing,
        0 if norms is None else len(norms), _HEADS_A_PROGRAM, triton.next_power_of_2(head_dim // 2),
        num_warps=2 if head_dim <= 128 else 4,
    )  # fmt: skip


@chained
@triton.jit
def _rotate_and_store_latent(
    q: tl.tensor, q_stride: int, q_head_stride: int, out: tl.tensor, out_stride: int, out_head_stride: int,
    latent: tl.tensor, latent_stride: int, angles: tl.tensor, cache: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    HEADS: tl.constexpr, RANK: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    WIDTH: tl.constexpr = RANK + 2 * HALF
    APART: tl.constexpr = 1 if INTERLEAVED else HALF
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    lows = 2 * column if INTERLEAVED else column
    cos, sin = _angles(angles, positions + token, column, HALF)

    inside = (head < HEADS) & (column < HALF)
    source = q + token * q_stride + head * q_head_stride + lows
    low, high = tl.load(source, inside).to(tl.float32), tl.load(source + APART, inside).to(tl.float32)
    target = out + token * out_stride + head * out_head_stride + column
    tl.debug_barrier()  # it may be the source
    tl.store(target, low * cos - high * sin, inside)
    tl.store(target + HALF, high * cos + low * sin, inside)

    slot = tl.where(tl.program_id(1) == 0, tl.load(slots + token), -1).to(tl.int64)
    if slot >= 0:
        row, cached, rank = latent + token * latent_stride, cache + slot * WIDTH, tl.arange(0, BLOCK_R)
        _cache(cached + rank, tl.load(row + rank, rank < RANK).to(tl.float32), rank < RANK)
        a = tl.load(row + RANK + lows, column < HALF).to(tl.float32)
        b = tl.load(row + RANK + lows + APART, column < HALF).to(tl.float32)
        _cache(cached + RANK + column, a * cos - b * sin, column < HALF)
        _cache(cached + RANK + HALF + column, b * cos + a * sin, column < HALF)


def rotate_and_store_latent(
    q: Tensor, out: Tensor, latent: Tensor, rotary: Rotary, cache: Tensor, batch: PagedBatch
) -> None:
    tokens, heads, dim = q.shape
    rank, angles, interleaved = latent.shape[1] - dim, rotary.angles, rotary.pairing == "neighbours"
    _rotate_and_store_latent[(tokens, triton.cdiv(heads, 16))](
        q, *q.stride()[:2], out, *out.stride()[:2], latent, latent.stride(0), angles, cache,
        batch.positions, batch.slots, heads, rank, dim // 2, interleaved,
        16, triton.next_power_of_2(rank), triton.next_power_of_2(dim // 2),
    )  # fmt: skip
