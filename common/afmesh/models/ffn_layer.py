"""What a shard holds of one layer. It never changes: other experts make another, beside the one that serves."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import ExpertForm, Matrices, Prepared, Routed
from afmesh.models.ffn_weights import FfnWeights
from afmesh.models.unpacking import as_slice
from afmesh.spec.model import ModelSpec


class Stack(NamedTuple):
    """Experts that one kernel reads."""

    ids: Sequence[int]
    kind: object
    gate_up: Matrices
    down: Matrices
    form: ExpertForm


def read_stacks(reader: FfnWeights, ids: Sequence[int], kernels: Kernels) -> Iterator[Stack]:
    activation, *biases = reader.form()
    for run, kind, gate_up, down in reader.stacks(kernels):
        form = ExpertForm(activation, *(None if bias is None else bias[as_slice(run)] for bias in biases))
        yield Stack(ids[as_slice(run)], kind, gate_up, down, form)


def restack(stacks: Iterable[Stack], wanted: Sequence[int], kernels: Kernels) -> Iterator[Stack]:
    """The wanted experts among them, in one stack for each kind."""
    by_kind: dict[object, list[tuple[Stack, int]]] = {}
    for stack in stacks:
        by_kind.setdefault(stack.kind, []).extend((stack, at) for at, own in enumerate(stack.ids) if own in wanted)
    for kind, chosen in by_kind.items():
        if chosen:
            activation, *biases = zip(*(stack.form for stack, _ in chosen), strict=True)
            rows = [at for _, at in chosen]
            picked = (
                None if own[0] is None else torch.stack([bias[at] for bias, at in zip(own, rows, strict=True)])
                for own in biases
            )
            yield Stack(
                [stack.ids[at] for stack, at in chosen],
                kind,
                kernels.pick([(stack.gate_up, at) for stack, at in chosen]),
                kernels.pick([(stack.down, at) for stack, at in chosen]),
                ExpertForm(activation[0], *picked),
            )


class FfnLayer:
    def __init__(
        self, spec: ModelSpec, kernels: Kernels, device: torch.device,
        stacks: Iterable[Stack] = (), dense: tuple[Prepared, Prepared] | None = None,
    ) -> None:  # fmt: skip
        self._spec = spec
        self._kernels = kernels
        self._dense = dense
        self.stacks = list(stacks)
        self.ids = [0] if dense else [own for stack in self.stacks for own in stack.ids]
        # For each of a stack's experts: the tokens that it got, and the batches that used it.
        self._loads = [torch.zeros((2, len(stack.ids)), dtype=torch.int64, device=device) for stack in self.stacks]
        # Each id's place among those above. The last entry stands for all ids that are larger, and for -1.
        places = np.full(max(spec.experts + spec.shared_pieces, 1) + 1, -1, np.int32)
        places[self.ids] = range(len(self.ids))
        self.places = torch.from_numpy(places).to(device)

    @property
    def shape(self) -> object:
        """Layers of one shape use the same compiled kernels."""
        return self._dense is None, *((stack.kind, len(stack.ids)) for stack in self.stacks)

    @property
    def is_dense(self) -> bool:
        return self._dense is not None

    @property
    def mlps(self) -> list[Stack]:
        """Its stacks, or on a CPU a dense MLP as a stack of one."""
        return [Stack([0], None, *self._dense, ExpertForm(self._spec.activation))] if self._dense else self.stacks

    @property
    def bytes(self) -> int:
        return _bytes([self._dense, [(stack.gate_up, stack.down) for stack in self.stacks]])

    def parts(self, routed: Routed) -> Tensor:
        """[tokens, choices, hidden], for `sum_choices`. Experts are named by their places."""
        kernels = self._kernels
        if self._dense is not None:
            inner = kernels.activate(kernels.linear(routed.hidden, self._dense[0]), self._spec.activation)
            return kernels.linear(inner, self._dense[1])[:, None]
        if len(self.stacks) == 1:
            _, _, gate_up, down, form = self.stacks[0]
            return kernels.experts(routed, gate_up, down, self._loads[0], form)
        out, first = None, 0
        for (ids, _, gate_up, down, form), load in zip(self.stacks, self._loads, strict=True):
            inside = (routed.experts >= first) & (routed.experts < first + len(ids))
            own = routed._replace(experts=torch.where(inside, routed.experts - first, -1))
            parts = kernels.experts(own, gate_up, down, load, form)
            out = parts if out is None else torch.where(inside[..., None], parts, out, out=out)
            first += len(ids)
        return routed.hidden.contiguous()[:, None] if out is None else out  # with no experts, none of it is added

    def forward(self, routed: Routed) -> Tensor:
        return self._kernels.sum_choices(self.parts(routed), routed.experts).to(routed.hidden.dtype)

    def bind(self, rows: Routed, out: Tensor) -> Callable[[int], None] | None:
        """`forward` as one call, from the first so many `rows` into `out`, where the kernels have that."""
        if len(self.stacks) != 1:
            return None
        _, _, gate_up, down, form = self.stacks[0]
        return self._kernels.bind_experts(rows, out, gate_up, down, self._loads[0], form)

    def count(self, tokens: Tensor) -> None:
        """Adds a batch that was computed elsewhere, by the tokens of each place."""
        for load, own in zip(self._loads, tokens.split([len(stack.ids) for stack in self.mlps]), strict=False):
            load.add_(torch.stack([own, own > 0]))

    def forget_counts(self) -> None:
        for load in self._loads:
            load.zero_()

    def usage(self) -> NDArray[np.int64]:
        """[2, experts]: the tokens that each routed expert got, and the batches that read it."""
        usage = np.zeros((2, self._spec.experts + self._spec.shared_pieces), np.int64)
        for stack, load in zip(self.stacks, self._loads, strict=True):
            usage[:, stack.ids] = load.cpu().numpy()
        return usage[:, : self._spec.experts]


def _bytes(held: object) -> int:
    if isinstance(held, Tensor):
        return held.numel() * held.element_size()
    return sum(map(_bytes, held)) if isinstance(held, list | tuple) else 0
