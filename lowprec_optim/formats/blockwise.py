"""What the formats have in common in which each block of 128 fits a grid to its own values.

A block needs no scale for the tensor, so that stays 1. If it is edited, the next step decodes with
it and so folds it into the blocks. docs/numerics.md has the reasons for each grid.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from ..hints import usually
from ..rules.base import Buffer, Role
from . import dither
from .base import Extent, Format, Ops, Range, Spec, Tensors
from .bits import finite_size, from_bits, shift_right

SHORT_OF_ONE = 1 - 2.0**-21
"""A factor for positions, so that no rounding can carry a block's peak past the last code. It
allows for a GPU's quotients, which are up to two last places off.
"""


def lifted_dither(ops: Ops, lift: int) -> Tensor:
    """Each element's dither, as a number between `lift` and `lift + 1`.

    Add a position among the codes and drop the fraction, and the position is rounded up with the
    chance of what lay past its point. The lift is a power of two that makes every such sum
    positive. The dither fills all the bits that the sum has after its point, so it adds no bias.
    """
    exponent = lift.bit_length() - 1
    count = 23 - exponent
    noise = shift_right(ops.phase(dither.BLOCK_STREAM), 32 - count) & (2**count - 1)
    return from_bits(noise + ((127 + exponent) << 23))


def fit_for_blocks(buffers: Sequence[Buffer]) -> list[Buffer]:
    return [b for b in buffers if b.role is not Role.FACTOR and not b.needs_16_bits]


class Blockwise(Format):
    """An integer code for each element, and some fp32 numbers for each block."""

    blocked = True
    bits: ClassVar[int]
    """The width of a code."""
    code_shift: ClassVar[int] = 0
    """The position of the code's lowest bit in its byte. A code of 0 stands for zero."""

    @property
    def lift(self) -> int:
        """The lift of the dither. It drops out when a code is cut to its width."""
        return 1 << self.bits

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
        return 2.0 ** (2 - self.bits)

    def narrows(self, saved: torch.dtype) -> bool:
        return False  # Codes that were cast are not taken for this format at all.

    def damage(self, tensors: Tensors) -> str | None:
        for key in self.number_keys:
            if not ((tensors[key] >= 0) & (tensors[key] <= self.range.limit)).all():
                return key
        return None

    def unit(self, scale: Tensor) -> Tensor:
        return torch.where(usually(scale == 1), 1.0, super().unit(scale))

    def _in_fp32(self, value: Tensor) -> Tensor:
        return self.in_fp32(value, self.range.floor, self.range.limit)

    def _peak(self, value: Tensor, ops: Ops) -> Tensor:
        """The largest finite size in each block, as a number that can be divided by."""
        return ops.block_max(finite_size(value)).clamp(min=self.range.floor)
