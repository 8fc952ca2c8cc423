"""Whether a mesh's devices have the memory for other sizes. Pure functions."""

from collections import Counter
from collections.abc import Mapping, Sequence

from afmesh.membership.client import gpus_of
from afmesh.membership.survey import Survey
from afmesh.runtime.config import EngineConfig
from afmesh.spec.footprint import attention_footprint, ffn_footprint, moving_bytes, shard_bytes
from afmesh.spec.model import ModelSpec
from afmesh.spec.rows import RowFormat
from afmesh.spec.shards import Layout
from afmesh.v1.registry_pb2 import Member, MeshConfig, Sizes

_LEAST_POOL_BYTES = 1 << 30


def least_used_first(gpus: Sequence[str], role: str, members: Sequence[Member]) -> list[str]:
    """A tie goes to the GPU with fewer workers of this role, since those compete for the same resource."""
    workers = Counter(gpu for member in members for gpu in gpus_of(member))
    same_role = Counter(gpu for member in members if member.role == role for gpu in gpus_of(member))
    return sorted(gpus, key=lambda gpu: (workers[gpu], same_role[gpu]))


def _device(member: Member) -> str:
    return member.gpu or f"the host {member.host}"


def _held_share(spec: ModelSpec, config: MeshConfig, members: Sequence[Member], found: Survey) -> float:
    """What the weights take, over what they would in the mesh's dtype: a CPU keeps bfloat16 as it is."""
    held = {own.shard: answer.weight_bytes for own in members if own.role == "ffn" and (answer := found.get(own.id))}
    shards = Layout.of(spec, config.ffn_ep, config.ffn_tp, config.ffn_pp).shards
    if not all(shard.index in held for shard in shards):
        return 1.0
    return sum(held.values()) / sum(shard_bytes(spec, shard, config.dtype) for shard in shards)


def shortfall(
    spec: ModelSpec, config: MeshConfig, wanted: Sizes, members: Sequence[Member], found: Survey,
    gpus: Mapping[str, int] | None,
) -> str:  # fmt: skip
    """Names a device that lacks room, if there is one.

    `gpus` has the free bytes of this host's, if new workers are sure to start here. Otherwise those are not counted.
    """
    answers = [(member, answer) for member in members if (answer := found.get(member.id))]
    if not answers:
        return ""
    free = dict(gpus or {}) | {_device(member): answer.free_bytes for member, answer in answers}
    layout, needed = Layout.of(spec, wanted.ffn_ep, config.ffn_tp, config.ffn_pp), Counter[str]()
    row, scale = RowFormat.of(spec, config.dtype), _held_share(spec, config, members, found)
    for member, answer in answers if wanted.ffn_ep != config.ffn_ep else ():
        if member.role == "ffn" and member.shard < len(layout.shards):
            shard = layout.shards[member.shard]
            taken = shard_bytes(spec, shard, row.dtype) + moving_bytes(spec, shard, row.dtype, config.spare_experts)
            needed[_device(member)] += int(scale * taken)
        needed[_device(member)] -= answer.weight_bytes if member.role == "ffn" else 0

    if gpus is not None:
        engine, placed = EngineConfig(), list(members)
        ffn = ffn_footprint(spec, row, layout.shards[-1], wanted.attention, wanted.ffn_replicas)
        tokens = engine.step_tokens(any(member.gpu for member in members if member.role == "attention"))
        attention = attention_footprint(spec, row, tokens, engine.max_num_seqs, len(layout.shards)).total
        attention += _LEAST_POOL_BYTES + config.colocated * ffn.weights
        roles = [("attention", wanted.attention, attention)]
        if not config.colocated:
            roles.append(("ffn", len(layout.shards) * wanted.ffn_replicas, ffn.total - int((1 - scale) * ffn.weights)))
        for role, count, size in roles:
            present = [member for member, _ in answers if member.role == role]
            for _ in range(count - sum(member.role == role for member in members) if present else 0):
                gpu = least_used_first(list(gpus), role, placed)[0] if present[0].gpu else ""
                placed.append(Member(role=role, host=present[0].host, gpu=gpu))
                needed[device := _device(placed[-1])] += size
                if needed[device] > free[device]:  # however many more are asked for
                    break

    short = next((device for device, size in needed.items() if size > free[device]), None)
    return (
        f"{short} would need at least {needed[short] / 2**30:.1f} GiB more, and has {free[short] / 2**30:.1f} free"
        if short
        else ""
    )
