"""Runs a split mesh as a discrete-event simulation, frame by frame."""

import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from statistics import fmean

import numpy as np

from afmesh.membership.replicas import replica_of_lane
from afmesh.planner.deployment.memory import layout_of
from afmesh.planner.deployment.routing import Load, draw_loads
from afmesh.planner.deployment.shapes import Place, Resource, Split, SteadyState
from afmesh.planner.deployment.traffic import Mix
from afmesh.planner.hardware.cluster import Cluster
from afmesh.planner.simulation.events import Server
from afmesh.planner.simulation.workers import FfnWorker, Lane, Link, Machine, Step, World
from afmesh.planner.workload import CONTEXT_SPREAD, Workload
from afmesh.spec.shards import share

JITTER = 0.03  # the standard deviation of a kernel's time, over its mean
MAX_STEP_FRAMES = 1_000_000  # a mesh with more would take minutes
_ENOUGH_FRAMES = 2_000  # small meshes run for several steps, to even out their noise
_MAX_STEPS = 8
_PORTS = ("to its host", "from its host", "to others", "from others")
_MAX_LEAD = 2  # a lane that outruns the others stops after this many times the layers that are measured
_WARM_LAYERS = 16  # for the policy to learn the senders' pace and the batches' cost
# Prompts come and go over many steps, so those are kept short: the model is folded to fewer layers. What it costs the
# policy to notice a prompt then counts several times, so a mesh keeps as many layers as its frames allow.
_FOLDED_LAYERS, _TRAFFIC_STEPS = (8, 24), (5, 100)  # the least and the most
_TRAFFIC_FRAMES, _WARM_STEPS = 12_000, 2


def step_frames(work: Workload, shape: Split) -> int:
    return work.spec.layers * shape.attention * shape.microbatches * shape.ep * shape.tp


def simulated_frames(work: Workload, shape: Split) -> int:
    """A measure of what a simulation costs."""
    if not work.prompt:
        return step_frames(work, shape)
    return step_frames(folded := _fold(work, shape), shape) * (_WARM_STEPS + _traffic_steps(folded, shape))


