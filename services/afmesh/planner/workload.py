"""What serving asks of the hardware: a model, its number formats, and the lengths of its requests."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from afmesh.planner.config import PlanConfig, PlanError
from afmesh.spec.model import DTYPE_BYTES, ModelSpec
from afmesh.spec.pools import CacheBytes
from afmesh.spec.quantization import converted
from afmesh.spec.rows import RowFormat
from afmesh.spec.sizes import PAGE

CONTEXT_SPREAD = 0.5  # the standard deviation of the sequences' lengths, over their mean
_FAR = 1 << 40  # a context past every window
_MAX_LAYERS = 512
_MAX_EXPERTS = 2048
_POSITIONS = 16  # of a prompt, at which it is sampled


class PromptToken(NamedTuple):
    position: float
    new: int  # the tokens of its chunk
    length: int  # of the context that this chunk ends


@dataclass(frozen=True)
class Workload:
    spec: ModelSpec
    context: int
    dtype: str
    kv_dtype: str
    fp8_frames: bool = False
    prompt: int = 0  # the tokens that a request's prefill computes
    output: int = 1
    step_tokens: int | None = None  # of an attention worker, if that is fixed

    @classmethod
    def of(cls, spec: ModelSpec, config: PlanConfig, on_gpu: bool) -> "Workload":
        if spec.layers > _MAX_LAYERS or spec.experts > _MAX_EXPERTS:
            raise PlanError(f"a plan covers models of up to {_MAX_LAYERS} layers and {_MAX_EXPERTS} experts")
        dtype = spec.dtype_on(on_gpu) if config.dtype == "auto" else config.dtype
        kv_dtype = dtype if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
        spec = converted(spec, config.quantization)
        prompt, output, context = config.lengths
        fp8_frames = config.frame_dtype == "fp8"
        return cls(spec, context, dtype, kv_dtype, fp8_frames, prompt, output, config.max_num_batched_tokens)

    @property
    def longest(self) -> int:
        """A sequence's length at its end, where that is known."""
        return self.context + bool(self.prompt) * (self.output - self.output // 2)

    @property
    def cached_prefix(self) -> int:
        return self.context - self.prompt - self.output // 2

    @cached_property
    def prompt_weight(self) -> float:
        """How much of a step's budget a token of the prompt takes beside streams, on average."""
        return self.spec.token_weight(self.cached_prefix + self.prompt // 2)

    def prompt_tokens(self, chunk: float) -> list[PromptToken]:
        """An even sample, where a step takes that many tokens of prompts."""
        prefix, prompt = self.cached_prefix, self.prompt
        new = max(min(round(chunk), prompt), 1)
        places = ((at + 0.5) * prompt / _POSITIONS for at in range(_POSITIONS))
        return [PromptToken(prefix + at, new, prefix + min(math.ceil(at / new) * new, prompt)) for at in places]

    def expanded_share(self, chunk: float) -> float:
        """Of the steps with such a chunk: those that expand their latents."""
        if not self.spec.expands(round(chunk), self.cached_prefix + self.prompt):
            return 0.0
        return sum(self.spec.expands(own.new, own.length) for own in self.prompt_tokens(chunk)) / _POSITIONS

    @cached_property
    def row(self) -> RowFormat:
        return RowFormat.of(self.spec, self.dtype, self.fp8_frames)

    @cached_property
    def layer_kinds(self) -> list[tuple[bool, int]]:
        """For each kind of layer that the model has: whether it has experts, and how many such layers there are."""
        sparse = len(self.spec.sparse_layers)
        return [kind for kind in ((True, sparse), (False, self.spec.layers - sparse)) if kind[1]]

    @cached_property
    def _held(self) -> list[ModelSpec]:
        return [self.spec.as_held(has_fp8) for has_fp8 in (False, True)]

    def as_held(self, has_fp8: bool) -> ModelSpec:
        """The model as a worker holds it. A device without FP8 tensor cores widens FP8 matrices."""
        return self._held[has_fp8]

    @cached_property
    def cache(self) -> CacheBytes:
        return CacheBytes.of(self.spec, self.kv_dtype)

    def cache_ways(self, slices: int) -> float:
        """By how much tensor parallelism divides the cache."""
        size = DTYPE_BYTES[self.kv_dtype]
        kinds = [(count * mixer.traffic(self.context, size), mixer) for mixer, count in self.spec.mixer_kinds]
        return sum(own for own, _ in kinds) / sum(own / min(slices, mixer.cache_heads) for own, mixer in kinds)

    @property
    def uniform(self) -> bool:
        """Whether every layer reads all of the context, so that a token of it costs the same at any length."""
        return self.spec.cache_traffic(_FAR, self.kv_dtype) * PAGE == _FAR * self.cache.page

    @cached_property
    def cached_bytes(self) -> float:
        """What one layer moves for one token of context, on average."""
        return self.spec.cache_traffic(self.context, self.kv_dtype) / (self.spec.layers * self.context)

    @cached_property
    def cached_flops(self) -> float:
        return self.spec.cache_flops(self.context) / (self.spec.layers * self.context)

    def per_token(self) -> dict[str, int]:
        """Over all layers, without the embeddings, the output head and the choice of experts."""
        spec = self.spec
        widths = {True: spec.top_k * spec.expert_width + spec.shared_width, False: spec.dense_width}
        return {
            "kv_bytes": spec.cache_traffic(self.context, self.kv_dtype),
            "attention_flops": spec.cache_flops(self.context),
            "linear_flops": spec.layers * 2 * spec.projection_parameters,
            "ffn_flops": sum(layers * 2 * 3 * spec.hidden_size * widths[sparse] for sparse, layers in self.layer_kinds),
        }
