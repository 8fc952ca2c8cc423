"""The registry's steps toward other sizes, what fits, and what `afmesh serve` starts and stops for them."""

from dataclasses import fields, replace

import numpy as np
import pytest

from afmesh.attention.kvcache.sizing import gpu_pool_bytes
from afmesh.local.config import ServeConfig
from afmesh.local.crew import Crew
from afmesh.local.mps import LATE_QUEUES, mps_queues
from afmesh.local.sharing import streamers, with_gpu_share
from afmesh.registry.arranger import Arranger
from afmesh.registry.room import shortfall
from afmesh.runtime import hardware
from afmesh.runtime.config import EngineConfig, HostConfig, LayoutConfig, ModelConfig
from afmesh.runtime.errors import StartupError
from afmesh.spec.footprint import shard_bytes
from afmesh.spec.placement import Placement
from afmesh.v1.monitor_pb2 import Measurements
from afmesh.v1.registry_pb2 import Member, MeshConfig, MeshView, Sizes
from support.placements import SPEC, scattered

GIB = 1 << 30
GPU = hardware.Gpu("GPU-0", "", "")


def mesh_config(ep):
    return MeshConfig(attention=1, ffn_ep=ep, ffn_tp=1, ffn_pp=1, ffn_replicas=1, dtype="bfloat16")


def sizes(ep, attention=1):
    return Sizes(attention=attention, ffn_ep=ep, ffn_replicas=1)


def workers(shards, placement, **more):
    alike = {"state": "ready", "placement": placement, "host": "h"} | more
    ffn = [Member(id=f"f{shard}", role="ffn", shard=shard, pid=10 + shard, **alike) for shard in range(shards)]
    return [Member(id="a", role="attention", pid=1, **alike), *ffn]


def settle(arranger, shards, steps=99):
    while steps and arranger.advance(workers(shards, arranger.placement.number)):
        steps -= 1


def test_experts_move_only_when_every_shard_has_a_worker_and_all_have_taken_the_last_step():
    arranger = Arranger(mesh_config(2), SPEC)
    arranger.resize(sizes(3))
    assert not arranger.advance(workers(2, 2))
    assert not arranger.advance(workers(3, 1))
    assert arranger.advance(workers(3, 2))
    assert not arranger.advance(workers(3, 2))
    assert 0 < arranger.layers_left < SPEC.layers
    settle(arranger, 3)
    assert (arranger.placement.ep, arranger.moving) == (3, False)


def test_a_shard_that_goes_is_emptied_even_without_its_worker():
    arranger = Arranger(mesh_config(3), SPEC)
    arranger.resize(sizes(1))
    settle(arranger, 3, steps=1)
    assert arranger.advance(workers(2, 0))  # at once, and all of it
    assert np.array_equal(arranger.placement.held, Placement.of(SPEC).held)


@pytest.mark.parametrize(("flags", "ends_with"), [(2, 3), (4, 4)])
def test_a_restarted_registry_goes_on_from_its_members_unless_its_flags_are_new(flags, ends_with):
    before, after = Arranger(mesh_config(2), SPEC), Arranger(config := mesh_config(flags), SPEC)
    before.resize(sizes(3))
    older = before.arrangement
    settle(before, 3, steps=2)
    for brought in (older, before.arrangement, older):
        after.recall(brought)
    assert np.array_equal(after.placement.held, before.placement.held)
    assert (after.arrangement == before.arrangement) == (flags == 2)
    settle(after, 4)
    assert config.ffn_ep == after.placement.ep == ends_with


def test_a_number_never_names_two_tables():
    mine, other = Arranger(mesh_config(2), SPEC), Arranger(mesh_config(2), SPEC)
    mine.resize(sizes(3)), other.resize(sizes(1))
    mine.recall(other.arrangement)
    assert mine.arrangement.number == 3


def test_a_step_that_a_worker_cannot_take_is_taken_back():
    arranger = Arranger(mesh_config(2), SPEC)
    even = arranger.placement.held
    arranger.rebalance(scattered(SPEC, 2).held)
    settle(arranger, 2, steps=1)
    assert arranger.advance(workers(2, 1, trouble="no memory"))
    assert (arranger.placement.held is even, arranger.moving) == (True, False)

    arranger.resize(sizes(1))
    settle(arranger, 2, steps=1)
    assert not arranger.advance(workers(2, 1, trouble="no memory"))  # that was asked for, so it stays
    arranger.resize(sizes(2))
    assert (arranger.placement.held is even, arranger.moving) == (True, False)


