"""Configs are understood or refused by name, and each side reads only its own tensors."""

import contextlib
import importlib
import inspect
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from afmesh.kernels.reference import Kernels
from afmesh.kernels.types import Routed
from afmesh.models.decoder import Decoder
from afmesh.models.ffn import FfnShard
from afmesh.models.weights import Checkpoint, DummyWeights
from afmesh.runtime.errors import StartupError
from afmesh.spec.families import read_spec, unused_keys
from afmesh.spec.footprint import shard_bytes
from afmesh.spec.headers import stored_shapes
from afmesh.spec.shards import Layout
from afmesh.spec.source import ModelSource
from afmesh.spec.tensors import EMBEDDINGS, HEAD, check_tensors, expected_tensors, stored_name
from benchmarks.shapes import QWEN3_30B_A3B, SPEC
from support.checkpoints import COMMON, CONFIGS, FAMILIES, WINDOWS, WITH_VISION, save_as_held

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"architectures": None}, "no architecture"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_scaling.rope_type = 'longrope'"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantization_config"),
        ({"architectures": ["LlamaForCausalLM"], "mlp_bias": True}, "mlp_bias"),
        ({"architectures": ["LlamaForCausalLM"], "sliding_window": 4096}, "sliding_window"),
        ({"architectures": ["Qwen3ForCausalLM"], "layer_types": ["sliding_attention"] * 48}, "layer_types"),
        ({"architectures": ["MistralForCausalLM"], "layer_types": ["full_attention"]}, "each of the 48 layers"),
        ({"architectures": ["Gemma4ForCausalLM"]}, "hidden_size_per_layer_input"),
        ({"architectures": ["Gemma4ForCausalLM"], "num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ({"architectures": ["Glm4MoeForCausalLM"], "partial_rotary_factor": 0.01}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_size": "2048"}, "hidden_size must be a positive integer"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be"),
        ({"num_experts": None}, "lacks num_experts"),
        ({"num_experts_per_tok": 200}, "num_experts_per_tok"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(change, named):
    with pytest.raises(StartupError, match=named):
        read_spec(QWEN3_30B_A3B | change)


def test_keys_without_effect_are_accepted():
    idle = {"sliding_window": 4096, "use_sliding_window": False, "attention_dropout": 0.1, "_name_or_path": "x"}
    assert read_spec(QWEN3_30B_A3B | idle | {"rope_scaling": None, "mlp_bias": False}) == SPEC


def test_keys_that_transformers_does_not_use_are_named_at_any_depth():
    odd = {"model_name": "a/b", "unsloth_version": "1", "rope_parameters": {"rope_type": "default", "note": [1]}}
    assert read_spec(QWEN3_30B_A3B | odd) == SPEC
    assert unused_keys(QWEN3_30B_A3B | odd) == ["model_name", "rope_parameters.note"]


@pytest.mark.parametrize("family", CONFIGS)
def test_no_key_that_transformers_model_reads_passes_as_unused(checkpoint, family):
    values = ModelSource(checkpoint(family)).config()
    config = getattr(transformers, CONFIGS[family][0] + "Config")
    module = importlib.import_module(config.__module__.replace("configuration_", "modeling_"))
    blocks = re.split(r"\n(?=class |def )", inspect.getsource(module))
    source = [
        block
        for block in blocks
        if not re.match(r"class \w*(Vision|Audio|Multimodal|Conditional|Clippable|PreTrained|(4|_5|_5Moe)Model)", block)
    ]
    source += map(inspect.getsource, (transformers.masking_utils, transformers.modeling_rope_utils))
    read = re.findall(r'config(?:\.|, ")([a-z]\w+)\b(?!\()', "".join(source))
    keys = {*read, *inspect.get_annotations(config), *config.attribute_map} - {"json", "default_theta"}

    def passes(key):
        with contextlib.suppress(StartupError):
            if "text_config" in values:
                return f"text_config.{key}" in unused_keys(values | {"text_config": values["text_config"] | {key: 3}})
            return key in unused_keys(values | {key: 3})

    assert "hidden_size" in read
    assert list(filter(passes, sorted(keys))) == []


@pytest.mark.parametrize("family", WINDOWS)
@pytest.mark.parametrize("listed", [False, True])
def test_the_layers_that_have_a_window_are_those_of_transformers(family, listed):
    name, settings = CONFIGS[family]
    values = COMMON | settings | WINDOWS[family] | {"num_hidden_layers": 5, "num_experts_per_tok": 2}
    config = getattr(transformers, f"{name}Config")(**values)
    spec = read_spec((config.to_dict() if listed else values) | {"architectures": [f"{name}ForCausalLM"]})
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * 5
    assert [mixer.window for mixer in spec.mixers] == [21 * (kind == "sliding_attention") for kind in kinds]
    assert any(mixer.window for mixer in spec.mixers)


def test_gemma_as_published_is_gemma_as_transformers_saves_it(checkpoint):
    source = ModelSource(checkpoint("gemma4-moe"))
    published = source.config() | {"text_config": COMMON | CONFIGS["gemma4-moe"][1]}
    assert "per_layer_config" in source.config()["text_config"]
    assert read_spec(published) == source.spec()


def test_kimis_tensors_are_found_as_published_and_as_transformers_saves_them(checkpoint):
    source = ModelSource(checkpoint("kimi-k2.5"))
    published = {name.replace("model.blocks.", "model.layers."): own for name, own in stored_shapes(source).items()}
    for stored in (published, stored_shapes(source)):
        check_tensors(source.spec(), stored)
    assert "language_model.model.layers.1.mlp.experts.0.up_proj.weight" in expected_tensors(source.spec(), published)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
PLAIN = {"rope_type": "default", "rope_theta": 1e6}


@pytest.mark.parametrize(
    ("stored", "overrides", "theta", "scaling"),
    [
        ({"rope_parameters": PLAIN, "rope_scaling": YARN}, {}, 1e6, "yarn"),
        ({"rope_parameters": PLAIN, "rope_scaling": YARN | {"rope_theta": 5e5}}, {}, 5e5, "yarn"),
        ({"rope_parameters": PLAIN | YARN, "rope_scaling": {}}, {}, 1e6, "yarn"),
        ({"rope_parameters": PLAIN}, {"rope_scaling": YARN}, 1e6, "yarn"),
        ({"rope_parameters": PLAIN}, {"rope_parameters": YARN}, 1e6, "yarn"),
        ({"rope_parameters": PLAIN | YARN}, {"rope_theta": 2e6}, 2e6, "yarn"),
        ({"rope_parameters": PLAIN | YARN}, {"rope_scaling": None}, 1e6, "default"),
        ({"rope_theta": 3e5, "rope_scaling": YARN}, {"rope_parameters": {"rope_type": "default"}}, 3e5, "default"),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_rotary_settings_mean_what_their_editor_meant(tmp_path, stored, overrides, theta, scaling, nested):
    values = {key: value for key, value in QWEN3_30B_A3B.items() if "rope" not in key} | stored
    if nested:
        outer = {"architectures": ["Idefics3ForConditionalGeneration"], "image_token_id": 5}
        values, overrides = outer | {"text_config": values | {"model_type": "llama"}}, {"text_config": overrides}
    (tmp_path / "config.json").write_text(json.dumps(values))
    rope = ModelSource(str(tmp_path), overrides=json.dumps(overrides)).spec().attention.rope
    assert (rope.theta, rope.scaling) == (theta, scaling)


class Recording(Checkpoint):
    def __init__(self, folder):
        super().__init__(ModelSource(folder), torch.float32, CPU)
        self.values = {}

    def read(self, name, shape, *part, dtype=None):
        tensor = super().read(name, shape, *part, dtype=dtype)
        self.values[name] = self.values.get(name, 0) + tensor.numel()
        return tensor


@pytest.mark.parametrize(("family", "sizes"), [("granite", (3, 2, 2)), ("llama", (1, 3, 1)), ("qwen", (1, 2, 3))])
def test_every_value_is_read_by_exactly_one_worker(checkpoint, family, sizes):
    folder = checkpoint(family)
    spec, weights = ModelSource(folder).spec(), Recording(folder)
    Decoder(spec, weights, Kernels())
    for shard in Layout.of(spec, *sizes).shards:
        before = sum(weights.values.values())
        FfnShard(spec, shard, weights, Kernels())
        assert sum(weights.values.values()) - before == shard_bytes(spec, shard, "float32") / 4
    stored = {}
    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            stored |= {name: file.get_tensor(name).numel() for name in file.keys()}  # noqa: SIM118
    assert weights.values == stored


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tensors_that_are_checked_are_those_that_are_read(checkpoint, family):
    source = ModelSource(checkpoint(family))
    spec, weights, stored = source.spec(), Recording(source.name), stored_shapes(source)
    Decoder(spec, weights, Kernels())
    FfnShard(spec, Layout.of(spec).shards[0], weights, Kernels())
    read = [stored_name(weights.names(spec), name) for name in weights.values]
    assert expected_tensors(spec, stored) == {name: stored[name] for name in read}


@pytest.mark.parametrize(
    "family", ["granite", "qwen", "mixtral", "qwen2-moe", "deepseek-v3", "minimax-m2", "kimi-k2.5"]
)
def test_experts_in_two_tensors_are_the_same_model(checkpoint, family, tmp_path, caplog):
    folders = checkpoint(family), save_as_held(checkpoint(family), tmp_path)
    source = ModelSource(folders[1])
    spec, stored = source.spec(), stored_shapes(source)
    check_tensors(spec, stored)
    assert any(name.endswith("experts.gate_up_proj") for name in stored)
    assert "are not loaded" not in caplog.text or family in WITH_VISION

    shard = Layout.of(spec, 2, 2).shards[-1]
    routed = Routed(torch.randn(2, 96), torch.tensor([[0, 1], [1, -1]], dtype=torch.int32), torch.rand(2, 2))
    readers = list(map(Recording, folders))
    outputs = [FfnShard(spec, shard, weights, Kernels()).forward(2, routed) for weights in readers]
    assert torch.equal(*outputs)
    assert len({sum(weights.values.values()) for weights in readers}) == 1
    Decoder(spec, readers[1], Kernels())


def test_missing_misshapen_and_surplus_tensors_are_named(model, caplog):
    source = ModelSource(model)
    spec, stored = source.spec(), stored_shapes(source)
    with pytest.raises(StartupError, match=r"lacks \d+ tensors .*layers\.3\.input_layernorm"):
        check_tensors(replace(spec, mixers=spec.mixers[:1] * 4), dict.fromkeys(stored))
    with pytest.raises(StartupError, match=r"embed_tokens.weight has shape \(512, 96\)"):
        check_tensors(replace(spec, vocab_size=9), stored)
    check_tensors(spec, stored | {f"model.layers.{layer}.self_attn.q_proj.bias": (192,) for layer in range(3)})
    assert "3 stored tensors" in caplog.text
    assert "'model.layers.0.self_attn.q_proj.bias' and others" in caplog.text


def test_a_tensor_that_the_index_omits_is_named(model, tmp_path, caplog):
    source = ModelSource(str(shutil.copytree(model, tmp_path / "model")))
    listed = {name: file for name, file in source.weight_map().items() if name != "model.norm.weight"}
    source.require("model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    assert stored_shapes(source).keys() == listed.keys()
    assert "['model.norm.weight']" in caplog.text


@pytest.mark.parametrize("stored", ["the same", "another", "the head alone"])
def test_a_stored_head_counts_for_more_than_the_config(checkpoint, tmp_path, stored):
    source = ModelSource(str(shutil.copytree(checkpoint("granite"), tmp_path / "model")))
    path = source.require("model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    table = tensors.pop(EMBEDDINGS) if stored == "the head alone" else tensors[EMBEDDINGS]
    head = table + (stored == "another")
    save_file(tensors | {HEAD: head}, path)
    check_tensors(source.spec(), stored_shapes(source))
    tables = Recording(source.name).tables(source.spec())
    assert torch.equal(torch.stack(tables), torch.stack([table, head]))
    assert (tables[0] is tables[1]) == (stored != "another")


def test_a_checkpoint_that_does_not_match_its_config_is_refused(checkpoint):
    source = ModelSource(checkpoint("llama"))
    config = json.loads(source.require("config.json").read_text())
    with pytest.raises(StartupError, match=r"embed_tokens.weight has shape \(512, 96\)"):
        Decoder(read_spec(config | {"vocab_size": 9}), Checkpoint(source, torch.float32, CPU), Kernels())
    with pytest.raises(StartupError, match=r"model\.layers\.3\.self_attn"):
        Decoder(
            read_spec(config | {"num_hidden_layers": 4}),
            Checkpoint(source, torch.float32, CPU),
            Kernels(),
        )


@pytest.mark.parametrize("family", ["granite", "qwen"])
def test_dummy_shards_add_up_to_the_dummy_model(checkpoint, family):
    spec, weights = ModelSource(checkpoint(family)).spec(), DummyWeights(torch.float32, CPU)
    routed = Routed(torch.randn(2, 96), torch.tensor([[0, 6], [3, 4]], dtype=torch.int32), torch.rand(2, 2))

    def output(shard):
        local = torch.where(
            torch.isin(routed.experts, torch.tensor(shard.experts)), routed.experts - shard.experts[0], -1
        )
        return FfnShard(spec, shard, weights, Kernels()).forward(0, routed._replace(experts=local))

    torch.testing.assert_close(sum(map(output, Layout.of(spec, 2, 2).shards)), output(Layout.of(spec).shards[0]))
