"""The CUDA backend. Dense products with 16-bit matrices, but for the smallest, stay with cuBLAS."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from afmesh.kernels.fp8 import Fp8
from afmesh.kernels.packed import Packed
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
    packed,
    rotary,
    sampling,
    single,
    strips,
    uploading,
)
from afmesh.kernels.types import PLAIN, ExpertForm, Matrices, Matrix, Prepared, Routed, Strips


class TritonKernels(Kernels):
    keeps_packed = True

    add_norm = staticmethod(norm.add_norm)
    gated_norm = staticmethod(norm.gated_norm)
    norm = staticmethod(norm.norm)
    rotate_and_store = staticmethod(rotary.rotate_and_store)
    rotate_and_store_latent = staticmethod(rotary.rotate_and_store_latent)
    attend = staticmethod(attention.attend)
    attend_expanded = staticmethod(attention.attend_expanded)
    pick_tokens = staticmethod(indexer.pick_tokens)
    convolve = staticmethod(convolution.convolve)
    delta_rule = staticmethod(delta.delta_rule)
    gate = staticmethod(gating.gate)
    activate = staticmethod(activation.activate)
    sum_choices = staticmethod(experts.sum_choices)
    upload = staticmethod(uploading.upload)
    adjust = staticmethod(adjusting.adjust)
    sample = staticmethod(sampling.sample)

    def __init__(self, keeps_fp8: bool = True, dtype: torch.dtype = torch.bfloat16) -> None:
        """4-bit matrices are prepared for inputs of `dtype`."""
        self.keeps_fp8 = keeps_fp8
        self._dtype = dtype

    def prepare(self, weight: Matrix) -> Prepared:
        return strips.stack([weight], self._dtype) if isinstance(weight, Packed) else weight

    def stack(self, matrices: Iterable[Matrix]) -> Prepared:
        listed = list(matrices)
        if isinstance(listed[0], Fp8):
            return fp8_experts.stack(cast(list[Fp8], listed))
        if isinstance(listed[0], Packed):
            return strips.stack(cast(list[Packed], listed), self._dtype)
        return torch.stack(cast(list[Tensor], listed))

    def pick(self, chosen: Sequence[tuple[Matrices, int]]) -> Prepared:
        if isinstance(first := chosen[0][0], Strips):
            return strips.pick(cast(list[tuple[Strips, int]], chosen))
        if isinstance(first, Fp8):
            return self.stack(Fp8(own.values[at], own.scales[at]) for own, at in cast(list[tuple[Fp8, int]], chosen))
        return self.stack(cast(Tensor, own)[at] for own, at in chosen)

    def linear(self, x: Tensor, weight: Prepared, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, Strips):
            assert x.dtype == self._dtype
            out = packed.linear(x, weight)
        elif isinstance(weight, Fp8):
            out = fp8.linear(x, weight)
        elif single.suits(x, cast(Tensor, weight)):
            return single.linear(x, cast(Tensor, weight), bias, x.dtype)
        else:
            return super().linear(x, weight, bias)
        return out if bias is None else out.add_(bias)

    def experts(
        self, routed: Routed, gate_up: Matrices, down: Matrices, load: Tensor, form: ExpertForm = PLAIN
    ) -> Tensor:
        if isinstance(gate_up, Strips) and isinstance(down, Strips):
            assert routed.hidden.dtype == self._dtype
            return packed.experts(routed, gate_up, down, load, form)
        if (
            isinstance(gate_up, Tensor)
            and isinstance(down, Tensor)
            and all(single.suits(routed.hidden, own) for own in (gate_up, down))
        ):
            return single.experts(routed, gate_up, down, load, form)
        return experts.experts(routed, gate_up, down, load, form)

    def linear_in_float32(self, x: Tensor, weight: Prepared) -> Tensor:
        if x.dtype == torch.float32:
            return self.linear(x, weight)
        if single.suits(x, cast(Tensor, weight)):
            return single.linear(x, cast(Tensor, weight), None, torch.float32)
        return torch.mm(x, cast(Tensor, weight).T, out_dtype=torch.float32)
