"""Working through a parameter's tensors with torch operations, a piece at a time."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensors import pieces
from ..torch_private import without_autocast
from . import blocks
from .base import Extent, Spec, Tensors
from .blocks import BLOCK


class Piece(NamedTuple):
    start: int
    """The dither's index of its first element."""
    views: Tensors
    specs: Mapping[str, Spec]
    blocked: bool = False

    def load(self) -> dict[str, Tensor]:
        """With blocks, elements come as [block, 128] and the blocks' numbers as [block, 1]."""
        return {key: self.loaded(key) for key in self.views}

    def loaded(self, key: str) -> Tensor:
        view, extent = self.views[key], self.specs[key].extent
        if not self.blocked or extent is Extent.TENSOR:
            return view
        if extent is Extent.BLOCK:
            return view.reshape(-1, 1)
        view = view.flatten(1)
        # A short block is filled with copies of its last element, which change no extreme.
        if missing := -view.shape[1] % BLOCK:
            with without_autocast():  # It would refuse to join tensors of the other 16-bit dtype.
                view = torch.cat([view, view[:, -1:].expand(-1, missing)], dim=1)
        return view.reshape(-1, BLOCK)

    def shaped(self, key: str, result: Tensor) -> Tensor:
        """A result in the shape of a view."""
        view, extent = self.views[key], self.specs[key].extent
        if self.blocked and extent is Extent.ELEMENT:
            result = result.reshape(len(view), -1)[:, : view.numel() // len(view)]
        return result.reshape(view.shape) if self.blocked else result


class BlockOps:
    """The reductions of `Ops`, on loaded pieces."""

    def block_max(self, sizes: Tensor) -> Tensor:
        return sizes.amax(dim=1, keepdim=True)

    def block_min(self, sizes: Tensor) -> Tensor:
        return sizes.amin(dim=1, keepdim=True)


def split(tensors: Tensors, specs: Mapping[str, Spec]) -> Iterator[Piece]:
    """The pieces of those tensors that have specs. An empty tensor has none."""
    elements, numbers, scalars = (
        {key: tensors[key] for key, spec in specs.items() if spec.extent is extent}
        for extent in (Extent.ELEMENT, Extent.BLOCK, Extent.TENSOR)
    )
    first = next(iter(elements.values()))
    if not numbers:
        for start, parts in pieces.split(*elements.values()):
            yield Piece(start, scalars | dict(zip(elements, parts, strict=True)), specs)
        return
    if not first.numel():
        return
    (count, length), limit = blocks.rows(first.shape), pieces.limit(first)
    numbers = {key: tensor.view(count, -1) for key, tensor in numbers.items()}
    per_row = width = blocks.per_row(length)
    if first.ndim <= 2 or all(tensor.is_contiguous() for tensor in elements.values()):
        elements = {key: tensor.view(count, length) for key, tensor in elements.items()}
        width = min(per_row, blocks.per_row(limit))
    height = max(1, limit // length)
    for row in range(0, count, height):
        for block in range(0, per_row, width):
            rows, columns = slice(row, row + height), slice(block * BLOCK, (block + width) * BLOCK)
            views = {key: tensor[rows, columns] for key, tensor in elements.items()}
            views |= {key: tensor[rows, block : block + width] for key, tensor in numbers.items()}
            yield Piece((row * per_row + block) * BLOCK, scalars | views, specs, blocked=True)
