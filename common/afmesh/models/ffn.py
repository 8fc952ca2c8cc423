"""The FFN side of a model: one shard's experts and dense MLPs."""

import torch
from torch import Tensor

from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import Matrices, Routed
from afmesh.membership.layout import Shard
from afmesh.models.spec import DTYPE_BYTES, ModelSpec
from afmesh.models.weights import Weights


def shard_bytes(spec: ModelSpec, shard: Shard, dtype: str) -> int:
    widths = (len(shard.columns(spec.ffn_width(i))) * len(shard.served_ids(spec.is_sparse(i))) for i in shard.layers)
    return 3 * spec.hidden_size * sum(widths) * DTYPE_BYTES[dtype]


class _LayerReader:
    """Reads a shard's slice of one layer's MLPs. `expert` is None for a dense one."""

    def __init__(self, spec: ModelSpec, shard: Shard, layer: int, weights: Weights) -> None:
        self._spec = spec
        self._weights = weights
        self._prefix = f"model.layers.{layer}."
        self._width = spec.ffn_width(layer)
        self._columns = shard.columns(self._width)

    def _slice(self, offset: int = 0) -> slice:
        return slice(offset + self._columns.start, offset + self._columns.stop)

    def _name(self, expert: int | None, projection: str) -> str:
        pattern = self._spec.names.dense if expert is None else self._spec.names.expert
        return self._prefix + pattern.format(expert=expert, projection=projection)

    def gate_up(self, expert: int | None) -> Tensor:
        spec, width, read = self._spec, self._width, self._weights.read
        if expert is not None and spec.names.stacked_gate_up:
            name, shape = self._prefix + spec.names.stacked_gate_up, (spec.experts, 2 * width, spec.hidden_size)
            return torch.cat([read(name, shape, expert, self._slice(offset)) for offset in (0, width)])
        names = [self._name(expert, projection) for projection in ("gate", "up")]
        return torch.cat([read(name, (width, spec.hidden_size), self._slice()) for name in names])

    def down(self, expert: int | None) -> Tensor:
        spec, read = self._spec, self._weights.read
        shape, part = (spec.hidden_size, self._width), (slice(None), self._slice())
        if expert is not None and spec.names.stacked_down:
            return read(self._prefix + spec.names.stacked_down, (spec.experts, *shape), expert, *part)
        return read(self._name(expert, "down"), shape, *part)


class FfnShard:
    def __init__(self, spec: ModelSpec, shard: Shard, weights: Weights, kernels: Kernels) -> None:
        self.spec = spec
        self.shard = shard
        self.kernels = kernels
        self.dtype = weights.dtype
        self.device = weights.device
        # For each of the shard's experts, over all layers: the tokens that it got, and the batches that used it.
        self.load = torch.zeros((2, len(shard.experts)), dtype=torch.int64, device=weights.device)
        self._experts: dict[int, tuple[Matrices, Matrices]] = {}
        self._dense: dict[int, tuple[Tensor, Tensor]] = {}
        for layer in weights.each_layer(shard.layers):
            reader = _LayerReader(spec, shard, layer, weights)
            if spec.is_sparse(layer):
                gate_up = kernels.stack(map(reader.gate_up, shard.experts))
                self._experts[layer] = gate_up, kernels.stack(map(reader.down, shard.experts))
            else:
                self._dense[layer] = kernels.prepare(reader.gate_up(None)), kernels.prepare(reader.down(None))

    def served_ids(self, layer: int) -> range:
        return self.shard.served_ids(layer in self._experts)

    def parts(self, layer: int, routed: Routed) -> Tensor:
        """[tokens, choices, hidden], for `sum_choices`. Experts are numbered from the shard's first."""
        kernels = self.kernels
        if layer in self._experts:
            return kernels.experts(routed, *self._experts[layer], self.load)
        gate_up, down = self._dense[layer]
        return kernels.linear(kernels.swiglu(kernels.linear(routed.hidden, gate_up)), down)[:, None]

    def forward(self, layer: int, routed: Routed) -> Tensor:
        return self.kernels.sum_choices(self.parts(layer, routed), routed.experts)

    def measure(self) -> dict[str, float]:
        """Safe from any thread: it reads the counters on that thread's stream, which nothing blocks."""
        tokens, touched = self.load.cpu().sum(1).tolist()
        return {"ffn_expert_tokens_total": tokens, "ffn_experts_touched_total": touched}

    def expert_tokens(self) -> dict[int, int]:
        """The tokens that each routed expert got, over all layers. Safe from any thread."""
        return dict(zip(self.shard.experts, self.load.cpu()[0].tolist(), strict=False))
