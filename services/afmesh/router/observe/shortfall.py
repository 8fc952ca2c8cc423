"""What a mesh lacks, and since when."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from afmesh.membership.client import Membership
from afmesh.membership.holders import kept_shards
from afmesh.membership.survey import Survey
from afmesh.spec.shards import Shard

_MISSED_SECONDS = 600  # for which a dead FFN worker counts as missing, if the layout does not ask for it


class Lack(NamedTuple):
    what: str
    since: float  # seconds since the epoch


class Onsets:
    """When each thing began that has held ever since."""

    def __init__(self) -> None:
        self.since: dict[Hashable, float] = {}

    def note(self, holding: Iterable[Hashable], now: float) -> None:
        self.since = {key: self.since.get(key, now) for key in holding}

    def date(self, lacks: Mapping[Hashable, str], now: float) -> list[Lack]:
        self.note(lacks, now)
        return [Lack(what, self.since[key]) for key, what in lacks.items()]


class Absences:
    """The workers that a mesh lacks. It must see every view, and needs nothing else."""

    def __init__(self, mesh: Membership) -> None:
        self._mesh = mesh
        self._onsets = Onsets()
        self._states: dict[str, str] = {}  # of the FFN workers in the last view
        self._dead: dict[str, float] = {}  # those that left without draining, and when

    def note(self, shards: Sequence[Shard], now: float) -> list[Lack]:
        mesh, config = self._mesh, self._mesh.config
        self._note_deaths(now)
        lacks: dict[Hashable, str] = {}
        if (ready := len(mesh.members("attention", "ready"))) < config.attention:
            lacks["attention"] = f"attention workers: {ready} of {config.attention} ready"
        holders = Counter(member.shard for member in mesh.members("ffn", "ready"))
        kept = kept_shards(config)
        for shard in (*shards, *map(mesh.placement.shard, range(len(shards), kept))):
            if (ready := holders[shard.index]) < (wanted := config.ffn_replicas if shard.index < kept else 1):
                lacks[shard.index] = f"FFN workers for {shard}: {ready} of {wanted} ready"
        lacks |= {
            own.id: f"experts that {own.id} cannot take: {own.trouble}" for own in mesh.members("ffn") if own.trouble
        }
        dead = [Lack(f"{worker}, which left without draining", since) for worker, since in self._dead.items()]
        return self._onsets.date(lacks, now) + dead

    def _note_deaths(self, now: float) -> None:
        """Replicas may be added without a word to the registry, so the layout does not show that one has gone."""
        before, self._states = self._states, {member.id: member.state for member in self._mesh.members("ffn")}
        dead = self._dead | {id: now for id, state in before.items() if state == "ready" and id not in self._states}
        successors = [id for id, state in self._states.items() if state == "ready" != before.get(id) and id not in dead]
        gone = [id for id, since in dead.items() if id not in self._states and now - since < _MISSED_SECONDS]
        self._dead = {id: dead[id] for id in gone[len(successors) :]}


def lacks_in(found: Survey, mesh: Membership, shards: Sequence[Shard]) -> dict[Hashable, str]:
    """The links and answers that a survey lacks. One that is silent has its id for a key."""
    senders: dict[str, list[str]] = defaultdict(list)  # by what they do not reach
    for member in mesh.members("attention"):
        if answer := found.get(member.id):
            links = Counter(link.shard for link in answer.links)
            unreached = [str(shard) for shard in shards if links[shard.index] < member.microbatches]
            for target in (*unreached, *(f"{peer}: {why}" for peer, why in answer.unreachable.items())):
                senders[target].append(member.id)
    lacks: dict[Hashable, str] = {
        ("link", target): f"a link from {ids[0]}{f' and {len(ids) - 1} more' if len(ids) > 1 else ''} to {target}"
        for target, ids in senders.items()
    }
    return lacks | {worker: f"an answer from {worker}" for worker, answer in found.items() if answer is None}
