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
from afmesh.spec.sharing import attention_bytes, experts_that_fit

log = logging.getLogger(__name__)


def _share_that_fits(config: ServeConfig, spec: ModelSpec, memory: Sequence[tuple[int, int]], beside: int) -> float:
    """`beside` counts the attention workers that take a GPU. Workers are dealt out evenly, in any order."""
    engine, layout = config.engine, config.layout
    row = RowFormat.of(spec, config.model.dtype, config.model.frame_dtype == "fp8")
    size = min(min(free, int(total * engine.gpu_memory_utilization)) for free, total in memory)
    size -= beside * engine.ranks // len(memory) * attention_bytes(spec, row, engine, config.model.max_model_len)
    if experts_that_fit(spec, row, size, layout.attention, moving=False) == spec.experts:
        return 1.0
    return experts_that_fit(spec, row, size, layout.attention, layout.enable_eplb) / spec.experts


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
        held = converted(spec, config.model.quantization).as_held(fp8)
        if (share := _share_that_fits(config, held, memory, beside)) == 1:
            return layout
        why = "as no more fit beside the KV pool; --ffn-gpu-share changes that"
    layout = replace(layout, ffn_gpu_share=share)
    count = gpu_experts(spec, share) if layout.beside_cpu else int(share) * spec.experts
    log.info("%d of each layer's %d experts go on the GPU and the rest on the CPU, %s", count, spec.experts, why)
    return layout
