"""Chooses a device's kernels, once, at start-up."""

import logging

import torch

from afmesh.kernels.onednn import OneDnnKernels
from afmesh.kernels.reference import Kernels
from afmesh.runtime.errors import StartupError

log = logging.getLogger(__name__)


def choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            raise StartupError(f"this GPU has compute capability {major}.{minor}, and the kernels need 8.0 or later")
        from afmesh.kernels.triton.kernels import TritonKernels

        log.info("kernels: Triton, on %s", torch.cuda.get_device_name(device))
        return TritonKernels()
    if OneDnnKernels.supports(dtype):
        log.info("kernels: torch with oneDNN, on %d CPU threads", torch.get_num_threads())
        return OneDnnKernels()
    log.info("kernels: plain torch on %d CPU threads, as oneDNN lacks %s here", torch.get_num_threads(), dtype)
    return Kernels()
