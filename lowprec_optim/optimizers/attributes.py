"""The attributes of an optimizer that do more than hold a value."""

import sys
from typing import Any

from torch import Tensor

from .. import extensions


class BetweenSteps:
    """An attribute that nobody, not even a signal handler, can read in the middle of a step."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, _: type | None = None) -> Any:
        own = {} if optimizer is None else vars(optimizer)
        if self._name not in own:
            raise AttributeError(
                self._name
            )  # A wrapper's `__getattr__` then asks the real optimizer.
        if store := own.get("_store"):
            store.finish_step()
        return own[self._name]

    def __set__(self, optimizer: Any, value: Any) -> None:
        vars(optimizer)[self._name] = value


class Defaults:
    """`defaults`, which a framework reads when it is about to replace the optimizer by another."""

    def __get__(self, optimizer: Any, _: type | None = None) -> Any:
        if optimizer is None or "defaults" not in vars(optimizer):
            raise AttributeError("defaults")
        if check := extensions.defaults_checks.get(sys._getframe(1).f_globals.get("__name__", "")):
            check(optimizer)
        return vars(optimizer)["defaults"]

    def __set__(self, optimizer: Any, value: Any) -> None:
        vars(optimizer)["defaults"] = value


class LastNorm:
    """The last step's norm before clipping. None if it had no `max_grad_norm`.

    Unlike a property, this gives way to a subclass's own attribute of the same name.
    """

    def __get__(self, optimizer: Any, _: type | None = None) -> Tensor | None:
        return None if optimizer is None else optimizer._stepper.grad_norm
