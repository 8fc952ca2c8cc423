"""The state of the whole mesh, for `afmesh status` and /ui."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from afmesh.membership.client import Membership, gpus_of
from afmesh.membership.survey import Survey, survey
from afmesh.router.observe.load import WINDOW_SECONDS, Load, Window
from afmesh.router.observe.placement import ExpertLoad, describe_placement
from afmesh.router.observe.shortfall import Absences, Lack, Onsets, lacks_in
from afmesh.router.observe.timeline import timeline
from afmesh.router.observe.verdict import Judge, Verdict
from afmesh.runtime.lifecycle import Changes
from afmesh.spec.shards import Shard
from afmesh.v1.monitor_pb2 import MeasureRequest
from afmesh.v1.registry_pb2 import Member

Json = dict[str, Any]

_SURVEY_SECONDS = 1.0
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
        self._window = Window()
        self._experts = ExpertLoad(mesh)
        self._judge = Judge(mesh.config.colocated, mesh.spec.layers)
        self._absences = Absences(mesh)
        self._unavailable_since: float | None = None
        self._surveyed = Onsets()  # of what only a survey shows
        self._measuring: asyncio.Future[tuple[Json, Survey]] | None = None

    @property
    def _shards(self) -> tuple[Shard, ...]:
        return () if self._mesh.config.colocated else self._mesh.placement.shards

    async def follow(self, changes: Changes) -> None:
        """Notes when faults begin, though nobody watches. It asks no worker."""
        while True:
            self._note_faults()
            await changes.wait()

    def holders(self) -> dict[int, int]:
        """How many workers serve each shard."""
        held = Counter(member.shard for member in self._mesh.members("ffn", "ready", "draining"))
        return {shard.index: held[shard.index] for shard in self._shards}

    async def summary(self) -> tuple[Json, Survey]:
        """Returns with the next survey, which all who ask meanwhile share."""
        if self._measuring is None or self._measuring.done():
            self._measuring = asyncio.ensure_future(self._measure())
        return await asyncio.shield(self._measuring)

    async def report(self, first: int = 0) -> Json:
        """The next summary, and a timeline that shows the attention workers from number `first` on."""
        summary, found = await self.summary()
        senders = [member["id"] for member in summary["members"] if member["role"] == "attention"]
        recent = await asyncio.to_thread(timeline, found, self._mesh.config.colocated, senders, first)
        return summary | {"timeline": recent}

    def _note_faults(self) -> list[Lack]:
        now = time.time()
        self._unavailable_since = (self._unavailable_since or now) if self._unavailable_reason() else None
        return self._absences.note(self._shards, now)

    async def _survey(self, history: bool) -> Survey:
        return await survey(self._mesh.view.members, self._mesh.access, MeasureRequest(history=history, experts=True))

    async def _measure(self) -> tuple[Json, Survey]:
        window = self._window
        window.forget(time.monotonic())
        if (latest := window.end) is None:
            self._surveyed = Onsets()  # whatever it held may have ended since
            window.add(latest := time.monotonic(), await self._survey(history=False))
        await asyncio.sleep(latest + _SURVEY_SECONDS - time.monotonic())
        window.add(time.monotonic(), found := await self._survey(history=True))
        return self.summarize(window, found), found

    def summarize(self, window: Window, after: Survey) -> Json:
        """`after` is the window's last survey."""
        mesh, now = self._mesh, time.time()
        members = [member for role in _ROLES for member in mesh.members(role)]
        loads = {member.id: load for member in members if (load := window.load(member.id, member.role))}
        shard_of = {member.id: member.shard for member in mesh.members("ffn")}
        answers = {worker: answer for worker, answer in after.items() if answer is not None}
        absent, unanswered = self._note_faults(), self._surveyed.date(lacks_in(after, mesh, self._shards), now)
        verdict, *also = self._verdicts(window, after, loads, shard_of, absent, unanswered)
        balance, experts = self._experts.describe(window.surveys)

        def observed(member: Member) -> Json:
            silent = mesh.registry_lost if member.role == "registry" else self._surveyed.since.get(member.id)
            return {"load": asdict(loads[member.id]) if member.id in loads else None, "unreachable_since": silent}

        return {
            "model": mesh.config.served_model_name,
            "time": now,
            "window_s": window.seconds,
            "verdict": asdict(verdict),
            "also": list(map(asdict, also)),
            "missing": [lack.what for lack in (*absent, *unanswered)],
            "members": [describe(member) | observed(member) for member in members],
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
            "placement": describe_placement(mesh),
            "balance": balance,
            "experts": experts,
        }

    def _verdicts(
        self, window: Window, found: Survey, loads: Mapping[str, Load], shards: Mapping[str, int],
        absent: list[Lack], unanswered: list[Lack],
    ) -> Iterator[Verdict]:  # fmt: skip
        """All that hold, the gravest first."""
        stalled = {worker: answer.stalled for worker, answer in found.items() if answer and answer.stalled}
        if reason := self._unavailable_reason():
            yield Verdict("unavailable", "", f"The mesh cannot serve: {reason}.", since=self._unavailable_since)
        elif stalled:
            worker = min(stalled, key=lambda worker: worker not in shards)  # an FFN worker holds its senders up too
            yield Verdict("straggler", worker, f"{worker} is stalled.", f"In that worker, {stalled[worker]}.")
        if lost := self._mesh.registry_lost:
            evidence = "Its last list of members stands, and no worker can join until it is back."
            yield Verdict("unreachable", "registry", "The registry is unreachable.", evidence, lost)
        if reason:
            return
        if lacks := absent + unanswered:
            evidence = "" if absent else "It may have begun earlier: workers are asked only while somebody watches."
            yield Verdict(
                "degraded", "", "The mesh serves, but is degraded.", evidence, min(own.since for own in lacks)
            )
        if stalled:
            return
        if window.seconds < WINDOW_SECONDS:
            yield Verdict("measuring", "", f"Measuring the load, which takes {WINDOW_SECONDS} s.")
        else:
            yield self._judge.verdict(loads, shards, window.short_of_pages)
