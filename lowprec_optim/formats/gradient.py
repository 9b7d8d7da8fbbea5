"""A gradient in 8 bits: each element is `sign * code**2` times the unit of its block of 128.

The squares put more of the grid near zero, since real gradients have a few large elements among
many small ones. Decoding is linear in the unit, even for inf and NaN, so a gradient is multiplied
by a number by multiplying its units alone.
"""

import math

import torch
from torch import Tensor

from ..hints import usually
from .base import GRAD, Extent, Ops, Spec, Tensors
from .block8 import LIFT, among_squares, dithered

GRAD_UNIT = "grad_unit"
SPECS = {GRAD: Spec(torch.int8), GRAD_UNIT: Spec(torch.float32, Extent.BLOCK)}

_LARGEST, _INFINITE, _NAN = 126, 127, -128
"""The largest code of a finite element, and the codes of inf and NaN."""
_LEAST_PEAK = 2.0**-110


def decode(tensors: Tensors) -> Tensor:
    """The gradient in fp32."""
    integer = tensors[GRAD].to(torch.int32)
    code = integer.to(torch.float32)
    finite = usually(integer > -_INFINITE) & usually(integer < _INFINITE)
    # The first factor is 0 for NaN's code alone, and 0 times inf is NaN.
    nonfinite = (code - _NAN) * code * math.inf
    return torch.where(finite, code * code.abs(), nonfinite) * tensors[GRAD_UNIT]


def encode(value: Tensor, ops: Ops) -> dict[str, Tensor]:
    """Round fp32 values with dither, so that each is right on average."""
    finite = usually(value.abs() < math.inf)
    peak = ops.block_max(torch.where(finite, value.abs(), _LEAST_PEAK))
    # The unit is a little too large, so that no rounding can carry the peak on to inf's code.
    unit = peak.clamp(min=_LEAST_PEAK) * ((1 + 2.0**-19) / _LARGEST**2)
    nonfinite = torch.where(value.isnan(), _NAN, value.clamp(-_INFINITE, _INFINITE)) + LIFT
    code = torch.where(finite, dithered(among_squares(value, 1.0 / unit), ops), nonfinite)
    # A block of zeros gets the unit 0, which clipping cannot turn into a slow subnormal.
    return {GRAD: code.to(torch.int32).to(torch.int8), GRAD_UNIT: torch.where(peak > 0, unit, 0.0)}
