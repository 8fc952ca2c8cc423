"""The GPU that this process computes on, as far as it decides which kernels and tiles are taken."""

from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    generation: int  # the compute capability's first number: 8 is Ampere and Ada, 9 Hopper, and 0 the interpreter
    processors: int
    shared_bytes: int  # the most that one program gets

    @classmethod
    def current(cls) -> "Gpu":
        if not torch.cuda.is_available():
            return cls(0, 4, 0)
        own = torch.cuda.get_device_properties()
        shared = own.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return cls(own.major, own.multi_processor_count, shared)

    @property
    def roomy(self) -> bool:
        """As Hopper and data-centre Blackwell are. Tiles for the others fit in 99 KiB."""
        return self.shared_bytes >= 227 << 10

    @property
    def has_tma(self) -> bool:
        return self.generation >= 9


GPU = Gpu.current()
