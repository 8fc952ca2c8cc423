"""The CPU's kernels against float64, for each instruction set, and the choice between them."""

import platform
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from afmesh.kernels.choice import choose_kernels
from afmesh.kernels.cpu import compiler, slabs
from afmesh.kernels.cpu.onednn import OneDnnKernels
from afmesh.kernels.cpu.panels import PanelKernels
from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import PLAIN, ExpertForm, Gate, Rotary, Routed, widened
from afmesh.spec.formats import INT4, Quantization
from afmesh.spec.model import Activation, Gating
from support.packed import KINDS, random_packed
from support.paging import paged_batch, poison_unwritten

CPU = torch.device("cpu")
OLDER = {"avx2": "cc -mno-avx512f", "sse": "cc -mno-avx"} if platform.machine() == "x86_64" else {}
if "avx512_vnni" in Path("/proc/cpuinfo").read_text():
    OLDER["avx512"] = "cc -mno-avx512vnni"


@pytest.fixture(scope="module", params=["native", *OLDER, "onednn"])
def kernels(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", OLDER.get(request.param, ""))
        return OneDnnKernels() if request.param == "onednn" else PanelKernels()


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def matrix(n, k, narrow):
    values = torch.randn(n, k) * k**-0.5
    return values.bfloat16().float() if narrow else values


@pytest.mark.parametrize("narrow", [True, False])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (70, 131), (96, 64)])
def test_linear(kernels, n, k, narrow):
    weight, bias = matrix(n, k, narrow), torch.randn(n)
    prepared = kernels.prepare(weight)
    for rows in (*range(1, 15), 25, 300):
        x = torch.randn(rows, k + 3)[:, :k]
        expected = x.double() @ weight.double().T + bias
        assert (kernels.linear(x, prepared, bias) - expected).abs().max() < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_4_bit_matrices(kernels, kind):
    if not kernels.keeps_packed:
        return
    for n, k in ((1, 16), (70, 208), (64, 512)):
        prepared = kernels.prepare(weight := random_packed(kind, n, k))
        for rows in (*range(1, 10), 150):
            x = torch.randn(rows, k)
            assert (kernels.linear(x, prepared) - x.double() @ widened(weight, torch.float64).T).abs().max() < 1e-5
    routed = Routed(torch.randn(9, 144), torch.rand(9, 5).topk(3).indices.int(), torch.rand(9, 3))
    matrices = [[random_packed(kind, *shape) for _ in range(5)] for shape in ((96, 144), (144, 48))]
    load = torch.zeros(2, 5, dtype=torch.int64)
    expected = Kernels().experts(routed, *matrices, load)
    assert (kernels.experts(routed, *map(kernels.stack, matrices), load) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("kind", ["nvfp4", "awq"])
def test_a_model_in_16_bits_keeps_15_of_its_inputs(kind):
    kernels, weight = choose_kernels(CPU, torch.float16, Quantization((("", INT4),))), random_packed(kind, 40, 256)
    x = torch.randn(7, 256) * torch.logspace(-20, 20, 7)[:, None]
    expected, actual = (
        x.double() @ widened(weight, torch.float64).T,
        kernels.linear(x, prepared := kernels.prepare(weight)),
    )
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-4
    assert kernels.linear(x[3:4], prepared).equal(actual[3:4])
    x[0, 5], x[1, 9], x[2] = torch.nan, torch.inf, 0
    assert kernels.linear(x, prepared).isfinite().any(1).tolist() == [False, False] + [True] * 5


@pytest.mark.parametrize(("tokens", "chosen"), [(1, True), (9, True), (300, True), (3, False)])
@pytest.mark.parametrize("form", ["plain", "gelu", "clipped and biased"])
def test_experts(kernels, tokens, chosen, form):
    biased = ExpertForm(Activation(1.7, limit=1.0, shift=1.0), torch.randn(5, 40), torch.randn(5, 72))
    form = {"plain": PLAIN, "gelu": ExpertForm(Activation(1.6, 0.07))}.get(form, biased)
    routed = Routed(torch.randn(tokens, 72), torch.rand(tokens, 5).topk(3).indices.int(), torch.rand(tokens, 3))
    routed.experts[1::4, 0] = -1
    routed.experts[(routed.experts == 2) | (not chosen)] = -1
    matrices = [[matrix(*shape, narrow=expert % 2) for expert in range(5)] for shape in ((40, 72), (72, 20))]
    load, expected_load = torch.zeros(2, 2, 5, dtype=torch.int64)
    expected = Kernels().sum_choices(Kernels().experts(routed, *matrices, expected_load, form), routed.experts)
    actual = kernels.sum_choices(kernels.experts(routed, *map(kernels.stack, matrices), load, form), routed.experts)
    assert (actual - expected).abs().max() < 1e-5
    assert load.equal(expected_load)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "rank", "sequences", "padding"),
    [
        (16, 8, 64, 0, [(700, 1), (1, 1), (16, 1), (17, 1)], 2),
        (6, 2, 22, 0, [(33, 1), (50, 20), (5, 5)], 0),
        (3, 3, 2, 0, [(40, 1)], 0),
        (19, 1, 52, 40, [(70, 1), (9, 1), (50, 20)], 0),
    ],
)
@pytest.mark.parametrize("window", [0, 21])
def test_attend(kernels, heads, kv_heads, width, rank, sequences, padding, window):
    batch, slots = paged_batch(sequences, padding)
    batch, sinks = replace(batch, window=window), 4 * torch.randn(heads) if window else None
    q = 4 * torch.randn(len(batch.slots), heads + 2, width)[:, :heads]
    cache = torch.randn(1 if rank else 2, kv_heads, slots, width)
    poison_unwritten(cache, batch)
    expected = Kernels().attend(q.double().contiguous(), cache.double(), batch, width**-0.5, rank or width, sinks)
    assert (kernels.attend(q, cache, batch, width**-0.5, rank or width, sinks) - expected).abs().max() < 2e-5


