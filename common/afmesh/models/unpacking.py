"""Reads a part of a quantized matrix out of the tensors that its format lists, and no more of them than it needs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from afmesh.kernels import fp8, packed
from afmesh.kernels.fp8 import Fp8
from afmesh.kernels.packed import Packed
from afmesh.models.weights import FLOATS, Weights
from afmesh.runtime.errors import StartupError
from afmesh.spec.formats import Format, Piece, held_group
from afmesh.spec.sizes import FP8_BLOCK

_EVENS_FIRST = [0, 4, 1, 5, 2, 6, 3, 7]  # where each value lies in such a word


def as_slice(span: range, origin: int = 0) -> slice:
    return slice(span.start - origin, span.stop - origin)


def covering(span: range, step: int, size: int) -> range:
    """The whole steps that it touches."""
    return range(span.start // step * step, min(-(-span.stop // step) * step, size))


@dataclass(frozen=True)
class StoredMatrix:
    weights: Weights
    format: Format
    name: str
    shape: tuple[int, ...]  # of the whole stack, if it is one expert's of a stack
    expert: tuple[int, ...] = ()

    def _entries(self, piece: Piece, rows: range, columns: range, *dtypes: torch.dtype) -> Tensor:
        """[rows, columns] of those that cover this part."""
        steps = piece.rows or self.shape[-2], piece.columns or self.shape[-1]
        part = [
            slice(own.start // step, -(-own.stop // step)) for own, step in zip((rows, columns), steps, strict=True)
        ]
        part = part[::-1] if piece.transposed else part
        entries = self.weights.read_stored(piece.named(self.name), piece.shape(self.shape), dtypes, *self.expert, *part)
        return entries.T if piece.transposed else entries

    def _integers(self, words: Tensor) -> Tensor:
        """uint8 [n, several * m], of words [n, m] whose lowest bits come first."""
        values = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
        if self.format.bits == 4:
            values = packed.to_nibbles(values)
        return values.unflatten(1, (-1, 8))[..., _EVENS_FIRST].flatten(1) if self.format.evens_first else values

    def _values(self, rows: range, columns: range, paired: bool = False) -> Tensor:
        """Their codes as uint8, or with `paired` two to a byte."""
        piece, element = self.format.values, self.format.element
        words = self._entries(piece, rows, columns, {"fp8": fp8.DTYPE, "fp4": torch.uint8}.get(element, torch.int32))
        if piece.rows > 1:
            values = self._integers(words.T).T[rows.start % piece.rows :][: len(rows)]
            return packed.from_nibbles(values).contiguous() if paired else values
        first = columns.start % piece.columns
        if paired:
            codes = words.contiguous().view(-1).view(torch.uint8).view(len(rows), -1)
            return codes[:, first // 2 : (first + len(columns)) // 2]
        return self._integers(words)[:, first : first + len(columns)]

    def _owners(self, span: range, step: int, every: int) -> Tensor | slice:
        """For every so many places of `span`, which of the entries that cover it they belong to."""
        if step == every and not span.start % step:
            return slice(None)
        return torch.arange(span.start, span.stop, every, device=self.weights.device) // step - span.start // step

    def _scales(self, rows: range, columns: range, height: int, width: int) -> Tensor:
        """One for each block of that size, which must lie within one of the format's."""
        piece, rest = self.format.scales, (torch.uint8, fp8.DTYPE) if self.format.element == "fp4" else FLOATS
        scales = self._entries(piece, rows, columns, torch.float8_e8m0fnu, *rest)
        if scales.dtype == fp8.DTYPE:
            scales = scales.bfloat16()  # which loses nothing
        elif scales.dtype == torch.float8_e8m0fnu:
            scales = scales.view(torch.uint8)
        scales = scales[self._owners(rows, piece.rows or self.shape[-2], height)]
        return scales[:, self._owners(columns, piece.columns or self.shape[-1], width)]

    def _zeros(self, rows: range, columns: range, width: int) -> Tensor | None:
        if (piece := self.format.zeros) is None:
            return None
        words = self._entries(piece, rows, columns, torch.int32)
        if self.format.zeros_less_one:  # added to the whole word, as a zero of 0 has borrowed from its neighbour
            words = words + (0x11111111 if self.format.bits == 4 else 0x01010101)
        zeros = self._integers(words.T).T[rows.start % piece.rows :][: len(rows)]
        return zeros[:, self._owners(columns, piece.columns or self.shape[-1], width)]

    def _factors(self, rows: range) -> Tensor | None:
        if (piece := self.format.factor) is None:
            return None
        factor = self._entries(piece, rows, range(1), *FLOATS).float().view(1)
        return (1 / factor if self.format.factor_divides else factor).expand(len(rows))

    def order(self) -> Tensor | None:
        """The columns, sorted so that groups are runs. None if they are already."""
        if (piece := self.format.groups) is None:
            return None
        groups = self._entries(piece, range(1), range(self.shape[-1]), torch.int32)[0]
        runs = torch.arange(len(groups), device=groups.device, dtype=torch.int32) // self.format.group
        if groups.equal(runs):
            return None
        ranked, order = groups.sort(stable=True)
        if not ranked.equal(runs):
            raise StartupError(f"{piece.named(self.name)} does not put {self.format.group} columns in each group")
        return order.int()

    def _sorted_values(self, rows: range, columns: range, order: Tensor) -> Tensor:
        return self._values(rows, range(self.shape[-1]))[:, order[as_slice(columns)]]

    def packed(self, rows: range, columns: range, order: Tensor | None) -> Packed:
        """Of 4-bit values. With `order`, `columns` counts in it."""
        if order is None:
            codes = self._values(rows, columns, paired=True)
        else:
            codes = packed.from_nibbles(self._sorted_values(rows, columns, order))
        group = held_group(self.format.group, columns.start if self.format.group else 0)
        scales, zeros = self._scales(rows, columns, 1, group), self._zeros(rows, columns, group)
        return Packed(codes, scales, group, self.format.element == "fp4", zeros, self._factors(rows))

    def blocks(self, rows: range, columns: range) -> Fp8:
        """Of FP8 values, from the corner of a block."""
        scales = packed.float_scales(self._scales(rows, columns, FP8_BLOCK, FP8_BLOCK))
        return Fp8(self._entries(self.format.values, rows, columns, fp8.DTYPE), scales.contiguous())

    def widened(self, rows: range, columns: range, order: Tensor | None) -> Tensor:
        """In float32, whatever the format and the part. With `order`, `columns` counts in it."""
        own = self.format
        codes = self._values(rows, columns) if order is None else self._sorted_values(rows, columns, order)
        if own.element == "fp8":
            values = codes.view(fp8.DTYPE).float()
        elif own.element == "fp4":
            values = packed.fp4_values(codes)
        else:
            zeros = self._zeros(rows, columns, 1)
            values = codes.float() - (1 << own.bits - 1 if zeros is None else zeros)
        scales, factors = packed.float_scales(self._scales(rows, columns, 1, 1)), self._factors(rows)
        return values * (scales if factors is None else scales * factors[:, None])
