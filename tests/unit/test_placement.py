"""Tables of experts: who takes a token, and how they are resized and balanced."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afmesh.membership.survey import expert_load, imbalance
from afmesh.registry.balancer import Windows
from afmesh.registry.balancing import rebalanced, set_loads
from afmesh.registry.resizing import resized, toward
from afmesh.runtime.config import Eplb, LayoutConfig
from afmesh.runtime.errors import StartupError
from afmesh.spec.placement import COMMON, TURNS, Placement, from_bits, to_bits
from afmesh.v1.monitor_pb2 import Measurements
from afmesh.v1.registry_pb2 import Member
from support.placements import SPEC, scattered

SPARSE = list(SPEC.sparse_layers)
seeded = settings(deadline=None, derandomize=True, max_examples=40)
sets, seeds = st.integers(1, 7), st.integers(0, 99)


def whole(held):
    return held[:, SPARSE].any(0).all() and held[:, :, COMMON].any(0).all()


@seeded
@given(sets, seeds)
def test_a_choice_goes_round_its_holders_and_the_shared_expert_with_the_first(ep, seed):
    placement = scattered(replace(SPEC, shared_width=SPEC.expert_width), ep, seed=seed)
    assert np.array_equal(from_bits(to_bits(placement.held), SPEC, ep), placement.held)
    for layer in SPARSE:
        routed, shared = np.split(placement.holders[layer], 2)
        assert np.array_equal(routed, shared)
        for expert, turns in enumerate(routed):
            holders, counts = np.unique(turns, return_counts=True)
            assert holders.tolist() == np.flatnonzero(placement.held[:, layer, expert]).tolist()
            assert counts.max() - counts.min() <= (TURNS % len(holders) > 0)
    assert set(placement.holders[0, 0].tolist()) == set(range(ep))  # a dense layer


def test_a_cpu_beside_a_gpu_takes_only_routed_experts():
    placement = Placement.of(replace(SPEC, shared_width=SPEC.expert_width), 3, gpu_share=0.75)
    assert [shard.experts for shard in placement.shards] == [range(12), range(12, 24), range(24, 32)]
    assert set(placement.holders[0, 0].tolist()) == set(placement.holders[1, 32:].ravel().tolist()) == {0, 1}


def test_a_shard_says_what_it_holds_and_keeps_its_number_when_sets_come():
    few, more = Placement.of(SPEC, 2, 2, 2), Placement.of(SPEC, 4, 2, 2)
    assert [(s.layers, s.tp_rank) for s in few.shards] == [(s.layers, s.tp_rank) for s in more.shards[:8]]
    assert str(few.shards[7]) == "shard 7 (layers 3-5, experts 16-31, slice 2 of 2)"
    assert str(few.shard(8)) == "shard 8 (layers 0-2, no experts, slice 1 of 2)"
    moved = replace(even := Placement.of(SPEC, 2), held=resized(even, 3))
    assert str(moved.shards[2]) == "shard 2 (layers 0-5, up to 11 experts of each)"


@seeded
@given(sets, sets, sets, st.integers(0, 6), seeds)
def test_resizing_keeps_every_expert_held_in_bounded_steps_even_if_its_aim_changes(start, first, then, steps, seed):
    placement = scattered(SPEC, start, seed=seed) if seed % 2 else Placement.of(SPEC, start)
    for ep, most in ((first, steps), (then, SPEC.layers)):
        for _ in range(most):
            held = toward(placement.held, resized(placement, ep))
            before = np.pad(placement.held, ((0, 7), (0, 0), (0, 0)))[: len(held)]
            assert whole(held)
            assert (held & ~before).sum((1, 2)).max() <= held.sum(2).max()
            placement = replace(placement, held=held)
    assert (placement.ep, placement.layers_not_on(then)) == (then, [])


def test_resizing_moves_only_what_it_must():
    two = Placement.of(SPEC, 2)
    three = resized(two, 3)
    assert not (three[:2] & ~two.held).any()
    assert three[:, 1, :COMMON].sum(1).tolist() == [10, 11, 11]
    assert not (three[:2] & ~resized(replace(two, held=three), 2)[:2]).any()


def counted(shares, tokens=20000, seed=0):
    rng = np.random.default_rng(seed)
    return rng.multinomial(tokens, shares / np.sum(shares), SPEC.layers)


def imbalance_of(held, load):
    return imbalance(np.stack([set_loads(held[:, layer, :COMMON], load[layer]) for layer in SPARSE], 1))


ZIPF = 1 / np.arange(1, 33)  # all the hot ones in the first shard


@pytest.mark.parametrize(("shares", "copies"), [(ZIPF, 4), (ZIPF, 0), (ZIPF**2, 4), (np.repeat([9, 1, 1, 1], 8), 4)])
def test_a_skew_is_evened_out_within_each_shards_room_and_then_left_alone(shares, copies):
    placement, load = Placement.of(SPEC, 4), counted(shares)
    held = rebalanced(placement, [load], copies, False)
    assert whole(held)
    assert imbalance_of(placement.held, load) > 2.5
    assert imbalance_of(held, counted(shares, seed=1)) < (1.1 if copies else 1.25)
    assert held[:, :, :COMMON].sum(2).max() <= 8 + (copies > 0)
    assert held[:, :, :COMMON].sum((0, 2)).max() <= 32 + copies
    later = [counted(shares, seed=seed) for seed in (2, 3)]
    assert np.array_equal(rebalanced(replace(placement, held=held), later, copies, False), held)


@pytest.mark.parametrize("tokens", [0, 8, 300, 10**6])
def test_an_even_load_is_left_alone_however_little_of_it_was_seen(tokens):
    placement = Placement.of(SPEC, 4)
    for seed in range(20):
        assert np.array_equal(rebalanced(placement, [counted(np.ones(32), tokens, seed)], 4, False), placement.held)


@pytest.mark.parametrize("gpu_share", [0, 0.5])
def test_a_load_that_swings_does_not_move_experts_back_and_forth(gpu_share):
    placement, texts, moves = Placement.of(SPEC, 4, gpu_share=gpu_share), [ZIPF, ZIPF[::-1]], []
    for turn in range(8):
        windows = [counted(texts[own % 2], seed=own) for own in range(max(turn - 1, 0), turn + 1)]
        held = rebalanced(placement, windows, 4, bool(gpu_share))
        moves.append((held & ~placement.held).sum())
        placement = replace(placement, held=held)
    assert not any(moves[3:])


def test_copies_follow_the_text():
    placement = Placement.of(SPEC, 4)
    for shares, hottest in ((ZIPF**2, 0), (ZIPF[::-1] ** 2, 31)):
        placement = replace(placement, held=rebalanced(placement, [counted(shares)], 4, False))
        assert placement.held[:, 1, :COMMON].sum(0).argmax() == hottest
        assert placement.held[:, 1, 31 - hottest].sum() == 1


def test_the_hottest_experts_come_to_the_gpu():
    placement = Placement.of(SPEC, 2, gpu_share=0.25)
    held = rebalanced(placement, [counted(ZIPF[::-1], 10**6)], 0, True)
    assert (held[0, SPARSE, :COMMON] == (np.arange(32) >= 24)).all()
    assert (held[:, SPARSE, :COMMON].sum(0) == 1).all()


def test_decisions_come_at_their_interval_and_see_their_window():
    windows, due = Windows(Eplb(window_size=20, step_interval=50)), {}
    for look in range(1, 16):
        windows.add(10, np.array([look]))
        if loads := windows.take():
            due[look] = np.concatenate(loads).tolist()
    assert due == {5: [9], 10: [9, 19], 15: [19, 29]}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"eplb_config": '{"window_size": 0}'}, "window_size must be a whole number from 1"),
        ({"eplb_config": '{"step_interval": "5"}'}, "step_interval must be a whole number"),
        ({"eplb_config": '{"window": 5}'}, "no key 'window'. Its keys are window_size, "),
        ({"eplb_config": '{"policy": "x"}'}, "the only policy"),
        ({"eplb_config": "[]"}, "must be a JSON object"),
        ({"eplb_config": '{"window_size": 5}', "enable_eplb": False}, "needs --enable-eplb"),
        ({"colocated": True}, "no FFN workers"),
        ({"ffn_gpu_share": float("nan")}, "from 0 to 1"),
    ],
)
def test_wrong_settings_are_named(flags, words):
    with pytest.raises(StartupError, match=words):
        LayoutConfig(**{"enable_eplb": True} | flags)


def test_a_config_written_for_vllm_is_taken():
    text = '{"window_size": 9, "num_redundant_experts": 2, "use_async": true, "policy": "default"}'
    assert LayoutConfig(enable_eplb=True, eplb_config=text).eplb == Eplb(9, 3000, 2)


def test_a_stretch_in_which_a_worker_was_replaced_makes_no_expert_look_hot():
    placement = Placement.of(SPEC, 2, tp=2)
    members = [Member(id=str(shard), shard=shard % 4) for shard in range(5)]

    def answers(tokens, *ids):
        loads = {id: tokens * placement.holding(id % 4)[:, :COMMON].astype("<i8") for id in ids}
        return {str(id): Measurements(expert_load=load.tobytes()) for id, load in loads.items()}

    before = answers(5, 0, 1, 2, 3)
    assert (expert_load(members, placement, before, answers(7, 0, 1, 2, 3)).sum(0)[SPARSE] == 2).all()
    for after in (answers(7, 4, 1, 2, 3), answers(7, 0, 1, 2, 3) | answers(1, 2), answers(7, 0, 1, 3) | {"2": None}):
        assert expert_load(members, placement, before, after) is None
