"""How many of a model's experts fit on a GPU. `afmesh serve` chooses by this, and the planner predicts with it."""

from bisect import bisect_right
from typing import NamedTuple

from afmesh.runtime.config import EngineConfig
from afmesh.spec.footprint import attention_footprint, ffn_footprint, moving_bytes, streaming_footprint
from afmesh.spec.model import ModelSpec
from afmesh.spec.pools import CacheBytes
from afmesh.spec.rows import RowFormat
from afmesh.spec.shards import Shard

USEFUL_TOKENS = 32768  # of KV cache that experts must leave, unless the pool or the context is given
STREAMED_TOKENS = 4096  # in a step, by default, where each chunk of a prompt takes the experts over the bus


class Room(NamedTuple):
    """The bytes that attention workers leave on a GPU, for an FFN worker that so many of them feed."""

    spec: ModelSpec
    row: RowFormat
    size: int
    attention: int = 1
    moving: bool = False  # whether experts change places
    longer_steps: int = 0  # the bytes that attention workers take besides, if experts stream

    def _needed(self, experts: int) -> int:
        spec, row, shard = self.spec, self.row, Shard.at(self.spec, 1, 1, 0, range(experts))
        own = ffn_footprint(spec, row, shard, self.attention, 1).total + self.moving * moving_bytes(
            spec, shard, row.dtype
        )
        return own if experts else 0

    def _to_stream(self, workers: int) -> int:
        return self.longer_steps + workers * streaming_footprint(self.spec, self.row).total

    @property
    def can_stream(self) -> bool:
        """A CPU keeps plain float16 in another library's form."""
        return self.row.dtype != "float16" or self.spec.quantization.has_packed

    def streams_beside(self, experts: int, workers: int = 1) -> bool:
        """Whether so many CPU workers can stream through it, while it holds these of each layer's experts."""
        return self.can_stream and self._needed(experts) + self._to_stream(workers) <= self.size

    def experts(self, streams: bool) -> int:
        """Of each layer. Unless all fit, the room to stream the others comes first."""
        if self._replace(moving=False)._needed(count := self.spec.experts) <= self.size:
            return count
        kept = streams and self.streams_beside(0) and self._to_stream(1)
        return bisect_right(range(1, count), self.size - kept, key=self._needed)


def attention_bytes(spec: ModelSpec, row: RowFormat, engine: EngineConfig, max_model_len: int | None) -> int:
    """Of an attention worker on a GPU, with links to two shards and a useful KV pool."""
    cache = CacheBytes.of(spec, row.dtype if engine.kv_cache_dtype == "auto" else engine.kv_cache_dtype)
    pool = engine.kv_cache_memory_bytes or cache.least(max(max_model_len or 0, USEFUL_TOKENS))
    return attention_footprint(spec, row, engine.step_tokens(on_gpu=True), engine.max_num_seqs, 2).total + pool
