"""Reads each publisher's `quantization_config` into formats, and refuses the variants that afmesh cannot compute.

Settings that only steered the rounding are passed over. So are those for activations and the KV cache, which afmesh
keeps at least as precise as the checkpoint asks.
"""

import fnmatch
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from afmesh.runtime.errors import StartupError
from afmesh.spec.config_reader import ConfigReader
from afmesh.spec.formats import ALL, ALL_FP8, BLOCK_FP8, INT4, MXFP4, UNQUANTIZED, Format, Piece, Quantization, Rule
from afmesh.spec.model import ModelSpec
from afmesh.spec.sizes import FP8_BLOCK

MODELOPT_FILE = "hf_quant_config.json"
_SCALE = "{name}_scale"


def read_quantization(config: ConfigReader, modelopt: Mapping[str, Any]) -> Quantization:
    """`modelopt` is what MODELOPT_FILE holds."""
    if (section := config.section("quantization_config")).empty:
        if not modelopt:
            return UNQUANTIZED
        rules = tuple(_modelopt(ConfigReader(modelopt, file=MODELOPT_FILE).section("quantization")))
    else:
        method = "modelopt" if section.has("quant_algo") else section.one_of("quant_method", *_METHODS)
        rules = tuple(_METHODS[method](section))
        section.skip_the_rest()
    for pattern, _ in rules:
        try:
            re.compile(pattern)
        except re.error as error:
            raise StartupError(f"config.json: quantization_config has the bad pattern {pattern!r}: {error}") from None
    return Quantization(rules)


def converted(spec: ModelSpec, option: str | None) -> ModelSpec:
    """The model under `--quantization`."""
    if not option or option == spec.quantization.name:
        return spec
    if spec.quantization.formats:
        raise StartupError(
            f"--quantization {option} converts 16-bit weights, and these are in {spec.quantization.name}"
        )
    if option == "fp8":
        return replace(spec, quantization=ALL_FP8)
    if not spec.sparse_layers:
        raise StartupError(f"--quantization {option} converts experts, and this model has none")
    blocks = [re.escape(pattern.partition("{")[0]) for pattern in (spec.names.expert, spec.names.shared)]
    experts = rf".*\.\d+\.(?:{'|'.join(blocks)})|.*\.experts\."  # by the publisher's names, or by transformers'
    return replace(spec, quantization=Quantization(((experts, {"mxfp4": MXFP4, "int4": INT4}[option]),)))


def _left_by_transformers(config: ConfigReader) -> Iterator[Rule]:
    """An entry is the end of a module's name, or an expression for its first parts."""
    for entry in config.words("modules_to_not_convert ignored_layers"):
        yield rf"(?:{entry.lstrip('*')})(?:\.|$)|.*{re.escape(entry)}$", None


def _fp8(config: ConfigReader) -> Iterator[Rule]:
    config.only("fmt", "e4m3", "float8_e4m3fn")
    config.only("activation_scheme", "dynamic")
    if config.indices("weight_block_size") != [FP8_BLOCK, FP8_BLOCK]:
        raise config.error("weight_block_size", f"must be [{FP8_BLOCK}, {FP8_BLOCK}]")
    yield from _left_by_transformers(config)
    yield "", BLOCK_FP8


def _mxfp4(config: ConfigReader) -> Iterator[Rule]:
    yield from _left_by_transformers(config)
    yield r".*\.experts\.", MXFP4


def _group_size(config: ConfigReader, names: str, default: int) -> int:
    return ALL if config.equals(names, -1) else config.get(names, default)


def _awq(config: ConfigReader) -> Iterator[Rule]:
    config.only("bits w_bit", 4)
    config.only("version format", "gemm", "GEMM")
    config.only("zero_point", True)
    if config.equals("backend", "llm-awq"):
        raise config.error("backend", "= 'llm-awq' is not supported")
    group = _group_size(config, "group_size q_group_size", 128)
    yield from ((".*" + re.escape(entry), None) for entry in config.words("modules_to_not_convert"))
    layouts = ("{module}.qweight", 8, 1), ("{module}.scales", 1, group), ("{module}.qzeros", 8, group)
    values, scales, zeros = (Piece(*layout, transposed=True) for layout in layouts)
    yield "", Format("int4", "int4", values, scales, zeros, evens_first=True)


