"""Eight bits an element, on a grid that each block of 128 fits to its own values.

A block needs no scale for the tensor, so that stays 1. If it is edited, the next step decodes with
it and so folds it into the blocks. docs/numerics.md has the reasons for each grid.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..rules.base import Buffer
from . import dither
from .base import GRAD, Extent, Format, Ops, Range, Spec, Tensors
from .bits import INFINITY, finite_size, from_bits, shift_right, to_bits

_STEPS = 252
"""Codes 1 to 253 are a divisor's grid. 0 is zero, 254 is inf and 255 is NaN."""
_INFINITE, _LARGEST_CODE, _NAN = 254, 127, -128
LIFT, _LIFT_BITS = 256, 0x43800000
"""Makes every position positive, and drops out when a code is cut to 8 bits."""
_IDLE_DEPTH = 2.0**-16


def dithered(position: Tensor, ops: Ops) -> Tensor:
    """A position among the codes, plus `LIFT`, plus the dither as a number between 0 and 1.

    Dropping the fraction then rounds up with the chance of what lay past the point. The dither
    fills the 15 bits that such a sum has there, so it adds no bias of its own.
    """
    noise = shift_right(ops.phase(dither.BLOCK_STREAM), 17) & 0x7FFF
    return position + from_bits(noise + _LIFT_BITS)


def among_squares(value: Tensor, factor: Tensor) -> Tensor:
    """The position of `value * factor` on the grid `sign * code**2`.

    It is linear between two squares, since dithering the root would make every value too large.
    """
    square = value.abs() * factor
    below = square.sqrt().to(torch.int32).to(torch.float32)
    position = below + (square - below * below) / (2 * below + 1)
    return torch.where(value < 0, -position, position)


class Block8(Format):
    name = "int8"
    blocked = True
    file_version = 2

    @cached_property
    def tensors(self) -> dict[str, Spec]:
        numbers = dict.fromkeys(self.number_keys, Spec(torch.float32, Extent.BLOCK))
        return {self.key: Spec(self.dtype), **numbers}

    @property
    def number_keys(self) -> tuple[str, ...]:
        return (f"{self.buffer.name}_block_max",)

    @property
    def range(self) -> Range:
        return Range(2.0**-110, 2.0**-110, (1 - 2.0**-12) * 2.0**128)

    @property
    def resolution(self) -> float:
        return 2.0**-6

    def narrows(self, saved: torch.dtype) -> bool:
        return False  # Codes that were cast are not taken for this format at all.

    def damage(self, tensors: Tensors) -> str | None:
        for key in self.number_keys:
            if not ((tensors[key] >= 0) & (tensors[key] <= self.range.limit)).all():
                return key
        return None

    def _in_fp32(self, value: Tensor) -> Tensor:
        return self.in_fp32(value, self.range.floor, self.range.limit)


class Divisor8(Block8):
    """The root of a mean of squares, in even steps of its bits from the block's least to its most.

    A positive fp32 read as an integer is nearly its logarithm, so this is a logarithmic grid.
    """

    @property
    def number_keys(self) -> tuple[str, ...]:
        return f"{self.buffer.name}_block_min", f"{self.buffer.name}_block_step"

    @property
    def range(self) -> Range:
        return Range(2.0**-75, 2.0**-75, (1 - 2.0**-12) * 2.0**64)

    def _at(self, code: Tensor | int, tensors: Tensors) -> Tensor:
        least, step = (tensors[key] for key in self.number_keys)
        stride = step.to(torch.int32)
        return from_bits(self._origin(least, stride) + code * stride)

    def _origin(self, least: Tensor, stride: Tensor) -> Tensor:
        """The bits that code 0 would have, if it were on the grid."""
        return to_bits(torch.where(least > 0, least, 1.0)) - stride

    def divisor(self, tensors: Tensors) -> Tensor:
        """The stored roots, with a finite and positive stand-in for zero, inf and NaN."""
        return self._at(tensors[self.key].to(torch.int32), tensors)

    def read(self, tensors: Tensors) -> Tensor:
        code = tensors[self.key].to(torch.int32)
        # A block whose numbers were zeroed, as by a reset of all floats, has no grid.
        zero = torch.where(tensors[self.number_keys[0]] > 0, 0.0, _INFINITE).to(torch.int32)
        bits = torch.where(code > zero, to_bits(self._at(code, tensors)), 0)
        # The bits after inf's are a NaN's.
        return from_bits(torch.where(code >= _INFINITE, code + (INFINITY - _INFINITE), bits))

    def damage(self, tensors: Tensors) -> str | None:
        least, step = (tensors[key] for key in self.number_keys)
        if key := super().damage(tensors):
            return key
        if ((least > 0) & (least < self.range.floor)).any():
            return self.number_keys[0]
        octaves = least.clamp(min=self.range.floor).log2() + step * (_STEPS / 2**23)
        return None if ((step == step.floor()) & (octaves < 64.1)).all() else self.number_keys[1]

    def _held(self, value: Tensor, tensors: Tensors) -> Tensor:
        """An element with no gradient stops decaying far below the top of its block. A dead unit
        would otherwise stretch the grid, and coarsen all of its neighbours, without end.
        """
        unit = self.unit(tensors[self.scale_key])
        old, top = self.read(tensors) * unit, self._at(_STEPS + 1, tensors) * (unit * _IDLE_DEPTH)
        idle = tensors[GRAD].to(torch.float32) == 0
        lowest = torch.where(old < top, old, top)
        return torch.where(idle, torch.where(lowest > value, lowest, value), value)

    def encode(self, value: Tensor, tensors: Tensors, ops: Ops) -> dict[str, Tensor]:
        value, (floor, _, limit) = self._in_fp32(value), self.range
        value = self._held(value, tensors) if GRAD in tensors else value.abs()  # No -0.
        finite = value < math.inf
        value = torch.where(finite, value.clamp(max=limit), value)
        most = ops.block_max(torch.where(finite, value, 0.0))
        # The ends of the grid are exact. Rounded ones would move with the dither, and bias it.
        least = ops.block_min(torch.where(value > 0, value, math.inf)).clamp(min=floor)
        used = most >= floor
        span = torch.where(used, to_bits(most) - to_bits(least), 0).to(torch.float32)
        least = torch.where(used, least, 0.0)
        # A little too long, so that no rounding below can carry the most past the last step.
        stride = (span * ((1 + 2.0**-20) / _STEPS)).to(torch.int32) + 1
        step = stride.to(torch.float32)
        position = (to_bits(value) - self._origin(least, stride)).to(torch.float32) * (1.0 / step)
        # Zero lies far below any grid, and inf far above.
        code = dithered(position, ops).clamp(LIFT, LIFT + _INFINITE).to(torch.int32)
        return {
            self.key: torch.where(value == value, code, _INFINITE + 1).to(self.dtype),
            **dict(zip(self.number_keys, (least, step), strict=True)),
        }


