"""Asks workers for their measurements."""

import asyncio
from collections.abc import Iterable

import grpc
import numpy as np
from numpy.typing import NDArray

from afmesh.runtime import rpc
from afmesh.runtime.config import AccessConfig
from afmesh.spec.placement import Placement
from afmesh.v1.monitor_pb2 import Measurements, MeasureRequest
from afmesh.v1.monitor_pb2_grpc import MonitorStub
from afmesh.v1.registry_pb2 import Member

Survey = dict[str, Measurements | None]  # by the worker's id; None if it did not answer

_ANSWER_SECONDS = 2.0


async def survey(members: Iterable[Member], access: AccessConfig, request: MeasureRequest) -> Survey:
    """Of the workers among them that serve."""

    async def ask(member: Member) -> Measurements | None:
        try:
            async with rpc.mesh_channel(member.address, access) as channel:
                measure = MonitorStub(channel).Measure
                return await measure(request, metadata=rpc.mesh_metadata(access), timeout=_ANSWER_SECONDS)
        except grpc.aio.AioRpcError:
            return None

    workers = [member for member in members if member.role in ("attention", "ffn") and member.state != "loading"]
    answers = await asyncio.gather(*map(ask, workers))
    return {member.id: answer for member, answer in zip(workers, answers, strict=True)}


def expert_load(
    members: Iterable[Member], placement: Placement, before: Survey, after: Survey
) -> NDArray[np.int64] | None:
    """[sets, layers, experts]: the tokens between two surveys. Of an expert's slices, only the first is counted.

    None if a worker came or went meanwhile, or a shard did not answer: the others' experts would then look hot.
    """
    old, new = (
        {id: own.expert_load for id, own in found.items() if own and own.expert_load} for found in (before, after)
    )
    shards = {member.id: member.shard for member in members if member.id in new}
    if not old.keys() == new.keys() == shards.keys() or {*range(len(placement.shards))} - {*shards.values()}:
        return None
    load = np.zeros((placement.ep, placement.spec.layers, placement.spec.experts), np.int64)
    for worker, index in shards.items():
        if index < len(placement.shards) and not (shard := placement.shards[index]).tp_rank:
            load[shard.ep_rank] += layers_of(new[worker], placement) - layers_of(old[worker], placement)
    return load if load.min() >= 0 else None  # one that has taken another shard counts anew


def layers_of(expert_load: bytes, placement: Placement) -> NDArray[np.int64]:
    return np.frombuffer(expert_load, "<i8").reshape(placement.spec.layers, placement.spec.experts)


def imbalance(rows: NDArray[np.int64] | NDArray[np.float64]) -> float | None:
    """Of rows [sets, layers]: the busiest set's over the mean, averaged over the layers that had any."""
    used = rows[:, rows.sum(0) > 0]
    return float((used.max(0) / used.mean(0)).mean()) if used.size else None
