"""Both ends of the stream that ties each of vLLM's ranks to its worker. If either end goes, so does the other."""

import asyncio
import faulthandler
import logging
import os
import signal
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import grpc
import uvloop

from afmesh.attention.vllm.plugin import Launch
from afmesh.attention.vllm.stage import Stage
from afmesh.membership.client import Membership, gpus_of
from afmesh.runtime import rpc
from afmesh.runtime.errors import StartupError
from afmesh.runtime.lifecycle import first_of
from afmesh.runtime.logs import configure_logging
from afmesh.v1.monitor_pb2 import PastStep
from afmesh.v1.stages_pb2 import StageReport
from afmesh.v1.stages_pb2_grpc import StagesServicer, StagesStub
from afmesh.worker.base import Worker

log = logging.getLogger(__name__)

_ATTACH_SECONDS = 120.0
_POSITION_SECONDS = 1.0
_ANSWER_SECONDS = 5.0  # for the worker to hear of a failure, and end this process


class Stages(StagesServicer):
    """The worker's end. It passes the registry's views on, and hears of links even while a step is stuck."""

    def __init__(self, mesh: Membership, count: int) -> None:
        self._mesh = mesh
        self.on_step: Callable[[int, PastStep], None] = lambda stage, step: None
        self.watchers = [mesh.changes]  # told when `missing` has changed
        self.reports = [StageReport(missing="vLLM to load the model") for _ in range(count)]
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def missing(self) -> str:
        return max((report.missing for report in self.reports), key=len)

    async def Attach(self, reports: AsyncIterator[StageReport], context: Any) -> None:  # type: ignore[override]
        def lose(error: Exception) -> None:
            if not self.lost.done():
                self.lost.set_exception(error)

        async def read() -> None:
            async for report in reports:
                if report.error:
                    kind = StartupError if self._mesh.me.state == "loading" else RuntimeError
                    lose(kind(f"vLLM's rank {rank} failed: {report.error}"))
                    return
                before, self.reports[report.stage] = self.missing(), report
                if (placement := min(own.placement for own in self.reports)) != self._mesh.me.placement:
                    self._mesh.announce(placement=placement)
                for step in report.steps:
                    self.on_step(report.stage, step)
                for watcher in self.watchers if self.missing() != before else ():
                    watcher.notify()

        async def write() -> None:
            sent = None
            while True:
                if sent is self._mesh.view:
                    await self._mesh.changes.wait()
                else:
                    await context.write(sent := self._mesh.view)

        rank = (await anext(reports)).rank
        try:
            await first_of(read(), write())
        finally:
            lose(RuntimeError(f"vLLM's rank {rank} has ended, or does not answer"))


class Tether:
    """A rank's end, on an event loop of its own."""

    def __init__(self, rank: int) -> None:
        configure_logging("attention")
        faulthandler.register(signal.SIGUSR1)  # for a worker that has stalled
        self._rank = rank
        self._launch = launch = Launch.read()
        self._spec = launch.source.spec()
        self._loop = uvloop.new_event_loop()
        self._writing = asyncio.Lock()
        self._warm = asyncio.Event()
        self._attached = threading.Event()
        threading.Thread(target=self._loop.run_until_complete, args=(self._follow(),), daemon=True).start()
        if not self._attached.wait(_ATTACH_SECONDS):
            raise StartupError(f"waited {_ATTACH_SECONDS:.0f} s for the worker at {launch.address}")

    async def _follow(self) -> None:
        launch = self._launch
        try:
            async with rpc.mesh_channel(launch.address, launch.access) as channel:
                self._call = StagesStub(channel).Attach(metadata=rpc.mesh_metadata(launch.access))
                await self._call.write(StageReport(rank=self._rank))
                async for view in self._call:
                    if not self._attached.is_set():
                        self._mesh = Membership(launch.address, launch.access, view.config, self._spec)
                    self._mesh.adopt(view)
                    self._attached.set()
        except grpc.aio.AioRpcError:
            pass
        finally:
            os._exit(1)  # vLLM's own thread may be in a wait that nothing would end

    @contextmanager
    def vital(self) -> Iterator[None]:
        """A failure in here ends the worker, with its cause. vLLM would leave the other ranks waiting for this one."""
        try:
            yield
        except Exception as error:
            log.exception("rank %d failed", self._rank)
            cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
            asyncio.run_coroutine_threadsafe(self._write(StageReport(error=cause)), self._loop)
            time.sleep(_ANSWER_SECONDS)
            os._exit(1)

    async def _write(self, report: StageReport) -> None:
        async with self._writing:
            await self._call.write(report)

    def open_stage(self, index: int, count: int, layers: Sequence[int], capacity: int) -> Stage:
        """Stage `index` of `count`, which is this worker's lane of that number."""

        async def open_stage() -> Stage:
            mesh = self._mesh
            mesh.me.microbatches = count
            if gpus := gpus_of(mesh.me):
                mesh.me.gpu = gpus[self._rank]
            worker = Worker(mesh, self._launch.worker)
            await worker.open_device()
            stage: Stage = await worker.load(lambda: Stage(worker, index, layers, capacity, self._launch.trace_layers))
            stage.pool.watchers.append(stage.changes)
            worker.thread.drive(stage.turn)
            self._keeping = asyncio.create_task(self._keep(worker, stage, index))
            return stage

        return asyncio.run_coroutine_threadsafe(open_stage(), self._loop).result()

    def open_links(self) -> None:
        self._loop.call_soon_threadsafe(self._warm.set)

    async def _keep(self, worker: Worker, stage: Stage, index: int) -> None:
        pool = stage.pool

        async def report() -> None:
            sent = None
            while True:
                state = StageReport(
                    stage=index, missing=pool.missing(), links=pool.links_in_use(), failovers=pool.failovers,
                    retries=stage.retries, unreachable=pool.unreachable(), placement=pool.placement.number,
                    **pool.routes[index].position._asdict(),
                )  # fmt: skip
                if state == sent and not stage.finished:
                    await stage.changes.wait(_POSITION_SECONDS)
                    continue
                sent, news = state, StageReport(steps=[stage.finished.popleft() for _ in range(len(stage.finished))])
                news.MergeFrom(state)
                await self._write(news)

        try:
            await self._warm.wait()
            await first_of(pool.run(), report(), worker.thread.crashed)
        except Exception:
            log.exception("rank %d failed", self._rank)
        os._exit(1)
