"""The FFN side of a model: one shard's experts and dense MLPs."""

from typing import NamedTuple

import torch
from torch import Tensor

from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import ExpertForm, Matrices, Prepared, Routed
from afmesh.models.ffn_weights import FfnWeights
from afmesh.models.matrices import MatrixReader
from afmesh.models.unpacking import as_slice
from afmesh.models.weights import Weights
from afmesh.spec.model import ModelSpec
from afmesh.spec.shards import Shard


class _Stack(NamedTuple):
    ids: range
    gate_up: Matrices
    down: Matrices
    load: Tensor
    form: ExpertForm


class FfnShard:
    def __init__(self, spec: ModelSpec, shard: Shard, weights: Weights, kernels: Kernels) -> None:
        self.spec = spec
        self.shard = shard
        self.kernels = kernels
        self.dtype = weights.dtype
        self.device = weights.device
        # For the experts of stacks, over all layers: the tokens that each got, and the batches that used it.
        self._loads: dict[range, Tensor] = {}
        self._experts: dict[int, list[_Stack]] = {}
        self._dense: dict[int, tuple[Prepared, Prepared]] = {}
        for layer in weights.each_layer(shard.layers):
            reader = FfnWeights(spec, shard, layer, MatrixReader(weights, kernels))
            if spec.is_sparse(layer):
                form = reader.form()
                self._experts[layer] = [self._stack(*stack, form) for stack in reader.stacks(kernels)]
            else:
                self._dense[layer] = reader.dense(kernels)

    def _stack(self, ids: range, gate_up: Matrices, down: Matrices, form: ExpertForm) -> _Stack:
        load = self._loads.setdefault(ids, torch.zeros((2, len(ids)), dtype=torch.int64, device=self.device))
        biases = (None if bias is None else bias[as_slice(ids)] for bias in (form.gate_up_bias, form.down_bias))
        return _Stack(ids, gate_up, down, load, ExpertForm(form.activation, *biases))

    def _through(self, stacks: list[_Stack], routed: Routed) -> Tensor:
        if len(stacks) == 1:
            return self.kernels.experts(routed, *stacks[0][1:])
        out = None
        for ids, gate_up, down, load, form in stacks:
            inside = (routed.experts >= ids.start) & (routed.experts < ids.stop)
            own = routed._replace(experts=torch.where(inside, routed.experts - ids.start, -1))
            parts = self.kernels.experts(own, gate_up, down, load, form)
            out = parts if out is None else torch.where(inside[..., None], parts, out, out=out)
        assert out is not None
        return out

    def served_ids(self, layer: int) -> range:
        return self.shard.served_ids(layer in self._experts)

    def parts(self, layer: int, routed: Routed) -> Tensor:
        """[tokens, choices, hidden], for `sum_choices`. Experts are numbered from the shard's first."""
        kernels = self.kernels
        if layer in self._experts:
            return self._through(self._experts[layer], routed)
        gate_up, down = self._dense[layer]
        inner = kernels.activate(kernels.linear(routed.hidden, gate_up), self.spec.activation)
        return kernels.linear(inner, down)[:, None]

    def forward(self, layer: int, routed: Routed) -> Tensor:
        return self.kernels.sum_choices(self.parts(layer, routed), routed.experts)

    def usage(self) -> tuple[dict[int, int], int]:
        """Over all layers: the tokens that each routed expert got, and how often any was read.

        Safe from any thread: it reads the counters on that thread's stream, which nothing blocks.
        """
        load = torch.zeros((2, len(self.shard.served_ids(True))), dtype=torch.int64)
        for ids, own in self._loads.items():
            load[:, as_slice(ids)] += own.cpu()
        tokens, touched = load[:, : len(self.shard.experts)].tolist()
        return dict(zip(self.shard.experts, tokens, strict=True)), sum(touched)
