"""Moves rows between tensors and links' slots, and signals to the loop.

Slots are named by address, since they may lie in another process's GPU memory or in pinned host memory. The addresses
sit in tables on the device, so no graph depends on a link. spec.rows has the layout of a row and of the signals.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from afmesh.kernels.triton import tiles
from afmesh.kernels.triton.chaining import chained, follow
from afmesh.kernels.triton.experts import add_choices
from afmesh.kernels.triton.fp8 import FP8_BLOCK, round_blocks
from afmesh.kernels.types import Routed
from afmesh.spec.placement import TURNS, Placement
from afmesh.spec.rows import ANSWERED, BELLS, STEP_SHIFT, RowFormat

_BLOCK = 1024
_SENDING_PROGRAMS = 256  # enough to fill a GPU. Each further one waits its turn at the counter
_ANSWERED, _BELLS, _STEP_SHIFT, _TURNS = map(tl.constexpr, (ANSWERED, BELLS, STEP_SHIFT, TURNS))
_BELLS_AT_ONCE = tl.constexpr(32)


@triton.jit
def pointer(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def _typed(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    return pointer(address, like.dtype.element_ty)


@triton.jit
def _fence(ON_GPU: tl.constexpr) -> None:
    """Makes earlier writes visible to the host and to other GPUs before any later one."""
    if ON_GPU:
        tl.inline_asm_elementwise("fence.acq_rel.sys; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


class Targets(NamedTuple):
    """The shards that share a layer, as one lane reaches them. The tensors may change between two replays."""

    holders: Tensor  # [rows, TURNS] int16: see Placement.holders
    width: Tensor  # [1] int32: how many shards there are
    slots: Tensor  # [room, 2] int64: the addresses of each one's frame and reply
    rows: Tensor  # [room, capacity] int32, for the kernels: each token's row in each frame, or -1
    counts: Tensor  # [1 + room] int32, zero between two frames: the programs that have ended, and each frame's rows
    signals: int  # the address of the lane's words
    slices: int  # the shards that hold each set of experts
    routed: int  # a token's choices besides the shared expert's pieces
    at_once: int  # the shards that are served side by side. Any width works, and up to this one is quickest


class Tables:
    """One lane's. Change them between two steps: each change returns once it has reached the device."""

    def __init__(self, placement: Placement, room: int, capacity: int, device: torch.device) -> None:
        self._fixed = placement.tp, placement.spec.top_k, placement.ep * placement.tp
        self._holders = torch.zeros(placement.holders.shape, dtype=torch.int16, device=device)
        self._width = torch.zeros(1, dtype=torch.int32, device=device)
        self._slots = torch.zeros((placement.pp, room, 2), dtype=torch.int64, device=device)
        self._rows = torch.zeros((room, capacity), dtype=torch.int32, device=device)
        self._counts = torch.zeros(1 + room, dtype=torch.int32, device=device)
        self.switch(placement)

    def targets(self, layer: int, stage: int, signals: int) -> Targets:
        own = self._holders[layer], self._width, self._slots[stage], self._rows, self._counts
        return Targets(*own, signals, *self._fixed)

    def point_at(self, stage: int, place: int, frame: int, reply: int) -> None:
        self._slots[stage, place].copy_(torch.tensor([frame, reply]))

    def switch(self, placement: Placement) -> None:
        self._holders.copy_(torch.from_numpy(placement.holders))
        self._width.copy_(torch.tensor([placement.ep * placement.tp], dtype=torch.int32))


