"""A layer that has gained and lost experts is the layer that loading just those would give, in every format."""

from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from afmesh.kernels.cpu.onednn import OneDnnKernels
from afmesh.kernels.cpu.panels import PanelKernels
from afmesh.kernels.triton.kernels import TritonKernels
from afmesh.kernels.types import Routed
from afmesh.models.ffn import FfnShard
from afmesh.models.weights import Checkpoint, DummyWeights, open_weights
from afmesh.spec.placement import COMMON, Placement
from afmesh.spec.quantization import converted
from afmesh.spec.source import ModelSource
from support.formats import pairs
from support.placements import SPEC
from support.twins import DEVICE

pytestmark = pytest.mark.usefixtures("true_rounding_to_fp8")

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return pairs(tmp_path_factory)


def output(layer, ids, spec, device):
    """For two tokens that visit all of these."""
    hidden = torch.randn((2, spec.hidden_size), generator=torch.Generator().manual_seed(0)).to(device)
    places = layer.places[ids].repeat(2, 1)
    assert (places >= 0).sum() == 2 * len(layer.ids)
    weights = torch.linspace(0.5, 1, len(ids), device=device).repeat(2, 1)
    return layer.forward(Routed(hidden, places, weights))


@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        *(("panels", kind) for kind in ("", "mxfp4", "awq", "gptq desc_act", "modelopt nvfp4")),
        *(("triton", kind) for kind in ("", "fp8", "mxfp4", "gptq desc_act")),
        ("onednn", ""),
    ],
)
def test_a_rebuilt_layer_equals_a_loaded_one(checkpoint, pair, backend, kind):
    source = ModelSource(checkpoint("qwen2-moe") if kind in ("", "fp8") else pair(kind)[0])
    kernels = {"panels": PanelKernels, "onednn": OneDnnKernels, "triton": lambda: TritonKernels(dtype=torch.float32)}[
        backend
    ]()
    device, option = DEVICE if backend == "triton" else CPU, "fp8" * (kind == "fp8")
    spec, weights = converted(source.spec(), option), open_weights(source, "auto", "float32", device, option)
    at, placement = spec.sparse_layers[0], Placement.of(spec, tp=2)
    shard, ids = placement.shards[0], list(range(spec.experts + spec.shared_pieces))
    table, visited = np.zeros_like(placement.held[0]), np.zeros(spec.experts)
    moved = FfnShard(spec, shard, weights, kernels, table)
    for wanted in ([1, 3], [0, 1, 3, COMMON], [0, 2, COMMON]):
        table[at] = False
        table[at, wanted] = True
        moved.replace(at, moved.build(at, table[at]))
        moved.free_replaced()
        result = output(moved.layers[at], ids, spec, device)
        visited += 2 * table[at, :COMMON]
    loaded = FfnShard(spec, shard, weights, kernels, table).layers[at]
    assert result.any()
    torch.testing.assert_close(result, output(loaded, ids, spec, device))
    assert moved.layers[at].bytes == loaded.bytes
    assert moved.usage()[0][at].tolist() == visited.tolist()  # counts outlast the layers that made them
    assert not output(moved.build(at, np.zeros_like(table[at])), ids, spec, device).any()


def test_only_the_experts_that_are_lacking_are_read(model):
    class Listing(Checkpoint):
        def read(self, name, *arguments, **options):
            names.add(name)
            return super().read(name, *arguments, **options)

    names, source = set(), ModelSource(model)
    placement = Placement.of(source.spec(), 2)
    shard = FfnShard(source.spec(), placement.shards[0], Listing(source, torch.float32, CPU), PanelKernels())
    names.clear()
    wanted = placement.held[0, 0].copy()
    assert shard.build(0, wanted) is shard.layers[0]
    wanted[[0, 5]] = False, True
    assert sorted(shard.build(0, wanted).ids) == [1, 2, 5]
    assert {name.rsplit(".", 2)[0] for name in names} == {"model.layers.0.mlp.experts.5"}


def test_a_cpu_gives_back_the_memory_of_experts_that_leave():
    spec = replace(
        SPEC, hidden_size=512, expert_width=512, dense_width=64, mixers=SPEC.mixers[:3], sparse_layers=(1, 2)
    )
    placement = Placement.of(spec, 4)
    shard = FfnShard(spec, Placement.of(spec).shards[0], DummyWeights(torch.bfloat16, CPU), PanelKernels())
    before, held = psutil.Process().memory_info().rss, shard.bytes
    shard.replace(1, shard.build(1, placement.held[0, 1]))
    shard.free_replaced()
    assert before - psutil.Process().memory_info().rss > (held - shard.bytes) / 2 > 0
