"""The gRPC service by which a worker reports on itself."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from afmesh.models.ffn import FfnShard
from afmesh.runtime import hardware
from afmesh.v1.monitor_pb2 import Measurements, MeasureRequest
from afmesh.v1.monitor_pb2_grpc import MonitorServicer, add_MonitorServicer_to_server
from afmesh.worker.base import Worker

Measure = Callable[[bool], Measurements]  # is told whether to include the history
HeldShard = Callable[[], FfnShard | None]  # the FFN weights that the worker holds


class _Monitor(MonitorServicer):
    def __init__(self, worker: Worker, measure: Measure, shard: HeldShard) -> None:
        self._watchdog = worker.watchdog
        self._gpu = worker.mesh.me.gpu
        self._measure = measure
        self._shard = shard

    async def Measure(self, request: MeasureRequest, context: Any) -> Measurements:
        answer = self._measure(request.history)
        answer.now = time.monotonic()
        answer.epoch = time.time() - time.monotonic()
        answer.stalled = self._watchdog.concern
        if (shard := self._shard()) is not None:
            load, answer.values["ffn_experts_touched_total"] = await asyncio.to_thread(shard.usage)
            held = {own for layer in shard.layers.values() if layer.stacks for own in layer.ids}
            answer.expert_tokens.update({own: n for own, n in enumerate(load.sum(0).tolist()) if n or own in held})
            answer.expert_load = load.astype("<i8").tobytes() if request.experts else b""
            answer.weight_bytes = shard.bytes if request.memory else 0
        if request.memory:
            answer.free_bytes = await asyncio.to_thread(hardware.free_memory, self._gpu)
        return answer


def add_monitor(worker: Worker, measure: Measure, shard: HeldShard = lambda: None) -> None:
    add_MonitorServicer_to_server(_Monitor(worker, measure, shard), worker.server)
