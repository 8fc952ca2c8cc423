"""Sizes the KV pool, and the context length that it allows."""

import logging
from bisect import bisect_right
from collections.abc import Sequence

from afmesh.kernels.types import PAGE
from afmesh.runtime.errors import StartupError
from afmesh.spec.model import ModelSpec
from afmesh.spec.pools import CacheBytes, Pools, seats_for
from afmesh.v1.registry_pb2 import Member

log = logging.getLogger(__name__)

CPU_POOL_BYTES = 1 << 30
_GIB = 2**30


def gpu_pool_bytes(total: int, free: int, utilization: float, sharers: Sequence[Member], working: int) -> int:
    """The attention workers on a GPU get equal parts of what the weights of all `sharers` leave free."""
    declared = sum(member.gpu_bytes for member in sharers)
    share = (int(total * utilization) - declared) // sum(member.role == "attention" for member in sharers)
    free -= max(sum(member.gpu_bytes_to_come for member in sharers), 0)
    size = min(share, free - working - (256 << 20))  # other programs, or workers that came first, may hold the rest
    if size <= 0:
        raise StartupError(
            f"no GPU memory is left for the KV pool: {len(sharers)} workers need {declared / _GIB:.1f} GiB of "
            f"{total / _GIB:.1f}, {free / _GIB:.1f} are free, and --gpu-memory-utilization is {utilization}"
        )
    return size


def fit_pool(
    spec: ModelSpec, dtype: str, size: int, asked_length: int, sequences: int, step_tokens: int
) -> tuple[Pools, int]:
    """The pools, and the longest context. One request of that length always fits, so none can wait for ever."""
    costs, least = CacheBytes.of(spec, dtype), asked_length or PAGE
    longest = bisect_right(range(1, spec.max_positions + 1), size, key=costs.least)
    if longest < least:
        raise StartupError(
            f"the KV pool holds {longest} tokens, too few for a context of {least}: "
            f"lower --max-model-len, or raise --kv-cache-memory-bytes from {size} to {costs.least(least)}"
        )
    # Unless a length is asked for, sequences side by side come before one long one.
    pools = costs.divide(size, sequences, step_tokens, asked_length or min(longest, costs.window + PAGE))
    length = asked_length or (min(longest, pools.pages * PAGE) if costs.page else longest)
    pools = pools if costs.page else costs.divide(size, sequences, step_tokens, length)
    held = [f"{pools.pages * PAGE} tokens"] if costs.page else []
    if costs.window:
        held.append(f"{pools.bounded * PAGE} tokens in the layers that have a window of {costs.window}")
    if costs.recurrent:
        held.append(
            f"{pools.bounded} recurrent states, for {min(seats_for(pools.bounded), sequences)} sequences at once"
        )
    taken = pools.pages * costs.page + pools.bounded * costs.bounded
    log.info("KV pool: %.2f GiB, %s", taken / _GIB, ", and ".join(held))
    if not asked_length and length < spec.max_positions:
        log.warning(
            "--max-model-len is %d, not the model's %d, to fit the KV pool; --kv-cache-memory-bytes raises it",
            length,
            spec.max_positions,
        )
    return pools, length
