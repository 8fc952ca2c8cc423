"""Matrices of 4-bit values with a scale for each group of columns, in plain torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from afmesh.spec.formats import Format, held_group

_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)  # by code
MIDDLE = 8  # the zero of integers that have none of their own


@dataclass(frozen=True)
class Packed:
    """Stands for (value - zero) * scale * factor. The last group may be cut short."""

    codes: Tensor  # [rows, columns / 2] uint8, with the even column in the low half
    scales: Tensor  # [rows, groups] of floats, or as uint8 the biased exponents of powers of two
    group: int
    fp4: bool  # or else the codes are unsigned integers
    zeros: Tensor | None = None  # [rows, groups] uint8
    factors: Tensor | None = None  # [rows] float32
    order: Tensor | None = None  # [columns] int32: the input that each column multiplies, if not its own

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), 2 * self.codes.shape[1]

    @property
    def kind(self) -> tuple[object, ...]:
        """What matrices must share for one kernel to read them all."""
        return self.group, self.fp4, self.scales.dtype, *(own is None for own in (self.zeros, self.factors, self.order))

    def rows(self, chosen: slice | Tensor) -> Self:
        zeros, factors = (None if own is None else own[chosen] for own in (self.zeros, self.factors))
        return replace(self, codes=self.codes[chosen], scales=self.scales[chosen], zeros=zeros, factors=factors)

    def columns(self, chosen: slice) -> Self:
        """From and to a multiple of the smallest group."""
        own = self.regrouped(held_group(self.group, chosen.start)) if chosen.start % self.group else self
        groups = slice(chosen.start // own.group, -(-chosen.stop // own.group))
        codes, zeros = own.codes[:, chosen.start // 2 : chosen.stop // 2], own.zeros
        return replace(
            own, codes=codes, scales=own.scales[:, groups], zeros=None if zeros is None else zeros[:, groups]
        )

    def padded(self, rows: int, columns: int) -> Self:
        """With zeros, but for a last group of integers with a zero, whose further inputs must be zero instead."""
        more, groups = rows - len(self.codes), -(-columns // self.group) - self.scales.shape[1]
        zero = 0 if self.fp4 or self.zeros is not None else MIDDLE * 0x11
        return replace(
            self,
            codes=F.pad(self.codes, (0, columns // 2 - self.codes.shape[1], 0, more), value=zero),
            scales=F.pad(self.scales, (0, groups, 0, more)),
            zeros=None if self.zeros is None else F.pad(self.zeros, (0, groups, 0, more)),
            factors=None if self.factors is None else F.pad(self.factors, (0, more)),
        )

    def regrouped(self, group: int) -> Self:
        """The same values in smaller groups."""
        owners = torch.arange(0, self.shape[1], group, device=self.codes.device) // self.group
        zeros = None if self.zeros is None else self.zeros[:, owners]
        return replace(self, scales=self.scales[:, owners], zeros=zeros, group=group)


def to_nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def from_nibbles(nibbles: Tensor) -> Tensor:
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def fp4_values(nibbles: Tensor) -> Tensor:
    return torch.tensor(_FP4, device=nibbles.device)[nibbles.int()]


def float_scales(scales: Tensor) -> Tensor:
    return torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()


def widen(matrix: Packed, dtype: torch.dtype) -> Tensor:
    def spread(by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(matrix.group, 1)[:, : matrix.shape[1]]

    nibbles, scales = to_nibbles(matrix.codes), float_scales(matrix.scales)
    if matrix.fp4:
        values = fp4_values(nibbles)
    else:
        values = nibbles.float() - (MIDDLE if matrix.zeros is None else spread(matrix.zeros))
    values *= spread(scales if matrix.factors is None else scales * matrix.factors[:, None])
    return (values if matrix.order is None else values[:, matrix.order.argsort()]).to(dtype)


def join(parts: Sequence[Packed]) -> Packed | None:
    """Concatenates their rows, if one matrix can hold them."""
    first, orders = parts[0], [part.order for part in parts if part.order is not None]
    if any(part.kind != first.kind for part in parts) or not all(order.equal(orders[0]) for order in orders):
        return None
    fields = (name for name in ("codes", "scales", "zeros", "factors") if getattr(first, name) is not None)
    return replace(first, **{name: torch.cat([getattr(part, name) for part in parts]) for name in fields})  # type: ignore[arg-type]


def quantize(matrix: Tensor, into: Format) -> Packed:
    """Rounds to the nearest. A group that is not finite gets a scale that is not either."""
    group, columns = held_group(into.group), matrix.shape[1]
    groups = F.pad(matrix.float(), (0, -columns % group)).view(len(matrix), -1, group)
    low, high = groups.amin(-1), groups.amax(-1)
    if fp4 := into.element == "fp4":
        # The largest comes to lie in [3.5, 7): clipping it to 6 costs no more than rounding it would.
        largest = torch.maximum(high, -low)
        scales = ((largest / 3.5).view(torch.int32) >> 23 & 0xFF).clamp_(min=1).to(torch.uint8)
        sizes = groups.abs().div_(float_scales(scales)[..., None])
        # Codes are 1/2, 1 and 2 apart, so a size's code is the least of three lines.
        codes = torch.minimum(torch.minimum(2 * sizes, sizes + 2), sizes.div_(2).add_(4)).round_().clamp_(max=7)
        nibbles = codes.to(torch.uint8).add_(groups.signbit(), alpha=8)
    else:
        # The largest becomes -8, whatever its sign, so that all 16 codes are of use.
        scales = (torch.where(high > -low, high, low) / -MIDDLE).bfloat16()
        steps = groups / scales.float().masked_fill(scales == 0, 1)[..., None]
        nibbles = steps.round_().add_(MIDDLE).clamp_(0, 15).to(torch.uint8)
    zeros = torch.full_like(scales, MIDDLE, dtype=torch.uint8) if into.zeros else None
    return Packed(from_nibbles(nibbles.flatten(1)[:, :columns]), scales, group, fp4, zeros)
