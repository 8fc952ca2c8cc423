"""How many of a model's experts fit on a GPU. `afmesh serve` chooses by this, and the planner predicts with it."""

from bisect import bisect_right

from afmesh.runtime.config import EngineConfig
from afmesh.spec.footprint import attention_footprint, ffn_footprint, moving_bytes
from afmesh.spec.model import ModelSpec
from afmesh.spec.pools import CacheBytes
from afmesh.spec.rows import RowFormat
from afmesh.spec.shards import Shard

USEFUL_TOKENS = 32768  # of KV cache that experts must leave, unless the pool or the context is given


def experts_that_fit(spec: ModelSpec, row: RowFormat, size: int, attention: int, moving: bool) -> int:
    """Of each layer, for one FFN worker in `size` bytes. With `moving`, it has room to exchange them."""

    def needed(count: int) -> int:
        shard = Shard.at(spec, 1, 1, 0, range(count))
        return ffn_footprint(spec, row, shard, attention, 1).total + moving * moving_bytes(spec, shard, row.dtype)

    return bisect_right(range(1, spec.experts + 1), size, key=needed)


def attention_bytes(spec: ModelSpec, row: RowFormat, engine: EngineConfig, max_model_len: int | None) -> int:
    """Of an attention worker on a GPU, with links to two shards and a useful KV pool."""
    cache = CacheBytes.of(spec, row.dtype if engine.kv_cache_dtype == "auto" else engine.kv_cache_dtype)
    pool = engine.kv_cache_memory_bytes or cache.least(max(max_model_len or 0, USEFUL_TOKENS))
    return attention_footprint(spec, row, engine.step_tokens(on_gpu=True), engine.max_num_seqs, 2).total + pool
