"""The shape of a split mesh, where its workers lie, and what is predicted of a deployment."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from afmesh.planner.hardware.cluster import Cluster, Device
from afmesh.runtime.hardware import cpu_threads, divide_cores
from afmesh.spec.shards import share

Resource = Literal["attention", "ffn", "network", "host"]
Limit = Literal["attention", "ffn", "network", "host", "round_trip", "kv_memory", "microbatch_size"]
FfnLimit = Literal["cpu_bandwidth", "cpu_arithmetic", "gpu"]

LARGEST_MESH = 128  # the most GPUs in one mesh that a search considers


class Place(NamedTuple):
    host: int
    gpu: int  # numbered across the mesh


@dataclass(frozen=True)
class Split:
    gpus: int  # of one mesh. With fewer than workers, they share those of one host
    attention: int
    ep: int = 1
    tp: int = 1
    pp: int = 1
    replicas: int = 1
    microbatches: int = 1
    meshes: int = 1  # that run side by side, and have nothing in common
    least_tokens: int = 0  # of --max-num-batched-tokens

    @property
    def ffn_workers(self) -> int:
        return self.ep * self.tp * self.pp * self.replicas

    @property
    def runs_in_afmesh(self) -> bool:
        return True

    @property
    def shares_gpus(self) -> bool:
        return self.gpus < self.attention + self.ffn_workers

    def hosts(self, cluster: Cluster) -> list[tuple[int, int]]:
        """Each host's attention and FFN workers. Hosts have some of both, so that more links take the shortcut."""
        if self.shares_gpus:
            return [(self.attention, self.ffn_workers)]
        if cluster.mixed:
            attention = spread(self.attention, -(-self.attention // cluster.attention.per_host))
            ffn = spread(self.ffn_workers, -(-self.ffn_workers // cluster.ffn.per_host))
            return [(count, 0) for count in attention] + [(0, count) for count in ffn]
        count = -(-self.gpus // cluster.attention.per_host)
        both = zip(spread(self.gpus, count), spread(self.ffn_workers, count), strict=True)
        return [(gpus - ffn, ffn) for gpus, ffn in both]

    def cpu_slowdowns(self, cores: int) -> dict[str, float]:
        """For each role: how many times slower a worker computes on its share of a CPU than on all `cores`."""
        if not (cores and self.shares_gpus):
            return {}
        mesh = cores, self.attention, self.ffn_workers, self.microbatches
        workers = {"attention": self.attention, "ffn": self.ffn_workers}
        # Workers that outnumber their side's cores still have a thread each, which gets a part of a core.
        sides = zip(workers.items(), divide_cores(*mesh), cpu_threads(*mesh), strict=True)
        return {role: cores / min(threads, side_cores / count) for (role, count), side_cores, threads in sides}

    def places(self, cluster: Cluster) -> tuple[list[Place], list[Place]]:
        """Of the attention workers, and of the FFN workers."""
        hosts = [host for side in (0, 1) for host, own in enumerate(self.hosts(cluster)) for _ in range(own[side])]
        places = [Place(host, index % self.gpus) for index, host in enumerate(hosts)]
        return places[: self.attention], places[self.attention :]


@dataclass(frozen=True)
class BesideCpu(Split):
    """One GPU has attention and some of each layer's experts, and its host's CPU has the rest."""

    gpus: int = 1
    attention: int = 1
    gpu_experts: int = 0  # with none, the CPU has the whole FFN
    streams: bool = False  # whether the CPU's large batches go through the GPU

    def gpu_share(self, experts: int) -> float:
        """`--ffn-gpu-share`, with enough digits to name that count."""
        return round(self.gpu_experts / max(experts, 1), 4)


def group_sizes(gpus: int, device: Device) -> list[int]:
    """How many of the GPUs may serve together: whole hosts that divide them, or all. Of very many, some may idle."""
    per_host = device.per_host
    if gpus > LARGEST_MESH:
        sizes = {device.per_domain, *(per_host * hosts for hosts in (1, 2, 3, 4, 6, 8, 12, 16))}
        return sorted(size for size in sizes if size <= LARGEST_MESH)
    return [*(size for size in range(per_host, gpus, per_host) if not gpus % size), gpus]


def spread(total: int, parts: int) -> list[int]:
    """The sizes of nearly equal parts, the largest first."""
    return sorted((len(share(total, parts, index)) for index in range(parts)), reverse=True)


@dataclass(frozen=True)
class Colocated:
    """Every GPU runs both attention and the FFN."""

    gpus: int  # that hold one copy of the model together. afmesh itself runs only copies of one
    copies: int
    parallel: Literal["none", "tensor", "expert"] = "none"
    microbatches: int = 1
    on_ffn_gpus: bool = False
    least_tokens: int = 0  # of --max-num-batched-tokens

    @property
    def attention(self) -> int:
        """How many batches of sequences a copy has."""
        return self.gpus if self.parallel == "expert" else 1

    @property
    def runs_in_afmesh(self) -> bool:
        return self.gpus == 1

    @property
    def slices(self) -> int:
        return self.gpus if self.parallel == "tensor" else 1


Shape = Split | Colocated


class SteadyState(NamedTuple):
    """How a deployment runs with a given number of sequences."""

    step: float  # seconds from one of a sequence's tokens to the next
    busy: dict[Resource, float]  # the share of the time in which the busiest of each kind is in use
    frames_per_batch: float = 1.0
    ffn_limit: FfnLimit | None = None  # of a GPU beside a CPU: what the slower shard waits for
    prefill: tuple[float, float] = (0.0, 0.0)  # the parts of attention's and the FFN's `busy` that go to prompts
    first_token: float | None = None  # seconds from a request's arrival
    duty: float = 1.0  # a sequence's tokens for each `step` of the time that it holds its place


@dataclass(frozen=True)
class Prediction:
    shape: Shape
    sequences: int  # of each attention worker
    steady: SteadyState
    limit: Limit
    gpus: int  # in all, idle ones too
    dollars_per_hour: float | None

    @property
    def copies(self) -> int:
        return self.shape.meshes if isinstance(self.shape, Split) else self.shape.copies

    @property
    def places(self) -> int:
        return self.copies * self.shape.attention * self.sequences

    @property
    def tokens_per_s(self) -> float:
        return self.places * self.steady.duty / self.steady.step

    @property
    def tokens_per_s_per_gpu(self) -> float:
        return self.tokens_per_s / self.gpus

    @property
    def dollars_per_million_tokens(self) -> float | None:
        return self.dollars_per_hour and self.dollars_per_hour / 3600 / self.tokens_per_s * 1e6
