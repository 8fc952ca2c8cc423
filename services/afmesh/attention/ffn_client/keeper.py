"""Keeps one lane linked to one shard. A link serves until its successor has carried a frame there and back.

A link carries only experts that its FFN worker has promised to keep for it. That rests on nobody else's word, so a
sender that has lost the registry still gets right answers.
"""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import grpc
import numpy as np

from afmesh.attention.ffn_client.route import Route
from afmesh.membership.replicas import ReplicaPolicy, choose_replica
from afmesh.runtime import rpc
from afmesh.runtime.lifecycle import HANDOVER_SECONDS, Changes, first_of
from afmesh.spec.placement import Held, Placement, covers, from_bits, to_bits
from afmesh.spec.shards import Shard
from afmesh.transport.outbound import Outbound
from afmesh.transport.sidecar import Link, LinkFailed
from afmesh.v1.ffn_pb2 import Holding, LinkAccept
from afmesh.v1.ffn_pb2_grpc import FfnStub
from afmesh.v1.registry_pb2 import Member
from afmesh.worker.base import Worker

log = logging.getLogger(__name__)

T = TypeVar("T")

_CONNECT_SECONDS = 2.0
_OPEN_SECONDS = 30.0
_LOOK_SECONDS = 0.25  # while a lane is not on the replica that it should use


@dataclass
class Shared:
    """What all of a worker's keepers use."""

    worker: Worker
    sidecar: Outbound
    capacity: int
    deferred: deque[Callable[[], None]]
    watchers: list[Changes]  # told when a link comes or goes
    # Links to one peer open one at a time, since both ends must make them in the same order.
    opening: "WeakValueDictionary[str, asyncio.Lock]" = field(default_factory=WeakValueDictionary)
    host_memory_only: set[str] = field(default_factory=set)  # peers that turned out not to reach this GPU's memory
    placements: tuple[Placement, ...] = ()  # the one in use, and the next
    failovers: int = 0

    def tell(self) -> None:
        for watcher in (self.worker.mesh.changes, *self.watchers):
            watcher.notify()

    async def between_steps(self, work: Callable[[], T]) -> T:
        return await self.worker.thread.call(work, self.deferred.append)


