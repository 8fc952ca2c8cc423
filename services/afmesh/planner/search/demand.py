"""Answers for a rate of requests: how many GPUs it takes, and how a deployment then runs."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from afmesh.planner.config import MAX_GPUS
from afmesh.planner.deployment.shapes import LARGEST_MESH, Prediction
from afmesh.planner.prediction.predictor import Predictor

_MAX_PLANS = 8


def fewest_gpus(capacity: Callable[[int], float], rate: float, first: int, per_host: int) -> int:
    """A part of one host, or whole hosts. If no number that is tried bears the rate, the one that comes nearest."""
    sizes = [*range(1, per_host), *range(per_host, MAX_GPUS + 1, per_host)]
    tried, gpus = dict[int, float](), first
    for _ in range(_MAX_PLANS):
        tried[gpus] = found = capacity(gpus)
        enough = min((size for size, own in tried.items() if own >= rate), default=MAX_GPUS + 1)
        short = max((size for size in tried if size < enough), default=0)
        left = [size for size in sizes if short < size < enough]
        if not left or (gpus >= LARGEST_MESH and not any(tried.values())):  # more would only be more meshes
            break
        if found:
            wanted = gpus * rate / found * (1.05 if enough > MAX_GPUS and len(tried) > 1 else 1)
        else:
            wanted = (short + enough) / 2 if enough in tried else 2 * gpus
        gpus = left[min(bisect_left(left, wanted), len(left) - 1)]
    return enough if enough in tried else max(tried, key=tried.__getitem__)


class AtRate(NamedTuple):
    sequences: float  # that run on each attention worker, on average
    step: float
    first_token: float | None


def at_rate(predictor: Predictor, full: Prediction, rate: float) -> AtRate:
    """How a deployment runs at an even rate that leaves some places empty, between two numbers of sequences."""
    shape, tokens_per_s = replace(full.shape, least_tokens=predictor.step_tokens(full)), rate * predictor.work.output
    sizes = range(1, full.sequences + 1)
    index = bisect_left(sizes, tokens_per_s, hi=len(sizes) - 1, key=lambda n: predictor.predict(shape, n).tokens_per_s)
    below, above = (predictor.predict(shape, sizes[at]) for at in (max(index - 1, 0), index))
    gap = above.tokens_per_s - below.tokens_per_s
    along = min((tokens_per_s - below.tokens_per_s) / gap, 1.0) if gap > 0 else 1.0

    sequences = (below.sequences + along * (above.sequences - below.sequences)) * min(
        tokens_per_s / below.tokens_per_s, 1.0
    )
    weight = min(along * above.tokens_per_s / tokens_per_s, 1.0)  # the share of the tokens, and not of the time

    def between(low: float, high: float) -> float:
        return low + weight * (high - low)

    first, last = below.steady.first_token, above.steady.first_token
    return AtRate(
        sequences, between(below.steady.step, above.steady.step), between(first, last) if first and last else None
    )
