"""The scheduler and its page pool, against a make-believe model whose every token depends on the whole cache."""

from collections import deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afmesh.attention.kvcache.manager import KvManager
from afmesh.attention.sampling.logits_processors import LogitsProcessors
from afmesh.attention.scheduler.scheduler import (
    MAX_ATTEMPTS,
    Request,
    Result,
    Scheduler,
    Scores,
    StepScores,
)
from afmesh.kernels.types import NO_TOKEN, PAGE
from afmesh.spec.pools import Pools, seats_for, window_span
from afmesh.spec.sizes import LEAST_CHUNK
from afmesh.v1 import attention_pb2 as pb


def next_token(context):
    return hash(tuple(context)) % 3


def expected_tokens(prompt, length):
    tokens = list(prompt)
    while len(tokens) < length:
        tokens.append(next_token(tokens))
    return tokens


class Device:
    """Runs each step as late as it can, when it lands, so that pages handed on too early do damage.

    A window and a state each hold the tokens too, and must agree with the pages.
    """

    def __init__(self, lanes, window, recurrent):
        self.cache, self.windowed, self.states = {}, {}, {-1: []}
        self.previous = [[] for _ in range(lanes)]
        self.window, self.recurrent = window, recurrent

    def run(self, lane, plan, garbage):
        sampled = []
        for request, start, size, _, previous_row, (source, target) in plan:
            slots = [request.pages[at // PAGE] * PAGE + at % PAGE for at in range(start + size)]
            tokens = request.tokens[start : start + size] if previous_row < 0 else [self.previous[lane][previous_row]]
            tokens = [99] * size if garbage else tokens
            self.cache |= dict(zip(slots[start:], tokens, strict=True))
            context = [self.cache.get(slot) for slot in slots]
            if self.window:
                seen, pages = range(max(start - self.window + 1, 0), start + size), request.window_pages
                assert seen.start // PAGE >= request.window_start
                slots = [pages[at // PAGE - request.window_start] * PAGE + at % PAGE for at in seen]
                self.windowed |= dict(zip(slots[-size:], tokens, strict=True))
                assert [self.windowed[slot] for slot in slots] == context[seen.start :]
            if self.recurrent:
                assert target >= 0
                assert source != target or size == 1
                self.states[target] = self.states[source] + tokens
                assert self.states[target] == context
            sampled.append(next_token(context))
        self.previous[lane] = sampled
        return sampled


@pytest.mark.parametrize("kind", ["full", "windowed", "recurrent"])
@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    shapes=st.lists(st.tuples(st.integers(0, 2), st.integers(1, 100), st.integers(1, 40)), min_size=1, max_size=10),
    pages=st.integers(9, 24),
    window=st.integers(1, 40),
    spare=st.integers(0, 12),
    lanes=st.integers(1, 3),
    depth=st.integers(1, 2),
    sequences=st.integers(1, 8),
    budget=st.integers(1, 60),
    caching=st.booleans(),
    chance=st.randoms(use_true_random=True),
)
def test_every_request_gets_its_own_tokens(
    kind, shapes, pages, window, spare, lanes, depth, sequences, budget, caching, chance
):
    window, bounded = window * (kind == "windowed"), {"windowed": window_span(window), "recurrent": 4}.get(kind, -spare)
    cache = KvManager(Pools(pages, bounded + spare), caching, window)
    sequences = min(sequences, seats_for(bounded + spare)) if kind == "recurrent" else sequences
    scheduler, device = Scheduler(cache, lanes, sequences, budget), Device(lanes, window, kind == "recurrent")
    prompts = {
        Request([token] * length, length + count, priority=count % 3, group=token, cache_salt=bytes(length % 2)): [
            token
        ]
        * length
        for token, length, count in shapes
    }
    arriving, ended, flying = deque(prompts), {}, [deque() for _ in range(lanes)]
    for _ in range(100_000):
        lane, dice = chance.randrange(lanes), chance.random()
        if arriving and dice < 0.1:
            scheduler.add(arriving.popleft())
        elif dice > 0.998 and (live := [*scheduler.running, *scheduler.waiting]):
            scheduler.remove(victim := chance.choice(live))
            ended[victim] = "cancelled"
        elif dice > 0.99:
            while flying[lane]:
                device.run(lane, flying[lane][0], garbage=True)
                ended |= {result.request: "failed" for result in scheduler.discard(flying[lane].popleft())}
        elif len(flying[lane]) < depth and (plan := scheduler.plan(lane)):
            assert 0 < sum(chunk.size for chunk in plan) <= budget
            assert len(plan) <= -(-sequences // lanes)
            flying[lane].append(plan)
        elif flying[lane]:
            plan = flying[lane].popleft()
            for request, _, ending, _ in scheduler.apply(plan, device.run(lane, plan, garbage=False)):
                assert request not in ended
                ended |= {request: ending} if ending else {}
        if len(ended) == len(prompts) and not any(flying):
            break
    assert len(ended) == len(prompts)
    assert not cache.used
    for request, prompt in prompts.items():
        length = request.max_length if ended[request] == "length" else len(request.tokens)
        assert request.tokens == expected_tokens(prompt, length)


def test_decode_comes_before_prefill_and_the_rest_of_the_budget_is_a_chunk():
    scheduler = Scheduler(KvManager(Pools(100), False), 1, 8, 10)
    scheduler.add(Request([1], 9))
    scheduler.apply(scheduler.plan(0), [0])
    scheduler.add(Request([1] * 25, 30))
    assert [(chunk.size, chunk.samples) for chunk in scheduler.plan(0)] == [(1, True), (9, False)]


def test_sequences_spread_over_the_lanes_and_no_lane_runs_empty():
    for count, expected in [(1, [1, 0, 0]), (2, [1, 1, 0]), (6, [2, 2, 2])]:
        scheduler = Scheduler(KvManager(Pools(100), False), 3, 8, 10)
        scheduler.add(*(Request([1], 9) for _ in range(count)))
        assert [len(scheduler.plan(lane)) for lane in range(3)] == expected


def test_the_lowest_priority_is_admitted_first_and_preempted_last():
    scheduler = Scheduler(KvManager(Pools(2), False), 1, 8, 100)
    patient, first, second = Request([1], 9, priority=1), Request([1] * PAGE, 99), Request([1] * PAGE, 99)
    scheduler.add(patient)
    scheduler.apply(scheduler.plan(0), [0])
    scheduler.add(Request([1], 9, priority=2), first, second)
    scheduler.apply(scheduler.plan(0), [0, 0])
    assert scheduler.running == [first, patient]
    assert [chunk.request for chunk in scheduler.plan(0)] == [first]
    assert list(scheduler.waiting)[:2] == [second, patient]


def test_a_step_is_not_retried_for_ever():
    scheduler = Scheduler(KvManager(Pools(4), False), 1, 8, 10)
    scheduler.add(Request([1], 9))
    endings = [[result.finish_reason for result in scheduler.discard(scheduler.plan(0))] for _ in range(MAX_ATTEMPTS)]
    assert endings == [[]] * (MAX_ATTEMPTS - 1) + [["failed"]]
    assert scheduler.cache.pool.free == 4


def test_a_newcomer_gets_the_next_free_place_even_from_preempted_choices():
    scheduler = Scheduler(KvManager(Pools(4), False), 1, 4, 100)
    scheduler.add(*(Request([1] * PAGE, PAGE + 2, group="many") for _ in range(50)))
    scheduler.apply(scheduler.plan(0), [0] * 4)
    scheduler.add(newcomer := Request([1], 2))
    scheduler.apply(scheduler.plan(0), [0] * 2)
    assert (scheduler.preemptions, scheduler.running) == (2, [])
    assert scheduler.plan(0)[0].request is newcomer


@pytest.mark.parametrize("scored", [False, True])
def test_logits_that_are_not_finite_end_a_prefill_and_leave_none_of_its_pages_cached(scored):
    """The damage shows in the second of four chunks, when the first is cached and the third is in flight."""
    scheduler = Scheduler(KvManager(Pools(9), True), 1, 8, 2 * PAGE)
    prompt = list(range(8 * PAGE))
    scheduler.add(request := Request(list(prompt), 999, unscored=range(1, len(prompt) * scored)))
    scheduler.apply(scheduler.plan(0), [0])
    second, third = scheduler.plan(0), scheduler.plan(0)
    assert scheduler.cache.pool.lookup(request.page_hashes[0]) is not None
    scores = StepScores({request: Scores([0.0, 0.0], [], [], [3, 0])} if scored else {})
    assert scheduler.apply(second, [0 if scored else NO_TOKEN], scores) == [Result(request, None, "corrupted")]
    assert scheduler.cache.pool.free == 1
    assert scheduler.apply(third, [0]) == []
    assert (scheduler.cache.pool.free, scheduler.corrupted) == (9, 1)
    assert [scheduler.cache.pool.lookup(digest) for digest in request.page_hashes] == [None, None]
    scheduler.add(Request(prompt, 999))
    assert scheduler.plan(0)[0].start == 0


def test_steps_go_on_without_a_request_that_awaits_its_mask():
    scheduler = Scheduler(KvManager(Pools(4), prefix_caching=False), 1, 4, 16)
    processors = LogitsProcessors(pb.LogitsProcessors(), [1], ())
    processors.mask, processors.matched = np.ones(1, np.int32), 1
    plain, wide = Request([1], 9), Request([1], 9, processors=processors)
    scheduler.add(plain, wide)
    first, ahead = scheduler.plan(0), scheduler.plan(0)
    scheduler.apply(first, [0, 0])
    landed = scheduler.plan(0)
    processors.matched += 1
    planned = [[chunk.request for chunk in plan] for plan in (first, ahead, landed, scheduler.plan(0))]
    assert planned == [[plain, wide], [plain], [plain], [plain, wide]]


BOUNDED = pytest.mark.parametrize("window", [40, 0], ids=["windowed", "recurrent"])


def finish(scheduler, prompt, count):
    """The request, and the most of the second pool that it held while it decoded."""
    scheduler.add(request := Request(list(prompt), len(prompt) + count))
    most, pool = 0, scheduler.cache.bounded.pool
    while plan := scheduler.plan(0):
        most = max(most, pool.size - pool.free) if plan[0].start >= len(prompt) else most
        scheduler.apply(plan, [7])
    return request, most


@pytest.mark.parametrize(("window", "held"), [(40, 4), (0, 2)])
def test_a_window_or_a_state_does_not_grow_with_its_sequence(window, held):
    scheduler = Scheduler(KvManager(Pools(200, 50), True, window), 1, 4, 64)
    assert finish(scheduler, range(1000), 500)[1] == held


@BOUNDED
def test_a_conversation_goes_on_from_its_reply_or_from_its_prompt_though_long_ones_came_between(window):
    scheduler = Scheduler(KvManager(Pools(500, 30), True, window), 1, 4, 64)
    first, _ = finish(scheduler, range(322), 100)
    finish(scheduler, range(1, 2000), 600)
    assert finish(scheduler, [*first.tokens, 1, 2], 1)[0].cached == 416
    without_reasoning = [*first.tokens[:318], *[1] * 50]
    assert finish(scheduler, without_reasoning, 1)[0].cached == 304


@BOUNDED
def test_a_prefix_that_two_prompts_shared_is_there_for_the_third(window):
    scheduler = Scheduler(KvManager(Pools(500, 24 if window else 8), True, window), 1, 4, 64)
    cached = [finish(scheduler, [*range(500), *[token] * 700], 1)[0].cached for token in range(4)]
    assert cached[1] < 496
    assert cached[2:] == [496, 496]


def test_a_discarded_step_goes_back_to_a_state_that_it_did_not_write():
    scheduler = Scheduler(KvManager(Pools(9, 4), True), 1, 1, 64)
    scheduler.add(Request([1] * 10, 99))
    for _ in range(11):
        scheduler.apply(scheduler.plan(0), [0])
    [lost] = scheduler.plan(0)
    scheduler.discard([lost])
    [again] = scheduler.plan(0)
    assert (lost.start, lost.size, again.start, again.size) == (20, 1, 16, 5)
    assert again.states[0] not in lost.states


def test_tokens_that_are_computed_again_do_not_renew_a_steps_attempts():
    scheduler, results = Scheduler(KvManager(Pools(9, 4), False), 1, 1, 1), []
    scheduler.add(Request([1] * 10, 99))
    for _ in range(200):
        if plan := scheduler.plan(0):
            results = scheduler.discard(plan) if plan[0].start == 28 else scheduler.apply(plan, [0])
    assert [result.finish_reason for result in results] == ["failed"]


@pytest.mark.parametrize(
    ("streams", "chunks"),
    [(0, [513, 513, 513, 461]), (1, [512, 256, 171, 128, 128, 128, 103, 103, 86, 86, 86, 86, 74, 53])],
)
def test_beside_a_stream_a_prompts_chunks_shrink_as_its_context_grows(streams, chunks):
    scheduler = Scheduler(KvManager(Pools(200), False), 1, 4, 513, lambda position: 1 + position // 300)
    scheduler.add(*(Request([1], 100) for _ in range(streams)))
    scheduler.apply(scheduler.plan(0), [0])
    scheduler.add(prompt := Request([2] * 2000, 2001))
    sizes = []
    while len(prompt.tokens) == 2000:
        scheduler.apply(plan := scheduler.plan(0), [0, 0])
        assert len(plan) == streams + 1
        sizes.append(plan[-1].size)
    assert sizes == chunks


def test_however_long_its_context_a_prompt_goes_on_and_takes_the_rest_of_the_step():
    scheduler = Scheduler(KvManager(Pools(200), False), 1, 4, 512, lambda position: 1000)
    scheduler.add(Request([1], 100))
    scheduler.apply(scheduler.plan(0), [0])
    scheduler.add(Request([2] * 500, 501), Request([3] * 500, 501))
    assert [chunk.size for chunk in scheduler.plan(0)] == [1, LEAST_CHUNK]
