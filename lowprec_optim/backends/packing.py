"""The two programs that add to an 8-bit gradient and decode one. Neither has moments."""

from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from ..formats import gradient
from ..formats.base import Ops, Tensors
from ..formats.layout import Layout
from ..rules.base import Moments, Update
from .program import Form, Program

_INPUTS, _NO_MOMENTS = tuple(gradient.SPECS.items()), Layout.of((), None)


def _add(dense: Tensor, packed: Tensor, moments: Moments, k: Any) -> Update:
    return dense + packed, {}


def _unpack(dense: Tensor, packed: Tensor, moments: Moments, k: Any) -> Update:
    return packed, {}


class Accumulation(Program):
    """Adds a dense gradient, which it reads under the key `WEIGHT`, to a packed one."""

    @cached_property
    def written(self) -> tuple[str, ...]:
        return tuple(gradient.SPECS)

    def encode(self, update: Update, tensors: Tensors, ops: Ops) -> dict[str, Tensor]:
        return gradient.encode(update[0], ops)


@cache
def accumulation(dense_dtype: torch.dtype) -> Program:
    return Accumulation(Form(_add, (), ()), _NO_MOMENTS, dense_dtype, _INPUTS)


UNPACKING = Program(Form(_unpack, (), ()), _NO_MOMENTS, torch.float32, _INPUTS, preview=True)
"""Writes a packed gradient to the fp32 tensor under the key `WEIGHT`."""
