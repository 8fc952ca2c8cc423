"""The device memory that a worker needs. Workers declare these sums, and the planner predicts with them."""

from dataclasses import replace
from typing import NamedTuple

from afmesh.runtime.config import EngineConfig
from afmesh.spec.mixers import Latent
from afmesh.spec.model import DTYPE_BYTES, LayerFormats, ModelSpec, value_bytes
from afmesh.spec.rows import RowFormat
from afmesh.spec.shards import Shard
from afmesh.spec.sizes import EXPANDED_BYTES, INDEX_BYTES, MAX_ROWS, STREAMED_BYTES, STREAMED_ROWS

PROCESS_BYTES = 900 << 20  # a process's CUDA context, libraries and graphs
LOGIT_ROWS = 64  # the most rows of logits that are held in float32 at once

_DEFAULT_STEP_TOKENS = EngineConfig().step_tokens(on_gpu=True)


class Footprint(NamedTuple):
    """A worker's bytes, without its KV cache."""

    weights: int
    working: int  # activations, logits and the buffers of its links

    @property
    def total(self) -> int:
        return self.weights + self.working + PROCESS_BYTES


def attention_footprint(spec: ModelSpec, row: RowFormat, tokens: int, sequences: int, shards: int) -> Footprint:
    """`tokens` and `sequences` are the most in flight, over all microbatches."""
    working = working_bytes(spec, row.dtype, tokens, sequences, colocated=False)
    return Footprint(spec.attention_bytes(row.dtype), working + shards * _link_bytes(row, tokens))


def colocated_footprint(spec: ModelSpec, dtype: str, tokens: int, sequences: int, shard: Shard) -> Footprint:
    """Of a worker that runs `shard` itself. If that is a tensor-parallel slice, attention is sliced alike."""
    weights = spec.attention_bytes(dtype) // shard.tp + shard_bytes(spec, shard, dtype)
    return Footprint(weights, working_bytes(spec, dtype, tokens, sequences, colocated=True))


def ffn_footprint(
    spec: ModelSpec, row: RowFormat, shard: Shard, attention: int, replicas: int, tokens: int = _DEFAULT_STEP_TOKENS
) -> Footprint:
    """The shard's replicas divide the links of `attention` workers, whose budget of `tokens` only a plan knows."""
    links = attention * _link_bytes(row, tokens) // replicas
    return Footprint(shard_bytes(spec, shard, row.dtype), 2 * MAX_ROWS * row.top_k * row.reply_bytes + links)


def streaming_footprint(spec: ModelSpec, row: RowFormat) -> Footprint:
    """On the GPU that a CPU's FFN worker streams its experts through."""
    width, size = max(spec.expert_width, spec.dense_width), DTYPE_BYTES[row.dtype]
    inner = max(row.top_k * spec.expert_width, spec.dense_width)
    working = STREAMED_ROWS * size * (row.top_k * spec.hidden_size + inner) + MAX_ROWS * spec.hidden_size * (
        2 * size + 4
    )
    return Footprint(max(STREAMED_BYTES, 3 * spec.hidden_size * width * size), working)


def _link_bytes(row: RowFormat, tokens: int) -> int:
    """One end's room for frames and replies between two workers, over all lanes. A bound: some paths need less."""
    return tokens * (row.bytes + row.reply_bytes)


def working_bytes(spec: ModelSpec, dtype: str, tokens: int, sequences: int, colocated: bool) -> int:
    """A generous bound on a step's activations and logits, eager and in graphs, and on the rotary angles."""
    mixers = [mixer for mixer, _ in spec.mixer_kinds]
    per_token = 8 * spec.hidden_size + 3 * (max(mixer.activations for mixer in mixers) + spec.side_width)
    if colocated:
        per_token += spec.choices * (spec.hidden_size + 3 * spec.expert_width) + 3 * spec.dense_width
    logits = spec.vocab_size * (DTYPE_BYTES[dtype] * sequences + 4 * LOGIT_ROWS)
    angles = 4 * spec.max_positions * sum(rope.dim for rope in {rope for mixer in mixers for rope in mixer.ropes})
    latent = [2 * INDEX_BYTES if mixer.top_k else EXPANDED_BYTES for mixer in mixers if isinstance(mixer, Latent)]
    return 2 * DTYPE_BYTES[dtype] * tokens * per_token + 4 * logits + angles + max(latent, default=0)


def shard_bytes(spec: ModelSpec, shard: Shard, dtype: str) -> int:
    return sum(
        len(layers.intersection(shard.layers)) * _layer_bytes(spec, shard, dtype, *kind)
        for kind, layers in spec.ffn_kinds.items()
    )


def moving_bytes(spec: ModelSpec, shard: Shard, dtype: str, spare: int = 0) -> int:
    """What a shard needs besides its weights while experts move: `spare` more in each layer, and three layers.

    Up to a layer's worth arrive before any leave, and a layer that changes is read and then copied. It is then
    tried on the largest batch.
    """
    roomy = replace(shard, experts=range(len(shard.experts) + spare))
    trial = MAX_ROWS * spec.choices * (spec.hidden_size + len(shard.columns(spec.expert_width))) * DTYPE_BYTES[dtype]
    largest = max(_layer_bytes(spec, roomy, dtype, *kind) for kind in spec.ffn_kinds)
    return shard_bytes(spec, roomy, dtype) - shard_bytes(spec, shard, dtype) + 3 * largest + trial


def _layer_bytes(spec: ModelSpec, shard: Shard, dtype: str, sparse: bool, formats: LayerFormats) -> int:
    mlps = (
        [(len(shard.experts), formats.experts), (shard.shared_pieces, formats.shared)]
        if sparse
        else [(1, formats.dense)]
    )
    values = 3 * spec.hidden_size * len(shard.columns(spec.expert_width if sparse else spec.dense_width))
    return int(values * sum(count * value_bytes(own, dtype) for count, own in mlps))
