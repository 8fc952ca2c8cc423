"""Executes one lane's planned steps on the device: by graph replay where it can, eagerly otherwise."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from afmesh.attention.ffn_client.colocated import LocalRoute
from afmesh.attention.ffn_client.route import Route
from afmesh.attention.runner.inputs import InputBuffer, Shape, long_chunks
from afmesh.attention.runner.padding import graph_shapes, padded
from afmesh.attention.runner.sampler import Sampler
from afmesh.attention.runner.stopwatch import DeviceStopwatch, HostStopwatch, MarkedPort, Stopwatch
from afmesh.attention.scheduler.scheduler import Plan, StepScores
from afmesh.kernels.types import LongChunk
from afmesh.models.decoder import Decoder, Pausing, exhaust
from afmesh.models.kv_cache import KvCache
from afmesh.spec.rows import STEP_MODULUS
from afmesh.transport import cuda
from afmesh.worker.graphs import GraphPool

AnyRoute = Route | LocalRoute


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
        self._shapes = graph_shapes(tokens, sequences) if graphs else []
        self._sequences = sequences
        self._inputs = InputBuffer(tokens, sequences, cache, decoder.kernels, device, self.depth)
        self._sampled = torch.zeros(sequences, dtype=torch.int32, device=device)
        self._results = [torch.zeros(sequences, dtype=torch.int32, pin_memory=on_gpu) for _ in range(self.depth)]
        self._hidden = decoder.embeddings.new_zeros((tokens, decoder.spec.hidden_size))
        self._sampler = Sampler(decoder, self._hidden, self._sampled, graphs)
        self._step = 0
        self._graphs: dict[tuple[Shape, int], int] = {}  # by shape and variant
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

    def graph_for(self, plan: Plan) -> Shape | None:
        """The shape of the graph that can run this step."""
        shape = padded(Shape.of(plan), self._shapes)
        return shape if shape and not long_chunks(plan, self._decoder.spec) and self._sampler.fits(plan) else None

    def launch(
        self, plan: Plan, graph: Shape | None, caught_up: Callable[[], bool] = lambda: True, context: bytes = b""
    ) -> Pausing[Launched]:
        """`caught_up` says whether the lane's earlier steps have all been applied or discarded."""
        shape = graph or Shape.of(plan)
        processed = any(chunk.request.processors for chunk in plan)
        yield from self._launch(plan, shape, bool(graph), long_chunks(plan, self._decoder.spec), not processed, context)
        scores: Callable[[], StepScores] = StepScores
        if processed:
            # The layers run ahead. Only the choice waits for the previous token, so masks are made while they run.
            yield caught_up
            adjustments = self._sampler.prepare(plan, shape.sequences)
            if self.route.calls_cuda:
                yield self.idle  # large copies must not queue up behind a graph that waits for a reply's copy
            scores = self._sampler.launch(plan, self._inputs.views(shape), adjustments, replay=bool(graph))
        result = self._results[self._step % self.depth]
        result.copy_(self._sampled, non_blocking=True)
        stopwatch = self._stopwatches[self._step % self.depth]
        return Launched(self._step, stopwatch, stopwatch.stop(), result, scores)

    def warm_up(self) -> None:
        """Compiles the kernels and captures the graphs, on steps that are all padding. They need no link."""
        if self._stream is None:
            return
        self.activate()
        run = partial(self._run_padding, self._stream)
        if (most := min(self._tokens, self._cache.positions)) > 1:  # first, while every page's number is still zero
            run(
                Shape(most, 1, 0, 1),
                long=(LongChunk(most, most, 0),) * self._decoder.spec.expands(most, self._cache.positions),
            )
        for shape in graph_shapes(self._tokens, self._sequences):
            run(shape)  # eagerly, as a capture cannot load a kernel
        largest_first = sorted(self._shapes, reverse=True)
        for shape in largest_first:
            for _ in range(self._variants):
                run(shape, replay=True)
        for shape in [own for own in largest_first if not own.prefills] or [Shape.of_decodes(self._sequences)]:
            self._inputs.write([], shape, self._step)
            self._sampler.warm_up(self._inputs.views(shape))
            self._stream.synchronize()

    def _run_padding(
        self, stream: torch.cuda.Stream, shape: Shape, replay: bool = False, long: tuple[LongChunk, ...] = ()
    ) -> None:
        exhaust(self._launch([], shape, replay, long))
        stream.synchronize()
        self.route.end(self._step)

    def _launch(
        self, plan: Plan, shape: Shape, replay: bool, long: tuple[LongChunk, ...],
        sample: bool = True, context: bytes = b"",
    ) -> Pausing[None]:  # fmt: skip
        """A graph samples whatever `sample` says: that costs less than a second set of graphs."""
        self._step = (self._step + 1) % STEP_MODULUS
        stopwatch = self._stopwatches[self._step % self.depth]
        if self._stream is None:
            stopwatch.start()  # a CPU writes its own inputs
        self._inputs.write(plan, shape, self._step)
        self.route.begin(self._step, context, replay)
        if not replay:
            if self._stream is not None:
                stopwatch.start()
            yield from self._compute(shape, stopwatch, sample, long)
            return
        assert self._stream is not None
        if (key := (shape, self._step % self._variants)) not in self._graphs:  # only while warming up
            self._graphs[key] = self._pool.capture(lambda: exhaust(self._compute(shape, stopwatch)))
        stopwatch.start()
        cuda.launch(self._graphs[key], self._stream.cuda_stream)

    def _compute(
        self, shape: Shape, stopwatch: Stopwatch, sample: bool = True, long: tuple[LongChunk, ...] = ()
    ) -> Pausing[None]:
        tokens, batch, last_rows, sampling = self._inputs.views(shape, long)
        if self.depth > 1:
            tokens = torch.where(tokens < 0, self._sampled.index_select(0, (-1 - tokens).clamp_(min=0)), tokens)
            tokens.clamp_(min=0)  # the step before may have sampled NO_TOKEN, and then this one's result is ignored
        at_pause = self._stream is None and not isinstance(self.route, LocalRoute)
        port = MarkedPort(self.route, stopwatch, at_pause) if stopwatch.marks_layers else self.route
        hidden = yield from self._decoder.forward(tokens, batch, self._cache, port, self._hidden[: shape.tokens])
        if sample:
            last = hidden.index_select(0, last_rows) if shape.prefills else hidden
            self._decoder.kernels.sample(self._decoder.logits(last), sampling, self._sampled[: shape.sequences])
