"""Fetches a step's inputs from pinned host memory.

A copy engine would queue that behind the step before, and that step may be waiting for a reply which needs the engine.
"""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit(do_not_specialize=["size"])
def _upload(staged: tl.tensor, out: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(staged + at, at < size), at < size)


def upload(staged: Tensor, out: Tensor) -> None:
    _upload[(triton.cdiv(len(staged), _BLOCK),)](staged, out, len(staged), _BLOCK)
