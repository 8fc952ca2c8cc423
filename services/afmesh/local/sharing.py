"""Chooses how `afmesh serve` divides the experts between a GPU and the CPU."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from afmesh.local.config import ServeConfig
from afmesh.runtime.config import EngineConfig, LayoutConfig
from afmesh.runtime.errors import StartupError
from afmesh.spec.model import ModelSpec
from afmesh.spec.placement import gpu_experts
from afmesh.spec.quantization import converted
from afmesh.spec.rows import RowFormat
from afmesh.spec.sharing import STREAMED_TOKENS, Room, attention_bytes

log = logging.getLogger(__name__)


def for_streaming(engine: EngineConfig) -> EngineConfig:
    return replace(engine, max_num_batched_tokens=engine.max_num_batched_tokens or STREAMED_TOKENS)


def _room(config: ServeConfig, spec: ModelSpec, memory: Sequence[tuple[int, int]], ranks: int, fp8: bool) -> Room:
    """On a GPU with so many of the attention workers' ranks."""
    engine, layout, spec = config.engine, config.layout, converted(spec, config.model.quantization).as_held(fp8)
    row = RowFormat.of(spec, config.model.dtype, config.model.frame_dtype == "fp8")
    size = min(min(free, int(total * engine.gpu_memory_utilization)) for free, total in memory)
    usual, longer = (
        ranks * attention_bytes(spec, row, own, config.model.max_model_len) for own in (engine, for_streaming(engine))
    )
    return Room(spec, row, size - usual, layout.attention, layout.enable_eplb, longer - usual)


def with_gpu_share(
    config: ServeConfig, spec: ModelSpec, memory: Sequence[tuple[int, int]], beside: int, fp8: bool = True
) -> LayoutConfig:
    """`memory` has the free and the total bytes of each GPU that FFN workers may use, and `fp8` whether they keep FP8.

    `beside` counts the attention workers that take a GPU. Workers are dealt out evenly, in any order.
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
        room = _room(config, spec, memory, beside * config.engine.ranks // len(memory), fp8)
        if (share := room.experts(config.host.stream_experts) / spec.experts) == 1:
            return layout
        why = "as no more fit beside the KV pool; --ffn-gpu-share changes that"
    layout = replace(layout, ffn_gpu_share=share)
    count = gpu_experts(spec, share) if layout.beside_cpu else int(share) * spec.experts
    log.info("%d of each layer's %d experts go on the GPU and the rest on the CPU, %s", count, spec.experts, why)
    return layout


def streamers(config: ServeConfig, spec: ModelSpec, memory: Sequence[tuple[int, int]], beside: int, fp8: bool) -> int:
    """How many FFN workers stream: all that start on the CPU, or none. `memory` is of the mesh's own GPUs."""
    layout, gpus = config.layout, len(memory)
    on_cpu = layout.beside_cpu or layout.ffn_gpu_share == 0 or config.host.ffn_device == "cpu"
    if not (config.host.stream_experts and memory and on_cpu) or layout.colocated:
        return 0
    each = layout.ffn_tp * layout.ffn_pp * layout.ffn_replicas
    workers, holders = (each, each * layout.ffn_ep) if layout.beside_cpu else (each * layout.ffn_ep, 0)
    experts = gpu_experts(spec, layout.ffn_gpu_share or 0) * layout.ffn_replicas if holders else 0
    held = -(-experts * -(-holders // gpus) // max(holders, 1))
    # A worker may get any GPU: the one with the most attention workers, or that with the most experts.
    ranks = beside * config.engine.ranks
    room, fullest = (_room(config, spec, memory, count, fp8) for count in (0, -(-ranks // gpus)))
    apart = ranks + holders <= gpus
    if all(
        own.streams_beside(count, -(-workers // gpus)) for own, count in ((room, held), (fullest, held * (not apart)))
    ):
        return workers
    cause = "the GPU has no room for that beside a useful KV pool" if room.can_stream else "they are in float16"
    log.warning("the CPU's experts do not stream through the GPU, so long prompts are slow: %s", cause)
    return 0