def simulate(
    work: Workload, cluster: Cluster, shape: Split, sequences: int, *, jitter: float = JITTER, apart: int = 0,
    seed: int = 0,
) -> SteadyState:  # fmt: skip
    """The steady state with `sequences` on each attention worker.

    In decode alone, lanes start a little before the end of a step. With `apart` they start anywhere in it, and the
    policy is given that many steps to bring them together.
    """
    if work.prompt:
        folded = _fold(work, shape)
        world = World(folded, cluster, random.Random(seed), jitter, folded.spec.layers / work.spec.layers)
        return _with_prompts(world, shape, sequences, np.random.default_rng(seed))
    world = World(work, cluster, random.Random(seed), jitter)
    mesh = _Mesh(world, shape, sequences, np.random.default_rng(seed), lambda lane, step: 0)
    layers, kernels = work.spec.layers, cluster.attention.kernels
    for lane in mesh.lanes:
        lane.layer = world.chance.randrange(layers) if apart else (layers - _WARM_LAYERS // 2) % layers
        world.events.at(world.chance.random() * kernels.layer(lane.sequences), lane.compute)

    steps = min(max(_ENOUGH_FRAMES // step_frames(work, shape), 1), _MAX_STEPS)
    first = _WARM_LAYERS + apart * layers
    last = first + steps * layers
    counted = mesh.measure(first, last)
    # The mean over sequences, in which fast workers cannot hide slow ones as they would in a sum of their rates.
    taken = sum(lane.sequences * (lane.ends[last - 1] - lane.ends[first - 1]) for lane in mesh.lanes)
    return counted._replace(step=taken / (shape.attention * sequences * steps))


def _fold(work: Workload, shape: Split) -> Workload:
    spec = work.spec
    allowed = _TRAFFIC_FRAMES * spec.layers // (_TRAFFIC_STEPS[0] * step_frames(work, shape))
    layers = min(max(min(allowed, _FOLDED_LAYERS[1]), _FOLDED_LAYERS[0], shape.pp), spec.layers)
    sparse = max(round(layers * len(spec.sparse_layers) / spec.layers), bool(spec.sparse_layers))
    return replace(
        work, spec=replace(spec, mixers=(spec.attention,) * layers, sparse_layers=tuple(range(layers - sparse, layers)))
    )


def _traffic_steps(folded: Workload, shape: Split) -> int:
    return min(max(_TRAFFIC_FRAMES // step_frames(folded, shape), _TRAFFIC_STEPS[0]), _TRAFFIC_STEPS[1])


def _with_prompts(world: World, shape: Split, sequences: int, rng: np.random.Generator) -> SteadyState:
    """Each lane has runs of chunks at even intervals, and the lanes' turns are spread over that interval."""
    mix, layers = Mix.of(world.work, world.cluster.attention, shape, sequences), world.work.spec.layers
    count, steps = mix.lanes * shape.attention, _traffic_steps(world.work, shape)
    # Steps of both kinds must be seen, however rare or long the prompts are.
    run = min(mix.chunks, steps // 2)
    share = max(mix.share, 1 / (count * steps))
    run = min(run, max(int(share * count * steps), 1))
    interval, turns, chunk = run / share, rng.permutation(count) / count, max(round(mix.chunk), 1)
    mesh = _Mesh(
        world, shape, sequences, rng,
        lambda lane, step: chunk * ((step - _WARM_STEPS - turns[lane] * interval) % interval < run),
    )  # fmt: skip
    for lane in mesh.lanes:
        world.events.at(world.chance.random() * world.cluster.attention.kernels.layer(lane.sequences), lane.compute)
    counted = mesh.measure(_WARM_STEPS * layers, (_WARM_STEPS + steps) * layers)

    taken: dict[bool, list[float]] = defaultdict(list)
    for lane in mesh.lanes:
        ends = lane.ends[layers - 1 :: layers]
        for step in range(_WARM_STEPS, _WARM_STEPS + steps):
            taken[bool(lane.step_at(step).chunk)].append((ends[step] - ends[step - 1]) / world.folded)
    plain, mixed = (counted._replace(step=fmean(kind)) for kind in (taken[False] or taken[True], taken[True]))
    # Where prompts are rarer than those that were simulated, so is their share of the work.
    attention, ffn = (own * min(mix.share * count * steps / len(taken[True]), 1.0) for own in counted.prefill)
    return mix.steady_state(plain, mixed)._replace(prefill=(attention, ffn))


class _Mesh:
    """`chunk_of` gives the tokens of a prompt in a lane's step, by their numbers."""

    def __init__(
        self, world: World, shape: Split, sequences: int, rng: np.random.Generator, chunk_of: Callable[[int, int], int]
    ) -> None:
        self._world = world
        self._servers_of_gpu: dict[tuple[int, str], Server] = defaultdict(Server)  # of each GPU
        self._slowdowns = shape.cpu_slowdowns(world.cluster.attention.cores)
        spec, (senders, servers) = world.work.spec, shape.places(world.cluster)
        layout = layout_of(spec, shape.ep, shape.tp, shape.pp)
        shards = layout.shards * shape.replicas
        self.ffn = [
            FfnWorker(world, self._machine(at, "ffn"), shard) for at, shard in zip(servers, shards, strict=True)
        ]

        contexts = rng.gamma(CONTEXT_SPREAD**-2, size=(shape.attention, sequences))
        contexts *= world.work.context / contexts.mean()
        lane_sequences = [share(sequences, shape.microbatches, lane) for lane in range(shape.microbatches)]

        @cache
        def loads_of(tokens: int) -> list[list[list[Load]]]:
            drawn = {sparse: draw_loads(spec, shape.ep, sparse, tokens, rng) for sparse, _ in world.work.layer_kinds}
            return [drawn[spec.is_sparse(layer)] for layer in range(spec.layers)]

        def step_at(lane: int, decoding: int, step: int) -> Step:
            return Step(chunk := int(chunk_of(lane, step)), loads_of(decoding + chunk))

        attention, stages = (
            [self._machine(place, "attention") for place in senders],
            list(map(layout.stage, range(spec.layers))),
        )
        self.lanes: list[Lane] = []
        for microbatch, owned in enumerate(lane_sequences):
            for index, machine in enumerate(attention if owned else ()):
                cached = float(contexts[index, owned.start : owned.stop].sum())
                lane = Lane(
                    world, machine, microbatch, len(owned), cached, partial(step_at, len(self.lanes), len(owned))
                )
                number = microbatch * shape.attention + index
                replica = replica_of_lane(number, len(lane_sequences) * shape.attention, shape.replicas)
                peers = range(replica * len(layout.shards), (replica + 1) * len(layout.shards))
                links = [self._link(lane, senders[index], self.ffn[peer], servers[peer]) for peer in peers]
                lane.links = [[links[shard.index] for shard in stage] for stage in stages]
                self.lanes.append(lane)

        ffn = [worker.machine for worker in self.ffn]
        self.servers: dict[Resource, list[Server]] = {
            "attention": [machine.share for machine in attention],
            "ffn": [machine.share for machine in ffn],
            "network": [port for (_, part), port in self._servers_of_gpu.items() if part in _PORTS],
            "host": [thread for machine in attention + ffn for thread in (machine.loop, machine.engine)],
        }

    def _machine(self, place: Place, role: str) -> Machine:
        device, share, *ports = (self._servers_of_gpu[place.gpu, part] for part in ("device", role, *_PORTS))
        slowdown = self._slowdowns.get(role)
        if slowdown:  # its cores are its own
            device, share = Server(), Server()
        return Machine(device, {False: (ports[0], ports[1]), True: (ports[2], ports[3])}, share, slowdown or 1.0)

    def _link(self, lane: Lane, here: Place, worker: FfnWorker, there: Place) -> Link:
        cluster, remote = self._world.cluster, here.host != there.host
        hop, byte = cluster.path(remote, here.gpu == there.gpu)
        near, far = lane.machine.ports[remote], worker.machine.ports[remote]
        if here.gpu == there.gpu and cluster.attention.on_gpu:  # a copy within a GPU is a kernel, and waits its turn
            near, far = (near[0], lane.machine.device), (far[0], worker.machine.device)
        link = Link(lane, worker, len(worker.links), hop, cluster.shortcut and not remote, byte, near, far)
        worker.links.append(link)
        return link

    def measure(self, first: int, last: int) -> SteadyState:
        """Between the times at which every lane has been through those numbers of layers. The step is left at zero."""
        for lane in self.lanes:
            lane.stop = _MAX_LEAD * last
        began = self._run_to(first)
        for server in chain(*self.servers.values()):
            server.busy = server.prefill = 0.0
        for worker in self.ffn:
            worker.frames = worker.batches = 0
        seconds = self._run_to(last) - began

        busy = {name: min(max(own.busy for own in servers) / seconds, 1.0) for name, servers in self.servers.items()}
        merged = sum(worker.frames for worker in self.ffn) / max(sum(worker.batches for worker in self.ffn), 1)

        def prefill(side: Resource) -> float:
            total = sum(own.busy for own in self.servers[side])
            return total and busy[side] * sum(own.prefill for own in self.servers[side]) / total

        return SteadyState(0.0, busy, merged, prefill=(prefill("attention"), prefill("ffn")))

    def _run_to(self, layers: int) -> float:
        behind = {lane for lane in self.lanes if len(lane.ends) < layers}
        for lane in behind:
            lane.goal, lane.on_goal = layers, behind.remove
        return self._world.events.run_until(lambda: not behind)
