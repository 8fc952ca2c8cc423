"""The state of the whole mesh, for `afmesh status` and /ui."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from afmesh.membership.client import Membership, gpus_of
from afmesh.router.observe.load import load_between
from afmesh.router.observe.survey import Survey, survey
from afmesh.router.observe.timeline import timeline
from afmesh.router.observe.verdict import judge
from afmesh.spec.shards import Shard
from afmesh.v1.registry_pb2 import Member

Json = dict[str, Any]

_WINDOW_SECONDS = 1.0
_ROLES = ("registry", "router", "attention", "ffn")


def describe(member: Member) -> Json:
    shown: Json = {name: getattr(member, name) for name in ("id", "role", "state", "host", "pid", "address")}
    if member.role in ("attention", "ffn"):
        shown["device"] = ",".join(gpus_of(member)) or "cpu"
        own = {"microbatches": member.microbatches, "engine": member.engine}
        shown |= {"shard": member.shard} if member.role == "ffn" else own
    return shown


class Status:
    """Measures only while somebody asks, and once for all who ask at the same time."""

    def __init__(self, mesh: Membership, unavailable_reason: Callable[[], str]) -> None:
        """`unavailable_reason` says why no request would succeed now, if so."""
        self._mesh = mesh
        self._unavailable_reason = unavailable_reason
        self._latest: Survey = {}
        self._latest_at = -2 * _WINDOW_SECONDS
        self._measuring: asyncio.Future[Json] | None = None

    @property
    def _shards(self) -> tuple[Shard, ...]:
        return () if self._mesh.config.colocated else self._mesh.placement.shards

    async def report(self) -> Json:
        """Returns at the end of the current window."""
        if self._measuring is None or self._measuring.done():
            self._measuring = asyncio.ensure_future(self._measure())
        return await asyncio.shield(self._measuring)

    async def _measure(self) -> Json:
        if time.monotonic() - self._latest_at > _WINDOW_SECONDS:
            self._latest, self._latest_at = await survey(self._mesh), time.monotonic()
        await asyncio.sleep(self._latest_at + _WINDOW_SECONDS - time.monotonic())
        before, after = self._latest, await survey(self._mesh, history=True)
        self._latest, self._latest_at = after, time.monotonic()
        recent = await asyncio.to_thread(timeline, after, self._mesh.config.colocated)
        return self._summarize(before, after) | {"timeline": recent}

    def _summarize(self, before: Survey, after: Survey) -> Json:
        mesh = self._mesh
        members = [member for role in _ROLES for member in mesh.members(role)]
        loads = {
            member.id: load_between(member.role, old, new)
            for member in members
            if (old := before.get(member.id)) and (new := after.get(member.id))
        }
        shard_of = {member.id: member.shard for member in mesh.members("ffn")}
        answers = {worker: answer for worker, answer in after.items() if answer is not None}
        stalled = {worker: answer.stalled for worker, answer in answers.items() if answer.stalled}
        experts = Counter[int]()
        for answer in answers.values():
            experts.update(dict(answer.expert_tokens))
        slices = mesh.config.ffn_tp  # every tensor-parallel slice of an expert counts the same token
        return {
            "model": mesh.config.served_model_name,
            "verdict": asdict(judge(self._unavailable_reason(), loads, shard_of, mesh.config.colocated, stalled)),
            "missing": self._missing(after),
            "members": [describe(m) | {"load": asdict(loads[m.id]) if m.id in loads else None} for m in members],
            "shards": [
                {
                    "shard": shard.index,
                    "holds": shard.holds,
                    "workers": [worker for worker, index in shard_of.items() if index == shard.index],
                }
                for shard in self._shards
            ],
            "links": [
                {"attention": worker, "microbatch": link.microbatch, "ffn": link.peer, "transport": link.transport}
                for worker, answer in answers.items()
                for link in answer.links
            ],
            "expert_tokens": [experts[expert] // slices for expert in range(mesh.spec.experts)],
        }

    def _missing(self, found: Survey) -> list[str]:
        """What the mesh lacks of the layout that the registry was started with."""
        mesh, missing = self._mesh, []
        if (ready := len(mesh.members("attention", "ready"))) < mesh.config.attention:
            missing.append(f"attention workers: {ready} of {mesh.config.attention} ready")
        for shard in self._shards:
            ready = sum(member.shard == shard.index for member in mesh.members("ffn", "ready"))
            if ready < mesh.config.ffn_replicas:
                missing.append(f"FFN workers for {shard}: {ready} of {mesh.config.ffn_replicas} ready")
        for member in mesh.members("attention"):
            if answer := found.get(member.id):
                links = Counter(link.shard for link in answer.links)
                unreached = [shard for shard in self._shards if links[shard.index] < member.microbatches]
                missing += [f"a link from {member.id} to {shard}" for shard in unreached]
                missing += [f"a link from {member.id} to {peer}: {why}" for peer, why in answer.unreachable.items()]
        return missing + [f"an answer from {worker}" for worker, answer in found.items() if answer is None]
