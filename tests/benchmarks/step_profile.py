"""Where a colocated step's GPU time goes, kernel by kernel.

make benchmark ARGS="step_profile [qwen3-30b-a3b | gpt-oss-20b | qwen3.5-35b-a3b]"
"""

import sys
from functools import partial

import torch

from afmesh.attention.ffn_client.colocated import LocalRoute
from afmesh.attention.kvcache.manager import KvManager
from afmesh.attention.runner.runner import Runner
from afmesh.attention.scheduler.scheduler import Request, Scheduler
from afmesh.kernels.choice import choose_kernels
from afmesh.models.decoder import Decoder, exhaust
from afmesh.models.ffn import FfnShard
from afmesh.models.kv_cache import KvCache
from afmesh.models.weights import DummyWeights
from afmesh.spec.families import read_spec
from afmesh.spec.pools import CacheBytes
from afmesh.spec.rows import RowFormat
from afmesh.spec.shards import Layout
from benchmarks.shapes import MODELS
from benchmarks.timing import show_kernels

STREAMS, BUDGET = 64, 2048


def main(name="qwen3-30b-a3b"):
    device, spec = torch.device("cuda", 0), read_spec(MODELS[name])
    costs = CacheBytes.of(spec, "bfloat16")
    pools = costs.divide(costs.needed(2 * STREAMS, BUDGET, 1200), 2 * STREAMS, BUDGET, 4096)
    weights, kernels = DummyWeights(torch.bfloat16, device), choose_kernels(device, torch.bfloat16)
    decoder, shard = (
        Decoder(spec, weights, kernels),
        FfnShard(spec, Layout.of(spec).shards[0], weights, kernels),
    )
    cache = KvCache.allocate(spec, pools, 4096, "bfloat16", weights.device)
    runner = Runner(decoder, cache, LocalRoute(shard, RowFormat.of(spec, "bfloat16"), BUDGET), BUDGET, 256, graphs=True)
    torch.cuda.synchronize()
    runner.activate()

    def step(scheduler, eager=False):
        plan = scheduler.plan(0)
        launched = exhaust(runner.launch(plan, None if eager else runner.graph_for(plan)))
        torch.cuda.synchronize()
        scheduler.apply(plan, launched.sampled.tolist())

    for label, streams, length in (("decode 1", 1, 1024), ("decode 64", 64, 1024), ("prefill 2048", 8, 2048)):
        scheduler = Scheduler(KvManager(pools, False, cache.window), 1, STREAMS, BUDGET)
        scheduler.add(*(Request(torch.randint(30000, (length,)).tolist(), length + 100) for _ in range(streams)))
        step(scheduler)
        while label.startswith("decode") and any(r.unplanned > 1 for r in (*scheduler.waiting, *scheduler.running)):
            step(scheduler)
        step(scheduler, eager=True)
        step(scheduler)
        show_kernels(label, partial(step, scheduler), spec.layers)


if __name__ == "__main__":
    main(*sys.argv[1:])
