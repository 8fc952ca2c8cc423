"""The FFN side of a model: one shard's experts and dense MLPs."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from afmesh.kernels.packed import Packed
from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import ExpertForm, Matrices, Matrix, Prepared, Routed
from afmesh.models.matrices import MatrixReader
from afmesh.models.unpacking import as_slice
from afmesh.models.weights import Weights
from afmesh.spec.model import ModelSpec, TensorNames
from afmesh.spec.shards import Shard

_GATE, _UP, _DOWN = range(3)
_Read = Callable[..., Matrix]  # given the projections that go into one matrix


class _LayerReader:
    """Reads a shard's slice of one layer's MLPs."""

    def __init__(self, spec: ModelSpec, shard: Shard, layer: int, reader: MatrixReader) -> None:
        self._spec = spec
        self._shard = shard
        self._reader = reader
        self._names = reader.weights.names(spec)
        self._prefix = f"model.layers.{layer}."
        self._columns = shard.columns(spec.ffn_width(layer))

    def _mlp(self, names: list[str], width: int, *expert: int, offset: int = 0) -> _Read:
        """Reads the shard's slice, counted from `offset`, with zeros for what lies past the MLP's `width`."""
        reader, hidden, size = self._reader, self._spec.hidden_size, len(self._columns)
        span = range(width)[offset + self._columns.start : offset + self._columns.stop]
        names, stack = [self._prefix + name for name in names], (self._spec.experts,) * len(expert)
        fused = names[_GATE] == names[_UP]

        def read(projection: int) -> Matrix:
            name, shape = names[projection], (hidden, size) if projection == _DOWN else (size, hidden)
            if not span:
                return torch.zeros(shape, dtype=reader.weights.dtype, device=reader.weights.device)
            if projection == _DOWN:
                return reader.pad(reader.read(name, (*stack, hidden, width), *expert, columns=span), *shape)
            whole = *stack, width * (1 + fused), hidden
            rows = range(whole[-2])[fused * projection * width :][:width]
            down = reader.stored(names[_DOWN], (*stack, hidden, width), *expert)
            if down and (order := down.order()) is not None:  # a slice is then whole groups of down's columns
                return reader.pad(
                    reader.rows(reader.read(name, whole, *expert, rows=rows), order[as_slice(span)]), *shape
                )
            return reader.pad(reader.read(name, whole, *expert, rows=rows[as_slice(span)]), *shape)

        return lambda *projections: (
            read(*projections) if len(projections) == 1 else reader.join([*map(read, projections)])
        )

    def _named(self, pattern: str, width: int, offset: int = 0) -> _Read:
        return self._mlp([pattern.format(projection=name) for name in TensorNames().projections], width, offset=offset)

    def _expert(self, expert: int) -> _Read:
        spec, columns = self._spec, self._columns
        names = [self._names.expert.format(expert=expert, projection=name) for name in self._names.projections]
        if not self._names.transposed:
            return self._mlp(names, spec.expert_width, *(() if "{expert}" in self._names.expert else (expert,)))

        def read(*projections: int) -> Matrix:
            name, hidden = self._prefix + names[projections[0]], range(spec.hidden_size)
            if projections == (_DOWN,):
                shape = spec.experts, spec.hidden_size, spec.expert_width
                return self._reader.read_transposed(name, shape, expert, hidden, columns)
            shape, rows = (spec.experts, 2 * spec.expert_width, len(hidden)), range(2 * columns.start, 2 * columns.stop)
            apart = torch.arange(len(rows), device=self._reader.weights.device).view(-1, 2).T.flatten()
            return self._reader.rows(self._reader.read_transposed(name, shape, expert, rows, hidden), apart)

        return read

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

    def dense(self, *projections: int) -> Matrix:
        return self._named(self._spec.names.dense, self._spec.dense_width)(*projections)

    def _experts(self) -> list[_Read]:
        """The routed ones, and then the pieces of the shared one."""
        spec = self._spec
        offsets = range(0, spec.shared_width, spec.expert_width)
        shared = [self._named(spec.names.shared, spec.shared_width, offset) for offset in offsets]
        return [*map(self._expert, self._shard.experts), *shared]

    def _alike(self, *projections: int) -> Iterator[Matrix]:
        first = None
        for read in self._experts():
            matrix = read(*projections)
            first = matrix if first is None else first
            yield self._reader.like(matrix, first)

    def _whole(self, read: _Read) -> list[Matrix]:
        """An expert's two matrices. One kernel reads both, so they are of one type."""
        both = [read(_GATE, _UP), read(_DOWN)]
        return both if type(both[0]) is type(both[1]) else list(map(self._reader.plain, both))

    def stacks(self, kernels: Kernels) -> Iterator[tuple[range, Matrices, Matrices]]:
        """Runs of experts that one kernel can read. Beside 4-bit ones, the others keep their formats."""
        if not (kernels.keeps_packed and any(own.kernel == "packed" for own in self._reader.weights.formats)):
            yield range(len(self._experts())), kernels.stack(self._alike(_GATE, _UP)), kernels.stack(self._alike(_DOWN))
            return

        def kind(both: list[Matrix]) -> list[object]:
            return [matrix.kind if isinstance(matrix, Packed) else type(matrix) for matrix in both]

        ids = range(0)
        for _, run in groupby(map(self._whole, self._experts()), kind):
            gate_ups, downs = zip(*run, strict=True)
            ids = range(ids.stop, ids.stop + len(downs))
            yield ids, kernels.stack(gate_ups), kernels.stack(downs)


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
            reader = _LayerReader(spec, shard, layer, MatrixReader(weights, kernels))
            if spec.is_sparse(layer):
                form = reader.form()
                self._experts[layer] = [self._stack(*stack, form) for stack in reader.stacks(kernels)]
            else:
                self._dense[layer] = kernels.prepare(reader.dense(_GATE, _UP)), kernels.prepare(reader.dense(_DOWN))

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
