"""Writes a checkpoint as each format's library does, beside a float32 one of exactly the same values.

A writer takes a matrix, and returns what follows its module's name for each stored tensor, and the widened matrix.
"""

import json
import re
import shutil
import zlib
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import save_checkpoint

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def _words(values, bits, order=None):
    """Along the last dimension."""
    values = values.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (values << torch.arange(0, 32, bits)).sum(-1).int()


def _integers(matrix, bits, group, symmetric, reordered=False, dtype=torch.float16):
    """Unsigned codes, scales, zeros, each column's group, and what they stand for."""
    rows, columns = matrix.shape
    shuffle = torch.randperm(columns, generator=torch.Generator().manual_seed(columns))  # alike for a shared input
    groups = (shuffle if reordered else torch.arange(columns)) // (group or columns)
    shape, middle = (rows, int(groups.max()) + 1), 1 << bits - 1
    scales = (matrix.std() * (2 + torch.rand(shape)) / middle).to(dtype)
    zeros = torch.full(shape, middle) + (0 if symmetric else torch.randint(-2, 3, shape))
    codes = (matrix / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2 * middle - 1)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups].float()


def _awq(matrix):
    codes, scales, zeros, _, wide = _integers(matrix, 4, 64, symmetric=False)
    qweight, qzeros = (_words(own.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for own in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, wide


def _gptq(matrix, bits=4, group=32, symmetric=True, reordered=False):
    codes, scales, zeros, groups, wide = _integers(matrix, bits, group, symmetric, reordered)
    packed = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T - 1, bits)}
    return packed | {"scales": scales.T, "g_idx": groups}, wide


def _compressed(matrix, bits=4, group=32, symmetric=True, reordered=False):
    codes, scales, zeros, groups, wide = _integers(matrix, bits, group, symmetric, reordered, torch.bfloat16)
    stored = {"weight_packed": _words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(matrix.shape)}
    stored |= {} if symmetric else {"weight_zero_point": _words(zeros.T, bits).T}
    return stored | ({"weight_g_idx": groups} if reordered else {}), wide


