"""The CPU of a GPU's host, which runs the experts that the GPU has no room for."""

from afmesh.planner.config import PlanConfig
from afmesh.spec.formats import Format
from afmesh.spec.model import value_bytes

PINNED_SECONDS_PER_BYTE = 1 / 55e9  # measured between an H200 and its host's pinned memory

# Fitted to steps with the experts on 14 Xeon cores of that host.
_BANDWIDTH_SHARE = 0.82
BATCH_GAPS = 90e-6  # waking the engine's thread, and its Python
_STREAM_SHARE, _STREAM_GAPS = 0.8, 0.5e-3  # of the bus's rate; for launching kernels
_ROW_SECONDS_PER_BYTE = 1 / 2.2e9  # through shared memory and the worker's buffers, to the GPU


def cpu_seconds(config: PlanConfig, size: float, products: float) -> tuple[float, float]:
    """To read `size` bytes of weights, and for so many products, which cost the same in any format."""
    return size / (config.cpu_memory_gb_per_s * 1e9 * _BANDWIDTH_SHARE), 2 * products / (config.cpu_tflops * 1e12)


def streamed_seconds(config: PlanConfig, size: float, row_bytes: float) -> float:
    """For a batch whose rows have so many bytes, on a GPU that fetches `size` bytes of weights for it."""
    fetching = max(size * PINNED_SECONDS_PER_BYTE / _STREAM_SHARE, cpu_seconds(config, size, 0)[0])
    return _STREAM_GAPS + fetching + 2 * row_bytes * _ROW_SECONDS_PER_BYTE


def cpu_value_bytes(own: Format | None, dtype: str) -> float:
    """As on a GPU, except that each of NVFP4's scales takes a second byte."""
    return value_bytes(own, dtype) + (1 / own.group if own and own.element == "fp4" and own.factor else 0)
