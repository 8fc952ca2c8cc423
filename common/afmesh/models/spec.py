"""A model's shape, in the terms that the shared blocks use. Reading it needs no torch."""

from dataclasses import dataclass

from afmesh.runtime.errors import StartupError

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class TensorNames:
    """Where a family keeps a layer's FFN tensors, below `model.layers.N.`."""

    router: str = "mlp.gate.weight"
    # Either a tensor for each expert and projection...
    expert: str = "mlp.experts.{expert}.{projection}_proj.weight"
    # ...or, when these are set, two tensors with the expert first, and gate above up.
    stacked_gate_up: str = ""
    stacked_down: str = ""
    dense: str = "mlp.{projection}_proj.weight"


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    architecture: str
    vocab_size: int  # the width of the logits, which need not be the tokenizer's size
    hidden_size: int
    layers: int
    max_positions: int
    checkpoint_dtype: str
    norm_eps: float
    tied_embeddings: bool

    heads: int
    kv_heads: int
    head_dim: int
    rope_theta: float
    attention_scale: float
    attention_bias: bool
    qk_norm: bool = False

    dense_width: int = 0
    sparse_layers: tuple[int, ...] = ()
    experts: int = 0
    expert_width: int = 0
    top_k: int = 1
    renormalize: bool = False  # whether the chosen experts' weights are scaled to sum to one

    embedding_scale: float = 1.0
    branch_scale: float = 1.0  # multiplies attention's and the FFN's output before it joins the residual
    logit_scale: float = 1.0
    names: TensorNames = TensorNames()

    def is_sparse(self, layer: int) -> bool:
        return layer in self.sparse_layers

    def ffn_width(self, layer: int) -> int:
        return self.expert_width if self.is_sparse(layer) else self.dense_width

    @property
    def kv_values_per_token(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim

    @property
    def attention_parameters(self) -> int:
        """What an attention worker holds, less norms and biases."""
        projections = 2 * (self.heads + self.kv_heads) * self.head_dim
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.hidden_size * (self.layers * projections + len(self.sparse_layers) * self.experts + embeddings)

    def attention_bytes(self, dtype: str) -> int:
        return self.attention_parameters * DTYPE_BYTES[dtype]

    def dtype_on(self, gpu: bool) -> str:
        """What `--dtype auto` means."""
        if not gpu:
            return "float32"
        return "float16" if self.checkpoint_dtype == "float16" else "bfloat16"

    def check_length(self, max_model_len: int | None) -> None:
        if max_model_len and max_model_len > self.max_positions:
            raise StartupError(f"--max-model-len is {max_model_len}, but the model has {self.max_positions} positions")
