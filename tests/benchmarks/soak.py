"""Mixed load, with one fault after another. Fails if a request is lost or changed.

make benchmark ARGS="soak [--minutes 30] [--seed 0]"
"""

import argparse
import contextlib
import random
import shutil
import signal
import socket
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from afmesh.runtime.lifecycle import CANNOT_START
from benchmarks.load import row
from benchmarks.witnesses import Witnesses
from support import damage
from support.checkpoints import alter_weights
from support.faults import SMALL, settled_links
from support.mesh import HandMadeMesh, Process, wait_until

COUNTS = {"registry": 1, "attention": 2, "ffn": 4}
SIZES = "--ffn-ep", 2, "--ffn-replicas", 2
CALM_SECONDS, FAULT_SECONDS = 5, 5  # after the second, a frozen process wakes and a dead one is replaced


class Soak:
    def __init__(self, mesh, model, seed):
        self._mesh, self._client, self._model = mesh, mesh.client, model
        self._chance = random.Random(seed)
        self._running = {role: [self._start(role) for _ in range(count)] for role, count in COUNTS.items()}
        # These are frozen but never ended, so that a leak has the whole run to show.
        self.veterans = {"router": mesh.start("router")} | {
            role: self._running[role][0] for role in ("attention", "ffn")
        }
        self.mend()

    def faults(self):
        """Every kind in turn, in a new order each time."""
        signals = signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM
        kinds = {f"{role}: {number.name}": partial(self.send, role, number) for role in COUNTS for number in signals}
        kinds |= {f"{role}: a hung engine": partial(self.hang, role) for role in ("attention", "ffn")}
        others = (
            self.both_holders_leave, self.unreachable_spare, self.other_weights, self.nan_logits, self.huge_prompts,
            self.a_thousand_prompts, self.idle_connections, self.unread_stream, self.two_resizings,
        )  # fmt: skip
        kinds |= {fault.__name__.replace("_", " "): fault for fault in others}
        while True:
            yield from self._chance.sample(sorted(kinds.items()), len(kinds))

    def mend(self):
        for role, running in self._running.items():
            running[:] = [one if one.popen.poll() is None else self._start(role) for one in running]
        self._mesh.wait_ready(attention=2, ffn=4)
        settled_links(self._client)

    def _start(self, role, fault="hang"):
        return self._mesh.start(role, *SMALL * (role == "attention"), fault=fault * (role != "registry"))

    def _mortals(self, role):
        return [one for one in self._running[role] if one not in self.veterans.values()]

    def send(self, role, number):
        frozen = number == signal.SIGSTOP
        victim = self._chance.choice(self._running[role] if frozen else self._mortals(role))
        victim.popen.send_signal(number)
        time.sleep(FAULT_SECONDS)
        if frozen:
            assert psutil.Process(victim.pid).status() == psutil.STATUS_STOPPED
            victim.popen.send_signal(signal.SIGCONT)
        else:
            assert victim.wait() == (0 if number == signal.SIGTERM else -number)

    def hang(self, role):
        victim = self._chance.choice(self._mortals(role))
        victim.popen.send_signal(signal.SIGUSR2)
        assert victim.wait() == 1
        assert "in stuck_kernel" in victim.log

    def both_holders_leave(self):
        """A holder of the other shard has to move."""
        shards = {member["pid"]: member["shard"] for member in self._client.members("ffn")}
        victims = [one for one in self._running["ffn"] if shards[one.pid] != shards[self.veterans["ffn"].pid]]
        for victim in victims:
            victim.popen.terminate()
        assert [victim.wait() for victim in victims] == [0, 0]
        assert {member["shard"] for member in self._client.members("ffn", "ready")} == {0, 1}

    def two_resizings(self):
        """The replicas become shards of their own, and go back."""
        for sizes in (("--ffn-ep", 4, "--ffn-replicas", 1), SIZES):
            with Process("scale", "--url", self._client.url, *sizes) as command:
                assert command.wait(120) == 0, command.log

    def unreachable_spare(self):
        """In the place of a replica, so that senders want it."""
        self.send("ffn", signal.SIGTERM)
        spare = self._start("ffn", "unreachable")
        name = spare.wait_for_log(r"joined as (\S+),")[1]
        wait_until(lambda: name in str(self._client.http.get("/ui/state").json()["missing"]), "status to name it", 60)
        time.sleep(FAULT_SECONDS)
        spare.popen.kill(), spare.wait()

    def other_weights(self):
        with tempfile.TemporaryDirectory() as kept:
            shutil.copytree(self._model, kept, dirs_exist_ok=True)
            alter_weights(self._model, "model.norm.weight", lambda tensor: tensor.neg_())
            assert self._mesh.processes.pop(self._start("ffn").pid).wait() == CANNOT_START
            for path in Path(kept).glob("*.safetensors"):
                shutil.copy(path, self._model)

    def nan_logits(self):
        for length in range(1, 300, 10):
            damage.fails(self._client, [5] * length + [damage.poison_id(self._model)])

    def huge_prompts(self):
        def ask(size):
            return self._client.http.post("/v1/completions", json={"prompt": "a b " * (size // 4)}).status_code

        with ThreadPoolExecutor(6) as pool:
            assert set(pool.map(ask, [1_500_000] * 5 + [10_000_000])) == {400}

    def a_thousand_prompts(self):
        assert len(self._client.complete([[5, 6 + index % 50] for index in range(1000)], 4)["choices"]) == 1000

    def idle_connections(self):
        """Half of them have sent a part of a request. The router must close them all."""
        with contextlib.ExitStack() as stack:
            address = "127.0.0.1", self._mesh.http_port
            connections = [stack.enter_context(socket.create_connection(address, timeout=120)) for _ in range(900)]
            for connection in connections[::2]:
                connection.sendall(b"POST /v1/completions HTTP/1.1\r\n")
            assert self._client.healthy()
            for connection in connections:
                while connection.recv(4096):
                    pass

    def unread_stream(self):
        body = self._client.body([5], 800, n=8, logprobs=20, stream=True)
        with self._client.http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200
            time.sleep(3 * FAULT_SECONDS)


def usage(process):
    own = psutil.Process(process.pid)
    return {"MiB": own.memory_info().rss >> 20, "threads": own.num_threads(), "descriptors": own.num_fds()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    injected, used = defaultdict(list), defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as folder,
        HandMadeMesh(model := damage.save_damaged(folder, max_position_embeddings=1 << 17), *SIZES, fork=False) as mesh,
    ):
        soak = Soak(mesh, model, arguments.seed)
        witnesses, end = Witnesses(mesh.client, model, arguments.seed), time.monotonic() + 60 * arguments.minutes
        with witnesses.at_work():
            for name, fault in soak.faults():
                time.sleep(CALM_SECONDS)
                for role, process in soak.veterans.items():
                    for what, amount in usage(process).items():
                        used[role, what].append(amount)
                if (began := time.monotonic()) > end:
                    break
                print(name, flush=True)
                fault()
                injected[name].append((began, time.monotonic()))
                soak.mend()

    print(f"\n{sum(map(len, injected.values()))} faults, {witnesses}")
    for name, periods in sorted(injected.items()):
        row(name, "longest pauses, s: " + ", ".join(f"{witnesses.longest_pause(*period):.2f}" for period in periods))
    for (role, what), amounts in used.items():
        fifths = (amounts[len(amounts) * n // 5 - 1] for n in range(1, 6))
        row(role, f"{what} at each fifth of the run: " + ", ".join(map(str, fifths)))
    raise SystemExit(bool(witnesses.wrong))


if __name__ == "__main__":
    main()
