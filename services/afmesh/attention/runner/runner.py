"""Executes one lane's planned steps on the device: by graph replay where it can, eagerly otherwise."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from afmesh.attention.ffn_client.colocated import LocalRoute
from afmesh.attention.ffn_client.route import Route
from afmesh.attention.runner.inputs import InputBuffer, Shape
from afmesh.attention.runner.sampler import Sampler
from afmesh.attention.runner.stopwatch import DeviceStopwatch, HostStopwatch, MarkedPort, Stopwatch
from afmesh.attention.scheduler.scheduler import Plan, StepScores
from afmesh.models.decoder import Decoder, Pausing, exhaust
from afmesh.models.kv_cache import KvCache
from afmesh.spec.rows import STEP_MODULUS
from afmesh.spec.sizes import MAX_GRAPH_SEQUENCES
from afmesh.transport import cuda
from afmesh.worker.graphs import GraphPool

AnyRoute = Route | LocalRoute

_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 384, MAX_GRAPH_SEQUENCES)


class Launched(NamedTuple):
    """A step that the device has been given."""

    step: int
    stopwatch: Stopwatch  # may be read once it has finished, until the lane launches another in its place
    finished: torch.cuda.Event | None
    sampled: Tensor  # on the host, once it has finished
    scores: Callable[[], StepScores] = StepScores  # may be called then, until the lane's next step is sampled

    def done(self) -> bool:
        return self.finished is None or bool(self.finished.query())


class Runner:
    def __init__(
        self, decoder: Decoder, cache: KvCache, route: AnyRoute, tokens: int, sequences: int, graphs: bool,
        depth: int = 0, trace_layers: bool = False,
    ) -> None:  # fmt: skip
        self._decoder = decoder
        self._cache = cache
        self.route = route
        self._tokens = tokens
        device = decoder.embeddings.device
        on_gpu = device.type == "cuda"
        self.depth = depth or (2 if on_gpu else 1)  # steps in flight: a GPU gets its next while it works on one
        self._stream = torch.cuda.Stream() if on_gpu else None
        layers = decoder.spec.layers
        self._stopwatches: list[Stopwatch] = [
            HostStopwatch(layers) if self._stream is None else DeviceStopwatch(layers * trace_layers)
            for _ in range(self.depth)
        ]
        sequences = min(sequences, tokens)
        self._sizes = [size for size in _GRAPH_SIZES if size < sequences] if graphs else []
        if graphs and sequences <= _GRAPH_SIZES[-1]:
            self._sizes.append(sequences)
        self._sequences = sequences
        self._inputs = InputBuffer(tokens, sequences, cache, device, self.depth)
        self._sampled = torch.zeros(sequences, dtype=torch.int32, device=device)
        self._results = [torch.zeros(sequences, dtype=torch.int32, pin_memory=on_gpu) for _ in range(self.depth)]
        self._hidden = decoder.embeddings.new_zeros((tokens, decoder.spec.hidden_size))
        self._sampler = Sampler(decoder, self._hidden, self._sampled, bool(self._sizes))
        self._step = 0
        self._graphs: dict[tuple[int, int], int] = {}  # by size and variant
        if graphs:
            self._pool = GraphPool()
        # A graph names its events, and a step's must last until they are read. So marks need a graph for each step.
        self._variants = self.depth if trace_layers else 1

    def activate(self) -> None:
        """Call before any other method, and before resuming a launch: each lane has its own stream."""
        if self._stream is not None:
            torch.cuda.set_stream(self._stream)

    def idle(self) -> bool:
        return self._stream is None or bool(self._stream.query())

    def graph_size(self, plan: Plan) -> int:
        """The size of the graph that can run this step, or zero."""
        index = bisect_left(self._sizes, len(plan))
        return self._sizes[index] if index < len(self._sizes) and plan[-1].size == 1 and self._sampler.fits(plan) else 0

    def launch(
        self, plan: Plan, graph_size: int, caught_up: Callable[[], bool] = lambda: True, context: bytes = b""
    ) -> Pausing[Launched]:
        """`caught_up` says whether the lane's earlier steps have all been applied or discarded."""
        shape = Shape.of_decodes(graph_size) if graph_size else Shape.of(plan)
        processed = any(chunk.request.processors for chunk in plan)
        yield from self._launch(plan, shape, graph_size, sample=not processed, context=context)
        scores: Callable[[], StepScores] = StepScores
        if processed:
            # The layers run ahead. Only the choice waits for the previous token, so masks are made while they run.
            yield caught_up
            adjustments = self._sampler.prepare(plan, shape.sequences)
            if self.route.calls_cuda:
                yield self.idle  # large copies must not queue up behind a graph that waits for a reply's copy
            scores = self._sampler.launch(plan, self._inputs.views(shape), adjustments, graph_size)
        result = self._results[self._step % self.depth]
        result.copy_(self._sampled, non_blocking=True)
        stopwatch = self._stopwatches[self._step % self.depth]
        return Launched(self._step, stopwatch, stopwatch.stop(), result, scores)

    def warm_up(self) -> None:
        """Compiles the kernels and captures the graphs, on steps that are all padding. They need no link."""
        if self._stream is None:
            return
        self.activate()
        eager = [Shape.of_decodes(size) for size in self._sizes or (1, self._sequences)]
        eager += [Shape(size, 1, 0, size) for size in (8, 64, 256, 512, 1024, self._tokens) if 1 < size <= self._tokens]
        replayed = [(Shape.of_decodes(size), size) for size in self._sizes[::-1] for _ in range(self._variants)]
        for shape, graph_size in [(shape, 0) for shape in eager] + replayed:
            exhaust(self._launch([], shape, graph_size))
            self._stream.synchronize()
            self.route.end(self._step)
        for size in self._sizes[::-1] or [self._sequences]:
            self._inputs.write([], Shape.of_decodes(size), self._step)
            self._sampler.warm_up(self._inputs.views(Shape.of_decodes(size)))
            self._stream.synchronize()

    def _launch(
        self, plan: Plan, shape: Shape, graph_size: int, sample: bool = True, context: bytes = b""
    ) -> Pausing[None]:
        """A graph samples whatever `sample` says: that costs less than a second set of graphs."""
        self._step = (self._step + 1) % STEP_MODULUS
        stopwatch = self._stopwatches[self._step % self.depth]
        if self._stream is None:
            stopwatch.start()  # a CPU writes its own inputs
        self._inputs.write(plan, shape, self._step)
        self.route.begin(self._step, context, replay=bool(graph_size))
        if not graph_size:
            if self._stream is not None:
                stopwatch.start()
            yield from self._compute(shape, stopwatch, sample)
            return
        assert self._stream is not None
        if (key := (graph_size, self._step % self._variants)) not in self._graphs:  # only while warming up
            self._graphs[key] = self._pool.capture(lambda: exhaust(self._compute(shape, stopwatch)))
        stopwatch.start()
        cuda.launch(self._graphs[key], self._stream.cuda_stream)

    def _compute(self, shape: Shape, stopwatch: Stopwatch, sample: bool = True) -> Pausing[None]:
        tokens, batch, last_rows, sampling = self._inputs.views(shape)
        if self.depth > 1:
            tokens = torch.where(tokens < 0, self._sampled.index_select(0, (-1 - tokens).clamp_(min=0)), tokens)
            tokens.clamp_(min=0)  # the step before may have sampled NO_TOKEN, and then this one's result is ignored
        at_pause = self._stream is None and not isinstance(self.route, LocalRoute)
        port = MarkedPort(self.route, stopwatch, at_pause) if stopwatch.marks_layers else self.route
        hidden = yield from self._decoder.forward(tokens, batch, self._cache, port, self._hidden[: shape.tokens])
        if sample:
            last = hidden if shape.decodes == shape.tokens else hidden.index_select(0, last_rows)
            self._decoder.kernels.sample(self._decoder.logits(last), sampling, self._sampled[: shape.sequences])
