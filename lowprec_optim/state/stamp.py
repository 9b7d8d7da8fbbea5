"""A record, kept in the state as one integer, of what the state held when it was made.

Distributed checkpointing fills tensors that the new optimizer made: it casts what has another
dtype, and may leave what the checkpoint lacks. The stamp is loaded too, and shows both.
"""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ..formats.base import FLOATS, Format
from ..rules.base import Algorithm

STAMP = "_stamp"
TEMPLATE_BIT = 1


class Stamp(NamedTuple):
    contents: int
    """A hash of the algorithm and of the keys of its tensors."""
    dtype: torch.dtype
    """The dtype of the moments that are stored as floats."""
    template: bool
    """The only step so far had a learning rate of 0, like the one by which distributed
    checkpointing makes the state that it then fills."""

    @staticmethod
    def digest(algorithm: Algorithm, formats: Iterable[Format], low: torch.dtype | None) -> int:
        keys = sorted(key for fmt in formats for key in fmt.tensors)
        return zlib.crc32(repr((algorithm.name, keys, low and low.itemsize)).encode()) >> 8

    def pack(self) -> int:
        # 27 bits: XLA devices may narrow an int64 that is moved to them.
        return self.contents << 3 | list(FLOATS).index(self.dtype) << 1 | self.template

    @classmethod
    def unpack(cls, number: int) -> "Stamp":
        return cls(number >> 3, list(FLOATS)[number >> 1 & 3], bool(number & TEMPLATE_BIT))
