"""The few CUDA driver calls that torch does not offer."""

import ctypes
import uuid
from typing import Any

from cuda.bindings import driver


class CudaError(RuntimeError):
    pass


def call(name: str, *arguments: Any) -> Any:
    """Returns the call's last result."""
    results = getattr(driver, name)(*arguments)
    if results[0] != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(results[0].name)
    return results[-1]


def gpu_index(name: str) -> int:
    """CUDA's number, and so torch's, for the GPU or MIG instance with this UUID."""
    call("cuInit", 0)
    for index in range(call("cuDeviceGetCount")):
        if name.endswith(str(uuid.UUID(bytes=call("cuDeviceGetUuid", call("cuDeviceGet", index)).bytes))):
            return index
    raise CudaError(f"CUDA does not offer {name}; name it in CUDA_VISIBLE_DEVICES")


def allocate(size: int) -> int:
    """Zeros in an allocation of their own, so that sharing them with another process shares nothing else."""
    granule = 2 << 20
    address = int(call("cuMemAlloc", size := -(-size // granule) * granule))
    call("cuMemsetD8", address, 0, size)
    return address


def write(address: int, data: bytes) -> None:
    """Returns once the data is there. Like `read`, it waits for none of torch's streams."""
    call("cuMemcpyHtoD", address, data, len(data))
    call("cuStreamSynchronize", 0)


def read(address: int, size: int) -> bytes:
    call("cuMemcpyDtoH", data := bytearray(size), address, size)
    return bytes(data)


def pin(address: int, size: int) -> int:
    """Lets the GPU reach host memory; returns the address by which it does."""
    call("cuMemHostRegister", address, size, driver.CU_MEMHOSTREGISTER_DEVICEMAP)
    return int(call("cuMemHostGetDevicePointer", address, 0))


def unpin(address: int) -> None:
    call("cuMemHostUnregister", address)


def wait_at_least(stream: int, address: int, value: int) -> None:
    """Holds a stream until a 64-bit word reaches a value. It has no timeout: only a write to the word ends it."""
    call("cuStreamWaitValue64", stream, address, value, 0)  # 0: CU_STREAM_WAIT_VALUE_GEQ


def launch(graph: int, stream: int) -> None:
    """Replays a graph without the random-number bookkeeping that torch adds to each replay."""
    call("cuGraphLaunch", graph, stream)


def attribute(name: str) -> int:
    asked = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", asked, call("cuCtxGetDevice")))


def calls_for_loop(flush: bool) -> dict[str, int]:
    """The current context and the driver's entry points, by their names in the loop's Setup."""
    names = {"set_context": "cuCtxSetCurrent", "launch": "cuGraphLaunch", "upload": "cuMemcpyHtoDAsync_v2"}
    names |= {"query": "cuStreamQuery"} | ({"flush": "cuFlushGPUDirectRDMAWrites"} if flush else {})
    library = ctypes.CDLL("libcuda.so.1")
    calls = {field: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for field, name in names.items()}
    return calls | {"gpu": int(call("cuCtxGetCurrent"))}
