"""Chooses how `afmesh serve` divides the experts between a GPU and the CPU."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from afmesh.local.config import ServeConfig
from afmesh.runtime.config import LayoutConfig
from afmesh.runtime.errors import StartupError
from afmesh.spec.model import ModelSpec
from afmesh.spec.placement import gpu_experts
from afmesh.spec.quantization import converted
from afmesh.spec.rows import RowFormat
from afmesh.spec.sharing import Room, attention_bytes

log = logging.getLogger(__name__)


def _room(config: ServeConfig, spec: ModelSpec, memory: Sequence[tuple[int, int]], beside: int, fp8: bool) -> Room:
    """`beside` counts the attention workers that take a GPU. Workers are dealt out evenly, in any order."""
    engine, layout, spec = config.engine, config.layout, converted(spec, config.model.quantization).as_held(fp8)
    row = RowFormat.of(spec, config.model.dtype, config.model.frame_dtype == "fp8")
    size = min(min(free, int(total * engine.gpu_memory_utilization)) for free, total in memory)
    size -= beside * engine.ranks // len(memory) * attention_bytes(spec, row, engine, config.model.max_model_len)
    return Room(spec, row, size, layout.attention, layout.enable_eplb)


def with_gpu_share(
    config: ServeConfig, spec: ModelSpec, memory: Sequence[tuple[int, int]], beside: int, fp8: bool = True
) -> LayoutConfig:
    """`memory` has the free and the total bytes of each GPU that FFN workers may use, and `fp8` whether they keep FP8.

    A share of 0 means the CPU.
    """
    layout, device = config.layout, config.host.ffn_device
    if (share := layout.ffn_gpu_share) is not None:
        if device != "auto" and share != (device == "cuda"):
            raise StartupError(f"--ffn-device {device} puts all experts there, but --ffn-gpu-share is {share:g}")
        if share and not memory:
            raise StartupError("--ffn-gpu-share needs a GPU, and none can be used")
        why = "as set"
    else:
        undivided = layout.ffn_ep * layout.ffn_tp * layout.ffn_pp * layout.ffn_replicas == 1
        if not (memory and spec.experts and device == "auto" and undivided) or layout.colocated:
            return layout
        if (share := _room(config, spec, memory, beside, fp8).experts(config.host.stream_experts) / spec.experts) == 1:
            return layout
        why = "as no more fit beside the KV pool; --ffn-gpu-share changes that"
    layout = replace(layout, ffn_gpu_share=share)
    count = gpu_experts(spec, share) if layout.beside_cpu else int(share) * spec.experts
    log.info("%d of each layer's %d experts go on the GPU and the rest on the CPU, %s", count, spec.experts, why)
    return layout


def streams(config: ServeConfig, spec: ModelSpec, memory: Sequence[tuple[int, int]], beside: int, fp8: bool) -> bool:
    """Whether the FFN workers on the CPU stream. `memory` is that of the GPUs that the mesh uses anyway."""
    layout = config.layout
    on_cpu = layout.beside_cpu or layout.ffn_gpu_share == 0 or config.host.ffn_device == "cpu"
    if not (config.host.stream_experts and memory and on_cpu) or layout.colocated:
        return False
    room, each = _room(config, spec, memory, beside, fp8), layout.ffn_tp * layout.ffn_pp * layout.ffn_replicas
    held = gpu_experts(spec, layout.ffn_gpu_share or 0) if layout.beside_cpu else 0
    workers = each * (1 if layout.beside_cpu else layout.ffn_ep)
    if not (fits := room.streams_beside(-(-held * layout.ffn_replicas // len(memory)), -(-workers // len(memory)))):
        log.warning("the GPU has no room to stream the CPU's experts beside a useful KV pool, so long prompts are slow")
    return fits
