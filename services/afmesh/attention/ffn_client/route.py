"""A microbatch lane's way to the FFN: one link for each shard, behind the port that the decoder calls."""

import functools
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from afmesh.kernels.rows import encode_fp8, routed_buffers, view_rows
from afmesh.kernels.types import Routed
from afmesh.models.decoder import Pausing
from afmesh.spec.placement import TURNS, Placement
from afmesh.spec.rows import ANSWERED, label
from afmesh.spec.shards import Shard, layout_limits
from afmesh.transport import cuda
from afmesh.transport.outbound import Outbound, Position
from afmesh.transport.sidecar import Link


def room_of(placement: Placement) -> int:
    """The most shards that a layer can ever have."""
    return layout_limits(placement.spec)[0] * placement.tp


def stages_of(placement: Placement) -> list[range]:
    """For each layer, the loop's numbers of its shards."""
    width = placement.ep * placement.tp
    firsts = placement.shards[: placement.tp * placement.pp : placement.tp]
    return [range(shard.stage * width, (shard.stage + 1) * width) for shard in firsts for _ in shard.layers]


class Route(ABC):
    """Outlasts its links. A step that loses one runs to its end on stale replies, and `broken` then says so."""

    def __init__(self, sidecar: Outbound, lane: int, placement: Placement) -> None:
        self.placement = placement
        self._sidecar = sidecar
        self._lane = lane
        self._row = sidecar.row
        self._width = placement.ep * placement.tp
        self._stage = [shards.start // self._width for shards in stages_of(placement)]
        self._links: dict[int, tuple[Shard, Link]] = {}
        self._step = 0

    def attach(self, shard: Shard, link: Link) -> None:
        """Between two steps. The link to a shard that the placement lacks waits for one that has it."""
        self._links[shard.index] = shard, link
        self._point_at(shard, link)
        self._route(shard, link)

    def switch(self, placement: Placement) -> None:
        """Between two steps, and after the sidecar has been resized for it."""
        self.placement, self._width = placement, placement.ep * placement.tp
        self._links = {index: own for index, own in self._links.items() if not own[1].retired}
        for shard, link in self._links.values():
            self._route(shard, link)

    def _route(self, shard: Shard, link: Link) -> None:
        if shard.place < self._width:
            self._sidecar.route(self._lane, shard.stage * self._width + shard.place, link)

    @abstractmethod
    def _point_at(self, shard: Shard, link: Link) -> None: ...

    @property
    def broken(self) -> bool:
        return not self._sidecar.routed(self._lane)

    @property
    def position(self) -> Position:
        return self._sidecar.position(self._lane)

    @property
    def calls_cuda(self) -> bool:
        return self._sidecar.calls_cuda

    def begin(self, step: int, context: bytes, replay: bool) -> None:
        """Names the step that follows, and gives its frames their trace context."""
        self._step = step
        self._host_waits = not self._sidecar.on_gpu or (self.calls_cuda and not replay)
        self._sidecar.begin(self._lane, step, context, self._host_waits)

    def end(self, step: int) -> float:
        """A finished step's seconds at the FFN."""
        return self._sidecar.end(self._lane, step)

    def _answered(self, layer: int) -> Pausing[None]:
        yield functools.partial(self._sidecar.answered, self._lane, label(self._step, layer))

    @abstractmethod
    def outbox(self, layer: int, tokens: int) -> Routed: ...

    @abstractmethod
    def exchange(self, layer: int, routed: Routed, count: Tensor) -> Pausing[Tensor]: ...


class _Slots(NamedTuple):
    frame: NDArray[np.uint8]  # [capacity, a row's bytes]
    experts: NDArray[np.int32]  # within those rows
    reply: Tensor


class HostRoute(Route):
    """A CPU's step has no padding. Rows are moved by numpy, whose calls take a fraction of torch's time."""

    def __init__(self, sidecar: Outbound, lane: int, placement: Placement, capacity: int) -> None:
        super().__init__(sidecar, lane, placement)
        row, room = self._row, room_of(placement)
        rows = torch.zeros((capacity, row.bytes), dtype=torch.uint8)
        self._rows, self._packed = rows.numpy(), view_rows(row, rows)
        self._experts = self._packed.experts.numpy()
        hidden = routed_buffers(row, capacity, rows.device).hidden if row.fp8 else self._packed.hidden
        self._cut = functools.lru_cache(1)(self._packed._replace(hidden=hidden).first)  # once a step: slices are slow
        self._turns = np.arange(capacity + TURNS)[:, None] % TURNS
        unlinked = _Slots(np.empty_like(self._rows), np.empty_like(self._experts), hidden)
        self._slots = [[unlinked] * room for _ in range(placement.pp)]
        self._reply = functools.lru_cache(256)(lambda stage, place, rows: self._slots[stage][place].reply[:rows])

    def _point_at(self, shard: Shard, link: Link) -> None:
        row, memory = self._row, torch.frombuffer(link.slots.host.bytes, dtype=torch.uint8)
        frame, reply = memory[: link.slots.reply_offset], memory[link.slots.reply_offset :]
        self._slots[shard.stage][shard.place] = _Slots(
            frame.view(-1, row.bytes).numpy(),
            view_rows(row, frame).experts.numpy(),
            reply.view(getattr(torch, row.dtype)).view(-1, row.width),
        )
        self._reply.cache_clear()

    def outbox(self, layer: int, tokens: int) -> Routed:
        return self._cut(tokens)

    def exchange(self, layer: int, routed: Routed, count: Tensor) -> Pausing[Tensor]:
        tokens, stage = routed.hidden.shape[0], self._stage[layer]
        if self._row.fp8:
            encode_fp8(self._row, routed.hidden, self._packed.hidden[:tokens])
        if self._width == 1:
            self._slots[stage][0].frame[:tokens] = self._rows[:tokens]
            self._sidecar.ring(self._lane, label(self._step, layer), (tokens,))
            yield from self._answered(layer)
            return self._reply(stage, 0, tokens)

        named, slices = self._choices(layer, tokens), self.placement.tp
        chosen = [own.nonzero()[0] for own in np.maximum.reduce(named, 2) >= 0 for _ in range(slices)]
        for place, (own, slots) in enumerate(zip(chosen, self._slots[stage], strict=False)):
            self._rows.take(own, 0, slots.frame[: len(own)], "clip")
            slots.experts[: len(own)] = named[place // slices, own]
        self._sidecar.ring(self._lane, label(self._step, layer), [len(own) for own in chosen])
        total = np.zeros((tokens, self._row.width), np.float32)
        yield from self._answered(layer)
        for place, own in enumerate(chosen):
            if rows := len(own):
                total[slice(None) if rows == tokens else own] += self._reply(stage, place, rows).float().numpy()
        return torch.from_numpy(total).to(routed.hidden.dtype)

    def _choices(self, layer: int, tokens: int) -> NDArray[np.int32]:
        """[sets, tokens, choices]: each choice for the one set that takes it, and -1 for the others."""
        placement, experts = self.placement, self._experts[:tokens]
        entries, spec = experts, placement.spec
        if spec.shared_pieces:
            entries = experts.copy()
            entries[:, spec.top_k :] = spec.experts + experts[:, :1]
        holders = placement.holders[layer][entries, self._turns[self._step % TURNS :][:tokens]]
        return np.where(holders == np.arange(placement.ep)[:, None, None], experts, np.int32(-1))


class DeviceRoute(Route):
    """Row counts, links' addresses and the placement all lie in tables on the device. So a graph outlasts them all."""

    def __init__(self, sidecar: Outbound, lane: int, placement: Placement, capacity: int) -> None:
        from afmesh.kernels.triton import frames

        super().__init__(sidecar, lane, placement)
        device = torch.device("cuda", torch.cuda.current_device())
        self._kernels = frames
        self._cut = functools.lru_cache(1)(routed_buffers(self._row, capacity, device).first)
        self._signals = sidecar.signals[lane].device_address
        self._tables = frames.Tables(placement, room_of(placement), capacity, device)
        self._targets = [self._tables.targets(*own, self._signals) for own in enumerate(self._stage)]
        self._step_tensor = torch.zeros(1, dtype=torch.int32, device=device)
        self._host_waits = False

    def _point_at(self, shard: Shard, link: Link) -> None:
        frame = link.slots.frame_address
        self._tables.point_at(shard.stage, shard.place, frame, frame + link.slots.reply_offset)

    def switch(self, placement: Placement) -> None:
        self._tables.switch(placement)
        super().switch(placement)

    def begin(self, step: int, context: bytes, replay: bool) -> None:
        """Call it with the step's stream current, and outside any capture."""
        super().begin(step, context, replay)
        self._step_tensor.fill_(step)

    def outbox(self, layer: int, tokens: int) -> Routed:
        return self._cut(tokens)

    def exchange(self, layer: int, routed: Routed, count: Tensor) -> Pausing[Tensor]:
        to = self._targets[layer]
        self._kernels.send(routed, count, self._step_tensor, label(0, layer), to, self._row)
        if self._host_waits:
            yield from self._answered(layer)
        else:
            cuda.wait_at_least(torch.cuda.current_stream().cuda_stream, self._signals + 8 * ANSWERED, 1)
            yield lambda: True  # the stream waits, so the host need not; but other lanes get their turn
        return self._kernels.combine(to, routed.hidden)
