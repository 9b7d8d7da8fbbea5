"""Any tensor as a list of blocks: the size of each, and the contents of a few."""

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
from .spread import INTEGERS

Integers = NDArray[np.int64]


class Grid(NamedTuple):
    """How this rank's part of a tensor is cut: as 8-bit formats cut it, or else as one row."""

    rows: int
    length: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Grid":
        shape = shards.local(tensor).shape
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
        rows, places = np.divmod(chosen[:, None], blocks.per_row(self.length))
        offsets = np.arange(BLOCK) % self.lengths(chosen[:, None])
        return torch.from_numpy(rows * self.length + places * BLOCK + offsets)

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

    def sizes(self, moment: Stored) -> Tensor:
        """The largest size in each block of a live moment, without decoding the rest. If it is
        stored relative to another, an upper bound. A mean of squares gives its root.
        """
        fmt, tensors = moment.format, {}
        for key, spec in fmt.reads.items():
            tensor = moment.tensors[key]
            if spec.extent is Extent.ELEMENT:
                tensors[key] = self.extremes(tensor, signed=not fmt.buffer.squared).cpu()
            else:
                tensors[key] = shards.local(tensor).flatten().cpu()
        scale = moment.tensors[fmt.scale_key].cpu()
        sizes = fmt.read(tensors).float().abs() * fmt.unit(scale)
        return sizes.sqrt() if fmt.buffer.squared and not fmt.root else sizes

    def decode(self, moment: Stored, chosen: Integers) -> Tensor:
        """Some blocks of a live moment, in fp32 on the host."""
        fmt, elements = moment.format, self.elements(chosen)
        tensors = {fmt.scale_key: moment.tensors[fmt.scale_key].cpu()}
        for key, spec in fmt.reads.items():
            index = elements if spec.extent is Extent.ELEMENT else torch.from_numpy(chosen[:, None])
            tensors[key] = take(moment.tensors[key], index)
        return fmt.decode(tensors, torch.float32)


def take(tensor: Tensor, index: Tensor) -> Tensor:
    """Some elements of this rank's part, on the host."""
    part = shards.local(tensor).detach()
    return part.take(index.to(part.device)).cpu()
