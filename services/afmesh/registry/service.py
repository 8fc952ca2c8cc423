"""The registry's process and its gRPC service."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc

from afmesh.membership.client import RENEW_SECONDS
from afmesh.registry.roster import Refused, Roster, new_id
from afmesh.runtime import health, network, rpc
from afmesh.runtime.config import AccessConfig, LayoutConfig, ModelConfig
from afmesh.runtime.lifecycle import Changes, first_of
from afmesh.spec.families import unused_keys
from afmesh.spec.fingerprint import sample_checkpoint
from afmesh.spec.headers import stored_shapes
from afmesh.spec.quantization import converted
from afmesh.spec.source import ModelSource
from afmesh.spec.tensors import check_tensors
from afmesh.spec.vocabulary import pin_tokenizer
from afmesh.v1.registry_pb2 import DescribeRequest, JoinRequest, Member, MeshConfig
from afmesh.v1.registry_pb2_grpc import RegistryServicer, add_RegistryServicer_to_server

log = logging.getLogger(__name__)

# For a member whose event loop is stuck. The stream of one that has died or been stopped ends much sooner.
LEASE_SECONDS = 15 * RENEW_SECONDS
# Members of an earlier registry come back within this time. Until then, nobody knows which shards are free.
_RECOVERY_SECONDS = 1.0


class RegistryService(RegistryServicer):
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._changes = Changes()
        self._recovered_at = time.monotonic() + _RECOVERY_SECONDS
        self._leases: dict[str, object] = {}  # each member's current stream

    async def Describe(self, request: DescribeRequest, context: Any) -> MeshConfig:
        return self._roster.config

    async def Join(self, requests: AsyncIterator[JoinRequest], context: Any) -> None:  # type: ignore[override]
        try:
            first = await asyncio.wait_for(anext(requests), LEASE_SECONDS)
        except (StopAsyncIteration, TimeoutError):
            return
        if not first.member.id and first.member.role != "router":
            await asyncio.sleep(self._recovered_at - time.monotonic())
        try:
            member = self._roster.admit(first, time.time())
        except Refused as refusal:
            await _refuse(first.member, refusal, context)
        holds = f", with shard {member.shard}" if member.HasField("shard") else ""
        log.info("%s %s%s", member.id, "is back" if first.member.id else "joined", holds)
        self._leases[member.id] = context
        self._changes.notify()
        try:
            await first_of(self._renew(member.id, requests, context), self._publish(member.id, context))
        except Refused as refusal:
            await _refuse(member, refusal, context)
        finally:
            if self._leases.get(member.id) is context:  # unless it has come back on a new stream already
                del self._leases[member.id]
                self._roster.remove(member.id)
                self._changes.notify()
                log.info("%s left", member.id)

    async def _renew(self, member_id: str, requests: AsyncIterator[JoinRequest], context: Any) -> None:
        while self._leases.get(member_id) is context:
            try:
                request = await asyncio.wait_for(anext(requests), LEASE_SECONDS)
            except (StopAsyncIteration, TimeoutError):
                return
            self._roster.prove(member_id, request.fingerprint)  # before anybody can hear that it is ready
            if request.member.id == member_id and self._roster.update(request.member):
                self._changes.notify()

    async def _publish(self, member_id: str, context: Any) -> None:
        sent = 0
        while True:
            if sent == self._roster.revision:
                await self._changes.wait()
            else:
                sent = self._roster.revision
                await context.write(self._roster.view(member_id))


async def _refuse(member: Member, refusal: Refused, context: Any) -> None:
    log.warning("refused a %r from %r: %s", member.role, member.host, refusal)
    await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal))


async def run(
    stop: asyncio.Event, name: str, host: str, port: int, model: ModelConfig, layout: LayoutConfig, access: AccessConfig
) -> None:
    server, port = rpc.mesh_server(host, port, "the registry", access, rpc.REGISTRY_PING_MS)
    source = await asyncio.to_thread(ModelSource.of_flags, name, model)
    spec = await asyncio.to_thread(source.spec)
    converted(spec, model.quantization).check_length(model.max_model_len)
    tokenizer = await asyncio.to_thread(pin_tokenizer, source, model.tokenizer, model.tokenizer_revision)
    if unused := unused_keys(source.config()):
        log.warning("config.json has keys that this architecture does not use: %s", ", ".join(map(repr, unused)))
    fingerprint = {}
    if model.load_format != "dummy":
        if stored := await asyncio.to_thread(stored_shapes, source):
            check_tensors(spec, stored)
        fingerprint = await asyncio.to_thread(sample_checkpoint, source)
    served, *aliases = model.served_model_name or [name]
    config = MeshConfig(
        model=source.name,
        revision=source.revision,
        download_dir=source.download_dir,
        hf_overrides=source.overrides,
        tokenizer=tokenizer,
        served_model_name=served,
        model_aliases=aliases,
        dtype=model.dtype,
        load_format="dummy" if model.load_format == "dummy" else "safetensors",
        max_model_len=model.max_model_len or 0,
        attention=layout.attention,
        ffn_replicas=layout.ffn_replicas,
        ffn_ep=layout.ffn_ep,
        ffn_tp=layout.ffn_tp,
        ffn_pp=layout.ffn_pp,
        colocated=layout.colocated,
        quantization=model.quantization or "",
        frame_dtype=model.frame_dtype,
    )
    me = Member(
        id=new_id("registry"),
        role="registry",
        state="ready",
        host=socket.gethostname(),
        pid=os.getpid(),
        address=network.join_address(host, port),
        joined=time.time(),
    )
    add_RegistryServicer_to_server(RegistryService(Roster(config, spec, me, fingerprint)), server)
    await server.start()
    health.report(me.state)
    log.info("listening on %s for a mesh that serves %s", me.address, source)
    await stop.wait()
