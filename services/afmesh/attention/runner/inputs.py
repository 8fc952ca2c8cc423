"""Lays a planned step out as tensors: one buffer, so one copy to the device."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from afmesh.attention.scheduler.scheduler import Plan
from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import PAGE, LongChunk, PagedBatch, Sampling
from afmesh.models.kv_cache import KvCache
from afmesh.spec.model import ModelSpec
from afmesh.spec.pools import pages_for

_TOKEN_FIELDS = ("tokens", "positions", "slots", "owners", "window_slots")
_SEQUENCE_FIELDS = ("lengths", "page_starts", "window_starts", "last_rows", *Sampling._fields[:-1])
_FLOAT_FIELDS = ("temperature", "top_p", "min_p")


class Shape(NamedTuple):
    """A step's sizes, padding included. A graph is captured for one shape."""

    tokens: int
    sequences: int
    decodes: int
    prefills: int

    @classmethod
    def of(cls, plan: Plan) -> "Shape":
        sizes = [chunk.size for chunk in plan]
        return cls(sum(sizes), len(sizes), decodes := sizes.count(1), len(sizes) - decodes)

    @classmethod
    def of_decodes(cls, size: int) -> "Shape":
        return cls(size, size, size, 0)

    def layout(self) -> dict[str, slice]:
        """Each field's slice of the int32 buffer. Kernels are compiled for 16-byte alignment.

        The sequences' fields come first, so that the sampler's graph finds them whatever the number of tokens.
        """
        sizes = {"count": 1, "starts": self.sequences + 1, "states": 2 * self.sequences}
        sizes |= dict.fromkeys(_SEQUENCE_FIELDS, self.sequences) | dict.fromkeys(_TOKEN_FIELDS, self.tokens)
        slices, at = {}, 0
        for name, size in sizes.items():
            slices[name] = slice(at, at + size)
            at += -(-size // 4) * 4
        return slices | {"pages": slice(at, None)}


def long_chunks(plan: Plan, spec: ModelSpec) -> tuple[LongChunk, ...]:
    """The last chunks, as far as their latents are worth expanding."""
    found: list[LongChunk] = []
    for index in reversed(range(len(plan))):
        _, start, size, *_ = plan[index]
        if not spec.expands(size, start + size):
            break
        found.insert(0, LongChunk(size, start + size, sum(len(chunk.request.pages) for chunk in plan[:index])))
    return tuple(found)


class StepInputs(NamedTuple):
    tokens: Tensor  # -1 - row is a placeholder for the token that the previous step samples in that row
    batch: PagedBatch
    last_rows: Tensor  # each sequence's last token
    sampling: Sampling


class InputBuffer:
    def __init__(
        self, tokens: int, sequences: int, cache: KvCache, kernels: Kernels, device: torch.device, depth: int
    ) -> None:
        self._upload = kernels.upload
        self._windowed, self._recurrent = cache.window > 0, cache.recurrent
        pages = sequences * pages_for(cache.positions) * (1 + self._windowed)
        words = Shape(tokens, sequences, 0, 0).layout()["pages"].start + pages
        self._device = torch.zeros(words, dtype=torch.int32, device=device)
        # The copy is asynchronous, so each step in flight needs host memory of its own.
        self._staged = [torch.zeros(words, dtype=torch.int32, pin_memory=device.type == "cuda") for _ in range(depth)]

    def write(self, plan: Plan, shape: Shape, step: int) -> None:
        staged = self._staged[step % len(self._staged)]
        words, slices = staged.numpy(), shape.layout()
        words[: slices["pages"].start] = 0
        words[slices["slots"]] = words[slices["window_slots"]] = -1

        def put(name: str, values: object) -> None:
            column = np.asarray(values, np.float32 if name in _FLOAT_FIELDS else np.int32)
            words[slices[name]][: len(column)] = column.view(np.int32)

        used = slices["pages"].start
        if plan:
            tokens: list[int] = []
            for request, start, size, _, previous_row, _ in plan:
                tokens += request.tokens[start : start + size] if previous_row < 0 else [-1 - previous_row]
            first, sizes = np.array([(chunk.start, chunk.size) for chunk in plan]).T
            ends = sizes.cumsum()
            positions = np.arange(len(tokens)) + np.repeat(first - (ends - sizes), sizes)
            put("count", [len(tokens)])
            put("tokens", tokens)
            put("positions", positions)
            put("owners", np.repeat(np.arange(len(plan)), sizes))
            listed = self._windowed * [chunk.request.window_pages for chunk in plan]
            listed[:0] = [chunk.request.pages for chunk in plan]
            pages = np.frombuffer(b"".join(listed), np.int32)
            page_starts = np.cumsum([0, *map(len, listed[:-1])])

            def put_table(slots: str, name: str, starts: NDArray[np.int64]) -> None:
                put(slots, pages[np.repeat(starts, sizes) + positions // PAGE] * PAGE + positions % PAGE)
                put(name, starts)

            put_table("slots", "page_starts", page_starts[: len(plan)])
            if self._windowed:
                behind = [chunk.request.window_start for chunk in plan]
                put_table("window_slots", "window_starts", page_starts[len(plan) :] - behind)
            if self._recurrent:
                put("states", [slot for chunk in plan for slot in chunk.states])
            put("starts", [0, *ends, *[len(tokens)] * (shape.sequences - len(plan))])
            put("lengths", first + sizes)
            put("last_rows", ends - 1)
            put("pages", pages)
            settings = zip(*(chunk.request.sampling for chunk in plan), strict=True)
            for name, values in zip(plan[0].request.sampling._fields, settings, strict=True):
                put(name, values)
            used += len(pages)
        self._upload(staged[:used], self._device)

    def views(self, shape: Shape, long: tuple[LongChunk, ...] = ()) -> StepInputs:
        at = {name: self._device[part] for name, part in shape.layout().items()}
        at |= {name: at[name].view(torch.float32) for name in _FLOAT_FIELDS}
        batch = PagedBatch(
            at["count"], at["positions"], at["slots"], at["owners"],
            at["starts"], at["lengths"], at["page_starts"], at["pages"], shape.decodes, shape.prefills,
            at["window_slots"], at["window_starts"], at["states"].view(-1, 2), long_chunks=long,
        )  # fmt: skip
        sampling = Sampling(at["temperature"], at["top_p"], at["min_p"], at["top_k"], at["seed"], at["lengths"])
        return StepInputs(at["tokens"], batch, at["last_rows"], sampling)
