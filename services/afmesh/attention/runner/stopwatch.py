"""Times a step on its device: by the clock on a CPU, and by CUDA events on a GPU."""

import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from afmesh.kernels.types import Routed
from afmesh.models.decoder import FfnPort, Pausing


class Timing(NamedTuple):
    launched: float  # by the host's clock. A GPU begins later if it is still at the previous step
    seconds: float
    marks: Sequence[float]  # since the step began: when each layer went to the FFN, and when its output was back


class Stopwatch(Protocol):
    """Serves one step at a time, from `start` until it has been read."""

    marks_layers: bool

    def start(self) -> None: ...

    def mark(self, index: int) -> None: ...

    def stop(self) -> torch.cuda.Event | None:
        """Returns the event after which it may be read."""

    def read(self) -> Timing: ...


class HostStopwatch:
    marks_layers = True

    def __init__(self, layers: int) -> None:
        self._marks = [0.0] * (2 * layers)
        self._began = self._ended = 0.0

    def start(self) -> None:
        self._began = time.monotonic()

    def mark(self, index: int) -> None:
        self._marks[index] = time.monotonic() - self._began

    def stop(self) -> None:
        self._ended = time.monotonic()

    def read(self) -> Timing:
        return Timing(self._began, self._ended - self._began, self._marks.copy())


class DeviceStopwatch:
    """On the current stream. Marks are nodes in a step's graph, and lengthen every layer; `layers` may be zero."""

    def __init__(self, layers: int) -> None:
        self.marks_layers = bool(layers)
        self._launched = 0.0
        self._began, self._ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._marks = [torch.cuda.Event(enable_timing=True, external=True) for _ in range(2 * layers)]
        for event in (self._began, self._ended, *self._marks):
            event.record()  # torch makes an event at its first use, which should not be in a capture

    def start(self) -> None:
        self._launched = time.monotonic()
        self._began.record()

    def mark(self, index: int) -> None:
        self._marks[index].record()

    def stop(self) -> torch.cuda.Event:
        self._ended.record()
        return self._ended

    def read(self) -> Timing:
        since = self._began.elapsed_time  # in milliseconds
        marks = [max(since(mark) / 1000, 0.0) for mark in self._marks]  # zero for another pipeline stage's layers
        return Timing(self._launched, since(self._ended) / 1000, marks)


class MarkedPort:
    """An `FfnPort` that marks both ends of every exchange."""

    def __init__(self, port: FfnPort, stopwatch: Stopwatch, at_pause: bool = False) -> None:
        """`at_pause` marks only the wait. That is for a CPU, whose packing of rows and adding of replies is work."""
        self._at_pause = at_pause
        self._port = port
        self._mark = stopwatch.mark

    def outbox(self, layer: int, tokens: int) -> Routed:
        return self._port.outbox(layer, tokens)

    def exchange(self, layer: int, routed: Routed, count: Tensor) -> Pausing[Tensor]:
        work = self._port.exchange(layer, routed, count)
        if self._at_pause:
            answered = next(work)
            self._mark(2 * layer)
            yield answered
            self._mark(2 * layer + 1)
            return (yield from work)
        self._mark(2 * layer)
        out = yield from work
        self._mark(2 * layer + 1)
        return out
