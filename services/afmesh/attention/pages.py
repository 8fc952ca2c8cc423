"""The KV cache's pages: who holds them, and which free ones still hold a prefix worth keeping."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def page_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page's content: its tokens and all before them. Collisions would leak text, hence a strong hash."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._free = OrderedDict.fromkeys(range(size))  # also the order of eviction
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def take(self, shared: Sequence[int], fresh: int) -> list[int] | None:
        """Holds the `shared` pages and `fresh` new ones, or nothing at all if there are too few."""
        if fresh + sum(page in self._free for page in shared) > len(self._free):
            return None
        for page in shared:
            self._free.pop(page, None)
        new = [self._free.popitem(last=False)[0] for _ in range(fresh)]
        for page in new:
            if page in self._keys:
                del self._by_key[self._keys.pop(page)]
        for page in (*shared, *new):
            self._holders[page] += 1
        return [*shared, *new]

    def name(self, page: int, key: bytes) -> None:
        """Offers a full page to later sequences."""
        if key not in self._by_key and page not in self._keys:
            self._by_key[key], self._keys[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix's end is evicted before its beginning
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                if page not in self._keys:
                    self._free.move_to_end(page, last=False)
