"""Every Triton kernel against its torch twin: on the GPU if there is one, and in Triton's interpreter otherwise."""

from dataclasses import replace
from itertools import accumulate, product

import pytest
import torch

from afmesh.kernels import fp8
from afmesh.kernels.rows import routed_buffers
from afmesh.kernels.triton import tiles
from afmesh.kernels.triton.gpu import Gpu
from afmesh.kernels.types import (
    NO_TOKEN,
    PAGE,
    PLAIN,
    Adjustments,
    ExpertForm,
    Gate,
    PagedBatch,
    Rotary,
    Routed,
    Sampling,
)
from afmesh.spec.model import SWIGLU, Activation, Gating
from afmesh.spec.rows import RowFormat
from support import paging
from support.twins import DEVICE, FP8_ERROR, ON_GPU, REFERENCE, TRITON, assert_close, ints, paged_batch, randn

gpu = pytest.mark.gpu


pytestmark = pytest.mark.usefixtures("true_rounding_to_fp8")


@pytest.mark.parametrize("width", [96, 2048])
def test_add_norm(dtype, width):
    x, residual, weight = randn(5, width, dtype=dtype), randn(5, width, dtype=dtype), randn(width, dtype=dtype)
    expected_residual = residual.float().clone()
    expected = REFERENCE.add_norm(x.float(), 0.3, expected_residual, weight.float(), 1e-5, randn(5, width))
    strided = randn(5, width + 32, dtype=dtype)[:, :width]
    assert_close(TRITON.add_norm(x, 0.3, residual, weight, 1e-5, strided), expected)
    assert_close(residual, expected_residual)


def test_norm_of_a_part_of_each_row(dtype):
    x, weight = randn(3, 208, dtype=dtype), randn(48, dtype=dtype)
    expected = x.float().clone()
    REFERENCE.norm(expected[:, 32:80], weight.float(), 1e-5)
    TRITON.norm(x[:, 32:80], weight, 1e-5)
    assert_close(x, expected)


def caches(shape, dtype, narrow):
    """An empty one for each side."""
    kinds = (fp8.DTYPE, fp8.DTYPE) if narrow else (dtype, torch.float32)
    return [torch.zeros(shape, device=DEVICE).to(kind) for kind in kinds]


@pytest.mark.parametrize("narrow", [False, True], ids=["", "fp8"])
@pytest.mark.parametrize(
    ("heads", "kinds", "kv_heads", "dim", "normed", "turned", "pairing"),
    [
        (6, 2, 2, 24, 0, 24, "halves"),
        (32, 2, 5, 128, 2, 128, "halves"),
        (6, 2, 2, 48, 2, 12, "halves"),
        (4, 2, 1, 48, 3, 12, "spread"),
        (9, 1, 1, 24, 0, 16, "neighbours"),
    ],
)
def test_rotate_and_store(dtype, heads, kinds, kv_heads, dim, normed, turned, pairing, narrow):
    batch, slots = paged_batch([(40, 1), (17, 1), (1, 1)], padding=1)
    qkv, rotary = randn(4, heads + kinds * kv_heads, dim, dtype=dtype), Rotary(randn(64, turned), pairing)
    qkv[0, -1, 0] = 1000 if narrow else 1  # past FP8's range
    norms, expected = randn(normed, dim, dtype=dtype) if normed else None, qkv.float().clone()
    cache, expected_cache = caches((kinds, kv_heads, slots, dim), dtype, narrow)
    for kernels, x, into in ((REFERENCE, expected, expected_cache), (TRITON, qkv, cache)):
        kernels.rotate_and_store(x[:, :heads], x[:, heads:], norms, 1e-6, rotary, into, batch)
    assert_close(qkv[:, :heads], expected[:, :heads])
    assert_close(cache, expected_cache.float())


