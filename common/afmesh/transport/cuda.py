"""The few CUDA driver calls that torch does not offer."""

import ctypes
from typing import Any

from cuda.bindings import driver

_HANDLE_BYTES = 64


class CudaError(RuntimeError):
    pass


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(result[0].name)
    return result[-1]


def allocate(size: int) -> int:
    """GPU memory in an allocation of its own, so that sharing it with another process shares nothing else."""
    granule = 2 << 20
    return int(_checked(driver.cuMemAlloc(-(-size // granule) * granule)))


def free(address: int) -> None:
    _checked(driver.cuMemFree(address))


def export(address: int) -> bytes:
    handle = _checked(driver.cuIpcGetMemHandle(address))
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)


def attach(handle: bytes) -> tuple[int, int]:
    """Maps another process's allocation; returns its address and size."""
    parsed = driver.CUipcMemHandle()
    ctypes.memmove(parsed.getPtr(), handle.ljust(_HANDLE_BYTES), _HANDLE_BYTES)
    address = _checked(driver.cuIpcOpenMemHandle(parsed, driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
    return int(address), int(_checked(driver.cuMemGetAddressRange(address)))


def detach(address: int) -> None:
    _checked(driver.cuIpcCloseMemHandle(address))


def pin(address: int, size: int) -> int:
    """Lets the GPU reach host memory; returns the address by which it does."""
    _checked(driver.cuMemHostRegister(address, size, driver.CU_MEMHOSTREGISTER_DEVICEMAP))
    return int(_checked(driver.cuMemHostGetDevicePointer(address, 0)))


def unpin(address: int) -> None:
    _checked(driver.cuMemHostUnregister(address))


def wait_at_least(stream: int, address: int, value: int) -> None:
    """Holds a stream until a 64-bit word reaches a value. It has no timeout: only a write to the word ends it."""
    _checked(driver.cuStreamWaitValue64(stream, address, value, 0))  # 0: CU_STREAM_WAIT_VALUE_GEQ


def launch(graph: int, stream: int) -> None:
    """Replays a graph without the random-number bookkeeping that torch adds to each replay."""
    _checked(driver.cuGraphLaunch(graph, stream))
