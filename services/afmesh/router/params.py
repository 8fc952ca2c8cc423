"""Sampling parameters and their limits, for HTTP and gRPC alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, field_validator

from afmesh.runtime.errors import InvalidRequest

MAX_CHOICES = 128  # n
MAX_STOPS = 64
MAX_STOP_LENGTH = 256

Stop = Annotated[str, StringConstraints(max_length=MAX_STOP_LENGTH)]


class Strict(BaseModel):
    """A wrong type is an error, and an unknown field is not."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")


class SamplingParams(Strict):
    """None always means the default."""

    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    stop: list[Stop] | None = Field(None, max_length=MAX_STOPS)
    stop_token_ids: list[int] | None = Field(None, max_length=1024)
    ignore_eos: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


@contextmanager
def naming_the_parameter() -> Iterator[None]:
    """Turns pydantic's report into one sentence about one parameter."""
    try:
        yield
    except ValidationError as report:
        error = report.errors(include_input=False, include_url=False)[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
        message = error["msg"].removeprefix("Value error, ")
        raise InvalidRequest(f"{param or 'the request body'}: {message}", param=param or None) from None
