"""The split meshes that a search considers."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from afmesh.planner.config import MAX_GPUS, PlanConfig, PlanError
from afmesh.planner.deployment.memory import gpu_room, layout_of, model_bytes, split_memory
from afmesh.planner.deployment.shapes import BesideCpu, Split, group_sizes
from afmesh.planner.deployment.traffic import with_budgets
from afmesh.planner.hardware.cluster import Cluster
from afmesh.planner.simulation.mesh import MAX_STEP_FRAMES, step_frames
from afmesh.planner.workload import Workload
from afmesh.runtime.config import LayoutConfig
from afmesh.spec.placement import gpu_experts
from afmesh.spec.shards import check_layout, layout_limits
from afmesh.spec.sharing import STREAMED_TOKENS

_MAX_SHARDS = 64  # in a layer
_TP = (1, 2, 3, 4, 6, 8, 12, 16)
_MICROBATCHES = (1, 2, 3, 4)
_HEADROOM = 1.5  # the default --gpus have this many times the memory that the model needs


def gpus_for(work: Workload, cluster: Cluster, config: PlanConfig, calibrated_gpus: int | None) -> int:
    """How many GPUs to plan for. `calibrated_gpus` are those of a calibrated machine."""
    if config.cpu_is_asked_for:
        return 1
    sizes, given = config.ffn_sizes, config.gpus or calibrated_gpus
    ffn = Split(0, 0, *sizes).ffn_workers if sizes else 0
    if config.attention and (ffn or config.colocated):
        if (workers := config.attention + ffn) > MAX_GPUS:
            raise PlanError(f"that layout has {workers} workers, and a plan covers up to {MAX_GPUS}")
        if config.colocated and (given or workers) < workers:
            raise PlanError("a plan gives each colocated worker a GPU of its own: lower --attention, or raise --gpus")
        return min(given or workers, workers)
    if given:
        return given
    gpus, device = cluster.attention.per_host, cluster.ffn
    least = max(_HEADROOM * model_bytes(work, device) / device.memory_bytes, (config.attention or ffn or 1) + 1)
    while gpus < min(least, MAX_GPUS):
        gpus *= 2
    return min(gpus, MAX_GPUS)


def split_shapes(work: Workload, cluster: Cluster, config: PlanConfig, gpus: int) -> list[Split]:
    beside_cpu = _beside_cpu(work, cluster, config) if gpus == 1 else []
    if config.cpu_is_asked_for:
        return beside_cpu
    if sizes := config.ffn_sizes:
        layout_of(work.spec, *sizes[:3])  # refuses an impossible one
    shapes = [
        replace(layout, microbatches=lanes)
        for size in ([gpus] if config.attention else group_sizes(gpus, cluster.attention))
        if size > 1 or gpus == 1
        for layout in _layouts(work, cluster, config, size, gpus // size)
        for lanes in ([config.microbatches] if config.microbatches else _MICROBATCHES)
    ]
    if shapes and all(shape.shares_gpus for shape in shapes) and (cluster.mixed or gpus > cluster.attention.per_host):
        raise PlanError(f"{gpus} GPUs are too few for that layout, and only GPUs of one host and kind can be shared")
    within = [shape for shape in shapes if step_frames(work, shape) <= MAX_STEP_FRAMES]
    if shapes and not within:
        raise PlanError(
            f"a step of that mesh has {min(step_frames(work, shape) for shape in shapes):,} frames, and the "
            f"simulation covers up to {MAX_STEP_FRAMES:,}: leave --attention out, and several meshes are considered"
        )
    return with_budgets(work, cluster.attention, within) + beside_cpu


def _beside_cpu(work: Workload, cluster: Cluster, config: PlanConfig) -> list[Split]:
    """The layout in which a CPU has experts, if that is asked for or one GPU has no room for them all."""
    spec, share, one_gpu = work.spec, config.ffn_gpu_share, cluster.attention.on_gpu and not cluster.mixed
    if config.cpu_is_asked_for:
        if not one_gpu:
            raise PlanError("--ffn-gpu-share below 1 cannot be combined with --ffn-gpu or the calibration of a CPU")
        check_layout(spec, LayoutConfig(ffn_gpu_share=share))
    elif share or config.several or not one_gpu:
        return []
    room = gpu_room(work, cluster.attention, config)
    if config.cpu_is_asked_for:
        count = gpu_experts(spec, share) if share else 0
    elif (count := room.experts(streams=True)) == spec.experts:
        return []
    streams = room.streams_beside(count)
    return [BesideCpu(gpu_experts=count, streams=streams, least_tokens=streams * STREAMED_TOKENS)]


def _layouts(work: Workload, cluster: Cluster, config: PlanConfig, gpus: int, meshes: int) -> Iterator[Split]:
    def layout(ep: int, tp: int, pp: int, replicas: int) -> Split:
        attention = config.attention or max(gpus - ep * tp * pp * replicas, 1)
        return Split(gpus, attention, ep, tp, pp, replicas, meshes=meshes)

    def weights_fit(shape: Split) -> bool:
        return split_memory(work, cluster, shape)[-1].utilization(0) <= config.utilization

    if config.ffn_sizes:
        if meshes == 1 or not layout(*config.ffn_sizes).shares_gpus:
            yield layout(*config.ffn_sizes)
        return
    max_ep, max_tp, max_pp = layout_limits(work.spec)
    most = max(gpus - (config.attention or 1), 1)
    for ep, tp, replicas in product(range(1, min(max_ep, _MAX_SHARDS) + 1), _TP, _MICROBATCHES):
        if tp > max_tp or ep * tp > _MAX_SHARDS or (stages := most // (ep * tp * replicas)) < 1:
            continue
        if config.attention:
            if ep * tp * stages * replicas == most and stages <= max_pp:
                yield layout(ep, tp, stages, replicas)
        elif ep == 1 or -(-max_ep // ep) < -(-max_ep // (ep - 1)):  # else the largest shard would not shrink
            # Lanes stay within a few layers of each other, so pp adds memory and no speed: take the least that fits.
            options = [layout(ep, tp, pp, replicas) for pp in range(1, min(stages, max_pp) + 1)]
            yield next(filter(weights_fit, options), options[-1])
