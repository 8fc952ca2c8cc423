"""The CPU's experts through a GPU. Without one, Triton's interpreter stands in, and no mesh streams."""

import math

import numpy as np
import psutil
import pytest
import torch

from afmesh.ffn import streaming
from afmesh.kernels.cpu.panels import PanelKernels
from afmesh.kernels.types import widened
from afmesh.models.ffn import FfnShard
from afmesh.models.weights import open_weights
from afmesh.runtime.errors import StartupError
from afmesh.runtime.hardware import usable_cores
from afmesh.spec.shards import Layout
from afmesh.spec.source import ModelSource
from support.agreement import SMALL, assert_equals_reference
from support.checkpoints import save_checkpoint
from support.formats import pairs
from support.mesh import HandMadeMesh, serve
from support.packed import KINDS, random_packed
from support.twins import DEVICE, assert_close

KERNELS = PanelKernels()


@pytest.mark.parametrize("kind", ["narrow", "wide", *KINDS])
def test_panels_are_fetched_as_the_matrices_that_they_hold(kind):
    def matrix():
        if kind in KINDS:
            return random_packed(kind, 40, 144)
        return torch.randn(40, 150).bfloat16() if kind == "narrow" else torch.randn(40, 150)

    matrices = [matrix() for _ in range(3)]
    stack = KERNELS.pick([(KERNELS.stack(matrices), at) for at in (2, 0)])
    out = torch.full((3, stack.n, stack.k), math.nan, device=DEVICE)
    pinned = streaming._Pinned(stack.held, DEVICE.type == "cuda")
    streaming.panels.fetch(stack, streaming.panels.table_of(stack, pinned.reach).to(DEVICE), out)
    expected = torch.stack([widened(matrices[at], torch.float32) for at in (2, 0)])
    torch.testing.assert_close(out[:2].cpu(), expected, rtol=1e-6, atol=0)
    assert out[2].isnan().all()
    pinned.close()


def shard_of(folder):
    spec = (source := ModelSource(folder)).spec()
    weights = open_weights(source, "auto", "float32", torch.device("cpu"))
    return FfnShard(spec, Layout.of(spec).shards[0], weights, KERNELS)


@pytest.mark.parametrize(
    ("kind", "index"),
    [("mxfp4", 0), ("awq", 0), ("deepseek-v3", 0)],
    ids=["with biases", "with a shared expert", "a dense MLP"],
)
def test_a_streamed_layer_computes_and_counts_as_its_own(checkpoint, tmp_path_factory, monkeypatch, kind, index):
    monkeypatch.setattr(streaming, "STREAMED_ROWS", 4)
    monkeypatch.setattr(streaming, "_MOST_AT_ONCE", 3)
    shard = shard_of(checkpoint(kind) if kind == "deepseek-v3" else pairs(tmp_path_factory)(kind)[0])
    layer = shard.layers[index]
    assert layer.is_dense == (kind == "deepseek-v3")
    routed = streaming._trial(shard.spec, layer, 6, torch.float32)
    routed.weights.uniform_()
    routed.experts[1] = routed.experts[routed.experts == 2] = -1
    expected, counted = layer.forward(routed), layer.usage()
    streamed = streaming.StreamedLayer(layer, DEVICE)
    assert_close(streamed.forward(routed), expected)
    assert np.array_equal(layer.usage(), 2 * counted)
    streamed.close()


def test_batches_take_the_way_that_was_quicker(checkpoint, monkeypatch, caplog):
    """On a made-up clock, by which the CPU takes a millisecond for each token."""
    shard, streamed, seconds = shard_of(checkpoint("granite")), [], 0.012

    def stream(_, routed):
        if len(routed.hidden) == 99:
            raise torch.OutOfMemoryError
        streamed.append(len(routed.hidden))
        return routed.hidden

    def clock(forward, routed):
        forward(routed)
        return len(routed.hidden) / 1000 if forward.__name__ == "forward" else seconds

    monkeypatch.setattr(streaming.StreamedLayer, "forward", stream)
    monkeypatch.setattr(streaming, "_seconds", clock)
    monkeypatch.setattr(streaming, "MAX_ROWS", 200)
    streamer = streaming.Streamer(shard, DEVICE)
    assert not shard.usage()[0].any()
    streamed.clear()
    for rows in (1, 11, 13, 99, 300):
        routed = streaming._trial(shard.spec, shard.layers[0], rows, torch.float32)
        if streamer.is_quicker(0, routed.experts.numpy()):
            assert streamer.forward(0, routed).shape == routed.hidden.shape
    assert streamed == [13, 200, 100]
    assert "the CPU takes a batch of 99 tokens" in caplog.text
    streamer.close()
    seconds = math.inf
    with pytest.raises(StartupError, match="the CPU is quicker at every size"):
        streaming.Streamer(shard, DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("flags", "budget"),
    [("--ffn-device cpu", "4096"), ("--ffn-gpu-share 0.25 --ffn-device auto --max-num-batched-tokens 64", "64")],
)
def test_a_mesh_that_streams_gives_transformers_tokens(tmp_path, flags, budget):
    """Its FFN is wide, and has one core, so that the CPU loses on a prompt."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "moe_intermediate_size": 1024, "initializer_range": 0.03}
    model = save_checkpoint("deepseek-v3", tmp_path, **sizes)
    flags = "--dtype", "float32", "--kv-cache-memory-bytes", 32 << 20, "--no-mps", "--max-num-seqs", 8, *flags.split()
    with serve(model, *flags, device="cuda", env={"OMP_NUM_THREADS": "1"}) as client:
        assert_equals_reference(client, model)
        assert float(client.process.wait_for_log(r"experts stream through the GPU .* each (\S+) tokens", 1)[1]) < 8
        assert client.process.wait_for_log("its threads spin", 1)
        settings = psutil.Process(client.members("attention")[0]["pid"]).environ()
        assert settings["AFMESH_MAX_NUM_BATCHED_TOKENS"] == budget


@pytest.mark.skipif(usable_cores() < 2, reason="the loop needs a core of its own")
def test_an_ffn_worker_spins_only_while_no_other_worker_has_its_cores(checkpoint):
    with HandMadeMesh(checkpoint("granite"), fork=False) as mesh:
        mesh.start("registry")
        (ffn := mesh.start("ffn", env={"OMP_NUM_THREADS": "1"})).wait_for_log("its threads spin")
        assert "its threads sleep" not in ffn.log
        mesh.start("attention", *SMALL[2:])
        ffn.wait_for_log("its threads sleep")
