"""How the KV cache's memory is divided. Workers size their pools with this, and the planner predicts with it.

Layers that see the whole context draw on one pool of pages. Windowed and recurrent layers need a bounded amount for
each sequence, and draw on a second pool: of pages for their windows, or of slots for their states.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from afmesh.spec.mixers import Paged, Recurrent
from afmesh.spec.model import DTYPE_BYTES, ModelSpec
from afmesh.spec.sizes import PAGE

_MAX_PAGES = 2**31 // PAGE  # a batch indexes their slots in int32
# The second pool's share of the memory. Its least share keeps prefixes cached beside the running sequences.
_LEAST_SHARE, _MOST_SHARE = 1 / 8, 4 / 5
_STATES = 17 / 8  # for a sequence: one to write, one to go back to, and a third for a step or two in each page
_NAMES_A_PAGE = 8  # where every layer has a window, the first pool only names prefixes, and takes no memory


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def window_span(window: int) -> int:
    """The pages that a windowed sequence holds while it decodes."""
    return pages_for(window - 1) + 1


def seats_for(states: int) -> int:
    """The sequences that can run at once on so many slots."""
    return int((states - 1) / _STATES)


class Pools(NamedTuple):
    pages: int
    bounded: int = 0  # pages for windows, or slots for states


@dataclass(frozen=True)
class CacheBytes:
    """Over all layers. No model has both windows and states."""

    page: int
    bounded: int  # of a windowed page, or of a state
    window: int

    @classmethod
    def of(cls, spec: ModelSpec, kv_dtype: str) -> "CacheBytes":
        caches = [cache for mixer in spec.mixers for cache in mixer.caches]
        paged = [cache for cache in caches if isinstance(cache, Paged)]
        whole, windowed = (
            PAGE * DTYPE_BYTES[kv_dtype] * sum(cache.values for cache in paged if bool(cache.window) == kind)
            for kind in (False, True)
        )
        states = sum(cache.bytes for cache in caches if isinstance(cache, Recurrent))
        return cls(whole, windowed or states, max(cache.window for cache in paged))

    @property
    def recurrent(self) -> bool:
        return self.bounded > 0 and not self.window

    def _bounded_for(self, sequences: int, length: int) -> int:
        if self.recurrent:
            return int(sequences * _STATES) + 2
        return sequences * min(window_span(self.window), pages_for(length)) if self.window else 0

    def least(self, length: int) -> int:
        """The bytes in which one sequence of that length fits."""
        return pages_for(length) * self.page + self._bounded_for(1, length) * self.bounded

    def divide(self, size: int, sequences: int, step_tokens: int, length: int) -> Pools:
        """`size` bytes, at least `least(length)`, for up to that many sequences. One of that length must fit."""
        if not self.bounded:
            return Pools(min(size // self.page, _MAX_PAGES))
        if not self.page:
            bounded = min(size // self.bounded, _MAX_PAGES // _NAMES_A_PAGE)
            return Pools(max(bounded * _NAMES_A_PAGE, pages_for(length)), bounded)
        wanted = self._wanted(sequences, step_tokens, length)
        share = min(max(wanted, size * _LEAST_SHARE), size * _MOST_SHARE, size - pages_for(length) * self.page)
        bounded = min(max(int(share) // self.bounded, self._bounded_for(1, length)), _MAX_PAGES)
        return Pools(min((size - bounded * self.bounded) // self.page, _MAX_PAGES), bounded)

    def _wanted(self, sequences: int, step_tokens: int, length: int) -> int:
        """A windowed prompt also holds the pages of its two chunks in flight."""
        return (self._bounded_for(sequences, length) + bool(self.window) * 2 * pages_for(step_tokens)) * self.bounded

    def needed(self, sequences: int, step_tokens: int, context: int) -> int:
        """The size whose division holds that many sequences. A last page is half full on average."""
        whole = sequences * (context + PAGE // 2) * self.page // PAGE
        bounded = self._wanted(sequences, step_tokens, context + PAGE)
        if not (self.page and self.bounded):
            return whole or bounded
        # A worker provides for whole windows, however short the sequences turn out to be.
        beside = min(whole + self._wanted(sequences, step_tokens, self.window + PAGE), whole / (1 - _MOST_SHARE))
        return math.ceil(max(beside, whole / (1 - _LEAST_SHARE), bounded / _MOST_SHARE))
