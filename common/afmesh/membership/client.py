"""A member's side of the registry: joins, keeps its lease, and follows the mesh."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Sequence

import grpc

from afmesh.membership.identity import identity_of
from afmesh.runtime import health, network, rpc
from afmesh.runtime.config import AccessConfig
from afmesh.runtime.errors import StartupError
from afmesh.runtime.lifecycle import Changes
from afmesh.spec.fingerprint import Fingerprint
from afmesh.spec.model import ModelSpec
from afmesh.spec.placement import Placement
from afmesh.spec.source import ModelSource
from afmesh.v1.registry_pb2 import DescribeRequest, JoinRequest, Member, MeshConfig, MeshView
from afmesh.v1.registry_pb2_grpc import RegistryStub

log = logging.getLogger(__name__)

RENEW_SECONDS = 2.0
REGISTRY_WAIT_SECONDS = 600.0
_ANSWER_SECONDS = 5
_RETRY_SECONDS = 0.2
_NEWS_SECONDS = 1.0
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.FAILED_PRECONDITION)


async def describe(registry: str, access: AccessConfig) -> MeshConfig:
    """Asks once what the mesh serves."""
    network.split_address(registry)
    async with rpc.mesh_channel(registry, access) as channel:
        ask = RegistryStub(channel).Describe
        return await ask(DescribeRequest(), metadata=rpc.mesh_metadata(access), timeout=_ANSWER_SECONDS)


def gpus_of(member: Member) -> list[str]:
    return [member.gpu, *member.more_gpus] if member.gpu else []


def uses_gpu(member: Member, gpu: str) -> bool:
    return gpu in gpus_of(member) or gpu == member.stream_gpu


def follow(placement: Placement, before: MeshView, view: MeshView) -> Placement:
    """The placement of a new view, given that of the one before. Fills in an arrangement that was left out."""
    if not view.HasField("arrangement"):
        view.arrangement.CopyFrom(before.arrangement)
    elif view.arrangement != before.arrangement:
        return Placement.of_mesh(placement.spec, view.config, view.arrangement)
    return placement


async def watch(registry: str, access: AccessConfig, spec: ModelSpec) -> AsyncIterator[tuple[MeshView, Placement]]:
    """Each view, for a process that is no member. It waits while the registry is away."""
    before, placement = MeshView(), Placement.of(spec)
    while True:
        with contextlib.suppress(grpc.aio.AioRpcError):
            async with rpc.mesh_channel(registry, access, rpc.REGISTRY_PING_MS) as channel:
                async for view in RegistryStub(channel).Watch(DescribeRequest(), metadata=rpc.mesh_metadata(access)):
                    before, placement = view, follow(placement, before, view)
                    yield view, placement
        await asyncio.sleep(_RETRY_SECONDS)


class Membership:
    """While the registry is away the last view stands, and serving goes on."""

    def __init__(self, registry: str, access: AccessConfig, config: MeshConfig, spec: ModelSpec) -> None:
        self.registry = registry
        self.access = access
        self.spec = spec
        self.view = MeshView(config=config)
        self.placement = Placement.of_mesh(spec, config)  # another object whenever the registry's is
        self.me = Member(state="loading", host=socket.gethostname(), pid=os.getpid())
        self.fingerprint: Fingerprint = {}  # of a worker's weights. The registry hears of it before the next state
        self.changes = Changes()
        self.registry_lost: float | None = None  # since when, in seconds since the epoch
        self._lease: asyncio.Task[None] | None = None

    @classmethod
    async def find(cls, registry: str, access: AccessConfig) -> "Membership":
        """Waits for the registry, and reads the model that it names."""
        start = logged_at = time.monotonic()
        while True:
            try:
                config = await describe(registry, access)
                break
            except grpc.aio.AioRpcError as error:
                now = time.monotonic()
                if error.code() in _REFUSALS or now - start > REGISTRY_WAIT_SECONDS:
                    raise StartupError(f"the registry at {registry}: {error.details()}") from None
                if now - logged_at > 2:
                    log.info("waiting for the registry at %s (%s)", registry, str(error.details()).rpartition(": ")[2])
                    logged_at = now + 8
                await asyncio.sleep(_RETRY_SECONDS)
        spec = await asyncio.to_thread(ModelSource.of_mesh(config).spec)
        return cls(registry, access, config, spec)

    @property
    def config(self) -> MeshConfig:
        return self.view.config

    @property
    def source(self) -> ModelSource:
        return ModelSource.of_mesh(self.config)

    def members(self, role: str, *states: str) -> list[Member]:
        """Those of a role, in any of the given states, in the order in which they joined."""
        found = [item for item in self.view.members if item.role == role and (not states or item.state in states)]
        return sorted(found, key=lambda member: (member.joined, member.id))

    async def join(
        self, role: str, address: str, gpus: Sequence[str] = (), preferred_dtype: str = "", more_gpus: int = 0,
        streams: bool = False,
    ) -> None:  # fmt: skip
        """Returns once admitted, with `me` holding the id, shard and GPUs that the registry issued."""
        self.me.role, self.me.address = role, address
        preferences = JoinRequest(gpus=gpus, preferred_dtype=preferred_dtype, more_gpus=more_gpus, streams=streams)
        self._lease = asyncio.create_task(self._keep_lease(preferences))
        self._lease.add_done_callback(lambda _: self.changes.notify())
        lease = self._lease
        try:
            await self.changes.until(
                lambda: "" if self.me.id or lease.done() else f"the registry at {self.registry}", REGISTRY_WAIT_SECONDS
            )
        except TimeoutError as error:
            raise StartupError(str(error)) from None
        if lease.done():
            lease.result()

    def announce(self, **fields: str | int | None) -> None:
        """Changes what the mesh knows of this member. None clears a field."""
        for name, value in fields.items():
            if value is None:
                self.me.ClearField(name)  # type: ignore[arg-type]
            else:
                setattr(self.me, name, value)
        health.report("moving" if self.me.HasField("moving_to") else self.me.state)
        self.changes.notify()

    async def announce_draining(self) -> None:
        """Gives the news a moment to get round. A member that left before that would seem to have died."""
        self.announce(state="draining", moving_to=None)

        def unheard() -> str:
            heard = any(member.id == self.me.id for member in self.members(self.me.role, "draining"))
            return "" if heard or self.registry_lost else "the registry to pass the news on"

        with contextlib.suppress(TimeoutError):
            await self.changes.until(unheard, _NEWS_SECONDS)

    async def refused(self) -> None:
        """Raises if the registry ever refuses this member: for the weights that it has loaded, or after a restart."""
        assert self._lease is not None
        await asyncio.shield(self._lease)

    async def _keep_lease(self, preferences: JoinRequest) -> None:
        while True:
            identity = identity_of(self.config, self.spec)
            first = JoinRequest(member=self.me, identity=identity, fingerprint=self.fingerprint)
            first.arrangement.CopyFrom(self.view.arrangement)
            first.MergeFrom(preferences)
            try:
                async with rpc.mesh_channel(self.registry, self.access, rpc.REGISTRY_PING_MS) as channel:
                    call = RegistryStub(channel).Join(self._requests(first), metadata=rpc.mesh_metadata(self.access))
                    async for view in call:
                        if self.registry_lost:
                            log.info("the registry is back")
                            self.registry_lost = None
                        self.adopt(view)
            except grpc.aio.AioRpcError as error:
                if error.code() in _REFUSALS:
                    raise StartupError(f"the registry refused this {self.me.role}: {error.details()}") from None
            if self.me.id and not self.registry_lost:
                log.warning("lost the registry at %s; serving goes on while waiting for it", self.registry)
                self.registry_lost = time.time()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _requests(self, first: JoinRequest) -> AsyncIterator[JoinRequest]:
        yield first
        sent, proven, renewed = first, dict(first.fingerprint), time.monotonic()
        while True:
            if self.me == sent.member:
                await self.changes.wait(renewed + RENEW_SECONDS - time.monotonic())
            if self.me != sent.member or time.monotonic() >= renewed + RENEW_SECONDS:
                sent = JoinRequest(member=self.me, fingerprint=self.fingerprint if self.fingerprint != proven else {})
                proven, renewed = dict(self.fingerprint), time.monotonic()
                yield sent

    def adopt(self, view: MeshView) -> None:
        if not self.me.id:
            self.me.CopyFrom(next(member for member in view.members if member.id == view.you))
        self.placement = follow(self.placement, self.view, view)
        self.view = view
        self.changes.notify()
