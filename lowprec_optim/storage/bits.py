"""The bits of fp32 values."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

SIGN = -(2**31)
MAGNITUDE = 2**31 - 1
INFINITY = 0x7F800000
QUIET_NAN = 0x7FC00000


def on_xla(tensor: Any) -> bool:
    return bool(tensor.is_xla)


@cache
def _xla_bitcast(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    # torch_xla runs `view(dtype)` on the host, though XLA itself has the operation.
    from torch_xla.core import xla_op_registry

    # The conversion is for 0-dim tensors, which torch_xla widens when they meet a Python number.
    source, target = ("f32", "s32") if dtype == torch.int32 else ("s32", "f32")
    op: Callable[[Tensor], Tensor] = xla_op_registry.register(
        f"bitcast_{target}", lambda value: value.cast(source).bitcast(target)
    )
    return op


def _bitcast(value: Tensor, dtype: torch.dtype) -> Tensor:
    return _xla_bitcast(dtype)(value) if on_xla(value) else value.view(dtype)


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
