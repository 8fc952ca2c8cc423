"""Simulated workers. They mirror the real ones' loops, and the FFN's asks the real merging policy."""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import NamedTuple

from afmesh.planner.deployment.batch_times import LayerSlice, batch_seconds
from afmesh.planner.deployment.routing import Load
from afmesh.planner.hardware.cluster import Cluster
from afmesh.planner.hardware.timings import Hop
from afmesh.planner.simulation.events import Events, Server
from afmesh.planner.workload import Workload
from afmesh.spec.shards import Shard
from afmesh.transport.merging import Merger


@dataclass
class World:
    """What all workers of a simulation have in common."""

    work: Workload
    cluster: Cluster
    chance: random.Random
    jitter: float
    folded: float = 1.0  # the share of the model's layers that are simulated
    events: Events = field(default_factory=Events)

    def noise(self) -> float:
        return self.chance.lognormvariate(-(self.jitter**2) / 2, self.jitter)


@dataclass(eq=False)
class Machine:
    """A worker's device, which it may share, its two threads, and its GPU's ports: (out, in)."""

    device: Server
    ports: dict[bool, tuple[Server, Server]]  # by whether they lead to another host
    share: Server  # counts the device's time for the workers of this role
    slowdown: float  # of a CPU worker that has only some of the cores
    loop: Server = field(default_factory=Server)
    engine: Server = field(default_factory=Server)

    def compute(self, now: float, seconds: float, gaps: float, for_prompts: float) -> float:
        """`for_prompts` is a part of `seconds`."""
        self.share.busy += (seconds := seconds * self.slowdown + gaps)
        self.share.prefill += for_prompts * self.slowdown
        return self.device.use(now, seconds)


class Bell(NamedTuple):
    layer: int
    load: Load
    computed: float  # the sender's time since the last reply of the layer before
    prompt: float  # the share of its rows that are a prompt's


@dataclass(eq=False)
class Link:
    """A bell or a reply passes both workers' loops. Its rows pass both ports, unless they take the shortcut."""

    lane: "Lane"
    worker: "FfnWorker"
    number: int  # among the FFN worker's
    hop: Hop
    shortcut: bool  # the FFN's kernels then move the bytes
    byte: float
    near: tuple[Server, Server]  # the attention worker's ports
    far: tuple[Server, Server]

    def __post_init__(self) -> None:
        self.message = self.hop.frame / 2  # a loop's time
        self._one_way = max(self.hop.round_trip / 2 - 2 * self.message, 0.0)
        self._events, row = self.lane.world.events, self.lane.world.work.row
        self._row_bytes, self._reply_bytes = row.bytes, row.reply_bytes

    def send(self, now: float, bell: Bell) -> None:
        now = self.lane.machine.loop.use(now, self.message)
        if self.shortcut or not bell.load.rows:
            return self.worker.deliver(now + self._one_way, self, bell)

        def move(now: float) -> None:
            arrived = self._move(now, self.near[0], self.far[1], bell.load.rows * self._row_bytes)
            self.worker.deliver(arrived + self._one_way, self, bell)

        return self._events.at(now, move)

    def reply(self, now: float, rows: float) -> None:
        def move(now: float) -> None:
            # The loop is asked now, which keeps its uses in order. A port that is behind delays only this reply.
            taken = self.lane.machine.loop.use(now, self.message)
            if not self.shortcut:
                arrived = self._move(now, self.far[0], self.near[1], rows * self._reply_bytes)
                taken = max(taken, arrived + self.message)
            self.lane.receive(taken)

        self._events.at(now + self._one_way, move)

    def _move(self, now: float, source: Server, target: Server, size: float) -> float:
        """Transfers share a port, so one that waits at its target holds up no other at its source."""
        return max(source.use(now, size * self.byte), target.use(now, size * self.byte))


class Step(NamedTuple):
    """One kind of a lane's steps."""

    chunk: int  # tokens of a prompt
    loads: Sequence[Sequence[Sequence[Load]]]  # for each layer, the microbatches to draw from


