"""Gives sequences their part of the KV cache, and finds the prefixes that it already holds."""

from array import array

from afmesh.attention.kvcache.bounded import Bounded
from afmesh.attention.kvcache.holder import Holder
from afmesh.attention.kvcache.pages import PagePool
from afmesh.attention.kvcache.states import States
from afmesh.attention.kvcache.windows import Windows
from afmesh.spec.pools import Pools, pages_for
from afmesh.spec.sizes import PAGE

# A conversation's next turn repeats a prompt but for its last few tokens, which open the reply or its reasoning.
_OPENING = 8


class KvManager:
    def __init__(self, pools: Pools, prefix_caching: bool, window: int = 0) -> None:
        """Without a window, `pools.bounded` counts the slots for states."""
        self.pool = PagePool(pools.pages)
        self.bounded = (
            Windows(pools.bounded, window) if window else States(pools.bounded) if pools.bounded else Bounded()
        )
        self._prefix_caching = prefix_caching

    @property
    def used(self) -> float:
        """The share that sequences hold of the fuller pool."""
        return max(1 - pool.free / pool.size for pool in (self.pool, self.bounded.pool) if pool.size)

    def admit(self, holder: Holder, reusable: int) -> int | None:
        """The tokens that the prefix cache had of the first `reusable`, or None if there is no room.

        It takes pages for all known tokens, so that a prefill never runs out of them.
        """
        known = self.pool.prefix(map(holder.page_hash, range(self._prefix_caching * reusable // PAGE)))
        hit = self.bounded.longest_hit(holder, len(known))
        if not self.pool.fits(known[:hit], fresh := pages_for(len(holder.tokens)) - hit):
            return None
        if self._prefix_caching:  # where it went on from, where it parts from others, and its prompt's end
            ends = hit, len(known), max(len(holder.tokens) - _OPENING, 0) // PAGE
            holder.checkpoints = tuple(pages * PAGE for pages in ends)
        if not self.bounded.admit(holder, hit):
            return None
        holder.pages = array("i", self.pool.allocate(known[:hit], fresh) or ())
        return hit * PAGE

    def extend(self, holder: Holder, start: int, size: int, spare: int) -> int:
        """Makes room for a step of up to `size` tokens, and says for how many. `spare` counts the other sequences."""
        if len(holder.pages) * PAGE <= start:
            if not (fresh := self.pool.allocate((), 1)):
                return 0
            holder.pages.extend(fresh)
        return self.bounded.extend(holder, start, size, spare)

    def commit(self, holder: Holder, start: int, computed: int) -> None:
        """A step has finished, and was sound."""
        if self._prefix_caching and (filled := range(start // PAGE, computed // PAGE)):
            for index in filled:
                self.pool.cache(holder.pages[index], holder.page_hash(index))
            self.bounded.cache(holder, filled, computed)
        self.bounded.trim(holder, computed)

    def forget(self, holder: Holder) -> None:
        """Takes all of a sequence out of the prefix cache."""
        for digest in holder.page_hashes:
            self.pool.forget(digest)
            self.bounded.pool.forget(digest)

    def release(self, holder: Holder) -> None:
        self.pool.release(holder.pages)
        holder.pages = array("i")
        self.bounded.release(holder)
