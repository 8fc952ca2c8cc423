"""Predicts one deployment at one batch size: its step time, its memory, its price and what limits it."""

import functools
import math
from bisect import bisect_right
from collections.abc import Callable

from afmesh.planner.config import PlanConfig
from afmesh.planner.deployment.memory import DeviceMemory, beside_cpu_memory, colocated_memory, split_memory
from afmesh.planner.deployment.shapes import BesideCpu, Colocated, Limit, Prediction, Shape, Split, SteadyState
from afmesh.planner.deployment.traffic import MAX_LOAD, Mix, step_tokens
from afmesh.planner.hardware.cluster import Cluster, Device
from afmesh.planner.prediction.beside_cpu import beside_cpu_steady_state
from afmesh.planner.prediction.colocated import colocated_steady_state, device_of
from afmesh.planner.prediction.estimate import Estimate
from afmesh.planner.prediction.places import bearable_load
from afmesh.planner.simulation.mesh import simulate, simulated_frames
from afmesh.planner.workload import Workload
from afmesh.spec.sizes import MAX_GRAPH_SEQUENCES

_SATURATED = 0.75  # if nothing is that busy, lanes spend their time waiting for replies
_LEAST_SLACK = 0.01  # of --ttft-ms, for the wait for a place. A deployment that is not quite full makes up for it


class Predictor:
    def __init__(self, work: Workload, cluster: Cluster, config: PlanConfig, gpus: int) -> None:
        self.work, self.cluster, self.config, self.gpus = work, cluster, config, gpus
        self.tpot = config.tpot_ms / 1000
        self.frames = 0  # summed over all simulations so far
        self.memory_of = functools.cache(self._memory_of)
        self.estimate = functools.cache(self._estimate)
        self.max_sequences = functools.cache(self._max_sequences)
        self._steady_state = functools.cache(self._run)

    def predict(self, shape: Shape, sequences: int) -> Prediction:
        steady = self._steady_state(shape, sequences)
        busiest = max(steady.busy, key=steady.busy.__getitem__)
        limit: Limit = busiest
        if isinstance(shape, Split) and steady.busy[busiest] < _SATURATED and not shape.shares_gpus:
            limit = "round_trip"
        if (most := self.max_sequences(shape)) <= sequences and self.latency(steady) <= self.tpot:
            full = self.utilization(shape, most + shape.microbatches) > self.config.utilization
            limit = "kv_memory" if full and most < MAX_GRAPH_SEQUENCES * shape.microbatches else "microbatch_size"
        return Prediction(shape, sequences, steady, limit, self.gpus, self._dollars_per_hour(shape))

    def guess(self, shape: Shape, sequences: int) -> Prediction:
        """By arithmetic alone. Its `limit` is a placeholder."""
        steady = self.estimate(shape)(sequences)
        return Prediction(shape, sequences, steady, "round_trip", self.gpus, self._dollars_per_hour(shape))

    def latency(self, steady: SteadyState) -> float:
        """Both targets as one: the first token's time is scaled so that its target is `tpot` too."""
        target = self.config.ttft_ms
        return max(
            self._between_tokens(steady),
            steady.first_token * self.tpot * 1000 / target if target and steady.first_token else 0,
        )

    def meets_target(self, prediction: Prediction) -> bool:
        return self.latency(prediction.steady) <= self.tpot

    def missed(self, prediction: Prediction) -> str:
        """The flag whose target it misses."""
        return "--tpot-ms" if self._between_tokens(prediction.steady) > self.tpot else "--ttft-ms"

    def _between_tokens(self, steady: SteadyState) -> float:
        """A reply of one token has no such time."""
        return steady.step if self.work.output > 1 or not self.work.prompt else 0.0

    def requests_per_s(self, prediction: Prediction) -> float:
        """That arrive at random, and nearly always find a place."""
        places, target = prediction.places, self.config.ttft_ms
        seconds = places * self.work.output / prediction.tokens_per_s  # that a request holds its place
        slack = (
            max(target / 1000 - (prediction.steady.first_token or 0), _LEAST_SLACK * target / 1000)
            if target
            else math.inf
        )
        return bearable_load(places, seconds, slack) / seconds

    def device(self, shape: Shape) -> Device:
        """That attention runs on."""
        return device_of(self.cluster, shape) if isinstance(shape, Colocated) else self.cluster.attention

    def step_tokens(self, prediction: Prediction) -> int:
        return step_tokens(self.work, self.device(prediction.shape), prediction.shape, prediction.sequences)

    @property
    def by_price(self) -> bool:
        """Whether to rank by cost. With one kind of GPU, the cheapest tokens are also the most tokens a GPU."""
        cluster = self.cluster
        return cluster.mixed and all(device.dollars_per_hour for device in (cluster.attention, cluster.ffn))

    def score(self, prediction: Prediction) -> tuple[bool, float]:
        """Higher is better: meeting the latency target comes first, and then tokens for each dollar or GPU."""
        cost = self.by_price and prediction.dollars_per_million_tokens
        return self.meets_target(prediction), 1 / cost if cost else prediction.tokens_per_s_per_gpu

    def _max_sequences(self, shape: Shape) -> int:
        """The most that one attention worker can hold, run as graphs and feed, with as many in each lane."""
        sizes = range(1, MAX_GRAPH_SEQUENCES * shape.microbatches + 1)[: self.work.step_tokens]
        most = bisect_right(sizes, self.config.utilization, key=functools.partial(self.utilization, shape))
        mix = functools.partial(Mix.of, self.work, self.device(shape), shape)
        most = bisect_right(sizes, MAX_LOAD, min(shape.microbatches, most), most, key=lambda size: mix(size).load)
        return most - most % shape.microbatches if most > shape.microbatches else most

    def utilization(self, shape: Shape, sequences: int) -> float:
        return max(memory.utilization(sequences) for memory in self.memory_of(shape))

    def _dollars_per_hour(self, shape: Shape) -> float | None:
        cluster = self.cluster
        if isinstance(shape, Colocated):
            rented = [(self.gpus, device_of(cluster, shape))]
        else:
            ffn = cluster.mixed * shape.meshes * shape.ffn_workers
            rented = [(self.gpus - ffn, cluster.attention), (ffn, cluster.ffn)]
        rents = [count * device.dollars_per_hour for count, device in rented if device.dollars_per_hour]
        return sum(rents) if len(rents) == len(rented) else None

    def _run(self, shape: Shape, sequences: int) -> SteadyState:
        if isinstance(shape, Colocated):
            return colocated_steady_state(self.work, self.cluster, shape, sequences)
        if isinstance(shape, BesideCpu):
            return beside_cpu_steady_state(self.work, self.cluster, self.config, shape, sequences)
        self.frames += simulated_frames(self.work, shape)
        return simulate(self.work, self.cluster.for_meshes(shape.gpus, shape.meshes), shape, sequences)

    def _estimate(self, shape: Shape) -> Callable[[int], SteadyState]:
        """By the number of sequences."""
        if type(shape) is Split:  # the others are not simulated
            return Estimate(self.work, self.cluster.for_meshes(shape.gpus, shape.meshes), shape).steady_state
        return functools.partial(self._steady_state, shape)

    def _memory_of(self, shape: Shape) -> list[DeviceMemory]:
        if isinstance(shape, BesideCpu):
            return beside_cpu_memory(self.work, self.cluster.attention, shape)
        if isinstance(shape, Split):
            return split_memory(self.work, self.cluster, shape)
        return colocated_memory(self.work, device_of(self.cluster, shape), shape)
