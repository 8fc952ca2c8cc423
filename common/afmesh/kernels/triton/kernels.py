"""The CUDA backend. Dense matrix products stay with cuBLAS."""

from collections.abc import Iterable

import torch
from torch import Tensor

from afmesh.kernels.reference import Kernels
from afmesh.kernels.triton import adjusting, attention, experts, gating, norm, rotary, sampling


class TritonKernels(Kernels):
    add_norm = staticmethod(norm.add_norm)
    rotate_and_store = staticmethod(rotary.rotate_and_store)
    attend = staticmethod(attention.attend)
    gate = staticmethod(gating.gate)
    swiglu = staticmethod(experts.swiglu)
    sum_choices = staticmethod(experts.sum_choices)
    experts = staticmethod(experts.experts)
    adjust = staticmethod(adjusting.adjust)
    sample = staticmethod(sampling.sample)

    def stack(self, matrices: Iterable[Tensor]) -> Tensor:
        return torch.stack(list(matrices))
