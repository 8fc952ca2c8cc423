"""The kernels for a CPU without a C compiler: the reference, with matrix products by oneDNN.

torch sends float32 products to MKL, which takes two to three times as long for the few rows of a decode step.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import PLAIN, ExpertForm, Matrices, Matrix, Prepared, Routed


class OneDnnKernels(Kernels):
    @staticmethod
    def supports(dtype: torch.dtype) -> bool:
        if not torch.backends.mkldnn.is_available():
            return False
        return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())

    def prepare(self, weight: Matrix) -> Tensor:
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        return packed

    def linear(self, x: Tensor, weight: Prepared, bias: Tensor | None = None) -> Tensor:
        out: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        return out

    def experts(
        self, routed: Routed, gate_up: Matrices, down: Matrices, load: Tensor, form: ExpertForm = PLAIN
    ) -> Tensor:
        if form.gate_up_bias is not None:
            return super().experts(routed, gate_up, down, load, form)
        assert isinstance(gate_up, list)
        assert isinstance(down, list)
        tokens, top_k = routed.experts.shape
        pairs, counts, weights = _sort_pairs(routed, load)
        out = routed.hidden.new_empty(tokens * top_k, routed.hidden.shape[1])
        if used := [expert for expert, count in enumerate(counts) if count]:
            sizes = [counts[expert] for expert in used]
            if tokens == 1:
                groups = [routed.hidden] * len(used)
            else:
                groups = list(routed.hidden.index_select(0, torch.from_numpy(pairs // top_k)).split(sizes))
            up = torch.cat([self.linear(x, gate_up[expert]) for expert, x in zip(used, groups, strict=True)])
            inner = self.activate(up, form.activation).mul_(weights)
            results = [self.linear(x, down[expert]) for expert, x in zip(used, inner.split(sizes), strict=True)]
            out.view(torch.uint8).numpy()[pairs] = torch.cat(results).view(torch.uint8).numpy()
        return out.view(tokens, top_k, -1)


def _sort_pairs(routed: Routed, load: Tensor) -> tuple[NDArray[np.int64], list[int], Tensor]:
    """The pairs that have an expert, how many each expert has, and their weights [pairs, 1]. Adds to `load`.

    In numpy, because on a few numbers torch's operators cost far more.
    """
    chosen, totals = routed.experts.numpy().ravel(), load.numpy()
    counts = np.bincount(chosen + 1, minlength=totals.shape[1] + 1)
    pairs, counts = chosen.argsort(kind="stable")[counts[0] :], counts[1:]
    totals[0] += counts
    totals[1] += counts > 0
    return pairs, counts.tolist(), torch.from_numpy(routed.weights.numpy().ravel()[pairs, None])
