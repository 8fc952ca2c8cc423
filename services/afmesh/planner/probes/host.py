"""Times what workers' hosts do between kernels, other than the hop."""

import timeit

import torch

from afmesh.attention.kvcache.manager import KvManager
from afmesh.attention.runner.inputs import InputBuffer, Shape
from afmesh.attention.scheduler.scheduler import Request, Scheduler
from afmesh.kernels.reference import Kernels
from afmesh.models.kv_cache import KvCache
from afmesh.spec.pools import Pools
from afmesh.transport.merging import Merger

_SEQUENCES = 128
_STEPS = 16
_WORKERS, _LANES = 256, 3


def sequence_seconds() -> float:
    """To plan a decode step, lay it out and apply its result, for each sequence."""
    length = 8 * _STEPS
    scheduler = Scheduler(KvManager(Pools(_SEQUENCES * length), prefix_caching=True), 1, _SEQUENCES, _SEQUENCES)
    scheduler.add(*(Request([index], length) for index in range(_SEQUENCES)))
    inputs = InputBuffer(_SEQUENCES, _SEQUENCES, KvCache([], {}, length), Kernels(), torch.device("cpu"), depth=1)

    def step() -> None:
        plan = scheduler.plan(0)
        inputs.write(plan, Shape.of(plan), 0)
        scheduler.apply(plan, [0] * _SEQUENCES)

    return min(timeit.repeat(step, number=_STEPS)) / _STEPS / _SEQUENCES


def policy_seconds() -> float:
    """For each sender, in a decision that waits for half of a lane. The call from Python is left out."""
    return max(_decision_seconds(_WORKERS) - _decision_seconds(2), 0.0) / ((_WORKERS - 2) * _LANES)


def _decision_seconds(workers: int) -> float:
    merger = Merger([lane for lane in range(_LANES) for _ in range(workers)], layers=61)
    for sender in range(workers * _LANES):
        merger.arrive(sender, 1, 16, 500e-6, 0.0)
    merger.finish(list(range(workers * _LANES)), 300e-6, 300e-6)
    for sender in range(workers // 2):
        merger.arrive(sender, 2, 16, 500e-6, 800e-6)
    return min(timeit.repeat(lambda: merger.decide(800e-6), number=20, repeat=20)) / 20
