"""What attention and FFN workers do alike: join the mesh, take a device, and open weights."""

import asyncio
import logging
import socket
import sys
from collections.abc import Callable, Iterable
from typing import Any

import grpc
import torch

from afmesh.kernels.choice import choose_kernels, require_fp8
from afmesh.membership.client import REGISTRY_WAIT_SECONDS, Membership, gpus_of, uses_gpu
from afmesh.membership.holders import kept_shards
from afmesh.models.weights import open_weights
from afmesh.runtime import hardware, network, notices, rpc
from afmesh.runtime.config import AccessConfig, Device, WorkerConfig
from afmesh.runtime.errors import StartupError
from afmesh.spec.fingerprint import sample_checkpoint
from afmesh.spec.footprint import Footprint
from afmesh.spec.quantization import converted
from afmesh.spec.rows import RowFormat
from afmesh.transport import cuda, devices
from afmesh.v1.registry_pb2 import Member
from afmesh.worker.thread import EngineThread
from afmesh.worker.watchdog import Activity, Watchdog

log = logging.getLogger(__name__)

_DOWNLOAD_POLL_SECONDS = 1.0
_SIBLING_SECONDS = 30.0  # for workers that the layout promises to show up, before a GPU's memory is divided
_MULTIPLIED: dict[str | None, str] = {"fp8": "run on FP8 tensor cores", "packed": "are widened inside the kernel"}
_LACKING = {
    "fp8": "this device has no FP8 tensor cores",
    "packed": "the CPU's 4-bit kernel needs a C compiler",
    None: "no kernel reads this format as it is",
}


def take_gpu(uuid: str) -> torch.device:
    """Makes it this thread's."""
    if not torch.cuda.is_available():
        raise StartupError(f"torch {torch.__version__} cannot use {uuid}; is the NVIDIA driver too old for it?")
    try:
        device = torch.device("cuda", cuda.gpu_index(uuid))
        torch.cuda.set_device(device)
        torch.cuda.synchronize()  # by when it has a context, which takes some of the GPU's memory
    except (cuda.CudaError, torch.AcceleratorError) as error:
        raise StartupError(f"cannot open {uuid}: {str(error).splitlines()[0]}") from None
    return device


