"""Symbols as LLVM instructions, on scalars and on explicit vectors."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from ...formats.bits import MAGNITUDE
from ..tracing import COMPARISONS, Symbol

I8, I16, I32, I64 = (ir.IntType(width) for width in (8, 16, 32, 64))
TYPES = {
    torch.bool: ir.IntType(1),
    torch.int8: I8,
    torch.uint8: I8,
    torch.int16: I16,
    torch.int32: I32,
    torch.float16: I16,
    torch.bfloat16: I16,
    torch.float32: ir.FloatType(),
    torch.float64: ir.DoubleType(),
}
_INTRINSICS = {"sqrt": "llvm.sqrt.", "fma": "llvm.fmuladd."}
_TOWARDS_ZERO = 3
_INTEGER_OPS = {"and": "and_", "or": "or_", "shr": "ashr"}


def _lanes(value: ir.Value) -> int:
    return int(value.type.count) if isinstance(value.type, ir.VectorType) else 1


def _shaped(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def lane_numbers(first: int, count: int) -> ir.Value:
    return ir.VectorType(I32, count)(list(range(first, first + count)))


class Halves(Enum):
    """How the processor converts to and from fp16."""

    SOFTWARE = auto()
    NATIVE = auto()
    F16C = auto()
    """Natively, and in any rounding mode."""


class LLVMEmitter:
    """An operation on a scalar and a vector spreads the scalar over the lanes."""

    def __init__(self, builder: ir.IRBuilder, halves: Halves) -> None:
        self.builder, self.halves = builder, halves

    def symbol(self, value: ir.Value, dtype: torch.dtype) -> Any:
        return Symbol(self, value, dtype)

    def constant(self, number: float, dtype: torch.dtype) -> ir.Value:
        return TYPES[dtype](float(number) if dtype.is_floating_point else int(number))

    def apply(self, op: str, dtype: torch.dtype, *operands: Symbol) -> ir.Value:
        builder, source = self.builder, operands[-1].dtype
        lanes = max(_lanes(operand.handle) for operand in operands)
        values = [self.spread(operand.handle, lanes) for operand in operands]
        result = _shaped(TYPES[dtype], lanes)
        if op == "where":
            return builder.select(*values)
        if op == "bitcast":
            return builder.bitcast(values[0], result)
        if op == "convert":
            return self._convert(operands[0], dtype, result)
        if op in _INTRINSICS:
            return self.call(
                _INTRINSICS[op] + ("f32" if lanes == 1 else f"v{lanes}f32"), result, *values
            )
        if not source.is_floating_point:
            if op in COMPARISONS:
                return builder.icmp_signed(COMPARISONS[op], *values)
            return getattr(builder, _INTEGER_OPS.get(op, op))(*values)
        if op in COMPARISONS:
            compare = builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered
            return compare(COMPARISONS[op], *values)
        return getattr(builder, f"f{op}")(*values)

    def _convert(self, operand: Symbol, dtype: torch.dtype, result: ir.Type) -> ir.Value:
        builder, value = self.builder, operand.handle
        if torch.float16 in (dtype, operand.dtype):
            narrowing = dtype == torch.float16
            if self.halves is Halves.SOFTWARE:
                bits = operand if narrowing else self.symbol(value, torch.int16)
                return (_to_fp16 if narrowing else _from_fp16)(bits).handle
            half = _shaped(ir.HalfType(), _lanes(value))
            if narrowing:
                return builder.bitcast(builder.fptrunc(value, half), result)
            return builder.fpext(builder.bitcast(value, half), result)
        if dtype.is_floating_point:
            narrow = builder.fptrunc if operand.dtype.is_floating_point else builder.sitofp
            return narrow(value, result)
        if operand.dtype.is_floating_point:
            return builder.fptosi(value, result)
        if dtype.itemsize < operand.dtype.itemsize:
            return builder.trunc(value, result)
        return (builder.sext if operand.dtype.is_signed else builder.zext)(value, result)

    def can_truncate(self, dtype: torch.dtype) -> bool:
        return dtype == torch.float16 and self.halves is Halves.F16C

    def truncate(self, bits: Any) -> Any:
        """The bits of fp32 values as fp16, rounded towards zero. Needs F16C."""
        value = bits.view(torch.float32).handle
        parts = [
            self.call("llvm.x86.vcvtps2ph.256", ir.VectorType(I16, 8), part, I32(_TOWARDS_ZERO))
            for part in self.eights(self.spread(value, max(8, _lanes(value))))
        ]
        if _lanes(value) == 1:
            return self.symbol(self.builder.extract_element(parts[0], I32(0)), torch.float16)
        joined = self.builder.shuffle_vector(parts[0], parts[-1], lane_numbers(0, _lanes(value)))
        return self.symbol(joined, torch.float16)

    def eights(self, vector: ir.Value) -> list[ir.Value]:
        """A vector in parts of 8 lanes."""
        return [
            self.builder.shuffle_vector(vector, vector, lane_numbers(first, 8))
            for first in range(0, _lanes(vector), 8)
        ]

    def call(self, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, values)

    def spread(self, value: ir.Value, lanes: int) -> ir.Value:
        if _lanes(value) == lanes:
            return value
        blank = ir.VectorType(value.type, lanes)(ir.Undefined)
        first = self.builder.insert_element(blank, value, I32(0))
        return self.builder.shuffle_vector(first, blank, ir.VectorType(I32, lanes)(None))

    @contextmanager
    def loop(self, start: ir.Value, stop: ir.Value, step: int) -> Iterator[ir.Value]:
        """A loop that LLVM leaves as it is: vectorising a tail would only slow compilation."""
        builder, module = self.builder, self.builder.module
        with cgutils.for_range_slice(builder, start, stop, I64(step)) as (index, _):
            yield index
            last = builder.block
        hints = [
            module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")]),
            module.add_metadata([ir.MetaDataString(module, "llvm.loop.isvectorized"), I32(1)]),
        ]
        # A loop's node begins with itself.
        node = ir.MDValue(module, [], name=str(len(module.metadata)))
        node.operands = (node, *hints)
        last.terminator.set_metadata("llvm.loop", node)

    def allocate(self, count: int) -> ir.Value:
        """Stack memory for some 32-bit values."""
        memory = cgutils.alloca_once(self.builder, ir.ArrayType(I32, count))
        memory.align = 64
        return memory

    def element(
        self, array: ir.Value, index: ir.Value, element: ir.Type, lanes: int = 1
    ) -> ir.Value:
        """A pointer into an array, which is given as a pointer or as an address."""
        cast = self.builder.inttoptr if array.type == I64 else self.builder.bitcast
        pointer = self.builder.gep(cast(array, element.as_pointer()), [index])
        return self.builder.bitcast(pointer, _shaped(element, lanes).as_pointer())

    def load(self, array: ir.Value, index: ir.Value, dtype: torch.dtype, lanes: int = 1) -> Any:
        pointer = self.element(array, index, TYPES[dtype], lanes)
        return self.symbol(self.builder.load(pointer, align=1), dtype)

    def store(self, array: ir.Value, index: ir.Value, value: Any, lanes: int = 1) -> None:
        pointer = self.element(array, index, TYPES[value.dtype], lanes)
        self.builder.store(self.spread(value.handle, lanes), pointer, align=1)

    def prefetch(self, array: ir.Value, index: ir.Value, dtype: torch.dtype) -> None:
        pointer = self.builder.bitcast(self.element(array, index, TYPES[dtype]), I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


class Extreme:
    """A running maximum or minimum of fp32 sizes.

    It compares bits, so NaN is the largest, and anything with a sign counts as NaN.
    """

    def __init__(self, emitter: LLVMEmitter, smallest: bool = False, width: int = 8) -> None:
        self._e, self._width = emitter, width
        self._op, self._start = ("umin", I32(MAGNITUDE)) if smallest else ("umax", I32(0))
        self._cells = {count: emitter.allocate(count) for count in (1, width)}
        self.reset()

    def reset(self) -> None:
        for lanes, cell in self._cells.items():
            self._e.store(cell, I64(0), self._e.symbol(self._start, torch.int32), lanes)

    def _combine(self, value: ir.Value) -> Any:
        lanes = _lanes(value)
        old = self._e.load(self._cells[lanes], I64(0), torch.int32, lanes).handle
        name = f"llvm.{self._op}." + ("i32" if lanes == 1 else f"v{lanes}i32")
        return self._e.symbol(self._e.call(name, value.type, old, value), torch.int32)

    def add(self, index: ir.Value, lanes: int, size: Any) -> None:
        bits = size.view(torch.int32).handle
        # Folding a long vector into 8 lanes saves registers.
        for part in self._e.eights(bits) if lanes > self._width else [bits]:
            self._e.store(self._cells[_lanes(part)], I64(0), self._combine(part), _lanes(part))

    def value(self) -> Any:
        vector = self._e.load(self._cells[self._width], I64(0), torch.int32, self._width).handle
        across = self._e.call(f"llvm.vector.reduce.{self._op}.v{self._width}i32", I32, vector)
        bits = self._e.call("llvm.umin.i32", I32, self._combine(across).handle, I32(MAGNITUDE))
        return self._e.symbol(bits, torch.int32).view(torch.float32)


# For processors without fp16 conversions, where LLVM would call a library that is not loaded.
_REBIAS = (127 - 15) << 23


def _from_fp16(half: Symbol) -> Any:
    bits = half.to(torch.int32)
    size = (bits & 0x7FFF) * 2**13
    wide = (size >= 0x7C00 << 13).where(size + 2 * _REBIAS, size + _REBIAS)
    subnormal = (size + (_REBIAS + 2**23)).view(torch.float32) - 2.0**-14
    wide = (size < 2**23).where(subnormal.view(torch.int32), wide)
    return (wide | (bits & -(2**31))).view(torch.float32)


def _to_fp16(value: Symbol) -> Any:
    size = value.abs()
    wide = size.view(torch.int32)
    narrow = (size <= 65504.0).where(wide - _REBIAS, wide - 2 * _REBIAS)
    narrow = (size < 2.0**-14).where(
        (size + 2.0**-14).view(torch.int32) - (_REBIAS + 2**23), narrow
    )
    sign = value.view(torch.int32).bitwise_right_shift(16) & 0x8000
    return (narrow.bitwise_right_shift(13) | sign).to(torch.int16)
