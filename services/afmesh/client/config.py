"""What `afmesh chat`, `afmesh status` and `afmesh scale` are asked to do."""

from dataclasses import dataclass

from afmesh.runtime.config import MAX_WORKERS, AccessConfig, flag


@dataclass(frozen=True)
class ChatConfig:
    """The conversation."""

    url: str = flag("http://127.0.0.1:8000", "The server, with or without /v1.")
    api_key: str | None = flag(None, "Bearer token.", secret=True)
    system_prompt: str | None = flag(None, "The first message.")
    quick: str | None = flag(None, "Send this one message, print the reply and leave.")
    max_tokens: int | None = flag(None, "Longest reply. Default: until the context is full.", min=1)
    temperature: float | None = flag(None, "Default: the model's.", min=0)


@dataclass(frozen=True)
class StatusConfig:
    """The mesh to look at."""

    url: str = flag("http://127.0.0.1:8000", "One of its routers, with or without /v1.")
    api_key: str | None = flag(None, "Bearer token.", secret=True)


@dataclass(frozen=True)
class ScaleConfig:
    """The mesh, and its new sizes."""

    url: str = flag("http://127.0.0.1:8000", "One of its routers, with or without /v1.")
    # The variables of these names hold the sizes that the mesh started with.
    attention: int | None = flag(
        None, "Attention workers. Default: as now.", has_variable=False, min=1, max=MAX_WORKERS
    )
    ffn_ep: int | None = flag(
        None, "Ways to divide the experts. Default: as now.", has_variable=False, min=1, max=MAX_WORKERS
    )
    ffn_replicas: int | None = flag(
        None, "FFN workers for each shard. Default: as now.", has_variable=False, min=1, max=MAX_WORKERS
    )
    mesh_token: str | None = flag(None, "Not needed by the mesh's own user on the registry's host.", secret=True)
    timeout: float = flag(600.0, "Seconds to wait without progress. 0 sets the sizes and does not wait.", min=0)

    def __post_init__(self) -> None:
        AccessConfig(self.mesh_token)  # checks it
