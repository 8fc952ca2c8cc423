"""The CUDA backend. Dense products with 16-bit matrices stay with cuBLAS."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor

from afmesh.kernels.fp8 import Fp8
from afmesh.kernels.reference import Kernels
from afmesh.kernels.triton import (
    activation,
    adjusting,
    attention,
    convolution,
    delta,
    experts,
    fp8,
    fp8_experts,
    gating,
    indexer,
    norm,
    rotary,
    sampling,
)
from afmesh.kernels.types import Matrix, Prepared


class TritonKernels(Kernels):
    add_norm = staticmethod(norm.add_norm)
    gated_norm = staticmethod(norm.gated_norm)
    norm = staticmethod(norm.norm)
    rotate_and_store = staticmethod(rotary.rotate_and_store)
    rotate_and_store_latent = staticmethod(rotary.rotate_and_store_latent)
    attend = staticmethod(attention.attend)
    pick_tokens = staticmethod(indexer.pick_tokens)
    convolve = staticmethod(convolution.convolve)
    delta_rule = staticmethod(delta.delta_rule)
    gate = staticmethod(gating.gate)
    activate = staticmethod(activation.activate)
    sum_choices = staticmethod(experts.sum_choices)
    experts = staticmethod(experts.experts)
    adjust = staticmethod(adjusting.adjust)
    sample = staticmethod(sampling.sample)

    def __init__(self, keeps_fp8: bool = True) -> None:
        self.keeps_fp8 = keeps_fp8

    def stack(self, matrices: Iterable[Matrix]) -> Matrix:
        listed = list(matrices)
        if isinstance(listed[0], Fp8):
            return fp8_experts.stack(cast(list[Fp8], listed))
        return torch.stack(cast(list[Tensor], listed))

    def linear(self, x: Tensor, weight: Prepared, bias: Tensor | None = None) -> Tensor:
        if not isinstance(weight, Fp8):
            return super().linear(x, weight, bias)
        out = fp8.linear(x, weight)
        return out if bias is None else out.add_(bias)

    def linear_in_float32(self, x: Tensor, weight: Prepared) -> Tensor:
        if x.dtype == torch.float32:
            return self.linear(x, weight)
        return torch.mm(x, cast(Tensor, weight).T, out_dtype=torch.float32)
