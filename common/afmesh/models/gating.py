"""A layer's choice of experts for each token."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import Gate, Routed
from afmesh.models.layer_weights import LayerWeights
from afmesh.models.weights import Weights
from afmesh.spec.model import ModelSpec


def aligned_rows(matrix: Tensor) -> Tensor:
    """Adds rows of zeros. cuBLAS has its fast kernels only for results whose rows are a multiple of 16 bytes."""
    return F.pad(matrix, (0, 0, 0, -len(matrix) % 8)) if matrix.is_cuda and len(matrix) % 8 else matrix


def choose_dense(routed: Routed) -> None:
    """A dense layer's MLP is its expert 0."""
    if routed.experts.shape[1] > 1:
        routed.experts.fill_(-1)
    routed.experts[:, 0] = 0


class Router:
    def __init__(self, spec: ModelSpec, layer: int, weights: Weights, kernels: Kernels) -> None:
        own, names = LayerWeights(spec, layer, weights, kernels), weights.names(spec)
        wide = torch.cat([own.tensor(name, torch.float32) for name in (names.router, names.shared_gate) if name])
        narrow = wide.to(weights.dtype)  # unless that would round a router which must be exact, and is stored wide
        matrix = aligned_rows(wide if spec.gating.float32 and not torch.equal(narrow.float(), wide) else narrow)
        self._logit_bias = None
        if names.router_logit_bias:
            self._logit_bias = F.pad(own.tensor(names.router_logit_bias), (0, len(matrix) - spec.experts))
        self._matrix = matrix if spec.gating.float32 else kernels.prepare(matrix)
        self._kernels = kernels
        bias, gains = own.floats(names.router_bias), own.floats(names.expert_gains)
        self._gate = Gate(spec.gating, spec.experts, spec.top_k, bias, bool(names.shared_gate), gains)

    def choose(self, routed: Routed, count: Tensor, scored: Tensor | None = None) -> None:
        """Fills in the experts and their weights, by `scored` or the hidden states. Tokens past `count` get none."""
        kernels, x = self._kernels, routed.hidden if scored is None else scored
        if self._gate.rule.float32:
            logits = kernels.linear_in_float32(x.to(cast(Tensor, self._matrix).dtype), self._matrix)
        else:
            logits = kernels.linear(x, self._matrix, self._logit_bias)
        kernels.gate(logits, count, self._gate, routed)
