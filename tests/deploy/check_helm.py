"""Lints the chart, installs it into a real API server, and runs its pods' commands. Run by `make check-helm`."""

import base64
import contextlib
import json
import re
import secrets
import subprocess
from itertools import product
from pathlib import Path

import httpx
import pytest

from afmesh.runtime.lifecycle import HANDOVER_SECONDS
from support.faults import undisturbed
from support.kubernetes import api_server
from support.mesh import START_SECONDS, Client, Process, wait_until

CHART = Path(__file__).parents[2] / "deploy/helm"
ROLES = ("attention", "ffn", "registry", "router")
VALUES = {
    "default": {},
    "gpus": {
        "image": {"tag": "gpu", "pullSecrets": ["pull"]},
        "modelCache": {"existingClaim": "models"},
        "secrets": {"apiKey": "key", "hfToken": "token"},
        "env": {"AFMESH_KV_CACHE_MEMORY_BYTES": 10_000_000_000, "AFMESH_ENFORCE_EAGER": True},
        "attention": {"replicas": 4, "gpu": True, "rdma": True, "nodeSelector": {"pool": "h100"}},
        "ffn": {"ep": 4, "tp": 2, "replicas": 2, "gpu": True, "rdma": True, "tolerations": [{"operator": "Exists"}]},
    },
    "autoscaling": {
        "secrets": {"existingSecret": "mine"},
        "service": {"type": "LoadBalancer", "port": 80},
        "router": {"replicas": 2, "podAnnotations": {"team": "a"}, "env": {"AFMESH_HOST": "::"}},
        "attention": {"autoscaling": {"enabled": True, "waitingPerWorker": 2}},
    },
}


class Release:
    """In a namespace of its own, which admits only pods of the restricted security standard."""

    def __init__(self, api, kubeconfig):
        self.api, self._kubeconfig, self.namespace = api, kubeconfig, f"test-{secrets.token_hex(4)}"
        metadata = {"name": self.namespace, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        api.post("/api/v1/namespaces", json={"metadata": metadata}).raise_for_status()

    def helm(self, *arguments, values):
        command = ["helm", *arguments, CHART, "-f", "-", "-n", self.namespace, "--kubeconfig", self._kubeconfig]
        done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr

    def install(self, values, name="afmesh"):
        self.helm("upgrade", "--install", name, values=values)

    def get(self, group, path):
        return self.api.get(f"/{group}/namespaces/{self.namespace}/{path}").raise_for_status().json()

    def deployments(self):
        found = self.get("apis/apps/v1", "deployments")["items"]
        return {item["metadata"]["labels"]["app.kubernetes.io/component"]: item["spec"] for item in found}

    def container(self, role):
        return self.deployments()[role]["template"]["spec"]["containers"][0]

    def secret(self, name="afmesh-secrets"):
        data = self.get("api/v1", f"secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def environment(self, role, pod_ip):
        """A container's variables, as the kubelet works them out."""
        values = {}
        for item in self.container(role)["env"]:
            if "value" in item:
                values[item["name"]] = re.sub(
                    r"\$\$|\$\((\w+)\)", lambda m: values[m[1]] if m[1] else "$", item["value"]
                )
            elif source := item["valueFrom"].get("secretKeyRef"):
                secret = self.secret(source["name"])
                if source["key"] in secret or not source["optional"]:
                    values[item["name"]] = secret[source["key"]]
            else:
                values[item["name"]] = {"status.podIP": pod_ip}[item["valueFrom"]["fieldRef"]["fieldPath"]]
        return values


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    with api_server(folder) as api:
        yield api, folder / "kubeconfig"


@pytest.fixture
def release(cluster):
    return Release(*cluster)


@pytest.mark.parametrize("name", VALUES)
def test_the_chart_lints_and_is_admitted(release, name):
    release.helm("lint", "--strict", values=VALUES[name])
    release.install(VALUES[name], f"{name}-with-a-name-as-long-as-helm-allows".ljust(53, "x"))
    deployments = release.deployments()
    assert sorted(deployments) == list(ROLES)
    for deployment in deployments.values():
        pod = deployment["template"]
        pod["metadata"]["generateName"] = "pod-"
        answer = release.api.post(f"/api/v1/namespaces/{release.namespace}/pods?fieldValidation=Strict", json=pod)
        assert answer.is_success, answer.text
    for service in release.get("api/v1", "services")["items"]:
        selector = ",".join(map("=".join, service["spec"]["selector"].items()))
        [pod] = release.get("api/v1", f"pods?labelSelector={selector}")["items"]
        ports = {port["name"] for port in pod["spec"]["containers"][0]["ports"]}
        assert {port["targetPort"] for port in service["spec"]["ports"]} <= ports


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"ffn": {"tolerations": [{"operater": "Exists"}]}}, "operater"),  # only the API server can tell
        ({"attention": {"autoscaling": {"enabled": True, "minReplicas": 9}}}, "maxReplicas"),
        ({"ffn": {"replica": 2}}, "replica"),
        ({"ffn": {"ep": 0}}, "minimum"),
        ({"secrets": {"existingSecret": "mine", "apiKey": "lost"}}, "put them into that Secret"),
    ],
)
def test_wrong_values_are_refused(release, values, complaint):
    with pytest.raises(AssertionError, match=complaint):
        release.install(values)


