"""Moments to and from their buffers, element by element.

moment --`to_value`--> value --`bounded`, `encode`--> stored --`decode`--> moment
"""

import math

import torch
from torch import Tensor

from . import dither
from .bits import power
from .formats import Format


def decode(stored: Tensor, unit: Tensor, fmt: Format) -> Tensor:
    """The moment, in the dtype of `unit`."""
    value = stored.to(unit.dtype) * unit
    return value * value if fmt.root else value


def to_value(moment: Tensor, fmt: Format) -> Tensor:
    return moment.sqrt() if fmt.root else moment


def ceiling(fmt: Format) -> float:
    """The largest value that the format holds exactly and that decodes to a finite fp32."""
    return (1 - torch.finfo(fmt.dtype).eps / 2) * 2.0 ** (64 if fmt.root else 128)


def bounded(value: Tensor, fmt: Format) -> Tensor:
    """`value` in fp32, ready to encode. Changes nothing in fp32 values below the ceiling."""
    if value.dtype == torch.float64:
        limit = ceiling(fmt)
        inside = value.clamp(-limit, limit)
        if fmt.positive:
            inside = torch.where(value > 0, inside.clamp(min=2.0**-149), inside)
        value = torch.where(value.abs() < math.inf, inside, value).to(torch.float32)
    return dither.bound(value, ceiling(fmt))


def finite_size(value: Tensor) -> Tensor:
    """|value|, with 0 for inf and NaN: scales follow the finite values."""
    size = value.abs()
    return torch.where(size < math.inf, size, 0.0)


def smallest(dtype: torch.dtype) -> float:
    """The smallest positive value of a dtype."""
    return torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps


def encode(value: Tensor, shift: Tensor, phase: Tensor, fmt: Format) -> Tensor:
    """Bounded values in a 16-bit format."""
    scaled = value * power(shift)
    if fmt.positive:
        scaled = torch.where(value > 0, scaled.clamp(min=smallest(fmt.dtype)), scaled)
    return dither.round_to(scaled, phase, fmt.dtype, signed=not fmt.positive)


def move(stored: Tensor, old: Tensor, new: Tensor, phase: Tensor, fmt: Format) -> Tensor:
    """Stored values at another shift. Exact, unless they end up subnormal."""
    return encode(stored.to(torch.float32) * power(-old), new, phase, fmt)
