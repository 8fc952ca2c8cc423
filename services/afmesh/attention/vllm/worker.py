"""The process of an attention worker that runs vLLM. It is the mesh's member, and vLLM's ranks are its children."""

import asyncio
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from afmesh.attention.kvcache import sizing
from afmesh.attention.progress import Progress
from afmesh.attention.sampling.grammars import Grammars
from afmesh.attention.vllm import settings
from afmesh.attention.vllm.plugin import Launch
from afmesh.attention.vllm.tether import Stages
from afmesh.attention.worker import serve_until_drained
from afmesh.membership.client import gpus_of
from afmesh.runtime import hardware, network, rpc, telemetry
from afmesh.runtime.config import AccessConfig, Device, EngineConfig, WorkerConfig
from afmesh.runtime.errors import StartupError
from afmesh.runtime.lifecycle import first_of, unless_stopped
from afmesh.runtime.scratch import scratch_folder
from afmesh.spec.footprint import PROCESS_BYTES, working_bytes
from afmesh.transport.outbound import Position
from afmesh.v1.attention_pb2_grpc import add_AttentionServicer_to_server
from afmesh.v1.monitor_pb2 import Measurements
from afmesh.v1.stages_pb2_grpc import add_StagesServicer_to_server
from afmesh.worker.base import Worker
from afmesh.worker.monitor import add_monitor
from afmesh.worker.watchdog import Activity, Stalled

if TYPE_CHECKING:
    from afmesh.attention.vllm.engine import Engine
    from afmesh.attention.vllm.pictures import PictureService

_LOAD_SECONDS = 3600
_STACK_SECONDS = 0.3  # for the ranks to print theirs


class VllmWorker:
    service: "PictureService"
    _engine: "Engine"

    def __init__(self, worker: Worker, config: EngineConfig, scratch: str) -> None:
        self._scratch = scratch
        self._worker = worker
        self._config = config
        self._stages = Stages(worker.mesh, config.pipeline_parallel_size)

    async def start(self) -> None:
        worker, mesh = self._worker, self._worker.mesh
        settings.check(worker, self._config)
        mesh.announce(microbatches=self._config.pipeline_parallel_size)
        await asyncio.to_thread(telemetry.start, "attention", mesh.me.id)
        self._server, port = rpc.mesh_server("127.0.0.1", 0, "vLLM's ranks", mesh.access)
        add_StagesServicer_to_server(self._stages, self._server)
        await self._server.start()
        address = network.join_address("127.0.0.1", port)
        Launch(mesh.source, address, worker.config, mesh.access, self._config.trace_layers).publish()
        settings.set_variables(worker, self._scratch)
        grammars = await asyncio.to_thread(Grammars, mesh.source, mesh.config.tokenizer, worker.spec.vocab_size)
        await worker.wait_for_download()
        share = await self._gpu_share()
        try:
            async with asyncio.timeout(_LOAD_SECONDS):
                self._engine = engine = await worker.thread.call(lambda: self._load(share))
        except TimeoutError:
            raise StartupError(f"waited {_LOAD_SECONDS} s for vLLM to load the model") from None

        from afmesh.attention.vllm.pictures import PictureService

        self.service = service = PictureService(worker, engine, grammars, self._stages)
        engine.deliver, engine.refuse = service.deliver, service.refuse
        self._stages.on_step = engine.land
        self._stages.watchers.append(service.changes)
        worker.thread.drive(engine.turn)
        await worker.wait_for(self._stages.missing)
        add_AttentionServicer_to_server(service, worker.server)
        add_monitor(worker, self._measure)
        await worker.sample_weights()  # it has every file by now
        await worker.serve(partial(self._activities, Progress(worker.thread, worker.spec, bool(mesh.me.gpu), False)))

    def _activities(self, progress: Progress) -> Iterable[Activity]:
        """vLLM keeps the engine thread for a whole step. A stage that lacks a link has a deadline of its own."""
        positions = [Position(report.label, report.awaiting) for report in self._stages.reports]
        return () if self._stages.missing() else progress.activities(self._engine.plans_in_flight(), positions)

    def _load(self, gpu_share: float) -> "Engine":
        from afmesh.attention.vllm.engine import REFUSALS, Engine

        try:
            config = settings.vllm_config(self._worker, self._config, gpu_share, self._scratch)
            tempfile.tempdir = self._scratch  # for the file at which the ranks meet
            return Engine(self._worker.thread, config, self._config.trace_layers)
        except REFUSALS as error:
            raise StartupError(f"vLLM refuses these settings: {' '.join(str(error).split())}") from None

    async def _gpu_share(self) -> float:
        """vLLM takes a share of each GPU for itself alone, so the other workers' parts must come off it."""
        worker, config = self._worker, self._config
        if not (gpus := gpus_of(worker.mesh.me)):
            return config.gpu_memory_utilization
        weights = worker.spec.attention_bytes(worker.dtype) // config.ranks
        tokens = config.step_tokens(on_gpu=True)
        working = working_bytes(worker.spec, worker.dtype, tokens, config.max_num_seqs, colocated=False)
        worker.mesh.announce(gpu_bytes=weights + working + PROCESS_BYTES)
        await worker.wait_for_sharers()

        def share(gpu: str) -> float:
            free, total = hardware.gpu_memory(gpu)
            free -= weights + PROCESS_BYTES
            pool = sizing.gpu_pool_bytes(total, free, config.gpu_memory_utilization, worker.sharers(gpu), working)
            return (weights + working + pool) / total

        return min(map(share, gpus))

    def _measure(self, history: bool) -> Measurements:
        reports = self._stages.reports
        values = self._engine.measure() | {
            "attention_retried_steps_total": sum(report.retries for report in reports),
            "attention_ffn_failovers_total": sum(report.failovers for report in reports),
        }
        links = [link for report in reports for link in report.links]
        unreachable = {peer: why for report in reports for peer, why in report.unreachable.items()}
        steps = self._engine.recorder.history() if history else ()
        return Measurements(values=values, links=links, unreachable=unreachable, steps=steps)

    async def failure(self) -> None:
        await first_of(self._worker.failure(), asyncio.shield(self._stages.lost))


async def run(
    stop: asyncio.Event, registry: str, device: Device, engine: EngineConfig, config: WorkerConfig, access: AccessConfig
) -> None:
    worker = await unless_stopped(
        stop, Worker.join("attention", registry, device, config, access, "vllm", engine.ranks)
    )
    with scratch_folder("afmesh-vllm-") as scratch:
        own = VllmWorker(worker, engine, str(scratch))
        try:
            await first_of(stop.wait(), own.start(), own.failure())
            if not stop.is_set():
                await serve_until_drained(stop, worker, own.service, own.failure)
        except Stalled:
            for pid in filter(None, (rank.pid for rank in multiprocessing.active_children())):
                os.kill(pid, signal.SIGUSR1)
            await asyncio.sleep(_STACK_SECONDS)
            raise
        finally:
            for rank in multiprocessing.active_children():  # a frozen one would not notice that this process has gone
                rank.kill()
