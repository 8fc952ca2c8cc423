"""`--calibrate`: runs the probes in two processes of their own, which are set up as workers are."""

import asyncio
import os
import platform
import socket
import sys
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import psutil

from afmesh.doctor.apart import Failed, run_apart
from afmesh.local.mps import Mps
from afmesh.planner.config import PlanError
from afmesh.planner.hardware.calibration import Calibration, subject_of
from afmesh.planner.hardware.timings import HostTimes
from afmesh.planner.workload import Workload
from afmesh.runtime.hardware import Gpu, prepare_for_torch, usable_cores
from afmesh.worker.thread import EngineThread

if TYPE_CHECKING:
    import torch

    from afmesh.kernels.reference import Kernels

_TIMEOUT_SECONDS = 900  # a GPU may have every kernel to compile


def calibrate(work: Workload, gpus: list[Gpu]) -> Calibration:
    """With no GPU, of the CPU. The hop runs between the first two GPUs, or within the only one."""
    name = gpus[0].name if gpus else f"CPU ({platform.machine()}, {usable_cores()} cores)"
    print(f"Timing the kernels and the hop on {name}. Keep it free of other work.", file=sys.stderr)
    try:
        measured, _ = asyncio.run(_run_ends(work, gpus[:2]))
    except Failed as failure:
        raise PlanError(f"the calibration failed: {failure}") from None
    return Calibration(
        version=2, subject=subject_of(work), device=name, devices=max(len(gpus), 1),
        cores=0 if gpus else usable_cores(), **measured,
    )  # fmt: skip


async def _run_ends(work: Workload, gpus: list[Gpu]) -> list[Any]:
    prepare_for_torch()
    mps, variables = Mps(), {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}
    try:
        if len(gpus) == 1:
            variables |= await mps.start(dict(os.environ) | variables, wanted=True)
        here, there = socket.socketpair()
        with here, there:
            fds, places = (here.fileno(), there.fileno()), (0, len(gpus) - 1) if gpus else (None, None)
            ends = [partial(_end, work, fd, gpu, fd == fds[1]) for fd, gpu in zip(fds, places, strict=True)]
            return run_apart(ends, _TIMEOUT_SECONDS, variables, fds)
    finally:
        await mps.stop()


def _end(work: Workload, fd: int, gpu: int | None, serves: bool) -> Any:
    from afmesh.planner.probes import hop as hop_probe

    async def run() -> Any:
        thread, pipe = EngineThread(), Connection(fd)
        device, kernels = await thread.call(lambda: _take_device(work, gpu))
        if serves:
            return await hop_probe.serve(pipe, thread, work, device, kernels)
        return await thread.call(lambda: _measure(pipe, thread, work, device, kernels))

    return asyncio.run(run())


def _take_device(work: Workload, gpu: int | None) -> tuple["torch.device", "Kernels"]:
    import torch

    from afmesh.kernels.choice import choose_kernels, require_fp8

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    if gpu is not None:
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())
    if work.fp8_frames:
        require_fp8(device, "--frame-dtype fp8")
    return device, choose_kernels(device, getattr(torch, work.dtype), work.spec.quantization)


def _measure(
    pipe: Connection, thread: EngineThread, work: Workload, device: "torch.device", kernels: "Kernels"
) -> dict[str, Any]:
    import torch

    from afmesh.planner.probes import host as host_probe
    from afmesh.planner.probes.hop import HopProbe
    from afmesh.planner.probes.kernels import KernelProbe

    pipe.recv_bytes()  # the other end has warmed up, and leaves the device alone
    times = KernelProbe(work, device, kernels).measure()
    policy, sequence = host_probe.policy_seconds(), host_probe.sequence_seconds()
    ucx, shortcut, transport = HopProbe(pipe, thread, work, device, kernels).measure()
    return {
        "has_fp8": kernels.keeps_fp8,
        "memory_bytes": torch.cuda.mem_get_info()[1] if device.type == "cuda" else psutil.virtual_memory().total,
        "transport": transport,
        "kernels": times,
        "host": HostTimes(ucx, shortcut, policy, sequence),
    }
