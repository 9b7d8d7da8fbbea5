"""Tracing a user's update with no kernel behind it, to say what is wrong with it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations, islice
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from .composite import Untraceable, untraceable
from .program import Form
from .tracing import Symbol

_MOST_TRACES = 256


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


class _Unknown(Untraceable, AttributeError, KeyError):
    """A name that the update asks for and does not get. `getattr` with a default still works."""

    def __init__(self, kind: str, name: object, known: Iterable[str]) -> None:
        super().__init__(f"There is no {kind} {name!r}. There are {sorted({*known} - {'_'})}.")

    __str__ = Untraceable.__str__  # That of KeyError adds quotes.


class _Coefficients(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise _Unknown("coefficient", name, vars(self))


class _Moments(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise _Unknown("buffer", name, self)


def _trace(form: Form, buffers: Sequence[str]) -> Any:
    emitter = _Emitter()
    weight, grad, *moments = (
        _Checked(emitter, True, torch.float32) for _ in range(len(buffers) + 2)
    )
    k = {name: _Checked(emitter, False, torch.float32) for name in form.coefficients}
    given: Any = _Moments(zip(buffers, moments, strict=True))
    return form.function(weight, grad, given, _Coefficients(**k, **dict(form.flags)))


def check(form: Form, buffers: Sequence[str]) -> None:
    """Raise `Untraceable` unless every backend can run an update."""
    result = _trace(form, buffers)
    pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    if not pair or set(result[1]) != set(buffers):
        raise Untraceable(f"It must return the new weight, and a dict of the new {list(buffers)}.")
    for name, value in (("weight", result[0]), *result[1].items()):
        if not (isinstance(value, Symbol) and value.handle and value.dtype == torch.float32):
            raise Untraceable(f"The new {name} must be a float tensor of the parameter's shape.")


def check_other_flags(form: Form, buffers: Sequence[str]) -> None:
    """Raise `Untraceable` for an operation behind other values of the flags, the nearest first."""
    names = [name for name, _ in form.flags]
    subsets = (each for size in range(len(names)) for each in combinations(names, size + 1))
    for flipped in islice(subsets, _MOST_TRACES):
        flags = tuple((name, value != (name in flipped)) for name, value in form.flags)
        try:
            _trace(form._replace(flags=flags), buffers)
        except Exception as error:
            # These values may never occur together, or may come with further coefficients.
            if type(error) is Untraceable:
                raise Untraceable(f"With the bools {dict(flags)}: {error}") from error
