"""What this host has, found without loading torch or opening a CUDA context."""

import contextlib
import ctypes
import importlib.metadata
import logging
import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml

from afmesh.runtime.config import Device
from afmesh.runtime.errors import StartupError

log = logging.getLogger(__name__)

FP8_CAPABILITY = 8, 9
_NO_MORE_GPUS = "", "-1", "NoDevFiles"  # in CUDA_VISIBLE_DEVICES. The last is Slurm's
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of glibc's mallopt


@dataclass(frozen=True)
class Gpu:
    """A whole GPU, or a MIG instance of one."""

    uuid: str
    name: str
    pci: str  # as in /sys/bus/pci/devices


@dataclass(frozen=True)
class Card:
    """A GPU as nvidia-smi numbers it."""

    uuid: str
    parts: list[list[Gpu]]  # itself; or with MIG, each GPU instance's compute instances, of which CUDA offers one
    problem: str = ""  # why it has none


def is_mig(uuid: str) -> bool:
    return uuid.startswith("MIG-")


def visible_gpus() -> list[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES admits. Its numbers count in nvidia-smi's order."""
    try:
        pynvml.nvmlInit()
        cards = [_read_card(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        if error.value not in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            log.warning("no GPU can be used, as NVIDIA's driver does not answer: %s", error)
        cards = []
    return select_gpus(cards, os.environ.get("CUDA_VISIBLE_DEVICES"))


def _read_card(index: int) -> Card:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid, pci = pynvml.nvmlDeviceGetUUID(handle), _pci(handle)
        if not _in_mig_mode(handle):
            return Card(uuid, [[Gpu(uuid, pynvml.nvmlDeviceGetName(handle), pci)]])
        parts: dict[int, list[Gpu]] = {}
        for number in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with contextlib.suppress(pynvml.NVMLError):  # a place that is empty, or another container's
                instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, number)
                gpu = Gpu(pynvml.nvmlDeviceGetUUID(instance), pynvml.nvmlDeviceGetName(instance), pci)
                parts.setdefault(pynvml.nvmlDeviceGetGpuInstanceId(instance), []).append(gpu)
        return Card(uuid, list(parts.values()), "" if parts else "is in MIG mode, and has no instance")
    except pynvml.NVMLError as error:
        return Card("", [], f"does not answer ({error})")


def _in_mig_mode(handle: object) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    except pynvml.NVMLError:  # most GPUs have no such mode
        return False


def _pci(handle: object) -> str:
    try:
        return str(pynvml.nvmlDeviceGetPciInfo(handle).busId).lower()[-12:]
    except pynvml.NVMLError:  # some sandboxes hide the bus
        return ""


def gpu_memory(uuid: str) -> tuple[int, int]:
    """Its free and its total bytes."""
    info = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    return int(info.free), int(info.total)


def _whole(uuid: str) -> object:
    handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    return pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if is_mig(uuid) else handle


def gpu_has_fp8(uuid: str) -> bool:
    return tuple(pynvml.nvmlDeviceGetCudaComputeCapability(_whole(uuid))) >= FP8_CAPABILITY


def gpu_is_exclusive(uuid: str) -> bool:
    """Whether its compute mode admits only one process."""
    return bool(pynvml.nvmlDeviceGetComputeMode(_whole(uuid)) != pynvml.NVML_COMPUTEMODE_DEFAULT)


def free_memory(gpu: str, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Of that GPU, or with none of this host, within its container's limit. Cached files count as free."""
    if gpu:
        return gpu_memory(gpu)[0]
    free = int(psutil.virtual_memory().available)
    versions = (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    )
    for limit, statistics, taken in versions:
        with contextlib.suppress(OSError, ValueError):  # not this version, or "max"
            used = dict(line.split() for line in (cgroup / statistics).read_text().splitlines())
            free = min(free, int((cgroup / limit).read_text()) - int(used[taken]))
    return max(free, 0)


def select_gpus(cards: list[Card], visible: str | None) -> list[Gpu]:
    """Like CUDA, drops an entry that names no GPU and all after it, but says so. An unusable GPU is an error."""
    if visible is None:
        for index, card in enumerate(cards):
            if card.problem:
                log.warning("GPU %d %s, so it stays unused", index, card.problem)
        return [part[0] for card in cards for part in card.parts]
    chosen: dict[Gpu, Gpu] = {}  # by the first of its part
    for word in map(str.strip, visible.split(",")):
        if word in _NO_MORE_GPUS:
            break
        if (named := _named(cards, word)) is None:
            left = f"{len(chosen)} GPUs" if chosen else "only the CPU"
            log.warning("CUDA_VISIBLE_DEVICES names %r, which is no GPU of this host. That leaves %s", word, left)
            break
        part, gpu = named
        if part[0] in chosen:
            raise _refusal(word, "repeats a GPU, or a MIG GPU instance, of an earlier entry")
        chosen[part[0]] = gpu
    return list(chosen.values())


def _named(cards: list[Card], word: str) -> tuple[list[Gpu], Gpu] | None:
    matches = [(part, gpu) for card in cards for part in card.parts for gpu in part if gpu.uuid.startswith(word)]
    for index, card in enumerate(cards):
        if word == str(index) or card.uuid.startswith(word):
            if card.problem:
                raise _refusal(word, card.problem)
            matches += [(part, gpu) for part in card.parts for gpu in part if (part, gpu) not in matches]
    if len(matches) > 1:
        raise _refusal(word, f"could be any of {', '.join(gpu.uuid for _, gpu in matches)}")
    return matches[0] if matches else None


def _refusal(word: str, fault: str) -> StartupError:
    return StartupError(
        f"CUDA_VISIBLE_DEVICES names {word}, which {fault}. Name what `nvidia-smi -L` lists, or nothing for the CPU"
    )


def usable_gpus(device: Device) -> list[Gpu]:
    """The GPUs that a worker with this device setting may take; none means the CPU."""
    if device == "cpu":
        return []
    gpus = visible_gpus()
    cpu_build = importlib.metadata.version("torch").endswith("+cpu")
    if device == "cuda" and (cpu_build or not gpus):
        cause = "this is a CPU build of torch" if cpu_build else "no NVIDIA GPU is visible"
        raise StartupError(f"the device is set to cuda, but {cause}")
    if gpus and cpu_build:
        log.warning("this is a CPU build of torch, so the %s stays unused", gpus[0].name)
    return [] if cpu_build else gpus


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, and v1
        try:
            quota, period = (int(word) for name in files for word in (cgroup / name).read_text().split())
        except (OSError, ValueError):  # not this version, or "max"
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def cores_for_loops(loops: int) -> list[int]:
    """The cores that so many spinning loops must share, or none if each can have its own.

    Where they take most cores, Python's threads displace them for milliseconds, and senders fall out of step.
    """
    cores = sorted(os.sched_getaffinity(0))  # whatever the quota, since each worker may have its own
    half = max(len(cores) // 2, 1)
    return cores[-half:] if loops > half else []


def divide_cores(cores: int, attention: int, ffn: int, microbatches: int) -> tuple[int, int]:
    """The cores of all `attention` workers on a CPU together, and those of all `ffn` workers.

    With one microbatch the two sides take turns, so each may use every core.
    """
    if microbatches == 1 or not (attention and ffn):
        return cores, cores
    attention_cores = max(cores // 3, 1)  # the experts are most of the work
    return attention_cores, max(cores - attention_cores, 1)


def cpu_threads(cores: int, attention: int, ffn: int, microbatches: int) -> tuple[int, int]:
    """Threads for each attention worker, and for each FFN worker."""
    attention_cores, ffn_cores = divide_cores(cores, attention, ffn, microbatches)
    return max(attention_cores // max(attention, 1), 1), max(ffn_cores // max(ffn, 1), 1)


def prepare_for_torch() -> None:
    """Tunes malloc, and sets the variables that OpenMP and CUDA read as they load. Call it before importing torch."""
    # Freed tensors stay on the heap for the next ones. Given back to the system, each would be faulted in anew.
    for parameter, size in ((_M_MMAP_THRESHOLD, 32 << 20), (_M_TRIM_THRESHOLD, 64 << 20)):
        ctypes.CDLL(None).mallopt(parameter, size)
    os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))
    # torch's idle threads must soon leave their cores to the kernels' own threads, or to the other side's turn.
    os.environ.setdefault("GOMP_SPINCOUNT", "500")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages spare large tensors most of their faults
    # A stream that waits for a reply must not share a hardware queue with the copy that brings it.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
