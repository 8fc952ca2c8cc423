"""The KV cache's memory, and the rotary angles of the positions that it can hold."""

from dataclasses import dataclass

import torch
from torch import Tensor

from afmesh.kernels.types import PAGE
from afmesh.models.spec import ModelSpec


@dataclass(frozen=True)
class KvCache:
    layers: list[Tensor]  # each [2, kv_heads, slots, head_dim]
    angles: Tensor  # [positions, head_dim] float32: cosines, then sines

    @classmethod
    def allocate(cls, spec: ModelSpec, pages: int, positions: int, dtype: str, device: torch.device) -> "KvCache":
        frequencies = 1.0 / spec.rope_theta ** (torch.arange(0, spec.head_dim, 2).float() / spec.head_dim)
        angles = torch.arange(positions).float()[:, None] * frequencies
        memory = torch.empty(
            (spec.layers, 2, spec.kv_heads, pages * PAGE, spec.head_dim), dtype=getattr(torch, dtype), device=device
        )
        return cls(list(memory), torch.cat([angles.cos(), angles.sin()], -1).to(device))