@pytest.mark.parametrize(("interleaved", "narrow"), [(True, False), (False, False), (True, True)])
def test_rotate_and_store_latent(dtype, interleaved, narrow):
    batch, slots = paged_batch([(40, 1), (17, 1), (1, 1)], padding=1)
    q, latent, angles = randn(4, 18, 36, dtype=dtype), randn(4, 68, dtype=dtype), randn(64, 12)
    rotary = Rotary(angles, "neighbours" if interleaved else "halves")
    cache, expected_cache = caches((1, 1, slots, 52), dtype, narrow)
    out, expected = randn(4, 18, 52, dtype=dtype)[..., 40:], randn(4, 18, 12)
    wide = latent.float().clone()[:, 16:]
    REFERENCE.rotate_and_store_latent(q.float()[..., 24:], expected, wide, rotary, expected_cache, batch)
    TRITON.rotate_and_store_latent(q[..., 24:], out, latent[:, 16:], rotary, cache, batch)
    assert_close(out, expected)
    assert_close(cache, expected_cache.float())


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rank", "narrow", "sequences", "padding"),
    [
        (6, 2, 24, 0, False, [(70, 1), (1, 1), (16, 1)], 1),
        (6, 2, 24, 0, False, [(33, 1), (50, 20), (5, 5)], 0),
        (6, 2, 24, 0, False, [(33, 1), (9, 1), (2, 2), (50, 20), (11, 11), (64, 32), (5, 3)], 3),
        (11, 11, 16, 0, False, [(40, 35), (2, 2)], 1),
        (3, 1, 16, 0, False, [(130, 1), (50, 20)], 17),
        (2, 2, 16, 0, False, [(130, 1)], 0),
        (4, 1, 16, 0, False, [(3 + index, 1) for index in range(17)], 0),
        (3, 1, 16, 0, False, [(30 + index, 1) for index in range(7)], 0),
        (6, 2, 32, 0, True, [(33, 1), (50, 20)], 0),
        (6, 1, 52, 40, False, [(70, 1), (50, 20)], 0),
        (70, 1, 48, 32, True, [(40, 1), (3, 2)], 0),
        pytest.param(32, 4, 128, 0, False, [(1 + 61 * index, 1) for index in range(70)], 10, marks=gpu),
        pytest.param(32, 4, 128, 0, False, [(4000, 1), (2500, 700), (333, 333), (40, 2)], 3, marks=gpu),
        pytest.param(64, 1, 256, 0, True, [(1 + 5 * index, 1) for index in range(120)], 3, marks=gpu),
        pytest.param(9, 3, 64, 0, False, [(900, 1), (600, 300)], 0, marks=gpu),
        *(
            pytest.param(*shape, narrow, [(3000, 1), (7, 1), (600, 300)], 0, marks=gpu)
            for shape in ((64, 1, 256, 0), (16, 2, 512, 0), (128, 1, 576, 512))
            for narrow in (False, True)
        ),
    ],
)
def test_attend(dtype, heads, kv_heads, dim, rank, narrow, sequences, padding):
    dtype = torch.float16 if narrow and not ON_GPU else dtype  # for the interpreter to take the 16-bit path
    batch, slots = paged_batch(sequences, padding)
    q = randn(len(batch.slots), heads + 2, dim, dtype=dtype)[:, :heads]
    cache = randn(1 if rank else 2, kv_heads, slots, dim, dtype=dtype)
    paging.poison_unwritten(cache, batch)
    cache, count, scale = cache.to(fp8.DTYPE if narrow else dtype), int(batch.count), 2 * dim**-0.5
    expected = REFERENCE.attend(q.float().contiguous(), cache.float(), batch, scale, rank or dim)
    assert_close(TRITON.attend(q, cache, batch, scale, rank or dim)[:count], expected[:count])


