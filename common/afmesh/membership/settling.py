"""How far a mesh has come toward its arrangement. Pure functions of a view."""

from collections.abc import Iterable, Sequence

from afmesh.membership.holders import kept_shards
from afmesh.spec.placement import Placement
from afmesh.v1.registry_pb2 import Member, MeshConfig


def behind(members: Iterable[Member], placement: Placement, *roles: str) -> list[Member]:
    """The serving workers that are not on this placement yet."""
    serving = (member for member in members if member.role in roles and member.state != "loading")
    return [member for member in serving if member.placement != placement.number]


def layers_left(config: MeshConfig, placement: Placement) -> int:
    """How many a resizing has yet to divide anew."""
    return 0 if config.ffn_gpu_share else len(placement.layers_not_on(config.ffn_ep))


def obstacle(members: Sequence[Member], config: MeshConfig, placement: Placement) -> str:
    """What must come before any more experts move; empty if nothing."""
    served = {member.shard for member in members if member.role == "ffn" and member.state != "loading"}
    if absent := [str(shard) for shard in range(kept_shards(config)) if shard not in served]:
        return f"an FFN worker for shard {', '.join(absent)}"
    if troubled := next((member for member in members if member.trouble), None):
        return f"{troubled.id}, which cannot take its experts: {troubled.trouble}"
    if late := behind(members, placement, "attention", "ffn"):
        return f"{', '.join(sorted(member.id for member in late))} to take up placement {placement.number}"
    return ""
