"""The bits of fp32 values."""

import torch
from torch import Tensor

from ..hints import usually
from ..tensors import xla

SIGN = -(2**31)
MAGNITUDE = 2**31 - 1
INFINITY = 0x7F800000
QUIET_NAN = 0x7FC00000


def _bitcast(value: Tensor, dtype: torch.dtype) -> Tensor:
    return xla.bitcast(value, dtype) if xla.on_xla(value) else value.view(dtype)


def to_bits(value: Tensor) -> Tensor:
    return _bitcast(value, torch.int32)


def from_bits(bits: Tensor) -> Tensor:
    return _bitcast(bits, torch.float32)


def shift_right(bits: Tensor, count: int) -> Tensor:
    """An arithmetic shift. On XLA `>>` would round negative numbers towards zero."""
    return torch.bitwise_right_shift(bits, count)


def exponent(value: Tensor) -> Tensor:
    """floor(log2(value)) of a positive normal value; below -126 for any other finite one."""
    return shift_right(to_bits(value), 23) - 127


def power(exponent: Tensor) -> Tensor:
    """2^exponent, exactly, for exponents within +-126."""
    return from_bits((exponent + 127) * 2**23)


def wrap(number: int) -> int:
    """The int32 with the same low 32 bits."""
    return (number - SIGN) % 2**32 + SIGN


def finite_size(value: Tensor) -> Tensor:
    """|value|, with 0 for inf and NaN."""
    size = value.abs()
    return torch.where(usually(size < torch.inf), size, 0.0)
