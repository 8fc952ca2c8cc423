"""GPUs by their data sheets: those built in, and those of a user's file."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from afmesh.planner.config import PlanError

_MAX_FILE_BYTES = 1 << 20

_Figure = Annotated[float, Field(ge=1e-3, le=1e6)]
_Name = Annotated[str, Field(pattern=r"^[\w .+-]{1,40}$")]  # it appears in comments among shell commands


class Gpu(BaseModel):
    """Rates are peaks, without sparsity. Links count one direction."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    memory_gib: _Figure  # what CUDA can allocate
    memory_gb_per_s: _Figure
    tflops: _Figure  # in 16 bits
    fp8_tflops: _Figure | None = None  # none: it has no FP8 tensor cores
    peer_gb_per_s: _Figure = 25.0  # to another GPU of its host; by default PCIe 4
    network_gbps: _Figure = 400.0
    per_host: Annotated[int, Field(ge=1, le=128)] = 8
    per_domain: Annotated[int, Field(ge=1, le=4096)] | None = None  # GPUs of several hosts that are all peers
    dollars_per_hour: _Figure | None = None


def _sxm(*figures: float | None) -> Gpu:
    names = ("memory_gib", "memory_gb_per_s", "tflops", "fp8_tflops", "peer_gb_per_s", "dollars_per_hour")
    return Gpu.model_validate(dict(zip(names, figures, strict=True)))


# The prices are assumptions, from the low end of on-demand rents.
BUILT_IN = {
    "h100": _sxm(79, 3350, 989, 1979, 450, 2.0),
    "h200": _sxm(139, 4800, 989, 1979, 450, 2.5),
    "h800": _sxm(79, 3350, 989, 1979, 200, 2.0),
    "h20": _sxm(95, 4000, 148, 296, 450, 0.8),
    "a100": _sxm(79, 2039, 312, None, 300, 0.8),
    "a800": _sxm(79, 2039, 312, None, 200, 0.8),
    "b200": _sxm(178, 8000, 2250, 4500, 900, 3.75),
    "gb200": _sxm(184, 8000, 2500, 5000, 900, 10.5).model_copy(update={"per_host": 4, "per_domain": 72}),
}


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    gpus: Annotated[dict[_Name, dict[str, Any]], Field(min_length=1)]


def read_user_file(path: Path) -> str:
    """The text of a file that the user named."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise PlanError(f"{path} is larger than {_MAX_FILE_BYTES >> 20} MiB")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise PlanError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise PlanError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def describe_errors(error: ValidationError, *within: str) -> str:
    found = [(".".join(map(str, (*within, *item["loc"]))), item["msg"]) for item in error.errors()]
    return "; ".join(f"{where}: {what}" if where else what for where, what in found[:5])


def read_hardware(path: Path) -> dict[str, Gpu]:
    """The file's GPUs. One with a built-in name keeps the figures that the file leaves out."""
    try:
        described = _File.model_validate(tomllib.loads(read_user_file(path))).gpus
    except (ValueError, RecursionError) as error:
        cause = describe_errors(error) if isinstance(error, ValidationError) else f"this is not valid TOML: {error}"
        raise PlanError(f"{path}: {cause}. Each GPU is a table, as in [gpus.NAME]") from None
    gpus = {}
    for spelled, figures in described.items():
        if (name := spelled.lower()) in gpus:
            raise PlanError(f"{path} describes {name} twice")
        try:
            gpus[name] = Gpu.model_validate((BUILT_IN[name].model_dump() if name in BUILT_IN else {}) | figures)
        except ValidationError as error:
            keys = ", ".join(Gpu.model_fields)
            raise PlanError(f"{path}: {describe_errors(error, 'gpus', spelled)}. A GPU's keys are {keys}") from None
    return gpus
