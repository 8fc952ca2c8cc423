"""What attention and FFN workers do alike: join the mesh, take a device, and open weights and a sidecar."""

import asyncio
import logging
import socket
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import grpc
import torch

from afmesh.kernels.choice import choose_kernels, require_fp8
from afmesh.membership.client import REGISTRY_WAIT_SECONDS, Membership
from afmesh.membership.layout import Layout
from afmesh.models.weights import open_weights
from afmesh.runtime import hardware, network, rpc
from afmesh.runtime.config import AccessConfig, Device, WorkerConfig
from afmesh.runtime.engine_thread import EngineThread
from afmesh.runtime.errors import StartupError
from afmesh.transport import devices
from afmesh.transport.rows import RowFormat
from afmesh.transport.sidecar import Sidecar

log = logging.getLogger(__name__)

_CONTEXT_BYTES = 900 << 20  # a process's CUDA context, libraries, graphs and mailboxes


class Worker:
    server: grpc.aio.Server
    dtype: str
    row: RowFormat
    _net_devices: str

    def __init__(self, mesh: Membership, config: WorkerConfig) -> None:
        self.mesh = mesh
        self.config = config
        self.spec = mesh.spec
        self.layout = Layout.of_mesh(mesh.spec, mesh.config)
        self.thread = EngineThread()
        # The engine thread must not wait Python's usual 5 ms for the event loop to hand back the GIL.
        sys.setswitchinterval(0.0002)

    @classmethod
    async def join(
        cls, role: str, registry: str, device: Device, config: WorkerConfig, access: AccessConfig
    ) -> "Worker":
        """Binds its port and joins as a loading member. Add services to `server`, then start it."""
        gpus = {gpu.uuid: gpu for gpu in hardware.usable_gpus(device)}
        if config.net_device:
            devices.choose_devices(config.net_device, "", "", devices.interfaces())  # a typo should not have to wait
        self = cls(await Membership.find(registry, access), config)
        try:
            host = network.own_host_toward(registry)
        except socket.gaierror as error:
            raise StartupError(f"the registry's name no longer resolves: {error}") from None
        self.server, port = rpc.mesh_server(host, 0, f"the {role} worker", access)
        await self.mesh.join(role, network.join_address(host, port), list(gpus), self.spec.dtype_on(bool(gpus)))
        gpu = gpus.get(self.mesh.me.gpu)
        self.dtype = self.mesh.config.dtype
        self.row = RowFormat.of(self.spec, self.dtype, self.mesh.config.frame_dtype == "fp8")
        self._net_devices = devices.choose_devices(
            config.net_device, host, gpu.pci if gpu else "", devices.interfaces()
        )
        log.info(
            "joined as %s, in %s on %s", self.mesh.me.id, self.dtype, f"{gpu.name} {gpu.uuid}" if gpu else "the CPU"
        )
        await self.thread.call(self._take_device)
        return self

    def _take_device(self) -> None:
        torch.set_grad_enabled(False)
        self.device = torch.device("cpu")
        if uuid := self.mesh.me.gpu:
            found = [
                f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(torch.cuda.device_count())
            ]
            if uuid not in found:
                raise StartupError(f"torch {torch.__version__} cannot use {uuid}; is the NVIDIA driver too old for it?")
            self.device = torch.device("cuda", found.index(uuid))
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(torch.cuda.Stream())  # the default stream stays free for the event loop's thread
        self.kernels = choose_kernels(self.device, getattr(torch, self.dtype))
        config = self.mesh.config
        if self.row.fp8:
            require_fp8(self.device, "--frame-dtype fp8")
        in_fp8 = self.spec.fp8 or config.quantization == "fp8"
        self.weights = open_weights(self.mesh.source, config.load_format, self.dtype, self.device, in_fp8)
        self.spec = replace(self.spec, fp8=in_fp8 and self.kernels.keeps_fp8)  # as this worker holds it
        if self.spec.fp8:
            log.info("matrices stay in FP8, and run on FP8 tensor cores")
        elif in_fp8:
            log.warning("this device has no FP8 tensor cores, so FP8 matrices are widened to %s in memory", self.dtype)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def graphs(self) -> bool:
        return self.on_gpu and not self.config.enforce_eager

    def declare_memory(self, weights: int, working_bytes: int) -> None:
        """Tells the workers that share this GPU what to leave free, and fails early if the weights cannot fit."""
        if self.on_gpu:
            total = torch.cuda.get_device_properties(self.device).total_memory
            if weights > total:
                raise StartupError(
                    f"this worker's weights take {weights / 2**30:.1f} GiB, and its GPU has {total / 2**30:.1f}: "
                    "divide the FFN with --ffn-ep or --ffn-tp, or keep it in host memory with --ffn-device cpu"
                )
            self.mesh.announce(gpu_bytes=weights + working_bytes + _CONTEXT_BYTES)

    async def load(self, work: Callable[[], Any]) -> Any:
        """Runs a start-up step on the engine thread."""
        try:
            return await self.thread.call(work)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"the GPU ran out of memory while loading: {str(error).split('If reserved')[0]}"
            ) from None

    async def wait_for(self, missing: Callable[[], str], timeout: float = 6 * REGISTRY_WAIT_SECONDS) -> None:
        """Waits on other members, which may have hundreds of gigabytes to download."""
        try:
            await self.mesh.changes.until(missing, timeout)
        except TimeoutError as error:
            raise StartupError(str(error)) from None

    async def open_sidecar(self) -> Sidecar:
        row, shortcut = self.row, self.config.transport == "auto"
        return await self.thread.call(lambda: Sidecar(self.thread, row, self.device, self._net_devices, shortcut))

    async def serve(self) -> None:
        await self.server.start()
        self.mesh.announce(state="ready")
        log.info("ready")

    async def failure(self) -> None:
        """Raises when the worker can go on no longer."""
        await asyncio.gather(asyncio.shield(self.thread.crashed), self.mesh.refused())
