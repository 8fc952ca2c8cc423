"""Buffers in shared memory that some warps of a program fill, and others read, in turn."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # its name in Triton 3.6


class Pipe(NamedTuple):
    """Turn t uses stage t % stages."""

    buffers: gl.tuple  # each [stages, ...]
    filled: gl.shared_memory_descriptor  # a barrier for each stage
    emptied: gl.shared_memory_descriptor


@gluon.constexpr_function
def rows_layout(warps: int) -> gl.BlockedLayout:
    """For global memory. A thread has few rows, as each costs it an address."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def products_layout(columns: int) -> gl.NVMMADistributedLayout:
    """Of the results of a group of four warps."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def room(dtype: gl.constexpr, shape: gl.constexpr) -> gl.shared_memory_descriptor:
    """For matrices that the tensor cores read."""
    return gl.allocate_shared_memory(dtype, shape, gl.NVMMASharedLayout(128, 16))


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    own = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(own.index(index), count=ARRIVALS)
    return own


@gluon.jit
def pipe(buffers: gl.tuple, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Pipe:
    """A group of warps counts once, but with `end_copies` each of its threads does."""
    return Pipe(buffers, barriers(buffers[0].shape[0], WRITERS), barriers(buffers[0].shape[0], READERS))


@gluon.jit
def _stage(own: Pipe, turn: gl.tensor) -> gl.tensor:
    return turn % own.filled.shape[0]


@gluon.jit
def buffer(own: Pipe, PART: gl.constexpr, turn: gl.tensor) -> gl.shared_memory_descriptor:
    return own.buffers[PART].index(_stage(own, turn))


@gluon.jit
def begin_writing(own: Pipe, turn: gl.tensor) -> None:
    # A new barrier counts as having ended a phase of parity one.
    mbarrier.wait(own.emptied.index(_stage(own, turn)), (turn // own.filled.shape[0] + 1) & 1)


@gluon.jit
def end_writing(own: Pipe, turn: gl.tensor) -> None:
    fence_async_shared()
    mbarrier.arrive(own.filled.index(_stage(own, turn)))


@gluon.jit
def end_copies(own: Pipe, turn: gl.tensor) -> None:
    """Does not wait: the stage counts as filled once they have arrived."""
    async_copy.mbarrier_arrive(own.filled.index(_stage(own, turn)), increment_count=False)


@gluon.jit
def drain() -> None:
    """No warp may end before its copies have."""
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def begin_reading(own: Pipe, turn: gl.tensor, COPIED: gl.constexpr) -> None:
    """Copies need their fence here, since their writer does not wait for them."""
    mbarrier.wait(own.filled.index(_stage(own, turn)), (turn // own.filled.shape[0]) & 1)
    if COPIED:
        fence_async_shared()


@gluon.jit
def end_reading(own: Pipe, turn: gl.tensor) -> None:
    mbarrier.arrive(own.emptied.index(_stage(own, turn)))


@gluon.jit
def addresses(source: gl.tensor, offsets: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, offsets.type.layout.parent))
    return (source + offsets)[:, None] + column[None, :]


@gluon.jit
def copy_rows(into: gl.shared_memory_descriptor, source: gl.tensor, rows: gl.tensor, STRIDE: gl.constexpr) -> None:
    """Starts to. A negative row gives zeros."""
    copy(into, addresses(source, rows.to(gl.int64) * STRIDE, into.shape[1]), (rows >= 0)[:, None])
