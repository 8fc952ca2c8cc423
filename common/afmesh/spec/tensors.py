"""The tensors that a checkpoint must have, so that a wrong one is refused before it is downloaded."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from afmesh.runtime.errors import StartupError
from afmesh.spec.formats import MXFP4, squeezed
from afmesh.spec.mixers import Shape
from afmesh.spec.model import FUSED, ModelSpec, TensorNames

log = logging.getLogger(__name__)

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ROOTS = "model.", "model.language_model."  # where transformers holds a language model, alone or beside a vision tower
# What quantized checkpoints store for activations and the KV cache, or to repeat what their configs say.
_NEEDLESS = "input_scale", "input_global_scale", ".k_scale", ".v_scale", "weight_shape", ".g_idx", ".qzeros"
_SHOWN = 6  # kinds of tensor, in a message


def stored_name(names: TensorNames, name: str) -> str:
    return names.head if name == HEAD else names.root + name.removeprefix("model.").replace("layers.", names.layers)


def names_in(spec: ModelSpec, stored: Collection[str]) -> TensorNames:
    """The publisher's, or those of a model that transformers saved as it holds it: all experts in two tensors."""
    names = spec.names
    root = next((root for root in (names.root, *_ROOTS) if f"{root}norm.weight" in stored), names.root)
    layers = "blocks." if f"{root}blocks.0.input_layernorm.weight" in stored else "layers."  # as it saves Kimi K2.5
    names = replace(names, root=root, layers=layers, head=HEAD if HEAD in stored else names.head)
    for block in ("mlp", "block_sparse_moe") if spec.sparse_layers and not names.transposed else ():
        layer = f"{root}{layers}{spec.sparse_layers[0]}."
        if f"{layer}{block}.experts.gate_up_proj" in stored:
            routers = f"{block}.gate.weight", f"{block}.router.weight"
            return replace(
                names,
                expert=f"{block}.experts.{{projection}}",
                projections=FUSED,
                router=next((name for name in routers if layer + name in stored), names.router),
                router_bias=names.router_bias and f"{block}.{names.router_bias.partition('.')[2]}",
            )
    return names


def tables_in(spec: ModelSpec, stored: Collection[str]) -> list[str]:
    """The embeddings and the output head. Of two that are tied, either or both may be stored."""
    if not spec.tied_embeddings:
        return [EMBEDDINGS, HEAD]
    names = names_in(spec, stored)
    return [name for name in (EMBEDDINGS, HEAD) if stored_name(names, name) in stored] or [EMBEDDINGS]


def expected_tensors(spec: ModelSpec, stored: Collection[str]) -> dict[str, Shape]:
    """As an unquantized checkpoint has them."""
    names = names_in(spec, stored)
    shapes: dict[str, Shape] = dict.fromkeys(tables_in(spec, stored), (spec.vocab_size, spec.hidden_size))
    shapes["model.norm.weight"] = (spec.hidden_size,)
    for layer in range(spec.layers):
        ffn = _experts(spec, names) if spec.is_sparse(layer) else _mlp(spec, names.dense, spec.dense_width)
        own = attention_tensors(spec, names, layer) | dict(ffn)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    return {stored_name(names, name): shape for name, shape in shapes.items()}


def attention_tensors(spec: ModelSpec, names: TensorNames, layer: int) -> dict[str, Shape]:
    """What an attention worker reads of a layer, by the names within it."""
    hidden, mixer = spec.hidden_size, spec.mixers[layer]
    shapes = {f"{mixer.block}.{name}": shape for name, shape in mixer.tensors(hidden).items()}
    norms = ["input_layernorm", "post_attention_layernorm"]
    if spec.sandwich:
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
        shapes["layer_scalar"] = (1,)
    if spec.side_width:
        norms += ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]
        shapes |= _mlp(spec, names.dense, spec.side_width)
    if spec.is_sparse(layer):
        shapes |= {names.router: (spec.experts, hidden), names.shared_gate: (1, hidden), names.router_norm: (hidden,)}
        shapes |= dict.fromkeys((names.router_logit_bias, names.router_bias, names.expert_gains), (spec.experts,))
        shapes.pop("", None)
    return shapes | {f"{name}.weight": (hidden,) for name in norms}


def _mlp(
    spec: ModelSpec, pattern: str, width: int, projections: tuple[str, str, str] = TensorNames().projections
) -> Iterator[tuple[str, Shape]]:
    gate, up, down = (pattern.replace("{projection}", projection) for projection in projections)
    yield from dict.fromkeys((gate, up), (width * (1 + (gate == up)), spec.hidden_size)).items()
    yield down, (spec.hidden_size, width)


def _experts(spec: ModelSpec, names: TensorNames) -> Iterator[tuple[str, Shape]]:
    if spec.shared_width:
        yield from _mlp(spec, names.shared, spec.shared_width)
    for name, shape in _mlp(spec, names.expert, spec.expert_width, names.projections):
        if "{expert}" in name:
            yield from ((name.format(expert=expert), shape) for expert in range(spec.experts))
        else:
            yield name, (spec.experts, *(reversed(shape) if names.transposed else shape))
    if names.expert_bias:
        biases = _mlp(spec, names.expert_bias, spec.expert_width, names.projections)
        yield from ((name, (spec.experts, shape[0])) for name, shape in biases)


def check_tensors(spec: ModelSpec, stored: Mapping[str, Shape | None]) -> None:
    """Refuses a checkpoint that lacks what its config implies, and says what it has besides. None is any shape."""
    expected = dict(_as_stored(spec, stored))
    if missing := expected.keys() - stored.keys():
        raise StartupError(f"the checkpoint lacks {len(missing)} tensors that config.json implies: {_kinds(missing)}")
    for name, (shape, exactly) in expected.items():
        if (found := stored[name]) not in (None, shape) and (exactly or squeezed(found or ()) != squeezed(shape)):
            raise StartupError(f"{name} has shape {found}, but config.json implies {shape}")
    if (quantization := spec.quantization).formats and expected.keys() == expected_tensors(spec, stored).keys():
        log.warning("the config says that this checkpoint is in %s, but none of its matrices is", quantization.name)
    if unused := [name for name in stored if name not in expected and not name.endswith(_NEEDLESS)]:
        log.warning(
            "%d stored tensors are no part of this language model, and are not loaded: %s", len(unused), _kinds(unused)
        )


def _as_stored(spec: ModelSpec, stored: Collection[str]) -> Iterator[tuple[str, tuple[Shape, bool]]]:
    """Each tensor's shape, and whether sizes of one count."""
    names = names_in(spec, stored)
    tables = [stored_name(names, name) for name in (EMBEDDINGS, HEAD)]
    for name, shape in expected_tensors(spec, stored).items():
        if (own := spec.quantization.stored_format(name, stored)) is None:
            yield name, (shape, True)
            continue
        if name in tables or (names.transposed and len(shape) == 3 and own != MXFP4):
            raise StartupError(f"{name} is stored in {own.name}, which is not supported for this tensor")
        if names.transposed and len(shape) == 3:
            shape = shape[0], shape[2], shape[1]
        yield from ((piece.named(name), (piece.shape(shape), False)) for piece in own.pieces())


def _kinds(tensors: Collection[str]) -> str:
    """One tensor for all that differ only in their numbers."""
    kinds = sorted({re.sub(r"\d+", "", name): name for name in sorted(tensors, reverse=True)}.values())
    return ", ".join(map(repr, kinds[:_SHOWN])) + (" and others" if len(tensors) > len(kinds[:_SHOWN]) else "")
