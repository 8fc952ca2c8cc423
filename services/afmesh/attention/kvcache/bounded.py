"""The part of the KV cache that does not grow with a sequence: windows, or recurrent states."""

from afmesh.attention.kvcache.holder import Holder
from afmesh.attention.kvcache.pages import PagePool


class Bounded:
    """This one is for models that have neither.

    A sequence lets go of this part as it advances. So the prefix cache can go on only from where some of it was
    kept: at a sequence's checkpoints, and at its end. Whatever else is let go is the first to be evicted.
    """

    def __init__(self, size: int = 0) -> None:
        self.pool = PagePool(size)

    def longest_hit(self, holder: Holder, pages: int) -> int:
        """The most of those first pages after which the sequence can go on."""
        return pages

    def admit(self, holder: Holder, hit: int) -> bool:
        """Holds what it needs to go on after so many pages, if there is also room for its next token."""
        return True

    def extend(self, holder: Holder, start: int, size: int, spare: int) -> int:
        """Makes room for a step of up to `size` tokens, and says for how many. A prompt leaves `spare` pages free."""
        return size

    def slots(self, holder: Holder) -> tuple[int, int]:
        """Of the states that the step just planned reads and writes."""
        return -1, -1

    def cache(self, holder: Holder, pages: range, computed: int) -> None:
        """Enters what a step has computed into the prefix cache. It has filled those pages."""

    def trim(self, holder: Holder, computed: int) -> None:
        """Lets go of what no step will read again, even if those in flight are discarded."""

    def rewind(self, holder: Holder, computed: int) -> int:
        """After discarded steps, with none in flight: the position from which to go on, in the same page."""
        return computed

    def release(self, holder: Holder) -> None:
        """Lets go of everything."""
