"""The whole mesh's metrics, gathered from the workers when Prometheus asks."""

import asyncio
from collections.abc import Iterable

import grpc
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from afmesh.router.frontend import Frontend
from afmesh.runtime import rpc
from afmesh.runtime.config import AccessConfig
from afmesh.v1.monitor_pb2 import MeasureRequest
from afmesh.v1.monitor_pb2_grpc import MonitorStub
from afmesh.v1.registry_pb2 import Member

CONTENT_TYPE = CONTENT_TYPE_LATEST
_ANSWER_SECONDS = 2.0

_HELP = {
    "worker_up": "Whether the worker answered this scrape.",
    "attention_steps_total": "Microbatches that went through all layers.",
    "attention_graph_steps_total": "Those of them that were a CUDA graph's replay.",
    "attention_retried_steps_total": "Microbatches that were discarded because a link failed.",
    "attention_tokens_total": "Tokens in the completed microbatches, prefill and decode.",
    "attention_busy_seconds_total": "Time spent computing on a CPU, or launching work on a GPU.",
    "attention_preemptions_total": "Requests that gave up their KV pages to older ones.",
    "attention_requests_running": "Requests that hold KV pages.",
    "attention_requests_waiting": "Requests in the queue.",
    "attention_kv_pages": "Pages in the KV pool.",
    "attention_kv_pages_used": "Pages that running requests hold.",
    "attention_ffn_failovers_total": "Links to FFN workers that failed while in use.",
    "ffn_frames_total": "Frames answered.",
    "ffn_batches_total": "Batches run. A batch is one layer on one worker.",
    "ffn_tokens_total": "Rows in those batches.",
    "ffn_busy_seconds_total": "Time from a batch's start to its end.",
    "ffn_expert_tokens_total": "Pairs of a token and an expert that were computed.",
    "ffn_experts_touched_total": "Experts whose weights were read, summed over batches.",
}


class _Snapshot(Collector):
    def __init__(self, values: dict[str, dict[str, float]]) -> None:
        self._values = values

    def collect(self) -> Iterable[Metric]:
        for name, text in _HELP.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"afmesh_{name}", text, labels=["worker"])
            for worker, values in self._values.items():
                if name in values:
                    family.add_metric([worker], values[name])
            yield family


async def _measure(member: Member, access: AccessConfig) -> dict[str, float]:
    try:
        async with rpc.mesh_channel(member.address, access) as channel:
            measure = MonitorStub(channel).Measure
            answer = await measure(MeasureRequest(), metadata=rpc.mesh_metadata(access), timeout=_ANSWER_SECONDS)
    except grpc.aio.AioRpcError:
        return {"worker_up": 0}
    return {"worker_up": 1, **answer.values}


async def scrape(frontend: Frontend) -> bytes:
    mesh = frontend.mesh
    workers = [member for role in ("attention", "ffn") for member in mesh.members(role, "ready", "draining")]
    values = await asyncio.gather(*(_measure(member, mesh.access) for member in workers))
    return generate_latest(_Snapshot({member.id: own for member, own in zip(workers, values, strict=True)}))
