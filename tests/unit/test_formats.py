"""What a config says of number formats, before any weights are read, and rounding to 4 bits."""

import json

import pytest
import torch

from afmesh.kernels import packed
from afmesh.kernels.reference import Kernels
from afmesh.models.ffn_weights import FfnWeights
from afmesh.models.matrices import MatrixReader
from afmesh.models.weights import DummyWeights
from afmesh.planner.config import PlanConfig
from afmesh.planner.hardware.gpus import BUILT_IN
from afmesh.planner.hardware.roofline import kernel_times
from afmesh.planner.hardware.software import SOFTWARE
from afmesh.planner.workload import Workload
from afmesh.runtime.errors import StartupError
from afmesh.spec.families import read_spec, unused_keys
from afmesh.spec.footprint import shard_bytes
from afmesh.spec.formats import INT4, MXFP4
from afmesh.spec.quantization import converted
from afmesh.spec.shards import Layout
from afmesh.spec.source import ModelSource
from afmesh.spec.tensors import check_tensors, expected_tensors
from benchmarks.shapes import QWEN3_30B_A3B, SPEC
from support.formats import compressed_config

GPTQ, AWQ = {"quant_method": "gptq", "bits": 4, "damp_percent": 0.1}, {"quant_method": "awq", "bits": 4}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def spec_with(method, **changes):
    return read_spec(QWEN3_30B_A3B | changes | {"quantization_config": method})


