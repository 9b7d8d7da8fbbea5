"""Cutting any tensor into blocks, to bound each block's values or to decode a few blocks."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..formats import blocks
from ..formats.base import Extent
from ..formats.blocks import BLOCK
from ..formats.stored import Stored
from ..tensors import shards, xla
from ..tensors.complex_views import as_real
from ..tensors.memory import INTEGERS

Integers = NDArray[np.int64]

_AT_FIRST, _AT_MOST = 32, 2048
"""The number of blocks to decode at once, in the search for the largest element."""


class Grid(NamedTuple):
    """How this rank's part of a tensor is cut: as block formats cut it, or else as one row."""

    rows: int
    length: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Grid":
        shape = shards.local(tensor := as_real(tensor)).shape
        if blocks.obstacle(tensor.shape, tensor):
            return cls(1, math.prod(shape))
        return cls(*blocks.rows(shape))

    @property
    def blocks(self) -> int:
        return self.rows * blocks.per_row(self.length)

    def lengths(self, chosen: Integers) -> Integers:
        """The number of elements in some blocks."""
        return np.minimum(self.length - chosen % blocks.per_row(self.length) * BLOCK, BLOCK)

    def elements(self, chosen: Integers) -> Tensor:
        """Row-major indices, as [block, 128]. A short block repeats, which changes no extreme."""
        rows, columns = np.divmod(chosen[:, None], blocks.per_row(self.length))
        offsets = np.arange(BLOCK) % self.lengths(chosen[:, None])
        return torch.from_numpy(rows * self.length + columns * BLOCK + offsets)

    def extremes(self, tensor: Tensor, signed: bool = True) -> Tensor:
        """The element of each block that is furthest from zero."""
        matrix = xla.copyable(shards.local(tensor).detach()).reshape(self)
        cut, dtype = self.length // BLOCK * BLOCK, matrix.dtype
        if dtype.is_floating_point and not signed:  # These sort as their bits do, which is faster.
            matrix = matrix.view(INTEGERS[dtype.itemsize])
        parts = [matrix[:, :cut].unflatten(1, (cut // BLOCK, BLOCK))]
        parts += [matrix[:, None, cut:]] * (cut < self.length)
        most = torch.cat([part.amax(dim=2) for part in parts], dim=1).flatten()
        if not signed:
            return most.view(dtype)
        least = torch.cat([part.amin(dim=2) for part in parts], dim=1).flatten()
        return torch.where(most.float() < -least.float(), least, most)

    def bounds(self, moment: Stored) -> Tensor:
        """An upper bound on the stored sizes in each block."""

        def extremes(tensor: Tensor, signed: bool) -> Tensor:
            return self.extremes(tensor, signed).cpu()

        return moment.format.block_bounds(moment.each(shards.local).tensors, extremes)

    def gather(self, moment: Stored, chosen: Integers) -> dict[str, Tensor]:
        """What the format reads, for some blocks."""
        indices = {
            Extent.ELEMENT: self.elements(chosen),
            Extent.BLOCK: torch.from_numpy(chosen[:, None]),
        }
        specs = moment.format.reads.items()
        return {key: take(moment.tensors[key], indices[spec.extent]) for key, spec in specs}

    def sizes(self, moment: Stored) -> Tensor:
        """Roughly how large each block is, to compare with the others. For squares, their root."""
        fmt, sizes = moment.format, self.bounds(moment)
        return sizes.sqrt() if fmt.buffer.squared and not fmt.root else sizes

    def absmax(self, moment: Stored, bounds: Tensor | None = None) -> float:
        """The largest stored size; inf if any element is inf or NaN. Few blocks are decoded."""
        bounds = self.bounds(moment) if bounds is None else bounds
        limits, absmax, count = bounds.nan_to_num(math.inf, math.inf).numpy(), 0.0, _AT_FIRST
        while len(left := np.flatnonzero(limits > absmax)):
            chosen = left[np.argpartition(-limits[left], min(len(left), count) - 1)[:count]]
            values = moment.format.read(self.gather(moment, chosen)).abs()
            absmax = max(absmax, float(values.nan_to_num(math.inf, math.inf).max()))
            limits[chosen], count = 0, min(4 * count, _AT_MOST)
        return absmax

    def decode(self, moment: Stored, chosen: Integers) -> Tensor:
        """Some blocks of a live moment, in fp32 on the host."""
        key = moment.format.scale_key
        tensors = self.gather(moment, chosen) | {key: moment.tensors[key].cpu()}
        return moment.format.decode(tensors, torch.float32)


def take(tensor: Tensor, index: Tensor) -> Tensor:
    """Some elements of this rank's part, on the host."""
    part = as_real(shards.local(tensor).detach())
    return part.take(index.to(part.device)).cpu()
