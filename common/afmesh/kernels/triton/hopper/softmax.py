"""What Hopper's attention kernels share. A group of four warps has 64 rows, from `first` on."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from afmesh.kernels.triton.contexts import LOG2_E, Sizes, Work
from afmesh.kernels.triton.hopper import pipes
from afmesh.kernels.triton.hopper.pipes import products_layout

ROWS = gl.constexpr(64)


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros((ROWS, COLUMNS), gl.float32, products_layout(COLUMNS))


@gluon.jit
def tiles_of(work: Work, S: Sizes) -> gl.tensor:
    return gl.cdiv(work.end - work.begin, S.columns)


@gluon.jit
def slots_of(work: Work, tile: gl.tensor, S: Sizes) -> gl.tensor:
    """Negative past the end."""
    at = work.begin + tile * S.columns + gl.arange(0, S.columns, gl.SliceLayout(1, pipes.rows_layout(gl.num_warps())))
    return gl.load(work.pages + at // S.page, at < work.end, -1) * S.page + at % S.page


@gluon.jit
def _place(
    q: gl.tensor, offsets: gl.tensor, wanted: gl.tensor, DTYPE: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.shared_memory_descriptor:
    own = pipes.room(DTYPE, [ROWS, COLUMNS])
    own.store(gl.load(pipes.addresses(q, offsets, COLUMNS), wanted[:, None], 0.0).to(DTYPE))
    return own


@gluon.jit
def place_queries(
    q: gl.tensor, q_stride: gl.tensor, work: Work, first: gl.tensor, keys: pipes.Pipe, PARTS: gl.constexpr,
    S: Sizes,
) -> gl.tuple:  # fmt: skip
    """In shared memory, cut like the keys, which are the pipe's first parts."""
    row = first + gl.arange(0, ROWS, gl.SliceLayout(1, pipes.rows_layout(4)))
    head = work.kv_head * S.group + row % S.group
    offsets, placed = (work.start + row // S.group).to(gl.int64) * q_stride + head * (S.dim + S.more), ()
    for part in gl.static_range(PARTS):
        placed += (_place(q, offsets, row < work.rows, keys.buffers[part].dtype, keys.buffers[part].shape[2]),)
        q += keys.buffers[part].shape[2]
    fence_async_shared()
    return placed


@gluon.jit
def start_scores(queries: gl.tuple, keys: pipes.Pipe, tile: gl.tensor, S: Sizes) -> gl.tensor:
    scores = zeros(S.columns)
    for part in gl.static_range(len(queries)):
        own = pipes.buffer(keys, part, tile).permute((1, 0))
        scores = warpgroup_mma(queries[part], own, scores, use_acc=part > 0, is_async=True)
    return scores


@gluon.jit
def rows_from(first: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return first + gl.arange(0, ROWS, gl.SliceLayout(1, products_layout(COLUMNS)))


@gluon.jit
def start(sinks: gl.tensor, work: Work, row: gl.tensor, S: Sizes) -> tuple[gl.tensor, gl.tensor]:
    """Each row's largest score and its sum of odds, before it has seen any token."""
    peak, total = gl.full_like(row, -1e30, dtype=gl.float32), gl.full_like(row, 0.0, dtype=gl.float32)
    if sinks is not None:
        peak = gl.where(work.split == 0, gl.load(sinks + work.kv_head * S.group + row % S.group) * LOG2_E, peak)
        total = gl.where(work.split == 0, 1.0, total)
    return peak, total


@gluon.jit
def hide_unseen(scores: gl.tensor, work: Work, row: gl.tensor, tile: gl.tensor, S: Sizes) -> gl.tensor:
    at = gl.arange(0, S.columns, gl.SliceLayout(0, scores.type.layout))[None, :]
    own = (work.before + row // S.group - work.begin - tile * S.columns)[:, None]
    return gl.where((at <= own) & (at > own - S.window) if S.window else at <= own, scores, -float("inf"))


@gluon.jit
def advance(scores: gl.tensor, scale: gl.tensor, peak: gl.tensor, total: gl.tensor) -> tuple[gl.tensor, ...]:
    """The odds, the factor for what each row has summed so far, and its new peak and total."""
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    odds, decay = gl.exp2(scores * scale - new_peak[:, None]), gl.exp2(peak - new_peak)
    return odds, decay, new_peak, total * decay + gl.sum(odds, 1)


@gluon.jit
def as_operand(odds: gl.tensor, acc: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(odds.to(dtype), gl.DotOperandLayout(0, acc.type.layout, 2))


@gluon.jit
def scaled(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def targets(work: Work, row: gl.tensor, splits: gl.tensor, S: Sizes) -> gl.tensor:
    head = (work.start + row // S.group).to(gl.int64) * S.heads + work.kv_head * S.group + row % S.group
    return head * splits + work.split


@gluon.jit
def write(
    acc: gl.tensor, out: gl.tensor, work: Work, first: gl.tensor, splits: gl.tensor,
    S: Sizes,
) -> None:  # fmt: skip
    row = rows_from(first, acc.shape[1])
    own = pipes.addresses(out, targets(work, row, splits, S) * S.value_dim, acc.shape[1])
    gl.store(own, acc.to(out.dtype.element_ty), (row < work.rows)[:, None])
