"""Settings, in the groups that services take. Each field is a flag and an AFMESH_* variable."""

import json
import math
import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from afmesh.runtime.errors import StartupError

Device = Literal["auto", "cpu", "cuda"]
DType = Literal["auto", "float32", "bfloat16", "float16"]

DEFAULT_REGISTRY_PORT = 7600
MAX_MICROBATCHES = 8
MAX_PICTURES = 64
MAX_WORKERS = 4096
# Experts always move beside the steps, and are read from the checkpoint, not sent between workers.
_EPLB_WITHOUT_EFFECT = "use_async", "policy", "communicator", "log_balancedness_interval"


def flag(default: Any, help: str, *, secret: bool = False, has_variable: bool = True, **limits: float) -> Any:
    """A setting. `limits` are `min` and `max`; a secret stays out of logs."""
    return field(
        default=default, repr=not secret, metadata={"help": help, "limits": limits, "has_variable": has_variable}
    )


def _check_secret(name: str, secret: str | None) -> None:
    if secret and not all("!" <= character <= "~" for character in secret):
        raise StartupError(f"{name} travels in a header, so it must be printable ASCII without spaces")


def _json_object(name: str, text: str | None) -> dict[str, Any]:
    try:
        values = json.loads(text or "{}")
    except ValueError as error:
        raise StartupError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise StartupError(f"{name} must be a JSON object")
    return values


@dataclass(frozen=True)
class ModelConfig:
    """What the mesh serves. The registry holds it, and tells the other services."""

    tokenizer: str | None = flag(None, "Hugging Face name or folder of the tokenizer, if not the model's own.")
    revision: str | None = flag(None, "Branch, tag or commit of the model on Hugging Face. Default: main.")
    tokenizer_revision: str | None = flag(None, "The same for the tokenizer. Default: the model's, or main.")
    download_dir: str | None = flag(None, "Where every service keeps its downloads. Default: the Hugging Face cache.")
    hf_overrides: str | None = flag(None, "Values to use in place of those in the model's config.json, as JSON.")
    served_model_name: tuple[str, ...] = flag(
        (), "The model's names in the API. Replies and metrics have the first. Default: MODEL as given."
    )
    dtype: DType = flag("auto", "auto is float32 on a CPU, and the checkpoint's 16-bit type on a GPU.")
    quantization: Literal["fp8", "mxfp4", "int4"] | None = flag(
        None, "Convert 16-bit weights while loading: all layers to FP8, or the experts to 4 bits."
    )
    frame_dtype: Literal["auto", "fp8"] = flag("auto", "fp8 halves the frames to the FFN. Replies keep --dtype.")
    load_format: Literal["auto", "safetensors", "dummy"] = flag("auto", "dummy makes up weights, for timing.")
    max_model_len: int | None = flag(None, "Longest context. Default: the model's, or what the KV pool holds.", min=2)

    def __post_init__(self) -> None:
        _json_object("--hf-overrides", self.hf_overrides)
        if any(from_lines(name) != [name] for name in self.served_model_name):
            raise StartupError("--served-model-name cannot hold a line break")


@dataclass(frozen=True)
class LayoutConfig:
    """How many workers there are, and how the FFN is cut into shards."""

    attention: int = flag(1, "Attention workers.", min=1)
    ffn_ep: int = flag(1, "Ways to divide the experts.", min=1)
    ffn_tp: int = flag(1, "Ways to slice each expert's intermediate dimension.", min=1)
    ffn_pp: int = flag(1, "Ways to divide the layers.", min=1)
    ffn_replicas: int = flag(1, "FFN workers for each shard.", min=1)
    colocated: bool = flag(False, "Run the FFN inside the attention workers: the baseline for measurements.")
    ffn_gpu_share: float | None = flag(
        None,
        "Share of the experts on GPUs; a last shard on a CPU has the rest. In serve, by default what fits.",
        min=0,
        max=1,
    )
    enable_eplb: bool = flag(False, "Move and copy experts between shards, by their load.")
    eplb_config: str | None = flag(None, "Settings for that, as JSON: window_size, step_interval and others.")

    def __post_init__(self) -> None:
        if self.colocated and self.ffn_ep * self.ffn_tp * self.ffn_pp * self.ffn_replicas > 1:
            raise StartupError("--colocated has no FFN workers, so it cannot be combined with an --ffn-* size")
        if self.colocated and (self.enable_eplb or self.ffn_gpu_share is not None):
            raise StartupError("--colocated has no FFN workers, so neither --enable-eplb nor --ffn-gpu-share applies")
        if self.ffn_gpu_share is not None and math.isnan(self.ffn_gpu_share):
            raise StartupError("--ffn-gpu-share must be a number from 0 to 1")
        if self.eplb != Eplb() and not self.enable_eplb:
            raise StartupError("--eplb-config needs --enable-eplb")

    @property
    def eplb(self) -> "Eplb":
        return Eplb.read(_json_object("--eplb-config", self.eplb_config))

    @property
    def beside_cpu(self) -> bool:
        return 0 < (self.ffn_gpu_share or 0) < 1

    @property
    def expert_sets(self) -> int:
        return self.ffn_ep + self.beside_cpu


