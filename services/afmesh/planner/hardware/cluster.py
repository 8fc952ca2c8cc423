"""The hardware to plan for, with the model's timings on it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from afmesh.planner.config import PlanConfig, PlanError
from afmesh.planner.hardware import roofline
from afmesh.planner.hardware.calibration import Calibration, subject_of
from afmesh.planner.hardware.gpus import BUILT_IN, Gpu
from afmesh.planner.hardware.software import SOFTWARE
from afmesh.planner.hardware.timings import Curve, Hop, HostTimes, KernelTimes
from afmesh.planner.workload import PromptToken, Workload
from afmesh.spec.sizes import MAX_GRAPH_TOKENS

_DEFAULT_GPU = "h100"
_CHUNKS = tuple(2 ** (quarter / 4) for quarter in range(65))
_UNKNOWN_GPU = Gpu(memory_gib=1, memory_gb_per_s=1, tflops=1)  # a calibrated device takes its links' defaults


@dataclass(frozen=True)
class Device:
    """One side's kind of GPU, or a calibrated CPU."""

    name: str
    cores: int  # of a CPU; a GPU has none
    has_fp8: bool
    memory_bytes: int
    per_host: int
    per_domain: int  # that NVLink joins: a host's, or a rack's
    peer_seconds_per_byte: float  # to another GPU of its domain
    network_seconds_per_byte: float
    dollars_per_hour: float | None
    kernels: KernelTimes
    prompt: Curve  # one layer's attention for a chunk of the workload's prompts, by its tokens
    single_saves: float = 0.0  # of a layer's gaps, in a step of one token. A calibration has that in its curves

    @property
    def on_gpu(self) -> bool:
        return not self.cores

    def attend(self, tokens: float, cached: float, prompt: float = 0.0) -> float:
        """One layer's attention, less its gaps, for tokens that decode and a chunk of a prompt beside them."""
        kernels = self.kernels
        own = (
            kernels.layer(tokens) + kernels.chunk(prompt)
            if prompt and kernels.chunk
            else kernels.layer(tokens + prompt)
        )
        return own + kernels.cache(cached) + (prompt and self.prompt(prompt))

    def layer_gaps(self, tokens: float) -> float:
        return self.kernels.layer_gaps - (tokens <= 1) * self.single_saves

    def in_one_domain(self, gpus: int, copies: int) -> bool:
        """Whether groups of that many GPUs can each lie within a domain."""
        return gpus * copies <= self.per_domain or not self.per_domain % gpus


@dataclass(frozen=True)
class Cluster:
    attention: Device
    ffn: Device  # the same object, unless the two sides have different GPUs and so different hosts
    host: HostTimes
    shortcut: bool
    eager_layer: float  # as in `Software`. A CPU's kernel times include their launches
    calibrated: str = ""  # the transport that a calibration's hop took
    outdated: bool = False  # whether that hop was an earlier afmesh's

    @property
    def mixed(self) -> bool:
        return self.ffn is not self.attention

    def launching(self, work: Workload, sequences: float, chunk: float) -> float:
        """The engine thread's seconds for each layer of a step, on average. Only one without a graph takes any."""
        return self.eager_layer * (1.0 if sequences + chunk > MAX_GRAPH_TOKENS else work.expanded_share(chunk))

    def for_meshes(self, gpus: int, meshes: int) -> "Cluster":
        """Within a rack's domain, the links between hosts are NVLink too."""
        if self.mixed or not (device := self.attention).in_one_domain(gpus, meshes):
            return self
        device = replace(device, network_seconds_per_byte=device.peer_seconds_per_byte)
        return replace(self, attention=device, ffn=device)

    def path(self, remote: bool, same_gpu: bool) -> tuple[Hop, float]:
        """The hop between two workers, and its seconds for each byte."""
        if remote:
            return self.host.ucx, max(self.attention.network_seconds_per_byte, self.ffn.network_seconds_per_byte)
        hop = self.host.shortcut if self.shortcut and self.host.shortcut else self.host.ucx
        return hop, hop.byte if same_gpu else max(hop.byte, self.attention.peer_seconds_per_byte)

    @classmethod
    def of(
        cls, work: Workload, config: PlanConfig, custom_gpus: dict[str, Gpu], calibration: Calibration | None = None
    ) -> "Cluster":
        """`custom_gpus` are the GPUs of the user's file."""
        known = BUILT_IN | custom_gpus
        name = attention_gpu(config, custom_gpus, calibration)
        if calibration is None:
            attention = _by_data_sheet(name, known[name], work, config)
        elif calibration.subject == subject_of(work):
            attention = _calibrated(calibration, known.get(name, _UNKNOWN_GPU), work, config)
        else:
            raise PlanError(
                f"the calibration is of {calibration.subject}, and this is {subject_of(work)}; pass --calibrate"
            )
        ffn, other = attention, (config.ffn_gpu or name).lower()
        if other != name:
            if not attention.on_gpu:
                raise PlanError("--ffn-gpu cannot be combined with the calibration of a CPU")
            ffn = _by_data_sheet(other, known[other], work, config)
        for option, asked, devices in (
            ("--kv-cache-dtype", work.kv_dtype == "fp8", [attention]),
            ("--frame-dtype", work.fp8_frames, [attention, ffn]),
        ):
            if asked and (lacking := [device for device in devices if device.on_gpu and not device.has_fp8]):
                raise PlanError(f"{option} fp8 needs FP8 tensor cores, which {lacking[0].name} lacks")
        host = calibration.host if calibration else SOFTWARE[config.software].host
        shortcut = config.transport == "auto" and host.shortcut is not None
        eager = attention.on_gpu * SOFTWARE[config.software].eager_layer
        if calibration is None:
            return cls(attention, ffn, host, shortcut, eager)
        return cls(attention, ffn, host, shortcut, eager, calibration.transport, outdated=calibration.version == 1)


