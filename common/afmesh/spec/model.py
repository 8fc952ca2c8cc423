"""A model's shape, in the terms that the shared blocks use. Reading it needs no torch."""

from collections import Counter
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

from afmesh.runtime.errors import StartupError
from afmesh.spec.formats import UNQUANTIZED, Format, Quantization
from afmesh.spec.mixers import Attention, Latent, Mixer

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}
FUSED = "gate_up_proj", "gate_up_proj", "down_proj"  # the projections, where one tensor holds gate and up


@dataclass(frozen=True)
class TensorNames:
    """Where a family keeps a layer's tensors, below `model.layers.N.`."""

    root: str = "model."  # replaces that `model.` where the language model is part of a multimodal one
    layers: str = "layers."
    head: str = "lm_head.weight"  # not below the root
    router: str = "mlp.gate.weight"
    router_logit_bias: str = ""
    router_bias: str = ""  # steers the choice of experts, but not their weights
    router_norm: str = ""  # if set, the router has a norm of its own, whose result is also divided by sqrt(hidden)
    expert_gains: str = ""  # multiply the chosen experts' weights
    # Without {expert}, a tensor holds all experts. Where gate and up have one name, gate lies above up.
    expert: str = "mlp.experts.{expert}.{projection}.weight"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # of `expert`
    expert_bias: str = ""  # a pattern like `expert`
    transposed: bool = False  # whether an expert's matrices are [inputs, outputs], with gate and up in turn
    dense: str = "mlp.{projection}.weight"
    shared: str = "mlp.shared_experts.{projection}.weight"
    shared_gate: str = ""  # its sigmoid weighs the shared expert


class Activation(NamedTuple):
    """g * sigmoid(g * (slope + cubic * g^2)) * (up + shift), where g is the gate. The defaults are SwiGLU."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = 0.0  # if set, the gate is first clipped from above, and up from both sides
    shift: float = 0.0


SWIGLU = Activation()


@dataclass(frozen=True)
class Gating:
    """How the router's logits choose and weigh experts."""

    sigmoid: bool = False  # or else softmax
    groups: int = 1  # experts come only from the best `top_groups` of these
    top_groups: int = 1
    group_top_k: int = 1  # a group's score is the sum of this many of its best experts'
    renormalize: bool = False  # whether the chosen experts' weights are scaled to sum to one
    scale: float = 1.0
    float32: bool = False  # whether the logits must not be rounded to the model's dtype


class LayerFormats(NamedTuple):
    """Of a layer's blocks, each by its output's matrix. None is the model's dtype."""

    mixer: Format | None
    dense: Format | None
    experts: Format | None
    shared: Format | None


