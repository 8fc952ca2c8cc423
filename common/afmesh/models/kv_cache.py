"""The KV cache's memory, the rotary angles of the positions that it can hold, and a step's view of both."""

import math
import mmap
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from afmesh.kernels import fp8
from afmesh.kernels.choice import require_fp8
from afmesh.kernels.types import PAGE, PagedBatch, Rotary
from afmesh.spec.mixers import Paged, Recurrent
from afmesh.spec.model import ModelSpec
from afmesh.spec.pools import Pools
from afmesh.spec.rope import Rope, frequency_scales


@dataclass(frozen=True)
class KvCache:
    layers: list[list[Tensor]]  # for each of a mixer's caches: [kinds, heads, slots, width], or [slots, *state]
    rotaries: dict[Rope, Rotary]
    positions: int
    window: int = 0
    recurrent: bool = False

    @classmethod
    def allocate(cls, spec: ModelSpec, pools: Pools, positions: int, dtype: str, device: torch.device) -> "KvCache":
        if dtype == "fp8":
            require_fp8(device, "--kv-cache-dtype fp8")

        def memory(cache: Paged | Recurrent, count: int) -> Tensor:
            if isinstance(cache, Recurrent):
                return _empty((count, pools.bounded, *cache.shape), torch.float32, device)
            shape = (
                count,
                cache.kinds,
                cache.heads,
                (pools.bounded if cache.window else pools.pages) * PAGE,
                cache.width,
            )
            return _empty(shape, fp8.DTYPE if dtype == "fp8" else getattr(torch, dtype), device)

        counts = Counter(cache for mixer in spec.mixers for cache in mixer.caches)
        unused = {cache: iter(memory(cache, count)) for cache, count in counts.items()}
        ropes = {rope for mixer in spec.mixers for rope in mixer.ropes}
        return cls(
            [[next(unused[cache]) for cache in mixer.caches] for mixer in spec.mixers],
            {rope: Rotary(_angles(rope, positions).to(device), rope.pairing) for rope in ropes},
            positions,
            window=max(cache.window for cache in counts if isinstance(cache, Paged)),
            recurrent=any(isinstance(cache, Recurrent) for cache in counts),
        )


class Step:
    """What the layers share while one microbatch goes through them."""

    def __init__(self, batch: PagedBatch, cache: KvCache) -> None:
        self.batch = batch
        self.cache = cache
        self.windowed = batch.windowed(cache.window) if cache.window else batch
        # For latent attention: the tokens whose queries it absorbs, each with what the latest indexer lets it see.
        self.picked = batch.without_long_chunks() if batch.long_chunks else batch
        self.expanded = [PagedBatch.of_prompt(new, length, batch.slots.device) for new, length, _ in batch.long_chunks]


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    # torch would use huge pages, and one token would then touch 2 MiB for every head.
    return torch.frombuffer(mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype).view(shape)


def _angles(rope: Rope, positions: int) -> Tensor:
    exponents = torch.arange(0, rope.dim, 2).float() / (rope.spaced_for or rope.dim)
    angles = torch.arange(positions).float()[:, None] * (
        1.0 / rope.theta**exponents * torch.tensor(frequency_scales(rope))
    )
    return torch.cat([angles.cos(), angles.sin()], -1).mul_(rope.attention_factor)
