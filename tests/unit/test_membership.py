"""Layouts, the registry's decisions, and the choice of replica."""

from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afmesh.membership.client import gpus_of
from afmesh.membership.holders import has_successor, planned_moves, surplus
from afmesh.membership.identity import PROTOCOL, identity_of
from afmesh.membership.replicas import choose_replica
from afmesh.registry.roster import Refused, Roster
from afmesh.runtime.errors import StartupError
from afmesh.runtime.hardware import cpu_threads
from afmesh.spec.shards import Layout
from afmesh.v1.registry_pb2 import JoinRequest, Member, MeshConfig
from benchmarks.shapes import SPEC

GPUS = [f"GPU-{index}" for index in range(8)]


@settings(deadline=None, derandomize=True)
@given(ep=st.integers(1, 7), tp=st.integers(1, 9), pp=st.integers(1, 5), width=st.sampled_from([150, 768, 1408]))
def test_shards_cover_everything_once(ep, tp, pp, width):
    spec = replace(SPEC, mixers=SPEC.mixers[:5], sparse_layers=tuple(range(5)), experts=7, expert_width=width)
    shards = Layout.of(spec, ep, tp, pp).shards
    covered = Counter(cell for s in shards for cell in product(s.layers, s.experts, s.columns(width)))
    assert (len(covered), set(covered.values())) == (5 * 7 * width, {1})
    assert all(shard.layers and shard.experts and shard.columns(width) for shard in shards)
    assert width < 128 * tp or all(shard.columns(width).start % 128 == 0 for shard in shards)


def test_an_impossible_layout_is_refused_with_those_that_work():
    dense = replace(SPEC, sparse_layers=(), experts=0)
    with pytest.raises(
        StartupError, match=r"no experts.*same 4 shards: --ffn-ep 1 --ffn-tp 4 --ffn-pp 1; .*--ffn-pp 2"
    ):
        Layout.of(dense, ep=4)


def roster(on_disk=None, **config):
    return Roster(
        MeshConfig(**{"model": "m", "dtype": "auto", "ffn_ep": 3, "ffn_tp": 1, "ffn_pp": 1} | config),
        SPEC,
        Member(id="r"),
        on_disk or {},
    )


def admit(registry, role, member=None, **request):
    request.setdefault("identity", identity_of(registry.config, SPEC))
    return registry.admit(JoinRequest(member=member or Member(role=role), **request), registry.revision)


def test_surplus_workers_become_replicas_of_the_least_covered_shard():
    registry = roster()
    members = [admit(registry, "ffn") for _ in range(4)]
    assert [member.shard for member in members] == [0, 1, 2, 0]
    registry.remove(members[2].id)
    assert admit(registry, "ffn").shard == 2
    registry.update(Member(id=members[1].id, role="ffn", shard=1, state="draining"))
    assert admit(registry, "ffn").shard == 1


def test_a_newcomer_gets_the_shard_of_the_oldest_worker_unless_it_names_one():
    registry = roster()
    members = [admit(registry, "ffn") for _ in range(3)]
    for old in members:
        assert admit(registry, "ffn").shard == old.shard
        registry.remove(old.id)
    assert admit(registry, "ffn", Member(role="ffn", shard=2, pinned=True)).shard == 2
    with pytest.raises(Refused, match="--shard is 3, and the mesh's shards are 0 to 2"):
        admit(registry, "ffn", Member(role="ffn", shard=3, pinned=True))


def sized(shards, replicas=1):
    return MeshConfig(ffn_ep=shards, ffn_tp=1, ffn_pp=1, ffn_replicas=replicas)


def holders(*described):
    """Oldest first. Each is a shard, then d for draining, l for loading, p for pinned, and > with where it moves."""
    return [
        Member(
            id=str(age), joined=age, shard=int(text[0]), pinned="p" in text,
            state="draining" if "d" in text else "loading" if "l" in text else "ready",
            moving_to=int(text[-1]) if ">" in text else None,
        )
        for age, text in enumerate(described)
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("described", "moves"),
    [
        ("0 1 0", {}),
        ("0 1d 0", {"2": 1}),
        ("0 0", {"1": 1}),
        ("0 1d 0p", {"0": 1}),
        ("0p 1d 0p", {}),
        ("0 1d", {}),
        ("0 1d 0 1l", {}),
        ("0 1d 0 0d>1", {"3": 1}),
        ("0 1d 0 1l>1", {"3": 1}),
        ("0 0 0 1", {"2": 1}),
        ("0 0 0 0", {"3": 1, "2": 1}),
    ],
)
def test_only_a_surplus_worker_moves_and_only_where_it_is_needed(described, moves):
    assert planned_moves(holders(*described.split()), sized(2)) == moves


@settings(deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([f"{shard}{state}" for shard in range(4) for state in ("", "d", "l")]), max_size=12))
def test_moves_even_the_shards_out_and_none_follows_them(described):
    workers = holders(*described)
    moves = planned_moves(workers, sized(4))
    staying = [worker for worker in workers if worker.state != "draining"]
    for worker in staying:
        worker.shard = moves.get(worker.id, worker.shard)
    counts = [sum(worker.shard == shard for worker in staying) for shard in range(4)]
    assert max(counts) - min(counts) <= 1
    assert not planned_moves(workers, sized(4))


