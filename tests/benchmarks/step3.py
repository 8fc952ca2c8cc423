"""One layer of each of Step-3's two stages, as one GPU of the deployment in its system report would run it.

That has 16 attention and 16 FFN GPUs, and microbatches of 128 sequences at context 4,096, all in FP8.
Every layer has weights and a cache of its own, each several times the size of the L2 cache.
"""

from bisect import bisect_left
from dataclasses import replace
from types import SimpleNamespace

import torch

from afmesh.ffn.executor import DeviceExecutor
from afmesh.kernels.rows import routed_buffers
from afmesh.kernels.triton import frames
from afmesh.kernels.types import PAGE
from afmesh.models.decoder import Decoder
from afmesh.models.ffn import FfnShard
from afmesh.models.kv_cache import KvCache
from afmesh.models.weights import DummyWeights
from afmesh.spec.families import read_spec
from afmesh.spec.footprint import shard_bytes
from afmesh.spec.formats import ALL_FP8
from afmesh.spec.placement import Placement
from afmesh.spec.pools import Pools
from afmesh.spec.rows import BELLS, LAYER_SHIFT, RowFormat
from afmesh.transport import cuda
from afmesh.transport.slots import Slots
from benchmarks.kernels import KERNELS, paged_batch, randn
from benchmarks.load import row
from benchmarks.shapes import STEP3
from benchmarks.timing import copy_bandwidth, launched_microseconds, microseconds, show_kernels

GPUS, SEQUENCES, CONTEXT, LAYERS = 16, 128, 4096, 8
SPEC = read_spec(STEP3 | {"num_hidden_layers": LAYERS, "moe_layers_enum": list(range(LAYERS))})
SPEC = replace(SPEC, quantization=ALL_FP8)
PLACEMENT = Placement.of(SPEC, ep=GPUS)
ROW = RowFormat.of(SPEC, "bfloat16", fp8=True)
DEVICE = torch.device("cuda", 0)


class Port:
    """Sends frames and adds up replies as a route does, but does not wait in between."""

    def __init__(self):
        slots = [Slots.allocate(ROW, SEQUENCES, on_gpu=True, in_gpu_memory=True) for _ in PLACEMENT.shards]
        self.addresses = [(own.frame_address, own.frame_address + own.reply_offset) for own in slots]
        self.words = torch.zeros(BELLS + GPUS, dtype=torch.int64, pin_memory=True)
        tables = frames.Tables(PLACEMENT, GPUS, SEQUENCES, DEVICE)
        for place, addresses in enumerate(self.addresses):
            tables.point_at(0, place, *addresses)
        self._to = tables.targets(0, 0, self.words.data_ptr())
        self._buffers = routed_buffers(ROW, SEQUENCES, DEVICE)

    def outbox(self, layer, tokens):
        return self._buffers

    def exchange(self, layer, routed, count):
        yield from ()
        frames.send(routed, count, count, 0, self._to, ROW)
        return frames.combine(self._to, routed.hidden)


def attention_stage(weights):
    """Returns what takes random tokens through all layers, given a port."""
    decoder, batch = Decoder(SPEC, weights, KERNELS), paged_batch(SEQUENCES, CONTEXT)
    cache = KvCache.allocate(SPEC, Pools(SEQUENCES * CONTEXT // PAGE), CONTEXT, "fp8", DEVICE)
    for [layer] in cache.layers:
        layer.copy_(randn(layer.shape))
    tokens = torch.zeros(SEQUENCES, dtype=torch.int32, device=DEVICE)

    def run(port, new_tokens=False):
        if new_tokens:
            tokens.random_(SPEC.vocab_size)
        list(decoder.forward(tokens, batch, cache, port))

    return run


def ffn_stage(weights, attention):
    """For each shard: what runs all layers on the frames that every attention GPU has sent it, and their rows."""
    ports = [Port() for _ in range(GPUS)]
    for port in ports:
        attention(port, new_tokens=True)
    torch.cuda.synchronize()
    for shard in PLACEMENT.shards:
        started = {}  # in place of the loop
        sidecar = SimpleNamespace(row=ROW, done_address=ports[0].words.data_ptr(), start=started.__setitem__)
        executor = DeviceExecutor(FfnShard(SPEC, shard, weights, KERNELS), sidecar, graphs=True)
        graphs = started[shard.layers]
        sizes = [int(port.words[BELLS + shard.index]) % (1 << LAYER_SHIFT) for port in ports]
        table = [(size, *port.addresses[shard.index]) for size, port in zip(sizes, ports, strict=True)]
        cuda.write(graphs.table, torch.tensor(table).numpy().tobytes())

        each_layers = graphs.handles[bisect_left(graphs.rows, sum(sizes)) :: len(graphs.rows)]

        def run(own=each_layers, keep=executor):
            for graph in own:
                cuda.launch(graph, torch.cuda.current_stream().cuda_stream)

        yield run, sum(sizes)


def main():
    bandwidth, weights = copy_bandwidth() / 1e6, DummyWeights(torch.bfloat16, DEVICE, convert_to_fp8=True)
    attention, port = attention_stage(weights), Port()
    attention(port, new_tokens=True)
    print("| Stage | us a layer | Memory floor, us |\n|---|---|---|")
    read = SPEC.projection_parameters + SEQUENCES * SPEC.attention.traffic(CONTEXT, 1)
    row("attention", f"{microseconds(lambda: attention(port)) / LAYERS:.0f}", f"{read / bandwidth:.0f}")
    times = {}
    for ffn, rows in ffn_stage(weights, attention):
        times[launched_microseconds(ffn) / LAYERS] = rows
    spread = f"{min(times):.0f} to {max(times):.0f} for shards with {min(times.values())} to {max(times.values())} rows"
    floor = shard_bytes(SPEC, PLACEMENT.shards[0], "bfloat16") / LAYERS / bandwidth
    row("FFN", f"{sum(times) / len(times):.0f}; {spread}", f"{floor:.0f}")
    show_kernels("attention", lambda: attention(port), LAYERS)
    show_kernels("FFN", ffn, LAYERS)


if __name__ == "__main__":
    with torch.cuda.stream(torch.cuda.Stream()):
        main()
