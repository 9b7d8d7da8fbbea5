"""How the sizes in one buffer are spread, counted in one pass over their bits."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..formats.stored import Stored
from ..tensors.memory import INTEGERS
from ..tensors.xla import on_xla

_KEYS = 2**15


class Spread(NamedTuple):
    """Sizes are in stored units, and every count is exact."""

    total: int
    zeros: int
    floor: int
    """Elements of the smallest size that the dtype has."""
    subnormal: int
    nonfinite: int
    peak: float
    exponents: NDArray[np.int64]
    counts: NDArray[np.int64]
    """The finite, non-zero elements with a size from 2^exponent up to twice that."""

    def below(self, size: float) -> int:
        """The non-zero elements under a size, which is taken as a power of two."""
        return int(self.counts[self.exponents < round(math.log2(size))].sum())


class _Keys(NamedTuple):
    """What the 15 bits after the sign say about an element. In a 16-bit dtype: everything."""

    sizes: NDArray[np.float64]
    """The smallest non-zero size under each key of a finite element."""
    normal: int
    """The first key of a normal element."""
    exponents: NDArray[np.int64]
    starts: NDArray[np.int64]
    """The first key with each of the exponents."""


@cache
def _keys(dtype: torch.dtype) -> _Keys:
    bits = torch.arange(_KEYS, device="cpu") << (8 * dtype.itemsize - 16)
    sizes = bits.clamp(min=1).to(INTEGERS[dtype.itemsize]).view(dtype).double().numpy()
    sizes = sizes[np.isfinite(sizes)]
    exponents, starts = np.unique(np.frexp(sizes)[1].astype(np.int64) - 1, return_index=True)
    return _Keys(
        sizes, int(np.searchsorted(sizes, torch.finfo(dtype).smallest_normal)), exponents, starts
    )


def measure(stored: Stored) -> Spread:
    """The spread of a moment that is not sharded, on any device.

    It is counted by numpy, on one thread: on a machine that is busy training, torch's threads
    spend many times longer waiting for each other.
    """
    if on_xla(stored.elements):
        stored = stored.each(Tensor.cpu)
    dtype = stored.dtype
    keys, integer = _keys(dtype), INTEGERS[dtype.itemsize]
    dropped = 8 * dtype.itemsize - 16
    counts = np.zeros(_KEYS, np.int64)
    zeros, floor, top = 0, 0, 0
    for piece in stored.pieces():
        bits = piece.cpu().view(integer).numpy().ravel() & torch.iinfo(integer).max
        found = np.bincount(bits >> dropped if dropped else bits)
        counts[: len(found)] += found
        if dropped:
            top = max(top, int(bits.max()))
            if found[0]:
                zeros += int(np.count_nonzero(bits == 0))
                floor += int(np.count_nonzero(bits == 1))
    counts, nonfinite = counts[: len(keys.sizes)], int(counts[len(keys.sizes) :].sum())
    if not dropped:
        zeros, floor = int(counts[0]), int(counts[1])
    counts[0] -= zeros
    if not dropped:
        used = np.flatnonzero(counts)
        peak = float(keys.sizes[used[-1]]) if len(used) else 0.0
    elif nonfinite:
        peak = stored.peak()
    else:
        peak = float(torch.tensor(top, dtype=integer, device="cpu").view(dtype))
    by_exponent = np.add.reduceat(counts, keys.starts)
    present = by_exponent > 0
    return Spread(
        total=stored.elements.numel(),
        zeros=zeros,
        floor=floor,
        subnormal=int(counts[: keys.normal].sum()),
        nonfinite=nonfinite,
        peak=peak,
        exponents=keys.exponents[present],
        counts=by_exponent[present],
    )
