"""One integer in each state that says what the state held when it was made.

Distributed checkpointing loads into tensors that the new optimizer has made. It casts a tensor of
another dtype, and may skip one that the checkpoint lacks. The stamp is loaded too, and so reveals
both. A stamp of 0 shows that someone has zeroed the state.
"""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats.base import FLOATS
from ..formats.layout import Layout
from ..rules.base import Algorithm

TEMPLATE_BIT = 1


class Stamp(NamedTuple):
    contents: int
    """A hash of the algorithm and of the keys of its tensors."""
    dtype: torch.dtype
    """The dtype of the moments that are stored as floats."""
    is_template: bool
    """Whether the only step so far had a learning rate of 0. Distributed checkpointing takes such
    a step to create the state that it then loads into."""
    variance: bool = False
    """Whether a mean of squares is stored as the variance."""

    @staticmethod
    def digest(algorithm: Algorithm, layout: Layout) -> int:
        keys = sorted(key for fmt in layout.formats for key in fmt.tensors)
        low = layout.low and layout.low.itemsize
        return zlib.crc32(repr((algorithm.name, keys, low)).encode()) >> 8

    def pack(self) -> Tensor:
        # It has 28 bits, because XLA devices may narrow an int64 that is moved to them.
        number = self.variance << 24 | self.contents
        number = number << 3 | list(FLOATS).index(self.dtype) << 1 | self.is_template
        return torch.tensor(number, dtype=torch.int64, device="cpu")

    @classmethod
    def unpack(cls, number: int) -> "Stamp":
        dtype, is_template = list(FLOATS)[number >> 1 & 3], bool(number & TEMPLATE_BIT)
        return cls(number >> 3 & 2**24 - 1, dtype, is_template, bool(number >> 27))
