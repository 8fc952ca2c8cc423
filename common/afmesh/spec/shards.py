"""Cuts a model's FFN into shards."""

import math
from dataclasses import dataclass
from itertools import product

from afmesh.runtime.errors import StartupError
from afmesh.spec.model import ModelSpec
from afmesh.spec.sizes import FP8_BLOCK, GROUPS
from afmesh.v1.registry_pb2 import MeshConfig

_FINEST = GROUPS[-1]


def share(total: int, parts: int, index: int) -> range:
    """Part `index` of `total` things. Parts differ in size by at most one."""
    return range(total * index // parts, total * (index + 1) // parts)


def _block(width: int, tp: int, group: int) -> int:
    """Slices fall on the edges of FP8's blocks and of a format's groups; only a width with too few is cut finer."""
    return next((block for block in (math.lcm(FP8_BLOCK, group), group) if width >= block * tp), _FINEST)


@dataclass(frozen=True)
class Shard:
    """A set of experts x a slice of the intermediate dimension x a range of layers."""

    index: int
    layers: range
    experts: range
    ep_rank: int
    tp_rank: int
    tp: int
    shared_pieces: int
    group: int = _FINEST  # the columns that share a scale

    def columns(self, width: int) -> range:
        """This shard's slice of an intermediate dimension."""
        block = _block(width, self.tp, self.group)
        blocks = share(-(-width // block), self.tp, self.tp_rank)
        return range(blocks.start * block, min(blocks.stop * block, width))

    def served_ids(self, sparse: bool) -> range:
        """The ids by which frames name what it holds in a layer.

        Those are its experts and then its copy of the shared expert's pieces, or else its copy of the dense MLP.
        """
        if not sparse:
            return range(self.ep_rank, self.ep_rank + 1)
        first = self.experts.start + self.ep_rank * self.shared_pieces
        return range(first, first + len(self.experts) + self.shared_pieces)

    @property
    def holds(self) -> str:
        parts = [f"layers {self.layers[0]}-{self.layers[-1]}"]
        if self.experts:
            parts.append(f"experts {self.experts[0]}-{self.experts[-1]}")
        if self.tp > 1:
            parts.append(f"slice {self.tp_rank + 1} of {self.tp}")
        return ", ".join(parts)

    def __str__(self) -> str:
        return f"shard {self.index} ({self.holds})"


@dataclass(frozen=True)
class Layout:
    ep: int
    tp: int
    pp: int
    shards: tuple[Shard, ...]

    @classmethod
    def of(cls, spec: ModelSpec, ep: int = 1, tp: int = 1, pp: int = 1) -> "Layout":
        limits = layout_limits(spec)
        if any(size > limit for size, limit in zip((ep, tp, pp), limits, strict=True)):
            raise StartupError(_refusal(spec, (ep, tp, pp), limits))
        group = math.lcm(_FINEST, *(own.group for own in spec.quantization.formats if own.group))
        alike = tp, spec.shared_pieces, group
        shards = (
            Shard(index, share(spec.layers, pp, stage), share(spec.experts, ep, ep_rank), ep_rank, tp_rank, *alike)
            for index, (stage, ep_rank, tp_rank) in enumerate(product(range(pp), range(ep), range(tp)))
        )
        return cls(ep, tp, pp, tuple(shards))

    @classmethod
    def of_mesh(cls, spec: ModelSpec, config: MeshConfig) -> "Layout":
        return cls.of(spec, config.ffn_ep, config.ffn_tp, config.ffn_pp)

    def expert_ids(self) -> list[tuple[int, int]]:
        """For each expert: its id in frames, and that of the first shared piece that lies on the same shard."""
        served = [shard.served_ids(True) for shard in self.shards[: self.ep * self.tp : self.tp]]
        pieces = self.shards[0].shared_pieces
        return [(own, ids.stop - pieces) for ids in served for own in range(ids.start, ids.stop - pieces)]

    def stage(self, layer: int) -> tuple[Shard, ...]:
        """The shards whose replies add up to a layer's output, in the order in which they are added."""
        return tuple(shard for shard in self.shards if layer in shard.layers)


def layout_limits(spec: ModelSpec) -> tuple[int, int, int]:
    """The most ways to divide the FFN: ep, tp and pp."""
    narrowest = min(spec.ffn_width(layer) for layer in range(spec.layers))
    return max(spec.experts, 1), -(-narrowest // _FINEST), spec.layers


def _refusal(spec: ModelSpec, asked: tuple[int, int, int], limits: tuple[int, int, int]) -> str:
    def flags(sizes: tuple[int, ...]) -> str:
        return "--ffn-ep {} --ffn-tp {} --ffn-pp {}".format(*sizes)

    workers = asked[0] * asked[1] * asked[2]
    ep_limit, tp_limit, pp_limit = limits
    same_size = [
        (ep, workers // (ep * pp), pp)
        for pp in range(1, pp_limit + 1)
        for ep in range(ep_limit, 0, -1)
        if workers % (ep * pp) == 0 and workers // (ep * pp) <= tp_limit
    ]
    message = (
        f"{flags(asked)} is impossible for a model with {spec.experts or 'no'} experts and {spec.layers} layers. "
        f"Any layout works up to {flags(limits)}."
    )
    if same_size:
        message += f" With the same {workers} shards: {'; '.join(map(flags, same_size[:4]))}."
    return message
