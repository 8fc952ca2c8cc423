"""Where the experts lie, and how evenly the shards are loaded."""

import asyncio
from typing import Any

import numpy as np
from numpy.typing import NDArray

from afmesh.membership.client import Membership
from afmesh.membership.settling import layers_left, obstacle
from afmesh.membership.survey import expert_load, imbalance, survey
from afmesh.spec.placement import COMMON, Placement
from afmesh.v1.monitor_pb2 import MeasureRequest

Json = dict[str, Any]


def describe_placement(mesh: Membership) -> Json | None:
    if (config := mesh.config).colocated:
        return None
    placement = mesh.placement
    left, waiting_for = layers_left(config, placement), obstacle(list(mesh.view.members), config, placement)
    return {
        "number": placement.number,
        "settled": not left and not waiting_for,
        "layers_left": left,
        "sizes": {"attention": config.attention, "ffn_ep": config.ffn_ep, "ffn_replicas": config.ffn_replicas},
        "shards": [{"shard": shard.index, "set": shard.ep_rank, "holds": shard.holds} for shard in placement.shards],
    }


def describe_experts(placement: Placement, load: NDArray[np.int64]) -> Json:
    layers = list(placement.spec.sparse_layers)
    by_expert = placement.held[:, layers, :COMMON].transpose(1, 2, 0)
    return {
        "layers": layers,
        "holders": [[np.flatnonzero(holders).tolist() for holders in layer] for layer in by_expert],
        "load": load.sum(0)[layers].tolist(),
        "imbalance": imbalance(load.sum(2)),
    }


async def measure_experts(mesh: Membership) -> Json:
    before = await survey(mesh.members("ffn"), mesh.access, MeasureRequest(experts=True))
    await asyncio.sleep(1)
    after = await survey(mesh.members("ffn"), mesh.access, MeasureRequest(experts=True))
    load = expert_load(mesh.members("ffn"), mesh.placement, before, after)
    return (describe_placement(mesh) or {}) | describe_experts(mesh.placement, load)
