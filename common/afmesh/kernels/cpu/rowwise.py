"""The small steps between a layer's products, by rowwise.c.

Each layer's weights sweep the processor's caches, so every torch operator starts cold and takes tens of microseconds.
In torch, these steps take as long as reading the weights. Other types than float32 are the reference's.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float32, int32

from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import Gate, PagedBatch, Rotary, Routed


def bind(library: ctypes.CDLL, name: str, words: int, floats: int = 0) -> Callable[..., Any]:
    """A function whose floats come first, and whose other arguments are addresses and 64-bit integers."""
    function: Any = library[name]
    function.argtypes = [ctypes.c_float] * floats + [ctypes.c_void_p] * words
    return function  # type: ignore[no-any-return]


def dense(tensor: Tensor, dtype: torch.dtype = float32) -> int:
    """The address of a tensor that has no gaps."""
    assert tensor.dtype is dtype
    assert tensor.is_contiguous()
    return tensor.data_ptr()


def _pitched(tensor: Tensor, dtype: torch.dtype = float32) -> tuple[int, int]:
    """The address of a tensor that may have gaps between tokens, and the distance from one to the next."""
    strides = tensor.stride()
    assert tensor.dtype is dtype
    assert strides[-1] == 1 or tensor.shape[-1] == 1
    return tensor.data_ptr(), strides[0]


class RowwiseKernels(Kernels):
    def __init__(self, library: ctypes.CDLL) -> None:
        self._add_norm = bind(library, "add_norm", 8, floats=2)
        self._rotate_and_store = bind(library, "rotate_and_store", 14, floats=1)
        self._gate = bind(library, "gate", 11, floats=1)
        self._sum_choices = bind(library, "sum_choices", 7)

    def add_norm(self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, eps: float, out: Tensor) -> Tensor:
        if x.dtype is not float32:
            return super().add_norm(x, scale, residual, weight, eps, out)
        self._add_norm(scale, eps, *x.shape, *_pitched(x), dense(residual), dense(weight), *_pitched(out))
        return out

    def rotate_and_store(
        self, q: Tensor, kv: Tensor, norms: Tensor | None, eps: float, rotary: Rotary, cache: Tensor, batch: PagedBatch
    ) -> None:
        """Heads that rotate in part, keys without values, and values with a norm are the reference's."""
        (tokens, heads, width), (kinds, kv_heads, slots, _), (angles, pairing) = q.shape, cache.shape, rotary
        plain = (pairing, angles.shape[1], kinds) == ("halves", width, 2) and (norms is None or len(norms) == 2)
        if not plain or cache.dtype is not float32:
            super().rotate_and_store(q, kv, norms, eps, rotary, cache, batch)
            return
        self._rotate_and_store(
            eps, tokens, heads, kv_heads, width, slots, *_pitched(q), *_pitched(kv),
            None if norms is None else dense(norms), dense(angles), dense(cache),
            dense(batch.positions, int32), dense(batch.slots, int32),
        )  # fmt: skip

    def gate(self, logits: Tensor, count: Tensor, gate: Gate, into: Routed) -> None:
        """Any rule but a plain softmax, and a shared expert, are the reference's."""
        rule = gate.rule
        plain = (
            not rule.sigmoid
            and rule.top_groups >= rule.groups
            and gate.bias is None
            and into.experts.shape[1] == gate.top_k
        )
        if not plain or gate.gains is not None or logits.dtype is not float32:
            super().gate(logits, count, gate, into)
            return
        self._gate(
            rule.scale, logits.shape[0], dense(count, int32), gate.experts, gate.top_k, rule.renormalize,
            *_pitched(logits), *_pitched(into.experts, int32), *_pitched(into.weights),
        )  # fmt: skip

    def sum_choices(self, parts: Tensor, experts: Tensor) -> Tensor:
        if parts.dtype is not float32:
            return super().sum_choices(parts, experts)
        tokens, choices, width = parts.shape
        out = torch.empty(tokens, width)
        self._sum_choices(tokens, choices, width, dense(parts), *_pitched(experts, int32), out.data_ptr())
        return out
