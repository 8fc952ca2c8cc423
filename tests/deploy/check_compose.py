"""Builds the image, and serves through deploy/compose with a real Docker engine. Run by `make check-compose`."""

import contextlib
import json
import os
import shutil
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import httpx
import pytest
from huggingface_hub import constants

from support import hub
from support.checkpoints import reference
from support.compose import FOLDER, Compose, docker
from support.faults import start_streams, undisturbed
from support.mesh import START_SECONDS, wait_until

pytestmark = pytest.mark.timeout(1800)  # the first build may download torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the Makefile has put it into the cache
API_KEY = "a-'$(key)\"#"
COUNTERS = {"attention": "attention_tokens_total", "ffn": "ffn_frames_total"}
TOKENS = 120
REQUESTS = [
    ("The history of the bicycle begins", {}, TOKENS),
    ("Once upon a time", {"temperature": 0.8, "seed": 5}, TOKENS),
]


def override(folder, **services):
    (folder / "override.json").write_text(json.dumps({"services": services}))
    return folder / "override.json"


def address(container):
    [network] = container["NetworkSettings"]["Networks"].values()
    return network["IPAddress"]


def collectors(compose):
    """Where the running services are told to send their spans."""
    found = set()
    for member in compose.client.members():
        variables = docker("exec", member["host"], "cat", f"/proc/{member['pid']}/environ").split("\0")
        found.add(dict(item.split("=", 1) for item in variables if item).get("OTEL_EXPORTER_OTLP_ENDPOINT"))
    return found


@pytest.fixture(scope="module")
def image():
    assert not (FOLDER / ".env").exists(), "deploy/compose/.env would change what is tested: move it away"
    Compose()("build")
    return "afmesh:cpu"


def test_the_profile_and_the_override_are_valid():
    plain = json.loads(Compose()("config", "--format", "json"))["services"]
    assert set(plain) == {"registry", "router", "attention", "ffn"}
    full = json.loads(Compose(FOLDER / "compose.gpu.yaml")("--profile", "observe", "config", "--format", "json"))
    services = full["services"]
    assert set(services) - set(plain) == {"jaeger", "prometheus", "grafana"}
    mounted = [volume["source"] for name in ("prometheus", "grafana") for volume in services[name]["volumes"]]
    assert all(map(os.path.isfile, mounted))
    assert {services[role]["image"] for role in plain} == {"afmesh:gpu"}
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    assert {"_AFMESH_HAS_GPUS", "AFMESH_MODEL"} <= services["registry"]["environment"].keys()
    assert "_AFMESH_HAS_GPUS" not in plain["registry"]["environment"]
    for worker in (services["attention"], services["ffn"]):
        assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
        assert worker["devices"][0]["source"] == "/dev/infiniband"
        assert worker["environment"]["AFMESH_DEVICE"] == "cuda"
        assert not worker["environment"].get("AFMESH_MICROBATCHES")


def test_a_first_start_downloads_once_and_finds_jaeger(image, checkpoint, tmp_path):
    model = checkpoint("llama")
    served = Path(shutil.copytree(model, tmp_path / "model"))
    for path in (served, *served.iterdir()):
        path.chmod(0o755)
    finds_hub = {
        "environment": {"HF_ENDPOINT": "http://hub:8080"},
        "depends_on": {"hub": {"condition": "service_healthy"}},
    }
    files = override(
        tmp_path,
        hub={
            "image": image,
            "pull_policy": "never",
            "entrypoint": ["python", "/hub.py", "/model", "8080"],
            "healthcheck": {
                "test": ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/8080"],
                "interval": "1s",
                "retries": 60,
            },
            "volumes": [f"{hub.__file__}:/hub.py:ro", f"{served}:/model:ro"],
        },
        jaeger={"image": image, "pull_policy": "never", "init": True, "entrypoint": ["sleep", "600"]},  # only its name
        **dict.fromkeys(("registry", "router", "attention", "ffn"), finds_hub),
    )
    compose = Compose(files, MODEL="someone/tiny", COMPOSE_PROFILES="observe")
    with compose.up("--scale", "ffn=2", "hub", "router"):
        assert compose.client.tokens([5, 6], 8) == reference(model).greedy([5, 6], 8)
        downloads = Counter(compose("logs", "--no-log-prefix", "hub").splitlines())
        assert downloads["downloaded model.safetensors"] == 1
        assert collectors(compose) == {"http://jaeger:4317"}


