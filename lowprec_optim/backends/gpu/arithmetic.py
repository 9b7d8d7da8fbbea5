"""Roots and quotients on a GPU.

On NVIDIA, a correctly rounded root or quotient takes ten instructions. We use the hardware's
approximations instead, which take one or two and are within two last places, for all that is not
the same throughout a tensor. They flush subnormals, so unusual operands are first scaled by a power
of two, which is exact.
"""

from typing import Any

import torch

from ...formats.base import Extent
from ...hints import usually
from ..graph import Graph
from ..tracing import Symbol
from .emitter import TritonEmitter

_NORMAL = 2.0**-126


class GpuGraph(Graph):
    e: TritonEmitter

    def apply(self, op: str, dtype: torch.dtype, *operands: Symbol) -> Any:
        varies = any(operand.handle.extent is not Extent.TENSOR for operand in operands)
        approximate = varies and self.e.nvidia
        if op == "sqrt":
            return self._root("approximate_sqrt" if approximate else op, *operands).handle
        if op == "div" and approximate:
            return self._quotient(*operands).handle
        return super().apply(op, dtype, *operands)

    def _primitive(self, op: str, value: Any) -> Any:
        return self.symbol(super().apply(op, torch.float32, value))

    def _root(self, op: str, square: Any) -> Any:
        """In Triton 3.5, the correctly rounded root of a subnormal is 0 or NaN too."""
        root, lifted = self._primitive(op, square), self._primitive(op, square * 2.0**64)
        return torch.where(usually(root > 0), root, lifted * 2.0**-32)

    def _quotient(self, dividend: Any, divisor: Any) -> Any:
        ordinary, size = (
            usually(divisor >= _NORMAL) & usually(divisor <= 1 / _NORMAL),
            divisor.abs(),
        )
        factor = (size < _NORMAL).where(2.0**24, (size > 1 / _NORMAL).where(0.25, 1.0))
        factor = ordinary.where(1.0, factor)
        reciprocal = self._primitive("approximate_reciprocal", divisor * factor)
        return dividend * factor * reciprocal
