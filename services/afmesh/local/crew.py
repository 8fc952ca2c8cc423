"""The workers that `afmesh serve` runs for a layout, and which of them to stop when that shrinks. Decisions only."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from afmesh.local.config import ServeConfig
from afmesh.membership.holders import surplus
from afmesh.membership.settling import behind
from afmesh.membership.sizes import as_flags, sizes_of
from afmesh.runtime import hardware
from afmesh.runtime.config import LayoutConfig
from afmesh.runtime.hardware import Gpu
from afmesh.spec.placement import Placement
from afmesh.v1.registry_pb2 import MeshConfig, MeshView

_MANY_CORES = 12  # of which one thread more adds less than its being preempted costs


class Hand(NamedTuple):
    """One worker."""

    on_gpu: bool
    shard: int | None = None  # if it has to be told
    threads: int = 0  # on a CPU
    streams: bool = False  # from there through a GPU

    @property
    def flags(self) -> list[str]:
        shard = ["--shard", str(self.shard)] * (self.shard is not None)
        return ["--device", "cuda" if self.on_gpu else "cpu", *shard, *["--stream-experts"] * self.streams]


def layout_of(config: MeshConfig, before: LayoutConfig) -> LayoutConfig:
    flags = as_flags(sizes_of(config), config)
    return replace(before, attention=flags.attention, ffn_ep=flags.ffn_ep, ffn_replicas=flags.ffn_replicas)


@dataclass(frozen=True)
class Crew:
    config: ServeConfig
    attention_gpus: Sequence[Gpu]
    ffn_gpus: Sequence[Gpu]
    streamers: int = 0  # of the FFN workers on the CPU. The KV pools leave no room for later ones

    def _placed(self, role: str) -> list[Hand]:
        layout = self.config.layout
        if role == "attention":
            return [Hand(bool(self.attention_gpus))] * layout.attention
        each = 0 if layout.colocated else layout.ffn_tp * layout.ffn_pp
        shards = [*range(layout.expert_sets * each)] * layout.ffn_replicas
        if layout.beside_cpu:
            return [Hand(shard < layout.ffn_ep * each, shard) for shard in shards]
        return [Hand(bool(self.ffn_gpus))] * len(shards)

    def _processes(self, on_gpu: bool) -> tuple[int, int]:
        attention, ffn = (sum(hand.on_gpu == on_gpu for hand in self._placed(role)) for role in ("attention", "ffn"))
        return attention * self.config.engine.ranks, ffn

    @property
    def gpu_processes(self) -> int:
        return sum(self._processes(on_gpu=True))

    @property
    def shares_gpus(self) -> bool:
        return self.gpu_processes > len(self.attention_gpus or self.ffn_gpus)

    def hands(self, role: str) -> list[Hand]:
        engine = self.config.engine
        # Each GPU worker spins on a core, and the router needs one. A preempted compute thread stalls its whole pool.
        cores = hardware.usable_cores() - (self.gpu_processes + 1 if self.gpu_processes else 0)
        cores -= bool(self.gpu_processes) and cores >= _MANY_CORES  # a CPU worker's loop spins beside them
        cores -= self.config.layout.attention if engine.engine == "vllm" else 0  # its scheduler spins too
        microbatches = max(engine.microbatches or 1, engine.pipeline_parallel_size)
        threads = hardware.cpu_threads(cores, *self._processes(on_gpu=False), microbatches)[role == "ffn"]
        hands = [hand._replace(threads=threads) for hand in self._placed(role)]
        streaming = [at for at, hand in enumerate(hands) if role == "ffn" and not hand.on_gpu][: self.streamers]
        return [hand._replace(streams=at in streaming) for at, hand in enumerate(hands)]

    def to_stop(self, role: str, pids: Sequence[int], view: MeshView, placement: Placement) -> list[int]:
        """Of a role's processes, oldest first: those that the layout has no place for and the mesh can do without."""
        if (excess := len(pids) - len(self._placed(role))) <= 0:
            return []
        own = [member for member in view.members if member.role == role and member.pid in pids]
        if role == "attention":
            ready = {member.pid for member in own if member.state == "ready"}
            return sorted(pids, key=lambda pid: pid not in ready)[-excess:]
        if behind(view.members, placement, "attention"):  # which may still send to a shard that is gone
            return []
        return [member.pid for member in surplus(own, view.config, len(placement.shards))][:excess]
