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


def expert_load(members: Iterable[Member], placement: Placement, before: Survey, after: Survey) -> NDArray[np.int64]:
    """[sets, layers, experts]: the tokens between two surveys, by the workers that answered both.

    Every slice of an expert counts the same tokens, so only the first is asked.
    """
    spec = placement.spec
    load = np.zeros((placement.ep, spec.layers, spec.experts), np.int64)
    for member in members:
        old, new, rank = before.get(member.id), after.get(member.id), member.shard // (placement.tp * placement.pp)
        if (
            old
            and new
            and old.expert_load
            and new.expert_load
            and rank < placement.ep
            and not member.shard % placement.tp
        ):
            gained = np.frombuffer(new.expert_load, "<i8") - np.frombuffer(old.expert_load, "<i8")
            if gained.min() >= 0:  # or it has taken another shard since, and counts anew
                load[rank] += gained.reshape(load.shape[1:])
    return load


def imbalance(rows: NDArray[np.int64] | NDArray[np.float64]) -> float | None:
    """Of rows [sets, layers]: the busiest set's over the mean, averaged over the layers that had any."""
    used = rows[:, rows.sum(0) > 0]
    return float((used.max(0) / used.mean(0)).mean()) if used.size else None
