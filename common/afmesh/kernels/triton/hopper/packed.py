"""The grouped kernel for 4-bit experts.

At the speed of memory a processor has under four instructions for each value, so the loop does little but widen. It
widens one chunk while the tensor cores have the one before.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from afmesh.kernels.triton import strips
from afmesh.kernels.triton.activation import activated
from afmesh.kernels.triton.chaining import chained, lead
from afmesh.kernels.triton.grouping import find_tile, spare_of
from afmesh.kernels.triton.hopper import streams
from afmesh.kernels.triton.hopper.pipes import products_layout
from afmesh.kernels.triton.hopper.streams import Stream, copying

_STRIP, _CHUNK = gl.constexpr(strips.STRIP), gl.constexpr(strips.CHUNK)


@gluon.constexpr_function
def _step(rows: int) -> int:
    """Between the heights that a tile of so many tokens is compiled for."""
    return 8 if rows <= 16 else 16 if rows <= 64 else 32


@gluon.constexpr_function
def _powers(height: int) -> tuple[int, ...]:
    """That add up to it. Each has a product of its own."""
    return tuple(1 << bit for bit in range(8, 2, -1) if height >> bit & 1)


@gluon.jit
def _strip(lane: gl.tensor, expert: gl.tensor, column: gl.tensor, N: gl.constexpr, HALVES: gl.constexpr) -> gl.tensor:
    """Of each of a tile's strips. Those of gate and of up take turns, so a thread holds both of what it activates."""
    STRIPS: gl.constexpr = N // HALVES // _STRIP
    own = gl.minimum((column // _STRIP + lane) // HALVES, STRIPS - 1) + lane % HALVES * STRIPS
    return own + expert.to(gl.int64) * (N // _STRIP)


@gluon.jit
def _stream(
    source: gl.tensor, expert: gl.tensor, column: gl.tensor, N: gl.constexpr, HALVES: gl.constexpr,
    K: gl.constexpr, SPAN: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, STAGES: gl.constexpr,
) -> Stream:  # fmt: skip
    """Of a tile's entries, each of which is for SPAN columns of one row."""
    STRETCH: gl.constexpr = max(BLOCK_K // SPAN, 1) * _STRIP
    LENGTH: gl.constexpr = ((K + _CHUNK - 1) // _CHUNK * _CHUNK + SPAN - 1) // SPAN * _STRIP
    LAYOUT: gl.constexpr = copying(BLOCK_N // _STRIP, STRETCH, source.dtype.element_ty.primitive_bitwidth, 4)
    own = _strip(gl.arange(0, BLOCK_N // _STRIP, gl.SliceLayout(1, LAYOUT)), expert, column, N, HALVES)
    return streams.of_strips(source, own, LENGTH, STAGES, STRETCH, max(SPAN // BLOCK_K, 1))


@gluon.jit
def _zeros(ROWS: gl.constexpr, TOKENS: gl.constexpr) -> gl.tensor:
    return gl.zeros((ROWS, TOKENS), gl.float32, products_layout(TOKENS))


@gluon.jit
def _operand(weights: gl.tensor, acc: gl.tensor) -> gl.tensor:
    return gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)


@gluon.jit
def _multiply(matrix: gl.tuple, inputs: gl.tuple, K: gl.constexpr) -> gl.tuple:
    """[rows, tokens] for each of the inputs. The matrix's first stages are already on their way."""
    DTYPE: gl.constexpr = inputs[0][0].dtype
    STAGES: gl.constexpr = inputs[0][0].shape[0]
    DEPTH: gl.constexpr = inputs[0][0].shape[2]
    ROWS: gl.constexpr = matrix[0][0].shape[1] * _STRIP
    for early in gl.static_range(STAGES - 1):
        streams.fetch(inputs, early, early)
        async_copy.commit_group()
    sums, stage, free = (), gl.to_tensor(0), gl.to_tensor(STAGES - 1)
    for each in gl.static_range(len(inputs)):
        sums += (_zeros(ROWS, inputs[each][0].shape[1]),)
    in_use = gl.zeros((ROWS, _CHUNK), DTYPE, gl.DotOperandLayout(0, products_layout(inputs[0][0].shape[1]), 2))
    for turn in range(STAGES - 1, STAGES - 1 + (K + DEPTH - 1) // DEPTH):
        async_copy.wait_group(STAGES - 2)
        fence_async_shared()
        for chunk in gl.static_range(DEPTH // _CHUNK):
            weights, pending = streams.chunk_of(matrix, stage, chunk, DEPTH // _CHUNK, DTYPE), ()
            weights = gl.convert_layout(weights, in_use.type.layout, assert_trivial=True)
            for each in gl.static_range(len(inputs)):
                x = inputs[each][0].index(stage).slice(chunk * _CHUNK, _CHUNK, 1).permute((1, 0))
                pending += (warpgroup_mma(_operand(weights, sums[each]), x, sums[each], is_async=True),)
            sums, in_use = warpgroup_mma_wait(len(inputs), pending + (in_use,))[: len(inputs)], weights  # noqa: RUF005
            if chunk == 0:  # only now have the last turn's products done with its stage
                streams.fetch(matrix + inputs, turn, free)
                async_copy.commit_group()
        free, stage = stage, gl.where(stage == STAGES - 1, 0, stage + 1)
    sums = warpgroup_mma_wait(0, sums + (in_use,))  # noqa: RUF005
    async_copy.wait_group(0)
    return sums


@gluon.jit
def _store(
    acc: gl.tensor, factor: gl.tensor, bias: gl.tensor, out: gl.tensor, pair_weights: gl.tensor, listed: gl.tensor,
    rows: gl.tensor, first_column: gl.tensor, WIDTH: gl.constexpr, ACTIVATION: gl.tuple,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = out.dtype.element_ty
    HEIGHT: gl.constexpr = acc.shape[1]
    acc *= gl.convert_layout(factor, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]
    if bias is not None:
        acc += gl.convert_layout(bias, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]
    if pair_weights is None:
        gate, up = gl.split(acc.reshape(acc.shape[0] // (2 * _STRIP), 2, _STRIP, HEIGHT).permute(0, 2, 3, 1))
        acc = activated(gate, up, *ACTIVATION).reshape(acc.shape[0] // 2, HEIGHT)
    COLUMNS: gl.constexpr = acc.shape[0]
    LAYOUT: gl.constexpr = copying(HEIGHT, COLUMNS, 16, 4)
    row = gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))[:, None]
    column = first_column + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    pair = gl.load(listed + row, row < rows, 0).to(gl.int64)
    turned = gl.allocate_shared_memory(DTYPE, [HEIGHT, COLUMNS], gl.NVMMASharedLayout(min(2 * COLUMNS, 128), 16))
    turned.store(acc.to(DTYPE).permute(1, 0))
    result = turned.load(LAYOUT)
    if pair_weights is not None:  # here a thread has a few tokens, and in a product's layout a quarter of them
        result = (result.to(gl.float32) * gl.load(pair_weights + pair)).to(DTYPE)
    gl.store(out + pair * WIDTH + column, result, (row < rows) & (column < WIDTH))


@gluon.jit
def _project_rows(
    x: gl.tensor, matrix: gl.tuple, factor: gl.tensor, bias: gl.tensor, out: gl.tensor, pair_weights: gl.tensor,
    listed: gl.tensor, rows: gl.tensor, column: gl.tensor, HEIGHT: gl.constexpr, PAIRS_A_ROW: gl.constexpr,
    WIDTH: gl.constexpr, K: gl.constexpr, ACTIVATION: gl.tuple,
) -> None:  # fmt: skip
    STAGES: gl.constexpr = matrix[0][0].shape[0]
    DEPTH: gl.constexpr = matrix[0][0].shape[2]
    HEIGHTS: gl.constexpr = _powers(HEIGHT)
    inputs = ()
    for each in gl.static_range(len(HEIGHTS)):
        first = HEIGHT & -2 * HEIGHTS[each]
        inputs += (streams.of_tokens(x, listed + first, rows - first, PAIRS_A_ROW, K, STAGES, HEIGHTS[each], DEPTH),)
    sums = _multiply(matrix, inputs, K)
    for each in gl.static_range(len(HEIGHTS)):
        first = HEIGHT & -2 * HEIGHTS[each]
        _store(sums[each], factor, bias, out, pair_weights, listed + first, rows - first, column, WIDTH, ACTIVATION)


@chained
@gluon.jit(do_not_specialize=["tokens"])
def project(
    x: gl.tensor, words: gl.tensor, scales: gl.tensor, zeros: gl.tensor, factors: gl.tensor, bias: gl.tensor,
    out: gl.tensor, pair_weights: gl.tensor, lists: gl.tensor, counts: gl.tensor, tokens: int,
    EXPERTS: gl.constexpr, PAIRS_A_ROW: gl.constexpr, N: gl.constexpr, K: gl.constexpr, GROUP: gl.constexpr,
    RUN: gl.constexpr, BLOCK_E: gl.constexpr, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr,
    SLOPE: gl.constexpr, CUBIC: gl.constexpr, LIMIT: gl.constexpr, SHIFT: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """Down's first weights are fetched while gate and up, which have waited for the counts, still run."""
    gl.static_assert(RUN == 2)
    HALVES: gl.constexpr = 2 if pair_weights is None else 1
    SPARE: gl.constexpr = spare_of(BLOCK_M)
    STEP: gl.constexpr = _step(BLOCK_M)
    if pair_weights is None:
        lead()
    every = gl.arange(0, BLOCK_E, gl.BlockedLayout([max(BLOCK_E // 32, 1)], [32], [4], [0]))
    expert, column, row, rows, _ = find_tile(counts, every, EXPERTS, N, BLOCK_M - SPARE, BLOCK_N, SPARE, EARLY=True)
    if expert >= EXPERTS:
        lead()
        return
    matrix = (
        _stream(words, expert, column, N, HALVES, K, 8, BLOCK_N, BLOCK_K, STAGES),
        _stream(scales, expert, column, N, HALVES, K, GROUP, BLOCK_N, BLOCK_K, STAGES),
    )
    if zeros is not None:
        matrix += (_stream(zeros, expert, column, N, HALVES, K, GROUP, BLOCK_N, BLOCK_K, STAGES),)
    for early in gl.static_range(STAGES - 1):
        streams.fetch(matrix, early, early)
    lane = gl.arange(0, BLOCK_N, gl.SliceLayout(1, products_layout(8)))
    own = _strip(lane // _STRIP, expert, column, N, HALVES) * _STRIP + lane % _STRIP
    factor = gl.load(factors + own)
    shift = None if bias is None else gl.load(bias + own)
    if pair_weights is not None:
        lead()
    listed, rows = lists + expert * tokens + row, gl.where(rows > BLOCK_M, BLOCK_M - SPARE, rows)
    first_column = gl.multiple_of(column // HALVES, BLOCK_N // HALVES)
    for height in gl.static_range(STEP, BLOCK_M + 1, STEP):
        if (rows > height - STEP) & (rows <= height):
            _project_rows(
                x, matrix, factor, shift, out, pair_weights, listed, rows, first_column, height, PAIRS_A_ROW,
                N // HALVES, K, (SLOPE, CUBIC, LIMIT, SHIFT),
            )  # fmt: skip
