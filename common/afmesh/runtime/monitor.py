"""The gRPC service by which a worker reports on itself."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from afmesh.v1.monitor_pb2 import Measurements, MeasureRequest
from afmesh.v1.monitor_pb2_grpc import MonitorServicer, add_MonitorServicer_to_server

Measure = Callable[[], Awaitable[dict[str, float]]]


class _Monitor(MonitorServicer):
    def __init__(self, measure: Measure) -> None:
        self._measure = measure

    async def Measure(self, request: MeasureRequest, context: Any) -> Measurements:
        return Measurements(values=await self._measure())


def add_monitor(server: grpc.aio.Server, measure: Measure) -> None:
    add_MonitorServicer_to_server(_Monitor(measure), server)
