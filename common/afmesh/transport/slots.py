"""A link's memory: a slot for one frame, and one for its reply."""

import contextlib
import ctypes
import mmap
import os
import secrets

from cuda.bindings.driver import CUipcMemHandle

from afmesh.spec.rows import RowFormat
from afmesh.transport import cuda
from afmesh.v1.ffn_pb2 import Shortcut

_NONCE_BYTES, _HANDLE_BYTES = 16, 64


class HostMemory:
    """Zeros that the loop and this worker's kernels can both reach."""

    def __init__(self, size: int, for_gpu: bool) -> None:
        self.bytes = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.bytes))
        self.device_address = cuda.pin(self.address, size) if for_gpu else self.address


class Slots:
    """Each link has its own, so that on the shortcut an FFN worker that was given up can corrupt nothing."""

    host: HostMemory  # unless they are in GPU memory
    address: int  # as UCX sees them
    frame_address: int  # as this worker's kernels do

    def __init__(self, row: RowFormat, capacity: int, in_gpu_memory: bool) -> None:
        self.capacity = capacity
        self.in_gpu_memory = in_gpu_memory
        self.reply_offset = capacity * row.bytes
        self.size = self.reply_offset + capacity * row.reply_bytes
        self.lent_to = 0  # the process that maps them
        self._cleanup = contextlib.ExitStack()

    @classmethod
    def allocate(cls, row: RowFormat, capacity: int, on_gpu: bool, in_gpu_memory: bool) -> "Slots":
        self = cls(row, capacity, in_gpu_memory)
        if in_gpu_memory:
            self.address = self.frame_address = cuda.allocate(self.size + _NONCE_BYTES)
            self._cleanup.callback(cuda.call, "cuMemFree", self.address)
            cuda.write(self.address + self.size, secrets.token_bytes(_NONCE_BYTES))
        else:
            self.host = HostMemory(self.size, on_gpu)
            self.address, self.frame_address = self.host.address, self.host.device_address
            if on_gpu:
                self._cleanup.callback(cuda.unpin, self.address)
        return self

    @classmethod
    def attach(cls, row: RowFormat, capacity: int, offer: Shortcut) -> "Slots":
        """Maps a sender's. Raises CudaError if they are out of reach."""
        self, handle = cls(row, capacity, in_gpu_memory=True), CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), offer.cuda_ipc_handle.ljust(_HANDLE_BYTES), _HANDLE_BYTES)
        with self._cleanup:
            self.address = int(cuda.call("cuIpcOpenMemHandle", handle, 1))  # 1: CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
            self._cleanup.callback(cuda.call, "cuIpcCloseMemHandle", self.address)
            size = int(cuda.call("cuMemGetAddressRange", self.address))
            if size < self.size + _NONCE_BYTES or self._nonce() != offer.nonce:
                raise cuda.CudaError("its handle names other memory here")
            self._cleanup.callback(cuda.write, self.address + self.size, bytes(_NONCE_BYTES))  # says that it has let go
            self.frame_address, self._cleanup = self.address, self._cleanup.pop_all()
        return self

    def _nonce(self) -> bytes:
        return cuda.read(self.address + self.size, _NONCE_BYTES)

    def offer(self) -> Shortcut:
        handle = cuda.call("cuIpcGetMemHandle", self.address)
        return Shortcut(cuda_ipc_handle=ctypes.string_at(handle.getPtr(), _HANDLE_BYTES), nonce=self._nonce())

    def release(self) -> bool:
        """Frees them, unless a peer that mapped them is alive and has not let go: a frozen one may yet write."""
        if self.lent_to and os.path.exists(f"/proc/{self.lent_to}") and any(self._nonce()):
            return False
        self._cleanup.close()
        return True
