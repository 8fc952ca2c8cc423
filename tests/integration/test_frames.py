"""Frames between the two sidecars, both in this process, over real UCX."""

import asyncio
import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from afmesh.ffn.executor import HostExecutor
from afmesh.kernels.choice import choose_kernels
from afmesh.kernels.reference import Kernels
from afmesh.kernels.rows import view_rows
from afmesh.kernels.types import Routed
from afmesh.models.ffn import FfnShard
from afmesh.models.weights import DummyWeights
from afmesh.runtime.errors import StartupError
from afmesh.spec.rows import STEP_MODULUS, RowFormat, label
from afmesh.spec.shards import Layout
from afmesh.spec.source import ModelSource
from afmesh.transport import sidecar
from afmesh.transport.inbound import Graphs, Inbound
from afmesh.transport.outbound import Outbound
from afmesh.transport.sidecar import LinkFailed
from afmesh.transport.ucx import library
from afmesh.v1.ffn_pb2 import LinkRequest
from support import dying_sender
from support.mesh import loop_threads, wait_until
from support.programs import TRANSPORTS

CAPACITY = 2048  # rows enough to be pulled, and not sent with their bell
CPU = torch.device("cpu")


class Ends(contextlib.ExitStack):
    """An attention worker's sidecar with two lanes, and an FFN worker's that is yet to be started."""

    def __init__(self, row):
        super().__init__()
        self.row = row
        self.near_fd, self.far_fd = os.eventfd(0), os.eventfd(0)
        self.callback(os.close, self.near_fd), self.callback(os.close, self.far_fd)
        self.near = Outbound(row, "lo", False, self.near_fd, 2, [range(1)] * 4)
        self.far = Inbound(row, "lo", False, self.far_fd)
        self.callback(self.near.stop), self.callback(self.far.stop)
        self.links = {}  # each lane's two ends

    def accept(self, lane, capacity=CAPACITY):
        slots, request = self.near.request(CAPACITY, False, False)
        request.microbatch, request.capacity = lane, capacity
        far, accept = self.far.accept(request, False)
        return slots, far, accept

    def open(self, lane):
        slots, far, accept = self.accept(lane)
        near = self.near.connect(slots, lane, accept)
        wait_until(near.ready, "the greeting")
        self.near.route(lane, 0, near)
        self.links[lane] = near, far
        return near, far

    def send(self, lane, step, layer, rows):
        self.near.ring(lane, label(step, layer), [rows])
        woken(self.far_fd)
        assert self.far.take()
        assert (self.far.batch.layer, self.far.batch.frames, self.far.batch.rows) == (layer, 1, rows)

    def exchange(self, lane, step, layer, rows):
        (near, far), at = self.links[lane], self.links[lane][0].slots.reply_offset
        frame, reply = os.urandom(rows * self.row.bytes), os.urandom(rows * self.row.reply_bytes)
        near.slots.host.bytes[: len(frame)] = frame
        self.send(lane, step, layer, rows)
        assert far.slots.host.bytes[: len(frame)] == frame
        assert not self.near.answered(lane, label(step, layer))
        far.slots.host.bytes[at : at + len(reply)] = reply
        self.far.finish()
        woken(self.near_fd)
        assert self.near.answered(lane, label(step, layer))
        assert near.slots.host.bytes[at : at + len(reply)] == reply

    def step(self, lane, step, rows):
        self.near.begin(lane, step, b"", True)
        self.exchange(lane, step, 2, rows), self.exchange(lane, step, 3, rows)
        self.near.end(lane, step)


def woken(fd):
    assert select.select([fd], [], [], 30)[0], "the loop has not woken the thread that computes"
    os.eventfd_read(fd)


def failure(link):
    def reason():
        try:
            link.ready()
        except LinkFailed as error:
            return str(error)

    wait_until(reason, "the link to fail")
    return reason()


@pytest.fixture(params=TRANSPORTS)
def transport(request, monkeypatch):
    monkeypatch.setenv("UCX_TLS", TRANSPORTS[request.param])
    return request.param


@pytest.fixture
def ends(transport):
    with Ends(RowFormat(64, 2, "float32")) as ends:
        ends.far.start(range(2, 4), Graphs())
        yield ends


def test_rows_and_their_reply_cross_intact(ends, transport):
    near, _ = ends.open(0)
    assert {name.startswith("tcp/") for name in near.endpoint().transports()} == {transport == "tcp"}
    for step, rows in enumerate((1, 100, CAPACITY), 1):
        ends.step(0, step, rows)
    assert (ends.far.status().frames, ends.far.status().tokens) == (6, 2 * (101 + CAPACITY))


