"""`afmesh serve`: starts a whole mesh on this host, keeps it running, and takes it down."""

import asyncio
import json
import logging
import os
import shlex
import socket
from dataclasses import dataclass, replace
from typing import cast

import aiohttp

from afmesh.local.children import Child
from afmesh.local.mps import Mps
from afmesh.runtime import config as settings
from afmesh.runtime import hardware, logs, network, notices
from afmesh.runtime.config import DType
from afmesh.runtime.errors import StartupError
from afmesh.runtime.lifecycle import DRAIN_SECONDS, first_of, unless_stopped
from afmesh.spec.shards import Layout
from afmesh.spec.source import ModelSource

log = logging.getLogger(__name__)

_STOP_SECONDS = 4.0
_QUEUES_VARIABLE = "CUDA_DEVICE_MAX_CONNECTIONS"
_MPS_QUEUES = 96


@dataclass(frozen=True)
class ServeConfig:
    name: str
    model: settings.ModelConfig
    layout: settings.LayoutConfig
    engine: settings.EngineConfig
    worker: settings.WorkerConfig
    front: settings.FrontConfig
    pictures: settings.PictureConfig
    access: settings.AccessConfig
    host: settings.HostConfig
    logs: settings.LogConfig

    def __post_init__(self) -> None:
        if self.layout.colocated and self.engine.engine == "vllm":
            raise StartupError("--colocated needs --engine native: unsplit vLLM is `vllm serve`")


