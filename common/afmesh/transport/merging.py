"""The loop's own merging policy, for simulations, which need no UCX. csrc/merging.h explains it."""

from ctypes import byref, c_bool, c_double, c_int32, c_void_p
from enum import IntEnum
from typing import NamedTuple

from afmesh.spec.sizes import MAX_FRAMES
from afmesh.transport.binding import load, structure

MAX_HOLD_SECONDS = 0.1
Reason = IntEnum(
    "Reason", "NOTHING_WAITS GATHERING CATCHING_UP DECODE_FIRST IN_STEP HINDMOST PREFILL HELD_TOO_LONG", start=0
)
_Sender = structure((c_double, "since answered pace latest head"), (c_int32, "lane layer rows"), (c_bool, "waiting"))
_Decision = structure((c_double, "until"), (c_int32, "reason frames"), (c_int32 * MAX_FRAMES, "senders"))
library = load(
    "libmerging.so",
    arrive=[None, c_int32, c_int32, c_double, c_double], answer=[None, c_int32, c_double],
    observe=[None, c_int32, c_double], decide=[None, c_int32, c_int32, c_void_p, c_double, c_void_p],
)  # fmt: skip


class Decision(NamedTuple):
    batch: list[int]  # empty: decide again by `until`, or when a bell comes
    reason: Reason
    until: float


class Merger:
    """One FFN worker's view of its senders, which are numbered as their `lanes` are listed."""

    def __init__(self, lanes: list[int], layers: int) -> None:
        self.senders = (_Sender * len(lanes))(*(_Sender(lane=lane) for lane in lanes))
        self._layers = layers
        self._costs = (c_double * 33)()
        self._decision = _Decision()

    def arrive(self, sender: int, layer: int, rows: int, computed: float, now: float) -> None:
        """Layers count from the shard's first. A bell without rows needs no batch."""
        library.afm_arrive(byref(self.senders[sender]), layer, rows, computed, now)
        if not rows:
            library.afm_answer(byref(self.senders[sender]), self._layers, now)

    def finish(self, batch: list[int], seconds: float, now: float) -> None:
        library.afm_observe(self._costs, sum(self.senders[sender].rows for sender in batch), seconds)
        for sender in batch:
            library.afm_answer(byref(self.senders[sender]), self._layers, now)

    def decide(self, now: float) -> Decision:
        out = self._decision
        library.afm_decide(self.senders, len(self.senders), self._layers, self._costs, now, byref(out))
        return Decision(out.senders[: out.frames], Reason(out.reason), out.until)