@pytest.mark.parametrize(("values", "surge"), [({}, 1), (VALUES["gpus"], 0), (VALUES["gpus"] | {"spareGpu": True}, 1)])
def test_a_new_worker_starts_first_unless_it_needs_the_old_ones_gpu(release, values, surge):
    release.install(values)
    deployments = release.deployments()
    for role in ("attention", "ffn"):
        assert deployments[role]["strategy"]["rollingUpdate"] == {"maxSurge": surge, "maxUnavailable": 1 - surge}
    assert deployments["ffn"]["template"]["spec"]["terminationGracePeriodSeconds"] > HANDOVER_SECONDS


def test_gpu_values_reach_the_workers(release):
    release.install(VALUES["gpus"])
    assert [release.deployments()[role]["replicas"] for role in ROLES] == [4, 16, 1, 1]
    devices = {"nvidia.com/gpu": "1", "rdma/hca_shared_devices_a": "1"}
    assert [release.container(role)["resources"].get("limits") for role in ROLES] == [devices, devices, None, None]
    variables = release.environment("attention", "127.0.0.1")
    assert (variables["AFMESH_DEVICE"], variables["AFMESH_KV_CACHE_MEMORY_BYTES"]) == ("cuda", "10000000000")
    assert "AFMESH_API_KEY" not in variables


@pytest.mark.parametrize("values", [{}, {"attention": {"gpu": True}}, {"ffn": {"gpu": True}}])
def test_the_registry_is_told_if_any_worker_has_a_gpu(release, values):
    release.install(values)
    assert ("_AFMESH_HAS_GPUS" in release.environment("registry", "127.0.0.1")) == bool(values)


def test_an_upgrade_keeps_the_token_and_restarts_only_what_changed(release):
    release.install({})
    token, before = release.secret()["mesh-token"], release.deployments()
    release.install({"secrets": {"apiKey": "new"}})
    assert release.secret() == {"mesh-token": token, "api-key": "new"}
    assert len(token) > 40
    assert [role for role, spec in release.deployments().items() if spec != before[role]] == ["router"]


def test_an_upgrade_leaves_the_count_to_the_autoscaler(release):
    release.install(VALUES["autoscaling"])
    [scaler] = release.get("apis/autoscaling/v2", "horizontalpodautoscalers")["items"]
    scale = f"/apis/apps/v1/namespaces/{release.namespace}/deployments/{scaler['spec']['scaleTargetRef']['name']}/scale"
    current = release.api.get(scale).json()
    release.api.put(scale, json=current | {"spec": {"replicas": 5}}).raise_for_status()
    release.install(VALUES["autoscaling"])
    assert release.deployments()["attention"]["replicas"] == 5