def test_the_activation_over_the_whole_range(kernels):
    """One expert, whose gates are the input's first half, whose ups are its second, and whose output is the first."""
    gates = torch.cat([torch.linspace(-100, 100, 37 * 50 - 4), torch.tensor([-1e30, -0.0, 1e-30, 1e30])]).view(-1, 37)
    hidden = torch.cat([gates, torch.ones_like(gates)], 1)
    routed = Routed(hidden, torch.zeros(50, 1, dtype=torch.int32), torch.ones(50, 1))
    matrices = kernels.stack([torch.eye(74)]), kernels.stack([torch.eye(74, 37)])
    out = kernels.experts(routed, *matrices, torch.zeros(2, 1, dtype=torch.int64))[:, 0, :37]
    torch.testing.assert_close(out, torch.nn.functional.silu(gates.double()).float(), rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bound_experts_give_the_bits_of_the_separate_kernels(dtype):
    kernels, room = PanelKernels(dtype), 100
    stacks = [kernels.stack([matrix(*shape, narrow=True) for _ in range(5)]) for shape in ((48, 70), (70, 24))]
    form, frame = ExpertForm(gate_up_bias=torch.randn(5, 48), down_bias=torch.randn(5, 70)), torch.randn(room, 9)
    rows = Routed(torch.randn(room, 75).to(dtype)[:, :70], torch.randint(-1, 5, (room, 3)).int(), frame[:, 2:5])
    rows.hidden[2, 0], rows.experts[2] = torch.nan, 1
    loads, out = torch.zeros(2, 2, 5, dtype=torch.int64), torch.zeros(room, 70, dtype=dtype)
    bound = kernels.bind_experts(rows, out, *stacks, loads[0], form)
    for tokens in (1, 7, 99):
        bound(tokens)
        parts = kernels.experts(first := rows.first(tokens), *stacks, loads[1], form)
        expected = kernels.sum_choices(parts, first.experts).to(dtype)
        torch.testing.assert_close(out[:tokens], expected, rtol=0, atol=0, equal_nan=True)
        assert not out[tokens:].any()
    assert loads[0].equal(loads[1])


@pytest.mark.parametrize("width", [3, 70, 1024])
def test_add_norm(kernels, width):
    x, residual, weight = torch.randn(5, width + 2)[:, :width], torch.randn(5, width), torch.randn(width)
    expected_residual, frame = residual.clone(), torch.zeros(5, width + 7)
    expected = Kernels().add_norm(x, 0.3, expected_residual, weight, 0.1, torch.empty(5, width))
    torch.testing.assert_close(kernels.add_norm(x, 0.3, residual, weight, 0.1, frame[:, :width]), expected)
    torch.testing.assert_close(residual, expected_residual)
    assert not frame[:, width:].any()


@pytest.mark.parametrize(("heads", "kv_heads", "width", "normed"), [(6, 2, 22, False), (3, 1, 64, True)])
def test_rotate_and_store(kernels, heads, kv_heads, width, normed):
    batch, slots = paged_batch([(40, 1), (1, 1), (30, 20)], padding=1)
    inputs, angles = torch.randn(len(batch.slots), heads + 2 * kv_heads, width), Rotary(torch.randn(64, width))
    norms = torch.randn(2, width) if normed else None

    def run(own):
        x, cache = inputs.clone(), torch.zeros(2, kv_heads, slots, width)
        own.rotate_and_store(x[:, :heads], x[:, heads:], norms, 0.1, angles, cache, batch)
        return x[:, :heads], cache

    torch.testing.assert_close(run(kernels), run(Kernels()))


def choices(kernels, logits, count, gate):
    frame = torch.zeros(len(logits), 2 * gate.top_k + 3)
    routed = Routed(logits, frame.view(torch.int32)[:, : gate.top_k], frame[:, -gate.top_k :])
    kernels.gate(logits, torch.tensor([count], dtype=torch.int32), gate, routed)
    return routed.experts, routed.weights


@pytest.mark.parametrize(
    "gate",
    [
        Gate(Gating(), 32, 8),
        Gate(Gating(renormalize=True, scale=2.5), 5, 5),
        Gate(Gating(), 3, 1),
        Gate(Gating(sigmoid=True), 32, 8),
        Gate(Gating(groups=8, top_groups=2), 32, 4),
        Gate(Gating(), 32, 4, bias=torch.arange(32) / 32),
    ],
)
def test_gate(kernels, gate):
    logits = torch.rand(9, 40).argsort() / 4
    torch.testing.assert_close(choices(kernels, logits, 7, gate), choices(Kernels(), logits, 7, gate))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 0.0])