@pytest.mark.parametrize(
    ("described", "replicas", "in_use", "moves", "unneeded"),
    [
        ("0 1 2", 1, 3, {}, []),
        ("0 1 2", 1, 2, {}, ["2"]),
        ("0d 1 2", 1, 2, {"2": 0}, []),
        ("0d 1 1 2", 1, 2, {"3": 0}, ["2"]),
        ("0 1 2 3", 2, 2, {"3": 0, "2": 1}, []),
        ("0 0 0 1l 1", 1, 2, {}, ["1", "2"]),
        ("0 0 0", 1, 1, {"2": 1}, ["1"]),
        ("0d 1 2p", 1, 2, {}, ["2"]),
    ],
)
def test_workers_of_a_mesh_that_shrinks_fill_its_gaps_and_the_rest_can_go(described, replicas, in_use, moves, unneeded):
    workers, config = holders(*described.split()), sized(2, replicas)
    assert planned_moves(workers, config) == moves
    assert [worker.id for worker in surplus(workers, config, in_use)] == unneeded


def test_a_draining_worker_knows_whether_another_is_on_its_way():
    for described, expected in [("0d 1", False), ("0d 1 1", True), ("0d 1 0l", True), ("0d 1p 1p", False)]:
        workers = holders(*described.split())
        assert has_successor(workers[0], workers, sized(2)) == expected


def test_weights_must_agree_wherever_two_members_have_read_the_same():
    registry = roster(on_disk={"a": "1"})
    with pytest.raises(Refused, match="its a differs from what the registry read"):
        admit(registry, "ffn", fingerprint={"a": "2"})
    first = admit(registry, "ffn", fingerprint={"a": "1", "b": "1"})
    second = admit(registry, "attention", fingerprint={"c": "1"})
    with pytest.raises(Refused, match=f"its a and 1 more differs from what {first.id} read"):
        registry.prove(second.id, {"a": "2", "b": "2"})
    registry.remove(first.id)
    with pytest.raises(Refused, match="its b differs"):  # its successor, too
        admit(registry, "ffn", fingerprint={"b": "2"})
    registry.remove(second.id)
    admit(registry, "ffn", fingerprint={"b": "2"})


def test_files_that_changed_under_a_running_mesh_keep_out_newcomers_and_not_its_members():
    member, restarted = admit(roster(), "ffn", fingerprint={"a": "old"}), roster(on_disk={"a": "new"})
    admit(restarted, "ffn", member, fingerprint={"a": "old"})
    with pytest.raises(Refused, match=f"what {member.id} read"):
        admit(restarted, "ffn", fingerprint={"a": "new"})


def test_a_restarted_registry_learns_shards_gpus_and_dtype_from_its_members():
    old, new = roster(), roster()
    members = [admit(old, "ffn", gpus=GPUS, preferred_dtype="bfloat16") for _ in range(2)]
    assert admit(new, "ffn", members[1], identity=identity_of(old.config, SPEC), gpus=GPUS) == members[1]
    newcomer = admit(new, "ffn", gpus=GPUS, preferred_dtype="float32")
    assert (newcomer.shard, newcomer.gpu, new.config.dtype) == (0, "GPU-0", "bfloat16")


def test_identical_commands_spread_over_the_gpus():
    registry = roster()
    assert sorted(admit(registry, role, gpus=GPUS).gpu for role in ["attention", "ffn"] * 4) == GPUS
    assert admit(registry, "ffn", gpus=["GPU-3", "GPU-4"]).gpu == "GPU-4"  # beside attention, not another FFN
    assert admit(registry, "attention").gpu == ""


def test_a_worker_with_several_ranks_gets_gpus_that_others_then_avoid():
    registry = roster()
    workers = [admit(registry, "attention", gpus=GPUS, more_gpus=2) for _ in range(2)]
    workers += [admit(registry, "ffn", gpus=GPUS) for _ in range(2)]
    assert sorted(gpu for worker in workers for gpu in gpus_of(worker)) == GPUS
    with pytest.raises(Refused, match="needs FFN workers"):
        admit(roster(colocated=True), "attention", Member(role="attention", engine="vllm"))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"protocol": 99}, f"its protocol is 99, the mesh's is {PROTOCOL}"),
        ({"model": "other"}, "its model is other, the mesh's is m"),
        ({"dtype": "float16"}, "its dtype is float16, the mesh's is float32"),
        ({"spec": {"layers": "3"}}, "its layers is 3, the mesh's is 48"),
    ],
)
def test_a_member_that_differs_is_told_how(change, said):
    registry = roster(dtype="float32")
    identity = identity_of(registry.config, SPEC)
    identity.MergeFrom(type(identity)(**change))
    with pytest.raises(Refused, match=f"^{said}$"):
        admit(registry, "attention", identity=identity)


def test_cores_are_divided_among_workers_that_run_at_once():
    assert cpu_threads(12, 1, 1, microbatches=1) == (12, 12)
    assert cpu_threads(12, 3, 2, microbatches=1) == (4, 6)
    assert cpu_threads(12, 2, 2, microbatches=2) == (2, 4)
    assert cpu_threads(12, 0, 2, microbatches=2)[1] == 6


def assignment(workers, lanes, states=("ready", "ready"), shunned=()):
    senders = [Member(id=f"a{index}", joined=index, microbatches=lanes) for index in range(workers)]
    replicas = [Member(id=str(index), state=state) for index, state in enumerate(states)]
    chosen = [[choose_replica(me, lane, senders, replicas, shunned) for me in senders] for lane in range(lanes)]
    return ["".join(replica.id if replica else "-" for replica in row) for row in chosen]


def test_replicas_share_the_load_and_mergeable_senders_stay_together():
    assert assignment(4, 1) == ["0011"]
    assert assignment(3, 2) == ["000", "111"]
    assert assignment(2, 1, ("draining", "ready")) == assignment(2, 1, shunned={"0"}) == ["11"]
    assert assignment(2, 1, ("draining", "loading")) == ["00"]
    assert assignment(2, 1, ("loading",)) == ["--"]
