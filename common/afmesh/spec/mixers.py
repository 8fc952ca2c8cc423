"""What mixes a layer's tokens. Each kind declares its tensors, the cache that it needs, and its work on a token."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from afmesh.spec.rope import Rope

Shape = tuple[int, ...]


class Paged(NamedTuple):
    """A cache with an entry for each token."""

    kinds: int  # keys and values, or one vector that serves as both
    heads: int
    width: int
    window: int = 0  # if set, only so many of the latest tokens are kept

    @property
    def values(self) -> int:
        return self.kinds * self.heads * self.width


class Recurrent(NamedTuple):
    """A cache with one float32 state for each sequence."""

    shape: Shape

    @property
    def bytes(self) -> int:
        return 4 * math.prod(self.shape)


@dataclass(frozen=True, kw_only=True)
class Mixer(ABC):
    block: ClassVar[str] = "self_attn"  # where a layer keeps its tensors
    heads: int

    @abstractmethod
    def tensors(self, hidden: int) -> dict[str, Shape]:
        """By their names within the block."""

    @property
    @abstractmethod
    def caches(self) -> tuple[Paged | Recurrent, ...]: ...

    @property
    @abstractmethod
    def activations(self) -> int:
        """The values that its projections make of a token."""

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return ()

    @property
    def cache_heads(self) -> int:
        """The most ways in which tensor parallelism divides its cache. Beyond that, the cache is copied."""
        return cache.heads if isinstance(cache := self.caches[0], Paged) else self.heads

    @abstractmethod
    def traffic(self, context: int, value_bytes: int) -> int:
        """The bytes of cache that one new token moves."""

    @abstractmethod
    def flops(self, context: int) -> int:
        """One new token's work on the cache."""

    def expands(self, new: int, length: int) -> bool:
        """Whether, for a chunk of so many tokens that ends a context of that length, it leaves its usual form."""
        return False

    def parameters(self, hidden: int) -> int:
        """Of its matrices."""
        return sum(math.prod(shape) for shape in self.tensors(hidden).values() if len(shape) == 2)


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    """What the kinds of attention share."""

    rope: Rope
    scale: float
    query_rank: int = 0  # if set, queries pass through this width and a norm
    query_names: tuple[str, str, str] = ("q_a_proj", "q_a_layernorm", "q_b_proj")  # down, that norm, and up

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    def _queries(self, hidden: int, width: int) -> dict[str, Shape]:
        if not (rank := self.query_rank):
            return {"q_proj.weight": (width, hidden)}
        shapes = (rank, hidden), (rank,), (width, rank)
        return {f"{name}.weight": shape for name, shape in zip(self.query_names, shapes, strict=True)}


@dataclass(frozen=True, kw_only=True)
class GroupedQuery(Attention):
    kv_heads: int
    head_dim: int
    window: int = 0  # if set, a token sees so many, itself included
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["", "head", "whole"] = ""  # over each head, or over all heads together
    value_norm: bool = False  # over each head, with no weight
    clip_qkv: float = 0.0  # if set, queries, keys and values are clipped to it
    sinks: bool = False  # whether each head has a learned score that takes weight and gives no value
    gated: bool = False  # whether each head's query is followed by a gate for its output
    value_name: str = "v_proj"  # the keys' name, where one projection makes both

    def tensors(self, hidden: int) -> dict[str, Shape]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = self._queries(hidden, queries * (1 + self.gated))
        shapes |= {f"{name}.weight": (keys, hidden) for name in ("k_proj", self.value_name)}
        if self.qkv_bias:
            shapes |= {name.replace(".weight", ".bias"): shape[:1] for name, shape in shapes.items()}
        shapes["o_proj.weight"] = hidden, queries
        if self.out_bias:
            shapes["o_proj.bias"] = (hidden,)
        if self.qk_norm:
            sizes = (queries, keys) if self.qk_norm == "whole" else (self.head_dim, self.head_dim)
            shapes |= {"q_norm.weight": sizes[:1], "k_norm.weight": sizes[1:]}
        return shapes | ({"sinks": (self.heads,)} if self.sinks else {})

    @property
    def caches(self) -> tuple[Paged]:
        return (Paged(2, self.kv_heads, self.head_dim, self.window),)

    @property
    def activations(self) -> int:
        return (self.heads * (1 + self.gated) + 2 * self.kv_heads) * self.head_dim

    def traffic(self, context: int, value_bytes: int) -> int:
        return min(context, self.window or context) * self.caches[0].values * value_bytes

    def flops(self, context: int) -> int:
        return min(context, self.window or context) * 4 * self.heads * self.head_dim


