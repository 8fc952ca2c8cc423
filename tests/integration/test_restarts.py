"""Workers are replaced under load, and no request waits."""

import signal
import time

import psutil
import pytest

from afmesh.runtime.lifecycle import CANNOT_START, DRAIN_SECONDS
from support.faults import SMALL, Trial, settled_links, start_mesh, undisturbed
from support.mesh import HandMadeMesh, wait_until

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def shards(client):
    return {member["pid"]: member["shard"] for member in client.members("ffn", "ready")}


def holder(mesh, shard):
    return next(mesh.processes[pid] for pid, held in shards(mesh.client).items() if held == shard)


@pytest.mark.parametrize("device", DEVICES)
def test_every_process_of_a_sharded_mesh_is_replaced_under_load(model, device):
    with HandMadeMesh(model, "--dtype", "float32", "--ffn-ep", 2, "--ffn-pp", 2, device=device) as mesh:
        client = start_mesh(mesh, ffn=4)
        with undisturbed(client, model):
            for shard in (3, 2, 1, 0):  # youngest first, so that a newcomer has the wrong shard
                old = holder(mesh, shard)
                new = mesh.start("ffn")
                mesh.wait_ready(ffn=5)
                assert (shards(client)[new.pid] == shard) == (shard == 0)
                old.popen.terminate()
                assert old.wait() == 0
                assert shards(client)[new.pid] == shard
            mesh.start("attention", *SMALL)
            mesh.wait_ready(attention=2)
            mesh.attention[0].popen.terminate()
            assert mesh.attention[0].wait() == 0
        assert mesh.log.count("moving to shard") == 3
        assert "no link to" not in mesh.log
        assert "lost attention" not in mesh.log


def test_routers_hear_from_an_attention_worker_itself_that_it_drains(model):
    """The registry's word may come too late, and here never does."""
    with HandMadeMesh(model) as mesh:
        client = start_mesh(mesh, attention=3)
        busy, idle, _ = mesh.attention
        mesh.registry.popen.kill(), mesh.registry.wait()
        with undisturbed(client, model):
            busy.popen.terminate()
            assert busy.wait(DRAIN_SECONDS / 2) == 0
        idle.popen.terminate()
        assert idle.wait(DRAIN_SECONDS / 2) == 0
        with undisturbed(client, model):
            time.sleep(1.2)  # in which the router looks at its last view again
        assert "lost attention" not in mesh.log


def test_a_rollout_that_does_not_wait_for_the_old_workers_to_end(model):
    """As a Deployment with a surge of one: the next pod starts as soon as an old one has been told to stop."""
    with HandMadeMesh(model, "--ffn-ep", 3) as mesh:
        client = start_mesh(mesh, ffn=3)
        old = [holder(mesh, shard) for shard in (2, 0, 1)]
        with undisturbed(client, model):
            for worker in old:
                mesh.start("ffn").wait_for_log(r"\bready\n")
                worker.popen.terminate()
            assert [worker.wait() for worker in old] == [0, 0, 0]
            wait_until(lambda: sorted(shards(client).values()) == [0, 1, 2], "the shards to be dealt out")
        assert "no link to" not in mesh.log


def test_a_pinned_worker_stays_and_a_drain_without_a_successor_ends_at_its_deadline(model):
    with HandMadeMesh(model, "--ffn-ep", 2) as mesh:
        mesh.start("registry"), mesh.start("router"), mesh.start("attention", *SMALL)
        pinned = [mesh.start("ffn", "--shard", 1, fault="brief_drain,3") for _ in range(2)]
        first = mesh.start("ffn", "--shard", 0, fault="brief_drain,3")
        mesh.wait_ready(attention=1, ffn=3)
        client = mesh.client

        first.popen.terminate()
        first.wait_for_log("draining: serving until")
        assert len(client.tokens([5], 3)) == 3
        assert first.wait() == 0
        assert "leaving, though no worker has taken over shard 0" in first.log
        assert shards(client) == {worker.pid: 1 for worker in pinned}

        wrong = mesh.start("ffn", "--shard", 2)
        assert wrong.wait() == CANNOT_START
        assert "the mesh's shards are 0 to 1" in wrong.log


def test_a_surplus_worker_takes_over_a_shard_whose_holder_was_killed(model):
    with HandMadeMesh(model, "--ffn-tp", 2) as mesh:
        client = start_mesh(mesh, ffn=3)
        [lone] = [shard for shard in (0, 1) if list(shards(client).values()).count(shard) == 1]
        Trial(client).through(holder(mesh, lone).popen.kill)
        assert sorted(shards(client).values()) == [0, 1]


@pytest.mark.parametrize("fault", ["unreachable", "deaf"])
def test_a_broken_spare_never_hurts(model, fault):
    with HandMadeMesh(model) as mesh:
        client = start_mesh(mesh, attention_flags=("--microbatches", 2))
        [attention] = mesh.attention
        with undisturbed(client, model):
            spare = mesh.start("ffn", fault=fault)
            name = spare.wait_for_log(r"joined as (\S+),")[1]
            if fault == "deaf":  # which would take the whole wait for a greeting to show
                spare.wait_for_log("the fault has fired")
                spare.popen.kill()
            wait_until(lambda: attention.log.count(f"no link to {name}") >= 1 + (fault != "deaf"), "its tries")
            if fault != "deaf":
                missing = client.http.get("/ui/state").json()["missing"]
                assert any(what.startswith("a link from attention-") and f" to {name}: " in what for what in missing)
        assert attention.log.count(" reaches ") == 2


def test_the_death_of_ffn_workers_leaves_no_descriptor_behind(model):
    with HandMadeMesh(model) as mesh:
        client = start_mesh(mesh, attention_flags=("--microbatches", 2))
        attention, worker = psutil.Process(mesh.attention[0].pid), mesh.ffn[0]

        def replace(number):
            nonlocal worker
            worker.popen.send_signal(number)
            worker, gone = mesh.start("ffn"), worker
            gone.wait()
            mesh.wait_ready(ffn=1)
            settled_links(client)
            client.tokens([5], 3)

        replace(signal.SIGKILL)
        before = min(attention.num_fds() for _ in range(100))
        for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
            replace(number)
        wait_until(lambda: attention.num_fds() <= before, "descriptors to close")