@dataclass(frozen=True)
class Eplb:
    """The keys of --eplb-config, which are vLLM's. A step is a batch in each of an FFN worker's layers."""

    window_size: int = 1000  # the steps whose load counts
    step_interval: int = 3000  # between two decisions
    num_redundant_experts: int | None = None  # copies in each layer, over all shards. None: one for each
    log_balancedness: bool = False

    @classmethod
    def read(cls, given: dict[str, Any]) -> "Eplb":
        least = {"window_size": 1, "step_interval": 1, "num_redundant_experts": 0}
        for key, value in given.items():
            if key in least and (type(value) is not int or not least[key] <= value < 2**31):
                raise StartupError(f"--eplb-config: {key} must be a whole number from {least[key]}, not {value!r}")
            if key == "log_balancedness" and type(value) is not bool:
                raise StartupError(f"--eplb-config: {key} must be true or false, not {value!r}")
            if key == "policy" and value != "default":
                raise StartupError(f"--eplb-config: the only policy is 'default', not {value!r}")
        own = [item.name for item in fields(cls)]
        if unknown := given.keys() - {*own, *_EPLB_WITHOUT_EFFECT}:
            raise StartupError(f"--eplb-config has no key {min(unknown)!r}. Its keys are {', '.join(own)}")
        return cls(**{key: value for key, value in given.items() if key in own})


@dataclass(frozen=True)
class EngineConfig:
    """An attention worker's engine, scheduler and KV cache."""

    engine: Literal["native", "vllm"] = flag("native", "vllm runs attention in vLLM, and needs the extra of that name.")
    microbatches: int | None = flag(
        None, "Microbatches in flight. Default: 1 if the two sides share a device, else 2.", min=1, max=MAX_MICROBATCHES
    )
    max_num_seqs: int = flag(256, "Most sequences that one attention worker runs at once.", min=1, max=4096)
    max_num_batched_tokens: int | None = flag(
        None,
        "Most tokens in flight, over all microbatches. Default: 2048 on a GPU, or 4096 if `afmesh serve` streams "
        "experts through it, and 512 on a CPU.",
        min=1,
        max=65536,
    )
    gpu_memory_utilization: float = flag(0.92, "Share of a GPU that its workers may use together.", min=0.01, max=1.0)
    kv_cache_memory_bytes: int | None = flag(
        None, "Size of the KV pool. Default: 1 GiB on a CPU; on a GPU, what the weights leave.", min=1
    )
    kv_cache_dtype: Literal["auto", "fp8"] = flag("auto", "auto is --dtype. fp8 takes one byte for each value.")
    enable_prefix_caching: bool = flag(True, "Reuse the KV cache of prompts that start alike.")
    trace_layers: bool = flag(False, "Add a span for each layer of a traced microbatch.")
    tensor_parallel_size: int = flag(1, "With --engine vllm: ways to divide one worker's attention heads.", min=1)
    pipeline_parallel_size: int = flag(
        1, "With --engine vllm: ways to divide one worker's layers.", min=1, max=MAX_MICROBATCHES
    )
    compilation_config: str | None = flag(None, "With --engine vllm: its settings for torch.compile, as JSON.")

    def __post_init__(self) -> None:
        if self.engine == "native" and (self.ranks > 1 or self.compilation_config):
            raise StartupError(
                "--tensor-parallel-size, --pipeline-parallel-size and --compilation-config need --engine vllm"
            )
        if self.engine == "vllm" and (self.microbatches or 1) > 1:
            raise StartupError("--microbatches needs --engine native: vLLM has one for each pipeline stage")
        _json_object("--compilation-config", self.compilation_config)

    def step_tokens(self, on_gpu: bool) -> int:
        return self.max_num_batched_tokens or (2048 if on_gpu else 512)

    @property
    def ranks(self) -> int:
        """The processes, and the GPUs, that one worker computes on."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def compilation(self) -> dict[str, Any]:
        return _json_object("--compilation-config", self.compilation_config)


@dataclass(frozen=True)
class WorkerConfig:
    """What attention and FFN workers have in common."""

    enforce_eager: bool = flag(False, "Do not use CUDA graphs.")
    transport: Literal["auto", "ucx"] = flag("auto", "ucx turns off the shortcut between GPU workers of one host.")
    net_device: str | None = flag(None, "UCX network devices, comma-separated. Default: the nearest to the GPU.")


@dataclass(frozen=True)
class HostConfig:
    """Where `afmesh serve` puts its workers."""

    attention_device: Device = flag("auto", "Device of the attention workers.")
    ffn_device: Device = flag("auto", "Device of the FFN workers.")
    stream_experts: bool = flag(True, "Take large batches for the CPU's experts through a GPU that has the room.")
    no_mps: bool = flag(False, "Do not start an MPS daemon for workers that share a GPU.")


@dataclass(frozen=True)
class FrontConfig:
    """The router's public endpoints."""

    host: str = flag("127.0.0.1", "Address of the HTTP and gRPC APIs.")
    port: int = flag(8000, "HTTP port; 0 picks a free one.", min=0, max=65535)
    grpc_port: int | None = flag(None, "gRPC port. Default: the HTTP port + 1.", min=0, max=65535)
    api_key: tuple[str, ...] = flag((), "Require one of these bearer tokens, except for health checks.", secret=True)
    ssl_certfile: str | None = flag(None, "PEM certificate chain: switches on TLS for the HTTP and gRPC APIs.")
    ssl_keyfile: str | None = flag(None, "Its private key, if that is in a file of its own.")
    chat_template: str | None = flag(None, "A Jinja chat template, or a file that holds one, in place of the model's.")
    generation_config: str = flag(
        "auto", "Sampling defaults: auto is the model's, vllm is none, or a folder with a generation_config.json."
    )
    max_concurrent_requests: int = flag(4096, "Most unfinished choices that a router holds; more get a 429.", min=1)
    recovery_timeout: float = flag(300.0, "Seconds that a request waits for a lost worker's replacement.", min=0)
    seed: int | None = flag(None, "Seeds the requests that bring no seed, in their order. Default: at random.")
    uvicorn_log_level: Literal["trace", "debug", "info", "warning", "error", "critical"] | None = flag(
        None, "Level of the HTTP server's log and of the access log. Default: the access log follows --log-level."
    )
    disable_uvicorn_access_log: bool = flag(False, "Do not log a line for each request.")

    def __post_init__(self) -> None:
        for key in self.api_key:
            _check_secret("--api-key", key)
        if self.ssl_keyfile and not self.ssl_certfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile")

    @property
    def effective_grpc_port(self) -> int:
        if self.grpc_port is not None:
            return self.grpc_port
        return self.port + 1 if self.port else 0


