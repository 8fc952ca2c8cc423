"""Reads the layers' matrices, which may be FP8 in the checkpoint, in memory, or both."""

import functools
import logging
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from afmesh.kernels import fp8
from afmesh.kernels.fp8 import Fp8
from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import Matrix
from afmesh.models.weights import Weights
from afmesh.spec.sizes import FP8_BLOCK

log = logging.getLogger(__name__)


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


class MatrixReader:
    """Returns FP8 only to kernels that can use it, and likewise bfloat16. Others get the model's dtype."""

    def __init__(self, weights: Weights, kernels: Kernels) -> None:
        self.weights = weights
        self._keep_fp8 = kernels.keeps_fp8
        self._keep_bfloat16 = kernels.keeps_bfloat16

    def read(
        self, name: str, shape: tuple[int, ...], *expert: int, rows: range | None = None, columns: range | None = None
    ) -> Matrix:
        """A part of a matrix, or of one expert's in a stack. `shape` is the whole tensor's."""
        weights, spans = self.weights, (rows or range(shape[-2]), columns or range(shape[-1]))
        stored_as = weights.stored_as(name)
        if not (stored := stored_as == fp8.DTYPE) and not weights.convert_to_fp8:
            part = (slice(span.start, span.stop) for span in spans)
            return weights.read(name, shape, *expert, *part, dtype=stored_as if self._keep_bfloat16 else None)

        # Whole blocks, so that a value is the same in every layout.
        blocks = [slice(span.start // FP8_BLOCK, -(-span.stop // FP8_BLOCK)) for span in spans]
        sizes = zip(blocks, shape[-2:], strict=True)
        window = [slice(span.start * FP8_BLOCK, min(span.stop * FP8_BLOCK, size)) for span, size in sizes]
        values = weights.read(name, shape, *expert, *window, dtype=fp8.DTYPE if stored else torch.float32)
        if stored:
            grid = (*shape[:-2], *(-(-size // FP8_BLOCK) for size in shape[-2:]))
            matrix = Fp8(values, weights.read(f"{name}_scale_inv", grid, *expert, *blocks, dtype=torch.float32))
        else:
            matrix = fp8.quantize(values)

        wanted = tuple(slice(span.start % FP8_BLOCK, span.start % FP8_BLOCK + len(span)) for span in spans)
        if not self._keep_fp8:
            return fp8.dequantize(matrix, weights.dtype)[wanted].contiguous()
        if any(span.start for span in wanted):
            return self._requantize(fp8.dequantize(matrix, torch.float32)[wanted])
        return Fp8(matrix.values[wanted].contiguous(), matrix.scales)

    def adopt(self, matrix: torch.Tensor) -> Matrix:
        """One that had to be rearranged after reading, in the format that `read` would have given."""
        if not self.weights.convert_to_fp8:
            return matrix
        return fp8.quantize(matrix) if self._keep_fp8 else self._dequantized(fp8.quantize(matrix))

    def _requantize(self, matrix: torch.Tensor) -> Fp8:
        if not self.weights.convert_to_fp8:  # a matrix that was quantized at load has no published scales to keep
            _warn_once("some FP8 matrices are cut or joined inside a block, so they are rounded to FP8 a second time")
        return fp8.quantize(matrix)

    def _dequantized(self, matrix: Matrix) -> torch.Tensor:
        return fp8.dequantize(matrix, self.weights.dtype) if isinstance(matrix, Fp8) else matrix

    def join(self, parts: Sequence[Matrix]) -> Matrix:
        """Concatenates their rows. The result is FP8 only if all parts are."""
        in_fp8 = [part for part in parts if isinstance(part, Fp8)]
        if len(in_fp8) < len(parts):
            return torch.cat([self._dequantized(part) for part in parts])
        if any(len(part.values) % FP8_BLOCK for part in in_fp8[:-1]):
            return self._requantize(torch.cat([fp8.dequantize(part, torch.float32) for part in in_fp8]))
        return Fp8(*map(torch.cat, zip(*in_fp8, strict=True)))

    def pad(self, matrix: Matrix, rows: int, columns: int) -> Matrix:
        """With zeros, up to this shape."""
        have = (matrix.values if isinstance(matrix, Fp8) else matrix).shape
        if have == (rows, columns):
            return matrix
        padded = F.pad(fp8.plain(matrix, torch.float32), (0, columns - have[1], 0, rows - have[0]))
        return self._requantize(padded) if isinstance(matrix, Fp8) else padded.to(matrix.dtype)

    def like(self, matrix: Matrix, other: Matrix) -> Matrix:
        """In the other's format, as one kernel is to read both."""
        if not isinstance(other, Fp8):
            return self._dequantized(matrix)
        if not isinstance(matrix, Fp8):
            _warn_once("this checkpoint keeps some experts in 16 bits beside others in FP8; they are converted to FP8")
        return matrix if isinstance(matrix, Fp8) else fp8.quantize(matrix)
