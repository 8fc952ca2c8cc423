"""A gated delta layer's recurrence.

A decoding sequence streams its state through the processors once. A prompt goes in chunks: all chunks at once solve
for how their tokens depend on each other, and then each head walks through them with matrix products.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels import types
from afmesh.kernels.triton import tiles
from afmesh.kernels.triton.chaining import chained, lead
from afmesh.kernels.triton.chunks import find_chunk, find_decode, spans_of
from afmesh.kernels.types import PagedBatch

L2_EPS = tl.constexpr(types.L2_EPS)


@triton.jit
def _gates(
    gates: tl.tensor, real: tl.tensor, rates: tl.tensor, head: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How far a token moves the state, and the logarithm of its decay. Both are zero where it is not real."""
    move = tl.sigmoid(tl.load(gates + head, real, 0.0).to(tl.float32))
    x = tl.load(gates + HEADS + head, real, 0.0).to(tl.float32) + tl.load(rates + HEADS + head)
    small = tl.exp(-tl.abs(x))
    softplus = tl.maximum(x, 0.0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.where(real, move, 0.0), tl.where(real, tl.load(rates + head) * softplus, 0.0)


@chained
@triton.jit
def _step(
    mixed: tl.tensor, gates: tl.tensor, gate_stride: int, rates: tl.tensor, states: tl.tensor, out: tl.tensor,
    starts: tl.tensor, slots: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, SPAN: tl.constexpr, BLOCK_V: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes SPAN of a head's values, a few at a time, and fetches the next ones meanwhile."""
    lead()
    head, sequence = tl.program_id(0) // tl.cdiv(V, SPAN), tl.program_id(1)
    token, alone = find_decode(sequence, starts)
    source, target = tl.load(slots + 2 * sequence).to(tl.int64), tl.load(slots + 2 * sequence + 1).to(tl.int64)
    if not alone:
        return
    token = token.to(tl.int64)
    column = tl.arange(0, BLOCK_K)[None, :]
    mixed += token * (2 * KEY_HEADS * K + HEADS * V)
    queries = mixed + head // (HEADS // KEY_HEADS) * K + column
    q = tl.load(queries, column < K, 0.0).to(tl.float32)
    k = tl.load(queries + KEY_HEADS * K, column < K, 0.0).to(tl.float32)
    q *= tl.rsqrt((tl.sum(q * q, 1, keep_dims=True) + L2_EPS) * K)
    k *= tl.rsqrt(tl.sum(k * k, 1, keep_dims=True) + L2_EPS)
    move, log_decay = _gates(gates + token * gate_stride, token >= 0, rates, head, HEADS)
    decay, known = tl.exp(log_decay), tl.where(source >= 0, V, 0)

    for begin in tl.range(0, SPAN, BLOCK_V, num_stages=STAGES):
        row = (tl.program_id(0) % tl.cdiv(V, SPAN) * SPAN + begin + tl.arange(0, BLOCK_V))[:, None]
        own = states + (head * V + row) * K + column
        state = tl.load(own + source * (HEADS * V * K), (row < known) & (column < K), 0.0) * decay
        v = tl.load(mixed + 2 * KEY_HEADS * K + head * V + row, row < V, 0.0).to(tl.float32)
        state += move * (v - tl.sum(state * k, 1, keep_dims=True)) * k
        tl.store(own + target * (HEADS * V * K), state, (row < V) & (column < K))
        tl.store(out + (token * HEADS + head) * V + row, tl.sum(state * q, 1, keep_dims=True), row < V)


@triton.jit(do_not_specialize=["spans"])
def _solve(
    mixed: tl.tensor, gates: tl.tensor, gate_stride: int, rates: tl.tensor, squares: tl.tensor, factors: tl.tensor,
    count: tl.tensor, owners: tl.tensor, starts: tl.tensor, spans: int,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a chunk's two squares: from its tokens' errors to their moves, and from those to their answers.

    A token's factors scale its query's and its key's product with the state, scale its move by the chunk's end, and
    give the decay so far. They include the norms, so that the products take queries and keys as they are.
    """
    _, start, new, skipped = find_chunk(tl.program_id(0) // HEADS, spans, count, owners, starts, 1, CHUNK)
    if new == 0:
        return
    head, first, end = tl.program_id(0) % HEADS, start + skipped, start + new
    own, column = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    token, real = (first + own).to(tl.int64), first + own < end
    queries = mixed + token[:, None] * (2 * KEY_HEADS * K + HEADS * V) + head // (HEADS // KEY_HEADS) * K + column
    q = tl.load(queries, real[:, None] & (column < K), 0.0)
    k = tl.load(queries + KEY_HEADS * K, real[:, None] & (column < K), 0.0)
    q_norm = tl.rsqrt((tl.sum(q.to(tl.float32) * q.to(tl.float32), 1) + L2_EPS) * K)
    k_norm = tl.rsqrt(tl.sum(k.to(tl.float32) * k.to(tl.float32), 1) + L2_EPS)
    move, log_decay = _gates(gates + token * gate_stride, real, rates, head, HEADS)
    so_far = tl.cumsum(log_decay, 0)
    at = token * HEADS + head
    tl.store(factors + 4 * at, tl.exp(so_far) * q_norm, real)
    tl.store(factors + 4 * at + 1, tl.exp(so_far) * k_norm, real)
    tl.store(factors + 4 * at + 2, tl.exp(tl.min(so_far) - so_far) * k_norm, real)
    tl.store(factors + 4 * at + 3, tl.exp(so_far), real)

    later, earlier = own[:, None], own[None, :]
    between = tl.exp(tl.minimum(so_far[:, None] - so_far[None, :], 0.0)) * k_norm[None, :]
    squares += at[:, None] * (2 * CHUNK) + earlier
    asked = tl.dot(q, tl.trans(k), input_precision=PRECISION) * between * q_norm[:, None]
    tl.store(squares + CHUNK, tl.where(later >= earlier, asked, 0.0), real[:, None])
    coupled = tl.dot(k, tl.trans(k), input_precision=PRECISION) * between * (move * k_norm)[:, None]
    coupled = tl.where(later > earlier, coupled, 0.0)
    # Inverts 1 + coupled by blocks that double. Unlike a series of its powers, that stays exact where keys repeat.
    inverse = tl.where(later == earlier, 1.0, 0.0) - tl.where((later ^ earlier) == 1, coupled, 0.0)
    for level in range(1, LEVELS):
        across = tl.dot(inverse, tl.where((later ^ earlier) >> level == 1, coupled, 0.0), input_precision=PRECISION)
        inverse -= tl.dot(across, inverse, input_precision=PRECISION)
    tl.store(squares, inverse * move[None, :], real[:, None])


@triton.jit
def _walk(
    mixed: tl.tensor, squares: tl.tensor, factors: tl.tensor, states: tl.tensor, out: tl.tensor,
    count: tl.tensor, owners: tl.tensor, starts: tl.tensor, slots: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    sequence, start, new, _ = find_chunk(tl.program_id(1), 0, count, owners, starts, 1, CHUNK)
    if new == 0:
        return
    head, end = tl.program_id(0) // tl.cdiv(V, BLOCK_V), start + new
    source, target = tl.load(slots + 2 * sequence).to(tl.int64), tl.load(slots + 2 * sequence + 1).to(tl.int64)
    value = (tl.program_id(0) % tl.cdiv(V, BLOCK_V) * BLOCK_V + tl.arange(0, BLOCK_V))[None, :]
    own, key = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    inside = (key[:, None] < K) & (value < V)
    states += (head * V + value) * K + key[:, None]
    state = tl.load(states + source * (HEADS * V * K), inside & (value < tl.where(source >= 0, V, 0)), 0.0)
    for first in range(start, end, CHUNK):
        token, real = (first + own).to(tl.int64)[:, None], (first + own < end)[:, None]
        row, at = mixed + token * (2 * KEY_HEADS * K + HEADS * V), token * HEADS + head
        queries = row + head // (HEADS // KEY_HEADS) * K + key[None, :]
        q = tl.load(queries, real & (key[None, :] < K), 0.0)
        k = tl.load(queries + KEY_HEADS * K, real & (key[None, :] < K), 0.0)
        v = tl.load(row + 2 * KEY_HEADS * K + head * V + value, real & (value < V), 0.0).to(tl.float32)
        solving = tl.load(squares + at * (2 * CHUNK) + own[None, :], real, 0.0)
        asked = tl.load(squares + at * (2 * CHUNK) + CHUNK + own[None, :], real, 0.0)

        held = state.to(q.dtype)
        errors = v - tl.load(factors + 4 * at + 1, real, 0.0) * tl.dot(k, held, input_precision=PRECISION)
        moves = tl.dot(solving, errors.to(q.dtype), input_precision=PRECISION)
        answers = tl.load(factors + 4 * at, real, 0.0) * tl.dot(q, held, input_precision=PRECISION)
        answers = tl.dot(asked, moves.to(q.dtype), answers, input_precision=PRECISION)
        tl.store(out + at * V + value, answers, real & (value < V))
        state *= tl.load(factors + 4 * ((tl.minimum(first + CHUNK, end) - 1).to(tl.int64) * HEADS + head) + 3)
        moves *= tl.load(factors + 4 * at + 2, real, 0.0)
        state = tl.dot(tl.trans(k), moves.to(q.dtype), state, input_precision=PRECISION)
    tl.store(states + target * (HEADS * V * K), state, inside)


def delta_rule(mixed: Tensor, gates: Tensor, rates: Tensor, states: Tensor, batch: PagedBatch) -> Tensor:
    (tokens, channels), (_, heads, value_dim, key_dim) = mixed.shape, states.shape
    key_heads = (channels - heads * value_dim) // (2 * key_dim)
    sizes = heads, key_heads, key_dim, value_dim, max(triton.next_power_of_2(key_dim), 16)
    out = mixed.new_empty((tokens, heads, value_dim))
    if decodes := batch.decodes:
        tile = tiles.delta_step_tile(decodes)
        _step[(heads * triton.cdiv(value_dim, tile.rows), decodes)](
            mixed, gates, gates.stride(0), rates, states, out, batch.starts, batch.states,
            *sizes, tile.rows, tile.columns, tile.stages, num_warps=tile.warps,
        )  # fmt: skip
    if prefills := batch.prefills:
        tile, precision = tiles.delta_tile(mixed), "ieee" if mixed.dtype == torch.float32 else "tf32"
        squares = mixed.new_empty((tokens, heads, 2, tile.rows))
        factors = mixed.new_empty((tokens, heads, 4), dtype=torch.float32)
        spans, lists = spans_of(batch, 1, tile.rows), (batch.count, batch.owners, batch.starts)
        _solve[(heads * (spans + prefills),)](
            mixed, gates, gates.stride(0), rates, squares, factors, *lists, spans,
            *sizes, tile.rows, tile.rows.bit_length() - 1, precision,
        )  # fmt: skip
        _walk[(heads * triton.cdiv(value_dim, tile.columns), prefills)](
            mixed, squares, factors, states, out, *lists, batch.states,
            *sizes, tile.columns, tile.rows, precision, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    return out
