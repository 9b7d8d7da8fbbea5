"""A mean, stored as its ratio to the root that divides it.

The ratio is nearly the update itself, and has almost no dynamic range. So an element with a tiny
divisor takes no noise from larger neighbours. It is a ratio of stored values, so editing one scale
leaves the other moment alone.
"""

import math
import warnings
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .base import Format, Tensors
from .bits import finite_size
from .blocks import BLOCK
from .blockwise import SHORT_OF_ONE, Blockwise
from .divisor import Divisor


@dataclass(frozen=True, kw_only=True)
class Ratio(Blockwise):
    over: Divisor

    units: ClassVar[int]
    """The number of units that the block's peak ratio has."""

    @property
    def needs(self) -> tuple[Format, ...]:
        return (self.over,)

    @property
    def number_keys(self) -> tuple[str, ...]:
        return (f"{self.buffer.name}_block_ratio",)

    def _mean(self, units: Tensor, tensors: Tensors) -> Tensor:
        """The mean whose ratio is some number of units."""
        unit = tensors[self.number_keys[0]] * (1 / self.units)
        return units * unit * self.over.divisor(tensors)

    def _units(self, ratio: Tensor, peak: Tensor) -> Tensor:
        return ratio * (self.units * SHORT_OF_ONE / peak)

    def cut_outliers(self, value: Tensor, tensors: Tensors, limit: float) -> Tensor:
        """An edit that makes one divisor tiny gives its mean a huge ratio, beside which the other
        ratios of the block would round to zero. Such a ratio is cut to the largest of the others.
        """
        root = self.over.divisor(tensors)
        ratio = finite_size(value) / root
        # Rounding may have lowered the root by up to a step of its grid.
        impossible = ratio > limit * self.over.spacing(tensors).exp()
        if not impossible.any():
            return value
        # An edit of all divisors alike raises all ratios alike, which the block can hold.
        ordinary = ~impossible & (ratio > 0)
        typical = torch.where(ordinary, root, math.nan).nanmedian(dim=1, keepdim=True).values
        enough = ordinary.sum(dim=1, keepdim=True) >= BLOCK // 8
        outlying = impossible & enough & (root < typical / 8)
        others = torch.where(outlying, 0.0, ratio).amax(dim=1, keepdim=True)
        if (cut := outlying & (ratio > 2 * others)).any():
            warnings.warn(
                f"Some elements of {self.buffer.name} are larger than any gradients could make "
                f"them beside their {self.over.buffer.name}. {self.name} cannot hold both them and "
                "their neighbours, so they are cut. A 16-bit moment_dtype would keep them.",
                stacklevel=2,
            )
        return torch.where(cut, value.sign() * others * root, value)
