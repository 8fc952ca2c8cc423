"""Number formats as data: the tensors that store a matrix, where it can be cut, and the bytes that it takes.

models/unpacking.py reads any of them by this description.
"""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from afmesh.spec.mixers import Shape
from afmesh.spec.sizes import FP8_BLOCK, GROUPS

Element = Literal["int4", "int8", "fp4", "fp8"]
ALL = 0  # of a matrix's rows or columns


class Piece(NamedTuple):
    """One of the tensors that store a matrix [outputs, inputs]. Each entry covers so many rows and columns."""

    name: str  # from the matrix's {name}, or from its {module}, which lacks ".weight"
    rows: int = 1
    columns: int = 1
    transposed: bool = False
    tail: Shape = ()  # of an entry

    def named(self, matrix: str) -> str:
        return self.name.format(name=matrix, module=matrix.removesuffix(".weight"))

    def shape(self, matrix: Shape) -> Shape:
        """Checkpoints differ in which sizes of one they leave out."""
        grid = [-(-size // (step or size)) for size, step in zip(matrix[-2:], (self.rows, self.columns), strict=True)]
        return (*matrix[:-2], *(reversed(grid) if self.transposed else grid), *self.tail)


@dataclass(frozen=True)
class Format:
    """A weight is (value - zero) * scale * factor. Without stored zeros, an integer's is the middle of its range."""

    name: str
    element: Element
    values: Piece
    scales: Piece
    zeros: Piece | None = None  # several rows to a word
    groups: Piece | None = None  # each column's group, where those are not runs of columns
    factor: Piece | None = None
    factor_divides: bool = False
    zeros_less_one: bool = False
    evens_first: bool = False  # whether a word holds its values in the order 0, 2, 4, 6, 1, 3, 5, 7

    @property
    def bits(self) -> int:
        return 4 if self.element in ("int4", "fp4") else 8

    @property
    def group(self) -> int:
        """The columns that share a scale."""
        return self.scales.columns

    def pieces(self) -> list[Piece]:
        return [piece for piece in (self.values, self.scales, self.zeros, self.groups, self.factor) if piece]

    @property
    def kernel(self) -> Literal["fp8", "packed"] | None:
        """Which kind of kernel multiplies it as it is. Without one, it is widened while loading."""
        if self.bits == 4:
            return None if self.group % GROUPS[-1] else "packed"
        in_blocks = not self.scales.rows % FP8_BLOCK and not self.group % FP8_BLOCK
        return "fp8" if self.element == "fp8" and in_blocks else None

    @property
    def value_bytes(self) -> float:
        """In a GPU's memory, with its part of a scale and a zero."""
        if self.bits == 8:
            return 1
        return 0.5 + (1 if self.element == "fp4" else 4 if self.zeros else 2) / held_group(self.group)


def held_group(*edges: int) -> int:
    """The largest group that kernels take, and that has an edge at each of these columns."""
    return next(group for group in GROUPS if not any(edge % group for edge in edges))


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


BLOCK_FP8 = Format("fp8", "fp8", Piece("{name}"), Piece("{name}_scale_inv", FP8_BLOCK, FP8_BLOCK))
MXFP4 = Format("mxfp4", "fp4", Piece("{name}_blocks", 1, 32, tail=(16,)), Piece("{name}_scales", 1, 32))
INT4 = Format("int4", "int4", Piece("{name}_packed", 1, 8), Piece("{name}_scale", 1, 32))

Rule = tuple[str, Format | None]  # for the modules whose names begin with a match of this expression


@dataclass(frozen=True)
class Quantization:
    """Which of a model's matrices have which format. The first rule that fits counts."""

    rules: tuple[Rule, ...] = ()

    @functools.cached_property
    def formats(self) -> list[Format]:
        return list(dict.fromkeys(own for _, own in self.rules if own))

    @property
    def name(self) -> str:
        return " and ".join(dict.fromkeys(own.name for own in self.formats))

    @property
    def has_packed(self) -> bool:
        return any(own.kernel == "packed" for own in self.formats)

    def format_of(self, matrix: str) -> Format | None:
        """By its stored name. None is the model's dtype."""
        module = matrix.removesuffix(".weight")
        return next((own for pattern, own in self._compiled if pattern.match(module)), None)

    def stored_format(self, matrix: str, stored: Collection[str]) -> Format | None:
        """What is stored counts for more than the rules, which often leave routers out, or name modules otherwise."""
        found = [
            own for own in self.formats if own.values.named(matrix) in stored and own.scales.named(matrix) in stored
        ]
        if len(found) > 1 and (meant := self.format_of(matrix)) in found:
            return meant
        return found[0] if found else None

    def as_held(self, fp8: bool, packed: bool = True) -> "Quantization":
        """By a worker that has, or lacks, these kinds of kernel."""
        kept = {"fp8": fp8, "packed": packed, None: False}
        return replace(
            self, rules=tuple((pattern, own if own and kept[own.kernel] else None) for pattern, own in self.rules)
        )

    @functools.cached_property
    def _compiled(self) -> list[tuple[re.Pattern[str], Format | None]]:
        return [(re.compile(pattern), own) for pattern, own in self.rules]


UNQUANTIZED = Quantization()
ALL_FP8 = Quantization((("", BLOCK_FP8),))