class Indexer(NamedTuple):
    """Scores all earlier tokens cheaply, so that attention reads only the best."""

    heads: int
    width: int
    rope: Rope


@dataclass(frozen=True, kw_only=True)
class Latent(Attention):
    """Caches one compressed vector for each token, and one rotary key."""

    rank: int
    nope_dim: int  # the part of a query or key that has no rotary position
    value_dim: int
    top_k: int = 0  # if set, a token sees only so many others
    indexer: Indexer | None = None  # picks them. A layer without one sees what the layer before saw

    def tensors(self, hidden: int) -> dict[str, Shape]:
        shapes = self._queries(hidden, self.heads * (self.nope_dim + self.rope.dim)) | {
            "kv_a_proj_with_mqa.weight": (self.rank + self.rope.dim, hidden),
            "kv_a_layernorm.weight": (self.rank,),
            "kv_b_proj.weight": (self.heads * (self.nope_dim + self.value_dim), self.rank),
            "o_proj.weight": (hidden, self.heads * self.value_dim),
        }
        if (indexer := self.indexer) is None:
            return shapes
        return shapes | {
            "indexer.wq_b.weight": (indexer.heads * indexer.width, self.query_rank),
            "indexer.wk.weight": (indexer.width, hidden),
            "indexer.k_norm.weight": (indexer.width,),
            "indexer.k_norm.bias": (indexer.width,),
            "indexer.weights_proj.weight": (indexer.heads, hidden),
        }

    @property
    def caches(self) -> tuple[Paged, ...]:
        latents = Paged(1, 1, self.rank + self.rope.dim)
        return (latents, Paged(1, 1, self.indexer.width)) if self.indexer else (latents,)

    @property
    def activations(self) -> int:
        indexed = self.indexer.heads * self.indexer.width if self.indexer else 0
        return (self.heads + 1) * (self.rank + self.rope.dim) + indexed + self.top_k

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope, self.indexer.rope) if self.indexer else (self.rope,)

    def traffic(self, context: int, value_bytes: int) -> int:
        indexed = context * self.indexer.width if self.indexer else 0
        return (min(context, self.top_k or context) * self.caches[0].values + indexed) * value_bytes

    def flops(self, context: int) -> int:
        indexed = context * self.indexer.heads * self.indexer.width if self.indexer else 0
        return 2 * (min(context, self.top_k or context) * self.heads * (2 * self.rank + self.rope.dim) + indexed)

    def expands(self, new: int, length: int) -> bool:
        """Expanding the context costs as much as about 170 tokens save by it, and no graph can do it."""
        return not self.top_k and new >= 256 and new * length >= 1 << 21

    def expanded_flops(self, length: int, position: int) -> tuple[int, int]:
        """Of expanding a context of that length, and of the attention of the token at that position."""
        columns = self.nope_dim + self.value_dim
        return 2 * length * self.heads * columns * self.rank, 2 * position * self.heads * (columns + self.rope.dim)


@dataclass(frozen=True, kw_only=True)
class GatedDelta(Mixer):
    """A short convolution, and then for each of `heads` a matrix that decays and learns each key's value."""

    block: ClassVar[str] = "linear_attn"
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    by_key_head: bool  # whether the inputs' projections are stored as two matrices, one key head after the other

    @property
    def channels(self) -> int:
        """What is convolved: queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    def tensors(self, hidden: int) -> dict[str, Shape]:
        heads, values = self.heads, self.heads * self.value_dim
        inputs = {"qkv": self.channels, "z": values, "b": heads, "a": heads}
        if self.by_key_head:
            inputs = {"qkvz": self.channels + values, "ba": 2 * heads}
        return {f"in_proj_{name}.weight": (rows, hidden) for name, rows in inputs.items()} | {
            "conv1d.weight": (self.channels, 1, self.taps),
            "A_log": (heads,),
            "dt_bias": (heads,),
            "norm.weight": (self.value_dim,),
            "out_proj.weight": (hidden, values),
        }

    @property
    def caches(self) -> tuple[Recurrent, Recurrent]:
        """The convolution's latest inputs, and the matrices."""
        return Recurrent((self.taps - 1, self.channels)), Recurrent((self.heads, self.value_dim, self.key_dim))

    @property
    def activations(self) -> int:
        return self.channels + self.heads * self.value_dim

    def traffic(self, context: int, value_bytes: int) -> int:
        return 2 * sum(cache.bytes for cache in self.caches)  # read, and written back

    def flops(self, context: int) -> int:
        return 7 * self.heads * self.value_dim * self.key_dim
