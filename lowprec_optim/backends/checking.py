"""Tracing a user's update once with no kernel behind it, to say what is wrong with it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from .composite import Untraceable, untraceable
from .program import Form
from .tracing import Symbol


class _Emitter:
    """An emitter whose handles say only whether a value differs from element to element."""

    def constant(self, number: float, dtype: torch.dtype) -> bool:
        return False

    def apply(self, op: str, dtype: torch.dtype, *operands: Symbol) -> bool:
        return any(operand.handle for operand in operands)


def _refusing(what: str) -> Callable[..., NoReturn]:
    def method(*_: object) -> NoReturn:
        raise untraceable(what)

    return method


class _Checked(Symbol):
    """Also refuses what a kernel would do otherwise than torch, such as `w -= x`."""

    __iadd__, __isub__, __imul__, __itruediv__ = map(_refusing, ("+=", "-=", "*=", "/="))
    __ipow__, __iand__, __ior__, __setitem__ = map(_refusing, ("**=", "&=", "|=", "[...] ="))
    __getitem__, __matmul__, __mod__, __floordiv__ = map(
        _refusing, ("indexing", "matmul", "%", "//")
    )
    __float__, __rpow__ = (
        _refusing("float(), as in a function of math"),
        _refusing("a variable power"),
    )

    view = _refusing("view")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else untraceable(name)

    def to(self, dtype: torch.dtype) -> Any:
        if getattr(dtype, "dtype", dtype) != torch.float32:
            raise untraceable(f"to({dtype})")
        return super().to(torch.float32)


@cache
def check(form: Form, buffers: Sequence[str]) -> None:
    """Raise `Untraceable` unless every backend can run an update."""
    emitter = _Emitter()
    weight, grad, *moments = (
        _Checked(emitter, True, torch.float32) for _ in range(len(buffers) + 2)
    )
    k = {name: _Checked(emitter, False, torch.float32) for name in form.coefficients}
    given = dict(zip(buffers, moments, strict=True))
    result: Any = form.function(weight, grad, given, SimpleNamespace(**k, **dict(form.flags)))
    pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    if not pair or set(result[1]) != set(buffers):
        raise Untraceable(f"It must return the new weight, and a dict of the new {list(buffers)}.")
    for name, value in (("weight", result[0]), *result[1].items()):
        if not (isinstance(value, Symbol) and value.handle and value.dtype == torch.float32):
            raise Untraceable(f"The new {name} must be a float tensor of the parameter's shape.")