def test_gate_chooses_distinct_experts_for_any_logits(kernels, value):
    experts, _ = choices(kernels, torch.full((1, 4), value), 1, Gate(Gating(), 4, 4))
    assert sorted(experts[0].tolist()) == [0, 1, 2, 3]


def test_threads_that_come_late_or_not_at_all_change_no_result():
    """There are more threads than cores, two callers, and pauses in which the helpers fall asleep."""
    kernels, x = PanelKernels(), torch.randn(4, 200, 128)
    weight = kernels.prepare(matrix(300, 128, narrow=True))
    torch.set_num_threads(1)
    expected = [kernels.linear(own, weight) for own in x]

    def agrees(turn):
        torch.set_num_threads(2 + turn % 5)
        time.sleep(0.0002 * (turn % 3))
        rows = 1 + turn * 7 % 200
        return (
            kernels.linear(x[turn % 4, :rows], weight).numpy().tobytes() == expected[turn % 4][:rows].numpy().tobytes()
        )

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(agrees, range(3000)))


def test_a_matrix_takes_half_the_bytes_only_if_no_value_changes():
    kernels, weight = PanelKernels(), matrix(64, 200, narrow=True)
    assert kernels.prepare(weight).held[0].nbytes == weight.nbytes // 2
    weight[-1, -1] = 1 + 2**-23
    assert kernels.linear(torch.eye(200), kernels.prepare(weight)).equal(weight.T)


def test_matrices_of_both_types_keep_their_values_across_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "_SLAB_BYTES", 100_000)
    kernels, shapes = PanelKernels(), [(70, 131), (1, 1), (33, 65), (400, 300), (96, 64)]
    weights = [matrix(*shape, False).to(dtype) for shape in shapes * 2 for dtype in (torch.bfloat16, torch.float32)]
    for weight, prepared in zip(weights, [kernels.prepare(weight) for weight in weights], strict=True):
        assert kernels.linear(torch.eye(weight.shape[1]), prepared).equal(weight.T.float())


def test_a_row_has_the_same_result_in_any_batch():
    kernels, x = PanelKernels(), torch.randn(150, 300)
    weight = kernels.prepare(matrix(100, 300, narrow=True))
    assert torch.cat([kernels.linear(row, weight) for row in x.split(1)]).equal(kernels.linear(x, weight))


def test_bfloat16_is_rounded_once():
    kernels, x, weight = PanelKernels(), torch.randn(7, 300).bfloat16(), torch.randn(100, 300).bfloat16()
    prepared = kernels.prepare(weight)
    assert kernels.linear(x, prepared).equal(kernels.linear(x.float(), prepared).bfloat16())


@pytest.mark.parametrize(("command", "said"), [("no-such-compiler", "No such file"), ("false", "false failed")])
def test_without_a_compiler_other_kernels_run_and_the_log_says_why(monkeypatch, caplog, command, said):
    assert isinstance(choose_kernels(CPU, torch.float32), PanelKernels)
    monkeypatch.setenv("CC", command)
    assert isinstance(choose_kernels(CPU, torch.float32), OneDnnKernels)
    assert "need a C compiler" in caplog.text
    assert said in caplog.text


def test_the_cache_may_be_stale_damaged_or_out_of_reach(monkeypatch, tmp_path):
    def answer(value):
        source.write_text(f"int answer(void) {{ return {value}; }}")
        return compiler.load(tmp_path).answer()

    source = tmp_path / "answer.h"
    (tmp_path / "answer.c").write_text('#include "answer.h"')
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [answer(1), answer(2), answer(1)] == [1, 2, 1]
    names = [path.name for path in (tmp_path / "afmesh").iterdir()]
    assert len(names) == 2

    (damaged := tmp_path / "other" / "afmesh").mkdir(parents=True)
    for name in names:
        Path(damaged, name).write_text("not a library")
    monkeypatch.setenv("XDG_CACHE_HOME", str(damaged.parent))
    assert answer(2) == 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))  # not a folder
    assert answer(3) == 3
