"""How full each device of a deployment is, by the footprints that the workers declare when they start."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from afmesh.planner.config import PlanConfig
from afmesh.planner.deployment.shapes import BesideCpu, Colocated, Shape, Split
from afmesh.planner.deployment.traffic import step_tokens
from afmesh.planner.hardware.cluster import Cluster, Device
from afmesh.planner.hardware.cpu import cpu_value_bytes
from afmesh.planner.workload import Workload
from afmesh.runtime.config import EngineConfig
from afmesh.spec.footprint import (
    attention_footprint,
    colocated_footprint,
    ffn_footprint,
    shard_bytes,
    streaming_footprint,
)
from afmesh.spec.model import ModelSpec, value_bytes
from afmesh.spec.shards import Layout, Shard
from afmesh.spec.sharing import STREAMED_TOKENS, Room, attention_bytes

_DEFAULTS = EngineConfig()


class DeviceMemory(NamedTuple):
    """The memory of the fullest device of one kind, by the sequences that each attention worker runs."""

    device: Device
    declared: Callable[[int], int]  # bytes besides the KV cache
    kv_bytes: Callable[[int], int]  # zero where no attention worker runs

    def utilization(self, sequences: int) -> float:
        return (self.declared(sequences) + self.kv_bytes(sequences)) / self.device.memory_bytes


@functools.lru_cache(maxsize=64)
def layout_of(spec: ModelSpec, ep: int, tp: int, pp: int) -> Layout:
    return Layout.of(spec, ep, tp, pp)


@functools.lru_cache(maxsize=4096)
def _largest_shard(spec: ModelSpec, ep: int, tp: int, pp: int) -> Shard:
    shards = (shard for shard in layout_of(spec, ep, tp, pp).shards if shard.ep_rank == ep - 1)  # has the most experts
    return max(shards, key=lambda shard: shard_bytes(spec, shard, spec.checkpoint_dtype))


def pool_bytes(work: Workload, device: Device, shape: Shape, sequences: int) -> int:
    """Sequences have the mean length together, but one alone must fit to its end."""
    together = work.cache.needed(sequences, step_tokens(work, device, shape, sequences), work.context)
    return max(together, work.cache.least(work.longest)) if sequences else together


def split_memory(work: Workload, cluster: Cluster, shape: Split) -> list[DeviceMemory]:
    device, shards = cluster.attention, shape.ep * shape.tp * shape.pp
    spec, shard = work.as_held(device.has_fp8), _largest_shard(work.spec, shape.ep, shape.tp, shape.pp)

    @functools.cache
    def ffn_worker(tokens: int) -> int:
        held = work.as_held(cluster.ffn.has_fp8)
        return ffn_footprint(held, work.row, shard, shape.attention, shape.replicas, tokens).total

    def shared_by(attention_workers: int, ffn_workers: int) -> DeviceMemory:
        def declared(sequences: int) -> int:
            tokens = step_tokens(work, device, shape, sequences)
            own = attention_workers and attention_footprint(spec, work.row, tokens, sequences, shards).total
            return attention_workers * own + ffn_workers * ffn_worker(tokens)

        def kv_bytes(sequences: int) -> int:
            return attention_workers * pool_bytes(work, device, shape, sequences)

        return DeviceMemory(device if attention_workers else cluster.ffn, declared, kv_bytes)

    if not shape.shares_gpus:
        return [shared_by(1, 0), shared_by(0, 1)]
    attention_on, ffn_on = (Counter(place.gpu for place in side) for side in shape.places(cluster))
    return [shared_by(attention_on[gpu], ffn_on[gpu]) for gpu in range(shape.gpus)]


def _shard_with(spec: ModelSpec, experts: int) -> Shard:
    return Shard.at(spec, 1, 1, 0, range(experts))


def gpu_room(work: Workload, device: Device, config: PlanConfig) -> Room:
    """As much as `afmesh serve` would find, or less if the sequences that are asked for need a larger pool."""
    spec, sequences = work.as_held(device.has_fp8), config.max_num_seqs or 1

    def attention(shape: BesideCpu) -> int:
        engine = EngineConfig(
            max_num_seqs=config.max_num_seqs or _DEFAULTS.max_num_seqs,
            max_num_batched_tokens=step_tokens(work, device, shape, sequences),
            kv_cache_dtype=config.kv_cache_dtype,
        )
        engines = engine, replace(engine, kv_cache_memory_bytes=pool_bytes(work, device, shape, sequences))
        return max(attention_bytes(spec, work.row, own, None) for own in engines)

    usual, longer = attention(BesideCpu()), attention(BesideCpu(least_tokens=STREAMED_TOKENS))
    return Room(spec, work.row, int(device.memory_bytes * config.utilization) - usual, longer_steps=longer - usual)


def beside_cpu_memory(work: Workload, device: Device, shape: BesideCpu) -> list[DeviceMemory]:
    """Of the GPU. The host's memory is not known, so it is only reported."""
    spec, count = work.as_held(device.has_fp8), shape.gpu_experts
    ffn = count and ffn_footprint(spec, work.row, _shard_with(spec, count), 1, 1).total
    ffn += shape.streams * streaming_footprint(spec, work.row).total

    def declared(sequences: int) -> int:
        tokens = step_tokens(work, device, shape, sequences)
        return attention_footprint(spec, work.row, tokens, sequences, 1 + bool(count)).total + ffn

    return [DeviceMemory(device, declared, lambda sequences: pool_bytes(work, device, shape, sequences))]


def host_memory_bytes(work: Workload, shape: BesideCpu) -> int:
    """Of the CPU's FFN worker. A shard on the GPU relieves it of the dense MLPs and the shared experts."""
    spec = work.as_held(has_fp8=False)
    own, footprint = spec.usual_formats.experts, ffn_footprint(spec, work.row, _shard_with(spec, 0), 1, 1)
    common = footprint.weights
    experts = shard_bytes(spec, _shard_with(spec, spec.experts - shape.gpu_experts), work.dtype) - common
    experts = int(experts * cpu_value_bytes(own, work.dtype) / value_bytes(own, work.dtype))
    return footprint.total - bool(shape.gpu_experts) * common + experts


def colocated_memory(work: Workload, device: Device, shape: Colocated) -> list[DeviceMemory]:
    spec, shard = work.as_held(device.has_fp8), _largest_shard(work.spec, shape.attention, shape.slices, 1)

    def declared(sequences: int) -> int:
        return colocated_footprint(
            spec, work.dtype, step_tokens(work, device, shape, sequences), sequences, shard
        ).total

    ways = work.cache_ways(shape.slices)
    return [DeviceMemory(device, declared, lambda count: int(pool_bytes(work, device, shape, count) / ways))]


def model_bytes(work: Workload, device: Device) -> int:
    return colocated_memory(work, device, Colocated(1, 1))[0].declared(0)
