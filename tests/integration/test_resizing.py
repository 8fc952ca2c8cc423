"""Experts move and meshes are resized under load, with transformers' text all through."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from afmesh.runtime import network
from afmesh.runtime.lifecycle import CANNOT_START
from afmesh.v1.registry_pb2 import Scaling
from support.checkpoints import random_prompts, reference
from support.faults import SMALL, start_mesh, undisturbed, unharmed
from support.mesh import HandMadeMesh, Process, command_of, serve, wait_until
from support.status import status

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOKEN = {"AFMESH_MESH_TOKEN": "between-us"}


def scale(client, *flags, env=None):
    """Its exit status and its words."""
    with Process("scale", "--url", client.url, *flags, env=env) as command:
        return command.wait(240), command.log


def ask(client, **sizes):
    return client.http.post("/mesh/scale", params=sizes, headers={"Authorization": "Bearer between-us"}).json()


def arrived(client):
    state = ask(client)
    return "sizes" in state and not state.keys() & {"layers_left", "waiting_for"}


def placement(client):
    shown = client.http.get("/mesh", params={"experts": True}).json()
    return shown["placement"] | shown["experts"] | shown["balance"]


def assert_on_one_table(client, sets):
    """With every expert held."""
    table = wait_until(lambda: (own := placement(client))["settled"] and own, "all workers to be on one table")
    assert all(all(layer) for layer in table["holders"])
    assert {rank for layer in table["holders"] for holders in layer for rank in holders} == set(range(sets))


@pytest.mark.parametrize("device", DEVICES)
def test_afmesh_serve_is_resized_under_load(checkpoint, device):
    model = checkpoint("qwen2-moe")  # with a shared expert and a dense layer
    with serve(model, "--ffn-ep", 2, "--dtype", "float32", *SMALL, device=device, api_key="key") as client:
        launcher = psutil.Process(client.process.pid)
        with undisturbed(client, model):
            for flags, attention, ffn in (("--ffn-ep 3 --attention 2", 2, 3), ("--ffn-ep 1 --attention 1", 1, 1)):
                code, words = scale(client, *flags.split())
                assert code == 0, words
                assert words.startswith("Toward --attention")
                assert words.endswith(f"The mesh runs with --attention {attention} --ffn-ep {ffn} --ffn-replicas 1.\n")
                assert (len(client.members("attention")), len(client.members("ffn"))) == (attention, ffn)
                assert_on_one_table(client, ffn)
        wait_until(lambda: sum("ffn" in command_of(own) for own in launcher.children()) == 1, "the others to end")
        assert not re.search("no link to|lost attention|starting it again", client.process.log)

        before = placement(client)["number"]
        for flags, cause in (("--ffn-ep 8", "with 7 experts"), ("--attention 4000", "it does not fit: ")):
            code, words = scale(client, *flags.split())
            assert (code, words.startswith("error: nothing was changed"), cause in words) == (1, True, True), words
        assert client.http.post("/mesh/scale", params={"ffn_ep": 2}).status_code == 403  # with the API key
        assert "mesh token is missing or wrong" in scale(client, "--ffn-ep", 2, "--mesh-token", "key")[1]
        assert (placement(client)["number"], len(client.members("ffn"))) == (before, 1)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_another_user_of_the_host_cannot_resize(model):
    with HandMadeMesh(model) as mesh:
        registry = mesh.start("registry")
        mesh.start("router").wait_for_log("HTTP on")
        [member] = wait_until(
            lambda: mesh.client.healthy() is not None and mesh.client.members("registry"), "the router"
        )
        script = f"""
            import os, socket, sys
            os.setuid(65534)
            with socket.socket(socket.AF_UNIX) as own:
                own.connect({network.local_address(member["id"])!r})
                own.sendall(bytes([2, 16, 2]))
                sys.stdout.buffer.write(own.recv(999))
        """
        answer = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, check=True)
        assert "another user's" in Scaling.FromString(answer.stdout).refusal
        assert "resizing to" not in registry.log
        code, words = scale(mesh.client, "--ffn-ep", 2, "--timeout", 0.3)
        assert (code, "an FFN worker for shard 1. The mesh keeps working" in words) == (1, True), words


def test_workers_that_are_started_and_stopped_by_hand_follow_the_sizes(model):
    with HandMadeMesh(model, "--ffn-ep", 2, "--ffn-pp", 2, env=TOKEN) as mesh:
        client = start_mesh(mesh, ffn=4, attention_flags=("--microbatches", 2))
        first = mesh.processes[next(own["pid"] for own in client.members("ffn") if own["shard"] == 0)]
        with undisturbed(client, model):
            assert "an FFN worker for shard 4" in ask(client, ffn_ep=3)["waiting_for"]
            mesh.start("ffn"), mesh.start("ffn")
            wait_until(lambda: arrived(client), "three sets", 120)
            assert_on_one_table(client, 3)

            # As a Deployment that is scaled down: any worker may be the one that is told to stop.
            ask(client, ffn_ep=1)
            first.popen.terminate()
            assert first.wait() == 0
            code, words = scale(client, env=TOKEN)
            assert (code, len(re.findall(r"ffn-\w{6}\b", words.partition("You can stop")[2]))) == (0, 3), words
            assert_on_one_table(client, 1)
        assert "no link to" not in mesh.log


@pytest.mark.parametrize("victim", ["registry", "giver", "taker"])
def test_a_death_in_the_middle_of_a_move_ends_on_one_table(model, victim):
    with HandMadeMesh(model, "--ffn-ep", 2, env=TOKEN) as mesh:
        client = start_mesh(mesh, ffn=2)
        with unharmed(client, model):
            ask(client, ffn_ep=3)
            taker = mesh.start("ffn", fault="held_move,2")
            taker.wait_for_log("the fault has fired")
            assert ask(client)["layers_left"] > 0 or not placement(client)["settled"]
            dead = {"registry": mesh.registry, "giver": mesh.ffn[0], "taker": taker}[victim]
            dead.popen.kill(), dead.wait()
            mesh.start("registry" if victim == "registry" else "ffn")
            taker.popen.send_signal(signal.SIGUSR2)
            wait_until(lambda: arrived(client), "three sets", 120)
            assert_on_one_table(client, 3)
        assert ask(client)["sizes"]["ffn_ep"] == 3


def test_the_death_of_a_worker_whose_shard_is_being_emptied_needs_no_replacement(model):
    with HandMadeMesh(model, "--ffn-ep", 2, env=TOKEN) as mesh:
        mesh.start("registry"), mesh.start("router"), mesh.start("attention", *SMALL)
        taker, giver = mesh.start("ffn", "--shard", 0, fault="held_move,1"), mesh.start("ffn", "--shard", 1)
        mesh.wait_ready(attention=1, ffn=2)
        with unharmed(mesh.client, model):
            ask(mesh.client, ffn_ep=1)
            taker.wait_for_log("the fault has fired")
            giver.popen.kill(), giver.wait()
            taker.popen.send_signal(signal.SIGUSR2)
            wait_until(lambda: arrived(mesh.client), "one set")
            assert_on_one_table(mesh.client, 1)


def test_a_move_goes_on_when_the_event_loop_outruns_the_engine_thread(model):
    """No request is sent, so nothing but the new link can wake the sender."""
    with HandMadeMesh(model, env=TOKEN) as mesh:
        mesh.start("registry"), mesh.start("router"), mesh.start("ffn")
        mesh.start("attention", *SMALL, fault="outrun")
        mesh.wait_ready(attention=1, ffn=1)
        ask(mesh.client, ffn_ep=2)
        mesh.start("ffn")
        wait_until(lambda: arrived(mesh.client), "two sets", 60)
        assert_on_one_table(mesh.client, 2)


def test_a_sender_that_has_lost_the_registry_keeps_its_experts(model):
    with HandMadeMesh(model, "--ffn-ep", 2, env=TOKEN) as mesh:
        mesh.start("registry"), mesh.start("router"), mesh.start("ffn"), mesh.start("ffn")
        attention = mesh.start("attention", *SMALL, fault="cut_off")
        mesh.wait_ready(attention=1, ffn=2)
        client = mesh.client
        with undisturbed(client, model):
            attention.popen.send_signal(signal.SIGUSR2)
            wait_until(lambda: not client.members("attention"), "the registry to lose it")
            ask(client, ffn_ep=1)
            wait_until(lambda: ask(client).get("layers_left", 0) < 3, "a first step")
            [prompt] = random_prompts(20)
            assert client.tokens(prompt, 200) == reference(model).greedy(prompt, 200)
            assert not placement(client)["settled"]
            attention.popen.send_signal(signal.SIGUSR2)
            wait_until(lambda: arrived(client), "one set")


def test_experts_are_not_taken_from_a_checkpoint_that_has_changed(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    with HandMadeMesh(folder, "--ffn-ep", 2, env=TOKEN) as mesh:
        client = start_mesh(mesh, ffn=2)
        for file in folder.glob("*.safetensors"):
            save_file({name: -tensor for name, tensor in load_file(file).items()}, file)
        with undisturbed(client, model):
            ask(client, ffn_ep=1)
            wait_until(lambda: "has changed since this worker" in ask(client).get("waiting_for", ""), "the refusal")
            assert "cannot take: the checkpoint's " in str(client.http.get("/ui/state").json()["missing"])
            ask(client, ffn_ep=2)
            wait_until(lambda: arrived(client), "the way back")
            assert_on_one_table(client, 2)


@pytest.fixture(scope="module")
def skewed(checkpoint, tmp_path_factory):
    """Every token chooses the last two of its 12 experts, and mostly the one before them."""
    folder = shutil.copytree(checkpoint("glm4.5"), tmp_path_factory.mktemp("skewed") / "model")
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        for name in filter(lambda name: name.endswith("e_score_correction_bias"), tensors):
            tensors[name] = torch.tensor([0.0] * 9 + [0.4, 2, 2])
        save_file(tensors, file, {"format": "pt"})
    return str(folder)


EPLB = "--enable-eplb", "--eplb-config", json.dumps({"window_size": 100, "step_interval": 100})


@pytest.mark.parametrize("device", DEVICES)
def test_hot_experts_are_spread_and_copied_under_load(skewed, device):
    with HandMadeMesh(skewed, "--ffn-ep", 4, "--dtype", "float32", *EPLB, device=device) as mesh:
        client = start_mesh(mesh, ffn=4)
        with undisturbed(client, skewed):
            assert float(mesh.registry.wait_for_log(r"busiest shard has (\S+) times the mean; moving")[1]) > 2
            mesh.registry.wait_for_log("every worker is on placement")
            assert_on_one_table(client, 4)
            table = wait_until(lambda: ((own := placement(client))["imbalance"] or 9) < 1.3 and own, "an even load", 60)
            shown = status(client.url).stdout
        assert all(len(layer[11]) > 1 for layer in table["holders"])
        assert {own["expert"] for own in table["hottest"][:2]} <= {9, 10, 11}
        assert re.search(r"up to \d experts of each +ffn-\w+ +\d\d%", shown), shown
        assert re.search(r"Placement \d+: a layer's busiest shard has 1\.\d\d times the mean", shown), shown
        metrics = client.metrics()
        assert metrics["shard_experts"] == sum(
            len(holders) for layer in placement(client)["holders"] for holders in layer
        )
        assert metrics["ffn_layer_tokens_total"] == metrics["ffn_expert_tokens_total"] > 0


def test_beside_a_cpu_the_hot_experts_come_to_the_gpus_shard(skewed, monkeypatch):
    """Both shards are on the CPU here."""
    with HandMadeMesh(skewed, "--ffn-gpu-share", 0.34, "--dtype", "float32", *EPLB) as mesh:
        registry = mesh.start("registry")
        mesh.start("router"), mesh.start("attention", *SMALL)
        mesh.start("ffn", "--shard", 0), mesh.start("ffn", "--shard", 1)
        assert mesh.start("ffn").wait() == CANNOT_START
        mesh.processes.popitem()
        mesh.wait_ready(attention=1, ffn=2)
        assert placement(mesh.client)["holders"][0] == [[0]] * 4 + [[1]] * 8
        with undisturbed(mesh.client, skewed):
            registry.wait_for_log("every worker is on placement")
        for layer in placement(mesh.client)["holders"]:
            assert (layer[9:], layer.count([0])) == ([[0]] * 3, 4)
        assert "can change only --attention" in scale(mesh.client, "--ffn-ep", 2)[1]
        assert placement(mesh.client)["sizes"]["ffn_ep"] == 1
        monkeypatch.setenv("AFMESH_ATTENTION", "5")  # as where a mesh was started with it
        assert "runs with --attention 1 --ffn-ep 1 " in scale(mesh.client, "--ffn-ep", 1, "--timeout", 20)[1]


@pytest.mark.gpu
def test_a_gpu_and_a_cpu_compute_one_models_experts(skewed):
    flags = "--ffn-gpu-share", 0.5, "--dtype", "float32", *EPLB, *SMALL
    with serve(skewed, *flags, device="auto") as client, undisturbed(client, skewed):
        assert [own["device"] == "cpu" for own in sorted(client.members("ffn"), key=lambda own: own["shard"])] == [
            False,
            True,
        ]
        client.process.wait_for_log("every worker is on placement")
