"""What every format has in common.

A moment's *value* is the moment, or its root in a format that keeps roots. A buffer holds values
times a factor, such that `moment = stored / scale`, or `stored**2 / scale` for a root.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from ..rules.base import Buffer, Role
from . import blocks

HALVES = (torch.float16, torch.bfloat16)
FLOATS = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
GRAD = "grad"

Tensors = Mapping[str, Tensor]
"""Tensors under their keys in a parameter's state. In a step, `GRAD` is among them."""


def compute_dtype(weight_dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if weight_dtype == torch.float64 else torch.float32


class Extent(Enum):
    """Whether a tensor has one number for each element, for each block, or for the whole."""

    ELEMENT = auto()
    BLOCK = auto()
    TENSOR = auto()


class Spec(NamedTuple):
    dtype: torch.dtype
    extent: Extent = Extent.ELEMENT

    def shape(self, elements: Sequence[int]) -> tuple[int, ...]:
        """The tensor's shape, given the moment's."""
        if self.extent is Extent.BLOCK:
            return blocks.shape_of(elements)
        return tuple(elements) if self.extent is Extent.ELEMENT else ()


class Range(NamedTuple):
    """The stored sizes that a format can hold."""

    floor: float
    normal: float
    """The smallest size that has full precision."""
    limit: float

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Range":
        info = torch.finfo(dtype)
        return cls(info.smallest_normal * info.eps, info.smallest_normal, info.max)

    @property
    def short(self) -> bool:
        """Whether the range is so short that one tensor's moments may well exceed it."""
        return self.limit / self.floor < 2.0**64


class Ops(Protocol):
    """What encoding needs from a backend."""

    def phase(self, stream: int) -> Tensor:
        """Each element's dither."""

    def block_max(self, sizes: Tensor) -> Tensor:
        """The largest of each block's fp32 sizes, which are finite and have no sign."""

    def block_min(self, sizes: Tensor) -> Tensor:
        """The smallest of each block's sizes, which may also be inf."""

    def shift(self, fmt: "Format", value: Tensor) -> Tensor:
        """The exponent of the factor to store values with, which follows their finite peak."""


@dataclass(frozen=True)
class Format(ABC):
    """How one moment of one parameter is stored.

    Two moments can share a tensor. The later one then `needs` the earlier, lists the shared key in
    its own `tensors`, and its `encode` adds its bits to what the earlier one has written.
    """

    buffer: Buffer
    dtype: torch.dtype
    root: bool = False

    shows_scale: ClassVar[bool] = True
    """Whether the state dict has a `SCALE_VALUE` for the moment."""
    blocked: ClassVar[bool] = False
    """Whether the format has blocks, which put all of a parameter's state in row-major order."""
    file_version: ClassVar[int] = 1
    """The first version of our files that can hold it."""

    @cached_property
    def key(self) -> str:
        """The key of the tensor that has a number for each element."""
        return f"{self.buffer.name}_root" if self.root else self.buffer.key

    @cached_property
    def scale_key(self) -> str:
        return f"{self.buffer.name}_scale"

    @cached_property
    def unrounded_key(self) -> str:
        """In a step, the key under which other formats find the new values before rounding."""
        return f"unrounded {self.buffer.name}"

    @cached_property
    def tensors(self) -> dict[str, Spec]:
        """The tensors that `encode` writes, apart from the scale."""
        return {self.key: Spec(self.dtype)}

    @property
    def needs(self) -> tuple["Format", ...]:
        """The moments that it is stored relative to. They are encoded before it."""
        return ()

    @cached_property
    def reads(self) -> dict[str, Spec]:
        """The tensors that `read` takes: this format's, and those of the formats that it needs."""
        return {key: spec for fmt in (self, *self.needs) for key, spec in fmt.tensors.items()}

    @property
    def name(self) -> str:
        return FLOATS[self.dtype]

    @property
    def range(self) -> Range:
        return Range.of(self.dtype)

    @property
    def resolution(self) -> float:
        """The relative spacing of stored values, or 0 if they are kept as computed."""
        return 0.0

    def spacing(self, tensors: Tensors) -> Tensor | None:
        """The relative spacing of stored values in each block, if the block's range decides it."""
        return None

    def nbytes(self, shape: Sequence[int]) -> int:
        """The memory that a moment takes. Formats that share a tensor each count their part."""
        return sum(math.prod(s.shape(shape)) * s.dtype.itemsize for s in self.tensors.values())

    def block_bounds(self, tensors: Tensors, extremes: Callable[[Tensor, bool], Tensor]) -> Tensor:
        """An upper bound on the stored sizes in each block, found without decoding every element.

        `extremes(tensor, signed)` gives the element of each block that is furthest from zero. That
        is enough where a larger code stands for a larger value.
        """
        signed = not self.buffer.squared
        per_block = {
            key: extremes(tensors[key], signed)
            if spec.extent is Extent.ELEMENT
            else tensors[key].flatten().cpu()
            for key, spec in self.reads.items()
        }
        return self.read(per_block).float().abs()

    def narrows(self, saved: torch.dtype) -> bool:
        """Whether a buffer that was saved in a dtype lost something by being cast to this one."""
        chosen = self.buffer.role in (Role.MEAN, Role.DIVISOR)
        return chosen and self.dtype != saved and self.dtype.itemsize <= saved.itemsize

    def is_plain(self, dtype: torch.dtype) -> bool:
        """Whether, at a scale of 1, the stored tensor already is the moment in this dtype."""
        return not self.shows_scale and not self.root and self.dtype == dtype

    def damage(self, tensors: Tensors) -> str | None:
        """If some block numbers cannot have come from `encode`, their key."""
        return None

    def read(self, tensors: Tensors) -> Tensor:
        """The stored values, as floats."""
        return tensors[self.key]

    def cut_outliers(self, value: Tensor, tensors: Tensors, limit: float) -> Tensor:
        """New values outside a step, without any that would ruin their neighbours when stored.

        `limit` is the largest ratio of a mean to its divisor's root that gradients can give.
        """
        return value

    def unit(self, scale: Tensor) -> Tensor:
        """The value of a stored 1. A scale <= 0 means unscaled."""
        scale = torch.where(scale > 0, scale, 1.0)
        return 1.0 / (scale.sqrt() if self.root else scale)

    def to_value(self, moment: Tensor) -> Tensor:
        return moment.sqrt() if self.root else moment

    def to_moment(self, value: Tensor) -> Tensor:
        return value * value if self.root else value

    def in_fp32(self, value: Tensor, floor: float, limit: float) -> Tensor:
        """fp64 values in fp32, where the finite ones stay within `limit`, and a positive mean of
        squares is at least `floor`. fp32 values pass as they are.
        """
        if value.dtype != torch.float64:
            return value
        inside = value.clamp(-limit, limit)
        if self.buffer.squared:
            inside = torch.where(value > 0, inside.clamp(min=floor), inside)
        return torch.where(value.abs() < math.inf, inside, value).to(torch.float32)

    def decode(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        unit = self.unit(tensors[self.scale_key].to(dtype))
        return self.to_moment(self.read(tensors).to(dtype) * unit)

    @abstractmethod
    def encode(self, value: Tensor, tensors: Tensors, ops: Ops) -> dict[str, Tensor]:
        """New contents for its own tensors, and its scale unless that is 1.

        `tensors` has the new contents of what it `needs` and, in a step, the old ones of its own.
        """
