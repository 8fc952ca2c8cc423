"""Rounding to FP8, and reading slices of an FP8 checkpoint."""

import pytest
import torch

from afmesh.kernels import fp8
from afmesh.kernels.reference import Kernels
from afmesh.kernels.triton.kernels import TritonKernels
from afmesh.kernels.types import widened
from afmesh.models.matrices import MatrixReader
from afmesh.models.weights import Checkpoint
from afmesh.spec.formats import ALL_FP8, UNQUANTIZED
from afmesh.spec.source import ModelSource

CPU = torch.device("cpu")


def test_rounding_twice_changes_nothing():
    matrix = torch.randn(200, 300) * torch.logspace(-1, 1, 300)
    once = fp8.dequantize(fp8.quantize(matrix), torch.float32)
    assert 0.01 < (once - matrix).norm() / matrix.norm() < 0.03
    assert fp8.dequantize(fp8.quantize(once), torch.float32).equal(once)


@pytest.mark.parametrize("kernels", [Kernels(), TritonKernels()], ids=["widened", "kept"])
@pytest.mark.parametrize("stored", [True, False], ids=["stored", "converted"])
@pytest.mark.parametrize("columns", [range(320), range(128, 320), range(128), range(48, 200)], ids=str)
def test_a_slice_holds_the_values_of_the_whole(fp8_pair, kernels, stored, columns):
    name, shape = "model.layers.0.mlp.down_proj.weight", (256, 320)
    narrow, wide = (ModelSource(folder) for folder in fp8_pair("step3"))
    whole = Checkpoint(wide, torch.float32, CPU).read(name, shape)
    expected = (whole if stored else fp8.dequantize(fp8.quantize(whole), torch.float32))[:, columns]
    weights = Checkpoint(narrow if stored else wide, torch.float32, CPU, UNQUANTIZED if stored else ALL_FP8)
    part = MatrixReader(weights, kernels).read(name, shape, columns=columns)
    assert isinstance(part, fp8.Fp8) == kernels.keeps_fp8
    rounded_again = kernels.keeps_fp8 and columns.start % 128
    error = (widened(part, torch.float32) - expected).norm() / expected.norm()
    assert error <= (0 if not rounded_again else 0.03 if stored else 1e-4)