def test_a_step_has_its_own_context_and_wait_while_later_steps_are_announced(ends):
    ends.open(0)
    contexts = {STEP_MODULUS - 1: b"a" * 24, 0: b"", 1: b"c" * 24, 2: b""}
    for step, context in contexts.items():
        ends.near.begin(0, step, context, True)
    for step in list(contexts)[:3]:
        ends.exchange(0, step, 2, 1), ends.exchange(0, step, 3, 2)
    history = ends.far.history()
    for step in contexts:
        held = [frame.ended - frame.arrived for frame in history if frame.step == step]
        waited = ends.near.end(0, step)
        assert waited > sum(held) if held else waited == 0
    told = []

    def both_ended():
        told.extend((visit.step, bytes(visit.context), visit.frames, visit.tokens) for visit in ends.far.visits())
        return len(told) >= 2

    wait_until(both_ended, "both visits to end")
    assert told == [(step, context, 2, 3) for step, context in contexts.items() if context]


def test_a_frame_outside_the_shard_fails_its_link_alone(ends):
    (_, far), _ = ends.open(0), ends.open(1)
    ends.near.ring(0, label(1, 1), [5])
    assert failure(far) == "a frame is for layer 1, and this shard has 2 to 3"
    ends.step(1, 1, CAPACITY)


def test_a_frame_beyond_its_own_slot_is_not_sent_and_its_lane_goes_on(ends):
    near, _ = ends.open(0)
    ends.near.ring(0, label(1, 2), [CAPACITY + 1])
    assert failure(near) == f"a frame has {CAPACITY + 1} rows, and its link carries {CAPACITY}"
    assert ends.near.answered(0, label(1, 2))
    assert not ends.near.routed(0)


def test_rows_beyond_the_receivers_slot_are_refused(ends):
    slots, far, accept = ends.accept(0, capacity=8)
    ends.near.connect(slots, 0, accept)
    assert failure(far) == f"a bell claims {CAPACITY} rows, and its link carries 8"


def test_a_message_without_the_links_key_is_never_seen(ends):
    slots, far, accept = ends.accept(0)
    slots.host.bytes[:4] = b"rows"
    accept.key ^= 1
    near = ends.near.connect(slots, 0, accept)
    ends.open(1)
    for step in range(1, 20):  # these left later, by the same way
        ends.step(1, step, CAPACITY)
    assert not near.ready()
    assert not far.ready()
    assert far.slots.host.bytes[:4] == bytes(4)


@pytest.mark.parametrize("lost", [0, 1, 3])
def test_links_stay_independent_after_answers_to_others_were_lost(ends, lost):
    for _ in range(lost):
        ends.far.retire(ends.accept(0)[1])
    ends.open(0), ends.open(1)
    for step, lane in enumerate((0, 1, 0), 1):
        near, far = ends.links[lane]
        ends.near.retire(near), ends.far.retire(far)
        wait_until(near.release, "one end to close"), wait_until(far.release, "the other to close")
        ends.step(1 - lane, 2 * step, CAPACITY)
        ends.open(lane)
        ends.step(lane, 2 * step + 1, CAPACITY)


def test_a_link_that_another_thread_is_closing_is_never_taken_to_be_opening(ends):
    def close_and_dawdle(*arguments):
        if closed := library.afm_close(*arguments):
            forgotten.set()
            time.sleep(0.2)
        return closed

    (near, _), forgotten = ends.open(0), threading.Event()
    near.give_up("it was closed")
    slow = SimpleNamespace(afm_close=close_and_dawdle, afm_link=library.afm_link, FAILED=library.FAILED)
    with mock.patch.object(sidecar, "library", slow), ThreadPoolExecutor() as pool:
        pool.submit(wait_until, near.release, "the link to close")
        assert forgotten.wait(30)
        with pytest.raises(LinkFailed, match="it is closed"):
            near.ready()


def test_a_worker_takes_another_shard_only_once_its_links_are_retired(ends):
    near, far = ends.open(0)
    with pytest.raises(RuntimeError, match="another shard while it served one"):
        ends.far.start(range(1, 4), Graphs())
    ends.near.retire(near), ends.far.retire(far)
    ends.far.start(range(1, 4), Graphs())
    ends.open(0)
    ends.near.begin(0, 1, b"", True)
    ends.exchange(0, 1, 1, 5)


def test_another_layout_ends_all_routes_and_one_beyond_the_loops_tables_is_refused(ends):
    near, _ = ends.open(0)
    for stages in [range(1)] * 1025, [range(1), range(2048, 2049)]:
        with pytest.raises(StartupError, match="at most 1024 layers and 4096 links"):
            ends.near.resize(stages)
    assert ends.near.routed(0)
    ends.near.resize([range(1)] * 4)
    assert not ends.near.routed(0)
    ends.near.route(0, 0, near)
    ends.step(0, 1, 5)


@pytest.mark.parametrize(("lane", "mapped", "reason"), [(2, True, "limit"), (0, False, "UCX: Invalid parameter")])
def test_a_link_with_no_lane_or_with_slots_that_ucx_refuses_does_not_open(ends, lane, mapped, reason):
    slots, _, accept = ends.accept(0)
    slots.address *= mapped
    with pytest.raises(LinkFailed, match=reason):
        ends.near.connect(slots, lane, accept)
    ends.open(0)
    ends.step(0, 1, 5)


