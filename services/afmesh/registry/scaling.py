"""Answers `afmesh scale`: checks new sizes, sets them, and says how far the mesh has come."""

import asyncio
import contextlib
import logging
import os
import socket
import struct
from collections.abc import Callable

from google.protobuf.message import DecodeError

from afmesh.membership.holders import kept_shards, surplus
from afmesh.membership.settling import obstacle
from afmesh.membership.sizes import as_flags, sizes_of, spell
from afmesh.membership.survey import survey
from afmesh.registry.room import shortfall
from afmesh.registry.roster import Roster
from afmesh.runtime import hardware, network
from afmesh.runtime.config import MAX_WORKERS, AccessConfig
from afmesh.runtime.errors import StartupError
from afmesh.spec.quantization import converted
from afmesh.spec.shards import Layout
from afmesh.v1.monitor_pb2 import MeasureRequest
from afmesh.v1.registry_pb2 import Scaling, Sizes

log = logging.getLogger(__name__)

_REQUEST_SECONDS = 5.0
_REQUEST_BYTES = 64


class Scaler:
    def __init__(self, roster: Roster, access: AccessConfig, launched: bool, changed: Callable[[], None]) -> None:
        """`launched`: under `afmesh serve`, which starts and stops workers on this host to match the sizes."""
        self._roster = roster
        self._access = access
        self._launched = launched
        self._changed = changed
        self._one_at_a_time = asyncio.Lock()
        self.recovered = asyncio.Event()  # once the members of an earlier registry have had time to return

    async def scale(self, asked: Sizes) -> Scaling:
        await self.recovered.wait()
        async with self._one_at_a_time:
            wanted = sizes_of(config := self._roster.config)
            wanted.MergeFrom(asked)
            wanted.ffn_ep += bool(asked.ffn_ep and config.ffn_gpu_share)  # the CPU's set
            if wanted != sizes_of(config):
                flags = spell(as_flags(wanted, config))
                if refusal := self._impossible(wanted) or await self._shortfall(wanted):
                    log.warning("refused to resize to %s: %s", flags, refusal)
                    return Scaling(refusal=refusal)
                log.info("resizing to %s", flags)
                self._roster.arranger.resize(wanted)
                self._changed()
        return self._progress()

    def _impossible(self, wanted: Sizes) -> str:
        config = self._roster.config
        if (wanted.ffn_ep, wanted.ffn_replicas) != (config.ffn_ep, config.ffn_replicas):
            if config.colocated:
                return "the mesh is colocated, so it has no FFN workers"
            if config.ffn_gpu_share:
                return "the experts lie on a GPU and a CPU, and such a mesh can change only --attention"
        if wanted.attention + wanted.ffn_ep * config.ffn_tp * config.ffn_pp * wanted.ffn_replicas > MAX_WORKERS:
            return f"a mesh has at most {MAX_WORKERS} workers"
        try:
            Layout.of(self._roster.spec, wanted.ffn_ep, config.ffn_tp, config.ffn_pp)
        except StartupError as error:
            return str(error).partition(" With the same")[0]  # the other ways of dividing cannot change
        return ""

    async def _shortfall(self, wanted: Sizes) -> str:
        roster, members, gpus = self._roster, self._roster.members, None
        found = await survey(members, self._access, MeasureRequest(memory=True))
        if self._launched:
            visible = hardware.visible_gpus() if any(member.gpu for member in members) else []
            gpus = {gpu.uuid: hardware.free_memory(gpu.uuid) for gpu in visible}
        spec = converted(roster.spec, roster.config.quantization)
        short = shortfall(spec, roster.config, wanted, members, found, gpus)
        return short and f"it does not fit: {short}"

    def _progress(self) -> Scaling:
        config, members, arranger = self._roster.config, self._roster.members, self._roster.arranger
        ffn, attention = ([member for member in members if member.role == role] for role in ("ffn", "attention"))
        spare = [] if config.colocated else surplus(ffn, config, len(arranger.placement.shards))
        lacking = (
            [f"{n} more attention workers"]
            if (n := config.attention - sum(m.state == "ready" for m in attention)) > 0
            else []
        )
        for shard in range(kept_shards(config)):
            if sum(member.shard == shard and member.state == "ready" for member in ffn) < config.ffn_replicas:
                lacking.append(f"an FFN worker for shard {shard}")
        too_many = len(attention) > config.attention or len(ffn) > kept_shards(config) * config.ffn_replicas
        waiting_for = ", ".join(lacking)
        if any(member.trouble for member in ffn) or not (waiting_for or arranger.layers_left):
            waiting_for = "" if config.colocated else obstacle(members, config, arranger.placement)
        if self._launched and too_many and not (waiting_for or arranger.layers_left):
            waiting_for = "surplus workers to stop"
        return Scaling(
            sizes=as_flags(sizes_of(config), config), layers=self._roster.spec.layers,
            layers_left=arranger.layers_left, waiting_for=waiting_for, surplus=[member.id for member in spare],
        )  # fmt: skip

    async def listen_locally(self, registry_id: str) -> asyncio.AbstractServer:
        """For this user's processes on this host, which need no token: the kernel says whose they are."""
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(network.local_address(registry_id))
        return await asyncio.start_unix_server(self._answer, sock=listener)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, DecodeError):
            async with asyncio.timeout(_REQUEST_SECONDS):
                request = await reader.readexactly(min((await reader.readexactly(1))[0], _REQUEST_BYTES))
            if struct.unpack("iII", credentials)[1] == os.geteuid():
                answer = await self.scale(Sizes.FromString(request))
            else:
                answer = Scaling(refusal="this mesh is another user's, so resizing it takes the mesh token")
            writer.write(answer.SerializeToString())
