"""The base of every optimizer: torch's interface, over the store and the engine."""

import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from .. import rules
from ..backends.runner import Runner
from ..checkpoint import live, matching
from ..checkpoint import state_dict as state_dicts
from ..checkpoint.model import Checkpoint
from ..checkpoint.template import Template
from ..engine import accelerate, clipping, zero
from ..engine.backward import HANDLES, BackwardHandle, end_step
from ..engine.stepper import Stepper
from ..rules.base import Algorithm, Group
from ..state import settings
from ..state.settings import Storage
from ..state.store import LEDGERS, Ledger, Store, store_of, unwrap
from ..state.view import LiveState
from ..transaction import Write, commit

_NO_JOINT_NORM = (
    "max_grad_norm does not work with step_in_backward: the joint norm is known only when the last "
    "gradient is. Use step_in_backward(max_tensor_norm=...), which clips each tensor alone."
)
_UNSET = object()


class _BetweenSteps:
    """An attribute that nobody, not even a signal handler, can read in the middle of a step."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, _: type | None = None) -> Any:
        own = {} if optimizer is None else vars(optimizer)
        if self._name not in own:
            raise AttributeError(self._name)  # Lightning's wrapper then asks the real optimizer.
        if ledger := own.get("_ledger"):
            ledger.finish_step()
        return own[self._name]

    def __set__(self, optimizer: Any, value: Any) -> None:
        vars(optimizer)[self._name] = value


class _Defaults:
    """`defaults`, which accelerate reads when it is about to replace the optimizer."""

    def __get__(self, optimizer: Any, _: type | None = None) -> Any:
        if optimizer is None or "defaults" not in vars(optimizer):
            raise AttributeError("defaults")
        if sys._getframe(1).f_globals.get("__name__") == accelerate.REPLACING_MODULE:
            accelerate.check_replacement(optimizer)
        return vars(optimizer)["defaults"]

    def __set__(self, optimizer: Any, value: Any) -> None:
        vars(optimizer)["defaults"] = value


class _LastNorm:
    """The last step's norm before clipping. None if it had no `max_grad_norm`.

    Unlike a property, this gives way to a subclass's own attribute of the same name.
    """

    def __get__(self, optimizer: Any, _: type | None = None) -> Tensor | None:
        return None if optimizer is None else optimizer._stepper.grad_norm


class Optimizer(torch.optim.Optimizer):
    """An optimizer whose moments are stored in a format of the user's choice."""

    _algorithm: ClassVar[Algorithm]
    _fixed: ClassVar[Group] = {}
    """Settings that no checkpoint changes."""
    _variables: ClassVar[tuple[str, ...]] = (settings.VARIABLE,)

    grad_norm = _LastNorm()
    defaults: Any = _Defaults()
    state: Any = _BetweenSteps()
    param_groups: Any = _BetweenSteps()

    def __init__(
        self,
        params: ParamsT,
        defaults: Group,
        storage: Storage,
        backend: str | None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._set_up(Runner(backend), {})
        self._stepper.max_grad_norm = clipping.parse_limit("max_grad_norm", max_grad_norm)
        # Some of our classes also inherit from the one that they replace, whose setup is not ours.
        torch.optim.Optimizer.__init__(
            self, params, {**defaults, **settings.storage_defaults(storage, self._variables)}
        )
        LEDGERS[self] = self._ledger
        self._store.adopt()

    def _set_up(self, runner: Runner, adopted: dict[int, Any]) -> None:
        cls, self._stepper = type(self), Stepper(runner)
        self._wrapper_limit: object = _UNSET
        """The `max_grad_norm` that accelerate's wrapper had at the last step."""
        self._template: Template | None = None
        """The last state dict that was handed out."""
        self._ledger = Ledger(
            self._algorithm_of, self._fixed, cls._check_loaded, cls._after_load, adopted
        )

    def __getstate__(self) -> dict[str, Any]:
        own: dict[str, Any] = {"_runner": self._stepper.runner, "_adopted": self._ledger.adopted}
        plain = {k: v.plain() if isinstance(v, LiveState) else v for k, v in self.state.items()}
        own |= {"_max_grad_norm": self._stepper.max_grad_norm, "state": defaultdict(dict, plain)}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_runner" in state:
            self._set_up(state.pop("_runner"), state.pop("_adopted"))
            self._stepper.max_grad_norm = state.pop("_max_grad_norm", None)
        torch.optim.Optimizer.__setstate__(self, state)
        LEDGERS[self] = self._ledger
        self.state = defaultdict(LiveState, self.state)
        self._store.adopt()

    @classmethod
    def _algorithm_of(cls, group: Group) -> Algorithm:
        """A class that mixes algorithms tells them apart here."""
        return cls._algorithm

    @property
    def _store(self) -> Store:
        return Store(self, self._ledger)

    @property
    def active_backends(self) -> dict[torch.device, str]:
        """The name of the backend of each device that has stepped."""
        return dict(self._stepper.runner.active)

    @property
    def max_grad_norm(self) -> float | None:
        """The joint norm that each step clips the gradients to. No state dict holds it."""
        own: float | None = vars(self).get("max_grad_norm")
        return own if "max_grad_norm" in vars(self) else self._stepper.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        if "max_grad_norm" in vars(self) or not hasattr(self, "_stepper"):
            vars(self)["max_grad_norm"] = (
                value  # A subclass set it first, and does its own clipping.
            )
            return
        limit = clipping.parse_limit("max_grad_norm", value)
        if limit is not None and unwrap(self) in HANDLES:
            raise ValueError(_NO_JOINT_NORM)
        self._stepper.max_grad_norm = limit

    def step_in_backward(self, max_tensor_norm: float | None = None) -> BackwardHandle:
        """From now on, update each parameter during backward and free its gradient at once.

        Go on calling `step()`, which ends the step. The handle has `remove()`, and the context
        `paused()` for accumulating gradients.

        Args:
            max_tensor_norm: Clip each parameter's gradient to this norm, on its own.
        """
        if self._stepper.max_grad_norm is not None:
            raise ValueError(_NO_JOINT_NORM)
        if surveyed := [a.name for a in map(self._algorithm_of, self.param_groups) if a.survey]:
            raise ValueError(
                f"{surveyed[0]} cannot step in backward: it needs sums over all gradients first."
            )
        return BackwardHandle(store_of(self), self._stepper, max_tensor_norm)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # torch checks the group on its own. Whether it must have names is decided here.
        others, self.param_groups[:] = list(self.param_groups), []
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups[:] = others
        algorithm = self._algorithm_of(param_group)
        settings.complete(param_group, self.defaults, algorithm, type(self).__name__)
        if (rules.marked(param_group) or algorithm).record != algorithm.record:
            extra = sorted(param_group.keys() - {"params", "param_names", *self.defaults})
            raise ValueError(f"A param group has the settings {extra} of another optimizer.")
        self._check_group(param_group)
        if not {p for group in others for p in group["params"]}.isdisjoint(param_group["params"]):
            raise ValueError("some parameters appear in more than one parameter group")
        borrowed = "param_names" in self._ledger.adopted.get(0, {})
        settings.align_names(others, param_group, borrowed)
        self.param_groups.append(param_group)
        if self in LEDGERS:
            self._ledger.naming.remember(self.param_groups)

    def _check_group(self, group: Group) -> None:
        """Refuse a group that this algorithm cannot step."""

    def _check_arguments(self, group: Group) -> None:
        """Refuse what the constructor would refuse as arguments. As in torch, a group that is
        added may go beyond that, as with a negative `lr` for gradient ascent.
        """

    def _check_loaded(self, group: Group, own: Group) -> None:
        """Check the settings that a checkpoint is about to give to the group `own`."""
        settings.check_no_foreign_switch(group, self.defaults)
        # A schedule that ends at 0 can miss it by a rounding error.
        if isinstance(group.get("lr"), float) and -1e-12 < group["lr"] < 0:
            group = {**group, "lr": 0.0}
        self._check_group(group)
        try:
            self._check_arguments(own)
        except ValueError:
            return  # The user has gone beyond the constructor's limits on purpose.
        self._check_arguments(group)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step. `closure`, if given, computes the loss and the gradients first."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @_disable_dynamo
    def _step(self) -> None:
        store, in_backward = self._store, self in HANDLES
        limit = accelerate.wrapper_attributes(self).get("max_grad_norm", self._wrapper_limit)
        if limit is not self._wrapper_limit:
            self.max_grad_norm = self._wrapper_limit = limit
        for group in store.groups:
            settings.check_no_misplaced(group, vars(self)["defaults"])
        zero.check(store, clips=self._stepper.max_grad_norm is not None, in_backward=in_backward)
        if in_backward:
            store.settle(store.params())
            end_step(store)
            if advance := self._algorithm_of(store.groups[0]).advance:
                commit(map(partial(Write, dict.update), store.groups, advance(store.groups, {})))
            return
        try:
            store.ledger.closing = True
            self._stepper.step_all(store)
        finally:
            store.ledger.closing = False

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        """Decoded fp32 copies of a parameter's moments, by name. Zeros before its first step."""
        return self._store.moments(param)

    def set_moments(self, param: Tensor, **moments: Tensor) -> None:
        """Encode new values for some of a parameter's moments. The step count stays."""
        self._store.set_moments(param, moments)

    def reset_state(self, param: Tensor) -> None:
        """Forget a parameter's state, so that its next step is its first."""
        self._store.group_of(param)
        self.state.pop(param, None)

    @_disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """torch's state dict, plus a `<param>_<moment>_0.SCALE_VALUE` per scaled moment."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        state_dict = live.state_dict_of(self._store)
        self._template = Template(state_dict, self.defaults)
        for after in self._optimizer_state_dict_post_hooks.values():
            if (result := after(self, state_dict)) is not None:
                state_dict = result
        return state_dict

    @_disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of ours, or of the class that this one replaces.

        Raises `CheckpointError`, and changes nothing, if it does not fit. If parameters are
        sharded, call it on every rank.
        """
        live.restore(self._store, lambda: self._read(state_dict), matching.by_position)

    def _read(self, state_dict: dict[str, Any]) -> Checkpoint:
        # torch's own method would cast the buffers and scales to the weights' dtype.
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = dict(state_dict)
            if (result := hook(self, state_dict)) is not None:
                state_dict = result
        checkpoint = state_dicts.read(state_dict, self._algorithm_of(self.param_groups[0]))
        if self._template:
            self._template.check_filled(state_dict, checkpoint)
        return checkpoint

    def _after_load(self) -> None:
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Paddle's name for `load_state_dict`."""
        self.load_state_dict(state_dict)
