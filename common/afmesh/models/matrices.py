"""Reads the layers' matrices, which may be quantized in the checkpoint, in memory, or both."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from afmesh.kernels import fp8, packed
from afmesh.kernels.fp8 import Fp8
from afmesh.kernels.packed import Packed
from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import Matrix, widened
from afmesh.models.unpacking import StoredMatrix, as_slice, covering
from afmesh.models.weights import Weights
from afmesh.spec.formats import Format, held_group
from afmesh.spec.sizes import FP8_BLOCK, GROUPS

log = logging.getLogger(__name__)


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


class MatrixReader:
    """Returns a format only to kernels that can use it, and likewise bfloat16. Others get the model's dtype."""

    def __init__(self, weights: Weights, kernels: Kernels) -> None:
        self.weights = weights
        self._kept = {"fp8": kernels.keeps_fp8, "packed": kernels.keeps_packed, None: False}
        self._keep_bfloat16 = kernels.keeps_bfloat16

    def stored(self, name: str, shape: tuple[int, ...], *expert: int) -> StoredMatrix | None:
        """None unless the checkpoint has it quantized."""
        own = self.weights.stored_format(name)
        return StoredMatrix(self.weights, own, name, shape, expert) if own else None

    def read(
        self, name: str, shape: tuple[int, ...], *expert: int, rows: range | None = None, columns: range | None = None
    ) -> Matrix:
        """A part of a matrix, or of one expert's in a stack. `shape` is the whole tensor's.

        Where the groups are not runs of columns, `columns` counts in the matrix's `order`.
        """
        weights, spans = self.weights, (rows or range(shape[-2]), columns or range(shape[-1]))
        if stored := self.stored(name, shape, *expert):
            return self._unpack(stored, *spans, sorted_columns=columns is not None)
        if (target := weights.target_format(name)) is None:
            dtype = weights.stored_as(name) if self._keep_bfloat16 else None
            return weights.read(name, shape, *expert, *map(as_slice, spans), dtype=dtype)
        window = _whole_blocks(target, *spans, shape)
        return self._convert(
            weights.read(name, shape, *expert, *map(as_slice, window), dtype=torch.float32), target, spans, window
        )

    def read_transposed(self, name: str, shape: tuple[int, ...], expert: int, rows: range, columns: range) -> Matrix:
        """Like `read`, for a stack that is stored as [experts, inputs, outputs] unless it is quantized."""
        if stored := self.stored(name, shape, expert):
            return self._unpack(stored, rows, columns, sorted_columns=True)
        target = self.weights.target_format(name)
        window = _whole_blocks(target, rows, columns, shape) if target else (rows, columns)
        matrix = self.weights.read(name, (shape[0], shape[2], shape[1]), expert, *map(as_slice, window[::-1])).T
        return self._convert(matrix.contiguous(), target, (rows, columns), window) if target else matrix.contiguous()

    def _unpack(self, stored: StoredMatrix, rows: range, columns: range, sorted_columns: bool) -> Matrix:
        if stored.format.kernel == "fp8":
            window = _whole_blocks(stored.format, rows, columns, stored.shape)
            return self._cut_blocks(stored.blocks(*window), (rows, columns), window)
        order = stored.order()
        inputs = None if sorted_columns else order
        if self._packs(stored.format, columns):
            return replace(stored.packed(rows, columns, order), order=inputs)
        matrix = stored.widened(rows, columns, order).to(self.weights.dtype)
        return (matrix if inputs is None else matrix[:, inputs.argsort()]).contiguous()

    def _packs(self, own: Format, columns: range) -> bool:
        if not self._kept[own.kernel]:
            return False
        if odd := columns.start % GROUPS[-1] or columns.stop % GROUPS[-1]:
            _warn_once(f"some 4-bit matrices are widened in memory, as their width is no multiple of {GROUPS[-1]}")
        return not odd

    def _convert(self, matrix: Tensor, target: Format, spans: Sequence[range], window: Sequence[range]) -> Matrix:
        """`matrix` is the window of whole blocks or groups around the wanted spans."""
        if target.bits == 8:
            return self._cut_blocks(fp8.quantize(matrix), spans, window)
        rounded = packed.quantize(F.pad(matrix, (0, matrix.shape[1] % 2)), target)
        wanted = as_slice(spans[1], window[1].start)
        if self._packs(target, spans[1]):
            return rounded.columns(wanted)
        return packed.widen(rounded, self.weights.dtype)[:, wanted].contiguous()

    def _cut_blocks(self, matrix: Fp8, spans: Sequence[range], window: Sequence[range]) -> Matrix:
        wanted = tuple(as_slice(span, around.start) for span, around in zip(spans, window, strict=True))
        if not self._kept["fp8"]:
            return fp8.dequantize(matrix, self.weights.dtype)[wanted].contiguous()
        if any(span.start for span in wanted):
            return self._requantize(fp8.dequantize(matrix, torch.float32)[wanted])
        return Fp8(matrix.values[wanted].contiguous(), matrix.scales)

    def _requantize(self, matrix: Tensor) -> Fp8:
        if not self.weights.conversion.rules:  # a matrix that was quantized at load has no published scales to keep
            _warn_once("some FP8 matrices are cut or joined inside a block, so they are rounded to FP8 a second time")
        return fp8.quantize(matrix)

    def plain(self, matrix: Matrix) -> Tensor:
        """For one that cannot stay in its format."""
        if isinstance(matrix, Packed):
            _warn_once("some 4-bit matrices are widened in memory, as one kernel reads them with others that differ")
        return matrix if isinstance(matrix, Tensor) else widened(matrix, self.weights.dtype)

    def rows(self, matrix: Matrix, chosen: slice | Tensor) -> Matrix:
        if isinstance(matrix, Fp8):
            return self._requantize(fp8.dequantize(matrix, torch.float32)[chosen])
        return matrix.rows(chosen) if isinstance(matrix, Packed) else matrix[chosen].contiguous()

    def join(self, parts: Sequence[Matrix]) -> Matrix:
        """Concatenates their rows. The result has a format only if all parts have it."""
        in_fp8 = [part for part in parts if isinstance(part, Fp8)]
        in_4_bits = [part for part in parts if isinstance(part, Packed)]
        if len(in_4_bits) == len(parts) and (joined := packed.join(in_4_bits)):
            return joined
        if len(in_fp8) < len(parts):
            return torch.cat([self.plain(part) for part in parts])
        if any(len(part.values) % FP8_BLOCK for part in in_fp8[:-1]):
            return self._requantize(torch.cat([fp8.dequantize(part, torch.float32) for part in in_fp8]))
        return Fp8(*map(torch.cat, zip(*in_fp8, strict=True)))

    def pad(self, matrix: Matrix, rows: int, columns: int) -> Matrix:
        """With zeros, up to this shape."""
        have = (matrix.values if isinstance(matrix, Fp8) else matrix).shape
        if have == (rows, columns):
            return matrix
        if isinstance(matrix, Packed) and not columns % GROUPS[-1]:
            return matrix.padded(rows, columns)
        padded = F.pad(widened(matrix, torch.float32), (0, columns - have[1], 0, rows - have[0]))
        if isinstance(matrix, Fp8):
            return self._requantize(padded)
        return padded.to(matrix.dtype if isinstance(matrix, Tensor) else self.weights.dtype)

    def like(self, matrix: Matrix, other: Matrix) -> Matrix:
        """In FP8 if the other is, and else plain, as one kernel is to read both."""
        if not isinstance(other, Fp8):
            return self.plain(matrix)
        if isinstance(matrix, Fp8):
            return matrix
        _warn_once("this checkpoint keeps some experts in 16 bits beside others in FP8; they are converted to FP8")
        return fp8.quantize(self.plain(matrix))


def _whole_blocks(own: Format, rows: range, columns: range, shape: tuple[int, ...]) -> tuple[range, range]:
    """Around a part, so that a value is the same in every layout."""
    height, width = (FP8_BLOCK, FP8_BLOCK) if own.bits == 8 else (1, held_group(own.group))
    return covering(rows, height, shape[-2]), covering(columns, width, shape[-1])