def _gptq(config: ConfigReader) -> Iterator[Rule]:
    config.only("checkpoint_format", "gptq", "gptq_v2")
    config.only("format", "gptq", "gptq_v2")
    config.only("pack_dtype", "int32")
    config.absent("lm_head is_marlin_format adapter rotation")
    less_one = not config.equals("checkpoint_format format", "gptq_v2")

    def described(own: ConfigReader) -> Format:
        def reader(name: str) -> ConfigReader:
            return own if own.has(name) else config

        bits, group = reader("bits").one_of("bits", 4, 8), _group_size(reader("group_size"), "group_size", 128)
        symmetric, reordered = reader("sym").get("sym", True), reader("desc_act").get("desc_act", False)
        return Format(
            f"int{bits}",
            "int4" if bits == 4 else "int8",
            Piece("{module}.qweight", 1, 32 // bits, transposed=True),
            Piece("{module}.scales", 1, group, transposed=True),
            zeros=None if symmetric else Piece("{module}.qzeros", 32 // bits, group, transposed=True),
            groups=Piece("{module}.g_idx", ALL, 1) if reordered and group else None,
            zeros_less_one=less_one,
        )

    for key in (dynamic := config.section("dynamic")):
        own = dynamic.entry(key)
        yield (key[2:], None) if key.startswith("-:") else (key.removeprefix("+:"), described(own))
    listed = config.words("modules_in_block_to_quantize")
    yield "|".join(rf".*{re.escape(entry)}$" for entry in listed), described(config)


def _fp8_by(rows: int, columns: int) -> Format:
    return Format("fp8", "fp8", Piece("{name}"), Piece(_SCALE, rows, columns))


def _nvfp4(values: str, factor: str, divides: bool) -> Format:
    pieces = Piece(values, 1, 2), Piece(_SCALE, 1, 16)
    return Format("nvfp4", "fp4", *pieces, factor=Piece(factor, ALL, ALL), factor_divides=divides)


def _modelopt(config: ConfigReader) -> Iterator[Rule]:
    nvfp4 = _nvfp4("{name}", "{name}_scale_2", divides=False)
    formats = {
        "NVFP4": nvfp4,
        "W4A16_NVFP4": nvfp4,
        "FP8": _fp8_by(ALL, ALL),
        "FP8_PER_CHANNEL_PER_TOKEN": _fp8_by(1, ALL),
    }
    own = formats[config.one_of("quant_algo", *formats)]
    if own is nvfp4:
        config.only("group_size", nvfp4.group)
    config.absent("pre_quant_scale has_zero_point")
    for entry in config.words("exclude_modules ignore"):
        yield rf"{fnmatch.translate(entry)}|(?:.*\.)?{re.escape(entry)}(?:\.|$)", None
    yield "", own


def _compressed_format(weights: ConfigReader, packing: str) -> Format:
    weights.absent("dynamic")
    if packing == "pack-quantized":
        weights.only("type", "int")
        bits = weights.one_of("num_bits", 4, 8)
        group = ALL if weights.one_of("strategy", "group", "channel") == "channel" else weights.size("group_size")
        reordered = any(weights.equals("actorder", word) for word in ("group", "dynamic", True))
        return Format(
            f"int{bits}",
            "int4" if bits == 4 else "int8",
            INT4.values._replace(columns=32 // bits),
            INT4.scales._replace(columns=group),
            zeros=None if weights.get("symmetric", True) else Piece("{name}_zero_point", 32 // bits, group),
            groups=Piece("{name}_g_idx", ALL, 1) if reordered and group else None,
        )
    weights.one_of("type", "float")
    weights.only("symmetric", True)
    weights.only("actorder", "weight", "static", False)
    if packing == "nvfp4-pack-quantized":
        weights.only("group_size", 16)
        return _nvfp4("{name}_packed", "{name}_global_scale", divides=True)
    if packing == "mxfp4-pack-quantized":
        weights.only("group_size", MXFP4.group)
        return replace(MXFP4, values=Piece("{name}_packed", 1, 2), scales=Piece(_SCALE, 1, MXFP4.group))
    weights.only("num_bits", 8)
    if (strategy := weights.one_of("strategy", "tensor", "channel", "block")) != "block":
        return _fp8_by(1 if strategy == "channel" else ALL, ALL)
    if len(block := weights.indices("block_structure")) != 2 or min(block) < 1:
        raise weights.error("block_structure", "must be two sizes")
    return _fp8_by(*block)


def _compressed_tensors(config: ConfigReader) -> Iterator[Rule]:
    def expression(entry: str) -> str:
        return entry[3:] if entry.startswith("re:") else "" if entry == "Linear" else re.escape(entry) + "$"

    config.absent("transform_config")
    config.section("sparsity_config").only("format", "dense")
    packings = "pack-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"
    targets = []
    for group in map((groups := config.section("config_groups")).entry, groups):
        if not (weights := group.section("weights")).empty:
            packing = (group if group.get("format", "") else config).one_of("format", *packings)
            targets += [(entry, _compressed_format(weights, packing)) for entry in group.words("targets")]
    yield from ((expression(entry), None) for entry in config.words("ignore"))
    # A name counts for more than an expression, and that for more than a class.
    targets.sort(key=lambda target: (target[0] == "Linear", target[0].startswith("re:")))
    yield from ((expression(entry), own) for entry, own in targets)


_METHODS: dict[str, Callable[[ConfigReader], Iterator[Rule]]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
