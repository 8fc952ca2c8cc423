"""What `--calibrate` measured, and the file that keeps it."""

import hashlib
from dataclasses import astuple
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from afmesh.planner.config import PlanError
from afmesh.planner.hardware.gpus import describe_errors, read_user_file
from afmesh.planner.hardware.timings import HostTimes, KernelTimes
from afmesh.planner.workload import Workload

_TIMES = TypeAdapter(list[NonNegativeFloat])


class Calibration(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    version: Literal[1, 2]  # 1 timed hops that Python relayed
    subject: str  # see `subject_of`
    device: Annotated[str, Field(pattern=r"^[ -~]+$")]  # it appears in comments among shell commands
    devices: PositiveInt  # on that machine; all of a CPU counts as one
    cores: NonNegativeInt  # of a CPU; a GPU has none
    has_fp8: bool
    memory_bytes: PositiveInt
    transport: str  # what UCX used
    kernels: KernelTimes
    host: HostTimes

    @field_validator("host", mode="before")
    @classmethod
    def _migrate(cls, host: Any, info: ValidationInfo) -> Any:
        """Version 1 has a second time for each link, `poll`, which was spent along with the policy's."""
        if info.data.get("version") != 1 or not isinstance(host, dict):
            return host
        rest = {name: value for name, value in host.items() if name != "poll"}
        return rest | {"policy": sum(_TIMES.validate_python([host.get("poll"), host.get("policy")]))}

    @model_validator(mode="after")
    def _check(self) -> "Calibration":
        host, kernels = self.host, self.kernels
        hops = [value for hop in (host.ucx, host.shortcut) if hop for value in astuple(hop)]
        if min(*hops, host.policy, host.sequence, kernels.layer_gaps, kernels.batch_gaps) < 0:
            raise ValueError("a time is negative")
        if not min(kernels.head.seconds):
            raise ValueError("the output head takes no time")
        return self

    @property
    def on_gpu(self) -> bool:
        return not self.cores

    def save(self, path: Path) -> None:
        try:
            path.write_text(self.model_dump_json(indent=2) + "\n")
        except OSError as error:
            raise PlanError(f"cannot write {path}: {error.strerror}") from None

    @classmethod
    def load(cls, path: Path) -> "Calibration":
        try:
            return cls.model_validate_json(read_user_file(path))
        except ValidationError as error:
            raise PlanError(
                f"{path} is not a calibration of version 1 or 2 ({describe_errors(error)}); pass --calibrate"
            ) from None


def subject_of(work: Workload) -> str:
    """Names all that kernel times depend on. The number of layers is not among it, and the context only in part."""
    spec, heads, cached = work.spec, work.spec.attention.heads, tuple(work.spec.attention.caches[0])[:3]
    sizes: tuple[object, ...] = (
        spec.vocab_size, spec.hidden_size, heads, cached, spec.projection_parameters, spec.dense_width,
        spec.experts, spec.expert_width, spec.choices, [sparse for sparse, _ in work.layer_kinds],
    )  # fmt: skip
    if not work.uniform:
        sizes += work.context, work.cached_bytes
    shape = hashlib.sha256(repr(sizes).encode()).hexdigest()[:8]
    formats = f"{work.dtype}, weights {spec.quantization.name or spec.checkpoint_dtype}, KV cache {work.kv_dtype}"
    return f"{spec.architecture} {shape} in {formats}, frames {'fp8' if work.fp8_frames else work.dtype}"
