"""Memory for the weights, in huge pages that many matrices share.

On the heap, each matrix would take the place of a buffer that loading has let go, and the next would fault in anew.
"""

import contextlib
import mmap

import torch
from torch import Tensor

_SLAB_BYTES = 512 << 20  # of address space: only what is touched takes memory
_HUGE_PAGE = 2 << 20


class Slabs:
    """A slab is freed with the last piece that was taken from it."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._slab = torch.empty(0, dtype=torch.uint8)
        self._taken = self._touched = 0

    def room(self, size: int) -> int:
        """The address of that many free bytes. They stay free until they are taken."""
        if self._taken + size > len(self._slab):
            self.close()
            memory = self._memory = mmap.mmap(-1, max(size, _SLAB_BYTES), mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel without them
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._slab, self._taken, self._touched = torch.frombuffer(memory, dtype=torch.uint8), 0, 0
        if (end := self._taken + size) > self._touched:
            # Threads that write to one new page all wait for its fault. Here each gets pages of its own.
            start, self._touched = self._touched, max(end, self._touched + 2 * _HUGE_PAGE * torch.get_num_threads())
            self._slab[start : self._touched].zero_()
        return self._slab.data_ptr() + self._taken

    def take(self, size: int) -> Tensor:
        piece = self._slab[self._taken : self._taken + size]
        self._taken += size + -size % mmap.PAGESIZE  # so that each piece can be pinned for a GPU alone
        return piece

    def copy(self, tensor: Tensor) -> Tensor:
        """A piece with its bytes."""
        self.room(tensor.nbytes)
        return self.take(tensor.nbytes).copy_(tensor.contiguous().view(torch.uint8).flatten())

    def close(self) -> None:
        """Gives back the pages that were touched ahead."""
        start = self._taken
        if self._memory is not None and start < len(self._memory):
            with contextlib.suppress(OSError):
                self._memory.madvise(mmap.MADV_NOHUGEPAGE, start)  # or the kernel would fill the last one up again
            self._memory.madvise(mmap.MADV_DONTNEED, start)
