"""The mesh's sizes and placement, and the steps by which they change. Decisions only: no clock and no network.

Nothing here has to be right for the answers to be: a link carries only what its FFN worker has promised to hold.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from afmesh.membership.settling import layers_left, obstacle
from afmesh.registry.balancing import spare_experts
from afmesh.registry.resizing import resized, toward
from afmesh.spec.model import ModelSpec
from afmesh.spec.placement import Held, Placement, to_bits
from afmesh.v1.registry_pb2 import Arrangement, Member, MeshConfig, Sizes


def sizes_of(config: MeshConfig) -> Sizes:
    return Sizes(attention=config.attention, ffn_ep=config.ffn_ep, ffn_replicas=config.ffn_replicas)


class Arranger:
    arrangement: Arrangement  # another object whenever it changes

    def __init__(self, config: MeshConfig, spec: ModelSpec, copies: int | None = None) -> None:
        """Keeps `config` at the sizes that are wanted. `copies` are those of a layer; None is one for each set."""
        self._config = config
        self._copies = copies
        self._flags = sizes_of(config)
        self._balanced: Held | None = None  # what the load calls for, until the table is that
        self.placement = self._proven = Placement.of_mesh(spec, config)  # the latter is the last that all took up
        self._publish(self.placement.held, self._flags, 1)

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
        return self._balanced is not None or self.layers_left > 0 or self._proven.held is not self.placement.held

    def _publish(self, held: Held, wanted: Sizes, number: int) -> None:
        config = self._config
        config.attention, config.ffn_ep, config.ffn_replicas = wanted.attention, wanted.ffn_ep, wanted.ffn_replicas
        if config.HasField("spare_experts"):
            config.spare_experts = spare_experts(self.copies, config.ffn_ep)
        self.placement = replace(self.placement, held=held, number=number)
        self.arrangement = Arrangement(
            number=number, ep=len(held), table=to_bits(held), wanted=wanted, flags=self._flags
        )

    def _next(self, held: Held, wanted: Sizes | None = None) -> None:
        self._publish(held, wanted or self.arrangement.wanted, self.arrangement.number + 1)

    def recall(self, brought: Arrangement) -> None:
        """Takes up what a member knows from an earlier registry, unless that is older.

        Raises ValueError if it is not of this model.
        """
        if brought == self.arrangement or brought.number < self.arrangement.number:
            return
        held = Placement.of_mesh(self.placement.spec, self._config, brought).held
        same_flags = brought.flags == self._flags
        fresh = same_flags and brought.number > self.arrangement.number  # otherwise that number names two things
        number = brought.number + (not fresh)
        self._publish(held, brought.wanted if same_flags else self._flags, number)
        self._balanced, self._proven = None, self.placement

    def resize(self, wanted: Sizes) -> None:
        """A step that is under way is taken back first, since it may be one that cannot be finished."""
        if wanted.ffn_ep != self._config.ffn_ep:
            self._balanced = None
            self._next(self._proven.held, wanted)
        elif wanted != self.arrangement.wanted:
            self._next(self.placement.held, wanted)

    def rebalance(self, held: Held) -> None:
        self._balanced = held

    def advance(self, members: Sequence[Member]) -> bool:
        """Takes the next step if the last is complete. Returns whether the arrangement has changed."""
        if not self.moving:
            return False
        if not self.layers_left and self.placement.ep == self._proven.ep and any(own.trouble for own in members):
            self._balanced = None  # the load can do without it
            if undone := self._proven.held is not self.placement.held:
                self._next(self._proven.held)
            return undone
        if obstacle(members, self._config, self.placement):
            return False
        self._proven, held = self.placement, self.placement.held
        goal = resized(self.placement, self._config.ffn_ep) if self.layers_left else self._balanced
        if goal is None or np.array_equal(goal, held):
            self._balanced = None
            return False
        self._next(toward(held, goal))
        return True
