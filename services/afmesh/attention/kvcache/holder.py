"""What a sequence holds of the KV cache."""

from array import array
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

from afmesh.attention.kvcache.pages import page_hash
from afmesh.spec.sizes import PAGE


class State(NamedTuple):
    """Of the recurrent layers, once the steps in flight have finished."""

    position: int  # the tokens that it has taken in
    slot: int  # -1 stands for zeros


@dataclass(eq=False)
class Holder:
    tokens: list[int]  # the prompt, then the output
    _: KW_ONLY
    cache_salt: bytes = b""  # the parent of its first page's hash
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    page_hashes: list[bytes] = field(default_factory=list)  # of its full pages, as far as they were needed
    window_pages: "array[int]" = field(default_factory=lambda: array("i"))
    window_start: int = 0  # the pages that its window has left behind
    states: list[State] = field(default_factory=list)  # the oldest first
    read_slot: int = -1  # of the state that its latest step reads
    checkpoints: tuple[int, ...] = ()  # positions from which other sequences will probably go on

    def page_hash(self, index: int) -> bytes:
        hashes = self.page_hashes
        while (done := len(hashes)) <= index:
            tokens = self.tokens[done * PAGE : (done + 1) * PAGE]
            hashes.append(page_hash(hashes[-1] if hashes else self.cache_salt, tokens))
        return hashes[index]
