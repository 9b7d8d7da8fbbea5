"""Symbols as LLVM instructions, on scalars and on explicit vectors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from ..tracing import COMPARISONS, Symbol
from .processor import Halves, Processor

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


@cache
def integers(numbers: Sequence[int]) -> ir.Value:
    return ir.VectorType(I32, len(numbers))(list(numbers))


class Span(NamedTuple):
    """The consecutive elements of an array that one vector operation takes."""

    index: ir.Value
    lanes: int = 1
    mask: ir.Value | None = None
    """The lanes that exist, if not all do. The others are not written, and are read as zero."""


FIRST = Span(I64(0))


class LLVMEmitter:
    """An operation on a scalar and a vector spreads the scalar over the lanes."""

    def __init__(self, builder: ir.IRBuilder, processor: Processor) -> None:
        self.builder, self.halves, self.width = builder, processor.halves, processor.width
        self._cache_level, self.ahead = processor.prefetch
        self.has_masks = self.width == 16
        """Whether an operation can leave lanes out at no cost."""
        self._spread: dict[tuple[ir.Value, int], ir.Value] = {}

    def symbol(self, value: ir.Value, dtype: torch.dtype) -> Any:
        return Symbol(self, value, dtype)

    def constant(self, number: float, dtype: torch.dtype) -> ir.Value:
        return TYPES[dtype](float(number) if dtype.is_floating_point else int(number))

    def number(self, number: float, dtype: torch.dtype) -> Any:
        return self.symbol(self.constant(number, dtype), dtype)

    def apply(self, op: str, dtype: torch.dtype, *operands: Symbol) -> ir.Value:
        builder, source = self.builder, operands[-1].dtype
        lanes = max(_lanes(operand.handle) for operand in operands)
        values = [self.spread(operand.handle, lanes) for operand in operands]
        result = _shaped(TYPES[dtype], lanes)
        if op == "usually":
            return values[0]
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
                compare = builder.icmp_unsigned if source == torch.uint8 else builder.icmp_signed
                return compare(COMPARISONS[op], *values)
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
        """The bits of one vector of fp32 values as fp16, rounded towards zero. Needs F16C."""
        result, mode = ir.VectorType(I16, self.width), I32(_TOWARDS_ZERO)
        name, extra = "llvm.x86.vcvtps2ph.256", []
        if self.width == 16:
            name, extra = "llvm.x86.avx512.mask.vcvtps2ph.512", [result(None), I16(-1)]
        halves = self.call(name, result, bits.view(torch.float32).handle, mode, *extra)
        return self.symbol(halves, torch.float16)

    def pick(self, vector: ir.Value, lanes: Sequence[int]) -> ir.Value:
        return self.builder.shuffle_vector(vector, vector, integers(lanes))

    def parts(self, vector: ir.Value) -> list[ir.Value]:
        """A long vector in parts of the processor's width."""
        firsts = range(0, _lanes(vector), self.width)
        return [self.pick(vector, range(first, first + self.width)) for first in firsts]

    def up_to(self, index: ir.Value, stop: ir.Value, lanes: int) -> Span:
        """The span from `index`, without any lanes from `stop` on."""
        count = self.builder.trunc(self.builder.sub(stop, index), I32)
        mask = self.builder.icmp_signed("<", integers(range(lanes)), self.spread(count, lanes))
        return Span(index, lanes, mask)

    def failures(self, condition: Any, span: Span) -> Any:
        """An int32 with a bit for each of a span's lanes in which a condition is false."""
        builder = self.builder
        failed = builder.not_(self.spread(condition.handle, span.lanes))
        failed = failed if span.mask is None else builder.and_(failed, span.mask)
        bits = builder.bitcast(failed, ir.IntType(span.lanes))
        return self.symbol(builder.zext(bits, I32), torch.int32)

    def call(self, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [value.type for value in values])
        module = self.builder.module
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return self.builder.call(function, values)

    def spread(self, value: ir.Value, lanes: int) -> ir.Value:
        """A scalar in every lane. That is done where it was made, and so outside later loops."""
        if _lanes(value) == lanes:
            return value
        if isinstance(value, ir.Constant):
            return ir.VectorType(value.type, lanes)([value] * lanes)
        builder, own = self.builder, min(lanes, self.width)
        if (value, own) not in self._spread:
            with builder.goto_block(value.parent):
                blank = ir.VectorType(value.type, own)(ir.Undefined)
                first = builder.insert_element(blank, value, I32(0))
                self._spread[value, own] = self.pick(first, (0,) * own)
        vector = self._spread[value, own]
        return vector if lanes == own else self.pick(vector, (*range(own),) * (lanes // own))

    @contextmanager
    def loop(self, start: ir.Value, stop: ir.Value, step: int) -> Iterator[ir.Value]:
        """A loop that LLVM leaves as it is: vectorising a tail would only slow compilation."""
        builder, module = self.builder, self.builder.module
        before = builder.block
        body, after = map(builder.append_basic_block, ("loop", "after"))
        builder.cbranch(builder.icmp_signed("<", start, stop), body, after)
        builder.position_at_end(body)
        index = builder.phi(I64)
        yield index
        following = builder.add(index, I64(step), flags=["nsw"])
        index.add_incoming(start, before)
        index.add_incoming(following, builder.block)
        branch = builder.cbranch(builder.icmp_signed("<", following, stop), body, after)
        builder.position_at_end(after)
        hints = [
            module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")]),
            module.add_metadata([ir.MetaDataString(module, "llvm.loop.isvectorized"), I32(1)]),
        ]
        # A loop's node begins with itself.
        node = ir.MDValue(module, [], name=str(len(module.metadata)))
        node.operands = (node, *hints)
        branch.set_metadata("llvm.loop", node)

    def allocate(self, count: int, zeroed: bool = False) -> ir.Value:
        """Stack memory for some 32-bit values, which lasts as long as the kernel runs."""
        array = ir.ArrayType(I32, count)
        with self.builder.goto_entry_block():
            memory = self.builder.alloca(array)
            if zeroed:
                self.builder.store(array(None), memory)
        memory.align = 64
        return memory

    def element(
        self, array: ir.Value, index: ir.Value, element: ir.Type, lanes: int = 1
    ) -> ir.Value:
        """A pointer into an array, which is given as a pointer or as an address."""
        cast = self.builder.inttoptr if array.type == I64 else self.builder.bitcast
        pointer = self.builder.gep(cast(array, element.as_pointer()), [index])
        return self.builder.bitcast(pointer, _shaped(element, lanes).as_pointer())

    def load(self, array: ir.Value, span: Span, dtype: torch.dtype) -> Any:
        pointer = self.element(array, span.index, TYPES[dtype], span.lanes)
        if span.mask is None:
            return self.symbol(self.builder.load(pointer, align=1), dtype)
        result = _shaped(TYPES[dtype], span.lanes)
        name = f"llvm.masked.load.v{span.lanes}{result.element.intrinsic_name}.p0"
        return self.symbol(self.call(name, result, pointer, I32(1), span.mask, result(None)), dtype)

    def store(self, array: ir.Value, span: Span, value: Any) -> None:
        pointer = self.element(array, span.index, TYPES[value.dtype], span.lanes)
        vector = self.spread(value.handle, span.lanes)
        if span.mask is None:
            self.builder.store(vector, pointer, align=1)
        else:
            name = f"llvm.masked.store.v{span.lanes}{vector.type.element.intrinsic_name}.p0"
            self.call(name, ir.VoidType(), vector, pointer, I32(1), span.mask)

    def prefetch(self, array: ir.Value, index: ir.Value, dtype: torch.dtype) -> None:
        pointer = self.builder.bitcast(self.element(array, index, TYPES[dtype]), I8.as_pointer())
        locality = I32(4 - self._cache_level)
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), locality, I32(1))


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
