"""A gated delta layer, from its normed input to its output."""

import torch
from torch import Tensor

from afmesh.models.kv_cache import Step
from afmesh.models.layer_weights import LayerWeights, regrouped
from afmesh.models.unpacking import as_slice
from afmesh.spec.mixers import GatedDelta


class GatedDeltaLayer:
    """One fused projection gives what is convolved, the output's gates, and the state's gates."""

    def __init__(self, own: GatedDelta, weights: LayerWeights) -> None:
        self._own = own
        self._kernels = weights.kernels
        self._eps = weights.spec.norm_eps
        group = own.heads // own.key_heads
        if own.by_key_head:
            widths = own.key_dim, own.key_dim, group * own.value_dim, group * own.value_dim
            wide = [weights.matrix("in_proj_qkvz", rows) for rows in regrouped(own.key_heads, *widths)]
            stored = weights.tensor("in_proj_ba.weight")
            gates = [stored[as_slice(rows)] for rows in regrouped(own.key_heads, group, group)]
        else:
            wide = [weights.matrix(f"in_proj_{name}") for name in ("qkv", "z")]
            gates = [weights.tensor(f"in_proj_{name}.weight") for name in "ba"]
        # The state's gates are never quantized here, as an error in a decay adds up. Joined, they would widen the rest.
        plain = isinstance(wide[0], Tensor)
        self._in = weights.joined([*wide, *gates] if plain else wide)
        self._gates = None if plain else weights.joined(gates)
        self._taps = weights.tensor("conv1d.weight")[:, 0].T.contiguous()
        log_rate, bias = (weights.tensor(name, torch.float32) for name in ("A_log", "dt_bias"))
        self._rates = torch.stack([-log_rate.exp(), bias])
        self._norm = weights.tensor("norm.weight")
        self._out = weights.projection("out_proj")

    def forward(self, x: Tensor, step: Step, caches: list[Tensor]) -> Tensor:
        own, kernels, (inputs, states) = self._own, self._kernels, caches
        projected, end = kernels.linear(x, self._in), own.channels + own.heads * own.value_dim
        gates = projected[:, end:] if self._gates is None else kernels.linear(x, self._gates)
        mixed = kernels.convolve(projected[:, : own.channels], self._taps, inputs, step.batch)
        answers = kernels.delta_rule(mixed, gates, self._rates, states, step.batch)
        kernels.gated_norm(answers, projected[:, own.channels : end], self._norm, self._eps)
        return kernels.linear(answers.flatten(1), self._out)