class Worker:
    server: grpc.aio.Server
    dtype: str
    row: RowFormat
    net_devices: str

    def __init__(self, mesh: Membership, config: WorkerConfig) -> None:
        self.mesh = mesh
        self.config = config
        self.spec = mesh.spec
        self.thread = EngineThread()
        self.watchdog = Watchdog()
        self._watching: list[asyncio.Task[None]] = []
        # The engine thread must not wait Python's usual 5 ms for the event loop to hand back the GIL.
        sys.setswitchinterval(0.0002)

    @classmethod
    async def join(
        cls, role: str, registry: str, device: Device, config: WorkerConfig, access: AccessConfig,
        engine: str = "", ranks: int = 1, shard: int | None = None, streams: bool = False,
    ) -> "Worker":  # fmt: skip
        """Binds its port and joins as a loading member. Add services to `server`, then start it.

        With vLLM it opens no device: each of the `ranks` is a process that does so for itself.
        With `streams`, a worker on the CPU also gets a GPU to stream its experts through.
        """
        gpus = {gpu.uuid: gpu for gpu in hardware.usable_gpus(device)}
        if gpus and len(gpus) < ranks:
            raise StartupError(f"this worker's {ranks} ranks need a GPU each, and it sees {len(gpus)}")
        if ranks > 1 and any(map(hardware.is_mig, gpus)):
            raise StartupError(f"this worker's {ranks} ranks need whole GPUs: NCCL does not work on MIG instances")
        helpers = [gpu.uuid for gpu in hardware.usable_gpus("auto")] if streams and not gpus else []
        if streams and not (gpus or helpers):
            raise StartupError("--stream-experts needs a GPU, and none can be used")
        if config.net_device:
            devices.choose_devices(config.net_device, "", "", devices.interfaces())  # a typo should not have to wait
        self = cls(await Membership.find(registry, access), config)
        try:
            host = network.own_host_toward(registry)
        except socket.gaierror as error:
            raise StartupError(f"the registry's name no longer resolves: {error}") from None
        self.server, port = rpc.mesh_server(host, 0, f"the {role} worker", access)
        mesh, address = self.mesh, network.join_address(host, port)
        mesh.announce(engine=engine, shard=shard, pinned=shard is not None)
        await self.sample_weights()  # so that a stranger is refused before it loads
        await mesh.join(role, address, [*gpus, *helpers], self.spec.dtype_on(bool(gpus)), ranks - 1, bool(helpers))
        self.dtype = mesh.config.dtype
        place = ", ".join(f"{gpus[uuid].name} {uuid}" for uuid in gpus_of(mesh.me)) or "the CPU"
        log.info("joined as %s, in %s on %s", mesh.me.id, self.dtype, place)
        if engine != "vllm":
            await self.open_device()
        return self

    async def sample_weights(self) -> None:
        if self.mesh.config.load_format != "dummy":
            self.mesh.fingerprint |= await asyncio.to_thread(sample_checkpoint, self.mesh.source)

    async def wait_for_download(self) -> None:
        """Call it after every check that needs no weights. `afmesh serve` downloads them once all have passed."""
        notices.send(checked=True)
        if notices.wanted() and self.mesh.config.load_format != "dummy":
            while await asyncio.to_thread(self.mesh.source.needs_download):
                await asyncio.sleep(_DOWNLOAD_POLL_SECONDS)

    async def prove_weights(self, holder: str) -> None:
        """Has the registry compare what was loaded with what the others have."""
        self.mesh.fingerprint |= await asyncio.to_thread(self.weights.take_fingerprint, holder)

    async def open_device(self) -> None:
        me, config = self.mesh.me, self.mesh.config
        self.dtype = config.dtype
        self.row = RowFormat.of(self.spec, self.dtype, config.frame_dtype == "fp8")
        pci = next((gpu.pci for gpu in hardware.visible_gpus() if gpu.uuid == me.gpu), "") if me.gpu else ""
        host = network.split_address(me.address)[0]
        self.net_devices = await self.thread.call(
            lambda: devices.choose_devices(self.config.net_device, host, pci, devices.interfaces())
        )
        await self.thread.call(self._take_device)

    def _take_device(self) -> None:
        torch.set_grad_enabled(False)
        self.device = torch.device("cpu")
        if uuid := self.mesh.me.gpu:
            self.device = take_gpu(uuid)
            torch.cuda.set_stream(torch.cuda.Stream())  # the default stream stays free for the event loop's thread
        config = self.mesh.config
        spec = converted(self.mesh.spec, config.quantization)
        self.kernels = choose_kernels(self.device, getattr(torch, self.dtype), spec.quantization)
        if self.row.fp8:
            require_fp8(self.device, "--frame-dtype fp8")
        self.weights = open_weights(self.mesh.source, config.load_format, self.dtype, self.device, config.quantization)
        self.spec = spec.as_held(self.kernels.keeps_fp8, self.kernels.keeps_packed)
        for name, kernel in dict.fromkeys((own.name.upper(), own.kernel) for own in spec.quantization.formats):
            if all(own.kernel != kernel for own in self.spec.quantization.formats):
                log.warning("%s, so %s matrices are widened to %s in memory", _LACKING[kernel], name, self.dtype)
            else:
                log.info("matrices stay in %s, and %s", name, _MULTIPLIED[kernel])

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def graphs(self) -> bool:
        return self.on_gpu and not self.config.enforce_eager

    def declare_memory(self, footprint: Footprint) -> None:
        """Tells the workers that share this GPU what to leave free, and fails early if the weights cannot fit."""
        if self.on_gpu:
            total = torch.cuda.get_device_properties(self.device).total_memory
            if (weights := footprint.weights) > total:
                raise StartupError(
                    f"this worker's weights take {weights / 2**30:.1f} GiB, and its GPU has {total / 2**30:.1f}: "
                    "divide the FFN with --ffn-ep or --ffn-tp, or keep it in host memory with --ffn-device cpu"
                )
            self.mesh.announce(gpu_bytes=footprint.total)

    def sharers(self, gpu: str) -> list[Member]:
        me = self.mesh.me
        return [me, *(member for member in self.mesh.view.members if uses_gpu(member, gpu) and member.id != me.id)]

    def loading_sharers(self) -> str:
        sharers = [member for gpu in gpus_of(self.mesh.me) for member in self.sharers(gpu)]
        slow = [m.id for m in sharers if not m.gpu_bytes or (m.role == "ffn" and m.state == "loading")]
        return f"{', '.join(slow)} to load onto this GPU" if slow else ""

    async def wait_for_sharers(self) -> None:
        """Returns once it is known what the other workers on this one's GPUs need."""
        mesh, layout = self.mesh, self.mesh.config
        expected = layout.attention + kept_shards(layout) * layout.ffn_replicas

        def absent() -> str:
            count = expected - len(mesh.members("attention")) - len(mesh.members("ffn"))
            return f"{count} more workers, which may need a part of this GPU" if count > 0 else ""

        try:
            await mesh.changes.until(absent, _SIBLING_SECONDS)
        except TimeoutError as error:
            log.warning("%s; the KV pool takes their part", error)
        await self.wait_for(self.loading_sharers)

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

    async def serve(self, activities: Callable[[], Iterable[Activity]]) -> None:
        """`activities` lists what is under way, for the watchdog."""
        self._watching.append(asyncio.create_task(self.watchdog.run(activities)))
        await self.server.start()
        self.mesh.announce(state="ready")
        log.info("ready")
        notices.send(ready=True)

    async def follow_loops(self, share: Callable[[list[int]], None]) -> None:
        """Tells a GPU worker's sidecar which cores to share, as this host's GPU workers come and go."""
        mesh, cores = self.mesh, list[int]()
        while self.on_gpu:
            loops = sum(bool(member.gpu) for member in mesh.view.members if member.host == mesh.me.host)
            if cores != (cores := hardware.cores_for_loops(loops)):
                way = f"share cores {', '.join(map(str, cores))}" if cores else "each have a core again"
                log.info("the loops of this host's %d GPU workers %s", loops, way)
                share(cores)
            await mesh.changes.wait()

    async def failure(self) -> None:
        """Raises when the worker can go on no longer."""
        await asyncio.gather(*map(asyncio.shield, [self.thread.crashed, *self._watching]), self.mesh.refused())
