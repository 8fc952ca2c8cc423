"""Starting and stopping: any order, clear refusals, restarts, and nothing left behind."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pynvml
import pytest

from afmesh.registry.service import LEASE_SECONDS
from afmesh.runtime.lifecycle import CANNOT_START
from support.checkpoints import random_prompts, reference
from support.faults import SMALL, Trial, settled_links, start_streams
from support.mesh import Client, HandMadeMesh, Process, assemble, free_port, serve, wait_until


@pytest.fixture(scope="module")
def idler(model):
    with assemble(model, "--attention", 3, "--ffn-replicas", 2, "--disable-uvicorn-access-log", *SMALL) as client:
        settled_links(client)
        client.tokens_at_once([[5], [6], [7]], 2)
        client.idle_since, client.log_then = time.monotonic(), client.mesh.log
        yield client


@pytest.fixture(scope="module", autouse=True)
def start_idling(request):
    """The idle mesh's time passes while the other tests of this file run."""
    if any("idler" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("idler")


def refusal(*arguments, **popen):
    with Process(*arguments, **popen) as process:
        assert process.wait() in (CANNOT_START, 2)
        assert "Traceback" not in process.log
        return process.log


def test_services_start_in_any_order_and_say_what_they_wait_for(model):
    with HandMadeMesh(model, "--ffn-tp", 2) as mesh:
        attention, router = mesh.start("attention", *SMALL), mesh.start("router")
        for process in (attention, router):
            process.wait_for_log(f"waiting for the registry at 127.0.0.1:{mesh.registry_port}")
        mesh.start("registry"), mesh.start("ffn")
        attention.wait_for_log("waiting for an FFN worker for .*shard 1")
        wait_until(lambda: mesh.client.members("ffn", "ready"), "the first shard")
        assert "shard 1" in mesh.client.http.get("/health").json()["reason"]
        assert mesh.client.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
        mesh.start("ffn")
        mesh.wait_ready()
        assert len(mesh.client.tokens([5], 3)) == 3


@pytest.mark.parametrize("command", ["serve --port", "serve --port 0 --grpc-port", "registry --port", "router --port"])
def test_a_taken_port_is_named(model, command):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        log = refusal(*command.split(), port, *([] if "router" in command else [model]))
    assert f"cannot listen on 127.0.0.1:{port}" in log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ffn-ep 8", "Any layout works up to --ffn-ep 7 --ffn-tp 5 --ffn-pp 3"),
        ("--max-model-len 5000", "the model has 1024 positions"),
        ("--colocated --ffn-tp 2", "--colocated has no FFN workers"),
        ("--microbatches 0", "--microbatches"),
        ("--net-device eth99", "eth99 does not exist here; choose from"),
        (
            "--kv-cache-memory-bytes 100",
            "serve     cannot start: the attention process exited with status 78: the KV pool",
        ),
        ("--ssl-certfile missing.pem", "cannot load a certificate"),
    ],
)
def test_serve_gives_up_with_the_cause(model, flags, cause):
    assert cause in refusal(
        "serve",
        model,
        "--port",
        0,
        "--attention-device",
        "cpu",
        "--ffn-device",
        "cpu",
        *flags.split(),
        env={"COLUMNS": "200"},
    )


def test_a_damaged_model_is_refused(checkpoint, tmp_path):
    folder = Path(shutil.copytree(checkpoint("llama"), tmp_path / "model"))
    os.truncate(folder / "model.safetensors", 20_000)
    assert "cannot read model." in refusal("serve", folder, "--port", 0)
    (folder / "model.safetensors").unlink()
    assert "has no model.safetensors" in refusal("serve", folder, "--port", 0)
    (folder / "config.json").write_text(json.dumps({"architectures": ["GPT2LMHeadModel"]}))
    assert "GPT2LMHeadModel is not supported" in refusal("serve", folder, "--port", 0)
    offline = {"HF_HUB_OFFLINE": "1"}
    assert "absent is not a folder, nor a name" in refusal("serve", tmp_path / "absent", "--port", 0, env=offline)


def test_flags_come_from_the_environment_too_and_only_workers_load_torch(model):
    with serve(model, env={"AFMESH_SERVED_MODEL_NAME": "named", "AFMESH_FFN_PP": "2"}) as client:
        assert client.http.get("/v1/models").json()["data"][0]["id"] == "named"
        assert client.http.post(
            "/v1/chat/completions", json={"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
        ).is_success
        members = [*client.members(), {"role": "launcher", "pid": client.process.pid}]
        with_torch = [m["role"] for m in members if "libtorch" in Path(f"/proc/{m['pid']}/maps").read_text()]
        assert sorted(with_torch) == ["attention", "ffn", "ffn"]
        listening = [
            c.laddr.ip for m in members for c in psutil.Process(m["pid"]).net_connections() if c.status == "LISTEN"
        ]
        assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}


