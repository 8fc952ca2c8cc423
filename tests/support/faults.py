"""Streams that keep running while something is done to the mesh."""

import contextlib
import threading
import time
from itertools import pairwise

from afmesh.membership.replicas import replica_of_lane
from support.checkpoints import random_prompts, reference
from support.load import meanwhile
from support.mesh import wait_until

TOKENS = 250  # enough for a fault to land in the middle
SMALL = ("--kv-cache-memory-bytes", 32 << 20)


def start_mesh(mesh, attention=1, ffn=1, router_flags=(), attention_flags=(), worker_flags=()):
    mesh.registry, mesh.router = mesh.start("registry"), mesh.start("router", *router_flags)
    mesh.attention = [mesh.start("attention", *SMALL, *attention_flags, *worker_flags) for _ in range(attention)]
    mesh.ffn = [mesh.start("ffn", *worker_flags) for _ in range(ffn)]
    mesh.wait_ready(attention=attention, ffn=ffn)
    return mesh.client


@contextlib.contextmanager
def unharmed(client, model):
    """All through the block, streams give transformers' text."""
    prompts = random_prompts(5, 30, 70)
    expected = [reference(model).greedy(prompt, 40) for prompt in prompts]

    def load(begun, _):
        streams = [Stream(client, prompt, {}, 40) for prompt in prompts]
        assert [stream.outcome()[0] for stream in streams] == expected
        begun.set()

    with meanwhile(load):
        yield


@contextlib.contextmanager
def undisturbed(client, model):
    """Besides that, /health is 200 and no step is run again."""

    def probe(begun, done):
        assert client.healthy()
        begun.set(), done.wait(0.02)

    with unharmed(client, model), meanwhile(probe):
        yield
    metrics = client.metrics()
    assert metrics["attention_retried_steps_total"] == metrics["router_failovers_total"] == 0


def settled_links(client):
    """The links, once each has reached the replica that it stays with. One may first take whichever is ready."""

    def settled():
        state = client.http.get("/ui/state").json()  # which lists members by seniority
        senders = [member for member in state["members"] if member["role"] == "attention"]
        lanes = sorted((lane, rank, m["id"]) for rank, m in enumerate(senders) for lane in range(m["microbatches"]))
        proper = {
            (sender, lane, shard["workers"][replica_of_lane(index, len(lanes), len(shard["workers"]))])
            for index, (lane, _, sender) in enumerate(lanes)
            for shard in state["shards"]
        }
        made = {(link["attention"], link["microbatch"], link["ffn"]) for link in state["links"]}
        return made == proper and state["links"]

    return wait_until(settled, "every link to reach its proper replica")


def mixed_requests(client):
    """Greedy, seeded and filtered, and one that ends at a stop string late in its text."""
    prompts = random_prompts(7, 40, 100, seed=1)
    seeded = {"temperature": 0.8, "seed": 5}
    text = client.complete(prompts[2], TOKENS, **seeded)["choices"][0]["text"]
    return [
        (prompts[0], {}),
        (prompts[1], seeded | {"top_p": 0.9, "top_k": 50}),
        (prompts[2], seeded | {"stop": text[-40:-28]}),
    ]


class Stream(threading.Thread):
    def __init__(self, client, prompt, settings, count=TOKENS):
        super().__init__(daemon=True)
        self._events = client.events(prompt, count, **settings)
        self.tokens, self.text, self.times = [], "", []
        self.finish_reason = self.error = None
        self.start()

    def run(self):
        try:
            for event in self._events:
                if "error" in event:
                    self.error = event["error"]["message"]
                    continue
                choice = event["choices"][0]
                self.tokens += choice["token_ids"]
                self.text += choice["text"]
                self.finish_reason = choice["finish_reason"]
                self.times.append(time.monotonic())
        except Exception as error:
            self.error = repr(error)

    def outcome(self, timeout=120):
        self.join(timeout)
        assert not self.is_alive(), f"the stream hangs after {len(self.tokens)} tokens"
        return self.tokens, self.text, self.finish_reason, self.error

    @property
    def longest_pause(self):
        return max(later - earlier for earlier, later in pairwise(self.times))


def start_streams(client, requests):
    """Returns once all are under way."""
    streams = [Stream(client, *request) for request in requests]
    wait_until(lambda: all(len(stream.tokens) > 10 or stream.error for stream in streams), "the first tokens")
    return streams


class Trial:
    """Runs the same requests undisturbed, and then through faults."""

    def __init__(self, client):
        self._client = client
        self._requests = mixed_requests(client)
        self.expected = [stream.outcome() for stream in start_streams(client, self._requests)]
        assert [outcome[2:] for outcome in self.expected] == [("length", None), ("length", None), ("stop", None)]

    def through(self, fault, *then):
        """Returns the longest pause, having checked that the fault hit running streams and changed nothing."""
        streams = start_streams(self._client, self._requests)
        fault()
        assert all(stream.finish_reason is None for stream in streams), "the fault came too late"
        for step in then:
            step()
        assert [stream.outcome() for stream in streams] == self.expected
        return max(stream.longest_pause for stream in streams)
