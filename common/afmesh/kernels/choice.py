"""Chooses a device's kernels, once, at start-up."""

import logging

import torch

from afmesh.kernels.cpu.compiler import CannotCompile
from afmesh.kernels.cpu.onednn import OneDnnKernels
from afmesh.kernels.cpu.panels import PanelKernels
from afmesh.kernels.reference import Kernels
from afmesh.runtime.errors import StartupError
from afmesh.runtime.hardware import FP8_CAPABILITY
from afmesh.spec.formats import UNQUANTIZED, Quantization

log = logging.getLogger(__name__)


def _has_fp8(gpu: torch.device) -> bool:
    return torch.cuda.get_device_capability(gpu) >= FP8_CAPABILITY


def require_fp8(device: torch.device, option: str) -> None:
    if device.type == "cuda" and not _has_fp8(device):
        raise StartupError(f"{option} needs a CPU, or a GPU of compute capability 8.9 or later")


def choose_kernels(device: torch.device, dtype: torch.dtype, quantization: Quantization = UNQUANTIZED) -> Kernels:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            raise StartupError(f"this GPU has compute capability {major}.{minor}, and the kernels need 8.0 or later")
        from afmesh.kernels.triton.kernels import TritonKernels

        log.info("kernels: Triton, on %s", torch.cuda.get_device_name(device))
        return TritonKernels(_has_fp8(device), dtype)
    if dtype != torch.float16 or quantization.has_packed:  # the panels keep plain float16 in twice the bytes
        try:
            kernels = PanelKernels(dtype)
        except CannotCompile as error:
            log.warning("the CPU's own kernels need a C compiler, and others are slower: %s", error)
        else:
            log.info("kernels: torch with afmesh's own C, on %d CPU threads", torch.get_num_threads())
            return kernels
    if OneDnnKernels.supports(dtype):
        log.info("kernels: torch with oneDNN, on %d CPU threads", torch.get_num_threads())
        return OneDnnKernels()
    log.info("kernels: plain torch on %d CPU threads, as oneDNN lacks %s here", torch.get_num_threads(), dtype)
    return Kernels()