def _fp4(matrix, scales):
    spread = scales.repeat_interleave(matrix.shape[-1] // scales.shape[-1], -1)
    codes = ((matrix / spread)[..., None] - E2M1).abs().argmin(-1)
    return _words(codes, 4).view(torch.uint8), E2M1[codes] * spread


def _nvfp4(matrix, modelopt):
    scales, factor = (100 + 200 * torch.rand(len(matrix), matrix.shape[1] // 16)).to(FP8), matrix.std() / 400
    codes, wide = _fp4(matrix, scales.float() * factor)
    if modelopt:
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": factor, "input_scale": factor + 1}, wide
    return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / factor[None]}, wide


def _fp8(matrix, by_row):
    scales = (matrix.abs().amax(1, keepdim=True) if by_row else matrix.abs().max()) / 448
    values = (matrix / scales).to(FP8)
    return {"weight": values, "weight_scale": scales}, values.float() * scales


def _mxfp4(stack):
    """Of gpt-oss's [experts, inputs, outputs]."""
    experts, inputs, outputs = stack.shape
    exponents = (stack.std() / 2).log2().round() + torch.randint(-1, 2, (experts, outputs, inputs // 32))
    codes, wide = _fp4(stack.mT, exponents.exp2())
    return {"blocks": codes.view(experts, outputs, -1, 16), "scales": (exponents + 127).to(torch.uint8)}, wide.mT


def compressed_config(packing="pack-quantized", ignore=(), **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": groups, "ignore": list(ignore)}


def _modelopt(algorithm):
    return {"quantization": {"quant_algo": algorithm, "exclude_modules": ["lm_head", "model.layers.0.self_attn*"]}}


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
_KIMI_KEEPS = "self_attn", "shared_experts", r"mlp\.(gate|up|down)_proj"
# A family, its writer, its config, and the modules that stay as they are.
FORMATS = {
    "mxfp4": ("gpt-oss", _mxfp4, {"quant_method": "mxfp4"}, ["self_attn"]),
    "compressed int4": (
        "kimi-k2.5",
        _compressed,
        compressed_config(ignore=[f"re:.*{own}" for own in _KIMI_KEEPS]),
        _KIMI_KEEPS,
    ),
    "compressed int4, reordered": (
        "qwen3-next",
        partial(_compressed, symmetric=False, reordered=True),
        compressed_config(symmetric=False, actorder="group"),
        [],
    ),
    "compressed int8": ("qwen", partial(_compressed, bits=8), compressed_config(num_bits=8), []),
    "compressed fp8": (
        "qwen",
        partial(_fp8, by_row=True),
        compressed_config("float-quantized", num_bits=8, type="float", strategy="channel"),
        [],
    ),
    "compressed nvfp4": (
        "deepseek-v3",
        partial(_nvfp4, modelopt=False),
        compressed_config("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16),
        [],
    ),
    "awq": ("qwen2-moe", _awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}, []),
    "gptq": ("mixtral", partial(_gptq, group=0), _GPTQ | {"group_size": -1}, [r"experts\.1\.", r"experts\.2\.w2"]),
    "gptq desc_act": (
        "qwen2-moe",
        partial(_gptq, symmetric=False, reordered=True),
        _GPTQ | {"sym": False, "desc_act": True},
        [],
    ),
    "gptq int8": (
        "qwen",
        partial(_gptq, bits=8, symmetric=False, reordered=True),
        _GPTQ | {"bits": 8, "sym": False, "desc_act": True},
        [],
    ),
    "modelopt nvfp4": ("qwen", partial(_nvfp4, modelopt=True), _modelopt("NVFP4"), ["layers.0.self_attn"]),
    "modelopt fp8": ("qwen", partial(_fp8, by_row=False), _modelopt("FP8"), ["layers.0.self_attn"]),
}
_WIDTHS = {"hidden_size": 128, "intermediate_size": 192, "initializer_range": 0.1, "num_hidden_layers": 2}
_LATENT = {"moe_intermediate_size": 128, "q_lora_rank": 64, "kv_lora_rank": 32, "n_routed_experts": 8}
_SIZES = {
    "gpt-oss": {"intermediate_size": 160},
    "kimi-k2.5": _LATENT,
    "deepseek-v3": _LATENT,
    "mixtral": {"head_dim": 32},
    "qwen": {"moe_intermediate_size": 128},
    "qwen2-moe": {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 192, "num_attention_heads": 4},
    "qwen3-next": {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "num_hidden_layers": 4},
}


def save_source(family, folder):
    return save_checkpoint(family, folder, **_WIDTHS | _SIZES[family])


def save_pair(kind, source, folder):
    """Returns the quantized checkpoint and its twin."""
    _, write, method, keep = FORMATS[kind]
    unwanted = shutil.ignore_patterns("*.safetensors*")
    narrow, wide = (shutil.copytree(source, Path(folder, name), ignore=unwanted) for name in ("narrow", "wide"))
    tensors = {name: own for path in Path(source).glob("*.safetensors") for name, own in load_file(path).items()}
    stored, widened = {}, {name: tensor.float() for name, tensor in tensors.items()}
    torch.manual_seed(zlib.crc32(kind.encode()))
    for name, tensor in sorted(tensors.items()):
        chosen = (
            re.search(r"(layers|blocks)\.\d+\..*(proj[a-z_]*\.weight|\.w\d\.weight|_proj)$", name)
            and "vision" not in name
        )
        if not chosen or any(re.search(pattern, name) for pattern in keep):
            stored[name] = tensor
            continue
        pieces, widened[name] = write(tensor.float())
        module = name.removesuffix("weight") if name.endswith("weight") else f"{name}_"
        stored |= {module + suffix: piece for suffix, piece in pieces.items()}
    for own, where in ((stored, narrow), (widened, wide)):
        save_file(
            {name: tensor.contiguous() for name, tensor in own.items()}, where / "model.safetensors", {"format": "pt"}
        )
    config = json.loads((narrow / "config.json").read_text())
    if "quantization" in method:
        (narrow / "hf_quant_config.json").write_text(json.dumps(method))
    else:
        config.get("text_config", config)["quantization_config"] = method
    (narrow / "config.json").write_text(json.dumps(config))
    return str(narrow), str(wide)


def pairs(tmp_path_factory):
    """For a fixture: gives a format's two folders, which are written once."""
    sources, written = {}, {}

    def pair(kind):
        if (family := FORMATS[kind][0]) not in sources:
            sources[family] = save_source(family, tmp_path_factory.mktemp("source"))
        if kind not in written:
            written[kind] = save_pair(kind, sources[family], tmp_path_factory.mktemp("pair"))
        return written[kind]

    return pair
