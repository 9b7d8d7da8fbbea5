"""The root of a mean of squares, in even steps of its bits from a block's least to its largest.

A positive fp32 read as an integer is nearly its logarithm, so this is a logarithmic grid. Code 0
is zero, and code 1 is the grid's lower end.

An element is *idle* in a step where its gradient is zero. A dead unit would decay without end, and
stretch the grid for all its neighbours, so an idle root falls no further than its block's *floor*.
The floor lies `idle_range` below the least root that has had a gradient, however small that was, so
it is negligible when such a gradient comes again.
"""

import math
from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from ..hints import usually
from .base import GRAD, Ops, Range, Tensors
from .bits import from_bits, shift_right, to_bits
from .blockwise import Blockwise, lifted_dither

_OCTAVE = 2**23
"""The difference between the bits of an fp32 value and those of its double."""


def _active(tensors: Tensors) -> Tensor:
    return tensors[GRAD].to(torch.float32) != 0


def _with_floor(least: Tensor, floor: Tensor) -> Tensor:
    """`least`, lowered by up to 255 last places so that its last byte is the exponent of `floor`.

    A block has no other place to remember its floor. Decoding takes the number as it is.
    """
    exponent = shift_right(to_bits(floor), 23)
    return from_bits(((to_bits(least) - exponent) & -256) + exponent)


def _floor_in(least: Tensor) -> Tensor:
    """The floor that `_with_floor` left in a number, which it may have lowered to just below it.

    After a conversion the byte is arbitrary. A floor that is too high to be true counts as none,
    and any other is corrected within a step.
    """
    floor = from_bits((to_bits(least) & 255) * _OCTAVE)
    return torch.where(floor < 1.001 * least, floor, 0.0)


class Divisor(Blockwise):
    infinite: ClassVar[int]
    """The value of the byte that stands for inf. The next value stands for NaN."""
    steps: ClassVar[int]
    """The number of steps from the grid's lower end to its upper end."""
    idle_range: ClassVar[float]
    """The factor by which the floor lies below the least root that has had a gradient."""

    @abstractmethod
    def code(self, tensors: Tensors) -> Tensor:
        """Each element's code, as int32. For inf and NaN it is any code near the grid."""

    def _dithered(self, position: Tensor, numbers: Tensors, ops: Ops) -> Tensor:
        return position + lifted_dither(ops, self.lift)

    @property
    def number_keys(self) -> tuple[str, ...]:
        return f"{self.buffer.name}_block_min", f"{self.buffer.name}_block_step"

    @property
    def range(self) -> Range:
        return Range(2.0**-75, 2.0**-75, (1 - 2.0**-12) * 2.0**64)

    def _origin(self, least: Tensor, stride: Tensor) -> Tensor:
        """The bits that code 0 would have, if it were on the grid."""
        return to_bits(torch.where(usually(least > 0), least, 1.0)) - stride

    def _at(self, code: Tensor | int, tensors: Tensors) -> Tensor:
        least, step = (tensors[key] for key in self.number_keys)
        stride = step.to(torch.int32)
        return from_bits(self._origin(least, stride) + code * stride)

    def top(self, tensors: Tensors) -> Tensor:
        """The upper end of each block's grid."""
        return self._at(self.steps + 1, tensors)

    def spacing(self, tensors: Tensors) -> Tensor:
        return tensors[self.number_keys[1]] * (math.log(2) / _OCTAVE)

    def divisor(self, tensors: Tensors) -> Tensor:
        """The stored roots, with a finite and positive stand-in for zero, inf and NaN."""
        return self._at(self.code(tensors), tensors)

    def _finite_bits(self, tensors: Tensors) -> Tensor:
        """The bits of the stored roots, where those are finite."""
        # A block whose numbers were zeroed, as by a reset of all floats, has no grid.
        positive = usually(tensors[self.number_keys[0]] > 0) & usually(self.code(tensors) > 0)
        return torch.where(positive, to_bits(self.divisor(tensors)), 0)

    def damage(self, tensors: Tensors) -> str | None:
        least, step = (tensors[key] for key in self.number_keys)
        if key := super().damage(tensors):
            return key
        if ((least > 0) & (least < self.range.floor)).any():
            return self.number_keys[0]
        octaves = least.clamp(min=self.range.floor).log2() + step * (self.steps / _OCTAVE)
        return None if ((step == step.floor()) & (octaves < 64.1)).all() else self.number_keys[1]

    def _floor(self, tensors: Tensors) -> Tensor:
        """Each block's floor before a step. It falls with the top, if the whole block is idle."""
        highest = self.top(tensors) * (1 / self.idle_range)
        floor = _floor_in(tensors[self.number_keys[0]]).clamp(max=highest)
        return floor * self.unit(tensors[self.scale_key])

    def unrounded(self, tensors: Tensors) -> Tensor:
        """In a step, the new roots before rounding, with the idle ones held at the floor."""
        root = self._in_fp32(tensors[self.unrounded_key])
        floor = self._floor(tensors)
        return torch.where(usually(root >= floor) | _active(tensors), root, floor)

    def _grid(self, value: Tensor, tensors: Tensors, ops: Ops) -> tuple[Tensor, Tensor]:
        """Each block's numbers. Its ends are not rounded: they would move with the dither, and
        bias it.
        """
        (lowest, _, limit), positive = self.range, usually(value > 0)
        most = ops.block_max(torch.where(usually(value < math.inf), value, 0.0)).clamp(max=limit)
        least = ops.block_min(torch.where(positive, value, math.inf))
        if GRAD in tensors:
            active = ops.block_min(torch.where(positive & _active(tensors), value, math.inf))
            # The floor rises with the least of all roots, and falls with the least active one.
            floor = self._floor(tensors).clamp(min=least * (1 / self.idle_range))
            floor = floor.clamp(max=active * (1 / self.idle_range))
            least = _with_floor(least.clamp(min=floor), floor)
        least, used = least.clamp(min=lowest).clamp(max=most), usually(most >= lowest)
        span = torch.where(used, to_bits(most) - to_bits(least), 0).to(torch.float32)
        # The step is a little too long, so that the grid surely reaches the largest root.
        stride = (span * ((1 + 2.0**-20) / self.steps)).to(torch.int32) + 1
        return torch.where(used, least, 0.0), stride.to(torch.float32)

    def encode(self, value: Tensor, tensors: Tensors, ops: Ops) -> dict[str, Tensor]:
        value = self._in_fp32(value)
        value = value if GRAD in tensors else value.abs()  # An edit can leave -0.
        least, step = grid = self._grid(value, tensors, ops)
        numbers = dict(zip(self.number_keys, grid, strict=True))
        inside = torch.where(usually(value >= least), value, least)
        inside = torch.where(usually(inside <= self.range.limit), inside, self.range.limit)
        distance = to_bits(inside) - self._origin(least, step.to(torch.int32))
        lifted = self._dithered(distance.to(torch.float32) * (1.0 / step), numbers, ops)
        positive = usually(least > 0) & usually(value > 0)
        code = torch.where(positive, lifted.to(torch.int32) & (self.lift - 1), 0)
        nonfinite = value.isnan().to(torch.int32) + self.infinite
        code = torch.where(usually(value < math.inf), code, nonfinite)
        return {self.key: code.to(self.dtype), **numbers}
