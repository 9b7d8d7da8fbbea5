"""Eight bits an element, on a grid that each block of 128 fits to its own values.

A block needs no scale for the tensor, so that stays 1. If it is edited, the next step decodes with
it and so folds it into the blocks. docs/numerics.md has the reasons for each grid.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from . import dither
from .base import GRAD, Extent, Format, Ops, Range, Spec, Tensors
from .bits import finite_size, from_bits, to_bits

_STEPS = 252
"""Codes 1 to 253 are a divisor's grid. 0 is zero, 254 is inf and 255 is NaN."""
_INFINITE, _LARGEST_CODE, _NAN = 254, 127, -128
_IDLE_DEPTH = 2.0**-16


def _codes(position: Tensor, fraction: Tensor) -> Tensor:
    """Round positions that are not negative: up with the chance of what lies past the point."""
    return (position + fraction).to(torch.int32)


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

    def _narrowed(self, value: Tensor) -> Tensor:
        """fp64 values in fp32, in which the finite stay finite and no divisor becomes zero."""
        if value.dtype != torch.float64:
            return value
        inside = value.clamp(-self.range.limit, self.range.limit)
        if self.root:
            inside = torch.where(value > 0, inside.clamp(min=self.range.floor), inside)
        return torch.where(value.abs() < math.inf, inside, value).to(torch.float32)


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
        return from_bits(to_bits(torch.where(least > 0, least, 1.0)) - stride + code * stride)

    def divisor(self, tensors: Tensors) -> Tensor:
        """The stored roots, with a finite and positive stand-in for zero, inf and NaN."""
        return self._at(tensors[self.key].to(torch.int32), tensors)

    def read(self, tensors: Tensors) -> Tensor:
        code = tensors[self.key].to(torch.int32)
        special = from_bits(code * 2**22 + 2**30)  # The bits of inf for 254, and of NaN for 255.
        return torch.where(
            code < _INFINITE, torch.where(code > 0, self._at(code, tensors), 0.0), special
        )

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
        return torch.where(idle & (old < top) & (value < old), old, value)

    def encode(self, value: Tensor, tensors: Tensors, ops: Ops) -> dict[str, Tensor]:
        value, limit = self._narrowed(value), self.range.limit
        value = self._held(value, tensors) if GRAD in tensors else value
        finite = value < math.inf
        size = torch.where(finite, value, 0.0).clamp(max=limit)
        most = ops.block_max(size)
        # The ends of the grid are exact. Rounded ones would move with the dither, and bias it.
        least = ops.block_min(torch.where(size > 0, size, limit))
        least = torch.where(most > 0, least, 0.0)
        span = (to_bits(most) - to_bits(least)).to(torch.float32)
        step = ((span * (1 / _STEPS)).to(torch.int32) + 1).to(torch.float32)
        position = (to_bits(size) - to_bits(least)).to(torch.float32) * (1.0 / step)
        code = _codes(position, dither.fraction(ops.phase(dither.BLOCK_STREAM))) + 1
        special = torch.where(finite, 0.0, torch.where(value > 0, _INFINITE, _INFINITE + 1.0))
        code = torch.where(size > 0, code, special.to(torch.int32))
        return {
            self.key: code.to(self.dtype),
            **dict(zip(self.number_keys, (least, step), strict=True)),
        }


class Mean8(Block8):
    """A mean with no divisor: `sign * code**2`, up to the block's peak. -128 is NaN.

    The squares put more of the grid near zero, where most elements are.
    """

    def _peak(self, size: Tensor, ops: Ops) -> Tensor:
        return ops.block_max(size).clamp(self.range.floor, self.range.limit)

    def _stored(self, code: Tensor, value: Tensor, peak: Tensor) -> dict[str, Tensor]:
        code = torch.where(value.abs() < math.inf, code, _NAN)
        return {self.key: code.to(self.dtype), self.number_keys[0]: peak}

    def _code(self, tensors: Tensors) -> Tensor:
        code = tensors[self.key].to(torch.float32)
        return torch.where(code > _NAN, code, math.nan)

    def read(self, tensors: Tensors) -> Tensor:
        code = self._code(tensors)
        return code * code.abs() * (tensors[self.number_keys[0]] * _LARGEST_CODE**-2)

    def encode(self, value: Tensor, tensors: Tensors, ops: Ops) -> dict[str, Tensor]:
        value = self._narrowed(value)
        size = finite_size(value)
        peak = self._peak(size, ops)
        square = (size * (_LARGEST_CODE**2 / peak)).clamp(max=_LARGEST_CODE**2)
        # Dithered between two squares. Dithering the root would make every value too large.
        below = square.sqrt().to(torch.int32).to(torch.float32)
        position = below + (square - below * below) / (2 * below + 1)
        code = _codes(position, dither.fraction(ops.phase(dither.BLOCK_STREAM)))
        return self._stored(torch.where(value < 0, -code, code), value, peak)


@dataclass(frozen=True, kw_only=True)
class Ratio8(Mean8):
    """A mean over its divisor as stored, in even steps up to the block's peak. -128 is NaN.

    The ratio has almost no dynamic range, so an element with a tiny divisor takes no noise from
    larger neighbours. It is of stored values, so editing either scale leaves the other moment alone.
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
        ratio = self._narrowed(value) / self.over.divisor(tensors)
        peak = self._peak(finite_size(ratio), ops)
        fraction = dither.fraction(ops.phase(dither.BLOCK_STREAM))
        code = _codes(ratio * (_LARGEST_CODE / peak), fraction - _NAN) + _NAN
        return self._stored(code, ratio, peak)
