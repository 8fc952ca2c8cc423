"""The FFN side of a model: one shard's experts and dense MLPs."""

import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import Routed
from afmesh.models.ffn_layer import FfnLayer, read_stacks, restack
from afmesh.models.ffn_weights import FfnWeights
from afmesh.models.matrices import MatrixReader
from afmesh.models.weights import Weights
from afmesh.spec.model import ModelSpec
from afmesh.spec.placement import COMMON, Held, holding_of
from afmesh.spec.shards import Shard


class FfnShard:
    def __init__(
        self, spec: ModelSpec, shard: Shard, weights: Weights, kernels: Kernels, held: Held | None = None,
        loaded: Callable[[FfnLayer], None] = lambda layer: None,
    ) -> None:  # fmt: skip
        """`held` is its part of a placement. Without one, every layer has the shard's experts."""
        self.spec = spec
        self.shard = shard
        self.kernels = kernels
        self.dtype = weights.dtype
        self.device = weights.device
        self._weights = weights
        self.layers: dict[int, FfnLayer] = {}
        self._counting = threading.Lock()
        self._replaced: list[tuple[int, FfnLayer]] = []  # a device may still be at them
        self._counted = np.zeros((2, spec.layers, spec.experts), np.int64)  # by those that are gone
        held = holding_of(spec, shard) if held is None else held
        for layer in weights.each_layer(shard.layers):
            self.layers[layer] = self.build(layer, held[layer])
            loaded(self.layers[layer])

    def build(self, layer: int, held: Held) -> FfnLayer:
        """The layer with just these experts. Only those that it lacks are read. Any one thread may do this."""
        spec, kernels, before = self.spec, self.kernels, self.layers.get(layer)
        pieces = range(spec.experts, spec.experts + spec.shared_pieces * int(held[COMMON]))
        ids = [*np.flatnonzero(held[:COMMON]).tolist(), *pieces] if spec.is_sparse(layer) else [0] * int(held[COMMON])
        if before is not None and sorted(before.ids) == ids:
            return before
        lacking = [own for own in ids if before is None or own not in before.ids]
        reader = FfnWeights(spec, self.shard, layer, MatrixReader(self._weights, kernels), lacking)
        if not spec.is_sparse(layer):
            return FfnLayer(spec, kernels, self.device, dense=reader.dense(kernels) if ids else None)
        stacks = list(read_stacks(reader, lacking, kernels)) if lacking else []
        if before is not None and lacking != ids:
            stacks = list(restack([*before.stacks, *stacks], ids, kernels))
        return FfnLayer(spec, kernels, self.device, stacks)

    def replace(self, layer: int, built: FfnLayer) -> None:
        """Between two batches. The former one is kept until `free_replaced`."""
        with self._counting:
            self._replaced.append((layer, self.layers[layer]))
            self.layers[layer] = built

    def free_replaced(self) -> None:
        """Once the device has done with them."""
        with self._counting:
            while self._replaced:
                layer, former = self._replaced.pop()
                self._counted[:, layer] += former.usage()

    def forward(self, layer: int, routed: Routed) -> Tensor:
        """Experts are named by their places. In a shard that has them all, those are their ids."""
        return self.layers[layer].forward(routed)

    @property
    def bytes(self) -> int:
        return sum(layer.bytes for layer in self.layers.values())

    def usage(self) -> tuple[NDArray[np.int64], int]:
        """The tokens that each routed expert has got here, [layers, experts], and how often any was read.

        Safe from any thread: it reads the counters on that thread's stream, which nothing blocks.
        """
        with self._counting:
            usage, layers = self._counted.copy(), [*self.layers.items(), *self._replaced]
        for index, layer in layers:
            usage[:, index] += layer.usage()
        return usage[0], int(usage[1].sum())
