"""The mesh's sizes and placement, and the steps by which they change. Decisions only: no clock and no network.

Nothing here has to be right for the answers to be: a link carries only what its FFN worker has promised to hold.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from afmesh.membership.holders import kept_shards
from afmesh.membership.settling import layers_left, obstacle
from afmesh.membership.sizes import sizes_of
from afmesh.registry.balancing import spare_experts
from afmesh.registry.resizing import resized, toward
from afmesh.spec.model import ModelSpec
from afmesh.spec.placement import Held, Placement, covers, from_bits, to_bits
from afmesh.spec.shards import layout_limits
from afmesh.v1.registry_pb2 import Arrangement, Member, MeshConfig, Sizes


class Arranger:
    arrangement: Arrangement  # another object whenever it changes

    def __init__(self, config: MeshConfig, spec: ModelSpec, copies: int | None = None, launched: bool = False) -> None:
        """Keeps `config` at the sizes that are wanted. `copies` are those of a layer; None is one for each set.

        `launched`: `afmesh serve` starts processes by the sizes, and remembers them. So no member may bring any.
        """
        self._config = config
        self._copies = copies
        self._launched = launched
        self._flags = sizes_of(config)
        self._balanced: Held | None = None  # what the load calls for, until the table is that
        self.placement = Placement.of_mesh(spec, config)
        self._proven = self.placement.held  # the last table that every worker took up
        self._publish(self._proven, self._flags, 1)

    @property
    def copies(self) -> int:
        if self._config.ffn_gpu_share or self._config.ffn_ep == 1:
            return 0
        return self._config.ffn_ep if self._copies is None else self._copies

    @property
    def layers_left(self) -> int:
        return layers_left(self._config, self.placement)

    @property
    def moving(self) -> bool:
        return self._balanced is not None or self.layers_left > 0 or self._proven is not self.placement.held

    def _publish(self, held: Held, wanted: Sizes, number: int) -> None:
        config = self._config
        config.attention, config.ffn_ep, config.ffn_replicas = wanted.attention, wanted.ffn_ep, wanted.ffn_replicas
        if config.HasField("spare_experts"):
            config.spare_experts = spare_experts(self.copies, config.ffn_ep)
        self.placement = replace(self.placement, held=held, number=number)
        self.arrangement = Arrangement(
            number=number, ep=len(held), table=to_bits(held), wanted=wanted, flags=self._flags
        )
        if self._proven is not held:
            self.arrangement.proven_ep, self.arrangement.proven_table = len(self._proven), to_bits(self._proven)

    def _next(self, held: Held, wanted: Sizes | None = None) -> None:
        self._publish(held, wanted or self.arrangement.wanted, self.arrangement.number + 1)

    def _table(self, bits: bytes, ep: int) -> Held:
        spec = self.placement.spec
        held = from_bits(bits, spec, ep)
        if not 0 < ep <= layout_limits(spec)[0] or not covers(np.logical_or.reduce(held), Placement.of(spec).held[0]):
            raise ValueError("it leaves experts without a holder, or has more sets than experts")
        return held

    def recall(self, brought: Arrangement) -> None:
        """Takes up what a member knows from an earlier registry, unless that is older.

        Raises ValueError if it is not of this model.
        """
        if brought == self.arrangement or brought.number < self.arrangement.number:
            return
        held = self._table(brought.table, brought.ep)
        proven = self._table(brought.proven_table, brought.proven_ep) if brought.proven_ep else held
        wanted = brought.wanted if brought.flags == self._flags and not self._launched else self.arrangement.wanted
        if not (
            wanted.attention and wanted.ffn_replicas and 0 < wanted.ffn_ep <= layout_limits(self.placement.spec)[0]
        ):
            raise ValueError("its sizes are impossible")
        # A number never names two things.
        as_it_was = (wanted, self._flags) == (
            brought.wanted,
            brought.flags,
        ) and brought.number > self.arrangement.number
        self._balanced, self._proven = None, proven
        self._publish(held, wanted, brought.number + (not as_it_was))

    def resize(self, wanted: Sizes) -> None:
        """A step that is under way is taken back first, since it may be one that cannot be finished."""
        if wanted.ffn_ep != self._config.ffn_ep:
            self._balanced = None
            self._next(self._proven, wanted)
        elif wanted != self.arrangement.wanted:
            self._next(self.placement.held, wanted)

    def rebalance(self, held: Held) -> None:
        self._balanced = held

    def advance(self, members: Sequence[Member]) -> bool:
        """Takes the next step if the last is complete. Returns whether the arrangement has changed."""
        if not self.moving:
            return False
        config, placement, ffn = self._config, self.placement, [own for own in members if own.role == "ffn"]
        if {*range(kept_shards(config), len(placement.shards))} - {own.shard for own in ffn}:
            # A shard that was to go has lost its worker, and gets no other. Streams wait until all of it has moved.
            self._next(resized(placement, config.ffn_ep)[: config.ffn_ep])
            return True
        resizing = self.layers_left or layers_left(config, replace(placement, held=self._proven))
        if not resizing and any(own.trouble for own in ffn):
            self._balanced = None  # the load can do without it
            if undone := self._proven is not placement.held:
                self._next(self._proven)
            return undone
        if obstacle(members, config, placement):
            return False
        self._proven = held = placement.held
        goal = resized(placement, config.ffn_ep) if self.layers_left else self._balanced
        if goal is None or np.array_equal(goal, held):
            self._balanced = None
            return False
        self._next(toward(held, goal))
        return True
