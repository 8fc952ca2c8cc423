"""A layer on the attention worker: its norms, its mixer and its choice of experts, around the FFN's exchange."""

import torch
from torch import Tensor

from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import Routed
from afmesh.models.attention import GroupedQueryAttention
from afmesh.models.delta import GatedDeltaLayer
from afmesh.models.gating import Router, choose_dense
from afmesh.models.kv_cache import Step
from afmesh.models.latent import LatentAttention
from afmesh.models.layer_weights import LayerWeights
from afmesh.models.weights import Weights
from afmesh.spec.mixers import GatedDelta, GroupedQuery, Latent
from afmesh.spec.model import ModelSpec

_MIXERS = {GroupedQuery: GroupedQueryAttention, Latent: LatentAttention, GatedDelta: GatedDeltaLayer}


class Layer:
    """Norms come before the mixer and before the FFN."""

    def __init__(self, spec: ModelSpec, index: int, weights: Weights, kernels: Kernels) -> None:
        own, mixer = LayerWeights(spec, index, weights, kernels), spec.mixers[index]
        self._spec = spec
        self._index = index
        self._kernels = kernels
        self._mixer = _MIXERS[type(mixer)](mixer, LayerWeights(spec, index, weights, kernels, mixer.block))
        self._router = Router(spec, index, weights, kernels) if spec.is_sparse(index) else None
        self.input_norm, self._after_mixer = own.norm("input_layernorm"), own.norm("post_attention_layernorm")
        self.output_scale = spec.residual_scale  # for what `after_ffn` returns

    def before_ffn(self, normed: Tensor, residual: Tensor, step: Step, routed: Routed) -> None:
        """Adds the mixer's output to the residual, and fills the FFN's buffers."""
        spec, x = self._spec, self._mixer.forward(normed, step, step.cache.layers[self._index])
        self._kernels.add_norm(x, spec.residual_scale, residual, self._after_mixer, spec.norm_eps, routed.hidden)
        self._choose(routed, routed.hidden, step)

    def after_ffn(self, x: Tensor, normed: Tensor, residual: Tensor) -> Tensor:
        """What is yet to be added to the residual. `normed` is as `before_ffn` left it."""
        return x

    def _choose(self, routed: Routed, scored: Tensor, step: Step) -> None:
        if self._router is None:
            choose_dense(routed)
        else:
            self._router.choose(routed, step.batch.count, scored)


class SandwichLayer(Layer):
    """Norms also follow the mixer and the FFN. An MLP beside the experts has norms of its own, so it runs here."""

    def __init__(self, spec: ModelSpec, index: int, weights: Weights, kernels: Kernels) -> None:
        super().__init__(spec, index, weights, kernels)
        own = LayerWeights(spec, index, weights, kernels)
        self.output_scale = float(own.tensor("layer_scalar"))
        self._before_ffn = own.norm("pre_feedforward_layernorm" + "_2" * bool(spec.side_width))
        self._after_ffn = own.norm("post_feedforward_layernorm")
        if spec.side_width:
            self._before_router = own.tensor(spec.names.router_norm, torch.float32) * spec.hidden_size**-0.5
            self._before_side = own.norm("pre_feedforward_layernorm")
            self._side = own.projection("mlp.gate_proj", "mlp.up_proj"), own.projection("mlp.down_proj")
            self._after_side, self._after_experts = (own.norm(f"post_feedforward_layernorm_{n}") for n in (1, 2))

    def before_ffn(self, normed: Tensor, residual: Tensor, step: Step, routed: Routed) -> None:
        kernels, eps = self._kernels, self._spec.norm_eps
        x = self._mixer.forward(normed, step, step.cache.layers[self._index])
        kernels.norm(x, self._after_mixer, eps)
        kernels.add_norm(x, 1.0, residual, self._before_ffn, eps, routed.hidden)
        if self._spec.side_width:
            kernels.norm(residual, self._before_router, eps, x)
            kernels.norm(residual, self._before_side, eps, normed)
            gate_up, down = self._side
            inner = kernels.activate(kernels.linear(normed, gate_up), self._spec.activation)
            kernels.norm(kernels.linear(inner, down), self._after_side, eps, normed)
        self._choose(routed, x, step)

    def after_ffn(self, x: Tensor, normed: Tensor, residual: Tensor) -> Tensor:
        kernels, eps, out = self._kernels, self._spec.norm_eps, torch.empty_like(normed)
        if self._spec.side_width:
            kernels.norm(x, self._after_experts, eps, out)
            kernels.add_norm(out, 1.0, normed, self._after_ffn, eps, out)
        else:
            kernels.norm(x, self._after_ffn, eps, out)
        residual *= self.output_scale
        return out
