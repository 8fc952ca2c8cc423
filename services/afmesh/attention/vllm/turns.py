"""vLLM's queue of waiting requests, in which clients' requests take turns as they do on the native engine."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from vllm.v1.core.sched.request_queue import RequestQueue

from afmesh.attention.scheduler.scheduler import Request
from afmesh.runtime.fair_queue import FairQueue


class Turns(RequestQueue):
    def __init__(self, ours: Callable[[Any], Request]) -> None:
        self._ours = ours
        self._queue = FairQueue[Any]()

    def add_request(self, request: Any) -> None:
        """One that begins again has had its turn."""
        ours = self._ours(request)
        self._queue.add(request, request.priority, ours.group, first=bool(ours.phases.started))

    def prepend_request(self, request: Any) -> None:
        self._queue.add(request, request.priority, self._ours(request).group, first=True)

    def prepend_requests(self, requests: Iterable[Any]) -> None:
        for request in requests:
            self.prepend_request(request)

    def peek_request(self) -> Any:
        return self._queue.peek()

    def pop_request(self) -> Any:
        return self._queue.pop()

    def remove_request(self, request: Any) -> None:
        self._queue.discard(request)

    def remove_requests(self, requests: Iterable[Any]) -> None:
        for request in requests:
            self.remove_request(request)

    def __bool__(self) -> bool:
        return bool(self._queue)

    def __len__(self) -> int:
        return len(self._queue)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._queue)
