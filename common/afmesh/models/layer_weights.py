"""Reads what an attention worker holds of a layer, by the shapes that the spec declares."""

from collections.abc import Iterable

import torch
from torch import Tensor

from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import Matrix, Prepared, widened
from afmesh.models.matrices import MatrixReader
from afmesh.models.weights import Weights
from afmesh.spec.model import ModelSpec
from afmesh.spec.tensors import attention_tensors


class LayerWeights:
    """Names are those within `block`, or within the layer if there is none."""

    def __init__(self, spec: ModelSpec, layer: int, weights: Weights, kernels: Kernels, block: str = "") -> None:
        self.spec = spec
        self.kernels = kernels
        self.weights = weights
        self.reader = MatrixReader(weights, kernels)
        block += "." * bool(block)
        self._prefix = f"model.layers.{layer}.{block}"
        declared = attention_tensors(spec, weights.names(spec), layer).items()
        self._shapes = {name.removeprefix(block): shape for name, shape in declared if name.startswith(block)}

    def tensor(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        if self.weights.stored_format(self._prefix + name):  # as some checkpoints have their routers
            return widened(self.reader.read(self._prefix + name, self._shapes[name]), dtype or self.weights.dtype)
        return self.weights.read(self._prefix + name, self._shapes[name], dtype=dtype)

    def floats(self, name: str) -> Tensor | None:
        """In float32, or None if the layer has no such tensor."""
        return self.tensor(name, torch.float32) if name in self._shapes else None

    def norm(self, name: str) -> Tensor:
        return with_offset(self.tensor(f"{name}.weight"), self.spec)

    def matrix(self, name: str, rows: range | None = None) -> Matrix:
        return self.reader.read(f"{self._prefix}{name}.weight", self._shapes[f"{name}.weight"], rows=rows)

    def projection(self, *names: str) -> Prepared:
        """One that gives all their outputs, side by side."""
        return self.joined(map(self.matrix, names))

    def joined(self, parts: Iterable[Matrix]) -> Prepared:
        first, *others = parts
        return self.kernels.prepare(self.reader.join([first, *others]) if others else first)


def with_offset(weight: Tensor, spec: ModelSpec) -> Tensor:
    """A norm's weight. The sum is kept in float32, as 16 bits would lose most of a small weight."""
    return weight.float() + spec.norm_offset if spec.norm_offset else weight


def regrouped(groups: int, *widths: int) -> list[range]:
    """For rows that are stored as `groups` runs of these widths: all of the first kind, then all of the next."""
    step = sum(widths)
    starts = [
        (sum(widths[:kind]) + group * step, width) for kind, width in enumerate(widths) for group in range(groups)
    ]
    return [range(start, start + width) for start, width in starts]
