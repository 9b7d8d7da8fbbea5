"""The torch operations that a kernel makes out of its few primitives."""

import math
from typing import Any

import torch


class Untraceable(TypeError):
    """Something that an element-wise kernel cannot do."""


def untraceable(what: str) -> Untraceable:
    """The error for an operation, with what to write in its place."""
    if what.endswith(("_", "=")):
        instead = "Nothing may change in place: compute a new value, as in `m = beta * m + g`."
    elif what in _REDUCTIONS:
        instead = (
            "Each element is updated on its own. Compute it in an overriding `step` first, and "
            "pass it through the param group to `coefficients`."
        )
    else:
        instead = (
            "If it is of settings and the step count, compute it in `coefficients`. On tensors, "
            "use arithmetic, comparisons, sqrt, abs, sign, clamp, maximum, minimum, lerp and "
            "torch.where."
        )
    return Untraceable(f"`{what}` cannot be traced into a kernel. {instead}")


_REDUCTIONS = (
    *("sum", "mean", "norm", "linalg_norm", "linalg_vector_norm", "std", "var", "dot", "matmul"),
    *("max", "min", "amax", "amin", "any", "all", "median", "numel", "shape", "indexing"),
)


class Composite:
    """The part of `Symbol` that needs no emitter. Arguments are named as in torch."""

    def add(self: Any, other: Any, *, alpha: Any = None) -> Any:
        return self + (other if alpha is None else alpha * other)

    def sub(self: Any, other: Any, *, alpha: Any = None) -> Any:
        return self - (other if alpha is None else alpha * other)

    def addcmul(self: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
        return self + value * tensor1 * tensor2

    def addcdiv(self: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
        return self + value * (tensor1 / tensor2)

    def lerp(self: Any, end: Any, weight: Any) -> Any:
        return self + weight * (end - self)

    def square(self: Any) -> Any:
        return self * self

    def reciprocal(self: Any) -> Any:
        return 1.0 / self

    def rsqrt(self: Any) -> Any:
        return 1.0 / self.sqrt()

    def pow(self: Any, exponent: Any) -> Any:
        if not isinstance(exponent, int | float) or exponent * 4 % 1 or abs(exponent) > 16:
            raise untraceable("a power other than a constant multiple of 1/4, up to 16")
        if exponent <= 0:
            return 1.0 / self.pow(-exponent) if exponent else self.ones_like()
        if exponent % 1:
            return self.sqrt().pow(2 * exponent)
        return self * self.pow(exponent - 1) if exponent > 1 else self * 1

    def sign(self: Any) -> Any:
        return torch.where(self > 0, 1.0, torch.where(self < 0, -1.0, 0.0))

    def clamp(self: Any, min: Any = None, max: Any = None) -> Any:
        value = self if min is None else torch.where(self < min, min, self)
        return value if max is None else torch.where(value > max, max, value)

    def clamp_min(self: Any, min: Any) -> Any:
        return self.clamp(min=min)

    def clamp_max(self: Any, max: Any) -> Any:
        return self.clamp(max=max)

    def relu(self: Any) -> Any:
        return self.clamp(min=0.0)

    def _self_or(self: Any, keep: Any, other: Any) -> Any:
        """`self` where `keep` is true or `self` is NaN, as in torch, and `other` elsewhere."""
        return torch.where(
            keep | self.isnan() if self.dtype.is_floating_point else keep, self, other
        )

    def maximum(self: Any, other: Any) -> Any:
        return self._self_or(self > other, other)

    def minimum(self: Any, other: Any) -> Any:
        return self._self_or(self < other, other)

    def masked_fill(self: Any, mask: Any, value: Any) -> Any:
        return torch.where(mask, value, self)

    def isnan(self: Any) -> Any:
        return self != self

    def isfinite(self: Any) -> Any:
        return self.abs() < math.inf

    def full_like(self: Any, fill_value: Any) -> Any:
        # Made from `self`, so that it has a value for each element.
        return torch.where(self.isnan(), fill_value, fill_value)

    def zeros_like(self: Any) -> Any:
        return self.full_like(0.0)

    def ones_like(self: Any) -> Any:
        return self.full_like(1.0)

    def float(self: Any) -> Any:
        return self.to(torch.float32)

    def type_as(self: Any, other: Any) -> Any:
        return self.to(other.dtype)

    def clone(self: Any) -> Any:
        return self

    __pow__, sgn, clip, detach = pow, sign, clamp, clone
