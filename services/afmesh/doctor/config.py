"""What `afmesh doctor` is asked to do."""

from dataclasses import dataclass

from afmesh.runtime.config import flag


@dataclass(frozen=True)
class DoctorConfig:
    """What to check."""

    registry: str | None = flag(None, "HOST:PORT of a registry to check as well.")
