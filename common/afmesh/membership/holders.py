"""Which FFN worker holds which shard. Pure functions of a view, so the registry and every worker agree.

A mesh that shrinks keeps its first shards. The workers of the others are leaving, once those have been emptied.
"""

from collections.abc import Sequence

from afmesh.v1.registry_pb2 import Member, MeshConfig


def kept_shards(config: MeshConfig) -> int:
    """How many the mesh works toward."""
    return 0 if config.colocated else config.ffn_ep * config.ffn_tp * config.ffn_pp


def _future_holders(workers: Sequence[Member], shards: int) -> tuple[list[list[Member]], list[Member]]:
    """For each shard, oldest first: those that hold or load it and will stay, and those on their way to it.

    Then those whose shard will go.
    """
    holders: list[list[Member]] = [[] for _ in range(shards + 1)]
    for worker in sorted(workers, key=lambda worker: (worker.joined, worker.id)):
        if worker.HasField("moving_to"):
            holders[min(worker.moving_to, shards)].append(worker)
        elif worker.state != "draining":
            holders[min(worker.shard, shards)].append(worker)
    return holders[:shards], holders[shards]


def _neediest(holders: list[list[Member]], workers: Sequence[Member]) -> int:
    """The least covered. Of those, one that nobody serves, and then the one whose holder is the next to be replaced."""

    def need(shard: int) -> tuple[int, int, float]:
        own = holders[shard]
        return len(own), sum(worker.shard == shard for worker in workers), own[0].joined if own else 0.0

    return min(range(len(holders)), key=need)


def shard_for_newcomer(workers: Sequence[Member], config: MeshConfig) -> int:
    return _neediest(_future_holders(workers, kept_shards(config))[0], workers)


def planned_moves(workers: Sequence[Member], config: MeshConfig) -> dict[str, int]:
    """The new shard of each worker that should move.

    The youngest leaves a shard that has two more than another. One whose shard goes joins any that lacks a replica.
    """
    holders, leaving = _future_holders(workers, kept_shards(config))
    moves = {worker.id: worker.moving_to for worker in workers if worker.HasField("moving_to")}
    while True:
        target = _neediest(holders, workers)
        sources = [own for own in holders if len(own) >= len(holders[target]) + 2]
        sources += [leaving] * (len(holders[target]) < config.ffn_replicas)
        spares = [(own, worker) for own in sources for worker in own if not worker.pinned and worker.id not in moves]
        if not spares:
            return moves
        source, mover = max(spares, key=lambda at: (at[0] is leaving, len(at[0]), at[1].joined, at[1].id))
        source.remove(mover)
        holders[target].append(mover)
        moves[mover.id] = target


def surplus(workers: Sequence[Member], config: MeshConfig, shards_in_use: int) -> list[Member]:
    """Those that the mesh can do without from now on."""
    moves = planned_moves(workers, config)
    holders, leaving = _future_holders(workers, kept_shards(config))
    ready = ([worker for worker in own if worker.state == "ready" and worker.id not in moves] for own in holders)
    emptied = [worker for worker in leaving if worker.shard >= shards_in_use and worker.id not in moves]
    return emptied + [worker for own in ready for worker in own[config.ffn_replicas :]]


def has_stand_in(me: Member, workers: Sequence[Member]) -> bool:
    """Whether another worker is ready to serve this one's shard."""
    return any(worker.id != me.id and worker.shard == me.shard and worker.state == "ready" for worker in workers)


def has_successor(me: Member, workers: Sequence[Member], config: MeshConfig) -> bool:
    """Whether another worker is loading this one's shard or is to move to it, or the shard is being emptied."""
    loading = any(worker.shard == me.shard and worker.state == "loading" for worker in workers)
    return loading or me.shard >= kept_shards(config) or me.shard in planned_moves(workers, config).values()