@pytest.mark.parametrize(
    ("method", "named"),
    [
        ({"bits": 4}, "lacks quantization_config.quant_method"),
        (GPTQ | {"bits": 3}, "bits = 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        (GPTQ | {"lm_head": True}, "lm_head"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "bits = 2"),
        (AWQ | {"version": "gemv"}, "version = 'gemv'"),
        (AWQ | {"modules_to_not_convert": "gate"}, "modules_to_not_convert must be a list"),
        (NVFP4 | {"quant_algo": "W4A8_AWQ"}, "quant_algo = 'W4A8_AWQ'"),
        (compressed_config("marlin-24"), "format = 'marlin-24'"),
        (compressed_config(num_bits=2), "num_bits = 2"),
        (compressed_config(strategy="tensor"), "strategy = 'tensor'"),
        (compressed_config(ignore=["re:("]), "bad pattern"),
        (compressed_config() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed_config() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_a_variant_that_is_not_supported_is_refused_by_name(method, named):
    with pytest.raises(StartupError, match=named):
        spec_with(method)


def test_modelopts_own_file_counts_and_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B_A3B))
    (own := tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert ModelSource(str(tmp_path)).spec() == spec_with(NVFP4)
    own.write_text('{"quantization": {"quant_algo": "INT4_AWQ"}}')
    with pytest.raises(StartupError, match=r"hf_quant_config\.json: quantization\.quant_algo = 'INT4_AWQ'"):
        ModelSource(str(tmp_path)).spec()


@pytest.mark.parametrize(
    "method",
    [
        compressed_config(ignore=["re:.*self_attn", "model.layers.1.mlp.experts.0.down_proj", "model.layers.2"]),
        AWQ | {"modules_to_not_convert": ["self_attn", "layers.1."]},
        GPTQ | {"dynamic": {"-:.*attn.*": {}, r"-:model\.layers\.1\.": {}}},
        NVFP4 | {"ignore": ["*self_attn*", "model.layers.1", "mlp.gate"]},
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.1"]},
    ],
    ids=lambda method: method["quant_method"],
)
def test_ignored_modules_count_at_their_full_size(method):
    spec = spec_with(method)
    assert [layer for layer, own in enumerate(spec.formats) if own.experts is None] == [1]
    assert spec.attention_bytes("bfloat16") == SPEC.attention_bytes("bfloat16")
    narrow, wide = (shard_bytes(own, Layout.of(own).shards[0], "bfloat16") for own in (spec, SPEC))
    assert 0.25 < (narrow - wide / 48) / (wide * 47 / 48) < 0.282
    assert not unused_keys(QWEN3_30B_A3B | {"quantization_config": method})


def test_a_name_counts_for_more_than_a_class():
    method, wider = compressed_config(), compressed_config(num_bits=8)["config_groups"]["group_0"]
    method["config_groups"]["group 1"] = wider | {"targets": ["re:.*o_proj"]}
    formats = spec_with(method).usual_formats
    assert (formats.mixer.bits, formats.experts.bits) == (8, 4)


def test_a_formats_tensors_are_checked_before_the_download(caplog):
    spec, module = spec_with(AWQ, num_hidden_layers=1), "model.layers.0.self_attn.q_proj"
    stored = expected_tensors(spec, ())
    check_tensors(spec, stored)
    assert "none of its matrices is" in caplog.text
    del stored[f"{module}.weight"]
    stored |= {f"{module}.qweight": (2048, 512), f"{module}.scales": (16, 4096)}
    with pytest.raises(StartupError, match=r"lacks 1 tensors.*q_proj\.qzeros"):
        check_tensors(spec, stored)
    check_tensors(spec, stored := stored | {f"{module}.qzeros": (16, 512)})
    with pytest.raises(StartupError, match=r"scales has shape \(32, 4096\)"):
        check_tensors(spec, stored | {f"{module}.scales": (32, 4096)})
    with pytest.raises(StartupError, match=r"lm_head\.weight is stored in int4"):
        check_tensors(spec, stored | {"lm_head.qweight": None, "lm_head.scales": None})


def test_four_bit_experts_reach_the_kernels_before_the_whole_layer_is_read():
    reads, read_by_then = [], []

    class Counted(DummyWeights):
        def read(self, name, *where, **options):
            reads.append(name)
            return super().read(name, *where, **options)

    class Keeping(Kernels):
        keeps_packed = True

        def prepare(self, weight):
            read_by_then.append(len(reads))
            return weight

    spec, kernels = spec_with(compressed_config(), num_experts=8, moe_intermediate_size=128), Keeping()
    reader = MatrixReader(Counted(torch.float32, torch.device("cpu"), like=spec), kernels)
    [(ids, _, gate_ups, downs)] = FfnWeights(spec, Layout.of(spec).shards[0], 0, reader, range(8)).stacks(kernels)
    assert (ids, [type(matrix) for matrix in gate_ups + downs]) == (range(8), [packed.Packed] * 16)
    assert read_by_then[:8] == list(range(3, 25, 3))


def test_slices_fall_on_the_edges_of_groups():
    spec = spec_with(AWQ | {"group_size": 64})
    assert not any(shard.columns(768).start % 64 for tp in range(1, 13) for shard in Layout.of(spec, tp=tp).shards)


def test_only_16_bit_experts_are_converted():
    spec = spec_with({"quant_method": "mxfp4"})
    assert converted(spec, "mxfp4") is spec
    with pytest.raises(StartupError, match="these are in mxfp4"):
        converted(spec, "int4")
    with pytest.raises(StartupError, match="has none"):
        converted(read_spec(QWEN3_30B_A3B | {"architectures": ["Qwen3ForCausalLM"]}), "int4")


def test_a_plan_reads_4_bit_experts_faster_even_without_fp8():
    wide, narrow = (
        kernel_times(Workload.of(SPEC, PlanConfig(quantization=option), True), BUILT_IN["a100"], SOFTWARE["current"])
        for option in (None, "mxfp4")
    )
    assert 3 < wide.expert(1) / narrow.expert(1) < 3.8
    assert wide.layer(1) == narrow.layer(1)


@pytest.mark.parametrize(("into", "allowed"), [(MXFP4, 0.115), (INT4, 0.09)], ids=["mxfp4", "int4"])
def test_rounding_to_4_bits(into, allowed):
    def rounded(matrix):
        return packed.widen(packed.quantize(matrix, into), torch.float32)

    matrix = torch.randn(64, 208) * torch.logspace(-9, 2, 64)[:, None]
    assert ((rounded(matrix) - matrix).norm(dim=1) / matrix.norm(dim=1)).mean() < allowed
    assert not rounded(torch.zeros(1, 32)).any()
    matrix[0, 0], matrix[1, 40] = torch.nan, torch.inf
    assert rounded(matrix).isfinite().all(1).tolist() == [False, False] + [True] * 62