class Lane:
    """One microbatch of an attention worker, going round the layers."""

    def __init__(
        self, world: World, machine: Machine, microbatch: int, sequences: int, cached: float,
        step_at: Callable[[int], Step],
    ) -> None:  # fmt: skip
        self.world = world
        self.machine = machine
        self.microbatch = microbatch
        self.sequences = sequences
        self.step_at = step_at  # by its number
        self.links: list[list[Link]] = []  # for each layer
        self.layer = 0
        self.ends: list[float] = []  # of each layer that it has been through
        self.goal = self.stop = 0  # counts of layers
        self.on_goal: Callable[[Lane], None] = lambda lane: None
        device = world.cluster.attention
        self._on_gpu, self._attend = device.on_gpu, cache(partial(device.attend, sequences, cached))
        self._launching = cache(partial(world.cluster.launching, world.work, sequences))
        self._gaps, self._head = device.layer_gaps, world.folded * device.kernels.head(sequences)
        self._planning = world.folded * sequences * world.cluster.host.sequence
        self._step = step_at(0)
        self._out, self._back, self._released, self._planned, self._launched = 0, 0.0, 0.0, 0.0, 0.0

    def compute(self, now: float) -> None:
        machine, noise, self._released = self.machine, self.world.noise(), now
        if not self.layer:
            self._step = self.step_at(len(self.ends) // len(self.links))
        chunk = self._step.chunk
        gaps = self._gaps(self.sequences + chunk) * noise
        seconds = (self._attend(chunk) + (not self.layer) * self._head) * noise
        for_prompts = (self._attend(chunk) - self._attend(0)) * noise
        if not self._on_gpu:  # the thread that plans also computes
            now = machine.engine.use(now, (not self.layer) * self._planning)
            machine.engine.free = done = machine.compute(now, seconds, gaps, for_prompts)
            return self.world.events.at(done, self._send)
        if not self.layer:  # the next step is planned while this one runs
            self._launched = now = max(now, self._planned)
            self._planned = machine.engine.use(now, self._planning)
        if eager := self._launching(chunk):  # it launches layers ahead of the GPU
            self._launched = machine.engine.use(self._launched, eager)
        return self.world.events.at(max(machine.compute(now, seconds, gaps, for_prompts), self._launched), self._send)

    def _send(self, now: float) -> None:
        chunk, loads = self._step.chunk, self.world.chance.choice(self._step.loads[self.layer])
        for link in self.links[self.layer]:
            load = loads[link.worker.shard.ep_rank]
            self._out += bool(load.rows)
            link.send(now, Bell(self.layer, load, now - self._released, chunk / (chunk + self.sequences)))

    def receive(self, time: float) -> None:
        self._out, self._back = self._out - 1, max(self._back, time)
        if not self._out:
            self.layer = (self.layer + 1) % len(self.links)
            self.ends.append(self._back)
            if len(self.ends) == self.goal:
                self.on_goal(self)
            if len(self.ends) != self.stop:
                self.world.events.at(self._back, self.compute)


class FfnWorker:
    def __init__(self, world: World, machine: Machine, shard: Shard) -> None:
        self.machine = machine
        self.shard = shard
        self.links: list[Link] = []
        self.frames = self.batches = 0
        self._world = world
        self._kernels = world.cluster.ffn.kernels
        spec = world.work.spec
        self._slices = {layer: LayerSlice.of(spec, shard, spec.is_sparse(layer)) for layer in shard.layers}
        self._inbox: list[tuple[float, int, Link, Bell]] = []
        self._order = itertools.count()
        self._bells: dict[int, Bell] = {}  # each link's latest
        self._batch: list[int] = []
        self._started = 0.0
        self._look_at = math.inf  # when the batch ends, or the policy's hold does
        self._next_turn = math.inf

    @cached_property
    def _merger(self) -> Merger:
        return Merger([link.lane.microbatch for link in self.links], len(self.shard.layers))

    def deliver(self, time: float, link: Link, bell: Bell) -> None:
        heapq.heappush(self._inbox, (time, next(self._order), link, bell))
        self._wake(time)

    def _wake(self, time: float) -> None:
        if (time := max(time, self.machine.loop.free)) < self._next_turn:
            self._next_turn = time
            self._world.events.at(time, self._turn)

    def _turn(self, now: float) -> None:
        if now != self._next_turn:  # an earlier turn has taken its place
            return
        self._next_turn, loop, merger, inbox = math.inf, self.machine.loop, self._merger, self._inbox
        while inbox and inbox[0][0] <= now:
            _, _, link, bell = heapq.heappop(inbox)
            self._bells[link.number] = bell
            layer, seen = bell.layer - self.shard.layers.start, loop.use(now, link.message)
            merger.arrive(link.number, layer, int(bell.load.rows), bell.computed, seen)
        ended = self._finish(loop.use(now, 0.0)) if self._batch and now >= self._look_at else []
        if not self._batch:
            now = loop.use(now, self._world.cluster.host.policy * len(self.links))
            self._batch, _, self._look_at = merger.decide(now)
            if self._batch:
                self._launch(now)
        for number in ended:
            link = self.links[number]
            link.reply(loop.use(now, link.message), self._bells[number].load.rows)
        self._wake(min(inbox[0][0] if inbox else math.inf, self._look_at))

    def _launch(self, now: float) -> None:
        frames = [(self.links[number], self._bells[number].load) for number in self._batch]
        row, noise, layer = self._world.work.row, self._world.noise(), self._bells[self._batch[0]].layer
        total = Load(*map(sum, zip(*(load for _, load in frames), strict=True)))
        seconds = batch_seconds(self._kernels, self._slices[layer], total)
        seconds += sum(load.rows * link.byte for link, load in frames if link.shortcut) * (row.bytes + row.reply_bytes)
        launch = max(link.hop.launch for link, _ in frames)
        self.machine.share.busy += launch  # the worker has nothing else for its device meanwhile
        self._started = now
        prompts = sum(self._bells[number].prompt * self._bells[number].load.rows for number in self._batch)
        seconds, gaps = seconds * noise, self._kernels.batch_gaps * noise
        self._look_at = self.machine.compute(now + launch, seconds, gaps, seconds * prompts / max(total.rows, 1))

    def _finish(self, now: float) -> list[int]:
        batch, self._batch = self._batch, []
        self._merger.finish(batch, now - self._started, now)
        self.frames, self.batches = self.frames + len(batch), self.batches + 1
        return batch
