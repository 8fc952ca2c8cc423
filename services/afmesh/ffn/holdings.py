"""The experts that an FFN worker holds: those of the placement, and those that its links were promised.

They change a layer at a time, on a thread of their own, while batches go on.
"""

import asyncio
import gc
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import torch

from afmesh.ffn.executor import DeviceExecutor, HostExecutor, compile_layer
from afmesh.kernels.choice import choose_kernels
from afmesh.kernels.cpu.panels import PanelKernels
from afmesh.membership.settling import behind, layers_left
from afmesh.models.ffn import FfnShard
from afmesh.models.ffn_layer import FfnLayer
from afmesh.runtime.errors import StartupError
from afmesh.spec.fingerprint import sample_checkpoint
from afmesh.spec.footprint import Footprint, ffn_footprint, moving_bytes, shard_bytes, streaming_footprint
from afmesh.spec.placement import Held, Placement
from afmesh.spec.shards import Shard
from afmesh.transport.inbound import Inbound
from afmesh.worker.base import Worker, take_gpu

if TYPE_CHECKING:  # which needs Triton
    from afmesh.ffn.streaming import Streamer

log = logging.getLogger(__name__)

_RETRY_SECONDS = 10.0


def _cause(error: BaseException) -> str:
    """In one line, and without torch's advice on its allocator."""
    return " ".join(str(error).split("If reserved")[0].split()) or type(error).__name__


def _streamer(gpu: str, weights: FfnShard) -> "Streamer":
    if not isinstance(weights.kernels, PanelKernels):
        raise StartupError("that needs the CPU's own kernels, which take a C compiler and no --dtype float16")
    choose_kernels(device := take_gpu(gpu), weights.dtype)  # refuses a GPU that is too old
    from afmesh.ffn.streaming import Streamer

    return Streamer(weights, device)


