"""The engine as it runs on a GPU, with two steps in flight, but on the CPU and with steps failing at random."""

import asyncio
import random
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from afmesh.attention.colocated import LocalRoute
from afmesh.attention.engine import Engine
from afmesh.attention.grammars import Grammars
from afmesh.attention.pages import PagePool
from afmesh.attention.rules import Rules
from afmesh.attention.runner import Launched, Runner
from afmesh.attention.scheduler import Request, Sampler, Scheduler
from afmesh.kernels.reference import Kernels
from afmesh.membership.layout import Layout
from afmesh.models.decoder import Decoder
from afmesh.models.ffn import FfnShard
from afmesh.models.kv_cache import KvCache
from afmesh.models.source import ModelSource
from afmesh.models.weights import open_weights
from afmesh.transport.rows import RowFormat
from afmesh.v1 import attention_pb2 as pb
from support.checkpoints import VOCAB
from support.rules import PATTERN, PROMPTS

RULES = [
    None,
    pb.Rules(logprobs=1, repetition_penalty=1.4, frequency_penalty=0.5),
    pb.Rules(logprobs=0, grammar=f"start: /{PATTERN}/", presence_penalty=1),
    pb.Rules(logprobs=2, min_tokens=11, logit_bias={0: 50}),
]


def make_request(prompt, given, grammars):
    request = Request(list(prompt), len(prompt) + 30, frozenset([0]), Sampler(temperature=0.8, seed=len(prompt)))
    if given is not None:
        request.rules, request.unscored = Rules(given, prompt, [0]), range(1, len(prompt))
        if given.grammar:
            request.rules.matcher = asyncio.run(grammars.matcher(given.grammar, []))
            request.rules.matched = len(prompt)
    return request


def generate(model, pages, lanes, depth, chance):
    source, kernels = ModelSource(model), Kernels()
    spec, weights = source.spec(), open_weights(source, "auto", "float32", torch.device("cpu"))
    decoder, shard = (
        Decoder(spec, weights, kernels, Layout.of(spec)),
        FfnShard(spec, Layout.of(spec).shards[0], weights, kernels),
    )
    cache = KvCache.allocate(spec, pages, 128, "float32", weights.device)
    runners = [Runner(decoder, cache, 24, 8, graphs=False, depth=depth) for _ in range(lanes)]
    routes = [LocalRoute(shard, RowFormat.of(spec, "float32"), 24) for _ in range(lanes)]
    scheduler, logprobs = Scheduler(PagePool(pages), lanes, 8, 24, True), defaultdict(list)
    requests = [
        make_request(p, given, Grammars(source, "", VOCAB)) for p, given in zip(PROMPTS, RULES * 2, strict=True)
    ]
    scheduler.add(*requests)

    def deliver(results):
        for result in results:
            assert result.ending in (None, "stop", "length")
            logprobs[result.request] += result.scores.logprobs if result.scores else []

    engine = Engine(SimpleNamespace(sleep=lambda _: None), scheduler, runners, routes, deliver)
    ahead = 0
    while scheduler.running or scheduler.waiting:
        engine.turn()
        ahead += any(request.rules and request.promised > 1 for request in requests)
        for route, lane in zip(routes, engine._lanes, strict=True):
            route.broken = bool(lane.steps) and (route.broken or (chance is not None and chance.random() < 0.005))
    if chance is not None:
        assert min(ahead, engine.retried_steps, scheduler.preemptions) > 0
    return [request.tokens for request in requests], [x for request in requests for x in logprobs[request]]


@torch.no_grad()
def test_rules_see_only_applied_tokens(model, monkeypatch):
    tokens, logprobs = generate(model, pages=64, lanes=1, depth=1, chance=None)
    chance = random.Random(0)
    monkeypatch.setattr(Launched, "done", lambda _: chance.random() < 0.15)
    for lanes in (1, 2):
        assert generate(model, 9, lanes, 2, chance) == (tokens, pytest.approx(logprobs, abs=1e-4))
