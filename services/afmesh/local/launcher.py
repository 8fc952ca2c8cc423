"""`afmesh serve`: starts a whole mesh on this host, keeps it running, and takes it down."""

import asyncio
import json
import logging
import os
import shlex
import socket
from collections.abc import Coroutine
from dataclasses import replace
from functools import partial
from typing import Any, cast

import aiohttp

from afmesh.local.children import Child
from afmesh.local.config import ServeConfig
from afmesh.local.crew import Crew, layout_of
from afmesh.local.mps import LATE_QUEUES, Mps, mps_queues
from afmesh.local.sharing import for_streaming, streamers, with_gpu_share
from afmesh.membership.client import watch
from afmesh.runtime import config as settings
from afmesh.runtime import hardware, logs, network, notices
from afmesh.runtime.config import DType
from afmesh.runtime.lifecycle import DRAIN_SECONDS, first_of, unless_stopped
from afmesh.spec.model import ModelSpec
from afmesh.spec.shards import check_layout
from afmesh.spec.source import ModelSource

log = logging.getLogger(__name__)

_STOP_SECONDS = 4.0
_QUEUES_VARIABLE = "CUDA_DEVICE_MAX_CONNECTIONS"


class Launcher:
    _crew: Crew
    _on_gpu: dict[str, str]  # the variables of a worker that has one

    def __init__(self, config: ServeConfig) -> None:
        self._config = config
        self._mps = Mps()
        self._children: list[Child] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._following: asyncio.Task[None] | None = None
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("AFMESH_")}
        # The ports are taken first, and held across restarts of the services that use them.
        front = config.front
        self._http = network.bind(front.host, front.port, "the HTTP API", listen=True)
        self._grpc = network.bind(front.host, front.effective_grpc_port, "the gRPC API", listen=False)
        self._registry = network.bind("127.0.0.1", 0, "the registry", listen=False)

    def _start(self, arguments: list[str], variables: dict[str, str], *keep_fds: int, vital: bool = True) -> None:
        """The mesh does not outlive one that cannot start, if that is `vital` or has served before."""
        variables = self._environment | settings.to_environment(self._config.access, self._config.logs) | variables
        self._children.append(child := Child(arguments, variables, keep_fds))
        self._tasks.append(task := asyncio.create_task(child.supervise()))
        task.add_done_callback(partial(self._ended, child, vital))

    def _ended(self, child: Child | None, vital: bool, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if child is not None:
            self._children.remove(child)
        if task.cancelled() or (error := task.exception()) is None:
            return
        if not vital and child is not None and not child.has_served:
            log.error("%s. The mesh serves on without it", error)
        elif not self._failure.done():
            self._failure.set_exception(error)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(partial(self._ended, None, True))
        return task

    async def start(self) -> None:
        config = self._config
        attention_gpus = hardware.usable_gpus(config.host.attention_device)
        ffn_gpus = [] if config.layout.colocated else hardware.usable_gpus(config.host.ffn_device)
        source = await asyncio.to_thread(ModelSource.of_flags, config.name, config.model)
        spec = await asyncio.to_thread(source.spec)
        spec.check_length(config.model.max_model_len)
        check_layout(spec, config.layout)

        model = replace(config.model, revision=source.revision or None)  # for a restarted registry too
        if model.dtype == "auto":
            model = replace(model, dtype=cast(DType, spec.dtype_on(bool(attention_gpus or ffn_gpus))))
        gpus, config = attention_gpus or ffn_gpus, replace(config, model=model)
        memory = [hardware.gpu_memory(gpu.uuid) for gpu in gpus]
        beside = config.layout.attention * bool(attention_gpus), all(hardware.gpu_has_fp8(gpu.uuid) for gpu in gpus)
        layout = with_gpu_share(config, spec, memory if ffn_gpus else [], *beside)
        self._config = replace(config, layout=layout)
        ffn_gpus = [] if layout.ffn_gpu_share == 0 else ffn_gpus
        streaming = streamers(self._config, spec, memory if attention_gpus or ffn_gpus else [], *beside)
        if streaming and any(hardware.gpu_is_exclusive(gpu.uuid) for gpu in gpus):
            log.warning("the CPU's experts do not stream through the GPU, whose compute mode admits only one process")
            streaming = 0
        if streaming and attention_gpus:
            self._config = replace(self._config, engine=for_streaming(config.engine))
        self._crew = Crew(self._config, attention_gpus, ffn_gpus, streaming)

        front = replace(config.front, port=_port(self._http), grpc_port=_port(self._grpc))
        self._start(
            ["registry", "--port", str(_port(self._registry)), "--", config.name],
            settings.to_environment(model, layout),
        )
        self._start(
            ["router", *self._join, "--http-fd", str(self._http.fileno())],
            settings.to_environment(front, config.pictures),
            self._http.fileno(),
        )
        self._on_gpu = await self._gpu_variables(gpus, self._crew.gpu_processes)
        self._start_workers(vital=True)
        if _QUEUES_VARIABLE in self._on_gpu.keys() - self._environment.keys():
            self._on_gpu[_QUEUES_VARIABLE] = str(min(int(self._on_gpu[_QUEUES_VARIABLE]), LATE_QUEUES))
        if model.load_format != "dummy":
            await first_of(self._download(source), self.failure())
        self._following = self._spawn(self._follow(spec))

    @property
    def _join(self) -> list[str]:
        return ["--registry", f"127.0.0.1:{_port(self._registry)}"]

    def _serving(self, role: str) -> list[Child]:
        return [child for child in self._children if child.role == role and not child.stopping]

    def _start_workers(self, vital: bool) -> None:
        """Those that the layout has, and the launcher lacks."""
        for role in ("attention", "ffn"):
            for hand in self._crew.hands(role)[len(self._serving(role)) :]:
                variables = settings.to_environment(self._config.worker, self._config.engine)
                if hand.on_gpu:
                    variables |= self._on_gpu
                elif "OMP_NUM_THREADS" not in self._environment:
                    variables["OMP_NUM_THREADS"] = str(hand.threads)
                if hand.streams:
                    variables |= self._on_gpu | {_QUEUES_VARIABLE: "1"}
                self._start([role, *self._join, *hand.flags], variables, vital=vital)

    async def _follow(self, spec: ModelSpec) -> None:
        """Starts and stops workers as the registry's sizes change."""
        async for view, placement in watch(self._join[1], self._config.access, spec):
            if (layout := layout_of(view.config, self._crew.config.layout)) != self._crew.config.layout:
                shared = self._crew.shares_gpus
                self._crew = replace(self._crew, config=replace(self._config, layout=layout))
                if self._crew.shares_gpus and not shared:
                    log.warning("MPS was not started, so workers that share a GPU will take turns on it")
                for registry in self._serving("registry"):  # in case it restarts with nobody to remind it
                    registry.environment |= settings.to_environment(layout)
                self._start_workers(vital=False)
            for role in ("attention", "ffn"):
                children = {child.pid: child for child in self._serving(role)}
                for pid in self._crew.to_stop(role, list(children), view, placement):
                    log.info("stopping the %s process %d, which the mesh no longer needs", role, pid)
                    self._spawn(children[pid].stop(DRAIN_SECONDS + _STOP_SECONDS))

    async def _download(self, source: ModelSource) -> None:
        """Only once no service has found a reason why the model cannot be served. The workers wait for it."""
        if await asyncio.to_thread(source.needs_download):
            for child in list(self._children):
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
        queues = mps_queues(-(-(workers + self._crew.streamers) // len(gpus)))
        return variables | {_QUEUES_VARIABLE: self._environment.get(_QUEUES_VARIABLE, str(queues))}

    async def announce(self) -> None:
        """Prints how to use the mesh, once every worker is ready and a request would succeed."""
        front = self._config.front
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(front.host, front.host)
        url = f"http{'s' if front.ssl_certfile else ''}://{network.join_address(host, _port(self._http))}"
        for child in list(self._children):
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
        await asyncio.shield(self._failure)

    async def stop(self, drain: bool) -> None:
        """The router goes first, so that running streams can finish; then each service before those it depends on."""
        if self._following is not None:
            self._following.cancel()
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
