"""A real Jaeger shows a mesh's traces, and a real Prometheus answers dashboards and alerts. Run by .ci/seeing."""

import contextlib
import json
import math
import os
import shutil
import signal
from types import SimpleNamespace

import httpx
import pytest
import yaml
from opentelemetry.sdk.trace import TracerProvider

from afmesh.local import LLM, SamplingParams
from support import dashboards
from support.collector import check_microbatches, collecting, traced_request
from support.compose import FOLDER
from support.faults import SMALL, Stream, settled_links
from support.load import under_load
from support.mesh import HandMadeMesh, Process, free_port, serve, wait_until

KEY = "the-key"


@contextlib.contextmanager
def running(name, port, ready_path, *arguments):
    program = shutil.which(name)
    assert program, f"{name} is not on the PATH: .ci/seeing installs it"
    with (
        Process(*arguments, command=[program]),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
    ):

        def ready():
            with contextlib.suppress(httpx.TransportError):
                return http.get(ready_path).status_code == 200

        wait_until(ready, name)
        yield http


@pytest.fixture(scope="module")
def jaeger():
    listeners = ["admin.http", "collector.grpc-server", "collector.http-server", "collector.zipkin"]
    listeners += ["query.grpc-server", "query.http-server"]
    ports = {f"{name}.host-port": free_port() for name in listeners}
    ports |= {
        f"processor.{name}.server-host-port": free_port()
        for name in ("jaeger-binary", "jaeger-compact", "zipkin-compact")
    }
    ports["http-server.host-port"] = free_port()
    flags = [f"--{name}=127.0.0.1:{port}" for name, port in ports.items()]
    with running("jaeger-all-in-one", ports["query.http-server.host-port"], "/api/services", *flags) as http:
        # conda-forge's Jaeger is from before OTLP. It takes Zipkin's format, which has everything but links.
        endpoint = f"http://127.0.0.1:{ports['collector.zipkin.host-port']}/api/v2/spans"
        http.env = {"OTEL_TRACES_EXPORTER": "zipkin_json", "OTEL_EXPORTER_ZIPKIN_ENDPOINT": endpoint}
        yield http


@pytest.fixture(scope="module")
def client(model, jaeger):
    with serve(model, "--ffn-tp", 2, "--served-model-name", "tiny", *SMALL, api_key=KEY, env=jaeger.env) as client:
        yield client


def test_jaeger_shows_a_trace_across_three_services(client, jaeger):
    caller = traced_request(client, [5, 6, 7], 4)

    def complete():
        found = jaeger.get(f"/api/traces/{caller.trace}").json()["data"]
        return found and len(found[0]["spans"]) == 1 + 3 + 4 + 4 * 2 and found[0]

    trace = wait_until(complete, "the whole trace")
    spans = {span["spanID"]: span for span in trace["spans"]}

    def ancestry(span):
        [parent] = span["references"]
        own = trace["processes"][span["processID"]]["serviceName"], span["operationName"]
        return [own] if parent["spanID"] == caller.id else [*ancestry(spans[parent["spanID"]]), own]

    last = max((span for span in spans.values() if span["operationName"] == "ffn"), key=lambda span: span["startTime"])
    assert ancestry(last) == [
        ("afmesh-router", "text_completion tiny"),
        ("afmesh-attention", "decode"),
        ("afmesh-attention", "microbatch"),
        ("afmesh-ffn", "ffn"),
    ]
    assert float({tag["key"]: tag["value"] for tag in last["tags"]}["afmesh.kernel_seconds"]) > 0