@pytest.mark.parametrize(
    ("heads", "dim", "more", "value", "new", "length"),
    [(3, 24, 12, 40, 37, 70), (9, 16, 8, 16, 2, 2)]
    + [pytest.param(20, dim, 64, value, 700, 1500, marks=gpu) for dim, value in ((128, 128), (192, 256))],
)
def test_attend_expanded(dtype, heads, dim, more, value, new, length):
    q, expanded = randn(new, heads + 1, dim + more, dtype=dtype)[:, 1:], randn(heads, length, dim + value, dtype=dtype)
    rotary_keys, scale = randn(length, 32 + more, dtype=dtype)[:, 32:], 2 * dim**-0.5
    batch, actual = PagedBatch.of_prompt(new, length, DEVICE), randn(new, heads + 2, value, dtype=dtype)
    expected = actual.to(torch.float32, copy=True)
    REFERENCE.attend_expanded(q.float(), expanded.float(), rotary_keys.float(), batch, scale, expected[:, 1:-1])
    TRITON.attend_expanded(q, expanded, rotary_keys, batch, scale, actual[:, 1:-1])
    assert_close(actual[:, 1:-1], expected[:, 1:-1])
    assert actual[:, [0, -1]].float().equal(expected[:, [0, -1]])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "sinks", "sequences"),
    [
        (6, 2, 24, 20, True, [(70, 1), (1, 1), (20, 1), (21, 1), (90, 45), (9, 9)]),
        (2, 1, 16, 150, False, [(330, 1), (200, 2)]),
        (2, 1, 16, 0, True, [(130, 1), (40, 7)]),
        pytest.param(64, 8, 64, 128, True, [(1 + 37 * index, 1) for index in range(40)] + [(900, 700)], marks=gpu),
        pytest.param(16, 8, 256, 1024, False, [(3000, 1), (2500, 1300)], marks=gpu),
    ],
)
def test_attend_with_a_window_and_sinks(dtype, heads, kv_heads, dim, window, sinks, sequences):
    batch, slots = paged_batch(sequences)
    batch, sinks = replace(batch, window=window), 3 * randn(heads) if sinks else None
    q, cache = randn(len(batch.slots), heads, dim, dtype=dtype), randn(2, kv_heads, slots, dim, dtype=dtype)
    paging.poison_unwritten(cache, batch)
    expected = REFERENCE.attend(q.float(), cache.float(), batch, 2 * dim**-0.5, dim, sinks)
    assert_close(TRITON.attend(q, cache, batch, 2 * dim**-0.5, dim, sinks), expected)


def test_a_cache_whose_heads_lie_further_apart_than_32_bits_reach():
    """As when a model with few layers or KV heads has a whole GPU for its pool. Only the used pages are touched."""
    batch, slots = paged_batch([(20, 20)])
    cache = torch.empty((2, 1, 2**26 + PAGE, 32), dtype=fp8.DTYPE, device=DEVICE)
    qkv, angles = randn(20, 4, 32), Rotary(randn(64, 32))
    expected, expected_cache = qkv.clone(), caches((2, 1, slots, 32), torch.float32, True)[0]
    for kernels, x, into in ((REFERENCE, expected, expected_cache), (TRITON, qkv, cache)):
        kernels.rotate_and_store(x[:, :2], x[:, 2:], None, 1e-6, angles, into, batch)
    wanted = REFERENCE.attend(expected[:, :2].contiguous(), expected_cache.float(), batch, 0.2, 32)
    assert_close(TRITON.attend(qkv[:, :2], cache, batch, 0.2, 32), wanted, FP8_ERROR)


DEEPSEEK = Gating(sigmoid=True, groups=8, top_groups=4, group_top_k=2, renormalize=True, scale=2.5)


@pytest.mark.parametrize(
    ("experts", "top_k", "rule", "pieces", "shared_logit"),
    [
        (7, 3, Gating(), 0, False),
        (128, 8, Gating(renormalize=True), 0, False),
        (60, 4, Gating(), 4, True),
        (160, 6, Gating(groups=8, top_groups=3, scale=16.0), 2, False),
        (256, 8, DEEPSEEK, 1, False),
    ],
)
def test_gate(dtype, experts, top_k, rule, pieces, shared_logit):
    logits = (
        torch.stack([torch.randperm(experts + 1, device=DEVICE) - 128 for _ in range(6)]).div(32).to(dtype)
    )  # no ties
    bias = randn(experts, scale=0.2) - 1 if rule.sigmoid else None  # merits on both sides of zero
    gate = Gate(rule, experts, top_k, bias, shared_logit, randn(experts) if experts == 7 else None)
    actual, expected = (routed_buffers(RowFormat(16, top_k + pieces, "float32"), 6, DEVICE) for _ in range(2))
    REFERENCE.gate(logits, ints([4]), gate, expected)
    TRITON.gate(logits, ints([4]), gate, actual)
    assert actual.experts.tolist() == expected.experts.tolist()
    assert_close(actual.weights, expected.weights)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rule", [Gating(renormalize=True), DEEPSEEK])
