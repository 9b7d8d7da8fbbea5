"""Symbols as lines of Triton source."""

import struct
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...formats.bits import MAGNITUDE
from ..tracing import COMPARISONS, Symbol

TYPES = {
    torch.bool: "tl.int1",
    torch.int8: "tl.int8",
    torch.uint8: "tl.uint8",
    torch.int16: "tl.int16",
    torch.int32: "tl.int32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.int16",
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
}
_TEMPLATES = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in COMPARISONS.items()},
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "fma": "tl.fma({0}, {1}, {2})",
    "div": "tl.div_rn({0}, {1})",
    "sqrt": "tl.sqrt_rn({0})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "shr": "{0} >> {1}",
    "usually": "{0}",
    "where": "tl.where({0}, {1}, {2})",
    "bitcast": "{0}.to({type}, bitcast=True)",
    "convert": "{0}.to({type})",
}


def assembly(
    instruction: str, *operands: str, dtype: torch.dtype = torch.float32, is_pure: bool = True
) -> str:
    """A PTX instruction on 32-bit registers, each filled with as many elements as it holds."""
    registers = ", ".join(f"${number}" for number in range(len(operands) + 1))
    return (
        f'tl.inline_asm_elementwise("{instruction} {registers};", "=r{",r" * len(operands)}", '
        f"[{', '.join(operands)}], {TYPES[dtype]}, {is_pure}, {4 // dtype.itemsize})"
    )


_PTX = {
    "div": assembly("div.rn.f32", "{0}", "{1}"),  # Triton 3.5 flushes subnormals in `div_rn`.
    "approximate_sqrt": assembly("sqrt.approx.ftz.f32", "{0}"),
    "approximate_reciprocal": assembly("rcp.approx.ftz.f32", "{0}"),
}


_PRELUDE = """import triton
import triton.language as tl
@triton.jit
def larger(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)"""


class TritonEmitter:
    def __init__(self, nvidia: bool) -> None:
        self.nvidia, self._templates = nvidia, _TEMPLATES | _PTX if nvidia else _TEMPLATES
        self.lines = [_PRELUDE]
        self._known: ChainMap[str, str] = ChainMap()
        """The names of the results so far, with one map for each open block."""

    def line(self, text: str) -> None:
        self.lines.append("    " * (len(self._known.maps) - 1) + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def name(self, expression: str) -> str:
        """A new variable with this value."""
        name = f"v{len(self.lines)}"
        self.line(f"{name} = {expression}")
        return name

    def result(self, expression: str) -> str:
        """Written only once, which spares the compiler and the interpreter a third of the lines."""
        if expression not in self._known:
            self._known[expression] = self.name(expression)
        return self._known[expression]

    def symbol(self, expression: str, dtype: torch.dtype) -> Any:
        return Symbol(self, self.name(expression), dtype)

    def opaque(self, value: Any) -> Any:
        """A copy that the compilers cannot see through, so that it is computed here and packed.

        They would otherwise take a sum apart, compute a block's numbers a second time for
        their store, or pack codes only just before theirs. All of that costs registers.
        """
        copy = assembly("mov.b32", value.handle, dtype=value.dtype, is_pure=False)
        return self.symbol(copy, value.dtype) if self.nvidia else value

    def extreme(self, values: Any, smallest: bool, dim: int | None) -> Any:
        """The extreme of int32 values or fp32 sizes, along a dimension or in all.

        Sizes sort as their bits do. NaN makes a maximum NaN, and a value with a sign either does so
        too or makes the minimum negative.
        """
        along, is_float = f"{dim}, keep_dims={dim is not None}", values.dtype == torch.float32
        if is_float and self.nvidia and not smallest:  # This takes any `abs` along at no cost.
            return self.symbol(
                f"tl.reduce({values.handle}, combine_fn=larger, axis={along})", values.dtype
            )
        bits = values.view(torch.int32).handle
        found = f"tl.{'min' if smallest else 'max'}({bits}, {along})"
        if is_float and not smallest:
            found = f"tl.max({bits}.to(tl.uint32, bitcast=True), {along})"
            found = f"tl.minimum({found}, {MAGNITUDE}).to(tl.int32)"
        return self.symbol(found, torch.int32).view(values.dtype)

    def constant(self, number: float, dtype: torch.dtype) -> str:
        if dtype != torch.float32:
            return self.result(f"tl.full((), {int(number)}, {TYPES[dtype]})")
        # By its bits: Triton takes a literal outside fp32's normal range for an fp64 one.
        (bits,) = struct.unpack("<i", struct.pack("<f", number))
        return self.result(f"tl.full((), {bits}, tl.int32).to(tl.float32, bitcast=True)")

    def apply(self, op: str, dtype: torch.dtype, *operands: Symbol) -> str:
        names = [operand.handle for operand in operands]
        if op == "convert" and self.nvidia and operands[0].dtype.itemsize == 1:
            # LLVM would compare codes in 16 bits, which the hardware has to widen each time.
            return self.result(assembly("mov.b32", f"{names[0]}.to(tl.int32)", dtype=dtype))
        return self.result(self._templates[op].format(*names, type=TYPES[dtype]))
