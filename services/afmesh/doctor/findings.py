"""What a check has to say."""

from dataclasses import dataclass, field
from typing import Literal

# A fault would stop a worker. A warning would slow it down, or leave hardware unused.
Status = Literal["ok", "warning", "fault"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    found: str
    mend: str = ""
    figures: dict[str, float] = field(default_factory=dict)
