"""The CPU's kernels: the row-wise ones, with matrix products by panels.c and decode's attention by decode.c.

No library at hand multiplies in float32 with weights that are kept in bfloat16, and reading them is a step's main cost.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from afmesh.kernels.cpu import compiler
from afmesh.kernels.cpu.rowwise import RowwiseKernels, bind, dense
from afmesh.kernels.cpu.slabs import Slabs
from afmesh.kernels.packed import Packed
from afmesh.kernels.types import PLAIN, ExpertForm, Matrices, Matrix, PagedBatch, Panels, Prepared, Routed

SCALES = torch.uint8, torch.bfloat16, torch.float16, torch.float32  # as packed.c numbers them
_PACKED_FIELDS = 7
_LINE = 64  # as in panels.h


class _Decodes(ctypes.Structure):
    _fields_ = (("tensors", ctypes.c_void_p * 8), ("sizes", ctypes.c_int64 * 9), ("scale", ctypes.c_double))


class _Bound(ctypes.Structure):
    _fields_ = (("activation", ctypes.c_float * 4), ("words", ctypes.c_int64 * 17))


class PanelKernels(RowwiseKernels):
    keeps_bfloat16 = keeps_packed = True

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        """Raises CannotCompile."""
        library = compiler.load(Path(__file__).parent)
        super().__init__(library)
        self._pack, self._width = bind(library, "pack", 7), library.panel_width()
        self._linear, self._experts = bind(library, "linear", 7), bind(library, "experts", 15, floats=4)
        self._mix = bind(library, "mix_experts", 3)
        self._linger = bind(library, "linger", 1)
        self._slabs = Slabs()
        self._limbs = 3 if dtype == torch.float32 else 2
        self._attend = library.attend
        self._attend.argtypes = ctypes.c_int64, ctypes.POINTER(_Decodes)

    def keep_cores(self, keep: bool) -> None:
        self._linger(keep)

    def prepare(self, weight: Matrix) -> Panels:
        return self._prepare(weight, self._slabs)

    def _prepare(self, weight: Matrix, slabs: Slabs) -> Panels:
        if isinstance(weight, Packed):
            return self._prepare_packed(weight, slabs)
        assert isinstance(weight, Tensor)
        weight, (n, k) = weight.contiguous() if weight.dtype is torch.bfloat16 else _wide(weight), weight.shape
        source = weight.data_ptr(), 8 * weight.element_size(), n, k
        for narrow, value_bytes in ((True, 2), (False, 4)):
            size = -(-n // self._width) * self._width * k * value_bytes
            if self._pack(torch.get_num_threads(), *source, narrow, slabs.room(size)):
                break
        panels = slabs.take(size)
        return Panels([panels], torch.tensor([(panels.data_ptr(), narrow, *[0] * _PACKED_FIELDS)]), n, k, self._width)

    def _prepare_packed(self, weight: Packed, slabs: Slabs) -> Panels:
        (n, k), width = weight.shape, self._width
        count = -(-n // width)
        whole = weight if n == count * width else weight.padded(count * width, k)
        fields = whole.codes.contiguous().view(torch.int32), whole.scales, whole.zeros, whole.factors
        across = (own.reshape(count, width, -1).mT.contiguous() for own in fields if own is not None)
        parts = torch.cat([own.view(count, -1).view(torch.uint8) for own in across], 1)
        parts = F.pad(parts, (0, -parts.shape[1] % _LINE))
        held = [slabs.copy(own) for own in (parts, whole.order) if own is not None]
        kind = whole.group, whole.fp4, SCALES.index(whole.scales.dtype), whole.zeros is not None
        order = 0 if whole.order is None else held[1].data_ptr()
        entry = held[0].data_ptr(), 0, *kind, whole.factors is not None, self._limbs, order
        return Panels(held, torch.tensor([entry]), n, k, width)

    def stack(self, matrices: Iterable[Matrix]) -> Panels:
        with closing(Slabs()) as slabs:  # its own, so that they go when it does
            each = [self._prepare(matrix, slabs) for matrix in matrices]
        held = [tensor for own in each for tensor in own.held]
        return each[0]._replace(held=held, table=torch.cat([own.table for own in each]))

    def pick(self, chosen: Sequence[tuple[Matrices, int]]) -> Panels:
        stacks, held = cast(list[tuple[Panels, int]], chosen), list[Tensor]()
        table = torch.stack([stack.table[index] for stack, index in stacks])
        with closing(Slabs()) as slabs:
            for entry, (stack, index) in zip(table, stacks, strict=True):
                tensors = len(stack.held) // len(stack.table)
                own = [slabs.copy(part) for part in stack.held[index * tensors :][:tensors]]
                entry[0], entry[-1] = own[0].data_ptr(), own[1].data_ptr() if tensors > 1 else 0
                held += own
        return stacks[0][0]._replace(held=held, table=table)

    def linear(self, x: Tensor, weight: Prepared, bias: Tensor | None = None) -> Tensor:
        assert isinstance(weight, Panels)
        (rows, k), wide = x.shape, _wide(x)
        assert k == weight.k
        out = torch.empty(rows, weight.n)
        if not self._linear(
            torch.get_num_threads(), weight.table.data_ptr(), rows, weight.n, k, wide.data_ptr(), out.data_ptr()
        ):
            raise MemoryError(f"no room to project {rows} tokens")
        return _like(out if bias is None else out.add_(bias), x)

    def attend(
        self, q: Tensor, cache: Tensor, batch: PagedBatch, scale: float, value_dim: int, sinks: Tensor | None = None
    ) -> Tensor:
        """Prompts, and caches of another type than float32, are the reference's."""
        if not (count := batch.decodes) or cache.dtype != torch.float32:
            return super().attend(q, cache, batch, scale, value_dim, sinks)
        lists = batch.starts, batch.lengths, batch.page_starts
        if count == batch.lengths.shape[0]:
            out = torch.zeros(q.shape)
        else:
            starts, lengths, page_starts = (own[count:] for own in lists)
            prompts = replace(batch, starts=starts, lengths=lengths, page_starts=page_starts, decodes=0)
            out = super().attend(q, cache, prompts, scale, value_dim, sinks)
        q, (kinds, kv_heads, slots, width) = q.contiguous(), cache.shape
        assert cache.is_contiguous()
        assert q.dtype == cache.dtype
        tensors = tuple(tensor.data_ptr() for tensor in (q, cache, out, *lists, batch.pages))
        values_at = (kinds - 1) * kv_heads * slots * width
        sizes = count, q.shape[1], kv_heads, width, value_dim, slots, batch.page, batch.window, values_at
        self._attend(torch.get_num_threads(), _Decodes((*tensors, _address(sinks)), sizes, scale))
        return out if value_dim == width else out[..., :value_dim]

    def experts(
        self, routed: Routed, gate_up: Matrices, down: Matrices, load: Tensor, form: ExpertForm = PLAIN
    ) -> Tensor:
        """In float32, whatever the inputs are."""
        assert isinstance(gate_up, Panels)
        assert isinstance(down, Panels)
        tokens, top_k = routed.experts.shape
        x, chosen, weights = _wide(routed.hidden), routed.experts.contiguous(), routed.weights.contiguous()
        groups, hidden, out = len(down.table), down.n, torch.empty(tokens, top_k, down.n)
        assert (x.shape, load.shape) == ((tokens, hidden), (2, groups))
        if not self._experts(
            *form.activation, torch.get_num_threads(), gate_up.table.data_ptr(), down.table.data_ptr(),
            _address(form.gate_up_bias), _address(form.down_bias), groups, hidden, down.k, tokens,
            top_k, x.data_ptr(), dense(chosen, torch.int32), dense(weights), dense(load, torch.int64), out.data_ptr(),
        ):  # fmt: skip
            raise MemoryError(f"no room to take {tokens} tokens through their experts")
        return out

    def bind_experts(
        self, rows: Routed, out: Tensor, gate_up: Matrices, down: Matrices, load: Tensor, form: ExpertForm
    ) -> Callable[[int], None] | None:
        if out.dtype is torch.float16:
            return None
        assert isinstance(gate_up, Panels)
        assert isinstance(down, Panels)
        assert (rows.hidden.dtype, rows.hidden.shape, out.stride(0)) == (out.dtype, out.shape, down.n)
        tables = gate_up.table.data_ptr(), down.table.data_ptr(), *(_address(own) or 0 for own in form[1:])
        sizes = len(down.table), down.n, down.k, rows.experts.shape[1], out.dtype is torch.bfloat16
        places = *(own.data_ptr() for own in (*rows, out)), *(own.stride(0) * own.itemsize for own in rows)
        bound = ctypes.pointer(_Bound(tuple(form.activation), (*tables, dense(load, torch.int64), *sizes, *places)))
        mix, threads = self._mix, torch.get_num_threads()

        def run(tokens: int) -> None:
            if not mix(bound, threads, tokens):
                raise MemoryError(f"no room to take {tokens} tokens through their experts")

        return run


def _address(vector: Tensor | None) -> int | None:
    return None if vector is None else dense(vector)


def _wide(x: Tensor) -> Tensor:
    return (x if x.dtype is torch.float32 else x.float()).contiguous()


def _like(out: Tensor, x: Tensor) -> Tensor:
    return out if x.dtype is torch.float32 else out.to(x.dtype)
