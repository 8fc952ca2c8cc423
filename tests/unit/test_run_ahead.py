"""The engine as it runs on a GPU, with two steps in flight, but on the CPU and with steps failing at random."""

import asyncio
import random
import re
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from afmesh.attention.engine import Engine
from afmesh.attention.ffn_client.colocated import LocalRoute
from afmesh.attention.kvcache.manager import KvManager
from afmesh.attention.runner.runner import Launched, Runner
from afmesh.attention.sampling.grammars import Grammars
from afmesh.attention.sampling.logits_processors import LogitsProcessors
from afmesh.attention.scheduler.scheduler import Request, SamplingSettings, Scheduler
from afmesh.kernels.reference import Kernels
from afmesh.models.decoder import Decoder
from afmesh.models.ffn import FfnShard
from afmesh.models.kv_cache import KvCache
from afmesh.models.weights import open_weights
from afmesh.spec.pools import CacheBytes, Pools
from afmesh.spec.rows import RowFormat
from afmesh.spec.shards import Layout
from afmesh.spec.source import ModelSource
from afmesh.v1 import attention_pb2 as pb
from support.checkpoints import VOCAB
from support.logits import PATTERN, PROMPTS

PROCESSORS = [
    None,
    pb.LogitsProcessors(logprobs=1, repetition_penalty=1.4, frequency_penalty=0.5),
    pb.LogitsProcessors(logprobs=0, grammar=f"start: /{PATTERN}/", presence_penalty=1),
    pb.LogitsProcessors(logprobs=2, min_tokens=11, logit_bias={0: 50}),
    pb.LogitsProcessors(
        logprobs=0,
        allowed_tokens=(0b1110).to_bytes(VOCAB // 8, "little"),
        bad_words=[{"tokens": [1, 1]}, {"tokens": [2, 3, 2]}, {"tokens": [3, 3]}],
    ),
]


def make_request(prompt, given, grammars):
    request = Request(
        list(prompt), len(prompt) + 30, frozenset([0]), SamplingSettings(temperature=0.8, seed=len(prompt))
    )
    if given is not None:
        request.processors, request.unscored = LogitsProcessors(given, prompt, [0]), range(1, len(prompt))
        if given.grammar:
            request.processors.matcher = asyncio.run(grammars.matcher(given.grammar, []))
            request.processors.matched = len(prompt)
    return request


def generate(model, pages, lanes, depth, chance, poison=None, damaged=()):
    source, kernels = ModelSource(model), Kernels()
    spec, weights = source.spec(), open_weights(source, "auto", "float32", torch.device("cpu"))
    decoder, shard = (
        Decoder(spec, weights, kernels),
        FfnShard(spec, Layout.of(spec).shards[0], weights, kernels),
    )
    if poison is not None:
        decoder.embeddings = decoder.embeddings.index_fill(0, torch.tensor(poison), torch.nan)
    pools = Pools(pages, 2 * pages * bool(CacheBytes.of(spec, "float32").bounded))
    cache = KvCache.allocate(spec, pools, 128, "float32", weights.device)
    routes = [LocalRoute(shard, RowFormat.of(spec, "float32"), 24) for _ in range(lanes)]
    runners = [Runner(decoder, cache, route, 24, 8, graphs=False, depth=depth) for route in routes]
    scheduler, logprobs = Scheduler(KvManager(pools, True, cache.window), lanes, 8, 24), defaultdict(list)
    requests = [
        make_request(p, given, Grammars(source, "", VOCAB)) for p, given in zip(PROMPTS, PROCESSORS * 2, strict=False)
    ]
    scheduler.add(*damaged[::2], *requests, *damaged[1::2])

    def deliver(results):
        for result in results:
            assert result.finish_reason in (
                (None, "corrupted") if result.request in damaged else (None, "stop", "length")
            )
            logprobs[result.request] += result.scores.logprobs if result.scores else []

    engine = Engine(SimpleNamespace(sleep=lambda _: None), scheduler, runners, None, deliver)
    ahead = 0
    while scheduler.running or scheduler.waiting:
        engine.turn()
        ahead += any(request.processors and request.placeholders > 1 for request in requests)
        for route, lane in zip(routes, engine._lanes, strict=True):
            route.broken = bool(lane.steps) and (route.broken or (chance is not None and chance.random() < 0.005))
    if chance is not None:
        assert min(ahead, engine.retried_steps, scheduler.preemptions) > 0
    assert scheduler.corrupted == len(damaged)
    return [request.tokens for request in requests], [x for request in requests for x in logprobs[request]]


@torch.no_grad()
def test_rules_see_only_applied_tokens(model, monkeypatch):
    tokens, logprobs = generate(model, pages=64, lanes=1, depth=1, chance=None)
    assert re.fullmatch("((?!11|232|33)[123]){30}", "".join(map(str, tokens[4][-30:])))
    chance = random.Random(0)
    monkeypatch.setattr(Launched, "done", lambda _: chance.random() < 0.15)
    for lanes in (1, 2):
        assert generate(model, 9, lanes, 2, chance) == (tokens, pytest.approx(logprobs, abs=1e-4))


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-next"])
@torch.no_grad()
def test_windows_and_states_outlast_discarded_steps(checkpoint, family, monkeypatch):
    tokens, logprobs = generate(checkpoint(family), pages=64, lanes=1, depth=1, chance=None)
    chance = random.Random(0)
    monkeypatch.setattr(Launched, "done", lambda _: chance.random() < 0.15)
    assert generate(checkpoint(family), 9, 2, 2, chance) == (tokens, pytest.approx(logprobs, abs=2e-4))


@torch.no_grad()
def test_nan_logits_end_their_request_alone_though_the_next_step_is_launched(model, monkeypatch):
    tokens, logprobs = generate(model, pages=64, lanes=1, depth=1, chance=None)
    poison = max(set(range(VOCAB)).difference(*tokens))
    chance = random.Random(0)
    monkeypatch.setattr(Launched, "done", lambda _: chance.random() < 0.15)
    forced = pb.LogitsProcessors(logprobs=1, logit_bias={poison: 100})
    damaged = [
        make_request([5, poison], None, None),
        make_request([*[5] * 20, poison, *[7] * 60], None, None),
        make_request([5, 6], forced, None),
        make_request([poison, 6], forced, None),
    ]
    assert generate(model, 9, 1, 2, chance, poison, damaged) == (tokens, pytest.approx(logprobs, abs=1e-4))
    assert [len(request.tokens) for request in damaged] == [2, 81, 3, 2]