class Mean8(Block8):
    """A mean with no divisor: `sign * code**2`, up to the block's peak. -128 is NaN.

    The squares put more of the grid near zero, where most elements are.
    """

    def _peak(self, value: Tensor, ops: Ops) -> Tensor:
        return ops.block_max(finite_size(value)).clamp(min=self.range.floor)

    def _stored(self, position: Tensor, peak: Tensor, ops: Ops) -> dict[str, Tensor]:
        code = dithered(position, ops)
        # NaN and inf go one code past either end, which is -128 both ways.
        code = torch.where(code < LIFT - _NAN, code, LIFT - _NAN).clamp(min=LIFT + _NAN)
        return {
            self.key: code.to(torch.int32).to(self.dtype),
            self.number_keys[0]: peak.clamp(max=self.range.limit),
        }

    def _code(self, tensors: Tensors) -> Tensor:
        code = tensors[self.key].to(torch.int32)
        return torch.where(code > _NAN, code.to(torch.float32), math.nan)

    def read(self, tensors: Tensors) -> Tensor:
        code = self._code(tensors)
        return code * code.abs() * (tensors[self.number_keys[0]] * _LARGEST_CODE**-2)

    def encode(self, value: Tensor, tensors: Tensors, ops: Ops) -> dict[str, Tensor]:
        value = self._in_fp32(value)
        peak = self._peak(value, ops)
        return self._stored(among_squares(value, _LARGEST_CODE**2 / peak), peak, ops)


@dataclass(frozen=True, kw_only=True)
class Ratio8(Mean8):
    """A mean over its divisor as stored, in even steps up to the block's peak. -128 is NaN.

    The ratio has almost no dynamic range, so an element with a tiny divisor takes no noise from
    larger neighbours. It is of stored values, so editing one scale leaves the other moment alone.
    """

    over: Divisor8

    @property
    def needs(self) -> tuple[Format, ...]:
        return (self.over,)

    @property
    def number_keys(self) -> tuple[str, ...]:
        return (f"{self.buffer.name}_block_ratio",)

    def read(self, tensors: Tensors) -> Tensor:
        unit = tensors[self.number_keys[0]] * (1 / _LARGEST_CODE)
        return self._code(tensors) * unit * self.over.divisor(tensors)

    def encode(self, value: Tensor, tensors: Tensors, ops: Ops) -> dict[str, Tensor]:
        ratio = self._in_fp32(value) / self.over.divisor(tensors)
        peak = self._peak(ratio, ops)
        # A little too small, so that no rounding can carry the peak past the largest code.
        return self._stored(ratio * (_LARGEST_CODE * (1 - 2.0**-23) / peak), peak, ops)


def format_of(buffer: Buffer, in_blocks: Sequence[Buffer]) -> Format:
    if buffer.squared:
        return Divisor8(buffer, torch.uint8, root=True)
    if (divisor := buffer.divided_by) is None or divisor not in in_blocks:
        return Mean8(buffer, torch.int8)
    return Ratio8(buffer, torch.int8, over=Divisor8(divisor, torch.uint8, root=True))
