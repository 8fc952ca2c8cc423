"""A gated delta layer's short convolution, whose latest inputs are a part of its state."""

import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.triton.chaining import chained, follow
from afmesh.kernels.triton.chunks import find_chunk, find_decode, spans_of
from afmesh.kernels.types import PagedBatch

_PROMPT_ROWS = 8


@triton.jit
def _inputs(
    x: tl.tensor, stride: int, state: tl.tensor, at: tl.tensor, wanted: tl.tensor, known: tl.tensor,
    CHANNELS: tl.constexpr, KEPT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Those before the step's first token come from the state, as far as they are `known`."""
    new = tl.load(x + at.to(tl.int64) * stride, wanted & (at >= 0), 0.0).to(tl.float32)
    return new + tl.load(state + (KEPT + at) * CHANNELS, wanted & (at < 0) & (at >= -known), 0.0)


@chained
@triton.jit(do_not_specialize=["spans"])
def _convolve(
    x: tl.tensor, stride: int, weight: tl.tensor, states: tl.tensor, out: tl.tensor,
    count: tl.tensor, owners: tl.tensor, starts: tl.tensor, slots: tl.tensor, spans: int,
    CHANNELS: tl.constexpr, KEPT: tl.constexpr, BLOCK_KEPT: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    work = tl.program_id(0) // tl.cdiv(CHANNELS, BLOCK_C)
    if BLOCK_T == 1:
        start, alone = find_decode(work, starts)
        sequence, new, first = work, alone.to(tl.int32), 0
    else:
        sequence, start, new, first = find_chunk(work, spans, count, owners, starts, 1, BLOCK_T)
    source, target = tl.load(slots + 2 * sequence).to(tl.int64), tl.load(slots + 2 * sequence + 1).to(tl.int64)
    if new == 0:
        return
    channel = (tl.program_id(0) % tl.cdiv(CHANNELS, BLOCK_C) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    start, token = start.to(tl.int64), (first + tl.arange(0, BLOCK_T))[:, None]
    wanted = (token < new) & (channel < CHANNELS)
    x += start * stride + channel
    before, known = states + source * (KEPT * CHANNELS) + channel, tl.where(source >= 0, KEPT, 0)
    total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    for tap in tl.static_range(KEPT + 1):
        factor = tl.load(weight + tap * CHANNELS + channel, channel < CHANNELS, 0.0).to(tl.float32)
        total += factor * _inputs(x, stride, before, token - KEPT + tap, wanted, known, CHANNELS, KEPT)
    tl.store(out + (start + token) * CHANNELS + channel, total * tl.sigmoid(total), wanted)
    if first == 0:
        row = tl.arange(0, BLOCK_KEPT)[:, None]
        kept = (row < KEPT) & (channel < CHANNELS)
        latest = _inputs(x, stride, before, new - KEPT + row, kept, known, CHANNELS, KEPT)
        tl.debug_barrier()  # a single token's target may be its source
        tl.store(states + (target * KEPT + row) * CHANNELS + channel, latest, kept)


def convolve(x: Tensor, weight: Tensor, states: Tensor, batch: PagedBatch) -> Tensor:
    (_, kept, channels), out = states.shape, x.new_empty(x.shape)
    spans = spans_of(batch, 1, _PROMPT_ROWS)
    for sequences, more, rows, columns in ((batch.decodes, 0, 1, 1024), (batch.prefills, spans, _PROMPT_ROWS, 256)):
        if sequences:
            _convolve[((sequences + more) * triton.cdiv(channels, columns),)](
                x, x.stride(0), weight, states, out, batch.count, batch.owners, batch.starts, batch.states, spans,
                channels, kept, triton.next_power_of_2(kept), rows, columns,
            )  # fmt: skip
    return out
