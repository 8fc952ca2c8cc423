"""An attention worker's links to the FFN pool: one to every shard for each lane, following the mesh's placement."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from functools import partial

from afmesh.attention.ffn_client.keeper import Keeper, Shared
from afmesh.attention.ffn_client.route import DeviceRoute, HostRoute, Route, room_of, stages_of
from afmesh.runtime.lifecycle import Changes
from afmesh.spec.placement import Placement
from afmesh.transport.outbound import Outbound
from afmesh.v1.monitor_pb2 import LinkInUse
from afmesh.worker.base import Worker

log = logging.getLogger(__name__)


class FfnPool:
    """Make it on the engine thread. Links come and go only between steps: their memory can wait for the whole GPU."""

    def __init__(self, worker: Worker, lanes: range, capacity: int, work_fd: int) -> None:
        """Lanes before these belong to other processes of this worker. `work_fd` wakes the thread that computes."""
        self._mesh = worker.mesh
        self.placement = placement = worker.mesh.placement  # in use
        self._sidecar = sidecar = Outbound(
            worker.row, worker.net_devices, worker.on_gpu, work_fd, lanes.stop, stages_of(placement), room_of(placement)
        )
        kind = DeviceRoute if worker.on_gpu else HostRoute
        self.routes: dict[int, Route] = {lane: kind(sidecar, lane, placement, capacity) for lane in lanes}
        # For the engine thread to run once nothing is in flight. It starts nothing meanwhile.
        self.deferred: deque[Callable[[], None]] = deque()
        self.watchers: list[Changes] = []  # told on the event loop when `missing` or `placement` may have changed
        self._shared = Shared(worker, sidecar, capacity, self.deferred, self.watchers)
        self._keepers: list[Keeper] = []

    @property
    def failovers(self) -> int:
        return self._shared.failovers

    def links_in_use(self) -> list[LinkInUse]:
        return [
            LinkInUse(microbatch=keeper.lane, shard=keeper.index, peer=peer, transport=keeper.transport)
            for keeper in self._keepers
            if (peer := keeper.policy.in_use)
        ]

    def unreachable(self) -> dict[str, str]:
        return {peer: why for keeper in self._keepers for peer, why in keeper.policy.unreachable.items()}

    def missing(self) -> str:
        linked = {(keeper.lane, keeper.index) for keeper in self._keepers if keeper.policy.in_use}
        shards = self.placement.shards
        absent = [str(shard) for shard in shards if any((lane, shard.index) not in linked for lane in self.routes)]
        return f"an FFN worker for {', '.join(absent)}" if absent else ""

    async def run(self) -> None:
        await asyncio.gather(
            self._sidecar.watch(), self._shared.worker.follow_loops(self._sidecar.share), self._follow()
        )

    async def _follow(self) -> None:
        """Has the links' workers hold the experts of both placements, and only then changes over."""
        mesh, shared = self._mesh, self._shared
        async with asyncio.TaskGroup() as keeping:
            while True:
                if shared.placements != (both := (self.placement, wanted := mesh.placement)):
                    shared.placements = both
                    self._keep(max(len(own.shards) for own in both), keeping)
                    mesh.announce(placement=self.placement.number)
                    shared.tell()
                if wanted is self.placement or not self._may_switch(wanted):
                    await mesh.changes.wait()
                    continue
                await asyncio.to_thread(getattr, wanted, "holders")  # so that no step waits for that table
                if await shared.between_steps(partial(self._switch, wanted)):
                    log.debug("sending by placement %d", wanted.number)
                    self.placement = wanted

    def _keep(self, shards: int, keeping: asyncio.TaskGroup) -> None:
        kept = [keeper for keeper in self._keepers if keeper.index < shards]
        for keeper in self._keepers[len(kept) :]:
            keeper.close()
        for index in range(len(kept) // len(self.routes), shards):
            for lane, route in self.routes.items():
                kept.append(Keeper(self._shared, route, lane, index))
                keeping.create_task(kept[-1].run())
        self._keepers = kept

    def _may_switch(self, wanted: Placement) -> bool:
        return all(keeper.allows(wanted) for keeper in self._keepers)

    def _switch(self, wanted: Placement) -> bool:
        """On the engine thread, which may have taken up other links since the event loop looked."""
        if allowed := self._may_switch(wanted):
            self._sidecar.resize(stages_of(wanted))
            for route in self.routes.values():
                route.switch(wanted)
        return allowed
