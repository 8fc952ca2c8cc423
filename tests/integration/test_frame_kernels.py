"""The kernels that move rows between an attention worker and its shards, on a GPU or in Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from afmesh.kernels import fp8
from afmesh.kernels.rows import decode_fp8, routed_buffers, view_rows
from afmesh.kernels.triton import frames
from afmesh.spec.placement import COMMON, TURNS, Placement
from afmesh.spec.rows import ANSWERED, BELLS, LAYER_SHIFT, RowFormat, label
from afmesh.spec.source import ModelSource
from afmesh.transport.slots import Slots
from support.placements import scattered
from support.twins import DEVICE, ON_GPU, assert_close, ints, randn

pytestmark = pytest.mark.usefixtures("true_rounding_to_fp8")

TOKENS, ROOM = 7, 40


class Lane:
    """Shard 1's slots are in host memory."""

    def __init__(self, placement, row):
        self.row, self.words = row, torch.full((BELLS + ROOM,), -1, pin_memory=ON_GPU)
        self.slots = [Slots.allocate(row, TOKENS, ON_GPU, ON_GPU and place != 1) for place in range(ROOM)]
        self.addresses = [(own.frame_address, own.frame_address + own.reply_offset) for own in self.slots]
        self.tables = frames.Tables(placement, ROOM, TOKENS, DEVICE)
        for place, addresses in enumerate(self.addresses):
            self.tables.point_at(0, place, *addresses)

    def answer(self, place, rows, held):
        """As a shard whose expert e multiplies by e + 1. Returns how many choices it took."""
        ids = torch.tensor(held, device=DEVICE)
        places = torch.where(ids, ids.cumsum(0) - 1, -1).int()
        table = torch.zeros(8, 3, dtype=torch.int64, device=DEVICE)
        table[0] = torch.tensor([rows, *self.addresses[place]])
        batch, targets = routed_buffers(self.row, 8, DEVICE), torch.empty(8, dtype=torch.int64, device=DEVICE)
        frames.gather(table, places, self.row, batch, targets)
        factors = (ids.nonzero().flatten()[batch.experts] + 1) * batch.weights
        frames.scatter((batch.hidden[:, None] * factors[..., None]).to(batch.hidden.dtype), batch.experts, targets)
        return int((batch.experts >= 0).sum())


def tokens_for(spec, row, dtype):
    """The last is padding."""
    routed = routed_buffers(row, TOKENS, DEVICE)
    routed.hidden.copy_(fp8.dequantize(fp8.quantize(randn(TOKENS, row.width), rows=1), dtype, rows=1))
    routed.experts[:, : spec.top_k] = torch.rand(TOKENS, spec.experts).topk(spec.top_k).indices
    routed.experts[:, spec.top_k :] = spec.experts + torch.arange(spec.shared_pieces)
    routed.weights.uniform_()
    return routed


