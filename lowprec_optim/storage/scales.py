"""Which scale a tensor gets.

A buffer holds its values times 2^shift, where the values are the moments or their roots. A step
writes with the shift that the tensor has (`trial`), so it needs no look ahead. A block that would
overflow takes a shift of its own (`for_block`). Once the peak of the whole tensor is known,
`settle` keeps the shift if the peak still lies in a band under the format's limit and centres it
otherwise, and blocks that were written with another shift are moved.

All of this is a function of the scale and the new values, so there is nothing else to save.
"""

import torch
from torch import Tensor

from .bits import exponent, power, shift_right
from .formats import Format

_CENTRE = 13
_BANDS = {torch.float16: (2.0**12, 65504.0), torch.bfloat16: (1.0, 2.0**28)}


def _limits(fmt: Format) -> tuple[int, int]:
    highest = 63 if fmt.root else 126
    return (-highest if fmt.dtype == torch.float16 else 0), highest


def unit(scale: Tensor, fmt: Format) -> Tensor:
    """The value of a stored 1. A scale <= 0 means unscaled."""
    scale = torch.where(scale > 0, scale, 1.0)
    return 1.0 / (scale.sqrt() if fmt.root else scale)


def from_shift(shift: Tensor, fmt: Format) -> Tensor:
    return power(shift * 2 if fmt.root else shift)


def _centred(peak: Tensor, fmt: Format) -> Tensor:
    shift = (_CENTRE - exponent(peak)).clamp(*_limits(fmt))
    # In fp16 a scale of 1 is kept for tensors whose size is not known: see `trial`.
    return torch.where(shift == 0, -1, shift) if fmt.dtype == torch.float16 else shift


def fit(peak: Tensor, fmt: Format) -> Tensor:
    """The shift for a tensor whose largest finite size is `peak`."""
    return torch.where(peak > 0, _centred(peak, fmt), 0)


def trial(scale: Tensor, fmt: Format) -> Tensor:
    """The shift that a step writes with.

    A scale that we did not choose says nothing of the next values, nor does that of an all-zero
    fp16 tensor. These start from the highest shift, so that every block takes its own.
    """
    lowest, highest = _limits(fmt)
    shift = exponent(scale)
    shift = (shift_right(shift, 1) if fmt.root else shift).clamp(lowest, highest)
    ours = from_shift(shift, fmt) == scale
    if fmt.dtype == torch.float16:
        ours = ours & (shift != 0)
    return torch.where(ours, shift, highest)


def for_block(peak: Tensor, shift: Tensor, fmt: Format) -> Tensor:
    """The shift that a block is written with, given the trial shift of its tensor."""
    return torch.where(peak * power(shift) > _BANDS[fmt.dtype][1], _centred(peak, fmt), shift)


def settle(peak: Tensor, shift: Tensor, fmt: Format) -> Tensor:
    """The shift that a tensor ends its step with, given its trial shift."""
    low, high = _BANDS[fmt.dtype]
    stored = peak * power(shift)
    return torch.where((stored >= low) & (stored <= high), shift, fit(peak, fmt))
