"""The KV cache's pages: their reference counts, and the prefix cache."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def page_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Covers a page's tokens and all before them. Collisions would leak text, hence a strong hash."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """Keeps nothing for a page before its first use: a small model on a large GPU has millions of them."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts: list[int] = []  # for each page that has been used
        self._uncached: list[int] = []  # used before and free again, with no cached prefix
        self._cached: OrderedDict[int, None] = OrderedDict()  # free but in the prefix cache, in eviction order
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._uncached) + self.size - len(self._ref_counts) + len(self._cached)

    def lookup(self, digest: bytes) -> int | None:
        return self._by_hash.get(digest)

    def prefix(self, digests: Iterable[bytes]) -> list[int]:
        """Their pages, up to the first that is not cached."""
        pages = []
        for digest in digests:
            if (page := self._by_hash.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def fits(self, shared: Sequence[int], fresh: int) -> bool:
        return fresh + sum(page in self._cached for page in shared) <= self.free

    def allocate(self, shared: Sequence[int], fresh: int) -> list[int] | None:
        """Holds the `shared` pages and `fresh` new ones, or nothing at all if there are too few."""
        if not self.fits(shared, fresh):
            return None
        for page in shared:
            self._cached.pop(page, None)
        pages = [*shared, *(self._pop_free() for _ in range(fresh))]
        for page in pages:
            self._ref_counts[page] += 1
        return pages

    def _pop_free(self) -> int:
        """A free page. A prefix is evicted only when there is no other."""
        if self._uncached:
            return self._uncached.pop()
        if len(self._ref_counts) < self.size:
            self._ref_counts.append(0)
            return len(self._ref_counts) - 1
        page, _ = self._cached.popitem(last=False)
        del self._by_hash[self._hashes.pop(page)]
        return page

    def cache(self, page: int, digest: bytes) -> None:
        """Enters a full page, which the caller holds, into the prefix cache. It replaces a twin that nobody holds."""
        if self._by_hash.get(digest) in self._cached:
            self.forget(digest)
        if digest not in self._by_hash and page not in self._hashes:
            self._by_hash[digest], self._hashes[page] = page, digest

    def forget(self, digest: bytes) -> None:
        """Takes its page, if it has one, out of the prefix cache."""
        if (page := self._by_hash.pop(digest, None)) is not None:
            del self._hashes[page]
            if page in self._cached:
                del self._cached[page]
                self._uncached.append(page)

    def release(self, pages: Sequence[int], evict_first: bool = False) -> None:
        for page in reversed(pages):  # a prefix's end is evicted before its beginning
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if page in self._hashes:
                self._cached[page] = None
                self._cached.move_to_end(page, last=not evict_first)
            else:
                self._uncached.append(page)
