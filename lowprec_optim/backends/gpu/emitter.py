"""Symbols as lines of Triton source."""

import struct
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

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
    # `/` and `tl.sqrt` are approximate, and flush subnormals.
    "div": "tl.div_rn({0}, {1})",
    "sqrt": "tl.sqrt_rn({0})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "shr": "{0} >> {1}",
    "where": "tl.where({0}, {1}, {2})",
    "bitcast": "{0}.to({type}, bitcast=True)",
    "convert": "{0}.to({type})",
}


# On NVIDIA, Triton 3.5 flushes subnormals in `div_rn` and `sqrt_rn` too.
_ASSEMBLY = 'tl.inline_asm_elementwise("{}", "{}", [{}], dtype=tl.float32, is_pure=True, pack=1)'
_PTX = {
    "div": _ASSEMBLY.format("div.rn.f32 $0, $1, $2;", "=f,f,f", "{0}, {1}"),
    "sqrt": _ASSEMBLY.format("sqrt.rn.f32 $0, $1;", "=f,f", "{0}"),
}


class TritonEmitter:
    def __init__(self, nvidia: bool) -> None:
        self._nvidia, self._templates = nvidia, _TEMPLATES | _PTX if nvidia else _TEMPLATES
        self.lines: list[str] = []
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

    def _result(self, expression: str) -> str:
        """Written only once, which spares the compiler and the interpreter a third of the lines."""
        if expression not in self._known:
            self._known[expression] = self.name(expression)
        return self._known[expression]

    def symbol(self, expression: str, dtype: torch.dtype) -> Any:
        return Symbol(self, self.name(expression), dtype)

    def constant(self, number: float, dtype: torch.dtype) -> str:
        if dtype != torch.float32:
            return self._result(f"tl.full((), {int(number)}, {TYPES[dtype]})")
        # By its bits: Triton takes a literal outside fp32's normal range for an fp64 one.
        (bits,) = struct.unpack("<i", struct.pack("<f", number))
        return self._result(f"tl.full((), {bits}, tl.int32).to(tl.float32, bitcast=True)")

    def apply(self, op: str, dtype: torch.dtype, *operands: Symbol) -> str:
        if op == "sqrt" and not self._nvidia:
            return self._lifted_sqrt(*operands)
        names = [operand.handle for operand in operands]
        return self._result(self._templates[op].format(*names, type=TYPES[dtype]))

    def _lifted_sqrt(self, value: Symbol) -> str:
        """On ROCm, Triton 3.5 takes the root of a subnormal for NaN. Scaling it first is exact."""
        tiny = value < 2.0**-64
        lifted = value * tiny.where(2.0**64, 1.0)
        root = Symbol(self, self._result(_TEMPLATES["sqrt"].format(lifted.handle)), value.dtype)
        return str((root * tiny.where(2.0**-32, 1.0)).handle)
