"""The whole mesh's metrics, gathered from the workers when Prometheus asks."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from afmesh.membership.client import Membership
from afmesh.membership.settling import layers_left
from afmesh.membership.survey import Survey, layers_of, survey
from afmesh.router.observe.observation import RequestMetrics
from afmesh.spec.placement import COMMON
from afmesh.spec.sizes import PAGE
from afmesh.v1.monitor_pb2 import MeasureRequest

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # which every Prometheus reads

_HELP = {
    "attention_steps_total": "Microbatches that went through all layers.",
    "attention_graph_steps_total": "Those of them that were a CUDA graph's replay.",
    "attention_retried_steps_total": "Microbatches that were discarded because a link failed.",
    "attention_tokens_total": "Tokens in the completed microbatches, prefill and decode.",
    "attention_busy_seconds_total": "Time that the device spent computing, and not waiting for an FFN worker.",
    "attention_step_seconds_total": "Time from the start to the end of the completed microbatches.",
    "attention_preemptions_total": "Requests that gave up their KV pages to older ones.",
    "attention_corrupted_requests_total": "Requests that were ended because their logits were NaN or infinite.",
    "attention_requests_running": "Requests that hold KV pages.",
    "attention_requests_waiting": "Requests in the queue.",
    "attention_kv_pages": "Pages in the KV pool.",
    "attention_kv_pages_used": "Pages that running requests hold.",
    "attention_ffn_failovers_total": "Links to FFN workers that failed while in use.",
    "ffn_frames_total": "Frames answered.",
    "ffn_batches_total": "Batches run. A batch is one layer on one worker.",
    "ffn_tokens_total": "Rows in those batches.",
    "ffn_busy_seconds_total": "Time from a batch's start to its end.",
    "ffn_queue_seconds_total": "Time from a frame's arrival to the start of its batch.",
    "ffn_wire_seconds_total": "Time that frames and their replies spent on their way.",
    "ffn_experts_touched_total": "Experts whose weights were read, summed over batches.",
}


def _family(name: str, text: str, labels: Sequence[str], rows: Iterable[tuple[Sequence[str], float]]) -> Metric:
    family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, text, labels=labels)
    for values, value in rows:
        family.add_metric(values, value)
    return family


class _Snapshot(Collector):
    def __init__(self, mesh: Membership, requests: RequestMetrics, found: Survey, holders: Mapping[int, int]) -> None:
        self._mesh = mesh
        self._requests = requests
        self._holders = [([str(shard)], count) for shard, count in holders.items()]
        self._up = [([worker], answer is not None) for worker, answer in found.items()]
        self._answers = {worker: answer for worker, answer in found.items() if answer is not None}

    def collect(self) -> Iterable[Metric]:
        answers = self._answers.items()
        members = Counter((member.role, member.state) for member in self._mesh.view.members)
        yield _family("afmesh_members", "Members of the mesh.", ["role", "state"], members.items())
        yield _family("afmesh_worker_up", "Whether the worker answered this scrape.", ["worker"], self._up)
        stalled = (([worker], bool(own.stalled)) for worker, own in answers)
        yield _family("afmesh_worker_stalled", "Whether its work has stood still for seconds.", ["worker"], stalled)
        yield _family("afmesh_shard_holders", "FFN workers that serve the shard.", ["shard"], self._holders)
        for name, text in _HELP.items():
            rows = (([worker], own.values[name]) for worker, own in answers if name in own.values)
            yield _family(f"afmesh_{name}", text, ["worker"], rows)
        yield _family(
            "afmesh_ffn_expert_tokens_total",
            "Tokens that the expert of this number got, over all layers.",
            ["worker", "expert"],
            (([worker, str(id)], n) for worker, own in answers for id, n in sorted(own.expert_tokens.items())),
        )
        yield from () if self._mesh.config.colocated else self._of_placement()
        yield from (requests := list(self._requests.registry.collect()))
        yield from self._requests.vllm.collect(requests, self._mesh.config.served_model_name)
        yield from self._of_engines()
        yield from self._for_gateways()

    def _of_placement(self) -> Iterable[Metric]:
        mesh, placement = self._mesh, self._mesh.placement
        yield _family("afmesh_placement_number", "Rises with each change of the table.", [], [([], placement.number)])
        left = [((), layers_left(mesh.config, placement))]
        yield _family("afmesh_placement_layers_left", "Layers that a resizing has yet to divide anew.", [], left)
        held = (([str(own.index)], placement.holding(own.index)[:, :COMMON].sum()) for own in placement.shards)
        yield _family("afmesh_shard_experts", "Routed experts that the shard holds, over all layers.", ["shard"], held)
        sparse = {own.index: set(own.layers) & set(placement.spec.sparse_layers) for own in placement.shards}
        rows = (
            ([member.id, str(member.shard), str(layer)], tokens)
            for member in mesh.members("ffn")
            if (answer := self._answers.get(member.id)) and answer.expert_load
            for layer, tokens in enumerate(layers_of(answer.expert_load, placement).sum(1).tolist())
            if layer in sparse.get(member.shard, ())
        )
        text = "Tokens that the worker's routed experts got in this layer, each counted once for each expert."
        yield _family("afmesh_ffn_layer_tokens_total", text, ["worker", "shard", "layer"], rows)

    def _of_engines(self) -> Iterable[Metric]:
        """vLLM's counters of an engine. They stay apart by worker, as a sum would fall when one leaves."""
        labels, model = ["model_name", "engine"], self._mesh.config.served_model_name
        engines = [
            ([model, id], own.values) for id, own in self._answers.items() if "attention_steps_total" in own.values
        ]
        preemptions = ((key, values["attention_preemptions_total"]) for key, values in engines)
        yield _family("vllm:num_preemptions_total", _HELP["attention_preemptions_total"], labels, preemptions)
        steps = HistogramMetricFamily("vllm:iteration_tokens_total", "Microbatches, and their tokens.", labels=labels)
        for key, values in engines:
            steps.add_metric(key, [("+Inf", values["attention_steps_total"])], values["attention_tokens_total"])
        yield steps

    def _for_gateways(self) -> Iterable[Metric]:
        """The gauges by which Kubernetes inference gateways choose a server, under the names that they expect."""
        waiting, running, used, pages = (
            int(sum(own.values.get(f"attention_{name}", 0) for own in self._answers.values()))
            for name in ("requests_waiting", "requests_running", "kv_pages_used", "kv_pages")
        )
        for name, text, value in (
            ("num_requests_waiting", "Requests in the queues.", waiting),
            ("num_requests_running", "Requests that hold KV pages.", running),
            ("kv_cache_usage_perc", "Share of the KV pages in use, from 0 to 1.", used / max(pages, 1)),
        ):
            yield _family(f"vllm:{name}", text, ["model_name"], [([self._mesh.config.served_model_name], value)])
        sizes = [str(PAGE), str(pages)]
        yield _family("vllm:cache_config_info", "The KV pools.", ["block_size", "num_gpu_blocks"], [(sizes, 1)])


async def scrape(mesh: Membership, requests: RequestMetrics, holders: Mapping[int, int]) -> bytes:
    """`holders` counts the workers of each shard."""
    found = await survey(mesh.view.members, mesh.access, MeasureRequest(experts=True))
    return generate_latest(_Snapshot(mesh, requests, found, holders))