class Launcher:
    def __init__(self, config: ServeConfig) -> None:
        self._config = config
        self._mps = Mps()
        self._children: list[Child] = []
        self._supervisors: list[asyncio.Task[None]] = []
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("AFMESH_")}
        # The ports are taken first, and held across restarts of the services that use them.
        front = config.front
        self._http = network.bind(front.host, front.port, "the HTTP API", listen=True)
        self._grpc = network.bind(front.host, front.effective_grpc_port, "the gRPC API", listen=False)
        self._registry = network.bind("127.0.0.1", 0, "the registry", listen=False)

    def _start(self, arguments: list[str], variables: dict[str, str], *keep_fds: int) -> None:
        variables = self._environment | settings.to_environment(self._config.access, self._config.logs) | variables
        self._children.append(Child(arguments, variables, keep_fds))
        self._supervisors.append(asyncio.create_task(self._children[-1].supervise()))

    async def start(self) -> None:
        config, layout = self._config, self._config.layout
        attention_gpus = hardware.usable_gpus(config.host.attention_device)
        ffn_gpus = [] if layout.colocated else hardware.usable_gpus(config.host.ffn_device)
        source = await asyncio.to_thread(ModelSource.of_flags, config.name, config.model)
        spec = await asyncio.to_thread(source.spec)
        spec.check_length(config.model.max_model_len)
        Layout.of(spec, layout.ffn_ep, layout.ffn_tp, layout.ffn_pp)  # refuses a bad one

        model = replace(config.model, revision=source.revision or None)  # for a restarted registry too
        if model.dtype == "auto":
            model = replace(model, dtype=cast(DType, spec.dtype_on(bool(attention_gpus or ffn_gpus))))
        front = replace(config.front, port=_port(self._http), grpc_port=_port(self._grpc))
        self._start(
            ["registry", "--port", str(_port(self._registry)), "--", config.name],
            settings.to_environment(model, layout),
        )
        join = ["--registry", f"127.0.0.1:{_port(self._registry)}"]
        self._start(
            ["router", *join, "--http-fd", str(self._http.fileno())],
            settings.to_environment(front, config.pictures),
            self._http.fileno(),
        )

        sides = [("attention", layout.attention, attention_gpus), ("ffn", layout.ffn_workers, ffn_gpus)]
        processes = [(layout.attention * config.engine.ranks, attention_gpus), (layout.ffn_workers, ffn_gpus)]
        gpu_workers = sum(count for count, gpus in processes if gpus)
        on_gpu = await self._gpu_variables(attention_gpus or ffn_gpus, gpu_workers)
        microbatches = max(config.engine.microbatches or 1, config.engine.pipeline_parallel_size)
        attention_on_cpu, ffn_on_cpu = (0 if gpus else count for count, gpus in processes)
        # Each GPU worker spins on a core, and the router needs one. A preempted compute thread stalls its whole pool.
        cores = hardware.usable_cores() - (gpu_workers + 1 if gpu_workers else 0)
        cores -= layout.attention if config.engine.engine == "vllm" else 0  # its scheduler spins too
        threads = hardware.cpu_threads(cores, attention_on_cpu, ffn_on_cpu, microbatches)
        for (role, count, gpus), own_threads in zip(sides, threads, strict=True):
            variables = settings.to_environment(config.worker, config.engine)
            if gpus:
                variables |= on_gpu
            elif "OMP_NUM_THREADS" not in self._environment:
                variables["OMP_NUM_THREADS"] = str(own_threads)
            for _ in range(count):
                self._start([role, *join, "--device", "cuda" if gpus else "cpu"], variables)
        if model.load_format != "dummy":
            await first_of(self._download(source), self.failure())

    async def _download(self, source: ModelSource) -> None:
        """Only once no service has found a reason why the model cannot be served. The workers wait for it."""
        if await asyncio.to_thread(source.needs_download):
            for child in self._children:
                if child.role != "registry":  # which the others have joined
                    await child.checked.wait()
        await asyncio.to_thread(source.download_weights)

    async def _gpu_variables(self, gpus: list[hardware.Gpu], workers: int) -> dict[str, str]:
        if workers <= len(gpus):
            return {}
        if len(gpus) > 1 and any(hardware.is_mig(gpu.uuid) for gpu in gpus):
            log.warning("MPS is not started for several MIG instances: workers that share one will take turns on it")
            return {}
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}  # MPS renumbers the GPUs
        variables = visible | await self._mps.start(self._environment | visible, not self._config.host.no_mps)
        # Clients of MPS draw their hardware queues from one pool, and one that finds it empty fails as out of memory.
        queues = 1 << (max(_MPS_QUEUES // -(-workers // len(gpus)), 2).bit_length() - 1)
        return variables | {_QUEUES_VARIABLE: self._environment.get(_QUEUES_VARIABLE, str(min(queues, 32)))}

    async def announce(self) -> None:
        """Prints how to use the mesh, once every worker is ready and a request would succeed."""
        front = self._config.front
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(front.host, front.host)
        url = f"http{'s' if front.ssl_certfile else ''}://{network.join_address(host, _port(self._http))}"
        for child in self._children:
            if child.role in ("attention", "ffn"):
                await child.ready()
        async with aiohttp.ClientSession() as session:
            while not await _healthy(session, url):
                await asyncio.sleep(0.05)
        name = (*self._config.model.served_model_name, self._config.name)[0]
        grpc_address = network.join_address(host, _port(self._grpc))
        serving = f"afmesh is serving {name} at {url}/v1 (gRPC: {grpc_address})"
        if notices.wanted():
            notices.send(ready=True, url=url, grpc=grpc_address)
        elif logs.in_json():
            fields = {"url": url, "grpc": grpc_address}
            print(logs.json_line("serve", "info", f"{serving}, with its page at {url}/ui", fields), flush=True)
        else:
            self._print_example(serving, url)

    def _print_example(self, serving: str, url: str) -> None:
        body = json.dumps(
            {"messages": [{"role": "user", "content": "What is a mixture of experts?"}], "max_tokens": 64}
        )
        keys = len(self._config.front.api_key)
        key = f' -H "Authorization: Bearer {"$AFMESH_API_KEY" if keys == 1 else "ONE_OF_THE_KEYS"}"' if keys else ""
        print(
            f"\n{serving}\n\n"
            f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
            f"    -d {shlex.quote(body)}\n\n"
            f"Watch it, and chat with it, at {url}/ui\n",
            flush=True,
        )

    async def failure(self) -> None:
        await asyncio.gather(*map(asyncio.shield, self._supervisors))

    async def stop(self, drain: bool) -> None:
        """The router goes first, so that running streams can finish; then each service before those it depends on."""
        for role in ("router", "attention", "ffn", "registry"):
            grace_seconds = DRAIN_SECONDS + _STOP_SECONDS if role == "router" and drain else _STOP_SECONDS
            await asyncio.gather(*(child.stop(grace_seconds) for child in self._children if child.role == role))
        await self._mps.stop()


def _port(held: socket.socket) -> int:
    return int(held.getsockname()[1])


async def _healthy(session: aiohttp.ClientSession, url: str) -> bool:
    """The certificate goes unchecked: the socket is this process's own, and nothing secret is sent."""
    try:
        async with session.get(f"{url}/health", ssl=False) as response:
            return response.status == 200
    except (aiohttp.ClientError, TimeoutError):
        return False


async def run(stop: asyncio.Event, config: ServeConfig) -> None:
    launcher = Launcher(config)
    try:
        await unless_stopped(stop, launcher.start())
        announcing = asyncio.create_task(launcher.announce())
        await first_of(stop.wait(), launcher.failure())
        announcing.cancel()
    finally:
        await launcher.stop(drain=stop.is_set())
