"""Finding the optimizer inside a framework's wrapper."""

from typing import Any

from .base import Optimizer


def unwrap(optimizer: Any) -> Any:
    """What accelerate's and Lightning's wrappers hold, or else `optimizer` itself."""
    own = getattr(optimizer, "__dict__", {})
    inner = own.get("optimizer", own.get("_optimizer"))
    return unwrap(inner) if hasattr(inner, "param_groups") else optimizer


def ours(optimizer: object) -> Optimizer:
    inner = unwrap(optimizer)
    if not isinstance(inner, Optimizer):
        kind = type(inner)
        raise TypeError(
            f"Expected a lowprec_optim optimizer, not {kind.__module__}.{kind.__name__}."
        )
    return inner
