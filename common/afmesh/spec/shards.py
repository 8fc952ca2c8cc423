"""Cuts a model's FFN into shards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from afmesh.runtime.config import LayoutConfig
from afmesh.runtime.errors import StartupError
from afmesh.spec.model import ModelSpec
from afmesh.spec.sizes import FP8_BLOCK, GROUPS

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
    experts: Sequence[int]  # a range if every layer has just that run; otherwise those of the layer that has the most
    stage: int
    ep_rank: int
    tp_rank: int
    tp: int
    shared_pieces: int
    group: int = _FINEST  # the columns that share a scale

    @classmethod
    def at(cls, spec: ModelSpec, tp: int, pp: int, index: int, experts: Sequence[int]) -> "Shard":
        """Shards are numbered by set, stage and slice. So none is renumbered when sets come or go."""
        (ep_rank, stage), tp_rank = divmod(index // tp, pp), index % tp
        group = math.lcm(_FINEST, *(own.group for own in spec.quantization.formats if own.group))
        return cls(
            index, share(spec.layers, pp, stage), experts, stage, ep_rank, tp_rank, tp, spec.shared_pieces, group
        )

    @property
    def place(self) -> int:
        """Among the shards of its stage."""
        return self.ep_rank * self.tp + self.tp_rank

    def columns(self, width: int) -> range:
        """This shard's slice of an intermediate dimension."""
        block = _block(width, self.tp, self.group)
        blocks = share(-(-width // block), self.tp, self.tp_rank)
        return range(blocks.start * block, min(blocks.stop * block, width))

    @property
    def holds(self) -> str:
        parts = [f"layers {self.layers[0]}-{self.layers[-1]}"]
        if not isinstance(self.experts, range):
            parts.append(f"up to {len(self.experts)} experts of each" if self.experts else "no experts")
        elif self.experts:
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
        shards = (Shard.at(spec, tp, pp, at, share(spec.experts, ep, at // (tp * pp))) for at in range(ep * tp * pp))
        return cls(ep, tp, pp, tuple(shards))

    def stage(self, layer: int) -> tuple[Shard, ...]:
        """The shards whose replies add up to a layer's output, in the order in which they are added."""
        return tuple(shard for shard in self.shards if layer in shard.layers)


def check_layout(spec: ModelSpec, layout: LayoutConfig) -> None:
    if not spec.experts and (layout.enable_eplb or layout.beside_cpu):
        raise StartupError("this model has no experts, so neither --enable-eplb nor --ffn-gpu-share applies")
    Layout.of(spec, layout.expert_sets, layout.ffn_tp, layout.ffn_pp)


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