def test_gate_chooses_distinct_experts_even_for_nan(rule):
    routed = routed_buffers(RowFormat(16, 3, "float32"), 2, DEVICE)
    logits = ints([[0x7FFFFFFF], [-1]]).view(torch.float32).repeat(1, 24)
    TRITON.gate(logits, ints([2]), Gate(rule, 24, 3), routed)
    assert [len(set(chosen) & set(range(24))) for chosen in routed.experts.tolist()] == [3, 3]


CLIPPED, GELU = Activation(1.7, limit=1.0, shift=1.0), Activation(1.6, 0.07)


def form_of(experts, hidden, width):
    """Odd numbers of experts get biases and a clipped activation."""
    return ExpertForm(CLIPPED, randn(experts, 2 * width), randn(experts, hidden)) if experts % 2 else PLAIN


def random_routed(tokens, hidden, experts, top_k, dtype):
    chosen = torch.rand(tokens, experts, device=DEVICE).topk(top_k).indices.int()
    return Routed(randn(tokens, hidden, dtype=dtype), chosen, torch.rand(tokens, top_k, device=DEVICE))


@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "experts", "top_k"),
    [(1, 96, 80, 7, 3), (37, 96, 80, 3, 2), (9, 64, 24, 8, 3)]
    + [pytest.param(tokens, 2048, 768, 128, 8, marks=gpu) for tokens in (1, 64, 256, 600, 2100)]
    + [pytest.param(tokens, 2880, 2880, 9, 4, marks=gpu) for tokens in (20, 600)],
)
def test_experts(dtype, tokens, hidden, width, experts, top_k):
    routed = random_routed(tokens, hidden, experts, top_k, dtype)
    routed.experts[::4, 0] = -1
    check_experts(routed, experts, width)


def check_experts(routed, experts, width):
    hidden, dtype = routed.hidden.shape[1], routed.hidden.dtype
    gate_up = randn(experts, 2 * width, hidden, dtype=dtype, scale=hidden**-0.5)
    down = randn(experts, hidden, width, dtype=dtype, scale=width**-0.5)
    load, expected_load = torch.zeros(2, 2, experts, dtype=torch.int64, device=DEVICE).unbind()
    wide, form = routed._replace(hidden=routed.hidden.float()), form_of(experts, hidden, width)
    parts = REFERENCE.experts(wide, list(gate_up.float()), list(down.float()), expected_load, form)
    actual = TRITON.experts(routed, TRITON.stack(gate_up), TRITON.stack(down), load, form)
    actual = TRITON.sum_choices(actual, routed.experts)
    assert_close(actual, REFERENCE.sum_choices(parts, routed.experts))
    assert load.tolist() == expected_load.tolist()