@contextlib.contextmanager
def scraping(client, folder):
    """Prometheus with compose's settings and rules, but quicker. Gives a function that answers a query by series."""
    settings = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
    settings["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    settings["rule_files"] = [str(FOLDER / name) for name in settings["rule_files"]]
    settings["scrape_configs"][0] |= {
        "authorization": {"credentials": KEY},
        "static_configs": [{"targets": [client.url.removeprefix("http://")]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    port = free_port()
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    with running("prometheus", port, "/-/ready", *flags, f"--web.listen-address=127.0.0.1:{port}") as prometheus:
        yield lambda query: prometheus.get("/api/v1/query", params={"query": query}).json()["data"]["result"]


def test_prometheus_scrapes_the_whole_mesh(client, tmp_path):
    with scraping(client, tmp_path) as series_of:

        def query(expression):
            return [float(series["value"][1]) for series in series_of(expression)]

        wait_until(lambda: query("up") == [1], "the first scrape")
        client.tokens([5, 6], 50)
        total = client.metrics()["generation_tokens_total"]
        wait_until(lambda: query("afmesh_generation_tokens_total") == [total], "the next scrape")
        assert query("afmesh_worker_up") == [1, 1, 1]
        assert query("rate(afmesh_ffn_frames_total[1m]) / rate(afmesh_ffn_batches_total[1m])") == [1, 1]
        assert query("count(sum by (expert) (afmesh_ffn_expert_tokens_total))") == [7]
        assert query('vllm:num_requests_waiting{model_name="tiny"}') == [0]
        for name in dashboards.GAUGES:
            assert query(f'{name}{{model_name="tiny"}}') == [0]
        for expression in (
            *(f'sum(rate({name}{{model_name="tiny"}}[1m]))' for name in dashboards.COUNTERS),
            "histogram_quantile(0.5, sum by (le) (rate(vllm:e2e_request_latency_seconds_bucket[1m])))",
            "histogram_quantile(0.99, sum by (le) (rate(afmesh_inter_token_latency_seconds_bucket[1m])))",
            "rate(afmesh_attention_busy_seconds_total[1m])",
            "rate(afmesh_ffn_busy_seconds_total[1m])",
        ):
            assert min(query(expression)) > 0

        panels = json.loads((FOLDER / "grafana/dashboard.json").read_text())["panels"]
        shown = {}
        for panel in panels:
            found = [query(target["expr"].replace("$__rate_interval", "1m")) for target in panel["targets"]]
            assert all(values and all(map(math.isfinite, values)) for values in found), (panel["title"], found)
            shown[panel["title"]] = found
        assert shown["Workers that answer"] == [[3]]
        assert shown["Holders of each shard"] == shown["Frames in a batch"] == [[1, 1]]
        assert shown["Stalled or silent workers"] == [[0]]
        assert shown["A layer's busiest shard, over the mean"] == [[pytest.approx(1, abs=0.1)]]  # slices are even


def test_each_alert_rises_with_its_fault(model, tmp_path):
    def rises(name, **labels):
        """An alert is pending as soon as its query holds."""
        wanted = {"alertname": f"Afmesh{name}"} | labels
        wait_until(lambda: any(wanted.items() <= own["metric"].items() for own in series_of("ALERTS")), wanted, 60)
        risen.add(wanted["alertname"])

    risen = set()
    with HandMadeMesh(model) as mesh, scraping(client := mesh.client, tmp_path) as series_of:
        mesh.start("registry")
        router = mesh.start("router")
        attention = mesh.start("attention", "--kv-cache-memory-bytes", 1 << 20, fault="hang,600")
        ffn = [mesh.start("ffn"), mesh.start("ffn")]
        mesh.wait_ready(attention=1, ffn=2)
        [link] = settled_links(client)
        wait_until(lambda: series_of("afmesh_attention_ffn_failovers_total"), "a scrape of the whole mesh")
        wait_until(lambda: not series_of("ALERTS"), "a healthy mesh to have no alert")

        os.kill(next(own["pid"] for own in client.members("ffn") if own["id"] == link["ffn"]), signal.SIGKILL)
        rises("ShardHasOneHolder", shard="0")
        rises("FfnFailover")

        pages = int(client.metrics()["attention_kv_pages"])
        with under_load(client, pages, tokens=100):
            rises("KvPressure", worker=link["attention"])

        attention.popen.send_signal(signal.SIGUSR2)
        attention.wait_for_log("the fault has fired")
        Stream(client, [5], {})
        rises("WorkerStalled", worker=link["attention"])
        assert client.metrics()["router_choices"] == 1
        for process in (attention, *ffn):
            process.popen.kill()
        rises("AttentionFailover")
        rises("ShardHasNoHolder", shard="0")
        router.popen.kill()
        rises("RouterDown")
    [group] = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
    assert risen == {rule["alert"] for rule in group["rules"]}


def test_the_python_api_continues_its_callers_trace(model, monkeypatch):
    with collecting() as collector:
        for name, value in collector.env.items():
            monkeypatch.setenv(name, value)
        with LLM(model, attention_device="cpu", ffn_device="cpu", kv_cache_memory_bytes=32 << 20) as llm:
            with TracerProvider().get_tracer("caller").start_as_current_span("batch") as span:
                llm.generate([[5, 6]], SamplingParams(max_tokens=3, ignore_eos=True), use_tqdm=False)
            ids = span.get_span_context()
        caller = SimpleNamespace(trace=f"{ids.trace_id:032x}", id=f"{ids.span_id:016x}")
        check_microbatches(collector, caller, steps=3, workers=1, layers=3)
