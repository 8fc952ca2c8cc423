"""The loop's own merging policy, for simulations, which need no UCX. csrc/merging.h explains it."""

from typing import NamedTuple

from afmesh.transport.native import FOLDER, ffi

library = ffi.dlopen(str(FOLDER / "libmerging.so"))


class Decision(NamedTuple):
    batch: list[int]  # empty: decide again by `until`, or when a bell comes
    reason: int  # such as `library.IN_STEP`
    until: float


class Merger:
    """One FFN worker's view of its senders, which are numbered as their `lanes` are listed."""

    def __init__(self, lanes: list[int], layers: int) -> None:
        self._senders = ffi.new("Sender[]", [{"lane": lane} for lane in lanes])
        self._layers = layers
        self._costs = ffi.new("Costs")
        self._decision = ffi.new("Decision *")

    def arrive(self, sender: int, layer: int, rows: int, computed: float, now: float) -> None:
        """Layers count from the shard's first. A bell without rows needs no batch."""
        library.afm_arrive(self._senders + sender, layer, rows, computed, now)
        if not rows:
            library.afm_answer(self._senders + sender, self._layers, now)

    def finish(self, batch: list[int], seconds: float, now: float) -> None:
        library.afm_observe(self._costs, sum(self._senders[sender].rows for sender in batch), seconds)
        for sender in batch:
            library.afm_answer(self._senders + sender, self._layers, now)

    def decide(self, now: float) -> Decision:
        out = self._decision
        library.afm_decide(self._senders, len(self._senders), self._layers, self._costs, now, out)
        return Decision(ffi.unpack(out.senders, out.frames), out.reason, out.until)
