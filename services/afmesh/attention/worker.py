"""The attention worker's process: from an empty device to serving, and back."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

import torch

from afmesh.attention.engine import Engine
from afmesh.attention.ffn_client.colocated import LocalRoute
from afmesh.attention.ffn_client.pool import FfnPool
from afmesh.attention.kvcache import sizing
from afmesh.attention.kvcache.manager import KvManager
from afmesh.attention.progress import Progress
from afmesh.attention.runner.runner import AnyRoute, Runner
from afmesh.attention.sampling.grammars import Grammars
from afmesh.attention.scheduler.scheduler import Scheduler
from afmesh.attention.service import AttentionService
from afmesh.kernels.types import PAGE
from afmesh.membership.client import uses_gpu
from afmesh.models.decoder import Decoder
from afmesh.models.ffn import FfnShard
from afmesh.models.kv_cache import KvCache
from afmesh.runtime import telemetry
from afmesh.runtime.config import AccessConfig, Device, EngineConfig, WorkerConfig
from afmesh.runtime.lifecycle import DRAIN_SECONDS, first_of, unless_stopped
from afmesh.spec.footprint import attention_footprint, colocated_footprint
from afmesh.spec.pools import CacheBytes, Pools, seats_for
from afmesh.v1.attention_pb2_grpc import add_AttentionServicer_to_server
from afmesh.v1.monitor_pb2 import Measurements
from afmesh.worker.base import Worker
from afmesh.worker.monitor import add_monitor

log = logging.getLogger(__name__)


class AttentionWorker:
    def __init__(self, worker: Worker, config: EngineConfig) -> None:
        self._worker = worker
        self._config = config
        self._mesh = worker.mesh
        self._tokens = config.step_tokens(worker.on_gpu)
        self._colocated = worker.mesh.config.colocated
        shards, sequences = worker.mesh.placement.shards, config.max_num_seqs
        if self._colocated:
            self._footprint = colocated_footprint(worker.spec, worker.dtype, self._tokens, sequences, shards[0])
        else:
            self._footprint = attention_footprint(worker.spec, worker.row, self._tokens, sequences, len(shards))
        self._shard: FfnShard | None = None
        self._pool: FfnPool | None = None
        self._tasks: list[asyncio.Future[None]] = []

    async def start(self) -> None:
        worker, spec, config = self._worker, self._worker.spec, self._config
        await asyncio.to_thread(telemetry.start, "attention", self._mesh.me.id)
        whole = self._mesh.placement.shards[0]
        worker.declare_memory(self._footprint)
        # Now, because reading a vocabulary holds the GIL for up to a second.
        grammars = await asyncio.to_thread(Grammars, self._mesh.source, self._mesh.config.tokenizer, spec.vocab_size)
        await worker.wait_for_download()
        decoder: Decoder = await worker.load(lambda: Decoder(spec, worker.weights, worker.kernels))
        if self._colocated:
            self._shard = await worker.load(lambda: FfnShard(spec, whole, worker.weights, worker.kernels))
        else:
            await worker.wait_for(self._unheld_shards)
        await worker.prove_weights("attention")

        kv_dtype = worker.dtype if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
        lanes, asked = self._microbatches(), self._mesh.config.max_model_len
        self._mesh.announce(microbatches=lanes)
        budget = max(self._tokens // lanes, 1)
        routes = await worker.load(lambda: self._routes(lanes, budget))

        def make_runners(pools: Pools, length: int, sequences: int, graphs: bool) -> list[Runner]:
            cache, seats = KvCache.allocate(spec, pools, length, kv_dtype, worker.device), -(-sequences // lanes)
            return [
                Runner(decoder, cache, own, budget, seats, graphs, trace_layers=config.trace_layers) for own in routes
            ]

        costs, sequences = CacheBytes.of(spec, kv_dtype), config.max_num_seqs
        size = config.kv_cache_memory_bytes or sizing.CPU_POOL_BYTES
        if worker.on_gpu and not config.kv_cache_memory_bytes:
            if worker.loading_sharers():  # what they leave is not known yet, so the kernels compile on the least pool
                least = costs.divide(costs.least(PAGE), 1, budget, PAGE)
                trial = partial(make_runners, least, asked or spec.max_positions, sequences, False)
                await worker.load(lambda: _warm_up(trial(), "compiled the kernels"))
            size = await self._gpu_pool_bytes()
        pools, max_length = sizing.fit_pool(spec, kv_dtype, size, asked, sequences, self._tokens)
        sequences = min(sequences, seats_for(pools.bounded)) if costs.recurrent else sequences
        runners = await worker.load(lambda: make_runners(pools, max_length, sequences, worker.graphs))
        if worker.on_gpu:
            done = "captured the CUDA graphs" if worker.graphs else "warmed up to run eagerly"
            await worker.load(lambda: _warm_up(runners, done))
        manager = KvManager(pools, config.enable_prefix_caching, costs.window)
        scheduler = Scheduler(manager, lanes, sequences, budget, spec.token_weight)
        blocked = self._pool.missing if self._pool else lambda: ""
        service = self.service = AttentionService(
            worker.thread, scheduler, grammars, spec.vocab_size, max_length, blocked
        )
        deliver = partial(worker.thread.to_loop, service.deliver)
        deferred = self._pool.deferred if self._pool else None
        self._engine = Engine(worker.thread, scheduler, runners, deferred, deliver, config.trace_layers)
        worker.thread.drive(self._engine.turn)
        if (pool := self._pool) is not None:
            pool.watchers.append(service.changes)
            self._tasks.append(asyncio.ensure_future(pool.run()))
            await first_of(worker.wait_for(pool.missing), self.failure())
        add_AttentionServicer_to_server(service, worker.server)
        add_monitor(worker, self._measure, lambda: self._shard)
        progress = Progress(worker.thread, spec, worker.on_gpu, self._colocated)
        await worker.serve(partial(self._engine.activities, progress))

    def _unheld_shards(self) -> str:
        held = {member.shard for member in self._mesh.members("ffn")}
        absent = [str(shard) for shard in self._mesh.placement.shards if shard.index not in held]
        return f"an FFN worker for {', '.join(absent)}" if absent else ""

    async def _gpu_pool_bytes(self) -> int:
        await self._worker.wait_for_sharers()

        def inspect() -> tuple[int, int]:
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info()

        free, total = await self._worker.thread.call(inspect)
        sharers = self._worker.sharers(self._mesh.me.gpu)
        return sizing.gpu_pool_bytes(total, free, self._config.gpu_memory_utilization, sharers, self._footprint.working)

    def _microbatches(self) -> int:
        if self._config.microbatches:
            log.info("microbatches: %d, as set", self._config.microbatches)
            return self._config.microbatches
        me = self._mesh.me
        shared = self._colocated or any(
            uses_gpu(member, me.gpu) if me.gpu else not member.gpu and member.host == me.host
            for member in self._mesh.members("ffn")
        )
        # On one device nothing overlaps, and each microbatch would read the experts again.
        log.info(
            "microbatches: %s", "1, as both sides share a device" if shared else "2, as the FFN has its own device"
        )
        return 1 if shared else 2

    def _routes(self, lanes: int, capacity: int) -> list[AnyRoute]:
        if (shard := self._shard) is not None:
            return [LocalRoute(shard, self._worker.row, capacity) for _ in range(lanes)]
        self._pool = FfnPool(self._worker, range(lanes), capacity, self._worker.thread.wakeup_fd)
        return list(self._pool.routes.values())

    def _measure(self, history: bool) -> Measurements:
        engine, scheduler = self._engine, self._engine.scheduler
        values = {
            "attention_steps_total": engine.steps,
            "attention_graph_steps_total": engine.graph_steps,
            "attention_retried_steps_total": engine.retried_steps,
            "attention_tokens_total": engine.tokens,
            **engine.recorder.tokens(),
            "attention_busy_seconds_total": engine.busy_seconds,
            "attention_step_seconds_total": engine.recorder.step_seconds,
            "attention_preemptions_total": scheduler.preemptions,
            "attention_corrupted_requests_total": scheduler.corrupted,
            "attention_requests_running": len(scheduler.running),
            "attention_requests_waiting": len(scheduler.waiting),
            "attention_kv_pages": scheduler.cache.pool.size,
            "attention_kv_pages_used": round(scheduler.cache.used * scheduler.cache.pool.size),
        }
        if self._shard is not None:
            values["ffn_batches_total"] = engine.steps * self._worker.spec.layers
        steps = engine.recorder.history() if history else ()
        if (pool := self._pool) is None:
            return Measurements(values=values, steps=steps)
        values["attention_ffn_failovers_total"] = pool.failovers
        return Measurements(values=values, steps=steps, links=pool.links_in_use(), unreachable=pool.unreachable())

    async def failure(self) -> None:
        await first_of(self._worker.failure(), *map(asyncio.shield, self._tasks))


def _warm_up(runners: list[Runner], done: str) -> None:
    start = time.monotonic()
    torch.cuda.synchronize()  # each lane has a stream of its own
    for runner in runners:
        runner.warm_up()
    log.info("%s in %.1f s", done, time.monotonic() - start)


async def serve_until_drained(
    stop: asyncio.Event, worker: Worker, service: AttentionService, failure: Callable[[], Awaitable[None]]
) -> None:
    """After `stop`, routers send no more. What is unfinished at the deadline, they continue elsewhere."""
    await first_of(stop.wait(), failure())
    draining = asyncio.gather(worker.mesh.announce_draining(), service.drain())
    await first_of(draining, asyncio.sleep(DRAIN_SECONDS), failure())


async def run(
    stop: asyncio.Event, registry: str, device: Device, engine: EngineConfig, config: WorkerConfig, access: AccessConfig
) -> None:
    worker = await unless_stopped(stop, Worker.join("attention", registry, device, config, access, "native"))
    own = AttentionWorker(worker, engine)
    await unless_stopped(stop, own.start())
    await serve_until_drained(stop, worker, own.service, own.failure)
