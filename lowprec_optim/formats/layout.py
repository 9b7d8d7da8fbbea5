"""The formats of all of one parameter's moments."""

from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from ..rules.base import Buffer, Role
from .base import Extent, Format, Ops, Spec, Tensors
from .scaled16 import Scaled16

LOW = "weight_low"


@dataclass(frozen=True, eq=False)
class Layout:
    """Made by `Layout.of`, so that equal layouts are one object and quick to compare."""

    formats: tuple[Format, ...]
    low: torch.dtype | None
    """The dtype of the extra weight bits, if there are any."""

    @staticmethod
    @cache
    def of(formats: tuple[Format, ...], low: torch.dtype | None) -> "Layout":
        return Layout(formats, low)

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(fmt.buffer for fmt in self.formats)

    @cached_property
    def elementwise(self) -> "Layout":
        """This layout without the moments that only a whole-tensor stage uses."""
        formats = tuple(fmt for fmt in self.formats if fmt.buffer.role is not Role.FACTOR)
        return Layout.of(formats, self.low)

    @cached_property
    def without_low(self) -> "Layout":
        return Layout.of(self.formats, None)

    @cached_property
    def in_order(self) -> tuple[Format, ...]:
        """The formats in the order of encoding: each comes after those that it needs."""
        return tuple(sorted(self.formats, key=lambda fmt: len(fmt.needs)))

    @cached_property
    def blocked(self) -> bool:
        return any(fmt.blocked for fmt in self.formats)

    @property
    def memory_format(self) -> torch.memory_format:
        """The order of the elements in its tensors: row-major, or else the weight's."""
        return torch.contiguous_format if self.blocked else torch.preserve_format

    @cached_property
    def rescaled(self) -> tuple[Scaled16, ...]:
        """The formats whose scale follows the peak of the whole tensor, over all its shards."""
        return tuple(fmt for fmt in self.formats if isinstance(fmt, Scaled16))

    @cached_property
    def tensors(self) -> dict[str, Spec]:
        specs: dict[str, Spec] = {}
        for fmt in self.formats:
            specs |= fmt.tensors | {fmt.scale_key: Spec(torch.float32, Extent.TENSOR)}
        return specs | ({LOW: Spec(self.low)} if self.low else {})

    @cached_property
    def resolutions(self) -> dict[str, float]:
        return {fmt.buffer.name: fmt.resolution for fmt in self.formats}

    def decode(self, tensors: Tensors, dtype: torch.dtype) -> dict[str, Tensor]:
        """All the moments, by name."""
        return {fmt.buffer.name: fmt.decode(tensors, dtype) for fmt in self.formats}

    def spacings(self, tensors: Tensors) -> dict[str, Tensor]:
        """`Format.spacing` of the moments that have one, by name."""
        found = {fmt.buffer.name: fmt.spacing(tensors) for fmt in self.formats}
        return {name: spacing for name, spacing in found.items() if spacing is not None}

    def encode(self, values: Tensors, tensors: Tensors, ops: Ops) -> dict[str, Tensor]:
        """New contents for the moments' tensors, from each moment's value under its name."""
        results: dict[str, Tensor] = {}
        tensors = {**tensors, **{f.unrounded_key: values[f.buffer.name] for f in self.formats}}
        for fmt in self.in_order:
            results |= fmt.encode(values[fmt.buffer.name], {**tensors, **results}, ops)
        return results
