"""What `afmesh status` is asked to do."""

from dataclasses import dataclass

from afmesh.runtime.config import flag


@dataclass(frozen=True)
class StatusConfig:
    """The mesh to look at."""

    url: str = flag("http://127.0.0.1:8000", "One of its routers, with or without /v1.")
    api_key: str | None = flag(None, "Bearer token.", secret=True)
