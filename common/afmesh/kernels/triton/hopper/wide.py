"""Attention for 64 heads at once over one wide KV head, as with latents, where even decode needs the tensor cores.

The sums do not fit in the registers of four warps. So one group of four scores each tile and sums the left half of the
values' columns, and passes its odds to a second, which sums the right half. A third fetches the pages.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from afmesh.kernels.triton.chaining import chained, follow
from afmesh.kernels.triton.contexts import Lists, Sizes, Work, find_work
from afmesh.kernels.triton.hopper import pipes, softmax
from afmesh.kernels.triton.hopper.pipes import Pipe


@gluon.jit
def _fetch(pages: Pipe, sources: gl.tuple, work: Work, S: Sizes) -> None:
    NARROW: gl.constexpr = sources[0].dtype.element_ty.is_fp8()
    slots, next_slots = softmax.slots_of(work, 0, S), softmax.slots_of(work, 1, S)
    for tile in range(softmax.tiles_of(work, S)):
        later_slots = softmax.slots_of(work, tile + 2, S)
        if NARROW:  # it is widened on its way, so it passes through registers
            rows = ()
            for part in gl.static_range(len(sources)):
                own = pipes.addresses(sources[part], slots.to(gl.int64) * S.stride, pages.buffers[part].shape[2])
                rows += (gl.load(own, (slots >= 0)[:, None], 0.0),)
            _prefetch(pages, sources, next_slots, S)
            pipes.begin_writing(pages, tile)
            for part in gl.static_range(len(sources)):
                pipes.buffer(pages, part, tile).store(rows[part].to(gl.float16))
            pipes.end_writing(pages, tile)
        else:
            pipes.begin_writing(pages, tile)
            for part in gl.static_range(len(sources)):
                pipes.copy_rows(pipes.buffer(pages, part, tile), sources[part], slots, S.stride)
            pipes.end_copies(pages, tile)
        slots, next_slots = next_slots, later_slots
    pipes.drain()


@gluon.jit
def _prefetch(pages: Pipe, sources: gl.tuple, slots: gl.tensor, S: Sizes) -> None:
    """To the L2 cache, since registers hold only one tile. Each row is touched in eight places."""
    each = gl.arange(0, 8, gl.SliceLayout(0, gl.BlockedLayout([1, 1], [4, 8], [gl.num_warps(), 1], [1, 0])))
    rows = gl.convert_layout(gl.maximum(slots, 0), gl.SliceLayout(1, each.type.layout.parent)).to(gl.int64) * S.stride
    for part in gl.static_range(len(sources)):
        own = (sources[part] + rows)[:, None] + (each * (pages.buffers[part].shape[2] // 8))[None, :]
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [own], gl.int32, False, 1)


@gluon.jit
def _left(
    pages: Pipe, passed: Pipe, q: gl.tensor, q_stride: gl.tensor, out: gl.tensor, log_sums: gl.tensor,
    sinks: gl.tensor, scale: gl.tensor, splits: gl.tensor, work: Work, S: Sizes,
    COPIED: gl.constexpr,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = pages.buffers[0].dtype
    tiles, acc = gl.maximum(softmax.tiles_of(work, S), 0), softmax.zeros(S.value_dim // 2)
    queries = softmax.place_queries(q, q_stride, work, work.first, pages, 3 if S.more else 1, S)
    row = softmax.rows_from(work.first, S.columns)
    peak, total = softmax.start(sinks, work, row, S)
    for tile in range(tiles):
        pipes.begin_reading(pages, tile, COPIED)
        scores = warpgroup_mma_wait(0, [softmax.start_scores(queries, pages, tile, S)])
        odds, decay, peak, total = softmax.advance(softmax.hide_unseen(scores, work, row, tile, S), scale, peak, total)
        acc, narrow = softmax.scaled(acc, decay), softmax.as_operand(odds, acc, DTYPE)
        weighed = warpgroup_mma(narrow, pipes.buffer(pages, 0 if S.more else 1, tile), acc, is_async=True)
        pipes.begin_writing(passed, tile)
        pipes.buffer(passed, 0, tile).store(odds.to(DTYPE))
        pipes.buffer(passed, 1, tile).store(decay)
        pipes.end_writing(passed, tile)
        acc, narrow = warpgroup_mma_wait(0, [weighed, narrow])
        pipes.end_reading(pages, tile)

    total = gl.maximum(total, 1e-30)  # a split past the end of a short context saw nothing
    pipes.begin_writing(passed, tiles)
    pipes.buffer(passed, 1, tiles).store(1 / total)
    pipes.end_writing(passed, tiles)
    softmax.write(softmax.scaled(acc, 1 / total), out, work, work.first, splits, S)
    if log_sums is not None:
        gl.store(log_sums + softmax.targets(work, row, splits, S), peak + gl.log2(total), row < work.rows)


@gluon.jit
def _right(pages: Pipe, passed: Pipe, out: gl.tensor, splits: gl.tensor, work: Work, S: Sizes) -> None:
    EACH_ROW: gl.constexpr = gl.SliceLayout(1, pipes.products_layout(S.value_dim // 2))
    tiles, acc = gl.maximum(softmax.tiles_of(work, S), 0), softmax.zeros(S.value_dim // 2)
    for tile in range(tiles):
        pipes.begin_reading(passed, tile, COPIED=False)
        acc = softmax.scaled(acc, pipes.buffer(passed, 1, tile).load(EACH_ROW))
        acc = warpgroup_mma(pipes.buffer(passed, 0, tile), pipes.buffer(pages, 1 if S.more else 2, tile), acc)
        pipes.end_reading(pages, tile)
        pipes.end_reading(passed, tile)
    pipes.begin_reading(passed, tiles, COPIED=False)
    acc = softmax.scaled(acc, pipes.buffer(passed, 1, tiles).load(EACH_ROW))
    softmax.write(acc, out + S.value_dim // 2, work, work.first, splits, S)


@chained
@gluon.jit(do_not_specialize=["spans", "splits", "kv_heads"])
def attend(
    q: gl.tensor, q_stride: int, keys: gl.tensor, values: gl.tensor, more_keys: gl.tensor, head_stride: gl.int64,
    out: gl.tensor, log_sums: gl.tensor, lists: Lists, sinks: gl.tensor, scale: float,
    spans: int, splits: int, kv_heads: int, S: Sizes,
) -> None:  # fmt: skip
    NARROW: gl.constexpr = keys.dtype.element_ty.is_fp8()
    DTYPE: gl.constexpr = gl.float16 if NARROW else q.dtype.element_ty
    HALF: gl.constexpr = S.value_dim // 2
    follow()
    work = find_work(lists, spans, splits, kv_heads, S)
    if work.rows == 0:
        return
    own_head = work.kv_head.to(gl.int64) * head_stride
    left, right = pipes.room(DTYPE, [2, S.columns, HALF]), pipes.room(DTYPE, [2, S.columns, HALF])
    if S.more:
        sources, held = (keys, keys + HALF, more_keys), (left, right, pipes.room(DTYPE, [2, S.columns, S.more]))
    else:
        sources = keys + own_head, values + own_head, values + own_head + HALF
        held = pipes.room(DTYPE, [2, S.columns, S.dim]), left, right
    pages = pipes.pipe(held, 1 if NARROW else 128, 2)
    factors = gl.allocate_shared_memory(gl.float32, [1, softmax.ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    passed = pipes.pipe((pipes.room(DTYPE, [1, softmax.ROWS, S.columns]), factors), 1, 1)
    gl.warp_specialize(
        [
            (_left, (pages, passed, q, q_stride, out, log_sums, sinks, scale, splits, work, S, not NARROW)),
            (_right, (pages, passed, out, splits, work, S)),
            (_fetch, (pages, sources, work, S)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[160, 128],
    )