@pytest.mark.parametrize(
    ("hidden", "width", "tile"),
    [(40, 24, tiles.Tile(96, 16, 16, 4, 2)), pytest.param(1024, 776, tiles.Tile(160, 128, 64, 8, 3), marks=gpu)],
)
def test_experts_whose_rows_end_in_each_part_of_a_tile(dtype, monkeypatch, hidden, width, tile):
    monkeypatch.setattr(
        tiles, "expert_tiles", lambda *_: [tile._replace(depth=max(tile.depth * 2 // dtype.itemsize, 16))] * 2
    )
    counts = [1, 0, 32, 33, *(rows * (tile.rows - 32) + more for rows in (1, 2) for more in (0, 1, 32, 33))]
    chosen = ints(range(len(counts))).repeat_interleave(ints(counts))[torch.randperm(sum(counts)), None]
    check_experts(random_routed(len(chosen), hidden, 1, 1, dtype)._replace(experts=chosen), len(counts), width)


@pytest.mark.parametrize(("n", "k"), [(37, 200), (5, 16), pytest.param(5120, 2048, marks=gpu), (3, 18432)])
def test_linear_of_a_single_token(dtype, n, k):
    x, weight, bias = randn(1, k, dtype=dtype), randn(n, k, dtype=dtype, scale=k**-0.5), randn(n, dtype=dtype)
    assert_close(TRITON.linear(x, weight, bias), REFERENCE.linear(x.float(), weight.float(), bias.float()))


def fp8_matrix(rows, columns):
    """Its blocks' scales are far apart."""
    values, scales = fp8.quantize(randn(rows, columns, scale=columns**-0.5))
    return fp8.Fp8(values, scales * (0.25 + 2 * torch.rand_like(scales)))


def rounded(x):
    """Values that FP8 holds exactly, in blocks of unlike sizes."""
    sizes = torch.logspace(-1, 1, x.shape[1], device=DEVICE)
    return fp8.dequantize(fp8.quantize(x * sizes, rows=1), x.dtype, rows=1)


@pytest.mark.parametrize(
    ("tokens", "n", "k"),
    [(1, 200, 400), (20, 96, 80), (70, 300, 256)]
    + [pytest.param(tokens, 2112, 7168, marks=gpu) for tokens in (3, 48, 128, 1500)],
)
def test_linear_in_fp8(dtype, tokens, n, k):
    x, weight, bias = rounded(randn(tokens, k, dtype=dtype)), fp8_matrix(n, k), randn(n, dtype=dtype)
    strided = torch.cat([x, x[:, :16]], 1)[:, :k]
    # The tensor cores' own sums are short of float32.
    assert_close(TRITON.linear(strided, weight, bias), REFERENCE.linear(x.float(), weight, bias.float()), 1e-3)


def check_experts_in_fp8(routed, experts, width):
    routed, hidden = routed._replace(hidden=rounded(routed.hidden)), routed.hidden.shape[1]
    matrices = [[fp8_matrix(*shape) for _ in range(experts)] for shape in ((2 * width, hidden), (hidden, width))]
    load, form = torch.zeros(2, experts, dtype=torch.int64, device=DEVICE), form_of(experts, hidden, width)
    parts = REFERENCE.experts(routed._replace(hidden=routed.hidden.float()), *matrices, load, form)
    actual = TRITON.sum_choices(TRITON.experts(routed, *map(TRITON.stack, matrices), load, form), routed.experts)
    expected = REFERENCE.sum_choices(parts, routed.experts)
    assert_close(actual, expected, FP8_ERROR)  # SwiGLU's result is rounded
    assert ((actual - expected).norm(dim=1) <= 2 * FP8_ERROR * expected.norm(dim=1)).all()  # and no row is astray


@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "experts", "top_k"),
    [(1, 160, 144, 5, 2), (7, 136, 100, 3, 2), (40, 256, 128, 3, 2)]
    + [pytest.param(n, 1024, 768, 16, 4, marks=gpu) for n in (64, 150, 700, 2100)],
)
def test_experts_in_fp8(dtype, tokens, hidden, width, experts, top_k):
    routed = random_routed(tokens, hidden, experts, top_k, dtype)
    routed.experts[1::4, 0] = -1
    check_experts_in_fp8(routed, experts, width)


@pytest.mark.parametrize(
    ("counts", "hidden", "width", "tma"),
    [([193, 0, 3, 161], 136, 24, True)]
    + [
        pytest.param([161, 0, 33, 129, 128, 145, 1, 32, 160, 192, 193, 352, 353], 1024, 776, tma, marks=gpu)
        for tma in (True, False)
    ],
)
def test_fp8_experts_whose_rows_end_in_each_part_of_a_tile(dtype, monkeypatch, counts, hidden, width, tma):
    monkeypatch.setattr(Gpu, "has_tma", tma)
    monkeypatch.setattr(tiles, "expert_tiles", lambda *_: [tiles.Tile(160, 64, 128, 4, 4)] * 2)
    chosen = ints(range(len(counts))).repeat_interleave(ints(counts))[torch.randperm(sum(counts)), None]
    check_experts_in_fp8(random_routed(len(chosen), hidden, 1, 1, dtype)._replace(experts=chosen), len(counts), width)


@pytest.mark.parametrize("tokens", [1, 5])
def test_linear_in_float32(dtype, tokens):
    x, weight = randn(tokens, 256, dtype=dtype), randn(24, 256, dtype=dtype)
    actual = TRITON.linear_in_float32(x, weight)
    assert actual.dtype == torch.float32
    assert_close(actual, (x.double() @ weight.double().T).float())


@pytest.mark.parametrize("activation", [SWIGLU, CLIPPED, GELU])
def test_activate(dtype, activation):
    x = randn(3, 2 * 1100, dtype=dtype)
    assert_close(TRITON.activate(x, activation), REFERENCE.activate(x.float(), activation))


def sampling(rows, temperature=1.0, top_p=1.0, min_p=0.0, top_k=0):
    floats = (torch.full((rows,), value, device=DEVICE) for value in (temperature, top_p, min_p))
    return Sampling(*floats, ints([top_k] * rows), ints(range(-3, rows - 3)), ints([7] * rows))


def draw(kernels, logits, params, adjusted=None):
    out = ints([-2] * len(logits))
    kernels.sample(logits, params, out, adjusted)
    return out.tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("width", [300, pytest.param(151936, marks=gpu)])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.0},
        {"temperature": 0.7},
        {"top_p": 0.3},
        {"top_k": 5},
        {"top_k": 1},
        {"min_p": 0.2},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.6, "min_p": 0.01},
    ],
    ids=str,
)
def test_sample(dtype, width, settings):
    logits = randn(12, width, dtype=dtype, scale=2.0)
    logits[5] -= 200
    masked = logits.to(torch.float32, copy=True)
    masked[3, 4:] = -torch.inf  # fewer tokens left than top_k
    masked[4, ::2] = -torch.inf
    for adjusted in (None, masked):
        expected = draw(REFERENCE, logits, sampling(12, **settings), adjusted)
        assert draw(TRITON, logits, sampling(12, **settings), adjusted) == expected
        assert min(expected) >= 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kernels", [REFERENCE, TRITON], ids=["reference", "triton"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 0.0])