def passes(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success


class Pods(contextlib.ExitStack):
    """Each container runs as a process, with a loopback address for its pod's."""

    ROUTER, REGISTRY = "127.0.7.1", "127.0.7.2"

    def __init__(self, release):
        super().__init__()
        self._release, self._addresses = release, (f"127.0.7.{number}" for number in range(3, 255))
        self._templates, self.running = {}, {role: [] for role in ROLES}

    def port(self, role, name):
        return next(port["containerPort"] for port in self._release.container(role)["ports"] if port["name"] == name)

    def _start(self, role):
        release, address = (
            self._release,
            {"router": self.ROUTER, "registry": self.REGISTRY}.get(role) or next(self._addresses),
        )
        service = release.get("api/v1", "services/afmesh-registry")["spec"]["ports"][0]
        routes = {
            f"afmesh-registry:{service['port']}": f"{self.REGISTRY}:{self.port('registry', service['targetPort'])}"
        }
        variables = {key: routes.get(value, value) for key, value in release.environment(role, address).items()}
        return self.enter_context(Process(*release.container(role)["args"], env=variables)), address

    def reconcile(self):
        """As the controller would, which may stop any pod: here the oldest. Returns the roles that were replaced."""
        replaced, stopped = [], []
        for role, spec in self._release.deployments().items():
            if self._templates.setdefault(role, spec["template"]) != spec["template"]:
                self._templates[role] = spec["template"]
                replaced.append(role)
            running = self.running[role]
            while len(running) > spec["replicas"] * (role not in replaced):
                stopped.append(running.pop(0)[0])
                stopped[-1].popen.terminate()
                if spec["strategy"]["type"] == "Recreate":
                    stopped[-1].wait()
            running += [self._start(role) for _ in range(spec["replicas"] - len(running))]
        for role, running in self.running.items():
            for (_, address), kind in product(running, ("startupProbe", "livenessProbe", "readinessProbe")):
                probe = self._release.container(role)[kind]["httpGet"]
                url = f"http://{address}:{self.port(role, probe['port'])}{probe['path']}"
                wait_until(lambda url=url: passes(url), f"the {kind} of the {role}", START_SECONDS)
        assert [process.wait() for process in stopped] == [0] * len(stopped)
        return replaced


def test_the_pods_commands_form_a_mesh_that_passes_its_probes_and_is_resized_by_upgrades(release, model):
    name = 'tiny: "$(POD_IP)" {{ .Values }}'
    values = {
        "model": model,
        "env": {"AFMESH_SERVED_MODEL_NAME": name, "OMP_NUM_THREADS": 1},
        "secrets": {"apiKey": "key"},
        "router": {"env": {"AFMESH_HOST": Pods.ROUTER}},
        "attention": VALUES["autoscaling"]["attention"],
    }
    release.install(values | {"ffn": {"ep": 2}})
    with Pods(release) as pods:
        pods.reconcile()
        client = Client(f"http://{Pods.ROUTER}:{pods.port('router', 'http')}", "key")
        assert client.http.get("/v1/models").json()["data"][0]["id"] == name
        assert sorted(member["role"] for member in client.members()) == sorted([*ROLES, "ffn"])
        [scaler] = release.get("apis/autoscaling/v2", "horizontalpodautoscalers")["items"]
        assert scaler["spec"]["metrics"][0]["external"]["metric"]["name"] in client.metrics()

        def shards():
            settled = client.http.get("/mesh").json()["placement"]["settled"]
            return settled and sorted(member["shard"] for member in client.members("ffn", "ready"))

        with undisturbed(client, model):
            for ffn, expected in (({"ep": 3}, [0, 1, 2]), ({"ep": 1, "replicas": 2}, [0, 0])):
                release.install(values | {"ffn": ffn})
                assert pods.reconcile() == ["registry"]
                wait_until(lambda expected=expected: shards() == expected, f"workers for {ffn}", START_SECONDS)
