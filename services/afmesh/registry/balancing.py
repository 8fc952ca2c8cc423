"""Where experts should lie, given their load. Pure functions, which move few experts and only for a clear gain."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from afmesh.spec.placement import COMMON, Held, Placement

Load = NDArray[np.float64]  # tokens, by expert
# A layer's table [sets, experts] and its load, to the time that it takes and the least that this could be. In tokens.
Cost = Callable[[Held, Load], tuple[float, float]]

_GAIN = 0.05  # the least by which a change must shorten a layer
_SIGMAS = 4.0  # of the counts' noise, by which the excess must stand out
_LEVEL = 1.02  # of the mean: even enough to stop moving
_HOT = 0.3  # of a set's mean load: an expert with more for each holder gets a copy, and with half of that loses one


def set_loads(table: Held, load: Load) -> Load:
    """An expert's holders take turns."""
    loads: Load = table @ (load / table.sum(0))
    return loads


def _busiest(table: Held, load: Load) -> tuple[float, float]:
    return float(set_loads(table, load).max()), float(load.sum() / len(table))


def _on_cpu(table: Held, load: Load) -> tuple[float, float]:
    return float(load[table[-1]].sum()), float(np.sort(load)[: table[-1].sum()].sum())


def _with_copies(table: Held, load: Load, slots: int, copies: int) -> Held:
    table, hot = table.copy(), _HOT * load.sum() / len(table)
    for expert in np.flatnonzero(table.sum(0) > 1):
        while (holders := table[:, expert].sum()) > 1 and load[expert] / (holders - 1) < hot / 2:
            table[np.where(table[:, expert], table.sum(1), -1).argmax(), expert] = False
    while table.sum() < len(load) + copies and (roomy := table.sum(1) < slots).any():
        each = np.where(table.all(0), 0, load / table.sum(0))
        if each[expert := each.argmax()] <= hot:
            break
        rank = np.lexsort((set_loads(table, load), ~roomy, table[:, expert]))[0]
        if not roomy[rank]:  # it hands its coldest to a set that has room
            coldest = np.where(table[rank] & ~table[roomy.argmax()], each, np.inf).argmin()
            table[[rank, roomy.argmax()], coldest] = False, True
        table[rank, expert] = True
    return table


def _levelled(table: Held, load: Load) -> Held:
    """Swaps an expert of the busiest set for another set's, each time the pair that evens the two out most."""
    table, each = table.copy(), load / table.sum(0)
    for _ in range(len(load)):
        loads = table @ each
        if loads[busiest := loads.argmax()] <= _LEVEL * loads.mean():
            break
        own, (ranks, others) = np.flatnonzero(table[busiest]), np.nonzero(table & ~table[busiest])
        moved = each[own, None] - each[others]
        gains = np.where(table[ranks][:, own].T, 0, moved * (loads[busiest] - loads[ranks] - moved))
        if not gains.size or gains.max() <= 1e-9 * loads.mean() ** 2:
            break
        mine, theirs = divmod(int(gains.argmax()), len(others))
        table[[busiest, ranks[theirs]], own[mine]] = False, True
        table[[busiest, ranks[theirs]], others[theirs]] = True, False
    return table


def _evened(table: Held, load: Load, slots: int, copies: int) -> Held:
    return _levelled(_with_copies(table, load, slots, copies), load)


def _hottest_on_gpus(table: Held, load: Load) -> Held:
    """The last set is the CPU's. Its hottest change places with the others' coldest."""
    table, by_load = table.copy(), np.argsort(load, kind="stable")
    for cold, hot in zip(by_load[~table[-1, by_load]], by_load[table[-1, by_load]][::-1], strict=False):
        if load[hot] <= load[cold] * (1 + _GAIN):
            break
        table[:, [cold, hot]] = table[:, [hot, cold]]
    return table


def _improved(table: Held, windows: Sequence[Load], cost: Cost, plan: Callable[[Held, Load], Held]) -> Held:
    """The fault must show in every window, and the remedy is for all together. So a load that swings moves nothing."""
    now = [cost(table, load) for load in windows]
    if any(taken - least <= max(_GAIN * taken, _SIGMAS * taken**0.5) for taken, least in now):
        return table
    shares = [load / load.sum() for load in windows]
    planned = plan(table, np.sum(shares, 0))
    before, after = (sum(cost(own, load)[0] for load in shares) for own in (table, planned))
    return planned if after < (1 - _GAIN) * before else table


def spare_experts(copies: int, sets: int) -> int:
    """How many more of a layer's experts each set needs room for."""
    return -(-copies // sets)


def rebalanced(placement: Placement, windows: Sequence[NDArray[np.int64]], copies: int, beside_cpu: bool) -> Held:
    """`windows` are the latest loads [layers, experts]. A layer gets up to `copies` more holders than experts."""
    held, spec = placement.held.copy(), placement.spec
    slots = -(-spec.experts // placement.ep) + spare_experts(copies, placement.ep)
    cost, plan = (_on_cpu, _hottest_on_gpus) if beside_cpu else (_busiest, partial(_evened, slots=slots, copies=copies))
    for layer in spec.sparse_layers:
        loads = [window[layer].astype(np.float64) for window in windows]
        held[:, layer, :COMMON] = _improved(held[:, layer, :COMMON], loads, cost, plan)
    return held
