"""The parts of a discrete-event simulation: a queue of events, and things that serve one use at a time."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass


class Events:
    def __init__(self) -> None:
        self._queue: list[tuple[float, int, Callable[[float], None]]] = []
        self._order = itertools.count()

    def at(self, time: float, action: Callable[[float], None]) -> None:
        """Has `action` called with that time."""
        heapq.heappush(self._queue, (time, next(self._order), action))

    def run_until(self, done: Callable[[], bool]) -> float:
        queue, time = self._queue, 0.0
        while not done():
            time, _, action = heapq.heappop(queue)
            action(time)
        return time


@dataclass(eq=False, slots=True)
class Server:
    """A device, a host's thread, or one direction of a port. It serves in the order in which it is asked."""

    free: float = 0.0
    busy: float = 0.0
    prefill: float = 0.0  # the part of that which went to prompts

    def use(self, now: float, seconds: float) -> float:
        """Returns when that use ends."""
        self.free = end = (now if now > self.free else self.free) + seconds
        self.busy += seconds
        return end
