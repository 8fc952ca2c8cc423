"""A gated delta layer's short convolution, whose latest inputs are a part of its state."""

import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.types import PagedBatch


@triton.jit
def _inputs(
    x: tl.tensor, stride: int, state: tl.tensor, at: tl.tensor, wanted: tl.tensor, known: tl.tensor,
    CHANNELS: tl.constexpr, KEPT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Those before the step's first token come from the state, as far as they are `known`."""
    new = tl.load(x + at.to(tl.int64) * stride, wanted & (at >= 0), 0.0).to(tl.float32)
    return new + tl.load(state + (KEPT + at) * CHANNELS, wanted & (at < 0) & (at >= -known), 0.0)


@triton.jit(do_not_specialize=["first_sequence"])
def _convolve(
    x: tl.tensor, stride: int, weight: tl.tensor, states: tl.tensor, out: tl.tensor,
    starts: tl.tensor, slots: tl.tensor, first_sequence: int,
    CHANNELS: tl.constexpr, KEPT: tl.constexpr, BLOCK_KEPT: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    tile, sequence = tl.program_id(0) // tl.cdiv(CHANNELS, BLOCK_C), first_sequence + tl.program_id(1)
    start = tl.load(starts + sequence).to(tl.int64)
    new = (tl.load(starts + sequence + 1) - start).to(tl.int32)
    source, target = tl.load(slots + 2 * sequence).to(tl.int64), tl.load(slots + 2 * sequence + 1).to(tl.int64)
    if tile * BLOCK_T >= new:
        return
    channel = (tl.program_id(0) % tl.cdiv(CHANNELS, BLOCK_C) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    token = (tile * BLOCK_T + tl.arange(0, BLOCK_T))[:, None]
    wanted = (token < new) & (channel < CHANNELS)
    x += start * stride + channel
    before, known = states + source * (KEPT * CHANNELS) + channel, tl.where(source >= 0, KEPT, 0)
    total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    for tap in tl.static_range(KEPT + 1):
        factor = tl.load(weight + tap * CHANNELS + channel, channel < CHANNELS, 0.0).to(tl.float32)
        total += factor * _inputs(x, stride, before, token - KEPT + tap, wanted, known, CHANNELS, KEPT)
    tl.store(out + (start + token) * CHANNELS + channel, total * tl.sigmoid(total), wanted)
    if tile == 0:
        row = tl.arange(0, BLOCK_KEPT)[:, None]
        kept = (row < KEPT) & (channel < CHANNELS)
        latest = _inputs(x, stride, before, new - KEPT + row, kept, known, CHANNELS, KEPT)
        tl.debug_barrier()  # a single token's target may be its source
        tl.store(states + (target * KEPT + row) * CHANNELS + channel, latest, kept)


def convolve(x: Tensor, weight: Tensor, states: Tensor, batch: PagedBatch) -> Tensor:
    (_, kept, channels), out = states.shape, x.new_empty(x.shape)
    prefills = len(batch.lengths) - batch.decodes
    for first, sequences, new, rows, columns in (
        (0, batch.decodes, 1, 1, 1024),
        (batch.decodes, prefills, batch.longest_chunk, 8, 256),
    ):
        if sequences:
            _convolve[(triton.cdiv(new, rows) * triton.cdiv(channels, columns), sequences)](
                x, x.stride(0), weight, states, out, batch.starts, batch.states, first,
                channels, kept, triton.next_power_of_2(kept), rows, columns,
            )  # fmt: skip
    return out
