"""An attention worker's sidecar. A lane's device fills the slots, rings a bell for each, and waits on one word."""

from collections.abc import Sequence
from typing import NamedTuple

from afmesh.runtime.telemetry import CONTEXT_BYTES
from afmesh.spec.rows import ANSWERED, BELLS, LAYER_SHIFT, RowFormat
from afmesh.transport.native import ffi
from afmesh.transport.sidecar import Link, Sidecar
from afmesh.transport.slots import HostMemory, Slots
from afmesh.transport.ucx import library
from afmesh.v1.ffn_pb2 import LinkAccept, LinkRequest


class Position(NamedTuple):
    """How far a lane's device has come."""

    label: int = 0  # of the layer that it rang last
    awaiting: bool = False  # replies to that


class Outbound(Sidecar):
    def __init__(
        self, row: RowFormat, net_devices: str, on_gpu: bool, work_fd: int, lanes: int, stages: Sequence[range],
        room: int = 0,
    ) -> None:  # fmt: skip
        """`stages` has, for each layer, the shards whose replies add up to its output. They may grow to `room`."""
        self.signals = [HostMemory(8 * (BELLS + max(len(stages[0]), room)), on_gpu) for _ in range(lanes)]
        self._words = [ffi.from_buffer("uint64_t[]", memory.bytes) for memory in self.signals]
        super().__init__(row, net_devices, on_gpu, work_fd, lanes=lanes, signals=self._words)
        self.resize(stages)

    def resize(self, stages: Sequence[range]) -> None:
        """While no step runs. Every link must then be routed again."""
        assert BELLS + len(stages[0]) <= len(self._words[0])
        first = ffi.new("uint32_t[]", [stage.start for stage in stages])
        self._configure(anew=True, layers=len(stages), shards=stages[-1].stop, width=len(stages[0]), first_shard=first)
        self._calls_cuda: dict[tuple[int, int], bool] = {}

    def request(self, capacity: int, in_gpu_memory: bool, shortcut: bool) -> tuple[Slots, LinkRequest]:
        """The slots of a new link, and what the sidecar has to say in asking for it."""
        slots = Slots.allocate(self.row, capacity, self.on_gpu, in_gpu_memory)
        offer = slots.offer() if shortcut and in_gpu_memory else None
        return slots, LinkRequest(capacity=capacity, ucx_address=self.ucx.address, on_gpu=in_gpu_memory, shortcut=offer)

    def connect(self, slots: Slots, lane: int, accept: LinkAccept) -> Link:
        """One FFN worker's links must connect in the order in which it accepted them, though some may be left out."""
        return self._open(accept.ucx_address, slots, lane, accept)

    def route(self, lane: int, shard: int, link: Link) -> None:
        """Has a ready link carry its lane's frames to a shard. Call it between two steps."""
        library.afm_route(self._loop, link.number, shard)
        by_nic = self.reach.nic and link.endpoint().pulls_by_nic() and not self.reach.flushes
        self._calls_cuda[lane, shard] = link.slots.in_gpu_memory and not link.shortcut and not by_nic

    @property
    def calls_cuda(self) -> bool:
        """Whether the loop needs the CUDA driver to deliver a reply.

        A thread that loads a kernel can hold the driver until the GPU is idle, so no stream may be waiting then.
        """
        return any(self._calls_cuda.values())

    def routed(self, lane: int) -> bool:
        """If not, a step of the lane's that has not ended yet must be run again."""
        return bool(library.afm_routed(self._loop, lane))

    def begin(self, lane: int, step: int, context: bytes, host_waits: bool) -> None:
        """Call it before a step's first bell. With `host_waits`, the loop raises `work_fd` after each layer."""
        library.afm_begin(self._loop, lane, step, context.ljust(CONTEXT_BYTES, b"\0"), host_waits)

    def end(self, lane: int, step: int) -> float:
        """For how many seconds the step waited for replies."""
        return float(library.afm_end(self._loop, lane, step))

    def ring(self, lane: int, label: int, rows: Sequence[int]) -> None:
        """For a CPU: a GPU rings from a kernel."""
        words = self._words[lane]
        for index in range(1, len(rows)):
            words[BELLS + index] = label | rows[index]
        library.afm_signal(self._loop, words + BELLS, label | rows[0])

    def position(self, lane: int) -> Position:
        """Safe from any thread."""
        label = self._words[lane][BELLS] >> LAYER_SHIFT << LAYER_SHIFT
        return Position(label, bool(label) and not self.answered(lane, label))

    def answered(self, lane: int, label: int) -> bool:
        return bool(self._words[lane][ANSWERED] == label | 1)
