"""Executes one lane's planned steps on the device: by graph replay where it can, eagerly otherwise."""

from bisect import bisect_left
from typing import NamedTuple

import torch
from torch import Tensor

from afmesh.attention.colocated import LocalRoute
from afmesh.attention.inputs import InputBuffer, Shape
from afmesh.attention.scheduler import Plan
from afmesh.models.decoder import Decoder, KvCache, Pausing
from afmesh.runtime.graphs import GraphPool
from afmesh.transport import cuda
from afmesh.transport.frames import STEP_MODULUS
from afmesh.transport.route import Route

AnyRoute = Route | LocalRoute

_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 384, 512)


class Launched(NamedTuple):
    """A step that the device has been given."""

    finished: torch.cuda.Event | None
    sampled: Tensor  # on the host, once it has finished

    def done(self) -> bool:
        return self.finished is None or bool(self.finished.query())


class Runner:
    def __init__(self, decoder: Decoder, cache: KvCache, tokens: int, sequences: int, graphs: bool) -> None:
        self._decoder = decoder
        self._cache = cache
        self._tokens = tokens
        device = decoder.embeddings.device
        on_gpu = device.type == "cuda"
        self.depth = 2 if on_gpu else 1  # steps in flight: a GPU gets its next while it works on one
        self._stream = torch.cuda.Stream() if on_gpu else None
        sequences = min(sequences, tokens)
        self._sizes = [size for size in _GRAPH_SIZES if size < sequences] if graphs else []
        if graphs and sequences <= _GRAPH_SIZES[-1]:
            self._sizes.append(sequences)
        self._sequences = sequences
        self._inputs = InputBuffer(tokens, sequences, len(cache.angles), device, self.depth)
        self._sampled = torch.zeros(sequences, dtype=torch.int32, device=device)
        self._results = [torch.zeros(sequences, dtype=torch.int32, pin_memory=on_gpu) for _ in range(self.depth)]
        self._step = 0
        self._route: AnyRoute | None = None
        self._graphs: dict[int, int] = {}

    def activate(self) -> None:
        """Call before any other method, and before resuming a launch: each lane has its own stream."""
        if self._stream is not None:
            torch.cuda.set_stream(self._stream)

    def idle(self) -> bool:
        return self._stream is None or bool(self._stream.query())

    def graph_size(self, plan: Plan) -> int:
        """The size of the graph that can run this step, or zero."""
        index = bisect_left(self._sizes, len(plan))
        return self._sizes[index] if index < len(self._sizes) and plan[-1].size == 1 else 0

    def captured(self, size: int, route: AnyRoute) -> bool:
        return route is self._route and size in self._graphs

    def launch(self, plan: Plan, route: AnyRoute, graph_size: int) -> Pausing[Launched]:
        yield from self._launch(plan, Shape.of_decodes(graph_size) if graph_size else Shape.of(plan), route, graph_size)
        result = self._results[self._step % self.depth]
        result.copy_(self._sampled, non_blocking=True)
        return Launched(self._stream.record_event() if self._stream is not None else None, result)

    def warm_up(self, route: AnyRoute) -> Pausing[None]:
        """Compiles the kernels and captures the graphs, on steps that are all padding: no frame is sent."""
        if self._stream is None:
            return
        eager = [Shape.of_decodes(size) for size in self._sizes or (1, self._sequences)]
        eager += [Shape(size, 1, 0, size) for size in (8, 64, 256, 512, 1024, self._tokens) if 1 < size <= self._tokens]
        for shape, graph_size in [(shape, 0) for shape in eager] + [
            (Shape.of_decodes(n), n) for n in self._sizes[::-1]
        ]:
            yield from self._launch([], shape, route, graph_size)
            yield self.idle

    def _launch(self, plan: Plan, shape: Shape, route: AnyRoute, graph_size: int) -> Pausing[None]:
        self._step = (self._step + 1) % STEP_MODULUS
        self._inputs.write(plan, shape, self._step)
        if not graph_size:
            yield from self._compute(shape, route, capturing=False)
            return
        assert self._stream is not None
        if route is not self._route:
            self._route, self._graphs, self._pool = route, {}, GraphPool()
        if graph_size not in self._graphs:
            self._graphs[graph_size] = self._pool.capture(lambda: _exhaust(self._compute(shape, route, capturing=True)))
        cuda.launch(self._graphs[graph_size], self._stream.cuda_stream)

    def _compute(self, shape: Shape, route: AnyRoute, capturing: bool) -> Pausing[None]:
        step, tokens, batch, last_rows, sampling = self._inputs.views(shape)
        route.begin(self._step, step, capturing)
        if self.depth > 1:
            tokens = torch.where(tokens < 0, self._sampled.index_select(0, (-1 - tokens).clamp_(min=0)), tokens)
        hidden = yield from self._decoder.forward(tokens, batch, self._cache, route)
        logits = self._decoder.logits(hidden if shape.decodes == shape.tokens else hidden.index_select(0, last_rows))
        self._decoder.kernels.sample(logits, sampling, self._sampled[: shape.sequences])


def _exhaust(work: Pausing[None]) -> None:
    for _ in work:
        pass
