"""Deals a batch's sequences out to programs. Their sizes stay on the device, so one graph serves any mix of them."""

import triton
import triton.language as tl

from afmesh.kernels.types import PagedBatch


def spans_of(batch: PagedBatch, rows_a_token: int, rows: int) -> int:
    """How many runs of `rows` cover the batch. The chunks of its prompts have at most `batch.prefills` more tiles."""
    spans: int = triton.cdiv(len(batch.slots) * rows_a_token, rows)
    return spans


@triton.jit
def find_decode(sequence: tl.tensor, starts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's token, and whether it has just that one."""
    start = tl.load(starts + sequence)
    return start, tl.load(starts + sequence + 1) - start == 1


@triton.jit
def find_chunk(
    work: tl.tensor, spans: tl.tensor, count: tl.tensor, owners: tl.tensor, starts: tl.tensor,
    ROWS_A_TOKEN: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A prompt's tile: its sequence, that one's first token and new tokens (zero for no tile), and its first row.

    The first `spans` programs each take the tile that begins in their run of rows, unless it is a sequence's first.
    The others take those. Later tiles see more of the context, so they start first.
    """
    row, last = (spans - 1 - work) * ROWS, tl.maximum(tl.load(count) - 1, 0)
    sequence = tl.load(owners + tl.where(row >= 0, row // ROWS_A_TOKEN, last)) - tl.maximum(work - spans, 0)
    start = tl.load(starts + tl.maximum(sequence, 0))
    new = tl.load(starts + tl.maximum(sequence, 0) + 1) - start
    first = tl.where(row >= 0, (row - start * ROWS_A_TOKEN + ROWS - 1) // ROWS * ROWS, 0)
    found = (sequence >= 0) & (new > 1) & (first < new * ROWS_A_TOKEN) & ((row < 0) | (first > 0))
    return tl.maximum(sequence, 0), start, tl.where(found, new, 0), first
