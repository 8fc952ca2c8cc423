"""Lets a kernel start while the one before it still runs: CUDA's programmatic dependent launch, from Hopper on.

A decode step is hundreds of kernels of a few microseconds, so the gaps between them count. Every program of a
`chained` kernel must call `follow` or `lead` before it returns, writes, or reads what this step has computed.
"""

import functools
from collections.abc import Callable

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from afmesh.kernels.triton.gpu import GPU

_OVERLAPS = tl.constexpr(GPU.generation >= 9)


class chained:
    """Decorates a kernel."""

    def __init__(self, kernel: triton.JITFunction) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., object]:
        return functools.partial(self._kernel[grid], launch_pdl=_OVERLAPS.value, enable_fp_fusion=True)


@triton.jit
def follow() -> None:
    """Waits for all earlier kernels. Later ones may start meanwhile, and fetch their weights."""
    if _OVERLAPS:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def lead() -> None:
    """Waits for all earlier kernels, and only then lets the next start. That may read their results at once."""
    if _OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()
