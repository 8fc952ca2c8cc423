"""Reads a shard's slice of one layer's experts, or of its dense MLP."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from afmesh.kernels.packed import Packed
from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import ExpertForm, Matrices, Matrix, Prepared
from afmesh.models.matrices import MatrixReader
from afmesh.models.unpacking import as_slice
from afmesh.spec.model import ModelSpec, TensorNames
from afmesh.spec.shards import Shard

_GATE, _UP, _DOWN = range(3)
_Read = Callable[..., Matrix]  # given the projections that go into one matrix


class FfnWeights:
    def __init__(self, spec: ModelSpec, shard: Shard, layer: int, reader: MatrixReader, ids: Sequence[int]) -> None:
        """`ids` are the experts to read. The shared one's pieces are numbered on from the routed ones."""
        self._spec = spec
        self._ids = ids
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
                matrix = reader.rows(reader.read(name, whole, *expert, rows=rows), order[as_slice(span)])
            else:
                matrix = reader.read(name, whole, *expert, rows=rows[as_slice(span)])
            return reader.pad(matrix, *shape)

        return lambda first, *others: reader.join([read(first), *map(read, others)]) if others else read(first)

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
            part = slice(first := min(self._ids), max(self._ids) + 1), as_slice(span)
            around = self._reader.weights.read(name, (spec.experts, width), *part, dtype=torch.float32)
            return around[[expert - first for expert in self._ids]]

        both = read(_GATE, 2 * spec.expert_width, range(2 * self._columns.start, 2 * self._columns.stop))
        down = None if shard.tp_rank else read(_DOWN, spec.hidden_size, range(spec.hidden_size))
        return ExpertForm(spec.activation, torch.cat([both[:, ::2], both[:, 1::2]], 1), down)

    def dense(self, kernels: Kernels) -> tuple[Prepared, Prepared]:
        read = self._named(self._spec.names.dense, self._spec.dense_width)
        return kernels.prepare(read(_GATE, _UP)), kernels.prepare(read(_DOWN))

    def _experts(self) -> list[_Read]:
        spec = self._spec
        offsets = range(0, spec.shared_width, spec.expert_width)
        shared = [self._named(spec.names.shared, spec.shared_width, offset) for offset in offsets]
        return [self._expert(own) if own < spec.experts else shared[own - spec.experts] for own in self._ids]

    def _alike(self, *projections: int) -> Iterator[Matrix]:
        first = None
        for matrix in self._reader.weights.in_order(partial(read, *projections) for read in self._experts()):
            first = matrix if first is None else first
            yield self._reader.like(matrix, first)

    def _whole(self, read: _Read) -> list[Matrix]:
        """An expert's two matrices. One kernel reads both, so they are of one type."""
        both = [read(_GATE, _UP), read(_DOWN)]
        return both if type(both[0]) is type(both[1]) else list(map(self._reader.plain, both))

    def stacks(self, kernels: Kernels) -> Iterator[tuple[range, object, Matrices, Matrices]]:
        """Runs of the ids that one kernel can read, with their kind. Beside 4-bit ones, others keep their formats."""
        if not (kernels.keeps_packed and self._reader.weights.has_packed):
            gate_up, down = kernels.stack(self._alike(_GATE, _UP)), kernels.stack(self._alike(_DOWN))
            yield range(len(self._ids)), (type(gate_up), type(down)), gate_up, down
            return

        def kind_of(both: list[Matrix]) -> object:
            return tuple(matrix.kind if isinstance(matrix, Packed) else type(matrix) for matrix in both)

        def gate_ups(experts: Iterator[list[Matrix]]) -> Iterator[Matrix]:
            """One at a time, or the layer would lie in memory twice."""
            for gate_up, down in experts:
                downs.append(down)
                yield gate_up

        run = range(0)
        wholes = self._reader.weights.in_order(partial(self._whole, read) for read in self._experts())
        for kind, experts in groupby(wholes, kind_of):
            downs: list[Matrix] = []
            gate_up = kernels.stack(gate_ups(experts))
            run = range(run.stop, run.stop + len(downs))
            yield run, kind, gate_up, kernels.stack(downs)