class Keeper:
    """Runs on the event loop."""

    def __init__(self, shared: Shared, route: Route, lane: int, index: int) -> None:
        self.lane, self.index = lane, index
        self.policy = ReplicaPolicy()
        self.transport = ""  # of the link in use
        self._shared = shared
        self._mesh = shared.worker.mesh
        self._sidecar = shared.sidecar
        self._route = route
        self._attached: Link | None = None  # the engine thread's
        self._promised: dict[Link | None, Held] = {}  # the experts of each link that has not been given up
        self._closed = asyncio.Event()

    @property
    def _shard(self) -> Shard:
        return self._shared.placements[-1].shard(self.index)

    async def run(self) -> None:
        mesh = self._mesh
        async with asyncio.TaskGroup() as links:
            while not self._closed.is_set():
                replicas = [member for member in mesh.members("ffn") if member.shard == self.index]
                choose = partial(choose_replica, mesh.me, self.lane, mesh.members("attention"), replicas)
                if peer := self.policy.decide(replicas, choose, time.monotonic()):
                    links.create_task(self._use(peer))
                await mesh.changes.wait(None if self.policy.settled else _LOOK_SECONDS)

    def close(self) -> None:
        """Once no placement has its shard."""
        self._closed.set()

    def allows(self, placement: Placement) -> bool:
        """Safe from any thread. A link that is lost anyway holds nothing up: its successor is asked for the new one."""
        if (promised := self._promised.get(self._attached)) is None:
            return not len(self._route.placement.shards) <= self.index < len(placement.shards)
        return covers(promised, placement.holding(self.index))

    def _in_gpu_memory(self, peer: Member, shortcut: bool) -> bool:
        known_not_to = peer.id in self._shared.host_memory_only
        return not known_not_to and self._sidecar.reach.in_gpu_memory(self._mesh.me, peer, shortcut)

    async def _use(self, peer: Member) -> None:
        """One link, from its making to its end."""
        shared, sidecar, access, link, failure = self._shared, self._sidecar, self._mesh.access, None, ""
        shortcut = shared.worker.config.transport == "auto"
        slots, request = await shared.between_steps(
            partial(sidecar.request, shared.capacity, self._in_gpu_memory(peer, shortcut), shortcut)
        )
        request.sender, request.microbatch, request.shard = self._mesh.me.id, self.lane, self.index
        async with rpc.mesh_channel(peer.address, access) as channel:
            try:
                async with shared.opening.setdefault(peer.id, asyncio.Lock()):
                    call = FfnStub(channel).Link(request, metadata=rpc.mesh_metadata(access))
                    accept = await _accepted(channel, call)
                    reached = accept.shortcut or (accept.on_gpu and self._in_gpu_memory(peer, shortcut=False))
                    if slots.in_gpu_memory and not reached:
                        log.info("%s cannot reach this GPU's memory, so its frames pass through host memory", peer.id)
                        shared.host_memory_only.add(peer.id)
                    else:
                        slots.lent_to = peer.pid if accept.shortcut else 0
                        link = await shared.between_steps(partial(sidecar.connect, slots, self.lane, accept))
                if link is not None:
                    promises = self._ask_for_experts(channel, link)
                    await first_of(_follow(call), promises, self._serve(peer, link), self._closed.wait())
            except (LinkFailed, grpc.aio.AioRpcError) as error:
                if link is None or not link.retired:  # otherwise another has taken its place
                    failure = str(error.details() if isinstance(error, grpc.aio.AioRpcError) else error)
                    if link is not None:
                        link.give_up(failure)  # at once: a step may be waiting, and what is deferred waits for that
                    log.warning("no link to %s, which holds %s: %s", peer.id, self._shard, failure)
                    shared.failovers += self.policy.in_use == peer.id
            self._promised.pop(link, None)
            self.policy.closed(peer.id, failure, time.monotonic())
            self._shared.tell()
        await shared.between_steps(partial(sidecar.retire, link) if link else slots.release)

    async def _ask_for_experts(self, channel: grpc.aio.Channel, link: Link) -> None:
        """One call at a time, so that the worker always keeps what it was last asked for."""
        mesh, promised, ffn = self._mesh, self._promised, FfnStub(channel)
        asked = needed = promised[link] = np.zeros_like(mesh.placement.held[0])
        for_placements: tuple[Placement, ...] = ()
        while True:
            if for_placements != self._shared.placements:
                for_placements = self._shared.placements
                needed = np.logical_or.reduce([own.holding(self.index) for own in for_placements])
            if np.array_equal(needed, asked) and covers(promised[link], needed):
                await mesh.changes.wait()
                continue
            asked, promised[link] = needed, promised[link] & needed
            request = Holding(key=link.key, experts=to_bits(needed))
            answer = await ffn.Hold(request, metadata=rpc.mesh_metadata(mesh.access), timeout=_OPEN_SECONDS)
            try:
                promised[link] = needed & from_bits(answer.experts, mesh.spec)
            except ValueError as error:
                raise LinkFailed(str(error)) from None
            mesh.changes.notify()

    def _lacks(self, link: Link) -> str:
        promised = self._promised.get(link)
        has_them = promised is not None and covers(promised, self._route.placement.holding(self.index))
        return "" if has_them else f"the experts of {self._shard}"

    async def _serve(self, peer: Member, link: Link) -> None:
        """Puts the link to use, and raises once it has been given up."""
        changes = self._sidecar.changes
        try:
            await changes.until(lambda: "" if link.ready() else "a UCX connection", _OPEN_SECONDS)
            attached = False
            while not attached:
                await self._mesh.changes.until(partial(self._lacks, link), HANDOVER_SECONDS)
                attached = await self._shared.between_steps(partial(self._attach, peer, link))
        except TimeoutError as error:
            raise LinkFailed(str(error)) from None
        while True:
            link.ready()
            await changes.wait()

    def _attach(self, peer: Member, link: Link) -> bool:
        """On the engine thread. The event loop hears of the new link before the old ends, so a lane always has one."""
        link.ready()  # if it has failed since, the one before it stays
        if self._closed.is_set() or self._lacks(link):
            return False
        self._route.attach(self._shard, link)
        before, self._attached = self._attached, link  # first: a move that the news wakes looks at it only once
        self._shared.worker.thread.to_loop(self._announce, peer, link)
        self._sidecar.retire(*filter(None, [before]))
        return True

    def _announce(self, peer: Member, link: Link) -> None:
        with contextlib.suppress(LinkFailed):  # which `_use` reports
            link.ready()
            way = "the same-host shortcut (CUDA IPC)"
            if not link.shortcut:
                way = f"UCX ({', '.join(link.endpoint().transports())})"
            log.info("microbatch %d reaches %s on %s by %s", self.lane, self._shard, peer.id, way)
            self.transport = way
            self.policy.opened(peer.id, time.monotonic())
            self._shared.tell()


async def _accepted(channel: grpc.aio.Channel, call: Any) -> LinkAccept:
    answer = asyncio.ensure_future(call.read())
    try:
        async with asyncio.timeout(_CONNECT_SECONDS) as deadline:
            await first_of(asyncio.shield(answer), channel.channel_ready())
            deadline.reschedule(asyncio.get_running_loop().time() + _OPEN_SECONDS)
            accept = await answer
    except TimeoutError:
        raise LinkFailed("it does not answer") from None
    finally:
        answer.cancel()
    if not isinstance(accept, LinkAccept):
        raise LinkFailed("it closed the link")
    return accept


async def _follow(call: Any) -> None:
    """Raises when the peer ends the link, dies or stops answering pings."""
    await call.read()
    raise LinkFailed("it closed the link")
