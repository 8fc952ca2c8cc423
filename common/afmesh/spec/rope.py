"""Rotary positions: what a config asks for, and the frequencies that follow."""

import math
from dataclasses import dataclass
from typing import Literal

from afmesh.runtime.errors import StartupError
from afmesh.spec.config_reader import ConfigReader

_TRAINED = "original_max_position_embeddings"
SECTIONS = "rope_scaling rope_parameters"

# Which of a head's values rotate together. Halves: those of its first `dim`. Spread: the first of each of its halves.
Pairing = Literal["halves", "neighbours", "spread"]


@dataclass(frozen=True)
class Rope:
    """Scaling divides the lowest frequencies by `factor`, keeps the highest, and ramps between."""

    theta: float
    dim: int  # the values of a head that rotate
    scaling: str = "default"  # or llama3, or yarn
    factor: float = 1.0
    original_max_positions: int = 0
    rotations: tuple[float, float] = (0.0, 0.0)  # of a pair over the original context, at the two ends of the ramp
    truncate: bool = True  # whether YaRN rounds the ramp's ends to whole pairs
    attention_factor: float = 1.0  # multiplies the cosines and sines
    mscale_all_dim: float = 1.0  # what latent attention applies to the dimensions that do not rotate as well
    pairing: Pairing = "halves"
    spaced_for: int = 0  # if set, the frequencies are the first of those that so many values would have


def read_rope(
    config: ConfigReader, section: ConfigReader, head_dim: int, default_theta: float, default_share: float = 0.0
) -> tuple[Rope, int]:
    """Also returns the longest context, which YaRN may take past `max_position_embeddings`.

    Without a `default_share`, the family always rotates whole heads.
    """
    if not default_share:
        section.only("partial_rotary_factor", 1)
        config.only("partial_rotary_factor", 1)
    share = section.get("partial_rotary_factor", config.get("partial_rotary_factor", default_share or 1.0))
    dim = int(head_dim * share)
    if dim % 2 or not 0 < dim <= head_dim:
        raise StartupError(f"config.json: partial_rotary_factor must leave an even part of head_dim, not {dim} values")
    max_positions = config.size("max_position_embeddings max_position_embedding")
    theta = section.get("rope_theta", config.get("rope_theta", default_theta))
    section.only("rope_type type", "default", "llama3", "yarn")
    scaling = section.get("rope_type type", "default")
    if scaling == "default":
        return Rope(theta, dim), max_positions
    trained = config.get(_TRAINED, section.get(_TRAINED, max_positions))
    if scaling == "llama3":
        rotations = section.number("low_freq_factor"), section.number("high_freq_factor")
        if rotations[0] >= rotations[1]:
            raise StartupError("config.json: the rotary low_freq_factor must be below high_freq_factor")
        return Rope(theta, dim, scaling, section.number("factor"), trained, rotations), max_positions

    factor = section.get("factor", max_positions / trained)

    def mscale(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    rotary, all_dim = section.get("mscale", 0.0, or_zero=True), section.get("mscale_all_dim", 0.0, or_zero=True)
    implied = mscale(rotary) / mscale(all_dim) if rotary and all_dim else mscale(1)
    attention_factor, truncate = section.get("attention_factor", implied), section.get("truncate", True)
    rotations = section.get("beta_slow", 1.0), section.get("beta_fast", 32.0)
    rope = Rope(theta, dim, scaling, factor, trained, rotations, truncate, attention_factor, mscale(all_dim))
    return rope, max(max_positions, int(trained * factor))


def frequency_scales(rope: Rope) -> list[float]:
    """What scaling multiplies each pair's frequency by."""
    dim, pairs, (few, many) = rope.dim, range(rope.dim // 2), rope.rotations
    first_rotations = rope.original_max_positions / (2 * math.pi)
    if rope.scaling == "llama3":  # ramps by the number of rotations
        interpolated = [(many - first_rotations * rope.theta ** (-2 * pair / dim)) / (many - few) for pair in pairs]
    elif rope.scaling == "yarn":  # ramps by the pair's index
        begin, end = (dim / 2 * math.log(first_rotations / rotations, rope.theta) for rotations in (many, few))
        if rope.truncate:
            begin, end = math.floor(begin), math.ceil(end)
        begin, end = max(begin, 0), min(end, dim - 1)
        interpolated = [(pair - begin) / (end - begin or 1e-3) for pair in pairs]
    else:
        interpolated = [0.0 for _ in pairs]
    return [1 + min(max(share, 0), 1) * (1 / rope.factor - 1) for share in interpolated]
