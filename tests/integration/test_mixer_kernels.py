"""The gated delta rule and the indexer: torch against their definitions, and Triton against torch."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from afmesh.kernels import fp8
from afmesh.kernels.triton import indexer, tiles
from afmesh.kernels.types import PAGE
from support import paging
from support.twins import DEVICE, REFERENCE, TRITON, assert_close, ints, paged_batch, randn

gpu = pytest.mark.gpu


def with_states(sizes, padding=0):
    """Of every three sequences one begins, one goes on in another slot, and one, if it decodes, in the same."""
    batch, _ = paged_batch([(size, size) for size in sizes], padding)
    slots = [
        (-1 if index % 3 == 0 else 2 * index + (index % 3 == 1 or size > 1), 2 * index)
        for index, size in enumerate(sizes)
    ]
    return replace(batch, states=ints(slots + [(0, 0)] * padding))


SIZES = [([1, 1, 1], 2), ([1, 2, 37, 70], 2)]


@pytest.mark.parametrize(
    ("sizes", "padding", "channels", "taps"),
    [(*SIZES[0], 1100, 4), (*SIZES[1], 40, 4), ([3], 0, 8, 2), pytest.param([1] * 70 + [900], 0, 8192, 4, marks=gpu)],
)
def test_convolve(dtype, sizes, padding, channels, taps):
    batch, x = with_states(sizes, padding), randn(sum(sizes) + padding, channels + 16, dtype=dtype)[:, :channels]
    weight, states = randn(taps, channels, dtype=dtype), randn(2 * len(sizes), taps - 1, channels)
    expected = REFERENCE.convolve(x.float(), weight.float(), expected_states := states.clone(), batch)
    assert_close(TRITON.convolve(x, weight, states, batch)[: sum(sizes)], expected[: sum(sizes)])
    assert torch.equal(states, expected_states)


def delta_inputs(tokens, heads, key_heads, key_dim, value_dim, dtype):
    """Some heads forget at once and some hardly ever, and the last tokens repeat one key."""
    mixed = randn(tokens, 2 * key_heads * key_dim + heads * value_dim, dtype=dtype)
    mixed[-30:, : 2 * key_heads * key_dim] = mixed[-1, : 2 * key_heads * key_dim].clone()
    rates = torch.stack([-torch.logspace(-3, 1.2, heads, device=DEVICE), randn(heads, scale=3)])
    return mixed, randn(tokens, 2 * heads + 8, dtype=dtype, scale=3)[:, : 2 * heads], rates


def test_the_delta_rule_in_chunks_is_the_rule_token_by_token():
    mixed, gates, rates = delta_inputs(150, 4, 2, 8, 6, torch.float32)
    states = randn(4, 4, 6, 8)
    state, answers = states[3].double(), []
    for row, (move, decay) in zip(mixed.double(), gates.double().unflatten(1, (2, 4)), strict=True):
        q, k = F.normalize(row[:32].view(2, 2, 8), dim=-1).repeat_interleave(2, 1)[..., None]
        state = state * (rates[0] * F.softplus(decay + rates[1])).exp()[:, None, None]
        state = state + move.sigmoid()[:, None, None] * (row[32:].view(4, 6, 1) - state @ k) * k.mT
        answers.append((state @ q)[..., 0] / 8**0.5)
    batch = replace(with_states([150]), states=ints([(3, 2)]))
    assert_close(REFERENCE.delta_rule(mixed, gates, rates, states, batch), torch.stack(answers))
    assert_close(states[2], state)


@pytest.mark.parametrize(
    ("sizes", "padding", "shape"),
    [
        (*SIZES[0], (4, 2, 24, 40)),
        (*SIZES[1], (2, 1, 24, 20)),
        pytest.param([1] * 70 + [2, 64, 65, 1000], 0, (32, 16, 128, 128), marks=gpu),
    ],
)
def test_delta_rule(dtype, sizes, padding, shape):
    batch, (heads, _, key_dim, value_dim) = with_states(sizes, padding), shape
    mixed, gates, rates = delta_inputs(sum(sizes) + padding, *shape, dtype)
    states = randn(2 * len(sizes), heads, value_dim, key_dim)
    states[::6] = torch.nan  # where sequences begin
    expected = REFERENCE.delta_rule(mixed.float(), gates.float(), rates, expected_states := states.clone(), batch)
    assert_close(TRITON.delta_rule(mixed, gates, rates, states, batch)[: sum(sizes)], expected[: sum(sizes)])
    assert_close(states, expected_states, 1e-2 * (dtype != torch.float32))


def test_gated_norm(dtype):
    x, gate, weight = randn(3, 10, 24, dtype=dtype), randn(3, 256, dtype=dtype)[:, :240], randn(24, dtype=dtype)
    REFERENCE.gated_norm(expected := x.float().clone(), gate.float(), weight.float(), 1e-3)
    TRITON.gated_norm(x, gate, weight, 1e-3)
    assert_close(x, expected)


def listed(batch):
    slots = batch.pages.view(len(batch.lengths), -1).tolist()
    return [own[:length] for own, length in zip(slots, batch.lengths.tolist(), strict=True)]


@pytest.mark.parametrize(
    ("heads", "width", "top_k", "narrow", "sequences", "padding"),
    [
        (20, 24, 12, False, [(150, 1), (1, 1), (12, 1), (13, 1)], 1),
        (2, 16, 40, True, [(90, 1), (44, 6)], 0),
        pytest.param(64, 128, 2048, False, [(1 + 997 * index, 1) for index in range(40)], 8, marks=gpu),
        pytest.param(32, 128, 2048, True, [(9000, 1), (2200, 300)], 0, marks=gpu),
    ],
)
def test_pick_tokens(dtype, monkeypatch, heads, width, top_k, narrow, sequences, padding):
    """Whole numbers keep the scores exact, so that many are equal and all must be ranked alike."""
    longest = max(sequences)[0] + 5
    monkeypatch.setattr(indexer, "INDEX_BYTES", 4 * (longest + 16) * (4 if top_k < 100 else 200))
    if top_k < 100:
        monkeypatch.setattr(tiles, "index_tile", lambda _: tiles.Tile(64, 32, 2, 4, 1))
    batch, slots = paged_batch(sequences, padding)
    q, weights = (randn(len(batch.slots), *shape).round().to(dtype) for shape in ((heads, width), (heads + 3,)))
    keys = randn(1, 1, slots, width).round()
    paging.poison_unwritten(keys, batch)
    keys = keys.to(fp8.DTYPE if narrow else dtype)
    expected = REFERENCE.pick_tokens(q.float(), weights[:, 3:], keys.float(), batch, top_k, longest)
    picked = TRITON.pick_tokens(q, weights[:, 3:], keys, batch, top_k, longest)
    assert listed(picked) == listed(expected)

    count, rank, more = int(batch.count), *((512, 64) if top_k > 100 else (32, 8))
    q, cache = randn(len(q), heads, rank + more, dtype=dtype), randn(1, 1, slots, rank + more, dtype=dtype)
    attended = REFERENCE.attend(q.float(), cache.float(), expected, 0.1, rank)
    assert_close(TRITON.attend(q, cache, picked, 0.1, rank)[:count], attended[:count])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kernels", [REFERENCE, TRITON], ids=["reference", "triton"])
def test_distinct_tokens_of_the_own_sequence_are_picked_even_for_nan(kernels):
    """A discarded step may hold any values."""
    batch, slots = paged_batch([(3 * PAGE, 1)])
    keys = randn(1, 1, slots, 16)
    weights = ints([[0x7FFFFFFF, -1]]).view(torch.float32)
    [picked] = listed(kernels.pick_tokens(randn(1, 2, 16), weights, keys, batch, 20, 64))
    assert len(set(picked)) == 20
    assert {slot // PAGE for slot in picked} <= set(batch.pages[:3].tolist())
