"""The classes that a script finds in the place of torch's.

Each is a subclass of ours. Where ours cannot do what the script asks, the instance falls back: it
turns into one of the stock class, and stays an instance of the stand-in and of the script's own
subclass.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import cache, wraps
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...checkpoint.to_stock import to_torch_state_dict
from ...engine.checks import unsupported_kind
from ...engine.stepper import stepper_of
from ...formats.options import OPTIONS
from ...optimizers import adagrad, adam, muon, rmsprop, sgd
from ...state.store import Store, is_ours
from ...torch_private import INIT_GROUP, without_step_hooks
from . import reporting
from .options import LaunchOptions


def _bad_settings(group: dict[str, Any]) -> Iterator[str]:
    return (f"{key}=True" for key in ("capturable", "differentiable") if group.get(key))


def _obstacles(group: dict[str, Any]) -> Iterator[str]:
    yield from _bad_settings(group)
    for item in group.get("params", ()):
        param = item[1] if isinstance(item, tuple) else item
        if not (isinstance(param, Tensor) and param.requires_grad):
            continue
        if kind := unsupported_kind(param) if param.layout == torch.strided else "sparse":
            yield f"{kind} parameters"


def _overrides_init_group(cls: Any) -> bool:
    """torch.compile puts a wrapper of the stock method on each stand-in, which is no override."""
    if (method := vars(cls).get(INIT_GROUP)) and "stock" in vars(cls):
        return inspect.unwrap(method) is not inspect.unwrap(getattr(cls.stock, INIT_GROUP))
    return method is not None


def _needs_internals(cls: Any) -> str | None:
    """Subclasses of torch's classes often override or call a private method that ours lack."""
    code = getattr(inspect.unwrap(cls.step), "__code__", None)
    overrides = any(_overrides_init_group(c) for c in cls.__mro__ if c not in cls.ours.__mro__)
    if overrides or INIT_GROUP in getattr(code, "co_names", ()):
        return f"{cls.__name__}'s use of {INIT_GROUP}"
    return None


def _listed(params: Any) -> Any:
    """The same parameters or groups, with each iterator turned into a list."""
    if isinstance(params, dict) and "params" in params:
        given = params["params"]
        params["params"] = [given] if isinstance(given, Tensor) else _listed(given)
    elif isinstance(params, Iterable) and not isinstance(params, Tensor | set | dict):
        return [_listed(item) if isinstance(item, dict) else item for item in params]
    return params


@cache
def fallback_class(origin: Any) -> Any:
    """A subclass of `origin` that inherits from the stock class where `origin` does from ours."""
    order, ours = origin.__mro__, origin.ours.__mro__
    before, after = order[: order.index(origin.ours)], order[order.index(origin.ours) :]
    shared = torch.optim.Optimizer.__mro__
    stock = [cls for cls in origin.stock.__mro__ if cls not in shared]
    rest = [cls for cls in after if cls in shared or cls not in ours]

    class Rebasing(type(origin)):  # type: ignore[misc]
        def mro(cls) -> Any:
            # Lightning's wrapper subclasses this class in turn, and needs the usual order.
            return [cls, *before, *stock, *rest] if "origin" in vars(cls) else super().mro()

    return Rebasing(origin.__name__, (origin,), {"origin": origin, "__module__": origin.__module__})


def _blank(origin: Any, fell_back: bool) -> Any:
    """An instance for pickle to fill. Stored pickles name this function."""
    return object.__new__(fallback_class(origin) if fell_back else origin)


