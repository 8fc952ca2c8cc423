"""Which shards hold which experts. Equal ranges, hot experts with copies and a GPU beside a CPU are all such tables."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from afmesh.spec.model import ModelSpec
from afmesh.spec.shards import Layout, Shard, share
from afmesh.v1.registry_pb2 import Arrangement, MeshConfig

# Its last two axes are [layers, experts + 1]. The column after the experts stands for the MLP that all tokens use:
# a dense layer's, or the shared expert. It is filled in even where a layer has neither.
Held = NDArray[np.bool_]
COMMON = -1
TURNS = 60  # in which an expert's tokens go round its holders: evenly for up to six


def to_bits(held: Held) -> bytes:
    return np.packbits(held).tobytes()


def from_bits(bits: bytes, spec: ModelSpec, *sets: int) -> Held:
    """Raises ValueError if they are not of that shape."""
    shape = *sets, spec.layers, spec.experts + 1
    if len(bits) != -(-(size := int(np.prod(shape))) // 8):
        raise ValueError(f"{len(bits)} bytes are no table of {' x '.join(map(str, shape))}")
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=size).view(np.bool_).reshape(shape)


def covers(held: Held, needed: Held) -> bool:
    return not (needed & ~held).any()


def holding_of(spec: ModelSpec, shard: Shard) -> Held:
    """Of a shard that has the same experts in all of its layers."""
    held = np.zeros((spec.layers, spec.experts + 1), np.bool_)
    held[np.ix_([layer for layer in shard.layers if spec.is_sparse(layer)], shard.experts)] = True
    held[shard.layers, COMMON] = True
    return held


@dataclass(frozen=True, eq=False)
class Placement:
    spec: ModelSpec
    tp: int
    pp: int
    held: Held  # for each set of experts. All stages and slices of a set follow it
    number: int = 1

    @classmethod
    def of(cls, spec: ModelSpec, ep: int = 1, tp: int = 1, pp: int = 1, gpu_share: float = 0.0) -> "Placement":
        """Equal ranges. With `gpu_share`, the last set is a CPU's: it has what the others leave, and no common MLP."""
        Layout.of(spec, ep, tp, pp)  # refuses an impossible one
        fast, count = (ep - 1, gpu_experts(spec, gpu_share)) if gpu_share else (ep, spec.experts)
        ranges = [*(share(count, fast, rank) for rank in range(fast)), range(count, spec.experts)][:ep]
        held = np.stack([holding_of(spec, Shard.at(spec, 1, 1, 0, experts)) for experts in ranges])
        held[fast:, :, COMMON] = False
        return cls(spec, tp, pp, held)

    @classmethod
    def of_mesh(cls, spec: ModelSpec, config: MeshConfig, given: Arrangement | None = None) -> "Placement":
        """Without an arrangement, the one that a mesh starts with."""
        if given is None or not given.number:
            return cls.of(spec, config.ffn_ep, config.ffn_tp, config.ffn_pp, config.ffn_gpu_share)
        return cls(spec, config.ffn_tp, config.ffn_pp, from_bits(given.table, spec, given.ep), given.number)

    @property
    def ep(self) -> int:
        return len(self.held)

    @cached_property
    def shards(self) -> tuple[Shard, ...]:
        return tuple(map(self.shard, range(self.ep * self.tp * self.pp)))

    def shard(self, index: int) -> Shard:
        """One that lies past the table holds nothing."""
        bare = Shard.at(self.spec, self.tp, self.pp, index, range(0))
        if not len(rows := self.holding(index)[[at for at in bare.layers if self.spec.is_sparse(at)], :COMMON]):
            return bare
        most = np.flatnonzero(rows[rows.sum(1).argmax()]).tolist()
        one_run = most and most[-1] - most[0] < len(most) and (rows == rows[0]).all()
        return Shard.at(self.spec, self.tp, self.pp, index, range(most[0], most[-1] + 1) if one_run else tuple(most))

    def holding(self, index: int) -> Held:
        held, (rank, stage) = np.zeros(self.held.shape[1:], np.bool_), divmod(index // self.tp, self.pp)
        if rank < self.ep:
            layers = share(self.spec.layers, self.pp, stage)
            held[layers] = self.held[rank, layers]
        return held

    def layers_not_on(self, ep: int) -> list[int]:
        """Those that are divided among some other number of sets. A layer's sets are those with its common MLP."""
        on = self.held[:, :, COMMON].sum(0)
        return [layer for layer in range(self.spec.layers) if on[layer] != ep]

    @cached_property
    def holders(self) -> NDArray[np.int16]:
        """[layers, rows, TURNS]: the set that takes a choice, by its expert and its token's turn.

        A dense MLP has row 0. A shared expert has a row for each routed one, after those: it runs where the token's
        first choice does if it can, so that the token visits no further shard.
        """
        layers, experts = self.spec.layers, self.spec.experts
        first = np.argsort(~self.held, axis=0, kind="stable").astype(np.int16).transpose(1, 2, 0)
        counts = np.maximum(self.held.sum(0), 1)[..., None]
        table = np.take_along_axis(first, np.arange(TURNS) % counts, 2)
        own, common = table[:, : max(experts, 1)].copy(), table[:, COMMON:]
        dense = [layer for layer in range(layers) if not self.spec.is_sparse(layer)]
        own[dense, :1] = common[dense]
        if not self.spec.shared_pieces:
            return own
        has_it = self.held[own, np.arange(layers)[:, None, None], COMMON]
        return np.concatenate([own, np.where(has_it, own, common)], 1)


def gpu_experts(spec: ModelSpec, gpu_share: float) -> int:
    """Of each layer. Either side has at least one."""
    return min(max(round(gpu_share * spec.experts), 1), spec.experts - 1)