@pytest.mark.parametrize("steps", [1, 3, 99])
def test_a_resizing_that_is_stuck_at_any_step_stays_put_and_can_be_turned_back_after_a_restart(steps):
    arranger, tables = Arranger(mesh_config(2), SPEC), []
    arranger.resize(sizes(3))
    while arranger.layers_left and len(tables) < steps:
        tables.append(arranger.placement.held)
        assert arranger.advance(workers(3, arranger.placement.number))
    assert not arranger.advance(workers(3, 0, trouble="no memory"))
    restarted = Arranger(mesh_config(2), SPEC)
    restarted.recall(arranger.arrangement)
    restarted.resize(sizes(2))
    assert np.array_equal(restarted.placement.held, tables[-1])


def test_a_member_cannot_have_processes_started_or_bring_a_table_with_gaps():
    other, launched = Arranger(mesh_config(2), SPEC), Arranger(config := mesh_config(2), SPEC, launched=True)
    other.resize(sizes(2, attention=999))
    launched.recall(other.arrangement)
    assert config.attention == 1
    other.arrangement.number, other.arrangement.table = 9, bytes(len(other.arrangement.table))
    with pytest.raises(ValueError, match="without a holder"):
        launched.recall(other.arrangement)


def test_mps_keeps_queues_for_workers_that_come_later():
    assert all(workers * mps_queues(workers) + 2 * LATE_QUEUES <= 96 for workers in range(2, 11))
    assert [mps_queues(workers) for workers in (2, 3, 12, 13)] == [32, 16, 8, 4]


def test_a_late_kv_pool_leaves_what_moving_experts_need():
    members = workers(2, 1, gpu_bytes=GIB)
    whole = gpu_pool_bytes(80 * GIB, 6 * GIB, 0.92, members, 0)
    members[1].gpu_bytes_to_come, members[2].gpu_bytes_to_come = 5 * GIB, -3 * GIB
    assert gpu_pool_bytes(80 * GIB, 6 * GIB, 0.92, members, 0) == whole - 2 * GIB


@pytest.mark.parametrize(
    ("gpus", "free", "wanted", "launched", "lacking"),
    [
        ("011", 8, sizes(1), False, "GPU-1"),  # the layers in transit
        ("011", 11, sizes(1), False, ""),
        ("012", 10, sizes(1), False, "GPU-1"),
        ("012", 18, sizes(1), False, ""),
        ("012", 2, sizes(3), False, ""),
        ("012", 2, sizes(3), True, "GPU-0"),
        ("012", 7, sizes(3), True, ""),
        ("012", 1, sizes(2, attention=2), True, "GPU-1"),
        ("012", 1, sizes(2, attention=2), False, ""),
        ("012", 80, sizes(2, attention=2**31 - 1), True, "GPU-1"),  # at once
    ],
)
def test_sizes_are_refused_where_a_device_lacks_room(gpus, free, wanted, launched, lacking):
    members, held = workers(2, 1), shard_bytes(SPEC, Placement.of(SPEC, 2).shards[0], "bfloat16")
    for member, gpu in zip(members, gpus, strict=True):
        member.gpu = f"GPU-{gpu}"
    found = {own.id: Measurements(free_bytes=free * GIB, weight_bytes=held * (own.role == "ffn")) for own in members}
    pool = {own.gpu: free * GIB for own in members} if launched else None
    assert shortfall(SPEC, mesh_config(2), wanted, members, found, pool).partition(" ")[0] == lacking


