"""The gauges by which Kubernetes inference gateways choose a server, under the names that they expect."""

from collections import Counter

from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from afmesh.kernels.sizes import PAGE

_PREFIX = "afmesh_attention_"


def gateway_metrics(scraped: bytes, model: str) -> bytes:
    """Sums the attention workers' own gauges."""
    own = "".join(line for line in scraped.decode().splitlines(keepends=True) if line.startswith(_PREFIX))
    totals = Counter[str]()
    for family in text_string_to_metric_families(own):
        for sample in family.samples:
            totals[sample.name.removeprefix(_PREFIX)] += int(sample.value)
    registry, pages = CollectorRegistry(), totals["kv_pages"]
    for name, text, value in (
        ("num_requests_waiting", "Requests in the queues.", totals["requests_waiting"]),
        ("num_requests_running", "Requests that hold KV pages.", totals["requests_running"]),
        ("kv_cache_usage_perc", "Share of the KV pages in use, from 0 to 1.", totals["kv_pages_used"] / max(pages, 1)),
    ):
        Gauge(f"vllm:{name}", text, ["model_name"], registry=registry).labels(model).set(value)
    labels = {"block_size": PAGE, "num_gpu_blocks": pages}
    Gauge("vllm:cache_config_info", "The KV pools.", labels, registry=registry).labels(**labels).set(1)
    return generate_latest(registry)
