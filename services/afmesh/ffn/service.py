"""The FFN worker's gRPC service: it accepts links, and reports on the frames that they carried."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc
import torch

from afmesh.ffn.holdings import Holdings
from afmesh.runtime import telemetry
from afmesh.runtime.config import MAX_MICROBATCHES
from afmesh.spec.placement import covers, from_bits, to_bits
from afmesh.spec.sizes import MAX_CAPACITY
from afmesh.transport.cuda import CudaError
from afmesh.transport.inbound import Inbound
from afmesh.transport.sidecar import Link, LinkFailed
from afmesh.v1.ffn_pb2 import Holding, LinkAccept, LinkRequest
from afmesh.v1.ffn_pb2_grpc import FfnServicer
from afmesh.v1.monitor_pb2 import Measurements, PastFrames
from afmesh.worker.base import Worker

log = logging.getLogger(__name__)

_ADMISSION_SECONDS = 3.0  # for the registry's word on a newcomer to get here
_HOLD_SECONDS = 1.0
_SPAN_SECONDS = 0.25


class FfnService(FfnServicer):
    def __init__(self, worker: Worker, sidecar: Inbound, holdings: Holdings) -> None:
        self._worker = worker
        self._holdings = holdings
        self._sidecar = sidecar
        self._lanes: dict[int, tuple[str, int]] = {}  # each open link's sender and microbatch, by its key
        self._links = 0  # from when one is asked of the engine thread until it is given up
        self._running = asyncio.gather(
            sidecar.watch(),
            worker.follow_loops(sidecar.share),
            holdings.follow(),
            self._free_links(),
            self._keep_emitting(),
        )

    @property
    def idle(self) -> bool:
        """Whether it has no link, and no batch is left of one."""
        return not self._links and not self._sidecar.status().running

    async def Link(self, request: LinkRequest, context: Any) -> AsyncIterator[LinkAccept]:
        mesh, thread, sidecar = self._worker.mesh, self._worker.thread, self._sidecar
        fits = 0 < request.capacity <= MAX_CAPACITY and request.microbatch < MAX_MICROBATCHES
        if request.shard != mesh.me.shard or not fits or not request.ucx_address:
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT,
                f"a link needs a UCX address, shard {mesh.me.shard}, a microbatch below {MAX_MICROBATCHES} "
                f"and a capacity of 1 to {MAX_CAPACITY} rows",
            )

        def unknown() -> str:
            known = any(member.id == request.sender for member in mesh.members("attention"))
            return "" if known else "the registry to name the sender of a link"

        try:
            await mesh.changes.until(unknown, _ADMISSION_SECONDS)
        except TimeoutError:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "the sender is not a member of this mesh")

        if mesh.me.state == "loading" or request.shard != mesh.me.shard:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it has moved to another shard")
        self._links += 1
        opening = thread.call(lambda: sidecar.accept(request, self._worker.config.transport == "auto"))

        def close(_: object) -> None:
            if opening.exception() is None:
                link: Link = opening.result()[0]
                self._lanes.pop(link.key, None)
                link.give_up("it was closed")
                self._holdings.need(link.key, None)
                thread.post(lambda: sidecar.retire(link))
            elif isinstance(opening.exception(), CudaError):
                thread.post(lambda: torch.cuda.current_stream().synchronize())  # ends the worker, if the error lasts
            self._links -= 1

        try:
            link, accept = await asyncio.shield(opening)
            self._lanes[link.key] = request.sender, request.microbatch
            yield accept
            while True:
                link.ready()
                await sidecar.changes.wait()
        except (LinkFailed, CudaError) as error:
            reason = str(error)
        finally:
            opening.add_done_callback(close)
        log.warning("dropped the link from %s: %s", request.sender, reason)
        await context.abort(grpc.StatusCode.ABORTED, reason)

    async def Hold(self, request: Holding, context: Any) -> Holding:
        mesh, holdings = self._worker.mesh, self._holdings
        if request.key not in self._lanes:
            await context.abort(grpc.StatusCode.ABORTED, "it closed the link")
        try:
            needed = from_bits(request.experts, mesh.spec)
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        holdings.need(request.key, needed)
        deadline = time.monotonic() + _HOLD_SECONDS
        while not covers(promised := holdings.promised(request.key), needed) and time.monotonic() < deadline:
            await mesh.changes.wait(deadline - time.monotonic())
        return Holding(key=request.key, experts=to_bits(promised))

    async def _free_links(self) -> None:
        """A link that was in use when it was retired is freed once the loop has let go of it."""
        while True:
            await self._sidecar.changes.wait()
            self._worker.thread.post(self._sidecar.retire)

    async def _keep_emitting(self) -> None:
        while telemetry.enabled():
            await asyncio.sleep(_SPAN_SECONDS)
            self.emit_spans()

    def emit_spans(self) -> None:
        """Of the visits that have ended since the previous call."""
        for visit in self._sidecar.visits():
            attributes: telemetry.Attributes = {
                "afmesh.shard": self._worker.mesh.me.shard,
                "afmesh.frames": visit.frames,
                "afmesh.tokens": visit.tokens,
                "afmesh.frames_per_batch": visit.batch_frames / visit.frames,
                "afmesh.wire_seconds": visit.wire,
                "afmesh.queue_seconds": visit.queue,
                "afmesh.kernel_seconds": visit.kernels,
            }
            parent = bytes(visit.context)
            context = telemetry.new_context(parent)
            telemetry.emit("ffn", context, parent, visit.began, visit.ended, attributes, server=True)

    def measure(self, history: bool) -> Measurements:
        totals = self._sidecar.status()
        values = {
            "ffn_frames_total": totals.frames,
            "ffn_batches_total": totals.batches,
            "ffn_tokens_total": totals.tokens,
            "ffn_busy_seconds_total": totals.busy,
            "ffn_queue_seconds_total": totals.queue,
            "ffn_wire_seconds_total": totals.wire,
        }
        return Measurements(values=values, frames=self._history() if history else None)

    def _history(self) -> PastFrames:
        frames = [frame for frame in self._sidecar.history() if frame.key in self._lanes]
        lanes = [self._lanes[frame.key] for frame in frames]
        names = "step", "layer", "rows", "arrived", "began", "ended"
        columns = {name: [getattr(frame, name) for frame in frames] for name in names}
        return PastFrames(sender=[sender for sender, _ in lanes], microbatch=[lane for _, lane in lanes], **columns)

    async def failure(self) -> None:
        await asyncio.shield(self._running)
