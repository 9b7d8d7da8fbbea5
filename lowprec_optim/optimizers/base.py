"""The base of every optimizer: torch's interface, over the store and the engine."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import extensions, rules, torch_private
from ..backends.runner import Runner
from ..checkpoint import loading, matching, saving
from ..checkpoint import state_dict as state_dicts
from ..checkpoint.contents import Checkpoint
from ..checkpoint.partial_loads import HandedOut
from ..engine import clipping
from ..engine.backward import BackwardHandle
from ..engine.stepper import Stepper
from ..gradients.packer import Packer, parse_grad_dtype
from ..rules.base import Algorithm, Group
from ..state import access
from ..state.store import Store
from ..state.view import StateView
from ..torch_private import disable_dynamo
from . import settings
from .attributes import BetweenSteps, Defaults, LastNorm
from .settings import GradDtype, Storage

_NO_JOINT_NORM = (
    "max_grad_norm does not work with step_in_backward: the joint norm is known only when the last "
    "gradient is. Use step_in_backward(max_tensor_norm=...), which clips each tensor alone, or "
    'grad_dtype="int8" with ordinary steps.'
)


class Optimizer(torch.optim.Optimizer):
    """An optimizer whose moments are stored in a format of the user's choice."""

    _algorithm: ClassVar[Algorithm]
    _fixed: ClassVar[Group] = {}
    """Settings that no checkpoint changes."""
    _variables: ClassVar[tuple[str, ...]] = (settings.VARIABLE,)

    grad_norm = LastNorm()
    defaults: Any = Defaults()
    state: Any = BetweenSteps()
    param_groups: Any = BetweenSteps()

    def __init__(
        self,
        params: ParamsT,
        defaults: Group,
        storage: Storage,
        backend: str | None,
        max_grad_norm: float | None = None,
        grad_dtype: GradDtype = None,
    ) -> None:
        self._set_up(Runner(backend), clipping.parse_limit("max_grad_norm", max_grad_norm))
        self._constructor_params: set[int] | None = set()
        """While the constructor adds groups, the `id` of each parameter so far."""
        # Some of our classes also inherit from the one that they replace, whose setup is not ours.
        torch.optim.Optimizer.__init__(
            self, params, {**defaults, **settings.storage_defaults(storage, self._variables)}
        )
        self._constructor_params = None
        self._show_views()
        self.grad_dtype = grad_dtype

    def _set_up(self, runner: Runner, max_grad_norm: float | None) -> None:
        self._store = Store(self, self._algorithm_of)
        self._stepper = Stepper(self._store, runner)
        self._stepper.max_grad_norm, self._constructor_params = max_grad_norm, None
        self._handed_out: HandedOut | None = None
        """What the last state dict held when it was returned."""

    def _show_views(self) -> None:
        self.state = defaultdict(StateView, self.state)
        self._store.names.remember(self.param_groups)
        for param, group in self._store.with_state():
            self.state[param] = self._store.view(param, group)

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v.as_stored() if isinstance(v, StateView) else v for k, v in self.state.items()}
        return super().__getstate__() | {
            "state": defaultdict(dict, state),
            "_runner": self._stepper.runner,
            "_adopted": self._store.adopted,
            "_max_grad_norm": self._stepper.max_grad_norm,
            "_grad_dtype": self.grad_dtype,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_runner" in state:
            self._set_up(state.pop("_runner"), state.pop("_max_grad_norm", None))
            self._store.adopted = state.pop("_adopted")
        grad_dtype = state.pop("_grad_dtype", self.grad_dtype)
        torch.optim.Optimizer.__setstate__(self, state)
        self._show_views()
        self.grad_dtype = grad_dtype

    @classmethod
    def _algorithm_of(cls, group: Group) -> Algorithm:
        """A class that mixes algorithms tells them apart here."""
        return cls._algorithm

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
            # A subclass has set the attribute before our constructor ran, and clips by itself.
            vars(self)["max_grad_norm"] = value
            return
        limit = clipping.parse_limit("max_grad_norm", value)
        if limit is not None and self._stepper.backward:
            raise ValueError(_NO_JOINT_NORM)
        self._stepper.max_grad_norm = limit

    @property
    def grad_dtype(self) -> GradDtype:
        """How gradients are kept: "int8", or None for as they come. No state dict holds it."""
        return "int8" if self._stepper.packer else None

    @grad_dtype.setter
    def grad_dtype(self, value: GradDtype) -> None:
        stepper, packs = self._stepper, parse_grad_dtype(value)
        if packs and not stepper.packer:
            stepper.packer = Packer(self._store, stepper.runner)
        elif stepper.packer and not packs:
            stepper.packer.hooks.remove()
            stepper.packer = None

    def step_in_backward(self, max_tensor_norm: float | None = None) -> BackwardHandle:
        """From now on, update each parameter during backward and free its gradient at once.

        Go on calling `step()`, which ends the step. Until then, using a gradient raises.
        The handle has `remove()`, and the context
        `paused()` for accumulating gradients.

        Args:
            max_tensor_norm: Clip each parameter's gradient to this norm, on its own.
        """
        if self._stepper.max_grad_norm is not None:
            raise ValueError(_NO_JOINT_NORM)
        if summing := [a.name for a in map(self._algorithm_of, self.param_groups) if a.global_sums]:
            raise ValueError(
                f"{summing[0]} cannot step in backward: it needs sums over all gradients first."
            )
        return BackwardHandle(self._stepper, max_tensor_norm)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # torch checks the group on its own. Whether it must have names is decided here.
        others, self.param_groups = self.param_groups, []
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = others
        algorithm = self._algorithm_of(param_group)
        settings.complete(param_group, self.defaults, algorithm, type(self).__name__)
        if (rules.marked(param_group) or algorithm).identity != algorithm.identity:
            extra = sorted(param_group.keys() - {"params", "param_names", *self.defaults})
            raise ValueError(f"A param group has the settings {extra} of another optimizer.")
        self._check_group(param_group)
        known, new = self._constructor_params, set(map(id, param_group["params"]))
        known = {id(p) for group in others for p in group["params"]} if known is None else known
        if not known.isdisjoint(new):
            raise ValueError("some parameters appear in more than one parameter group")
        settings.align_names(others, param_group, "param_names" in self._store.adopted.get(0, {}))
        others.append(param_group)
        known |= new
        self._store.names.add(param_group, param_group.get("param_names", ()))
        self._stepper.refresh_hooks()

    @disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._stepper.refresh_hooks()
        if self._stepper.backward:
            self._stepper.backward.note_zero_grad(set_to_none)

    def _after_load(self) -> None:
        if self._stepper.backward:
            self._stepper.backward.begin_step()
        self._stepper.refresh_hooks()

    def _check_group(self, group: Group) -> None:
        """Refuse a group that this algorithm cannot step."""

    def _check_arguments(self, group: Group) -> None:
        """Refuse what the constructor would refuse as arguments. As in torch, a group that is
        added may go beyond that, as with a negative `lr` for gradient ascent.
        """

    def _group_after_load(self, index: int, saved: Group) -> tuple[dict[str, Any], dict[str, Any]]:
        """A group with a checkpoint's settings, and the settings that it has only by adoption."""
        own, adopted = self.param_groups[index], self._store.adopted.get(index, {})
        group, adopted = settings.merge(own, saved, self.defaults, adopted)
        self._check_loaded(group := group | dict(self._fixed), own)
        return group, adopted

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

    @disable_dynamo
    def _step(self) -> None:
        for check in extensions.before_step:
            check(self)
        for group in self.param_groups:
            settings.check_no_misplaced(group, vars(self)["defaults"])
        if self._stepper.backward:
            self._stepper.backward.end_step()
        else:
            self._stepper.step_all()
        self._stepper.refresh_hooks()

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        """Decoded fp32 copies of a parameter's moments, by name. Zeros before its first step."""
        return access.moments(self._store, param)

    def set_moments(self, param: Tensor, **moments: Tensor) -> None:
        """Encode new values for some of a parameter's moments. The step count stays."""
        access.set_moments(self._store, param, moments)

    def reset_state(self, param: Tensor) -> None:
        """Forget a parameter's state, so that its next step is its first."""
        self._store.group_of(param)
        self.state.pop(param, None)

    @disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """torch's state dict, plus a `<param>_<moment>_0.SCALE_VALUE` per scaled moment."""
        for hook in torch_private.state_dict_pre_hooks(self).values():
            hook(self)
        state_dict = saving.state_dict_of(self._store)
        self._handed_out = HandedOut(state_dict, self.defaults)
        for after in torch_private.state_dict_post_hooks(self).values():
            if (result := after(self, state_dict)) is not None:
                state_dict = result
        return state_dict

    @disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of ours, or of the class that this one replaces.

        Raises `CheckpointError`, and changes nothing, if it does not fit. If parameters are
        sharded, call it on every rank.
        """
        loading.restore(self._store, lambda: self._read(state_dict), matching.by_position)

    def _read(self, state_dict: dict[str, Any]) -> Checkpoint:
        # torch's own method would cast the buffers and scales to the weights' dtype.
        for hook in torch_private.load_pre_hooks(self).values():
            state_dict = dict(state_dict)
            if (result := hook(self, state_dict)) is not None:
                state_dict = result
        checkpoint = state_dicts.read(state_dict, self._algorithm_of(self.param_groups[0]))
        if self._handed_out:
            self._handed_out.check_filled(state_dict, checkpoint)
        return checkpoint

    def _customizes_state_dict(self) -> bool:
        """Whether a hook or a subclass may change the state dict, so that saves must go by it."""
        hooks = torch_private.state_dict_pre_hooks(self), torch_private.state_dict_post_hooks(self)
        return any(hooks) or getattr(self.state_dict, "__func__", None) is not Optimizer.state_dict

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Paddle's name for `load_state_dict`."""
        self.load_state_dict(state_dict)