def test_serve_restarts_what_dies_and_lets_streams_finish_when_told_to_stop(model):
    with serve(model, *SMALL) as client:
        trial = Trial(client)

        def kill(*roles):
            for member in [member for member in client.members() if member["role"] in roles]:
                os.kill(member["pid"], signal.SIGKILL)

        trial.through(lambda: kill("registry", "attention", "ffn"))
        kill("router")
        for role in ("registry", "attention", "ffn", "router"):
            client.process.wait_for_log(f"the {role} process was ended by SIGKILL; starting it again", 30)
        wait_until(client.healthy, "the new router")
        trial.through(client.process.popen.terminate)
        assert client.process.wait() == 0


def is_free(port):
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True


def gpu_processes():
    pynvml.nvmlInit()
    return {p.pid for p in pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))}


@pytest.mark.parametrize(
    ("number", "stage", "device"),
    [
        (signal.SIGINT, "listening on", "cpu"),
        (signal.SIGKILL, "listening on", "cpu"),
        (signal.SIGTERM, "joined as", "cpu"),
        (signal.SIGINT, "is serving", "cpu"),
        (signal.SIGKILL, "is serving", "cpu"),
        pytest.param(signal.SIGTERM, "is serving", "cuda", marks=pytest.mark.gpu),
        pytest.param(signal.SIGKILL, "is serving", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_nothing_outlives_the_launcher(model, request, number, stage, device):
    tmp_path = Path(tempfile.mkdtemp())  # a short path, as MPS puts sockets there
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    port, mark = free_port(), {"TMPDIR": str(tmp_path)}  # every descendant inherits it, daemons too
    flags = ("--port", port, "--grpc-port", 0, "--attention-device", device, "--ffn-device", device, *SMALL)

    def descendants():
        found = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                found |= {process.pid} if process.environ().get("TMPDIR") == str(tmp_path) else set()
        return found

    with Process("serve", model, *flags, env=mark) as launcher:
        launcher.wait_for_log(stage)
        pids = descendants()
        assert len(pids) >= (7 if device == "cuda" else 5)
        mapped = set()
        for pid in pids:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a janitor lasts only a moment
                lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
                mapped |= {line.split()[5] for line in lines if "/dev/shm" in line}
        if stage == "is serving":
            start_streams(Client(f"http://127.0.0.1:{port}"), [([5], {})])
        launcher.popen.send_signal(number)
        launcher.wait()
    wait_until(lambda: not descendants(), "the processes to end", 10)
    wait_until(lambda: is_free(port), "the port to be free", 10)
    assert not [path for path in mapped if os.path.exists(path)]
    segments = Path("/proc/sysvipc/shm")
    wait_until(
        lambda: not any(int(line.split()[4]) in pids for line in segments.read_text().splitlines()[1:]),
        "their shared memory to go",
        10,
    )
    assert not list(tmp_path.glob("afmesh*"))
    if device == "cuda":
        wait_until(lambda: not pids & gpu_processes(), "the GPU memory to be freed", 10)


def test_a_spawned_process_ends_though_its_service_died_before_it_could_look():
    late = (
        "import sys, time; from afmesh.runtime.lifecycle import follow_spawner\n"
        "sys.stdin.read(); follow_spawner(); time.sleep(20); print('outlived')"
    )
    service = (
        "import subprocess, sys; from afmesh.runtime.lifecycle import LogConfig, run_service\n"
        "async def main(_): subprocess.Popen([sys.executable, '-c', sys.argv[1]])\n"
        "run_service('test', main, LogConfig())"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", service, late], **pipes) as process:
        assert process.wait(30) == 0
        assert process.communicate() == (b"", b"")  # the pipes close when the orphan ends


def test_a_mesh_that_idled_past_its_timeouts_still_has_its_links(idler, model):
    time.sleep(max(idler.idle_since + LEASE_SECONDS + 2 - time.monotonic(), 0))  # the longest timer of an idle mesh
    prompts = random_prompts(4, 5, 6, seed=4)
    assert idler.tokens_at_once(prompts, 10) == [reference(model).greedy(prompt, 10) for prompt in prompts]
    assert idler.mesh.log == idler.log_then


@pytest.mark.parametrize(
    ("flags", "env", "dtype"),
    [
        ("", {"_AFMESH_HAS_GPUS": "1"}, "bfloat16"),
        ("--ffn-gpu-share 0.5", {}, "bfloat16"),
        ("--dtype float32", {"_AFMESH_HAS_GPUS": "1"}, "float32"),
    ],
)
def test_a_cpus_worker_that_joins_first_does_not_choose_the_gpus_dtype(model, flags, env, dtype):
    with HandMadeMesh(model, *flags.split(), env=env) as mesh:
        mesh.start("registry")
        assert mesh.start("ffn", "--shard", 0).wait_for_log(r"joined as \S+, in (\w+)")[1] == dtype