def test_a_link_that_was_overtaken_is_refused(ends):
    slots, _, accept = ends.accept(0)
    ends.open(1)
    with pytest.raises(LinkFailed, match="link 0 at one end, and 2 at the other"):
        ends.near.connect(slots, 0, accept)
    ends.open(0)
    ends.step(0, 1, CAPACITY), ends.step(1, 1, CAPACITY)


@pytest.mark.parametrize("transport", ["shm"], indirect=True)
def test_a_loop_fails_if_a_peer_dies_in_the_middle_of_a_message_and_so_blocks_all_others(ends):
    ends.open(0)
    command = [sys.executable, "-P", dying_sender.__file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        _, accept = ends.far.accept(LinkRequest.FromString(bytes.fromhex(peer.stdout.readline())), False)
        peer.communicate(accept.SerializeToString().hex(), 60)
    assert peer.returncode == -signal.SIGSEGV
    ends.near.begin(0, 1, b"", True)
    ends.near.ring(0, label(1, 2), [1])
    assert not select.select([ends.far_fd], [], [], 1)[0], "UCX now gets past such a message"
    with pytest.raises(RuntimeError, match="in the middle of a message"):
        asyncio.run(asyncio.wait_for(ends.far.watch(), 30))


@pytest.mark.parametrize("spins", [False, True])
def test_idle_loops_sleep(ends, spins):
    def schedules():
        tasks = [Path(f"/proc/self/task/{thread}") for thread in loop_threads(os.getpid())]
        assert len(tasks) >= 2
        return [
            (task / "status").read_text().partition("ctxt_switches")[2] + (task / "stat").read_text() for task in tasks
        ]

    def undisturbed():
        before = schedules()
        time.sleep(0.3)
        return schedules() == before and all(") S " in text for text in before)

    ends.open(0)
    ends.far.spin(spins)
    ends.step(0, 1, CAPACITY)
    ends.far.linger()
    wait_until(undisturbed, "both loops to sleep")


def test_loops_that_share_a_core_carry_frames_and_can_leave_it_again(ends):
    def confined():
        return [own for thread in loop_threads(os.getpid()) if (own := os.sched_getaffinity(thread)) != allowed]

    allowed = os.sched_getaffinity(0)
    ends.open(0)
    ends.far.spin(True)
    ends.near.share([max(allowed)]), ends.far.share([max(allowed)])
    ends.step(0, 1, CAPACITY)
    assert confined() == [{max(allowed)}] * 2 * (len(allowed) > 1)
    assert os.sched_getaffinity(0) == allowed
    ends.near.share([]), ends.far.share([])
    assert not confined()


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_loop_that_spins_sees_the_end_of_a_long_batch(ends, goes_on):
    ends.open(0)
    ends.far.spin(True)
    ends.near.begin(0, 1, b"", True)
    ends.send(0, 1, 2, 1)
    time.sleep(0.1)  # by when it has gone to sleep
    ends.far.spin(goes_on)
    ends.far.finish()
    woken(ends.near_fd)
    assert ends.near.answered(0, label(1, 2))


@pytest.mark.parametrize("reference", [True, False])
def test_experts_that_are_out_of_range_or_repeated_are_harmless(checkpoint, transport, reference):
    spec = ModelSource(checkpoint("granite")).spec()
    shard, weights = Layout.of(spec, ep=2).shards[1], DummyWeights(torch.float32, CPU)
    kernels = Kernels() if reference else choose_kernels(CPU, torch.float32)
    row, own = RowFormat.of(spec, "float32"), shard.experts
    ids = torch.tensor(
        [own[0], own[0], own[-1], own[-1] + 1, own[0] - 1, -1, -2, -(2**31), 2**31 - 1], dtype=torch.int32
    )
    with Ends(row) as ends:
        executor = HostExecutor(FfnShard(spec, shard, weights, kernels), ends.far)
        near, _ = ends.open(0)
        memory, at = torch.frombuffer(near.slots.host.bytes, dtype=torch.uint8), near.slots.reply_offset
        sent = view_rows(row, memory[:at]).first(200)
        torch.manual_seed(0)
        sent.hidden.normal_(), sent.weights.uniform_()
        sent.experts[:] = ids[torch.randint(len(ids), sent.experts.shape)]
        sent.experts[:100] = own[0]  # more uses of one expert than the frame has rows
        ends.near.begin(0, 1, b"", True)
        ends.send(0, 1, 0, 200)
        executor.run()
        woken(ends.near_fd)

        local = torch.where((sent.experts >= own.start) & (sent.experts < own.stop), sent.experts - own.start, -1)
        plain, expected = FfnShard(spec, shard, weights, Kernels()), 0
        for choice in range(row.top_k):
            alone = torch.where(torch.arange(row.top_k) == choice, local, -1)
            expected += plain.forward(0, Routed(sent.hidden.clone(), alone, sent.weights.clone()))
        assert expected.any()
        torch.testing.assert_close(memory[at:].view(torch.float32).view(-1, row.width)[:200], expected)
