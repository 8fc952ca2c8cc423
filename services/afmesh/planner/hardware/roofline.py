"""Kernel times from a data sheet."""

import math
from collections.abc import Callable

from afmesh.planner.hardware.gpus import Gpu
from afmesh.planner.hardware.software import Software
from afmesh.planner.hardware.timings import Curve, KernelTimes
from afmesh.planner.workload import PromptToken, Workload
from afmesh.spec.formats import Format
from afmesh.spec.mixers import GatedDelta, Latent, Mixer
from afmesh.spec.model import DTYPE_BYTES, value_bytes

# Measured with afmesh's kernels on an H100.
_BANDWIDTH_SHARE = 0.91
_ACTIVATION_PASSES = 20  # over a token's hidden state, in a layer's small kernels
_LAYER_GAPS = 30e-6
_BATCH_GAPS = 8e-6
_SINGLE_SAVES = 14e-6  # of both, where one token meets 16-bit matrices. Fitted on an H200
_RECURRENT_SHARE = 0.047  # of the peak, in a prompt's gated delta rule. Measured on an H200
_PACKED_COST = 1.15  # what widening 4-bit values adds to reading them, on an H200. It hides behind arithmetic

_SIZES = tuple(2 ** (half / 2) for half in range(56))


def kernel_times(work: Workload, gpu: Gpu, software: Software) -> KernelTimes:
    spec, bandwidth = work.spec, gpu.memory_gb_per_s * 1e9 * _BANDWIDTH_SHARE
    peaks = {1: (gpu.fp8_tflops or 0) * 1e12, 2: gpu.tflops * 1e12}
    formats = work.as_held(bool(gpu.fp8_tflops)).usual_formats

    def curve(seconds: Callable[[float], float]) -> Curve:
        return Curve(_SIZES, tuple(map(seconds, _SIZES)))

    def matmul(parameters: int, own: Format | None, shares: dict[int, float], row_bytes: int = 0) -> Curve:
        """Reading and arithmetic overlap, but not fully: where they take equally long, both take 1.4 times that."""
        kernel = own and own.kernel
        size = 1 if kernel == "fp8" else 2  # of what the tensor cores are given
        read, row = parameters * value_bytes(own, work.dtype) / bandwidth, 2 * parameters / (peaks[size] * shares[size])
        if kernel == "packed":
            read *= _PACKED_COST
        return curve(lambda rows: math.hypot(read, rows * row) + rows * row_bytes / bandwidth)

    def rate(mixer: Mixer) -> float:
        shares = software.latent_attention if isinstance(mixer, Latent) else software.attention
        return peaks[2] * (_RECURRENT_SHARE if isinstance(mixer, GatedDelta) else shares[DTYPE_BYTES[work.kv_dtype]])

    def prefill(position: float) -> float:
        return sum(count * own.flops(round(position)) / rate(own) for own, count in spec.mixer_kinds) / spec.layers

    hidden = spec.hidden_size
    cached = math.hypot(work.cached_bytes / bandwidth, work.cached_flops / rate(spec.attention))
    return KernelTimes(
        layer=matmul(
            spec.projection_parameters,
            formats.mixer,
            software.linear,
            _ACTIVATION_PASSES * hidden * DTYPE_BYTES[work.dtype],
        ),
        cache=curve(lambda tokens: tokens * cached),
        head=matmul(spec.vocab_size * hidden, None, software.linear),
        expert=matmul(3 * hidden * spec.expert_width, formats.experts, software.experts),
        dense=matmul(3 * hidden * spec.dense_width, formats.dense, software.linear),
        layer_gaps=_LAYER_GAPS,
        batch_gaps=_BATCH_GAPS,
        prefill=curve(prefill),
    )


def single_saves(work: Workload, gpu: Gpu) -> float:
    formats = work.as_held(bool(gpu.fp8_tflops)).usual_formats
    return 0.0 if formats.mixer or formats.experts else _SINGLE_SAVES


def expanded_seconds(work: Workload, gpu: Gpu, software: Software, token: PromptToken) -> float | None:
    """One layer's attention for a token whose chunk expands its latents, which is in 16 bits whatever is stored."""
    mixer = work.spec.attention
    if not (isinstance(mixer, Latent) and work.spec.expands(token.new, token.length)):
        return None
    expanding, attending = mixer.expanded_flops(token.length, round(token.position))
    return (expanding / token.new / software.linear[2] + attending / software.attention[2]) / (gpu.tflops * 1e12)