@pytest.mark.parametrize("narrow", [False, True], ids=["", "fp8"])
@pytest.mark.parametrize(("shared_width", "tp", "sets"), [(0, 1, (2, 3, 1)), (160, 2, (1, 2))])
def test_each_choice_reaches_one_holder_and_comes_back_summed(checkpoint, dtype, narrow, shared_width, tp, sets):
    """The whole way of a token: send, gather, scatter, combine. One set of targets serves every placement."""
    spec = replace(ModelSource(checkpoint("qwen")).spec(), hidden_size=1104, shared_width=shared_width)
    row = RowFormat.of(spec, str(dtype).removeprefix("torch."), narrow)
    lane, routed = Lane(Placement.of(spec, sets[0], tp), row), tokens_for(spec, row, dtype)
    to, real = lane.tables.targets(2, 0, lane.words.data_ptr()), TOKENS - 1
    expected = tp * routed.hidden.float() * (routed.weights * (routed.experts + 1)).sum(1, keepdim=True)
    expected[real:] = 0
    for step, ep in enumerate(sets, TURNS - 2):
        lane.tables.switch(placement := scattered(spec, ep, tp, seed=step))
        frames.send(routed, ints([real]), ints([step]), label(0, 2), to, row)
        assert not to.counts.any()  # which waits for the device
        assert lane.words[ANSWERED] == 0
        sizes = (lane.words[BELLS : BELLS + ep * tp] - label(step, 2)).tolist()
        assert all(0 <= size < 1 << LAYER_SHIFT for size in sizes)
        taken = 0
        for place, rows in enumerate(sizes):
            own = placement.held[place // tp, 2].tolist()
            taken += lane.answer(place, rows, own[:COMMON] + own[COMMON:] * spec.shared_pieces)
        assert taken == real * spec.choices * tp
        assert_close(frames.combine(to, randn(TOKENS, row.width, dtype=dtype)), expected)
        if ep * tp > 1:
            memory = torch.frombuffer(lane.slots[1].host.bytes, dtype=torch.uint8)[: TOKENS * row.bytes]
            sent, rows = view_rows(row, memory).first(sizes[1]), to.rows[1].cpu()
            hidden = decode_fp8(row, sent.hidden) if narrow else sent.hidden
            assert hidden[rows[rows >= 0]].equal(routed.hidden.cpu()[rows >= 0])
            assert (sent.experts >= 0).any(1).all()  # no token goes where it has no business
    for own in lane.slots:
        own.release()


def test_a_step_of_padding_rings_nothing_and_many_shards_are_all_rung(checkpoint, dtype):
    spec = replace(ModelSource(checkpoint("qwen")).spec(), experts=ROOM)
    row = RowFormat.of(spec, str(dtype).removeprefix("torch."))
    lane, routed = Lane(Placement.of(spec, 2), row), tokens_for(spec, row, dtype)
    to = lane.tables.targets(0, 0, lane.words.data_ptr())
    frames.send(routed, ints([0]), ints([4]), 0, to, row)
    assert not frames.combine(to, randn(TOKENS, row.width, dtype=dtype)).any()  # which waits for the device
    assert lane.words[[ANSWERED, BELLS]].tolist() == [label(4, 0) | 1, -1]

    lane.tables.switch(Placement.of(spec, ROOM))
    frames.send(routed, ints([TOKENS]), ints([5]), 0, to, row)
    counts = np.bincount(routed.experts.flatten().tolist(), minlength=ROOM)
    assert lane.words[BELLS:].tolist() == (label(5, 0) + counts).tolist()
    assert not to.counts.any()

    frames.answer(lane.words[1:].data_ptr(), ON_GPU)
    assert not to.counts.any()  # which waits for the device
    assert lane.words[1] == 1
    for own in lane.slots:
        own.release()


def test_a_peers_choices_are_made_distinct_and_valid(dtype):
    row = RowFormat(64, 5, str(dtype).removeprefix("torch."))
    slots = Slots.allocate(row, 2, ON_GPU, in_gpu_memory=False)
    sent = view_rows(row, torch.frombuffer(slots.host.bytes, dtype=torch.uint8)[: slots.reply_offset])
    sent.experts[:] = torch.tensor([[2, 3, 2, 0, 2], [4, -2, 2**31 - 1, -(2**31), 3]])
    sent.weights[:] = torch.tensor([1, 2, 4, 8, 16])
    table = torch.tensor([[2, slots.frame_address, slots.frame_address + slots.reply_offset]], device=DEVICE)
    batch = routed_buffers(row, 2, DEVICE)
    frames.gather(table, ints([-1, -1, 0, 1]), row, batch, torch.empty(2, dtype=torch.int64, device=DEVICE))
    assert batch.experts.tolist() == [[0, 1, -1, -1, -1], [-1, -1, -1, -1, 1]]
    assert batch.weights[batch.experts >= 0].tolist() == [21, 2, 16]
    slots.release()