class StandIn:
    stock: ClassVar[Any]
    ours: ClassVar[Any]
    origin: ClassVar[Any] = None
    """After a fallback, the class that the script asked for."""

    param_groups: Any
    defaults: Any
    state: Any

    @classmethod
    def translate(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | str:
        """Our class's keywords for the arguments after `params`, or the reason to fall back."""
        names = list(inspect.signature(cls.ours).parameters)[1:]
        if unknown := sorted(kwargs.keys() - {*names}):
            return f"the argument {unknown[0]}"  # A newer torch may have it.
        inspect.signature(cls.ours).bind(None, *args, **kwargs)
        return dict(zip(names, args, strict=False)) | kwargs

    def _start(self, params: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        params, keywords = _listed(params), self.translate(args, kwargs)
        if isinstance(keywords, dict) and not self.origin:
            items = params if isinstance(params, list) else []
            groups = [item for item in items if isinstance(item, dict)] or [{"params": items}]
            found = (why for group in (keywords, *groups) for why in _obstacles(group))
            keywords = _needs_internals(type(self)) or next(found, keywords)
        if self.origin or isinstance(keywords, str):
            self._become_stock(str(keywords))
            self.stock.__init__(self, params, *args, **kwargs)
            return
        for key, value in LaunchOptions.current().keywords.items():
            if keywords.get(key) is None:
                keywords[key] = value
        self.ours.__init__(self, params, **keywords)
        reporting.made(self)

    def _become_stock(self, reason: str) -> None:
        """Become an instance of the stock class. An empty reason gives no warning."""
        if self.origin:
            return
        if is_ours(self):
            self.grad_dtype = None
            Store.alive.discard(vars(self).pop("_store"))
        origin: Any = type(self)
        self.__class__ = fallback_class(origin)
        if reason:
            reporting.fell_back(self, reason)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._before_update()
        # torch wraps each class's `step` in the hooks, and this one has run them already.
        without_step_hooks(super().step.__func__)(self)  # type: ignore[misc]
        return loss

    def _before_update(self) -> None:
        """Fall back if the groups now call for it."""

    def __reduce_ex__(self, _: object) -> Any:
        state = self.__getstate__()
        return _blank, (self.origin or type(self), self.origin is not None), state


class OfTorch(StandIn):
    """torch's classes need nothing but their groups and state, so they can take over later too."""

    max_grad_norm: Any

    def _fall_back(self, reason: str) -> None:
        """Go on as the stock class, with the state so far."""
        extra_bits = any(group["extra_weight_bits"] for group in self.param_groups)
        if self.max_grad_norm is not None or stepper_of(self).backward or extra_bits:
            return  # The script uses features of ours, which must not be dropped.
        saved = to_torch_state_dict(self)  # type: ignore[arg-type]
        for settings in (self.defaults, *self.param_groups):
            for option in OPTIONS:
                settings.pop(option, None)
        takes = inspect.signature(self.stock).parameters
        keywords = {key: value for key, value in self.defaults.items() if key in takes}
        twin = self.stock([dict(group) for group in self.param_groups], **keywords)
        initial = dict(twin.state)  # Adagrad makes its state at once.
        twin.load_state_dict(saved)
        twin.state.update({key: value for key, value in initial.items() if key not in twin.state})
        self._become_stock(reason)
        self.state = twin.state

    def _before_update(self) -> None:
        found = (why for group in self.param_groups for why in _bad_settings(group))
        if not self.origin and (reason := next(found, None)):
            self._fall_back(reason)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self.origin and (reason := next(_obstacles(_listed(param_group)), None)):
            self._fall_back(reason)
        super().add_param_group(param_group)  # type: ignore[misc]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # torch's class, pickled whole by a run without the launcher, is found under our name.
        if not self.origin and "defaults" in state and OPTIONS[0] not in state["defaults"]:
            self._become_stock("an optimizer that torch pickled")
        super().__setstate__(state)  # type: ignore[misc]


class Shareable(OfTorch):
    def share_memory(self) -> None:
        if not self.origin:
            self._fall_back("share_memory()")
        super().share_memory()  # type: ignore[misc]


def stand_in(base: type[StandIn], stock: Any, ours: Any, signature_of: Any = None) -> Any:
    """The class that takes the place of `stock`."""

    @wraps((signature_of or ours).__init__)  # Scripts look for "fused" in it.
    def __init__(self: StandIn, params: Any, *args: Any, **kwargs: Any) -> None:
        self._start(params, args, kwargs)

    members = {"__init__": __init__, "__doc__": stock.__doc__, "__module__": base.__module__}
    return type(stock.__name__, (base, ours), members | {"stock": stock, "ours": ours})


Adam = stand_in(OfTorch, torch.optim.Adam, adam.Adam)
AdamW = stand_in(Adam, torch.optim.AdamW, adam.AdamW)
SGD = stand_in(OfTorch, torch.optim.SGD, sgd.SGD)
RMSprop = stand_in(OfTorch, torch.optim.RMSprop, rmsprop.RMSprop)
Adagrad = stand_in(Shareable, torch.optim.Adagrad, adagrad.Adagrad)
Muon = stand_in(OfTorch, torch.optim.Muon, muon.Muon)

# torch.optim.Adafactor is another algorithm than ours, which follows transformers.
OF_TORCH = {cls.__name__: cls for cls in (AdamW, Adam, SGD, RMSprop, Adagrad, Muon)}
