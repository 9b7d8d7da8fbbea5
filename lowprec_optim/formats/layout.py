"""The formats of all of one parameter's moments."""

from dataclasses import dataclass
from functools import cache, cached_property

import torch

from ..rules.base import Role
from .base import Extent, Format, Spec
from .scaled16 import Scaled16

LOW = "weight_low"


@cache
def of(formats: tuple[Format, ...], low: torch.dtype | None) -> "Layout":
    return Layout(formats, low)


@dataclass(frozen=True, eq=False)
class Layout:
    """Made by `of`, so that equal ones are one object and quick to compare."""

    formats: tuple[Format, ...]
    low: torch.dtype | None
    """The dtype of the extra weight bits, if there are any."""

    @cached_property
    def elementwise(self) -> "Layout":
        """Without the moments that only a whole-tensor stage uses."""
        return of(tuple(f for f in self.formats if f.buffer.role is not Role.FACTOR), self.low)

    @cached_property
    def without_low(self) -> "Layout":
        return of(self.formats, None)

    @cached_property
    def in_order(self) -> tuple[Format, ...]:
        """Each format after those that it needs."""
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