class Holdings:
    def __init__(self, worker: Worker, sidecar: Inbound) -> None:
        self._worker = worker
        self._mesh = worker.mesh
        self._sidecar = sidecar
        self._loader = ThreadPoolExecutor(1, "loader", self._take_device)
        self.changing = False  # whether a layer is being rebuilt
        self._needs: dict[int, Held] = {}  # by the link's key
        self._held = self._assured = np.zeros_like(worker.mesh.placement.held[0])  # the latter is not being dropped
        self._checked = 0  # the placement for which the checkpoint was last compared with the one at the start
        self.weights: FfnShard | None = None
        self.executor: DeviceExecutor | HostExecutor | None = None

    def _take_device(self) -> None:
        torch.set_grad_enabled(False)
        if self._worker.on_gpu:
            torch.cuda.set_device(self._worker.device)
            torch.cuda.set_stream(torch.cuda.Stream())

    def _footprint(self) -> Footprint:
        worker, config = self._worker, self._mesh.config
        shard = self._mesh.placement.shard(self._mesh.me.shard)
        weights, working = ffn_footprint(worker.spec, worker.row, shard, config.attention, config.ffn_replicas)
        if config.HasField("spare_experts"):
            working += moving_bytes(worker.spec, shard, worker.dtype, config.spare_experts)
        return Footprint(weights, working)

    def _to_come(self) -> int:
        """The bytes that moves of experts may yet take on its GPU, less those that they will free."""
        worker, config, placement = self._worker, self._mesh.config, self._mesh.placement
        resizing = layers_left(config, placement) > 0
        if not worker.on_gpu or not (resizing or config.HasField("spare_experts")):
            return 0
        shard = placement.shard(self._mesh.me.shard)
        if resizing:
            shard = Placement.of(worker.spec, config.ffn_ep, placement.tp, placement.pp).shard(shard.index)
        assert self.weights is not None
        moving = moving_bytes(worker.spec, shard, worker.dtype, config.spare_experts)
        return shard_bytes(worker.spec, shard, worker.dtype) + moving - self.weights.bytes

    async def load(self) -> None:
        """Takes up the shard that the worker now has, in place of any other. It must be loading, with no link."""
        worker, sidecar, mesh = self._worker, self._sidecar, self._mesh
        if self.weights is not None:
            await worker.load(self._unload)
        worker.declare_memory(self._footprint())
        if mesh.me.stream_gpu:
            mesh.announce(gpu_bytes=streaming_footprint(worker.spec, worker.row).total)
        await worker.wait_for_download()
        shard, held = mesh.placement.shard(mesh.me.shard), mesh.placement.holding(mesh.me.shard)
        log.info("loading %s", shard)
        weights: FfnShard = await worker.load(lambda: self._read(shard, held))
        await worker.prove_weights(f"shard {shard.index}")
        streamer = await self._stream(weights) if mesh.me.stream_gpu else None
        self.executor = await worker.load(
            lambda: (
                DeviceExecutor(weights, sidecar, worker.graphs)
                if worker.on_gpu
                else HostExecutor(weights, sidecar, streamer)
            )
        )
        self.weights, self._held, self._assured = weights, held, held.copy()

    def _read(self, shard: Shard, held: Held) -> FfnShard:
        """A GPU's kernels compile meanwhile, on the first layer of each shape."""
        worker, compiling = self._worker, dict[object, Future[None]]()

        def loaded(layer: FfnLayer) -> None:
            if worker.on_gpu and layer.shape not in compiling:
                torch.cuda.current_stream().synchronize()  # the loader has another stream
                compiling[layer.shape] = self._loader.submit(compile_layer, layer, worker.row)

        weights, read = FfnShard(worker.spec, shard, worker.weights, worker.kernels, held, loaded), time.monotonic()
        for own in compiling.values():
            own.result()
        if compiling:
            log.info("compiled the kernels, %.1f s after loading", time.monotonic() - read)
        return weights

    async def _stream(self, weights: FfnShard) -> "Streamer | None":
        """A worker can do without, as where the host cannot pin so much memory."""
        try:
            return await self._worker.thread.call(lambda: _streamer(self._mesh.me.stream_gpu, weights))
        except (StartupError, RuntimeError) as error:
            log.warning("experts do not stream through the GPU: %s", _cause(error))
            self._mesh.announce(stream_gpu="", gpu_bytes=0)
            return None

    def _unload(self) -> None:
        if isinstance(self.executor, HostExecutor) and self.executor.streamer:
            self.executor.streamer.close()
        self.weights = self.executor = None
        gc.collect()
        if self._worker.on_gpu:
            torch.cuda.empty_cache()

    def need(self, link: int, experts: Held | None) -> None:
        """Says what a link may ask for from now on, or with None that it is closed."""
        if experts is None:
            self._needs.pop(link, None)
        else:
            assert self.weights is not None
            own = np.isin(np.arange(len(experts)), self.weights.shard.layers)
            self._needs[link] = experts & own[:, None]
        self._mesh.changes.notify()

    def promised(self, link: int) -> Held:
        """The part of its need that is here, and stays."""
        promised: Held = self._needs.get(link, False) & self._assured
        return promised

    def _wanted(self) -> Held:
        """A sender that is behind may yet fail over to this worker, so nothing is dropped before all have changed."""
        mesh = self._mesh
        kept = [self._held] * bool(behind(mesh.view.members, mesh.placement, "attention"))
        wanted: Held = np.logical_or.reduce([mesh.placement.holding(mesh.me.shard), *self._needs.values(), *kept])
        return wanted

    async def follow(self) -> None:
        mesh = self._mesh
        while True:
            self.changing = True
            changed = mesh.me.state != "loading" and await self._change_a_layer()
            self.changing = False
            if not changed:
                await mesh.changes.wait()
            elif mesh.me.trouble:
                await self._other_wishes(self._wanted())

    async def _other_wishes(self, wanted: Held) -> None:
        deadline = (loop := asyncio.get_running_loop()).time() + _RETRY_SECONDS
        while np.array_equal(wanted, self._wanted()) and loop.time() < deadline:
            await self._mesh.changes.wait(deadline - loop.time())

    async def _change_a_layer(self) -> bool:
        """Returns whether there was one to change. Those that only shrink come first, as they make room."""
        mesh, wanted = self._mesh, self._wanted()
        if not (layers := np.flatnonzero((wanted != self._held).any(1)).tolist()):
            self._report()
            return False
        layer = min(layers, key=lambda layer: (wanted[layer] & ~self._held[layer]).any())
        self._assured[layer] &= wanted[layer]
        try:
            await self._rebuild(layer, wanted[layer], mesh.placement.number)
            self._held[layer], trouble = wanted[layer], ""
        except (StartupError, RuntimeError, MemoryError, OSError) as error:  # libraries lack memory in all these ways
            trouble = _cause(error)
            log.error("cannot change the experts of layer %d, and serves on with those it has: %s", layer, trouble)
        self._assured[layer] = self._held[layer]
        assert self.executor is not None
        await asyncio.get_running_loop().run_in_executor(self._loader, self.executor.free_replaced)
        mesh.announce(trouble=trouble)
        return True

    def _report(self) -> None:
        mesh, me = self._mesh, self._mesh.me
        exact = np.array_equal(self._held, mesh.placement.holding(me.shard))
        if (number := mesh.placement.number * exact) != me.placement or me.trouble:
            mesh.announce(placement=number, trouble="")
            if me.gpu:
                mesh.announce(gpu_bytes=self._footprint().total, gpu_bytes_to_come=self._to_come())

    async def _rebuild(self, layer: int, held: Held, number: int) -> None:
        weights, executor, source = self.weights, self.executor, self._worker.weights
        assert weights is not None
        assert executor is not None

        def build() -> Callable[[], None] | None:
            if number != self._checked and (held & ~self._held[layer]).any():
                self._check_files()
                self._checked = number
            try:
                built = weights.build(layer, held)
            finally:
                source.forget()
            return None if built is weights.layers[layer] else executor.prepare(layer, built)

        if use := await asyncio.get_running_loop().run_in_executor(self._loader, build):
            await self._worker.thread.call(use)

    def _check_files(self) -> None:
        mesh = self._mesh
        now = {} if mesh.config.load_format == "dummy" else sample_checkpoint(mesh.source)
        if changed := [part for part, digest in now.items() if mesh.fingerprint.get(part, digest) != digest]:
            raise StartupError(f"the checkpoint's {changed[0]} has changed since this worker started")
