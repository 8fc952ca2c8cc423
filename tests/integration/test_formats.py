"""A checkpoint of each format is the model that transformers makes of the same weights, widened."""

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from afmesh.kernels.cpu.panels import PanelKernels
from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import Routed
from afmesh.models.ffn import FfnShard
from afmesh.models.weights import Checkpoint, open_weights
from afmesh.spec.footprint import shard_bytes
from afmesh.spec.quantization import converted
from afmesh.spec.shards import Layout
from afmesh.spec.source import ModelSource
from support.agreement import SMALL, assert_equals_reference, logprob_errors
from support.formats import FORMATS, pairs
from support.mesh import assemble, serve

CPU = torch.device("cpu")
WIDENED = "compressed int8", "compressed fp8", "gptq int8", "modelopt fp8"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return pairs(tmp_path_factory)


@pytest.mark.parametrize("kind", FORMATS)
def test_through_a_split_mesh(pair, kind):
    narrow, wide = pair(kind)
    flags = {"mxfp4": ("--ffn-tp", 2), "compressed int4": ("--ffn-ep", 2)}.get(kind, ())
    with assemble(narrow, *SMALL, *flags) as client:
        assert_equals_reference(client, wide)
        assert ("widened to float32 in memory" in client.mesh.log) == (kind in WIDENED)
        assert ("widened inside the kernel" in client.mesh.log) == (kind not in WIDENED)
        assert "no part of this language model" not in client.mesh.log or kind == "compressed int4"


def test_mxfp4_is_written_as_transformers_reads_it(pair):
    narrow, wide = (load_file(f"{folder}/model.safetensors") for folder in pair("mxfp4"))
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert convert_moe_packed_tensors(narrow[f"{name}_blocks"], narrow[f"{name}_scales"]).float().equal(wide[name])


def ffn_outputs(folder, kernels, sizes=(1, 1, 1), option="", load_format="auto"):
    """Of every layer, for tokens that visit every routed expert and the shared one."""
    source = ModelSource(folder)
    spec, weights = converted(source.spec(), option), open_weights(source, load_format, "float32", CPU, option)
    hidden = torch.randn((3, spec.hidden_size), generator=torch.Generator().manual_seed(0))
    total = torch.zeros(spec.layers, *hidden.shape)
    for shard in Layout.of(spec, *sizes).shards:
        held = FfnShard(spec, shard, weights, kernels)
        for layer in shard.layers:
            count = len(shard.experts) * spec.is_sparse(layer) if shard.ep_rank else len(held.layers[layer].ids)
            chosen = torch.arange(count, dtype=torch.int32).repeat(3, 1)
            total[layer] += held.forward(layer, Routed(hidden, chosen, torch.ones(3, count))) if count else 0
    return total


@pytest.mark.parametrize("kind", FORMATS)
def test_shards_add_up_however_they_are_cut(pair, kind):
    narrow, wide = pair(kind)
    expected = ffn_outputs(wide, Kernels())
    for kernels, sizes in ((PanelKernels(), (2, 2, 2)), (PanelKernels(), (1, 4, 1)), (Kernels(), (1, 3, 1))):
        torch.testing.assert_close(ffn_outputs(narrow, kernels, sizes), expected, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("kind", ["mxfp4", "compressed int4", "awq", "modelopt nvfp4"])
def test_a_shard_reads_only_its_part_and_holds_what_it_declares(pair, kind):
    class Counting(Checkpoint):
        bytes = 0

        def _view(self, *arguments, **options):
            self.bytes += (values := super()._view(*arguments, **options)).nbytes
            return values

    source = ModelSource(pair(kind)[0])
    spec, whole, parts = source.spec(), *(Counting(source, torch.float32, CPU) for _ in range(2))
    FfnShard(spec, everything := Layout.of(spec).shards[0], whole, PanelKernels())
    for shard in Layout.of(spec, tp=2, pp=2).shards:
        FfnShard(spec, shard, parts, PanelKernels())
    assert parts.bytes == pytest.approx(whole.bytes, rel=0.001)
    assert shard_bytes(spec, everything, "float32") == pytest.approx(whole.bytes, rel=0.15)


@pytest.mark.parametrize("option", ["mxfp4", "int4"])
@pytest.mark.parametrize("kind", ["mxfp4", "awq"], ids=["transposed", "with a shared expert"])
def test_converted_experts_are_the_same_in_every_layout(pair, kind, option):
    wide = pair(kind)[1]
    exact, whole = ffn_outputs(wide, Kernels()), ffn_outputs(wide, Kernels(), option=option)
    torch.testing.assert_close(ffn_outputs(wide, PanelKernels(), (2, 7, 1), option), whole, rtol=1e-4, atol=2e-4)
    error = (whole - exact)[0].norm() / exact[0].norm()
    assert error < 1e-6 if kind == option else 0.03 < error < 0.25
    assert kind == "mxfp4" or whole[1].equal(exact[1]), "a dense layer is not converted"


@pytest.mark.parametrize("kind", ["mxfp4", "compressed int4", "gptq desc_act"])
def test_dummy_weights_are_rounded_as_the_config_says(pair, kind):
    narrow, wide = (ffn_outputs(folder, PanelKernels(), load_format="dummy") for folder in pair(kind))
    assert 0.01 < (narrow - wide).norm() / wide.norm() < 0.3


def test_a_mesh_converts_its_experts(pair):
    wide = pair("awq")[1]
    with assemble(wide, *SMALL, "--quantization", "int4") as client:
        assert 0.01 < logprob_errors(client, wide).median() < 0.3
        assert "matrices stay in INT4" in client.mesh.log


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mxfp4", "compressed int4", "awq", "gptq desc_act", "modelopt nvfp4", "modelopt fp8"])
def test_on_the_gpu(pair, kind):
    narrow, wide = pair(kind)
    with serve(narrow, *SMALL, "--dtype", "bfloat16", "--no-mps", "--max-num-seqs", 8, device="cuda") as client:
        print(f"{kind}: median error {(error := logprob_errors(client, wide).median()):.4f}")
        assert error < (0.2 if kind == "modelopt fp8" else 0.04)
        assert "matrices stay in" in client.process.log
        assert client.metrics()["attention_graph_steps_total"] > 0