def test_free_memory_stays_within_a_containers_limit(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert hardware.free_memory("", tmp_path) > 1000
    (tmp_path / "memory.max").write_text("1000\n")
    assert hardware.free_memory("", tmp_path) == 700


def serving(**groups):
    defaults = {item.name: item.type() for item in fields(ServeConfig)}
    return ServeConfig(**defaults | {"model": ModelConfig(dtype="bfloat16")} | groups)


def share_on(*gibibytes, fp8=True, **groups):
    return with_gpu_share(
        serving(**groups), SPEC, [(size * GIB, size * GIB) for size in gibibytes], 1, fp8
    ).ffn_gpu_share


def test_a_gpu_gets_the_experts_that_fit_beside_a_useful_pool():
    assert share_on() is share_on(24) is None
    assert share_on(3) == 0
    assert 0 < share_on(8) < share_on(12) < share_on(16) < 1
    assert share_on(12, 12) > share_on(12)  # attention has one of its own
    assert share_on(12, engine=EngineConfig(kv_cache_memory_bytes=4 * GIB)) < share_on(12)
    assert share_on(12, layout=LayoutConfig(enable_eplb=True)) < share_on(12)
    assert share_on(12, model=ModelConfig(dtype="bfloat16", quantization="int4")) is None
    in_fp8 = ModelConfig(dtype="bfloat16", quantization="fp8")
    assert share_on(8, model=in_fp8) > share_on(8, model=in_fp8, fp8=False) == share_on(8)  # widened in memory
    assert share_on(8, host=HostConfig(ffn_device="cuda")) is share_on(8, layout=LayoutConfig(ffn_ep=2)) is None
    assert share_on(24, layout=LayoutConfig(ffn_gpu_share=0.3)) == 0.3
    with pytest.raises(StartupError, match="needs a GPU"):
        share_on(layout=LayoutConfig(ffn_gpu_share=0.3))
    with pytest.raises(StartupError, match="--ffn-device cuda puts all experts there"):
        share_on(8, layout=LayoutConfig(ffn_gpu_share=0.3), host=HostConfig(ffn_device="cuda"))


def test_beside_a_cpu_each_worker_is_told_its_shard():
    crew = Crew(serving(layout=LayoutConfig(ffn_gpu_share=0.3)), [GPU], [GPU])
    flags = [" ".join(hand.flags) for role in ("attention", "ffn") for hand in crew.hands(role)]
    assert flags == ["--device cuda", "--device cuda --shard 0", "--device cpu --shard 1"]
    assert (crew.gpu_processes, crew.shares_gpus) == (2, True)


@pytest.mark.parametrize(("cores", "threads"), [(2, 1), (8, 6), (16, 13)])
def test_a_cpus_threads_leave_cores_to_those_that_spin(monkeypatch, cores, threads):
    monkeypatch.setattr("afmesh.runtime.hardware.usable_cores", lambda: cores)
    assert [hand.threads for hand in Crew(serving(), [GPU], []).hands("ffn")] == [threads]
    assert [hand.threads for hand in Crew(serving(), [], []).hands("ffn")] == [cores]


def test_a_worker_is_stopped_only_when_no_sender_can_need_it():
    crew, pids = Crew(serving(), [], []), [10, 11]

    def stopped(sets, senders_on):
        view = MeshView(config=mesh_config(1), members=workers(2, senders_on))
        return crew.to_stop("ffn", pids, view, replace(Placement.of(SPEC, sets), number=5))

    assert (stopped(2, 5), stopped(1, 4), stopped(1, 5)) == ([], [], [11])
    view = MeshView(members=workers(1, 1))
    assert crew.to_stop("attention", [2, 1], view, Placement.of(SPEC)) == [2]  # which is not ready


def test_the_cpus_experts_stream_where_the_gpu_has_room():
    def streaming(*gibibytes, **groups):
        config, memory = serving(**groups), [(size * GIB, size * GIB) for size in gibibytes]
        config = replace(config, layout=with_gpu_share(config, SPEC, memory, 1))
        return streamers(config, SPEC, memory, 1, True)

    on_cpu, never = HostConfig(ffn_device="cpu"), HostConfig(stream_experts=False)
    assert [streaming(size) for size in (3, 8, 16, 24)] == [0, 1, 1, 0]
    assert [streaming(*sizes, host=on_cpu) for sizes in ([3], [3, 3], [24])] == [0, 0, 1]
    assert [streaming(size, host=on_cpu, layout=LayoutConfig(ffn_ep=4)) for size in (6, 24)] == [0, 4]
    assert not streaming(12, host=never)
    assert share_on(12) < share_on(12, host=never) == share_on(12, model=ModelConfig(dtype="float16"))
    assert not streaming(12, model=ModelConfig(dtype="float16"))
    for sizes in ([12], [12, 12]):
        assert streaming(*sizes)
        assert not streaming(*sizes, layout=LayoutConfig(ffn_gpu_share=share_on(*sizes, host=never)))


def test_only_the_first_workers_on_the_cpu_stream():
    def streaming(**layout):
        crew = Crew(serving(layout=LayoutConfig(**layout)), [GPU], [GPU] * ("ffn_ep" not in layout), streamers=1)
        return ["--stream-experts" in hand.flags for hand in (*crew.hands("attention"), *crew.hands("ffn"))]

    assert streaming(ffn_gpu_share=0.3) == [False, False, True]
    assert streaming(ffn_ep=3) == [False, True, False, False]
