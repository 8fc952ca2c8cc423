"""Which shards a token visits. Every expert is taken to be equally popular."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from afmesh.spec.model import ModelSpec
from afmesh.spec.shards import share

_TOKENS = 2048  # are routed once; microbatches are samples of them
_MICROBATCHES = 97  # samples of each size


class Load(NamedTuple):
    """What a frame, or a batch, brings to one shard."""

    rows: float
    pairs: float  # choices of its routed experts
    shared: float  # rows that use its copy of the shared expert


@functools.lru_cache(maxsize=4)
def _choices(spec: ModelSpec) -> NDArray[np.intp]:
    """[tokens, top_k], the best first."""
    rule, scores = spec.gating, np.random.default_rng(0).random((_TOKENS, spec.experts))
    if rule.top_groups < rule.groups:
        grouped = scores.reshape(_TOKENS, rule.groups, -1)
        group_scores = np.sort(grouped)[..., -rule.group_top_k :].sum(-1)
        grouped[(-group_scores).argsort().argsort() >= rule.top_groups] = -1
    return (-scores).argsort()[:, : spec.top_k]


@functools.lru_cache(maxsize=256)
def _visits(spec: ModelSpec, ep: int) -> NDArray[np.int16]:
    """[tokens, ep, 3]: the Load that each token brings to each shard."""
    owners = np.repeat(np.arange(ep), [len(share(spec.experts, ep, rank)) for rank in range(ep)])
    hits = owners[_choices(spec)][..., None] == np.arange(ep)
    return np.stack([hits.any(1), hits.sum(1), hits[:, 0] * bool(spec.shared_pieces)], -1).astype(np.int16)


@functools.lru_cache(maxsize=256)
def mean_load(spec: ModelSpec, ep: int, sparse: bool) -> Load:
    """What one token brings, on average, to a shard with the most experts."""
    if not sparse:
        return Load(1 / ep, 0.0, 0.0)
    part, (rows, pairs, _) = math.ceil(spec.experts / ep) / spec.experts, _visits(spec, ep).sum((0, 1))
    return Load(part * spec.top_k * float(rows / pairs), part * spec.top_k, part * bool(spec.shared_pieces))


def draw_loads(spec: ModelSpec, ep: int, sparse: bool, tokens: int, rng: np.random.Generator) -> list[list[Load]]:
    """Some microbatches of that many tokens: each one's frame for each of the `ep` shards."""
    if sparse:
        drawn = [np.bincount(rng.integers(_TOKENS, size=tokens), minlength=_TOKENS) for _ in range(_MICROBATCHES)]
        loads = np.tensordot(np.array(drawn, float), _visits(spec, ep), 1).astype(int)
    else:  # a token's position picks its copy of the MLP
        loads = np.zeros((_MICROBATCHES, ep, 3), int)
        loads[..., 0] = rng.multinomial(tokens, [1 / ep] * ep, _MICROBATCHES)
    return [[Load(*load) for load in frames] for frames in loads.tolist()]
