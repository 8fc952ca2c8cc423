"""A pipeline stage's way to the FFN pool, for the thread on which vLLM runs the model."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TypeVar

import torch
from torch import Tensor

from afmesh.attention.ffn_client.pool import FfnPool
from afmesh.attention.runner.stopwatch import DeviceStopwatch, HostStopwatch, MarkedPort, Stopwatch, Timing
from afmesh.attention.vllm.plugin import FFN_WAIT_SECONDS
from afmesh.models.decoder import exhaust
from afmesh.models.gating import Router, choose_dense
from afmesh.runtime.lifecycle import Changes
from afmesh.spec.rows import STEP_MODULUS
from afmesh.v1.monitor_pb2 import PastStep
from afmesh.worker.base import Worker

T = TypeVar("T")


class Stage:
    """The engine thread makes and frees links only while none of vLLM's forward passes is in flight."""

    def __init__(self, worker: Worker, lane: int, layers: Sequence[int], capacity: int, trace_layers: bool) -> None:
        spec, count = worker.spec, max(layers) + 1
        self._worker = worker
        self._answers = os.eventfd(0, os.EFD_CLOEXEC)
        self.pool = FfnPool(worker, range(lane, lane + 1), capacity, self._answers)
        self._route = route = self.pool.routes[lane]
        self._routers = {
            layer: Router(spec, layer, worker.weights, worker.kernels) for layer in filter(spec.is_sparse, layers)
        }
        worker.weights.release()
        self._stopwatch: Stopwatch = DeviceStopwatch(count * trace_layers) if worker.on_gpu else HostStopwatch(count)
        self._port = MarkedPort(route, self._stopwatch) if self._stopwatch.marks_layers else route
        self._count = torch.zeros(1, dtype=torch.int32, device=worker.device)  # zero outside a real step
        if worker.on_gpu:
            torch.cuda.current_stream().synchronize()  # vLLM's thread has other streams
        self.changes = Changes()
        self.finished: deque[PastStep] = deque()
        self.retries = 0
        self._device = threading.Condition()
        self._number = self._in_flight = 0
        self._replayed = False

    def turn(self) -> None:
        """The engine thread's."""
        if not self.pool.deferred:
            return self._worker.thread.sleep(None)
        with self._device:
            self._device.wait_for(lambda: not self._in_flight)  # the loop lets every pass come to its end
            self.pool.deferred.popleft()()
            return self._device.notify_all()

    def launch(self, forward: Callable[[], T], tokens: int, context: bytes) -> tuple[T, Callable[[], bool]]:
        """Gives the device a real step's forward pass. Returns its output, and what lands it.

        Landing waits for the pass's end, and says whether every reply came. Any thread may do it, once and in order.
        """
        route = self._route
        with self._device:
            if not self._device.wait_for(lambda: not self.pool.deferred and not route.broken, FFN_WAIT_SECONDS):
                raise TimeoutError(f"waited {FFN_WAIT_SECONDS} s for {self.pool.missing()}")
            self._in_flight += 1
        stopwatch = self._stopwatch if self._stopwatch.marks_layers else DeviceStopwatch(0)
        self._number, self._replayed = (self._number + 1) % STEP_MODULUS, True
        self._count.fill_(tokens)
        route.begin(self._number, context, replay=False)  # vLLM may replay a graph, but does not say so
        stopwatch.start()
        output = forward()
        self._count.zero_()
        ended = stopwatch.stop()

        @cache
        def timing() -> Timing:
            if ended is not None:
                ended.synchronize()
            return stopwatch.read()

        # The next pass would overwrite the marks. And vLLM may load a kernel, which keeps the driver from the loop.
        if stopwatch.marks_layers or route.calls_cuda:
            timing()
        return output, partial(self._land, self._number, self._replayed, timing)

    def catch_up(self) -> None:
        """Sleeps until every pass but the last has landed."""
        with self._device:
            self._device.wait_for(lambda: self._in_flight <= 1)

    def _land(self, number: int, replayed: bool, timing: Callable[[], Timing]) -> bool:
        began, seconds, marks = timing()
        with self._device:
            waited, complete = self._route.end(number), not self._route.broken
            self._in_flight -= 1
            self._device.notify_all()
        step = PastStep(step=number, began=began, ended=began + seconds, marks=marks, waited=waited, graph=replayed)
        self.finished.append(step if complete else PastStep(step=number))
        self.retries += not complete
        self._worker.thread.to_loop(self.changes.notify)
        return complete

    def exchange(self, layer: int, hidden: Tensor) -> Tensor:
        """The FFN's output, which lasts until the next call. On a GPU, all of this can be captured."""
        self._replayed = False
        routed = self._port.outbox(layer, len(hidden))
        routed.hidden.copy_(hidden)
        if router := self._routers.get(layer):
            router.choose(routed, self._count)
        else:
            choose_dense(routed)
        return exhaust(self._port.exchange(layer, routed, self._count), self._wait)

    def _wait(self, answered: Callable[[], bool]) -> None:
        """The loop gives up a link whose frame stays unanswered, which ends this."""
        while not answered():
            os.eventfd_read(self._answers)
