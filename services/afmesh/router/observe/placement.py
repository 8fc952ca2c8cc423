"""Where the experts lie, and how the window's tokens fell on them."""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from afmesh.membership.client import Membership
from afmesh.membership.settling import layers_left, obstacle
from afmesh.membership.sizes import as_flags, sizes_of
from afmesh.membership.survey import Survey, expert_load, imbalance
from afmesh.spec.placement import COMMON, Placement

Json = dict[str, Any]

_HOTTEST = 5


def describe_placement(mesh: Membership) -> Json | None:
    if (config := mesh.config).colocated:
        return None
    placement, flags = mesh.placement, as_flags(sizes_of(config), config)
    left, waiting_for = layers_left(config, placement), obstacle(list(mesh.view.members), config, placement)
    return {
        "number": placement.number,
        "settled": not left and not waiting_for,
        "layers_left": left,
        "waiting_for": waiting_for,
        "sizes": {"attention": flags.attention, "ffn_ep": flags.ffn_ep, "ffn_replicas": flags.ffn_replicas},
        "shards": [{"shard": shard.index, "set": shard.ep_rank, "holds": shard.holds} for shard in placement.shards],
    }


@functools.lru_cache(1)
def _holders(placement: Placement) -> list[list[list[int]]]:
    by_expert = placement.held[:, list(placement.spec.sparse_layers), :COMMON].transpose(1, 2, 0)
    return [[np.flatnonzero(holders).tolist() for holders in layer] for layer in by_expert]


class ExpertLoad:
    """Keeps what lay between each two surveys of the window, as a worker's shard is known only while it is there."""

    def __init__(self, mesh: Membership) -> None:
        self._mesh = mesh
        self._gained: dict[float, NDArray[np.int64] | None] = {}  # by the later survey's time

    def _load(self, surveys: Sequence[tuple[float, Survey]]) -> NDArray[np.int64]:
        members, placement, known = self._mesh.view.members, self._mesh.placement, self._gained
        self._gained = {
            at: known[at] if at in known else expert_load(members, placement, before, after)
            for (_, before), (at, after) in pairwise(surveys)
        }
        total = np.zeros((placement.ep, placement.spec.layers, placement.spec.experts), np.int64)
        for gained in self._gained.values():
            if gained is not None and len(gained) == placement.ep:
                total += gained
        return total[:, list(placement.spec.sparse_layers)]

    def describe(self, surveys: Sequence[tuple[float, Survey]]) -> tuple[Json | None, Json | None]:
        """The balance, and every expert. A dense model has neither."""
        placement = self._mesh.placement
        if not (layers := placement.spec.sparse_layers):
            return None, None
        load, holders = self._load(surveys), _holders(placement)
        rows, by_expert = load.sum(2), load.sum(0)
        heat = by_expert / np.maximum(by_expert.mean(1, keepdims=True), 1e-9)
        order = (divmod(at, heat.shape[1]) for at in np.argsort(-heat, axis=None, kind="stable")[:_HOTTEST].tolist())
        balance = {
            "imbalance": imbalance(rows),
            "shares": (rows.sum(1) / max(rows.sum(), 1)).tolist(),
            "hottest": [
                {
                    "layer": layers[at],
                    "expert": expert,
                    "times_mean": float(heat[at, expert]),
                    "sets": holders[at][expert],
                }
                for at, expert in order
                if heat[at, expert]
            ],
        }
        return balance, {"layers": list(layers), "holders": holders, "tokens": by_expert.tolist()}
