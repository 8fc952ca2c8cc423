"""The FFN side of a model: one shard's experts and dense MLPs."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import ExpertForm, Matrices, Matrix, Prepared, Routed
from afmesh.models.matrices import MatrixReader
from afmesh.models.weights import Weights
from afmesh.spec.model import ModelSpec, TensorNames
from afmesh.spec.shards import Shard

_GATE, _UP, _DOWN = range(3)


class _LayerReader:
    """Reads a shard's slice of one layer's MLPs. `projections` lists the projections that go into one matrix."""

    def __init__(self, spec: ModelSpec, shard: Shard, layer: int, reader: MatrixReader) -> None:
        self._spec = spec
        self._shard = shard
        self._reader = reader
        self._names = reader.weights.names(spec)
        self._prefix = f"model.layers.{layer}."
        self._columns = shard.columns(spec.ffn_width(layer))

    def _read(self, name: str, projection: int, width: int, offset: int, *expert: int) -> Matrix:
        """The shard's slice, counted from `offset`, with zeros for what lies past the matrix's `width`."""
        reader, hidden, size = self._reader, self._spec.hidden_size, len(self._columns)
        span = range(width)[offset + self._columns.start : offset + self._columns.stop]
        stack, down = (self._spec.experts,) * len(expert), projection == _DOWN
        shape = (hidden, size) if down else (size, hidden)
        if not span:
            return torch.zeros(shape, dtype=reader.weights.dtype, device=reader.weights.device)
        if down:
            return reader.pad(reader.read(self._prefix + name, (*stack, hidden, width), *expert, columns=span), *shape)
        return reader.pad(reader.read(self._prefix + name, (*stack, width, hidden), *expert, rows=span), *shape)

    def _mlp(self, pattern: str, width: int, offset: int = 0) -> Callable[[int], Matrix]:
        names = TensorNames().projections
        return lambda projection: self._read(pattern.format(projection=names[projection]), projection, width, offset)

    def _expert(self, expert: int) -> Callable[[int], Matrix]:
        names, width = self._names, self._spec.expert_width
        fused, index = (
            names.projections[_GATE] == names.projections[_UP],
            () if "{expert}" in names.expert else (expert,),
        )

        def read(projection: int) -> Matrix:
            name = names.expert.format(expert=expert, projection=names.projections[projection])
            if names.transposed:
                return self._reader.adopt(self._interleaved(name, projection, expert).T.contiguous())
            if fused and projection != _DOWN:
                return self._read(name, projection, 2 * width, projection * width, *index)
            return self._read(name, projection, width, 0, *index)

        return read

    def _interleaved(self, name: str, projection: int, expert: int) -> Tensor:
        """The shard's slice [inputs, outputs] of a matrix that is stored so, with gate and up in turn."""
        spec, weights, columns = self._spec, self._reader.weights, self._columns
        if projection == _DOWN:
            shape = spec.experts, spec.expert_width, spec.hidden_size
            return weights.read(self._prefix + name, shape, expert, slice(columns.start, columns.stop))
        shape, both = (
            (spec.experts, spec.hidden_size, 2 * spec.expert_width),
            slice(2 * columns.start, 2 * columns.stop),
        )
        return weights.read(self._prefix + name, shape, expert, slice(None), both)[:, projection::2]

    def form(self) -> ExpertForm:
        """Of an expert's slices, only the first adds the bias of its output."""
        spec, shard, names = self._spec, self._shard, self._names
        if not names.expert_bias:
            return ExpertForm(spec.activation)

        def read(projection: int, width: int, span: range) -> Tensor:
            name = self._prefix + names.expert_bias.format(projection=names.projections[projection])
            part = (slice(own.start, own.stop) for own in (shard.experts, span))
            return self._reader.weights.read(name, (spec.experts, width), *part, dtype=torch.float32)

        both = read(_GATE, 2 * spec.expert_width, range(2 * self._columns.start, 2 * self._columns.stop))
        down = None if shard.tp_rank else read(_DOWN, spec.hidden_size, range(spec.hidden_size))
        return ExpertForm(spec.activation, torch.cat([both[:, ::2], both[:, 1::2]], 1), down)

    def _joined(self, read: Callable[[int], Matrix], projections: tuple[int, ...]) -> Matrix:
        return read(*projections) if len(projections) == 1 else self._reader.join(list(map(read, projections)))

    def dense(self, *projections: int) -> Matrix:
        return self._joined(self._mlp(self._spec.names.dense, self._spec.dense_width), projections)

    def experts(self, *projections: int) -> Iterator[Matrix]:
        """The routed ones, and then the pieces of the shared one."""
        spec, first = self._spec, None
        offsets = range(0, spec.shared_width, spec.expert_width)
        shared = [self._mlp(spec.names.shared, spec.shared_width, offset) for offset in offsets]
        for read in [*map(self._expert, self._shard.experts), *shared]:
            matrix = self._joined(read, projections)
            first = matrix if first is None else first
            yield self._reader.like(matrix, first)


class FfnShard:
    def __init__(self, spec: ModelSpec, shard: Shard, weights: Weights, kernels: Kernels) -> None:
        self.spec = spec
        self.shard = shard
        self.kernels = kernels
        self.dtype = weights.dtype
        self.device = weights.device
        # For each of the shard's experts, over all layers: the tokens that it got, and the batches that used it.
        self.load = torch.zeros((2, len(shard.served_ids(True))), dtype=torch.int64, device=weights.device)
        self._experts: dict[int, tuple[Matrices, Matrices]] = {}
        self._forms: dict[int, ExpertForm] = {}
        self._dense: dict[int, tuple[Prepared, Prepared]] = {}
        for layer in weights.each_layer(shard.layers):
            reader = _LayerReader(spec, shard, layer, MatrixReader(weights, kernels))
            if spec.is_sparse(layer):
                self._experts[layer] = kernels.stack(reader.experts(_GATE, _UP)), kernels.stack(reader.experts(_DOWN))
                self._forms[layer] = reader.form()
            else:
                self._dense[layer] = kernels.prepare(reader.dense(_GATE, _UP)), kernels.prepare(reader.dense(_DOWN))

    def served_ids(self, layer: int) -> range:
        return self.shard.served_ids(layer in self._experts)

    def parts(self, layer: int, routed: Routed) -> Tensor:
        """[tokens, choices, hidden], for `sum_choices`. Experts are numbered from the shard's first."""
        kernels = self.kernels
        if layer in self._experts:
            return kernels.experts(routed, *self._experts[layer], self.load, self._forms[layer])
        gate_up, down = self._dense[layer]
        inner = kernels.activate(kernels.linear(routed.hidden, gate_up), self.spec.activation)
        return kernels.linear(inner, down)[:, None]

    def forward(self, layer: int, routed: Routed) -> Tensor:
        return self.kernels.sum_choices(self.parts(layer, routed), routed.experts)

    def usage(self) -> tuple[dict[int, int], int]:
        """Over all layers: the tokens that each routed expert got, and how often any was read.

        Safe from any thread: it reads the counters on that thread's stream, which nothing blocks.
        """
        tokens, touched = self.load.cpu()[:, : len(self.shard.experts)].tolist()
        return dict(zip(self.shard.experts, tokens, strict=True)), sum(touched)
