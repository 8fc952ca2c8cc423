"""The CPU's kernels: the reference, with matrix products by oneDNN.

torch sends float32 products to MKL, which takes two to three times as long for the few rows of a decode step.
"""

import torch
from torch import Tensor

from afmesh.kernels.reference import Kernels


class OneDnnKernels(Kernels):
    @staticmethod
    def supports(dtype: torch.dtype) -> bool:
        if not torch.backends.mkldnn.is_available():
            return False
        return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())

    def prepare(self, weight: Tensor) -> Tensor:
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        return packed

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        out: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        return out
