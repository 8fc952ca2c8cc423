"""For comparing Triton kernels with their torch twins: on the GPU if there is one, or else in Triton's interpreter."""

from functools import partial

import torch

from afmesh.kernels.reference import Kernels
from afmesh.kernels.triton.kernels import TritonKernels
from support import paging

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
REFERENCE, TRITON = Kernels(), TritonKernels()
paged_batch = partial(paging.paged_batch, device=DEVICE)
FP8_ERROR = 0.04  # one rounding makes about 0.027


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_close(actual, expected, allowed=0.0):
    """By relative error, against the reference in float32."""
    error = (actual.float() - expected).norm() / expected.norm()
    assert error < max(allowed, {4: 2e-5, 2: 1e-2, 1: FP8_ERROR}[actual.element_size()])
