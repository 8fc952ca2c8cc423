"""The FFN inside the attention worker: the same engine with no hop, as the baseline for measurements."""

import functools

from torch import Tensor

from afmesh.kernels.rows import routed_buffers
from afmesh.kernels.types import Routed
from afmesh.models.decoder import Pausing
from afmesh.models.ffn import FfnShard
from afmesh.spec.rows import RowFormat
from afmesh.transport.outbound import Position


class LocalRoute:
    """Stands in for a `Route`."""

    calls_cuda = False
    broken = False
    position = Position()

    def __init__(self, shard: FfnShard, row: RowFormat, capacity: int) -> None:
        self._shard = shard
        self._cut = functools.lru_cache(1)(routed_buffers(row, capacity, shard.device).first)

    def begin(self, step: int, context: bytes, replay: bool) -> None:
        """No frame needs a name."""

    def end(self, step: int) -> float:
        return 0.0

    def outbox(self, layer: int, tokens: int) -> Routed:
        return self._cut(tokens)

    def exchange(self, layer: int, routed: Routed, count: Tensor) -> Pausing[Tensor]:
        yield lambda: True  # lets the engine take requests and cancellations between layers
        return self._shard.forward(layer, routed)
