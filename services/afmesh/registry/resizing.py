"""Tables on the way from one placement to another. Pure functions."""

import numpy as np

from afmesh.spec.placement import COMMON, Held, Placement
from afmesh.spec.shards import share


def _with_sets(held: Held, sets: int) -> Held:
    return np.pad(held, ((0, max(sets - len(held), 0)), (0, 0), (0, 0)))


def resized(placement: Placement, ep: int) -> Held:
    """Equal shares for `ep` sets, with as few experts moved as can be. Copies go, and so do the sets after those."""
    held, spec = _with_sets(placement.held, ep), placement.spec
    for layer in placement.layers_not_on(ep):
        experts, free = held[:, layer, :COMMON], np.full(spec.experts, spec.is_sparse(layer))
        counts = [len(share(int(free.sum()), ep, rank)) for rank in range(ep)]
        kept = []
        for rank, count in enumerate(counts):
            kept.append(np.flatnonzero(experts[rank] & free)[:count])
            free[kept[-1]] = False
        experts[:] = False
        for rank, (count, own) in enumerate(zip(counts, kept, strict=True)):
            taken = np.flatnonzero(free)[: count - len(own)]
            experts[rank, own], experts[rank, taken], free[taken] = True, True, False
        held[:, layer, COMMON] = np.arange(len(held)) < ep
    return held


def toward(held: Held, goal: Held) -> Held:
    """The next table: the goal's in as many layers as bring no set more than it has in one.

    An expert's old holder lets go only once the new one serves, so this bounds the memory that a move takes.
    """
    held = _with_sets(held, len(goal))
    budget, arriving = goal.sum(2).max(1), (goal & ~held).sum(2)
    for layer in np.flatnonzero((goal != held).any((0, 2))):
        if (arriving[:, layer] > budget).any():
            break
        budget = budget - arriving[:, layer]
        held[:, layer] = goal[:, layer]
    return held[: np.flatnonzero(held.any((1, 2)))[-1] + 1]