@pytest.fixture(scope="class")
def compose(image, tmp_path_factory):
    overrides = []
    if binary := os.environ.get("PROMETHEUS"):  # for an engine that can pull no image
        prometheus = {"image": image, "volumes": [f"{binary}:/usr/bin/prometheus:ro"], "working_dir": "/tmp"}
        overrides.append(override(tmp_path_factory.mktemp("compose"), prometheus=prometheus))
    owner = os.stat(constants.HF_HOME)
    variables = {"MODEL": MODEL, "HF_HOME": constants.HF_HOME, "HF_HUB_OFFLINE": "1", "AFMESH_API_KEY": API_KEY}
    if owner.st_uid:
        variables["RUN_AS"] = f"{owner.st_uid}:{owner.st_gid}"
    with Compose(*overrides, **variables).up() as compose:
        yield compose


@pytest.fixture(scope="class")
def expected(compose):
    outcomes = [stream.outcome() for stream in start_streams(compose.client, REQUESTS)]
    assert [(len(tokens), *end) for tokens, _, *end in outcomes] == [(TOKENS, "length", None)] * len(REQUESTS)
    return outcomes


@contextlib.contextmanager
def streaming(compose, expected):
    """Streams that are under way when the block starts, and must end as the undisturbed ones did."""
    streams = start_streams(compose.client, REQUESTS)
    yield streams
    assert [stream.outcome() for stream in streams] == expected


def scale(compose):
    compose("up", "--detach", "--scale", "attention=3", "--scale", "ffn=2")


def whole(compose):
    counts = Counter(member["role"] for member in compose.client.members(state="ready"))
    return counts == {"registry": 1, "router": 1, "attention": 3, "ffn": 2}


