"""Who is admitted, and with which id, shard and GPU. Decisions only: no clock and no network."""

import secrets
from collections.abc import Mapping

from afmesh.membership.holders import kept_shards, shard_for_newcomer
from afmesh.membership.identity import differences, identity_of
from afmesh.registry.arranger import Arranger
from afmesh.registry.room import least_used_first
from afmesh.spec.model import ModelSpec
from afmesh.v1.registry_pb2 import Arrangement, JoinRequest, Member, MeshConfig, MeshView


class Refused(Exception):
    """A member cannot join. The message says why."""


class Roster:
    """Holds nothing that the members do not, so a restarted registry is whole again once they have returned."""

    def __init__(
        self, config: MeshConfig, spec: ModelSpec, registry: Member, fingerprint: Mapping[str, str],
        copies: int | None = None, launched: bool = False,
    ) -> None:  # fmt: skip
        """`fingerprint` is of the weights that the registry's own host has, if any. The rest is the arranger's."""
        self.config = config
        self.arranger = Arranger(config, spec, copies, launched)
        self.spec = spec
        self._members = {registry.id: registry}
        self._own_digests = {part: (digest, "the registry") for part, digest in fingerprint.items()}
        self._digests: dict[str, tuple[str, str]] = {}  # by part: the workers' digest, and the first who showed it
        self.revision = 1

    def admit(self, request: JoinRequest, now: float) -> Member:
        member = Member()
        member.CopyFrom(request.member)
        if member.role not in ("router", "attention", "ffn"):
            raise Refused(f"there is no role {member.role!r}")
        if found := differences(request.identity, identity_of(self.config, self.spec)):
            raise Refused("; ".join(found))
        if member.role == "ffn" and self.config.colocated:
            raise Refused("the mesh is colocated, so it has no use for FFN workers")
        if member.role == "ffn" and self.config.ffn_gpu_share and not member.pinned:
            raise Refused("with --ffn-gpu-share, shards differ in size: give each FFN worker its --shard")
        if member.engine == "vllm" and self.config.colocated:
            raise Refused("the mesh is colocated, and a worker that runs vLLM needs FFN workers")
        if not member.id and member.pinned and member.shard >= (shards := kept_shards(self.config)):
            raise Refused(f"--shard is {member.shard}, and the mesh's shards are 0 to {shards - 1}")
        self._compare(request.fingerprint, newcomer=not member.id)
        try:
            self.arranger.recall(request.arrangement)
        except ValueError as error:
            raise Refused(f"its placement is not of this model: {error}") from None
        if self.config.dtype == "auto":
            settled = request.identity.dtype != "auto"
            self.config.dtype = request.identity.dtype if settled else request.preferred_dtype or "auto"
        if not member.id:
            member.id, member.joined = new_id(member.role), now
            if member.role == "ffn" and not member.pinned:
                member.shard = shard_for_newcomer(self._workers("ffn"), self.config)
            if request.gpus and request.streams:
                member.stream_gpu = min(request.gpus, key=[own.stream_gpu for own in self.members].count)
            elif request.gpus:
                member.gpu, *others = least_used_first(request.gpus, member.role, self.members)
                member.more_gpus.extend(others[: request.more_gpus])
        self.prove(member.id, request.fingerprint)
        self.update(member)
        return member

    def prove(self, member_id: str, fingerprint: Mapping[str, str]) -> None:
        """Refuses weights that differ from the mesh's. What no worker has shown before becomes the mesh's."""
        self._compare(fingerprint, newcomer=False)
        self._digests = {part: (digest, member_id) for part, digest in fingerprint.items()} | self._digests

    def _compare(self, fingerprint: Mapping[str, str], newcomer: bool) -> None:
        """What workers have loaded counts for more than the registry's files, which may have been replaced since."""
        known = (self._own_digests if newcomer else {}) | self._digests
        if parts := sorted(part for part, digest in fingerprint.items() if known.get(part, (digest,))[0] != digest):
            more = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
            raise Refused(
                f"its weights are not the mesh's: its {parts[0]}{more} differs from what {known[parts[0]][1]} read. "
                f"Give it the same files as {self.config.model}, or start a second mesh for new weights"
            )

    def update(self, member: Member) -> bool:
        """Returns whether anything changed."""
        if self._members.get(member.id) == member:
            return False
        self._members[member.id] = member
        self.revision += 1
        return True

    def remove(self, member_id: str) -> None:
        del self._members[member_id]
        if not self._workers("attention", "ffn"):  # or a first worker with wrong weights would keep all others out
            self._digests.clear()
        self.revision += 1

    @property
    def members(self) -> list[Member]:
        return list(self._members.values())

    def view(self, you: str, known: Arrangement | None = None) -> MeshView:
        """`known` is the arrangement that this member was last sent."""
        arrangement = None if known is self.arranger.arrangement else self.arranger.arrangement
        return MeshView(
            revision=self.revision, you=you, config=self.config, members=self.members, arrangement=arrangement
        )

    def _workers(self, *roles: str) -> list[Member]:
        return [member for member in self._members.values() if member.role in roles]


def new_id(role: str) -> str:
    """Random, so that it cannot repeat one that was issued before the registry restarted."""
    return f"{role}-{secrets.token_hex(3)}"