def value_bytes(own: Format | None, dtype: str) -> float:
    return own.value_bytes if own else DTYPE_BYTES[dtype]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    architecture: str = ""
    vocab_size: int  # the width of the logits, which need not be the tokenizer's size
    hidden_size: int
    mixers: tuple[Mixer, ...]  # one for each layer
    max_positions: int
    checkpoint_dtype: str
    quantization: Quantization = UNQUANTIZED
    norm_eps: float
    norm_offset: float = 0.0  # is added to the stored weights of the layers' and the heads' norms
    sandwich: bool = False  # whether the mixer's and the FFN's outputs are normed too, and a layer's result is scaled
    tied_embeddings: bool

    activation: Activation = SWIGLU
    dense_width: int = 0
    sparse_layers: tuple[int, ...] = ()
    experts: int = 0
    expert_width: int = 0
    shared_width: int = 0  # of the expert that every token uses
    side_width: int = 0  # of an MLP that is normed apart from the experts, and so runs on the attention worker
    top_k: int = 1
    gating: Gating = Gating()

    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies attention's and the FFN's output before it joins the residual
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # if set, tanh keeps the logits within it
    names: TensorNames = TensorNames()
    picture_token: int | None = None  # stands for a picture in a prompt, if the model takes any

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """The planner looks a spec up very often."""
        return hash(tuple(getattr(self, field.name) for field in fields(self)))

    @property
    def layers(self) -> int:
        return len(self.mixers)

    @cached_property
    def mixer_kinds(self) -> list[tuple[Mixer, int]]:
        """Each distinct mixer, and how many layers have it."""
        return list(Counter(self.mixers).items())

    @cached_property
    def attention(self) -> Attention:
        """The last layer's that has any. In a model of several kinds, that is one which sees the whole context."""
        return next(mixer for mixer in reversed(self.mixers) if isinstance(mixer, Attention))

    def is_sparse(self, layer: int) -> bool:
        return layer in self.sparse_layers

    def ffn_width(self, layer: int) -> int:
        return self.expert_width if self.is_sparse(layer) else self.dense_width

    @property
    def shared_pieces(self) -> int:
        """The shared expert is cut into pieces as wide as a routed one, so that one kernel runs them all."""
        return -(-self.shared_width // self.expert_width) if self.shared_width else 0

    @property
    def choices(self) -> int:
        """The experts that a token visits in a layer."""
        return self.top_k + self.shared_pieces

    @cached_property
    def projection_parameters(self) -> int:
        """Of the matrices that an attention worker has for a layer, on average, less the router."""
        own = sum(count * mixer.parameters(self.hidden_size) for mixer, count in self.mixer_kinds)
        return own // self.layers + 3 * self.hidden_size * self.side_width

    def cache_traffic(self, context: int, kv_dtype: str) -> int:
        """The bytes of cache that one new token moves, in all layers."""
        return sum(count * mixer.traffic(context, DTYPE_BYTES[kv_dtype]) for mixer, count in self.mixer_kinds)

    def cache_flops(self, context: int) -> int:
        return sum(count * mixer.flops(context) for mixer, count in self.mixer_kinds)

    @property
    def attention_parameters(self) -> int:
        """What an attention worker holds, less norms and biases."""
        rows = len(self.sparse_layers) * self.experts + self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.layers * self.projection_parameters + self.hidden_size * rows

    def attention_flops(self, tokens: int, context: int) -> int:
        """At most, in all layers, for tokens that each see `context` others."""
        return tokens * (2 * self.attention_parameters + self.cache_flops(context))

    def expands(self, new: int, length: int) -> bool:
        """See `Mixer.expands`."""
        return all(mixer.expands(new, length) for mixer, _ in self.mixer_kinds)

    def token_weight(self, context: int) -> float:
        """The arithmetic of a token that sees so many others, over that of a prompt's first."""
        ffn = self.layers * self.ffn_flops(1)
        return (self.attention_flops(1, context) + ffn) / (self.attention_flops(1, 0) + ffn)

    def ffn_flops(self, tokens: int) -> int:
        """At most, in one layer."""
        return 6 * tokens * self.hidden_size * max(self.dense_width, self.choices * self.expert_width)

    @cached_property
    def formats(self) -> tuple[LayerFormats, ...]:
        """For each layer."""
        names, formats = self.names, []
        expert = names.expert.format(expert=0, projection=names.projections[-1])
        dense, shared = (pattern.format(projection="down_proj") for pattern in (names.dense, names.shared))
        for layer, mixer in enumerate(self.mixers):
            output = f"{mixer.block}.{'o_proj' if isinstance(mixer, Attention) else 'out_proj'}"
            matrices = (f"{names.root}{names.layers}{layer}.{name}" for name in (output, dense, expert, shared))
            formats.append(LayerFormats(*map(self.quantization.format_of, matrices)))
        return tuple(formats)

    @cached_property
    def usual_formats(self) -> LayerFormats:
        return Counter(self.formats).most_common(1)[0][0]

    @cached_property
    def ffn_kinds(self) -> dict[tuple[bool, LayerFormats], set[int]]:
        """The layers, by whether they have experts and by their formats."""
        kinds: dict[tuple[bool, LayerFormats], set[int]] = {}
        for layer, formats in enumerate(self.formats):
            kinds.setdefault((self.is_sparse(layer), formats), set()).add(layer)
        return kinds

    def as_held(self, fp8: bool, packed: bool = True) -> "ModelSpec":
        """As a worker holds it that has, or lacks, these kinds of kernel."""
        held = self.quantization.as_held(fp8, packed)
        return self if held == self.quantization else replace(self, quantization=held)

    @cached_property
    def _quantized_projections(self) -> Counter[Format]:
        """Their parameters, by format. Latent attention's expansion is always widened."""
        counts = Counter[Format]()
        for (mixer, formats), layers in Counter(zip(self.mixers, self.formats, strict=True)).items():
            wide = mixer.rank * mixer.heads * (mixer.nope_dim + mixer.value_dim) if isinstance(mixer, Latent) else 0
            if formats.mixer:
                counts[formats.mixer] += layers * (mixer.parameters(self.hidden_size) - wide)
            if formats.dense:
                counts[formats.dense] += layers * 3 * self.hidden_size * self.side_width
        return counts

    def attention_bytes(self, dtype: str) -> int:
        saved = sum(
            count * (DTYPE_BYTES[dtype] - own.value_bytes) for own, count in self._quantized_projections.items()
        )
        return self.attention_parameters * DTYPE_BYTES[dtype] - int(saved)

    def dtype_on(self, gpu: bool) -> str:
        """What `--dtype auto` means."""
        if not gpu:
            return "float32"
        return "float16" if self.checkpoint_dtype == "float16" else "bfloat16"

    def check_length(self, max_model_len: int | None) -> None:
        if max_model_len and max_model_len > self.max_positions:
            raise StartupError(f"--max-model-len is {max_model_len}, but the model has {self.max_positions} positions")
