"""What `afmesh serve` is asked to do."""

from dataclasses import dataclass

from afmesh.runtime import config as settings
from afmesh.runtime.errors import StartupError


@dataclass(frozen=True)
class ServeConfig:
    name: str
    model: settings.ModelConfig
    layout: settings.LayoutConfig
    engine: settings.EngineConfig
    worker: settings.WorkerConfig
    front: settings.FrontConfig
    pictures: settings.PictureConfig
    access: settings.AccessConfig
    host: settings.HostConfig
    logs: settings.LogConfig

    def __post_init__(self) -> None:
        if self.layout.colocated and self.engine.engine == "vllm":
            raise StartupError("--colocated needs --engine native: unsplit vLLM is `vllm serve`")
