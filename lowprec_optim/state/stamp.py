"""A record, kept in the state as one integer, of what the state held when it was made.

Distributed checkpointing fills tensors that the new optimizer made: it casts what has another
dtype, and may leave what the checkpoint lacks. The stamp is loaded too, and shows both. A stamp
of 0 shows that someone zeroed the state.
"""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats.base import FLOATS
from ..rules.base import Algorithm
from .entry import Entry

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
    variance: bool = False
    """A mean of squares is held as the variance."""

    @staticmethod
    def digest(algorithm: Algorithm, entry: Entry) -> int:
        keys = sorted(key for moment in entry.moments.values() for key in moment.format.tensors)
        low = entry.low and entry.low.dtype.itemsize
        return zlib.crc32(repr((algorithm.name, keys, low)).encode()) >> 8

    @classmethod
    def of(cls, entry: Entry, algorithm: Algorithm, dtype: torch.dtype) -> Tensor:
        """An entry's stamp, as it is kept."""
        # 28 bits: XLA devices may narrow an int64 that is moved to them.
        number = bool(entry.current_share()) << 24 | cls.digest(algorithm, entry)
        number = number << 3 | list(FLOATS).index(dtype) << 1 | entry.template
        return torch.tensor(number, dtype=torch.int64, device="cpu")

    @classmethod
    def unpack(cls, number: int) -> "Stamp":
        dtype, template = list(FLOATS)[number >> 1 & 3], bool(number & TEMPLATE_BIT)
        return cls(number >> 3 & 2**24 - 1, dtype, template, bool(number >> 27))
