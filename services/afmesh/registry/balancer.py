"""Counts the experts' load from the FFN workers, and has the arranger move experts by it."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from afmesh.membership.survey import Survey, expert_load, imbalance, survey
from afmesh.registry.balancing import rebalanced, set_loads
from afmesh.registry.roster import Roster
from afmesh.runtime.config import AccessConfig, Eplb
from afmesh.spec.placement import COMMON, Held, Placement
from afmesh.v1.monitor_pb2 import MeasureRequest
from afmesh.v1.registry_pb2 import Member

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5, 8.0  # under load, and the longest that it doubles to while the mesh is idle


class Windows:
    """Says when a decision is due, and on which load."""

    def __init__(self, settings: Eplb) -> None:
        self._settings = settings
        self._recent: deque[tuple[float, NDArray[np.int64]]] = deque()  # steps, and their load
        self._since_decision = 0.0
        self._decided_on: list[NDArray[np.int64]] = []

    def add(self, steps: float, load: NDArray[np.int64]) -> None:
        self._recent.append((steps, load))
        self._since_decision += steps
        while sum(own for own, _ in self._recent) - self._recent[0][0] >= self._settings.window_size:
            self._recent.popleft()

    def take(self) -> list[NDArray[np.int64]]:
        """If one is due: the previous decision's window, and this one's."""
        if self._since_decision < self._settings.step_interval:
            return []
        self._since_decision = 0.0
        self._decided_on = [*self._decided_on[-1:], np.sum([load for _, load in self._recent], 0)]
        return self._decided_on


def _steps(members: list[Member], placement: Placement, before: Survey, after: Survey) -> float:
    """Of the worker that took the most."""
    return max(
        (
            (new.values["ffn_batches_total"] - old.values["ffn_batches_total"]) / (placement.spec.layers / placement.pp)
            for member in members
            if (old := before.get(member.id)) and (new := after.get(member.id))
        ),
        default=0.0,
    )


def _imbalance(placement: Placement, held: Held, load: NDArray[np.int64]) -> float:
    layers = placement.spec.sparse_layers
    return imbalance(np.stack([set_loads(held[:, at, :COMMON], load[at] / 1.0) for at in layers], 1)) or 1.0


def _figure(placement: Placement, held: Held, load: NDArray[np.int64], beside_cpu: bool) -> str:
    if beside_cpu:
        return f"the CPU takes {(load * held[-1, :, :COMMON]).sum() / max(load.sum(), 1):.0%} of the rows"
    return f"a layer's busiest shard has {_imbalance(placement, held, load):.2f} times the mean"


async def run(roster: Roster, access: AccessConfig, settings: Eplb, changed: Callable[[], None]) -> None:
    arranger, windows, pause = roster.arranger, Windows(settings), _LOOK_SECONDS[0]
    beside_cpu, before = bool(roster.config.ffn_gpu_share), Survey()
    while True:
        await asyncio.sleep(pause)
        members = [member for member in roster.members if member.role == "ffn" and arranger.placement.ep > 1]
        after = await survey(members, access, MeasureRequest(experts=True))
        placement = arranger.placement
        steps, load = _steps(members, placement, before, after), expert_load(members, placement, before, after)
        if steps and load is not None:
            windows.add(steps, load.sum(0))
        before, pause = after, _LOOK_SECONDS[0] if steps else min(2 * pause, _LOOK_SECONDS[1])
        if arranger.moving or not (loads := windows.take()):
            continue
        goal = await asyncio.to_thread(rebalanced, placement, loads, arranger.copies, beside_cpu)
        now, then = (_figure(placement, held, loads[-1], beside_cpu) for held in (placement.held, goal))
        if (moved := int((goal & ~placement.held).sum())) and arranger.placement is placement:
            log.info("%s; moving or copying %d experts, after which %s", now, moved, then)
            arranger.rebalance(goal)
            changed()
        elif settings.log_balancedness:
            log.info("%s; no expert moves", now)
