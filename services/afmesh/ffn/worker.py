"""The FFN worker's process: it loads a shard, moves to another where one is needed, and hands over when it leaves."""

import asyncio
import logging
import time
from collections.abc import Iterator

import torch

from afmesh.ffn.holdings import Holdings
from afmesh.ffn.service import FfnService
from afmesh.membership.holders import has_stand_in, has_successor, kept_shards, planned_moves
from afmesh.runtime import hardware, telemetry
from afmesh.runtime.config import AccessConfig, Device, WorkerConfig
from afmesh.runtime.lifecycle import DRAIN_SECONDS, HANDOVER_SECONDS, first_of, unless_stopped
from afmesh.spec.shards import Shard
from afmesh.transport.inbound import Inbound
from afmesh.v1.ffn_pb2_grpc import add_FfnServicer_to_server
from afmesh.worker.base import Worker
from afmesh.worker.monitor import add_monitor
from afmesh.worker.watchdog import Activity, allowance

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 2.0  # a restarted registry's first views are partial, and no reason to move
_POLL_SECONDS = 0.05


class FfnWorker:
    _sidecar: Inbound
    _holdings: Holdings
    _service: FfnService

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._mesh = worker.mesh

    async def start(self) -> None:
        worker = self._worker
        await asyncio.to_thread(telemetry.start, "ffn", self._mesh.me.id)
        self._sidecar = await worker.load(
            lambda: Inbound(worker.row, worker.net_devices, worker.on_gpu, worker.thread.wakeup_fd)
        )
        self._holdings = holdings = Holdings(worker, self._sidecar)
        await holdings.load()
        worker.thread.drive(self._turn)
        self._service = FfnService(worker, self._sidecar, holdings)
        self._mesh.announce(gpu_direct=self._sidecar.reach.nic)
        add_FfnServicer_to_server(self._service, worker.server)
        add_monitor(worker, self._service.measure, lambda: holdings.weights)
        await worker.serve(self._activities)

    def _turn(self) -> None:
        if (executor := self._holdings.executor) is not None and self._sidecar.take():
            executor.run()
            self._sidecar.linger()
        else:
            self._worker.thread.sleep(None)

    def _activities(self) -> Iterator[Activity]:
        worker, totals = self._worker, self._sidecar.status()
        seconds = allowance(worker.spec.ffn_flops(totals.running), worker.on_gpu)
        if totals.running:
            yield Activity("a batch", totals.batches, seconds)
        if not worker.thread.asleep and self._mesh.me.state != "loading":
            yield Activity("the engine thread", worker.thread.turns, seconds)

    async def spin_while_alone(self) -> None:
        """A CPU worker does so if no other computes on its host's cores, and its threads leave one for the loop."""
        mesh, spins = self._mesh, False
        has_core = not self._worker.on_gpu and torch.get_num_threads() < hardware.usable_cores()
        while True:
            workers = (*mesh.members("attention"), *mesh.members("ffn"))
            alone = all(own.gpu or own.host != mesh.me.host or own.id == mesh.me.id for own in workers)
            if spins != (spins := has_core and alone):
                log.info(
                    "its threads %s between batches", "spin, as they have cores of their own," if spins else "sleep"
                )
                self._sidecar.spin(spins)
                self._worker.kernels.keep_cores(spins)
            await mesh.changes.wait()

    @property
    def _shard(self) -> Shard:
        return self._mesh.placement.shard(self._mesh.me.shard)

    def _dispensable(self) -> bool:
        """Whether another worker has its shard, or the mesh has that no more."""
        mesh = self._mesh
        gone = mesh.me.shard >= max(len(mesh.placement.shards), kept_shards(mesh.config))
        return gone or has_stand_in(mesh.me, mesh.members("ffn"))

    def _due_move(self) -> int | None:
        mesh = self._mesh
        return planned_moves(mesh.members("ffn"), mesh.config).get(mesh.me.id) if self._dispensable() else None

    async def move_when_needed(self) -> None:
        while True:
            if (target := self._due_move()) is None:
                await self._mesh.changes.wait()
                continue
            await asyncio.sleep(_SETTLE_SECONDS)
            if self._due_move() == target:
                await self._move(target)

    async def _move(self, target: int) -> None:
        """It serves its old shard until every sender has another replica of that."""
        mesh, deadline = self._mesh, time.monotonic() + DRAIN_SECONDS
        log.info("moving to %s, which needs another worker", mesh.placement.shard(target))
        mesh.announce(state="draining", moving_to=target)
        while self._dispensable() and time.monotonic() < deadline:
            if self._service.idle and not self._holdings.changing:
                self._service.emit_spans()  # which name the shard
                mesh.announce(state="loading", shard=target, placement=0)
                await self._holdings.load()
                break
            await asyncio.sleep(_POLL_SECONDS)
        else:
            log.warning("staying, as its senders have found no other worker for %s", self._shard)
        mesh.announce(state="ready", moving_to=None)
        log.info("ready, with %s", self._shard)

    async def drain(self) -> None:
        """Serves until its senders have moved to another holder of its shard."""
        mesh, began = self._mesh, time.monotonic()
        if mesh.me.state == "loading":
            return
        await mesh.announce_draining()
        shard, deadline = self._shard, began + DRAIN_SECONDS
        log.info("draining: serving until another worker has taken over %s. A second signal ends this at once", shard)
        while not self._service.idle or (mesh.members("attention") and not self._dispensable()):
            now = time.monotonic()
            if has_successor(mesh.me, mesh.members("ffn"), mesh.config):
                deadline = min(now + DRAIN_SECONDS, began + HANDOVER_SECONDS)
            if now >= deadline:
                log.warning("leaving, though no worker has taken over %s in %.0f s", shard, now - began)
                break
            await asyncio.sleep(_POLL_SECONDS)
        self._service.emit_spans()

    async def failure(self) -> None:
        await first_of(self._worker.failure(), self._service.failure())


async def run(
    stop: asyncio.Event, registry: str, device: Device, shard: int | None, config: WorkerConfig, access: AccessConfig,
    streams: bool = False,
) -> None:  # fmt: skip
    joining = Worker.join("ffn", registry, device, config, access, shard=shard, streams=streams)
    own = FfnWorker(await unless_stopped(stop, joining))
    await unless_stopped(stop, own.start())
    await first_of(stop.wait(), own.move_when_needed(), own.spin_while_alone(), own.failure())
    await first_of(own.drain(), own.failure())
