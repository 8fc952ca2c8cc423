"""The attention side of a model: everything but the FFN's weights."""

from collections.abc import Callable, Generator
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import PagedBatch, Routed
from afmesh.models.gating import aligned_rows
from afmesh.models.kv_cache import KvCache, Step
from afmesh.models.layer_weights import with_offset
from afmesh.models.layers import Layer, SandwichLayer
from afmesh.models.weights import Weights
from afmesh.spec.model import ModelSpec

T = TypeVar("T")

# A computation that may pause. It yields the condition on which it can go on.
Pausing = Generator[Callable[[], bool], None, T]


def exhaust(work: Pausing[T], wait: Callable[[Callable[[], bool]], None] = lambda condition: None) -> T:
    """Runs it to its end. Unless its conditions hold at once, as where a stream does the waiting, give it a `wait`."""
    try:
        while True:
            wait(next(work))
    except StopIteration as end:
        result: T = end.value
        return result


class FfnPort(Protocol):
    """Where a microbatch's tokens go for their FFN: to other workers, or to this process's own weights."""

    def outbox(self, layer: int, tokens: int) -> Routed:
        """The buffers to fill."""

    def exchange(self, layer: int, routed: Routed, count: Tensor) -> Pausing[Tensor]:
        """The FFN's output for the filled buffers, whose first `count` rows are real."""


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights, kernels: Kernels) -> None:
        self.spec = spec
        self.kernels = kernels
        embeddings, head = weights.tables(spec)
        self.embeddings = aligned_rows(embeddings)
        self._head = kernels.prepare(self.embeddings if head is embeddings else aligned_rows(head))
        del embeddings, head  # they may have been copied
        self._norm = with_offset(weights.read("model.norm.weight", (spec.hidden_size,)), spec)
        kind = SandwichLayer if spec.sandwich else Layer
        self._layers = [kind(spec, index, weights, kernels) for index in weights.each_layer(range(spec.layers))]

    def forward(
        self, tokens: Tensor, batch: PagedBatch, cache: KvCache, ffn: FfnPort, out: Tensor | None = None
    ) -> Pausing[Tensor]:
        """The tokens' final hidden states. Pauses wherever the FFN does, so that microbatches can interleave."""
        kernels, eps, step = self.kernels, self.spec.norm_eps, Step(batch, cache)
        x, scale = self.embeddings.index_select(0, tokens), self.spec.embedding_scale
        residual, normed = torch.zeros_like(x), torch.empty_like(x)
        for index, layer in enumerate(self._layers):
            kernels.add_norm(x, scale, residual, layer.input_norm, eps, normed)
            routed = ffn.outbox(index, x.shape[0])
            layer.before_ffn(normed, residual, step, routed)
            x = yield from ffn.exchange(index, routed, batch.count)
            x, scale = layer.after_ffn(x, normed, residual), layer.output_scale
        return kernels.add_norm(x, scale, residual, self._norm, eps, normed if out is None else out)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.kernels.linear(hidden, self._head)[:, : self.spec.vocab_size].contiguous()
        if cap := self.spec.logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits if self.spec.logit_scale == 1 else logits.mul_(self.spec.logit_scale)