def test_sample_gives_a_valid_token_for_any_adjustments(kernels, value):
    adjusted = torch.full((2, 100), value, device=DEVICE)
    assert all(0 <= token < 100 for token in draw(kernels, randn(2, 100), sampling(2, top_p=0.5, top_k=3), adjusted))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kernels", [REFERENCE, TRITON], ids=["reference", "triton"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("width", [4200, pytest.param(151936, marks=gpu)])
def test_sample_gives_no_token_where_a_logit_is_not_finite(dtype, kernels, value, width):
    sound = randn(5, width, dtype=dtype)
    logits, masked = sound.clone(), sound.to(torch.float32, copy=True)
    logits[1, 0] = logits[2, -1] = logits[3] = value
    masked[:, [0, -1]] = -torch.inf  # which must not hide them
    for params, adjusted in product((sampling(5, 0.0), sampling(5, top_p=0.9)), (None, masked)):
        first, *_, last = draw(REFERENCE, sound, params, adjusted)
        assert draw(kernels, logits, params, adjusted) == [first, NO_TOKEN, NO_TOKEN, NO_TOKEN, last]


def test_sampling_follows_the_filtered_distribution():
    logits = torch.tensor([0.5, 0.25, 0.15, 0.07, 0.03], device=DEVICE).log().repeat(4000, 1)
    shares = torch.tensor(draw(REFERENCE, logits, sampling(4000, top_p=0.85))).bincount(minlength=5) / 4000
    assert shares.tolist() == pytest.approx([0.5 / 0.9, 0.25 / 0.9, 0.15 / 0.9, 0, 0], abs=0.025)
    assert shares[3:].sum() == 0


@pytest.mark.parametrize("width", [1500, pytest.param(151936, marks=gpu)])
def test_adjust(dtype, width):
    sizes = [3, 0, 1200, 0]
    tokens = torch.cat([torch.randperm(width, device=DEVICE)[:size] for size in sizes]).int()
    masks = torch.randint(-(2**31), 2**31, (2, -(-width // 32)), device=DEVICE).int()
    masks[1, 0] = -(2**31) + 1  # tokens 0 and 31
    shifts = randn(len(tokens))
    shifts[1] = -torch.inf
    penalties = torch.rand(len(tokens), device=DEVICE) + 0.5
    given = Adjustments(ints([-1, 1, 0, -1]), ints([0, *accumulate(sizes)]), masks, tokens, penalties, shifts)
    logits = randn(4, width, dtype=dtype)
    expected = REFERENCE.adjust(logits, given)
    torch.testing.assert_close(TRITON.adjust(logits, given), expected)
    assert expected[1, :32].isfinite().nonzero().flatten().tolist() == [0, 31]
    assert expected[3].equal(logits[3].float())