@dataclass(frozen=True)
class PictureConfig:
    """Which pictures the router accepts."""

    allowed_media_domains: str | None = flag(
        None, "Hosts from which pictures may be fetched, comma-separated. Default: none, so only data URLs work."
    )
    limit_mm_per_prompt: str = flag('{"image": 8}', "Most pictures in a request, as JSON.")
    max_image_pixels: int = flag(25_000_000, "Most pixels in a picture.", min=1, max=80_000_000)
    max_media_download_size_mb: int = flag(16, "Most MiB that are fetched for a request.", min=1, max=16)

    def __post_init__(self) -> None:
        limits = _json_object("--limit-mm-per-prompt", self.limit_mm_per_prompt)
        if list(limits) != ["image"] or type(limits["image"]) is not int or not 0 <= limits["image"] <= MAX_PICTURES:
            raise StartupError(f'--limit-mm-per-prompt must be {{"image": N}}, with N from 0 to {MAX_PICTURES}')
        for host in self.hosts:
            if not re.fullmatch(r"[\w.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*", host):
                raise StartupError(f"--allowed-media-domains takes hosts with no scheme, port or pattern, not {host!r}")

    @property
    def hosts(self) -> list[str]:
        return (self.allowed_media_domains or "").lower().replace(",", " ").split()

    @property
    def most(self) -> int:
        return int(json.loads(self.limit_mm_per_prompt)["image"])


@dataclass(frozen=True)
class AccessConfig:
    """How services prove themselves to each other."""

    mesh_token: str | None = flag(None, "Shared secret of the mesh; required beyond loopback.", secret=True)
    mesh_certfile: str | None = flag(None, "PEM key and certificate for the name afmesh: mutual TLS between services.")

    def __post_init__(self) -> None:
        _check_secret("--mesh-token", self.mesh_token)


@dataclass(frozen=True)
class LogConfig:
    """The log, on standard error."""

    log_level: Literal["debug", "info", "warning", "error", "critical"] = flag("info", "The least that is logged.")
    log_format: Literal["text", "json"] = flag("text", "json is one object on each line.")


def to_environment(*groups: Any) -> dict[str, str]:
    """The variables that hand these settings to a child process."""
    values = {item.name: getattr(group, item.name) for group in groups for item in fields(group)}
    return {variable(name): to_text(value) for name, value in values.items() if value not in (None, ())}


def to_text(value: object) -> str:
    """A variable holds several values on a line each, as a name may have spaces and a key commas."""
    if isinstance(value, dict):
        return json.dumps(value)
    return "\n".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def from_lines(text: str) -> list[str]:
    return [line for line in re.split(r"[\r\n]", text) if line]


def bearer_header(keys: str | None) -> dict[str, str]:
    """For a client, which may share its variable with a server that has several keys."""
    listed = from_lines(keys or "")
    return {"Authorization": f"Bearer {listed[0]}"} if listed else {}


def variable(name: str) -> str:
    return f"AFMESH_{name.upper()}"
