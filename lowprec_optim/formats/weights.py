"""16-bit weights, alone or with extra low bits.

A bf16 weight is the top half of its fp32 master, rounded to nearest. The low bits are the signed
distance from there to the master, so they never amount to more than half of the weight's last
place, whatever the user writes into the weight.
"""

import torch
from torch import Tensor

from ..hints import usually
from . import dither
from .base import HALVES, compute_dtype
from .bits import INFINITY, MAGNITUDE, SIGN, from_bits, shift_right, to_bits


def widen(weight: Tensor, low: Tensor | None) -> Tensor:
    """The master value of a weight. May be `weight` itself."""
    value = weight.to(compute_dtype(weight.dtype))
    if low is None:
        return value
    bits = to_bits(value)
    size = bits & MAGNITUDE
    distance = low.to(torch.int32) * 256 if low.dtype == torch.int8 else low.to(torch.int32)
    size = torch.where(size < INFINITY, (size + distance).clamp(min=0), size)
    return from_bits(size | (bits & SIGN))


def narrow(
    master: Tensor, phase: Tensor, dtype: torch.dtype, low_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None]:
    """The weight and the low bits that stand for a master value."""
    if dtype not in HALVES:
        return master, None
    most = torch.finfo(dtype).max
    if dtype == torch.bfloat16 and low_dtype is None:
        # Cheaper than bounding: cut off with no dither, the largest values, inf and NaN are safe.
        small = usually(master.abs() < most)
        bits = torch.where(small, dither.nudge(master, phase, 16), to_bits(master))
        return dither.cut_off(bits, 16).to(dtype), None
    master = dither.bound(master, most)
    if low_dtype is None:
        return dither.round_to(master, phase, dtype), None
    bits = to_bits(dither.drop_bits(master, phase, 8) if low_dtype == torch.int8 else master)
    high = (bits + 2**15) & -(2**16)
    low = shift_right(bits - high, 8) if low_dtype == torch.int8 else bits - high
    return from_bits(high).to(dtype), low.to(low_dtype)


def convert_low(low: Tensor, dtype: torch.dtype) -> Tensor:
    """Low bits in the other width."""
    if dtype == torch.int16:
        return low.to(dtype) * 256
    return shift_right(low.to(torch.int32) + 128, 8).clamp(max=127).to(dtype)
