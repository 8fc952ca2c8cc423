"""Real afmesh processes, and a client for them."""

import contextlib
import itertools
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import typer
from prometheus_client.parser import text_string_to_metric_families

from afmesh.cli.main import app
from afmesh.runtime.config import to_text
from afmesh.runtime.lifecycle import CANNOT_START
from support import sabotage
from support.forking import Fork

AFMESH = [sys.executable, "-m", "afmesh.cli.main"]
START_SECONDS = 240
# Every other one, as gRPC's default port is the next.
_PORTS = itertools.count(20000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]), 2)


def wait_until(condition, what, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.02)
    return result


def free_port():
    """One that stays free: the kernel hands none of these out, and each pytest process has its own."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_PORTS)))
            return port


class Process:
    def __init__(self, *arguments, env=None, command=AFMESH, fork=False, **popen):
        self._arguments = list(map(str, arguments))
        self._log = tempfile.NamedTemporaryFile("ab", suffix=".log")  # noqa: SIM115
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | (env or {})
        if fork:
            self.popen = Fork(self._arguments, self._log.name, environment)
        else:
            self.popen = subprocess.Popen(
                [*command, *self._arguments], stdout=self._log, stderr=self._log, env=environment, **popen
            )
        self.pid = self.popen.pid

    @property
    def log(self):
        with open(self._log.name, errors="replace") as file:
            return file.read()

    def wait_for_log(self, pattern, timeout=START_SECONDS):
        def found():
            ended = self.popen.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, f"it exited with {self.popen.returncode} before logging {pattern!r}"
            return match

        return wait_until(found, f"{pattern!r} in the log", timeout)

    def wait(self, timeout=60):
        return self.popen.wait(timeout)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is not None and self.popen.poll() is None:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self.pid).children():
                    if {"attention", "ffn"} & set(child.cmdline()):
                        child.send_signal(signal.SIGUSR1)  # their stacks go to the log
                time.sleep(0.3)
        self.popen.send_signal(signal.SIGCONT)
        self.popen.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(2 if kind else 20)
        self.popen.kill()
        self.popen.wait()
        if kind is not None:
            print(f"--- log of {self._arguments}\n{self.log[-8000:]}")
        self._log.close()


class Client:
    def __init__(self, url, api_key=None):
        self.url, self.process = url, None
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(base_url=url, timeout=120, headers=headers, trust_env=False, verify=False)

    def healthy(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200

    def members(self, role=None, state=None):
        members = self.http.get("/mesh").json()["members"]
        return [m for m in members if role in (None, m["role"]) and state in (None, m["state"])]

    def metrics(self, worker=None):
        """Each metric, less its prefix, summed over the workers."""
        totals = Counter()
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                if worker in (None, sample.labels.get("worker")):
                    totals[sample.name.removeprefix("afmesh_")] += sample.value
        return totals

    def each(self, role, metric):
        """One metric, by worker."""
        return {member["id"]: self.metrics(member["id"])[metric] for member in self.members(role)}

    @staticmethod
    def body(prompt, count, **more):
        return {
            "prompt": prompt,
            "max_tokens": count,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        } | more

    def complete(self, prompt, count, **more):
        response = self.http.post("/v1/completions", json=self.body(prompt, count, **more))
        assert response.status_code == 200, response.text + (self.process.log[-4000:] if self.process else "")
        return response.json()

    def tokens(self, prompt, count, **more):
        return self.complete(prompt, count, **more)["choices"][0]["token_ids"]

    def tokens_at_once(self, prompts, count, **more):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.tokens(prompt, count, **more), prompts))

    def events(self, prompt, count, **more):
        with self.http.stream(
            "POST", "/v1/completions", json=self.body(prompt, count, stream=True, **more)
        ) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line[6:])

    def wait_idle(self, timeout=10):
        def idle():
            now = self.metrics()
            return not (now["attention_kv_pages_used"] or now["attention_requests_waiting"])

        wait_until(idle, "the KV pool to empty", timeout)


@contextlib.contextmanager
def serve(model, *flags, device="cpu", api_key=None, **popen):
    """`afmesh serve`, ready for requests. The client also has `process` and `grpc_address`."""
    devices = ["--attention-device", device, "--ffn-device", device]
    key = ["--api-key", api_key] if api_key else []
    with Process("serve", model, "--port", 0, *devices, *key, *flags, **popen) as process:
        url, grpc_address = process.wait_for_log(r"is serving .* at (\S+)/v1 \(gRPC: (\S+)\)").groups()
        client = Client(url, api_key)
        client.process, client.grpc_address = process, grpc_address
        with client.http:
            yield client


def loop_threads(pid):
    names = {}
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            names[int(task.name)] = (task / "comm").read_text()
    return [thread for thread, name in names.items() if name == "loop\n"]


def command_of(process):
    """Empty once it has ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class HandMadeMesh(contextlib.ExitStack):
    """Services started one by one, with nothing to restart them. Those on the CPU are forked, unless told otherwise."""

    def __init__(self, model, *registry_flags, device="cpu", env=None, fork=True):
        super().__init__()
        self._fork = fork and device == "cpu"
        self.processes = {}
        self.registry_host = "127.0.0.1"
        self.registry_port, self.http_port = free_port(), free_port()
        self.client = Client(f"http://127.0.0.1:{self.http_port}")
        self.callback(self.client.http.close)
        self._registry_arguments = (model, "--port", self.registry_port, *registry_flags)
        self._device = device
        self._env = {"OMP_NUM_THREADS": "1"} | (env or {})

    def start(self, role, *flags, fault="", **popen):
        """`fault` is one of those in sabotage.py."""
        own = {
            "registry": self._registry_arguments,
            "router": ("--port", self.http_port, "--grpc-port", 0),
        }.get(role, ("--device", self._device))
        join = () if role == "registry" else ("--registry", f"{self.registry_host}:{self.registry_port}")
        env = self._env | popen.pop("env", {})
        fork = self._fork and not popen and "vllm" not in flags  # vLLM's ranks import their parent's main module
        if fault:
            env[sabotage.VARIABLE], popen["command"] = fault, sabotage.COMMAND
        process = self.enter_context(Process(role, *own, *join, *flags, env=env, fork=fork, **popen))
        self.processes[process.pid] = process
        return process

    def __exit__(self, *failure):
        if failure[0] is None:  # otherwise each shows its log first
            for process in self.processes.values():
                process.popen.kill()
        return super().__exit__(*failure)

    @property
    def log(self):
        return "".join(process.log for process in self.processes.values())

    def busiest(self, role):
        """The worker of a role that has done the most."""
        counter = {"ffn": "ffn_frames_total", "attention": "attention_tokens_total"}[role]
        members = self.client.members(role, "ready")
        return self.processes[max(members, key=lambda member: self.client.metrics(member["id"])[counter])["pid"]]

    def wait_ready(self, **counts):
        def ready():
            refused = [process for process in self.processes.values() if process.popen.poll() == CANNOT_START]
            assert not refused, refused[0].log
            return self.client.healthy() and all(len(self.client.members(r, "ready")) == n for r, n in counts.items())

        wait_until(ready, f"a healthy mesh with {counts}", START_SECONDS)


@contextlib.contextmanager
def assemble(model, *flags, env=None):
    """The mesh that `serve` would start on the CPU, forked. For tests that need nothing of the launcher.

    The client also has `mesh`. As under the launcher, each service finds its own flags among the variables.
    """
    command = typer.main.get_command(app).commands["serve"]
    given = command.make_context("serve", [model, *map(str, flags)]).params
    changed = [flag for flag in command.params if given[flag.name] not in (flag.default, ())]
    variables = {flag.envvar: to_text(given[flag.name]) for flag in changed}
    ffn = math.prod(given[f"ffn_{way}"] for way in ("ep", "tp", "pp", "replicas"))
    counts = {"attention": given["attention"], "ffn": 0 if given["colocated"] else ffn}
    with HandMadeMesh(model, env=variables | (env or {})) as mesh:
        mesh.start("registry")
        for role in ["router", *Counter(counts).elements()]:
            mesh.start(role)
        mesh.wait_ready(**counts)
        mesh.client.mesh = mesh
        yield mesh.client
