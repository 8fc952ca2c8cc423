"""Attention for prompts. Four warps fetch the pages, and two groups of four each take half of a tile's rows.

The groups take turns at the tensor cores, so that one's softmax runs beside the other's products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from afmesh.kernels.triton.chaining import chained, follow
from afmesh.kernels.triton.contexts import Lists, Sizes, Work, find_work
from afmesh.kernels.triton.hopper import pipes, softmax
from afmesh.kernels.triton.hopper.pipes import Pipe


@gluon.jit
def _fetch(
    keys: Pipe, values: Pipe, key_rows: gl.tensor, more_rows: gl.tensor, value_rows: gl.tensor, work: Work,
    S: Sizes,
) -> None:  # fmt: skip
    slots = softmax.slots_of(work, 0, S)
    for tile in range(softmax.tiles_of(work, S)):
        next_slots = softmax.slots_of(work, tile + 1, S)
        pipes.begin_writing(keys, tile)
        pipes.copy_rows(pipes.buffer(keys, 0, tile), key_rows, slots, S.stride)
        if S.more:
            pipes.copy_rows(pipes.buffer(keys, 1, tile), more_rows, slots, S.more_stride)
        pipes.end_copies(keys, tile)
        pipes.begin_writing(values, tile)
        pipes.copy_rows(pipes.buffer(values, 0, tile), value_rows, slots, S.stride)
        pipes.end_copies(values, tile)
        slots = next_slots
    pipes.drain()


@gluon.jit
def _compute(
    keys: Pipe, values: Pipe, turns: gl.shared_memory_descriptor, q: gl.tensor, q_stride: gl.tensor, out: gl.tensor,
    sinks: gl.tensor, scale: gl.tensor, work: Work, S: Sizes, HALF: gl.constexpr,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = q.dtype.element_ty
    first, tiles, acc = work.first + HALF * softmax.ROWS, softmax.tiles_of(work, S), softmax.zeros(S.value_dim)
    queries = softmax.place_queries(q, q_stride, work, first, keys, len(keys.buffers), S)
    row = softmax.rows_from(first, S.columns)
    peak, total = softmax.start(sinks, work, row, S)
    pipes.begin_reading(keys, 0, COPIED=True)
    scores = warpgroup_mma_wait(0, [softmax.start_scores(queries, keys, 0, S)])
    pipes.end_reading(keys, 0)
    odds, _, peak, total = softmax.advance(softmax.hide_unseen(scores, work, row, 0, S), scale, peak, total)
    narrow = softmax.as_operand(odds, acc, DTYPE)

    # Tiles that every row sees whole need no mask. Each turn scores one tile, and weighs the values of the one before.
    bounds = 1, 1 if S.window else gl.maximum((work.before + work.first // S.group + 1) // S.columns, 1), tiles
    for masked in gl.static_range(1 if S.window else 0, 2):
        for tile in range(bounds[masked], bounds[masked + 1]):
            pipes.begin_reading(keys, tile, COPIED=True)
            pipes.begin_reading(values, tile - 1, COPIED=True)
            mbarrier.wait(turns.index(HALF), (tile + HALF) & 1)
            pending = softmax.start_scores(queries, keys, tile, S)
            weighed = warpgroup_mma(narrow, pipes.buffer(values, 0, tile - 1), acc, is_async=True)
            mbarrier.arrive(turns.index(1 - HALF))
            scores = warpgroup_mma_wait(1, [pending])
            pipes.end_reading(keys, tile)
            acc, narrow = warpgroup_mma_wait(0, [weighed, narrow])
            pipes.end_reading(values, tile - 1)
            if masked:
                scores = softmax.hide_unseen(scores, work, row, tile, S)
            odds, decay, peak, total = softmax.advance(scores, scale, peak, total)
            acc, narrow = softmax.scaled(acc, decay), softmax.as_operand(odds, acc, DTYPE)

    pipes.begin_reading(values, tiles - 1, COPIED=True)
    acc = warpgroup_mma(narrow, pipes.buffer(values, 0, tiles - 1), acc)
    softmax.write(softmax.scaled(acc, 1 / total), out, work, first, 1, S)


@chained
@gluon.jit(do_not_specialize=["spans", "splits", "kv_heads"])
def attend(
    q: gl.tensor, q_stride: int, keys: gl.tensor, values: gl.tensor, more_keys: gl.tensor, head_stride: gl.int64,
    out: gl.tensor, log_sums: gl.tensor, lists: Lists, sinks: gl.tensor, scale: float,
    spans: int, splits: int, kv_heads: int, S: Sizes,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = q.dtype.element_ty
    follow()
    work = find_work(lists, spans, splits, kv_heads, S)
    if work.rows == 0:
        return
    held = (pipes.room(DTYPE, [2, S.columns, S.dim]),)
    if S.more:
        held = held[0], pipes.room(DTYPE, [2, S.columns, S.more])
    k, v = pipes.pipe(held, 128, 2), pipes.pipe((pipes.room(DTYPE, [2, S.columns, S.value_dim]),), 128, 2)
    turns, own_head = pipes.barriers(2, 1), work.kv_head.to(gl.int64) * head_stride
    gl.warp_specialize(
        [
            (_compute, (k, v, turns, q, q_stride, out, sinks, scale, work, S, 0)),
            (_compute, (k, v, turns, q, q_stride, out, sinks, scale, work, S, 1)),
            (_fetch, (k, v, keys + own_head, more_keys, values + own_head, work, S)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 56],
    )
