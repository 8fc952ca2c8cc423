"""What `afmesh plan` is asked."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from afmesh.runtime.config import MAX_MICROBATCHES, Device, DType, EngineConfig, flag
from afmesh.runtime.errors import StartupError

MAX_GPUS = 4096
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_LENGTH = 1 << 24
_CONTEXT, _OUTPUT = 4096, 1024


class PlanError(StartupError):
    """The question cannot be answered as it was put."""


@dataclass(frozen=True)
class PlanConfig:
    """The hardware, the load, and whatever of the layout is not to be searched."""

    gpu: str | None = flag(
        None, "h100 (the default), h200, h800, h20, a100, a800, b200, gb200, or one from --hardware."
    )
    ffn_gpu: str | None = flag(None, "Another kind of GPU for the FFN workers.")
    gpus: int | None = flag(
        None, "GPUs in all. Default: enough for --request-rate, or else for the model.", min=1, max=MAX_GPUS
    )
    network_gbps: float | None = flag(None, "Gb/s between hosts, for each GPU. Default: 400.", min=0.001, max=1e6)
    hardware: Path | None = flag(None, "A TOML file that adds GPUs, or changes their figures and prices.")
    # Measured on 14 Xeon cores. The second is assumed: 14 times what the experts' kernel reaches on one EPYC core.
    cpu_memory_gb_per_s: float = flag(
        153.0, "For experts on the CPU: GB/s that its cores read from memory together.", min=0.001, max=1e6
    )
    cpu_tflops: float = flag(1.15, "TFLOPS that those cores sustain together, in float32.", min=0.001, max=1e6)
    software: Literal["tuned", "current"] = flag(
        "current", "With data sheets: afmesh's kernels and loop as they were last measured, or what the design allows."
    )
    calibrate: bool = flag(False, "Time this machine's kernels and hop, and plan with those.")
    calibration: Path | None = flag(None, "With --calibrate, save the timings here. Without, plan with those saved.")
    device: Device = flag("auto", "What --calibrate times. auto takes a GPU if there is one.")

    input_len: int | None = flag(
        None, "Tokens of a prompt that are computed. 0 plans for decode alone. Default: 3584.", min=0, max=_MAX_LENGTH
    )
    output_len: int | None = flag(None, "Tokens of a reply. Default: 1024.", min=1, max=_MAX_LENGTH)
    context: int | None = flag(
        None, "Mean tokens in a running sequence. It scales the lengths that are left out.", min=1, max=_MAX_LENGTH
    )
    tpot_ms: float = flag(50.0, "Most milliseconds for each output token, on average.", min=0.001, max=1e7)
    ttft_ms: float | None = flag(None, "Most milliseconds until the first token, on average.", min=0.001, max=1e9)
    request_rate: float | None = flag(None, "Requests a second to find GPUs for.", min=1e-6, max=1e7)
    plot: Path | None = flag(None, "Draw throughput against latency into this .png, .svg or .pdf file.")

    dtype: DType = flag("auto", "As for afmesh serve.")
    quantization: Literal["fp8", "mxfp4", "int4"] | None = flag(
        None, "Plan for FP8 weights or 4-bit experts, though the checkpoint has 16 bits."
    )
    kv_cache_dtype: Literal["auto", "fp8"] = flag("auto", "fp8 halves the KV cache.")
    frame_dtype: Literal["auto", "fp8"] = flag("auto", "fp8 halves the frames to the FFN.")
    transport: Literal["auto", "ucx"] = flag("auto", "ucx plans without the same-host shortcut.")
    gpu_memory_utilization: float | None = flag(None, "Share of a GPU to use. Default: 0.92.", min=0.01, max=1.0)

    attention: int | None = flag(None, "Fix the number of attention workers.", min=1, max=256)
    ffn_ep: int | None = flag(None, "Fix the FFN's layout. Sizes that are left out are then 1.", min=1, max=MAX_GPUS)
    ffn_tp: int | None = flag(None, "Likewise.", min=1, max=MAX_GPUS)
    ffn_pp: int | None = flag(None, "Likewise.", min=1, max=MAX_GPUS)
    ffn_replicas: int | None = flag(None, "Likewise.", min=1, max=MAX_GPUS)
    ffn_gpu_share: float | None = flag(
        None, "Fix the share of the experts on one GPU; its host's CPU has the rest. Default: what fits.", min=0, max=1
    )
    colocated: bool = flag(False, "Plan only for afmesh serve --colocated.")
    microbatches: int | None = flag(None, "Fix the microbatches in flight.", min=1, max=MAX_MICROBATCHES)
    max_num_seqs: int | None = flag(
        None, "Fix each attention worker's sequences, even if they miss --tpot-ms.", min=1, max=4096
    )
    max_num_batched_tokens: int | None = flag(None, "Fix the tokens in its steps, prompts included.", min=1, max=65536)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, float) and math.isnan(value):  # which no range refuses
                raise PlanError(f"--{name.replace('_', '-')} must be a number")
        if self.colocated and self.ffn_sizes:
            raise PlanError("--colocated has no FFN workers, so it cannot be combined with an --ffn-* size")
        if self.colocated and self.ffn_gpu_share is not None:
            raise PlanError("--colocated has no FFN workers, so --ffn-gpu-share does not apply")
        if self.cpu_is_asked_for and (self.several or (self.gpus or 1) > 1):
            name = (self.several or "gpus").replace("_", "-")
            raise PlanError(
                "a plan with experts on the CPU has one GPU, one attention worker and one microbatch, so "
                f"--ffn-gpu-share below 1 cannot be combined with --{name} above 1"
            )
        prompt, output, context = self.lengths
        if context < prompt + output // 2:
            raise PlanError(
                f"with {prompt:,} tokens in and {output:,} out, the mean context is at least {prompt + output // 2:,}: "
                "raise --context, or leave it out"
            )
        if (self.max_num_batched_tokens or math.inf) < (self.max_num_seqs or self.microbatches or 1):
            raise PlanError("--max-num-batched-tokens needs a token for each sequence and microbatch")
        if self.ttft_ms and not prompt:
            raise PlanError("a plan for decode alone has no first token: give --input-len, or leave --ttft-ms out")
        if self.plot and self.plot.suffix.lower() not in PLOT_SUFFIXES:
            raise PlanError(f"--plot must end in one of {', '.join(PLOT_SUFFIXES)}")
        for name, path in (("plot", self.plot), ("calibration", self.calibration if self.calibrate else None)):
            if path and not path.parent.is_dir():  # before the work, not after it
                raise PlanError(f"--{name} lies in {str(path.parent)!r}, which is not a folder")

    @property
    def lengths(self) -> tuple[int, int, int]:
        """Of the prompt, the output and the mean context. What the first two leave of that is a cached prefix."""
        prompt, context = self.input_len, self.context
        output = self.output_len or (max(context * _OUTPUT // _CONTEXT, 1) if context else _OUTPUT)
        if context and prompt is not None and not self.output_len:
            output = max(min(output, 2 * (context - prompt)), 2)
        if prompt is None:
            prompt = max(context - output // 2, 1) if context else _CONTEXT - _OUTPUT // 2
        if not context:
            context = prompt + output // 2 if prompt else max(_CONTEXT, output // 2)
        return prompt, output, context

    @property
    def utilization(self) -> float:
        return self.gpu_memory_utilization or EngineConfig.gpu_memory_utilization

    @property
    def cpu_is_asked_for(self) -> bool:
        return self.ffn_gpu_share is not None and self.ffn_gpu_share < 1

    @property
    def several(self) -> str | None:
        """A part of the layout that is fixed at more than one."""
        parts = "attention", "ffn_ep", "ffn_tp", "ffn_pp", "ffn_replicas", "microbatches"
        return next((name for name in parts if (getattr(self, name) or 1) > 1), None)

    @property
    def ffn_sizes(self) -> tuple[int, int, int, int] | None:
        """ep, tp, pp and replicas, if they are fixed."""
        ep, tp, pp, replicas = given = self.ffn_ep, self.ffn_tp, self.ffn_pp, self.ffn_replicas
        return (ep or 1, tp or 1, pp or 1, replicas or 1) if any(given) else None
