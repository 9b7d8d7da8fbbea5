"""How the sizes in one buffer are spread, and how finely its blocks resolve them."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..formats import blocks, piecewise
from ..formats.base import Tensors
from ..formats.blockwise import Blockwise
from ..formats.stored import Stored
from ..tensors.memory import INTEGERS
from ..tensors.xla import on_xla
from .grid import Grid

_KEYS = 2**15
_SAMPLE = 128
"""The most blocks that are decoded for a histogram and a resolution."""


class Blocks(NamedTuple):
    """A summary of the blocks that are finite and not all zero."""

    least_limit: float
    largest_limit: float
    """A block's limit is the largest stored size that its numbers allow."""
    resolution: float
    coarsest: float
    """`_resolutions` in the median block, and in the worst one."""


class Spread(NamedTuple):
    """Sizes are in stored units."""

    total: int
    zeros: int
    floor: int
    """Elements of the smallest size that the dtype has."""
    subnormal: int
    nonfinite: int
    peak: float
    exponents: NDArray[np.int64]
    counts: NDArray[np.int64]
    """The finite, non-zero elements with a size from 2^exponent up to twice that. In a block
    format, only those of a sample."""
    blocks: Blocks | None = None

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
    """The spread of a moment that is not sharded, on any device."""
    if isinstance(stored.format, Blockwise) and stored.elements.numel():
        return _of_blocks(stored.each(Tensor.cpu), stored.format)
    return _of_all(stored.each(Tensor.cpu) if on_xla(stored.elements) else stored)


def _of_all(stored: Stored) -> Spread:
    """Count every element, in one pass over the bits of its value.

    This is done by numpy, on one thread: on a machine that is busy training, torch's threads
    spend many times longer waiting for each other.
    """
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


def _code_mask(fmt: Blockwise) -> int:
    return ((1 << fmt.bits) - 1) << fmt.code_shift


def _nonzero_codes(stored: Stored, fmt: Blockwise) -> NDArray[np.uint8]:
    """The number of codes in each block that are not 0."""
    counts = []
    for piece in piecewise.split(stored.tensors, fmt.reads):
        codes = piece.views[fmt.key].flatten(1).view(torch.uint8).numpy()
        nonzero = (codes & _code_mask(fmt)).astype(bool).view(np.uint8)
        starts = np.arange(0, codes.shape[1], blocks.BLOCK)
        counts.append(np.add.reduceat(nonzero, starts, axis=1, dtype=np.uint8).ravel())
    return np.concatenate(counts)


def _resolutions(fmt: Blockwise, tensors: Tensors, values: Tensor) -> Tensor:
    """For each block, the fraction that its median non-zero element loses by falling one code."""
    if (spacing := fmt.spacing(tensors)) is not None:
        return -torch.expm1(-spacing.flatten())
    codes = tensors[fmt.key]
    lower = fmt.read({**tensors, fmt.key: codes - (codes.sign() << fmt.code_shift)})
    return torch.where(values != 0, 1 - lower / values, math.nan).nanmedian(dim=1).values


def _of_blocks(stored: Stored, fmt: Blockwise) -> Spread:
    """Decoding every element is slow. The blocks' limits lead to the peak and to any inf or NaN,
    and the codes tell the zeros. The rest comes from a sample that is even in the order of the
    limits, so that it has the block of a spike.
    """
    grid, total = Grid(*blocks.rows(stored.elements.shape)), stored.elements.numel()
    bounds = grid.bounds(stored)
    limits, nonzero = bounds.numpy(), _nonzero_codes(stored, fmt)
    used = np.flatnonzero((nonzero > 0) & (limits > 0) & (limits < math.inf))
    ranks = np.linspace(0, len(used) - 1, min(len(used), _SAMPLE)).round().astype(np.int64)
    chosen = used[np.argsort(limits[used])[ranks]]
    sample = grid.gather(stored, chosen)
    values = fmt.read(sample)
    if np.isfinite(limits).all():
        spread = _of_all(Stored.of_floats(fmt.buffer, values))._replace(
            total=total, zeros=total - int(nonzero[used].sum()), peak=grid.absmax(stored, bounds)
        )
    else:
        spread = _of_all(stored)
    if not len(chosen):
        return spread
    # A block whose values all underflow resolves nothing.
    steps = _resolutions(fmt, sample, values).nan_to_num(1.0)
    least, largest = limits[chosen[[0, -1]]].tolist()
    return spread._replace(blocks=Blocks(least, largest, float(steps.median()), float(steps.max())))
