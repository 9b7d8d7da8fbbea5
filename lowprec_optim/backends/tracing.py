"""A stand-in for tensors that turns element-wise torch code into a kernel's instructions.

The rules and the formats are written once, for tensors. Called with `Symbol`s, each operation goes
to an `Emitter` instead, reduced to the few primitives that it names.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from ..formats import bits
from .composite import Composite, Untraceable, untraceable

COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_ARITHMETIC = ("add", "sub", "mul", "div")
_PAIRWISE = {"max": "maximum", "min": "minimum"}


class Emitter(Protocol):
    def constant(self, number: float, dtype: torch.dtype) -> Any:
        """The handle of a number."""

    def apply(self, op: str, dtype: torch.dtype, *operands: "Symbol") -> Any:
        """The handle of a result of this dtype.

        The operations are `COMPARISONS`, add, sub, mul, div, and, or, shr, sqrt, where, bitcast,
        convert and usually, which may return its operand. Arithmetic is never reordered.
        """


def _binary(op: str, reflected: bool = False) -> Callable[["Symbol", Any], Any]:
    def method(self: "Symbol", other: Any) -> Any:
        masks = [getattr(x, "dtype", None) for x in (self, other)].count(torch.bool)
        if masks == 2 and op in ("add", "mul"):  # As in torch.
            return self | other if op == "add" else self & other
        if masks == 2 and op == "sub":
            raise untraceable("subtracting masks")
        if masks and op in _ARITHMETIC:
            self, other = self.float(), other.float() if isinstance(other, Symbol) else other
        operands = (self, self._like(other))
        if operands[1].dtype != self.dtype:
            raise Untraceable(f"A kernel cannot {op} {self.dtype} and {operands[1].dtype}.")
        dtype = torch.bool if op in COMPARISONS else self.dtype
        return self._apply(op, dtype, *(reversed(operands) if reflected else operands))

    return method


class Symbol(Composite):
    """A value in a kernel. A bf16 one is held as the int16 of its bits."""

    is_xla = False

    def __init__(self, emitter: Emitter, handle: Any, dtype: torch.dtype) -> None:
        self.emitter, self.handle, self.dtype = emitter, handle, dtype

    def _apply(self, op: str, dtype: torch.dtype, *operands: "Symbol") -> Any:
        return type(self)(self.emitter, self.emitter.apply(op, dtype, *operands), dtype)

    def _like(self, value: Any, dtype: torch.dtype | None = None) -> "Symbol":
        if isinstance(value, Symbol):
            return value
        dtype = dtype or self.dtype
        if isinstance(value, torch.Tensor):
            raise Untraceable("A tensor from outside cannot be traced. Make it a coefficient.")
        return type(self)(self.emitter, self.emitter.constant(value, dtype), dtype)

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __and__, __or__, bitwise_right_shift = _binary("and"), _binary("or"), _binary("shr")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")

    mul, div, logical_and, logical_or = __mul__, __truediv__, __and__, __or__
    lt, le, gt, ge, eq, ne = __lt__, __le__, __gt__, __ge__, __eq__, __ne__

    def __bool__(self) -> bool:
        raise Untraceable(
            "A branch on a tensor, as in `if`, `and` or `max()`, cannot be traced. Use "
            "torch.where, or a bool from `coefficients`."
        )

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> Any:
        return self == 0

    def usually(self) -> Any:
        return self._apply("usually", self.dtype, self)

    def sqrt(self) -> Any:
        return self._apply("sqrt", self.dtype, self)

    def abs(self) -> Any:
        return (self._bitcast(torch.int32) & bits.MAGNITUDE)._bitcast(self.dtype)

    neg, logical_not, __abs__ = __neg__, __invert__, abs

    def where(self, yes: Any, no: Any) -> Any:
        """Of a condition, `torch.where(self, yes, no)`. Of a value, torch's method."""
        if self.dtype != torch.bool:
            if getattr(yes, "dtype", None) != torch.bool:
                raise untraceable("where without a comparison")
            return yes.where(self, no)
        typed = [value.dtype for value in (yes, no) if isinstance(value, Symbol)]
        dtype = typed[0] if typed else torch.float32
        return self._apply("where", dtype, self, self._like(yes, dtype), self._like(no, dtype))

    def _bitcast(self, dtype: torch.dtype) -> Any:
        return self._apply("bitcast", dtype, self)

    view = _bitcast

    def to(self, dtype: torch.dtype) -> Any:
        """A cast. To fp16 or bf16 only of values that were rounded to it before. A float becomes
        an integer by dropping its fraction, and becomes any integer if it is out of range.
        """
        if dtype == self.dtype:
            return self
        if self.dtype == torch.bool:
            return self.where(self._like(1, dtype), self._like(0, dtype))
        if self.dtype == torch.bfloat16:
            wide = self.view(torch.int16).to(torch.int32)
            return (wide * 2**16).view(torch.float32).to(dtype)
        if dtype == torch.bfloat16:
            return self.view(torch.int32).bitwise_right_shift(16).to(torch.int16).view(dtype)
        return self._apply("convert", dtype, self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = function.__name__
        name = _PAIRWISE.get(name, name) if len(args) == 2 and isinstance(args[1], Symbol) else name
        if not hasattr(cls, name):
            raise untraceable(name)
        first, *others = args
        symbol = next(x for x in (*args, *(kwargs or {}).values()) if isinstance(x, Symbol))
        return getattr(symbol._like(first), name)(*others, **(kwargs or {}))
