"""The registry's process and its gRPC service."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc

from afmesh.membership.client import RENEW_SECONDS
from afmesh.registry import balancer
from afmesh.registry.roster import Refused, Roster, new_id
from afmesh.registry.scaling import Scaler
from afmesh.runtime import health, network, notices, rpc
from afmesh.runtime.config import AccessConfig, LayoutConfig, ModelConfig
from afmesh.runtime.lifecycle import Changes, first_of
from afmesh.spec.families import unused_keys
from afmesh.spec.fingerprint import sample_checkpoint
from afmesh.spec.headers import stored_shapes
from afmesh.spec.quantization import converted
from afmesh.spec.shards import check_layout
from afmesh.spec.source import ModelSource
from afmesh.spec.tensors import check_tensors
from afmesh.spec.vocabulary import pin_tokenizer
from afmesh.v1.registry_pb2 import DescribeRequest, JoinRequest, Member, MeshConfig, Scaling, Sizes
from afmesh.v1.registry_pb2_grpc import RegistryServicer, add_RegistryServicer_to_server

log = logging.getLogger(__name__)

# For a member whose event loop is stuck. The stream of one that has died or been stopped ends much sooner.
LEASE_SECONDS = 15 * RENEW_SECONDS
# Members of an earlier registry come back within this time. Until then, nobody knows which shards are free.
_RECOVERY_SECONDS = 1.0
# Set by Compose and the chart. Without it, a CPU's worker that joins first would settle --dtype auto for the GPUs too.
_GPUS_VARIABLE = "_AFMESH_HAS_GPUS"


class RegistryService(RegistryServicer):
    def __init__(self, roster: Roster, access: AccessConfig) -> None:
        self._roster = roster
        self._access = access
        self._changes = Changes()
        self._leases: dict[str, object] = {}  # each member's current stream
        self.scaler = Scaler(roster, access, notices.wanted(), self.changed)
        self._recovered = self.scaler.recovered
        asyncio.get_running_loop().call_later(_RECOVERY_SECONDS, self._recover)

    def _recover(self) -> None:
        self._recovered.set()
        self.changed()

    def changed(self) -> None:
        """Takes the next step that this allows, and tells the members."""
        arranger = self._roster.arranger
        was_moving = arranger.moving
        if self._recovered.is_set() and not self._roster.config.colocated:
            arranger.advance(self._roster.members)
        if was_moving and not arranger.moving:
            log.info(
                "every worker is on placement %d, with %d shards",
                arranger.placement.number,
                len(arranger.placement.shards),
            )
        self._roster.revision += 1
        self._changes.notify()

    async def Describe(self, request: DescribeRequest, context: Any) -> MeshConfig:
        return self._roster.config

    async def Watch(self, request: DescribeRequest, context: Any) -> None:  # type: ignore[override]
        await self._recovered.wait()
        await self._publish("", context)

    async def Scale(self, request: Sizes, context: Any) -> Scaling:
        if not self._access.mesh_token:  # any user of this host can call then
            return Scaling(refusal="this mesh has no token, so only its own user can resize it, on its host")
        return await self.scaler.scale(request)

    async def Join(self, requests: AsyncIterator[JoinRequest], context: Any) -> None:  # type: ignore[override]
        try:
            first = await asyncio.wait_for(anext(requests), LEASE_SECONDS)
        except (StopAsyncIteration, TimeoutError):
            return
        if not first.member.id and first.member.role != "router":
            await self._recovered.wait()
        try:
            member = self._roster.admit(first, time.time())
        except Refused as refusal:
            await _refuse(first.member, refusal, context)
        holds = f", with shard {member.shard}" if member.HasField("shard") else ""
        log.info("%s %s%s", member.id, "is back" if first.member.id else "joined", holds)
        self._leases[member.id] = context
        self.changed()
        try:
            await first_of(self._renew(member.id, requests, context), self._publish(member.id, context))
        except Refused as refusal:
            await _refuse(member, refusal, context)
        finally:
            if self._leases.get(member.id) is context:  # unless it has come back on a new stream already
                del self._leases[member.id]
                self._roster.remove(member.id)
                self.changed()
                log.info("%s left", member.id)

    async def _renew(self, member_id: str, requests: AsyncIterator[JoinRequest], context: Any) -> None:
        while self._leases.get(member_id) is context:
            try:
                request = await asyncio.wait_for(anext(requests), LEASE_SECONDS)
            except (StopAsyncIteration, TimeoutError):
                return
            self._roster.prove(member_id, request.fingerprint)  # before anybody can hear that it is ready
            if request.member.id == member_id and self._roster.update(request.member):
                self.changed()

    async def _publish(self, member_id: str, context: Any) -> None:
        sent, known = 0, None
        while True:
            if sent == self._roster.revision:
                await self._changes.wait()
            else:
                view = self._roster.view(member_id, known)
                sent, known = view.revision, self._roster.arranger.arrangement
                await context.write(view)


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
    check_layout(spec, layout)
    tokenizer = await asyncio.to_thread(pin_tokenizer, source, model.tokenizer, model.tokenizer_revision)
    if unused := unused_keys(source.config()):
        log.warning("config.json has keys that this architecture does not use: %s", ", ".join(map(repr, unused)))
    fingerprint = {}
    if model.load_format != "dummy":
        if stored := await asyncio.to_thread(stored_shapes, source):
            check_tensors(spec, stored)
        fingerprint = await asyncio.to_thread(sample_checkpoint, source)
    served, *aliases = model.served_model_name or [name]
    has_gpus = layout.beside_cpu or _GPUS_VARIABLE in os.environ
    config = MeshConfig(
        model=source.name,
        revision=source.revision,
        download_dir=source.download_dir,
        hf_overrides=source.overrides,
        tokenizer=tokenizer,
        served_model_name=served,
        model_aliases=aliases,
        dtype=spec.dtype_on(gpu=True) if model.dtype == "auto" and has_gpus else model.dtype,
        load_format="dummy" if model.load_format == "dummy" else "safetensors",
        max_model_len=model.max_model_len or 0,
        attention=layout.attention,
        ffn_replicas=layout.ffn_replicas,
        ffn_ep=layout.expert_sets,
        ffn_tp=layout.ffn_tp,
        ffn_pp=layout.ffn_pp,
        colocated=layout.colocated,
        quantization=model.quantization or "",
        frame_dtype=model.frame_dtype,
        ffn_gpu_share=(layout.ffn_gpu_share or 0) * layout.beside_cpu,
        spare_experts=0 if layout.enable_eplb else None,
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
    roster = Roster(config, spec, me, fingerprint, layout.eplb.num_redundant_experts, notices.wanted())
    add_RegistryServicer_to_server(service := RegistryService(roster, access), server)
    await server.start()
    with contextlib.closing(await service.scaler.listen_locally(me.id)):
        health.report(me.state)
        log.info("listening on %s for a mesh that serves %s", me.address, source)
        if layout.enable_eplb and config.ffn_ep == 1:
            log.warning("--enable-eplb has nothing to move until the experts are divided: see --ffn-ep")
        balancing = [balancer.run(roster, access, layout.eplb, service.changed)] if layout.enable_eplb else []
        await first_of(stop.wait(), *balancing)