@chained
@triton.jit(do_not_specialize=["signals", "tokens", "label"], do_not_specialize_on_alignment=["holders"])
def _send(
    hidden: tl.tensor, experts: tl.tensor, weights: tl.tensor, count: tl.tensor, step: tl.tensor,
    holders: tl.tensor, width: tl.tensor, slots: tl.tensor, rows: tl.tensor, counts: tl.tensor, signals: tl.tensor,
    tokens: int, label: int,
    SLICES: tl.constexpr, ROUTED: tl.constexpr, SHARED_AT: tl.constexpr, CAPACITY: tl.constexpr,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, EXPERTS_AT: tl.constexpr, ROW_BYTES: tl.constexpr,
    SCALES_AT: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK: tl.constexpr, ON_GPU: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    token = tl.program_id(0).to(tl.int64)
    # These loads come first, so that they wait for memory together.
    shards, real_tokens, number = tl.load(width), tl.load(count), tl.load(step)
    block, choice = tl.arange(0, BLOCK // FP8_BLOCK), tl.arange(0, BLOCK_K)
    column = block[:, None] * FP8_BLOCK + tl.arange(0, FP8_BLOCK)[None, :]
    values = tl.load(hidden + token * WIDTH + column, column < WIDTH, 0.0)
    chosen = tl.load(experts + token * TOP_K + choice, choice < TOP_K, -1)
    pair_weights = tl.load(weights + token * TOP_K + choice, choice < TOP_K)
    one_set, real = shards == SLICES, token < real_tokens
    holder = tl.zeros((BLOCK_K,), tl.int32)
    if not one_set:
        entry = chosen
        if TOP_K > ROUTED:
            entry = tl.where(choice < ROUTED, chosen, SHARED_AT + tl.load(experts + token * TOP_K))
        holder = tl.load(holders + entry * _TURNS + (token + number) % _TURNS, chosen >= 0, -1).to(tl.int32)
    if SCALES_AT:
        rounded, scales = round_blocks(values.to(tl.float32))

    for shard in range(tl.program_id(1), shards, tl.num_programs(1)):
        frame, own = tl.load(slots + 2 * shard), holder == shard // SLICES
        row = tl.where(real, token, -1).to(tl.int32)
        if real and not one_set:
            row = tl.full((), -1, tl.int32)
            if tl.max(own.to(tl.int32)) > 0:  # rows take their places in any order, which changes no result
                row = tl.atomic_add(counts + 1 + shard, 1, sem="relaxed")
        tl.store(rows + shard * CAPACITY + token, row)
        if row >= 0:
            address = frame + row.to(tl.int64) * ROW_BYTES
            if SCALES_AT:
                tl.store(_typed(address + SCALES_AT, weights) + block, scales, block * FP8_BLOCK < WIDTH)
                tl.store(pointer(address, rounded.dtype) + column, rounded, column < WIDTH)
            else:
                tl.store(_typed(address, hidden) + column, values, column < WIDTH)
            tl.store(_typed(address + EXPERTS_AT, experts) + choice, tl.where(own, chosen, -1), choice < TOP_K)
            tl.store(_typed(address + EXPERTS_AT, weights) + TOP_K + choice, pair_weights, choice < TOP_K)

    # The program that finishes last rings. A step that is all padding rings nothing, and answers itself.
    tl.debug_barrier()
    if tl.atomic_add(counts, 1, sem="acq_rel") == tokens * tl.num_programs(1) - 1:
        words, empty = signals.to(tl.int64).to(tl.pointer_type(tl.int64)), real_tokens == 0
        bell = (number.to(tl.int64) << _STEP_SHIFT) + label
        tl.store(counts, 0)
        tl.store(words + _ANSWERED, tl.where(empty, bell + 1, 0))
        _fence(ON_GPU)
        tl.debug_barrier()
        for first in range(0, tl.where(empty, 0, shards), _BELLS_AT_ONCE):
            each = first + tl.arange(0, _BELLS_AT_ONCE)
            counted = each < tl.where(one_set, 0, shards)
            sizes = tl.load(counts + 1 + each, counted, 0, volatile=True)
            tl.store(words + _BELLS + each, bell + tl.where(one_set, real_tokens, sizes), each < shards)
            tl.debug_barrier()
            tl.store(counts + 1 + each, 0, counted)


def send(routed: Routed, count: Tensor, step: Tensor, label: int, to: Targets, row: RowFormat) -> None:
    """Copies each of the first `count` tokens to the shards that take its choices, and rings. `label` lacks its step.

    A frame names only the choices that are its shard's to compute, since other shards may hold the same experts.
    """
    tokens = len(routed.hidden)
    _send[(tokens, min(to.at_once, triton.cdiv(_SENDING_PROGRAMS, tokens)))](
        *routed, count, step, *to[:6], tokens, label, *to[6:8], len(to.holders) // 2, to.rows.shape[1],
        row.width, row.top_k, row.experts_at, row.bytes, row.fp8 * row.scales_at, triton.next_power_of_2(row.top_k),
        max(triton.next_power_of_2(row.width), _BLOCK), step.is_cuda,
    )  # fmt: skip


@triton.jit
def _add_replies(
    total: tl.tensor, first: tl.tensor, shards: tl.tensor, slots: tl.tensor, rows: tl.tensor, out: tl.tensor,
    column: tl.tensor, AT_ONCE: tl.constexpr, CAPACITY: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    for offset in tl.static_range(AT_ONCE):
        shard = first + offset
        row = tl.load(rows + shard * CAPACITY).to(tl.int64)
        reply = _typed(tl.load(slots + 2 * shard + 1), out) + row * WIDTH
        total += tl.load(reply + column, column < tl.where((row >= 0) & (shard < shards), WIDTH, 0), 0.0).to(tl.float32)
    return total


@triton.jit
def _combine(
    width: tl.tensor, slots: tl.tensor, rows: tl.tensor, out: tl.tensor,
    AT_ONCE: tl.constexpr, CAPACITY: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Not `chained`, as what comes before it is the stream's wait for the replies."""
    follow()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    shards, total = tl.load(width), tl.zeros((BLOCK,), tl.float32)
    # Outside the loop, the first shards' addresses need not wait for the width.
    total = _add_replies(total, 0, shards, slots, rows + token, out, column, AT_ONCE, CAPACITY, WIDTH)
    for first in range(AT_ONCE, shards):
        total = _add_replies(total, first, shards, slots, rows + token, out, column, 1, CAPACITY, WIDTH)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


def combine(to: Targets, out: Tensor) -> Tensor:
    """Adds each token's replies, in the order of the shards. Padding gets zeros."""
    tokens, width = out.shape
    _combine[(tokens, triton.cdiv(width, _BLOCK))](
        to.width, to.slots, to.rows, out, to.at_once, to.rows.shape[1], width, _BLOCK
    )
    return out


@triton.jit
def _gather(
    table: tl.tensor, hidden: tl.tensor, experts: tl.tensor, weights: tl.tensor, targets: tl.tensor,
    places: tl.tensor, IDS: tl.constexpr, FRAMES: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr,
    EXPERTS_AT: tl.constexpr, ROW_BYTES: tl.constexpr, SCALES_AT: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    token = tl.program_id(0).to(tl.int64)
    frame = tl.arange(0, FRAMES)
    rows = tl.load(table + 3 * frame)
    frames = tl.load(table + 3 * frame + 1)
    replies = tl.load(table + 3 * frame + 2)
    row = token - (tl.cumsum(rows, 0) - rows)
    holds = (row >= 0) & (row < rows)
    address = tl.sum(tl.where(holds, frames + row * ROW_BYTES, 0))
    target = tl.sum(tl.where(holds, replies + row * WIDTH * (hidden.dtype.element_ty.primitive_bitwidth // 8), 0))
    real = tl.where(address != 0, 1, 0)

    block = (tl.program_id(1) * (BLOCK // FP8_BLOCK) + tl.arange(0, BLOCK // FP8_BLOCK))[:, None]
    column = block * FP8_BLOCK + tl.arange(0, FP8_BLOCK)[None, :]
    if SCALES_AT:
        values = tl.load(pointer(address, tl.float8e4nv) + column, column < real * WIDTH, 0.0).to(tl.float32)
        values *= tl.load(_typed(address + SCALES_AT, weights) + block, block * FP8_BLOCK < real * WIDTH, 0.0)
    else:
        values = tl.load(_typed(address, hidden) + column, column < real * WIDTH, 0.0)
    tl.store(hidden + token * WIDTH + column, values, column < WIDTH)
    if tl.program_id(1) == 0:
        choice = tl.arange(0, BLOCK_K)
        inside = choice < TOP_K
        chosen = tl.load(_typed(address + EXPERTS_AT, experts) + choice, choice < real * TOP_K, -1)
        pair_weights = tl.load(_typed(address + EXPERTS_AT, weights) + TOP_K + choice, choice < real * TOP_K, 0.0)
        local = tl.load(places + chosen, (chosen >= 0) & (chosen < IDS), -1)
        # The experts' kernels compute a token's expert once, so a choice that a peer repeats joins its first.
        same = local[:, None] == local[None, :]
        repeated = tl.max((same & (choice[None, :] < choice[:, None])).to(tl.int32), 1) > 0
        tl.store(experts + token * TOP_K + choice, tl.where(repeated, -1, local), inside)
        tl.store(weights + token * TOP_K + choice, tl.sum(tl.where(same, pair_weights[None, :], 0.0), 1), inside)
        tl.store(targets + token, target)


def gather(table: Tensor, places: Tensor, row: RowFormat, into: Routed, targets: Tensor) -> None:
    """Joins frames into one batch, with each expert's place in its stacks for its id. Spare rows get no expert.

    places: [ids] int32, or -1 for an expert that is not here.
    table: [frames, 3] each frame's rows, address and reply address; zero past the last frame.
    targets: [tokens] receives the address of each row's reply, or zero.
    """
    span, warps = tiles.row_span(len(targets), row.width)
    _gather[(len(targets), triton.cdiv(row.width, span))](
        table, *into, targets, places, len(places), len(table), row.width, row.top_k,
        row.experts_at, row.bytes, row.fp8 * row.scales_at, triton.next_power_of_2(row.top_k), span, num_warps=warps,
    )  # fmt: skip


@chained
@triton.jit
def _scatter(
    parts: tl.tensor, experts: tl.tensor, targets: tl.tensor,
    CHOICES: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    target = tl.load(targets + token)
    total = add_choices(parts, experts, token, column, CHOICES, TOP_K, WIDTH)
    tl.store(_typed(target, parts) + column, total, column < tl.where(target != 0, 1, 0) * WIDTH)


def scatter(parts: Tensor, experts: Tensor, targets: Tensor) -> None:
    """Like `sum_choices`, but writes each row into its sender's reply."""
    tokens, choices, width = parts.shape
    span, warps = tiles.row_span(tokens, width)
    _scatter[(tokens, triton.cdiv(width, span))](
        parts, experts, targets, choices, experts.shape[1], width, span, num_warps=warps
    )


@chained
@triton.jit(do_not_specialize=["done"])
def _answer(done: tl.tensor, ON_GPU: tl.constexpr) -> None:
    follow()
    _fence(ON_GPU)
    tl.store(done.to(tl.int64).to(tl.pointer_type(tl.int64)), 1)


def answer(done: int, on_gpu: bool) -> None:
    """Raises the word at that address, which tells the loop that the replies are complete."""
    _answer[(1,)](done, on_gpu, num_warps=1)