class TestServing:
    """One mesh, with the host's model cache and an API key. Each test leaves it whole."""

    def test_chat(self, compose):
        body = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
        reply = compose.client.http.post("/v1/chat/completions", json=body | {"max_tokens": 20})
        assert "Paris" in reply.json()["choices"][0]["message"]["content"]
        assert httpx.post(reply.url, json=body, trust_env=False).status_code == 401

    def test_nothing_is_traced_without_the_profile(self, compose):
        assert collectors(compose) == {None}

    def test_no_process_is_root(self, compose):
        containers = compose.containers()
        assert [container["State"]["Health"]["Status"] for container in containers] == ["healthy"] * 4
        for container in containers:
            _, *processes = docker("top", container["Id"], "-o", "uid,pid").splitlines()
            [user] = {line.split()[0] for line in processes}
            assert user != "0"

    def test_the_generated_token_admits_and_no_other(self, compose):
        findings = json.loads(compose("run", "--rm", "--no-deps", "-T", "ffn", "doctor", "--json"))["findings"]
        assert findings[-1]["found"] == f"registry:7600 answers, and serves {MODEL}."
        with pytest.raises(AssertionError, match="the mesh token is missing or wrong"):
            compose("run", "--rm", "--no-deps", "-T", "-e", "AFMESH_MESH_TOKEN=guess", "ffn", "doctor", "--json")

    def test_prometheus_scrapes_with_the_api_key(self, compose):
        compose("up", "--detach", "prometheus")

        def workers_up():
            query = {"query": "sum(afmesh_worker_up)"}
            with contextlib.suppress(httpx.HTTPError):
                answer = httpx.get("http://127.0.0.1:9090/api/v1/query", params=query, trust_env=False)
                return answer.raise_for_status().json()["data"]["result"]

        [series] = wait_until(workers_up, "Prometheus to scrape", 90)
        assert int(series["value"][1]) == len(compose.containers("attention", "ffn"))
        [group] = httpx.get("http://127.0.0.1:9090/api/v1/rules", trust_env=False).json()["data"]["groups"]
        assert "AfmeshShardHasNoHolder" in {rule["name"] for rule in group["rules"]}

    def test_scaling_while_serving(self, compose, expected):
        before = {member["id"] for member in compose.client.members()}
        with streaming(compose, expected):
            scale(compose)

        def all_at_work():
            with streaming(compose, expected):
                compose.client.tokens("A third", 8)
            workers = [(member["id"], COUNTERS[role]) for role in COUNTERS for member in compose.client.members(role)]
            return whole(compose) and all(compose.client.metrics(name)[counter] for name, counter in workers)

        wait_until(all_at_work, "every new worker to take load", START_SECONDS)
        assert before < {member["id"] for member in compose.client.members()}, "scaling restarted a member"

    @pytest.mark.parametrize(
        ("role", "ending", "code"), [("attention", "kill", 137), ("ffn", "kill", 137), ("attention", "stop", 0)]
    )
    def test_a_container_ends_in_mid_stream(self, compose, expected, role, ending, code):
        client, counter = compose.client, COUNTERS[role]
        scale(compose)
        wait_until(lambda: whole(compose), "three attention and two FFN workers", START_SECONDS)
        idle = {member["id"]: client.metrics(member["id"])[counter] for member in client.members(role)}
        with streaming(compose, expected) as streams:
            work = {name: client.metrics(name)[counter] - before for name, before in idle.items()}
            victim = max(client.members(role), key=lambda member: work[member["id"]])
            assert work[victim["id"]] > 0
            assert not any(stream.finish_reason for stream in streams)
            docker(ending, victim["host"])  # a container's host name is its id
            if ending == "kill":
                assert not any(stream.finish_reason for stream in streams), "the kill came too late"
        assert docker("inspect", "--format", "{{.State.ExitCode}}", victim["host"]) == str(code)
        assert victim["id"] not in {member["id"] for member in client.members()}

    def test_the_registry_returns_at_another_address(self, compose, expected):
        scale(compose)
        wait_until(lambda: whole(compose), "three attention and two FFN workers", START_SECONDS)
        before = {member["id"] for member in compose.client.members() if member["role"] != "registry"}
        [old] = compose.containers("registry")
        with streaming(compose, expected):
            compose("rm", "--stop", "--force", "registry")
            squatter = compose("run", "--detach", "--rm", "--no-deps", "--entrypoint", "sleep", "ffn", "300")
        try:
            compose("up", "--wait", "registry")
        finally:
            docker("kill", squatter)
        [new] = compose.containers("registry")
        assert address(new) != address(old)

        def rebuilt():
            members = compose.client.members()
            return new["Config"]["Hostname"] in {m["host"] for m in members} and before < {m["id"] for m in members}

        wait_until(rebuilt, "every member to find the new registry", 60)


def test_the_experts_are_divided_anew_while_serving(image, model):
    with tempfile.TemporaryDirectory() as home:
        for path in (Path(home), folder := Path(shutil.copytree(model, f"{home}/tiny")), *folder.iterdir()):
            path.chmod(0o755)
        with Compose(MODEL="/models/tiny", HF_HOME=home, HF_HUB_OFFLINE="1").up() as compose:
            resize = partial(compose, "exec", "-T", "registry", "afmesh", "scale", "--url", "http://router:8000")
            with undisturbed(compose.client, model):
                compose("up", "--detach", "--scale", "ffn=2")
                assert resize("--ffn-ep", 2).endswith("--ffn-ep 2 --ffn-replicas 1.")
                assert sorted(member["shard"] for member in compose.client.members("ffn")) == [0, 1]
                assert "You can stop ffn-" in resize("--ffn-ep", 1)
                compose("up", "--detach", "--scale", "ffn=1")
                wait_until(lambda: [own["shard"] for own in compose.client.members("ffn")] == [0], "one worker")
