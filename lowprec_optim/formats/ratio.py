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
from .blockwise import Blockwise
from .divisor import Divisor


@dataclass(frozen=True, kw_only=True)
class Ratio(Blockwise):
    over: Divisor

    units: ClassVar[int]
    """The block's peak ratio, in units of the grid's longest step."""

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
        # The factor is a little too small, so that no rounding can carry the peak past its code.
        return ratio * (self.units * (1 - 2.0**-23) / peak)

    def cut_outliers(self, value: Tensor, tensors: Tensors, limit: float) -> Tensor:
        """An edit that makes one divisor tiny gives its mean a huge ratio, beside which all the
        other ratios of the block would round to zero. So the ratios above `limit` are cut to the
        largest of the others, in those blocks where that loses less of the means than it saves.
        """
        size, root = finite_size(value).float(), self.over.read(tensors)
        ratio = torch.where(size > 0, size / root, 0.0).nan_to_num(0.0, math.inf)
        # Rounding may have lowered the root by up to a step.
        if not (outlying := ratio > limit * self.over.spacing(tensors).exp()).any():
            return value
        peak = ratio.amax(dim=1, keepdim=True)
        others = torch.where(outlying, 0.0, ratio).amax(dim=1, keepdim=True)
        relative = size / size.amax(dim=1, keepdim=True)

        def loss(lost: Tensor) -> Tensor:
            """The squared error of each block, from the fraction of each mean that is lost."""
            return (relative * lost.nan_to_num(0.0).clamp(max=1)).square().sum(dim=1, keepdim=True)

        def rounded_away(peak: Tensor) -> Tensor:
            return peak / (math.sqrt(12) * self.units * ratio)

        pays = loss(torch.where(outlying, 1.0, rounded_away(others))) < loss(rounded_away(peak))
        if (cut := pays & outlying).any():
            warnings.warn(
                f"Some elements of {self.buffer.name} are larger than any gradients could make "
                f"them beside their {self.over.buffer.name}. {self.name} cannot hold both them and "
                "their neighbours, so they are cut. A 16-bit moment_dtype would keep them.",
                stacklevel=2,
            )
        return torch.where(cut, value * (others / ratio), value)
