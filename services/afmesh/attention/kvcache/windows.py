"""The pages of windowed layers."""

from array import array

from afmesh.attention.kvcache.bounded import Bounded
from afmesh.attention.kvcache.holder import Holder
from afmesh.spec.pools import pages_for, window_span
from afmesh.spec.sizes import PAGE


class Windows(Bounded):
    def __init__(self, size: int, window: int) -> None:
        super().__init__(size)
        self._span = window_span(window)

    def _behind(self, pages: int) -> range:
        """The pages that the tokens after so many can see."""
        return range(max(pages - self._span + 1, 0), pages)

    def longest_hit(self, holder: Holder, pages: int) -> int:
        index = pages - 1
        while index in self._behind(pages):
            if self.pool.lookup(holder.page_hash(index)) is None:
                pages = index
            index -= 1
        return pages

    def admit(self, holder: Holder, hit: int) -> bool:
        """Takes a whole window at once, so that a prompt is not begun only to be preempted."""
        shared = self.pool.prefix(map(holder.page_hash, self._behind(hit)))
        fresh = min(pages_for(len(holder.tokens)) - hit, self._span - len(shared))
        if (pages := self.pool.allocate(shared, fresh)) is None:
            return False
        holder.window_pages, holder.window_start = array("i", pages), self._behind(hit).start
        return True

    def extend(self, holder: Holder, start: int, size: int, spare: int) -> int:
        held = holder.window_start + len(holder.window_pages)
        if (lacking := pages_for(start + size) - held) <= 0:
            return size
        fresh = self.pool.allocate((), min(lacking, max(self.pool.free - spare, start == held * PAGE))) or ()
        holder.window_pages.extend(fresh)
        return min(size, (held + len(fresh)) * PAGE - start)

    def cache(self, holder: Holder, pages: range, computed: int) -> None:
        for index in pages:
            self.pool.cache(holder.window_pages[index - holder.window_start], holder.page_hash(index))

    def trim(self, holder: Holder, computed: int) -> None:
        while holder.window_start < self._behind(computed // PAGE).start:
            wanted = any(holder.window_start in self._behind(position // PAGE) for position in holder.checkpoints)
            self.pool.release([holder.window_pages.pop(0)], evict_first=not wanted)
            holder.window_start += 1

    def release(self, holder: Holder) -> None:
        self.pool.release(holder.window_pages)
        holder.window_pages = array("i")
