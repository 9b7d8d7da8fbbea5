"""Maxima and minima of fp32 sizes.

They compare bits, so NaN is the largest, and anything with a sign counts as NaN.
"""

import math
from typing import Any

import torch
from llvmlite import ir

from ...formats.bits import INFINITY, MAGNITUDE, from_bits
from .emitter import FIRST, I32, I64, LLVMEmitter, Span


class Extreme:
    """A running maximum or minimum, kept as one vector of the processor's width."""

    def __init__(self, emitter: LLVMEmitter, smallest: bool = False) -> None:
        self._e, self._all = emitter, Span(FIRST.index, emitter.width)
        self._op, self._start = ("umin", I32(INFINITY)) if smallest else ("umax", I32(0))
        self.neutral = math.inf if smallest else 0.0
        self._cell = emitter.allocate(emitter.width)
        self.reset()

    def reset(self) -> None:
        self._e.store(self._cell, self._all, self._e.symbol(self._start, torch.int32))

    def _lanes(self) -> Any:
        return self._e.load(self._cell, self._all, torch.int32)

    def _combine(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._e.call(f"llvm.{self._op}.v{a.type.count}i32", a.type, a, b)

    def add(self, span: Span, size: Any, only: Any = None) -> None:
        """Take in some sizes, or those in the lanes where `only` is true."""
        e, result, mask = self._e, self._lanes().handle, span.mask
        if only is not None:
            mask = only.handle if mask is None else e.builder.and_(mask, only.handle)
        parts = e.parts(e.spread(size.view(torch.int32).handle, max(span.lanes, e.width)))
        masks = [None] * len(parts) if mask is None else e.parts(mask)
        for part, taken in zip(parts, masks, strict=True):
            combined = self._combine(result, part)
            result = combined if taken is None else e.builder.select(taken, combined, result)
        e.store(self._cell, self._all, e.symbol(result, torch.int32))

    def value(self) -> Any:
        e = self._e
        return self._size(
            e.call(f"llvm.vector.reduce.{self._op}.v{e.width}i32", I32, self._lanes().handle)
        )

    def _size(self, bits: ir.Value) -> Any:
        signed = self._e.symbol(bits, torch.int32)
        return from_bits(torch.where(signed < 0, MAGNITUDE, signed))


class BlockExtremes(Extreme):
    """An extreme for each of `count` blocks. Folding their lanes together takes a fraction of the
    instructions that folding each block's would.
    """

    def __init__(self, emitter: LLVMEmitter, smallest: bool, count: int) -> None:
        super().__init__(emitter, smallest)
        self._count, self._finished = count, emitter.allocate(count * emitter.width)

    def finish(self, block: ir.Value) -> None:
        position = self._e.builder.mul(block, I64(self._e.width))
        self._e.store(self._finished, self._all._replace(index=position), self._lanes())
        self.reset()

    def value(self) -> Any:
        """A vector, with a lane for each block."""
        e = self._e
        bits = e.load(self._finished, Span(FIRST.index, self._count * e.width), torch.int32).handle
        while (lanes := bits.type.count) > self._count:
            bits = self._combine(*(e.pick(bits, range(first, lanes, 2)) for first in (0, 1)))
        return self._size(bits)
