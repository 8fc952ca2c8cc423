"""The bundles of tensors that kernels take."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from afmesh.kernels import fp8, packed
from afmesh.kernels.fp8 import Fp8
from afmesh.kernels.packed import Packed
from afmesh.spec.model import SWIGLU, Activation, Gating
from afmesh.spec.rope import Pairing
from afmesh.spec.sizes import PAGE as PAGE

NO_TOKEN = -1  # what is sampled from logits that are not all finite
L2_EPS = 1e-6  # under the root, where the delta rule scales queries and keys to length one
_NONE = torch.empty(0, dtype=torch.int32)


class Panels(NamedTuple):
    """One or more matrices [n, k], in the form that cpu/panels.c reads."""

    held: list[Tensor]
    table: Tensor  # [matrices, fields] int64: panels.h's Matrix for each
    n: int
    k: int
    width: int  # the rows of a panel


class Strips(NamedTuple):
    """One or more 4-bit matrices [n, k], in the form that triton/packed.py reads."""

    words: Tensor
    scales: Tensor
    zeros: Tensor | None
    factors: Tensor
    order: Tensor | None
    n: int
    k: int
    group: int
    run: int


Matrix = Tensor | Fp8 | Packed  # as it is read
Prepared = Matrix | Panels | Strips  # as the device's kernels like it
Matrices = Prepared | list[Tensor]  # one for each expert


def widened(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(matrix, Packed):
        return packed.widen(matrix, dtype)
    return fp8.dequantize(matrix, dtype) if isinstance(matrix, Fp8) else matrix.to(dtype)


class ExpertForm(NamedTuple):
    """What a layer's experts have besides their matrices."""

    activation: Activation = SWIGLU
    gate_up_bias: Tensor | None = None  # [experts, 2 * width] float32
    down_bias: Tensor | None = None  # [experts, hidden] float32


PLAIN = ExpertForm()


class Rotary(NamedTuple):
    angles: Tensor  # [positions, values that rotate] float32: cosines, then sines
    pairing: Pairing = "halves"


class LongChunk(NamedTuple):
    """A prompt's chunk whose sizes the host knows, so that latent attention can expand its context."""

    new: int
    length: int
    first_page: int  # in `PagedBatch.pages`


@dataclass(frozen=True)
class PagedBatch:
    """Where a microbatch's tokens lie in their sequences and in the KV cache. All tensors are int32.

    Sequences with one new token come first. Under a CUDA graph the tensors are padded, and the two counts of sequences
    are only bounds: a padding token has slot -1, and a padding sequence has no tokens.
    """

    count: Tensor  # [1] tokens that are not padding
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens] page * PAGE + offset
    owners: Tensor  # [tokens] each one's sequence
    starts: Tensor  # [sequences + 1] each sequence's first row among the tokens
    lengths: Tensor  # [sequences] context, the new tokens included
    page_starts: Tensor  # [sequences] where each sequence's pages begin in `pages`
    pages: Tensor
    decodes: int  # how many sequences have one new token
    prefills: int  # how many have more
    window_slots: Tensor = _NONE  # as `slots` and `page_starts`, for windowed layers, whose pages are others
    window_starts: Tensor = _NONE  # may be negative: only the pages within the window are listed
    states: Tensor = _NONE  # [sequences, 2] the slots of its recurrent state before (-1: zeros) and after the step
    window: int = 0
    page: int = PAGE
    long_chunks: tuple[LongChunk, ...] = ()  # the last sequences

    @classmethod
    def of_prompt(cls, new: int, length: int, device: torch.device) -> "PagedBatch":
        """The last tokens of one sequence, each of whose positions is its own slot."""
        ints = partial(torch.arange, dtype=torch.int32, device=device)
        positions, zeros = ints(length - new, length), torch.zeros(new, dtype=torch.int32, device=device)
        lists = ints(0, new + 1, new), ints(length, length + 1), zeros[:1], ints(-(-length // PAGE))
        return cls(ints(new, new + 1), positions, positions, zeros, *lists, 0, 1)

    def without_long_chunks(self) -> "PagedBatch":
        tokens = len(self.slots) - sum(chunk.new for chunk in self.long_chunks)
        prefills, count = self.prefills - len(self.long_chunks), torch.full_like(self.count, tokens)
        sequences = self.lengths[: self.decodes + prefills], self.page_starts[: self.decodes + prefills]
        rows = self.positions[:tokens], self.slots[:tokens], self.owners[:tokens]
        return PagedBatch(count, *rows, self.starts, *sequences, self.pages, self.decodes, prefills)

    def windowed(self, window: int) -> "PagedBatch":
        return replace(self, slots=self.window_slots, page_starts=self.window_starts, window=window)

    def picking(self, slots: Tensor, lengths: Tensor) -> "PagedBatch":
        """Each token as a sequence of its own, whose context is the first `lengths` of its `slots` [tokens, most]."""
        tokens, most = slots.shape
        starts = torch.arange(tokens + 1, dtype=torch.int32, device=slots.device)
        lists = starts[:-1], starts, lengths, starts[:-1] * most, slots.flatten()
        return PagedBatch(self.count, self.positions, self.slots, *lists, tokens, 0, page=1)


class Routed(NamedTuple):
    """Tokens on their way to the experts: a frame's payload. Rows may be strided."""

    hidden: Tensor  # [tokens, hidden]
    experts: Tensor  # [tokens, top_k] int32; -1 is no expert
    weights: Tensor  # [tokens, top_k] float32

    def first(self, rows: int) -> "Routed":
        return Routed(self.hidden[:rows], self.experts[:rows], self.weights[:rows])


class Gate(NamedTuple):
    """What turns a layer's router logits into choices. A logit past the experts' weighs the shared expert."""

    rule: Gating
    experts: int
    top_k: int  # further choices in a frame are the shared expert's pieces, which are numbered on from the experts
    bias: Tensor | None = None  # [experts] float32
    shared_logit: bool = False
    gains: Tensor | None = None  # [experts] float32: multiply the chosen experts' weights


class Sampling(NamedTuple):
    """How each row of logits becomes a token."""

    temperature: Tensor  # float32; 0 is greedy
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    top_k: Tensor  # int32; 0 keeps all
    seed: Tensor  # int32
    position: Tensor  # int32: where in its sequence the new token will stand


class Adjustments(NamedTuple):
    """Changes to rows of logits before sampling. A row's edits name each token at most once."""

    mask_rows: Tensor  # [rows] int32: which of `masks` a row has; -1 is none
    starts: Tensor  # [rows + 1] int32: where each row's edits begin
    masks: Tensor  # [at least 1, ceil(width / 32)] int32: a token whose bit is clear is ruled out
    tokens: Tensor  # [edits] int32
    penalties: Tensor  # [edits] float32: divides a positive logit, and multiplies a negative one
    shifts: Tensor  # [edits] float32: is added after that