def attention_gpu(config: PlanConfig, custom_gpus: dict[str, Gpu], calibration: Calibration | None = None) -> str:
    """The name of the attention side's GPU. Empty for a calibrated device that is none of those known."""
    known = BUILT_IN | custom_gpus
    for name in (config.gpu, config.ffn_gpu):
        if name is not None and name.lower() not in known:
            raise PlanError(f"there is no GPU {name!r}: choose from {', '.join(known)}, or describe it in --hardware")
    if config.gpu:
        return config.gpu.lower()
    if calibration:
        words = calibration.device.lower().replace("-", " ").split()
        return next((name for name in known if name in words), "")
    others = [name for name in custom_gpus if name != (config.ffn_gpu or "").lower()]
    if len(others) > 1 and _DEFAULT_GPU not in others:
        raise PlanError(f"--hardware describes {', '.join(others)}: choose one with --gpu")
    return others[0] if len(others) == 1 else _DEFAULT_GPU


def _links(gpu: Gpu, config: PlanConfig) -> tuple[int, int, float, float]:
    hosts = max((gpu.per_domain or 0) // gpu.per_host, 1)
    return (
        gpu.per_host,
        hosts * gpu.per_host,
        1e-9 / gpu.peer_gb_per_s,
        8e-9 / (config.network_gbps or gpu.network_gbps),
    )


def _prompt(
    work: Workload, kernels: KernelTimes, expanded: Callable[[PromptToken], float | None] = lambda _: None
) -> Curve:
    spec, layer = work.spec, kernels.layer
    flop = layer.seconds[-1] / layer.sizes[-1] / (2 * spec.projection_parameters)

    def usual(position: float) -> float:
        """Where it was not timed, it is taken to run at the rate of the projections."""
        return kernels.prefill(position) if kernels.prefill else flop * spec.cache_flops(round(position)) / spec.layers

    means = (fmean(expanded(own) or usual(own.position) for own in work.prompt_tokens(size)) for size in _CHUNKS)
    return Curve(_CHUNKS, tuple(size * mean for size, mean in zip(_CHUNKS, means, strict=True)))


def _by_data_sheet(name: str, gpu: Gpu, work: Workload, config: PlanConfig) -> Device:
    if work.dtype == "float32":
        raise PlanError("the figures of a GPU are for 16 bits and FP8, so --dtype float32 needs --calibrate")
    kernels = roofline.kernel_times(work, gpu, software := SOFTWARE[config.software])
    prompt = _prompt(work, kernels, partial(roofline.expanded_seconds, work, gpu, software))
    return Device(
        name, 0, bool(gpu.fp8_tflops), int(gpu.memory_gib * 2**30), *_links(gpu, config), gpu.dollars_per_hour,
        kernels, prompt, roofline.single_saves(work, gpu),
    )  # fmt: skip


def _calibrated(calibration: Calibration, gpu: Gpu, work: Workload, config: PlanConfig) -> Device:
    """One machine cannot show the links to others, nor a price: those stay the data sheet's."""
    if not calibration.on_gpu:
        gpu = gpu.model_copy(update={"per_host": 1, "per_domain": None})
    return Device(
        calibration.device, calibration.cores, calibration.has_fp8, calibration.memory_bytes, *_links(gpu, config),
        gpu.dollars_per_hour, calibration.kernels, _prompt(work, calibration.kernels),
    )  # fmt: skip
