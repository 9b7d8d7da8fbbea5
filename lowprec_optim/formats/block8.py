"""Eight bits for each element of a moment."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..hints import usually
from ..rules.base import Buffer
from .base import Format, Ops, Tensors
from .bits import INFINITY, from_bits
from .blockwise import SHORT_OF_ONE, Blockwise, fit_for_blocks, lifted_dither
from .divisor import Divisor
from .ratio import Ratio

LIFT = 256
_INFINITE, _LARGEST_CODE, _NAN = 254, 127, -128


def dithered(position: Tensor, ops: Ops) -> Tensor:
    """A position among the codes, plus `LIFT` and the dither. The lift drops out of 8 bits."""
    return position + lifted_dither(ops, LIFT)


def among_squares(value: Tensor, factor: Tensor) -> Tensor:
    """The position of `value * factor` on the grid `sign * code**2`.

    It is linear between two squares, since dithering the root would make every value too large.
    """
    square = value.abs() * factor
    below = square.sqrt().to(torch.int32).to(torch.float32)
    position = below + (square - below * below) / (2 * below + 1)
    return torch.where(value < 0, -position, position)


class Block8(Blockwise):
    name = "int8"
    bits = 8
    file_version = 2


class Divisor8(Block8, Divisor):
    """Codes 1 to 253 are the grid. 254 is inf, and 255 is NaN."""

    infinite, steps, idle_range = _INFINITE, 252, 2.0**12

    def code(self, tensors: Tensors) -> Tensor:
        return tensors[self.key].to(torch.int32)

    def read(self, tensors: Tensors) -> Tensor:
        code, finite = self.code(tensors), self._finite_bits(tensors)
        # The bits after inf's are a NaN's.
        return from_bits(
            torch.where(usually(code < _INFINITE), finite, code + (INFINITY - _INFINITE))
        )


class _Signed8(Block8):
    """Codes from -127 to 127, whose ends stand for the block's peak. -128 is NaN."""

    def _stored(self, value: Tensor, position: Tensor, peak: Tensor, ops: Ops) -> dict[str, Tensor]:
        code = torch.where(usually(value.abs() < math.inf), dithered(position, ops), LIFT + _NAN)
        return {
            self.key: code.to(torch.int32).to(self.dtype),
            self.number_keys[0]: peak.clamp(max=self.range.limit),
        }

    def _code(self, tensors: Tensors) -> Tensor:
        code = tensors[self.key].to(torch.int32)
        return torch.where(usually(code > _NAN), code.to(torch.float32), math.nan)


class Mean8(_Signed8):
    """A mean with no divisor: `sign * code**2`, up to the block's peak.

    The squares put more of the grid near zero, where most elements are.
    """

    def read(self, tensors: Tensors) -> Tensor:
        code = self._code(tensors)
        return code * code.abs() * (tensors[self.number_keys[0]] * _LARGEST_CODE**-2)

    def encode(self, value: Tensor, tensors: Tensors, ops: Ops) -> dict[str, Tensor]:
        value = self._in_fp32(value)
        peak = self._peak(value, ops)
        position = among_squares(value, _LARGEST_CODE**2 * SHORT_OF_ONE / peak)
        return self._stored(value, position, peak, ops)


class Ratio8(_Signed8, Ratio):
    """A ratio in even steps."""

    units = _LARGEST_CODE

    def read(self, tensors: Tensors) -> Tensor:
        return self._mean(self._code(tensors), tensors)

    def encode(self, value: Tensor, tensors: Tensors, ops: Ops) -> dict[str, Tensor]:
        ratio = self._in_fp32(value) / self.over.divisor(tensors)
        peak = self._peak(ratio, ops)
        return self._stored(ratio, self._units(ratio, peak), peak, ops)


def format_of(buffer: Buffer, buffers: Sequence[Buffer]) -> Format:
    if buffer.squared:
        return Divisor8(buffer, torch.uint8, root=True)
    if (divisor := buffer.divided_by) is None or divisor not in fit_for_blocks(buffers):
        return Mean8(buffer, torch.int8)
    return Ratio8(buffer, torch.int8, over=Divisor8(divisor, torch.uint8, root=True))
