"""Following a live optimizer, ours or a stock one, without changing anything in it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..checkpoint import identify
from ..engine.stepper import Observation, stepper_of
from ..errors import CheckpointError
from ..formats.stored import Stored
from ..rules.base import Algorithm, Group
from ..state import names, stock
from ..state.keys import STEP
from ..state.names import NameTracker
from ..state.record import Record
from ..state.store import is_ours, store_of, unwrap
from ..tensors import shards
from ..torch_private import disable_dynamo

Remove = Callable[[], object]

_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def followed(optimizer: object, follower: str) -> torch.optim.Optimizer:
    """The optimizer inside any wrappers. Raises if it cannot be read."""
    inner = unwrap(optimizer)
    if not isinstance(inner, torch.optim.Optimizer):
        raise TypeError(f"Expected an optimizer, not {type(optimizer).__name__}.")
    if hasattr(inner, "consolidate_state_dict"):  # ZeroRedundancyOptimizer
        raise TypeError(
            f"{type(inner).__name__} keeps no state itself. Give {follower} its .optim."
        )
    check_state(inner, follower, stepped=False)
    return inner


def unreadable(optimizer: object, follower: str) -> TypeError:
    return TypeError(
        f"{follower} follows lowprec_optim's optimizers and those that they replace. It cannot "
        f"read the state of {type(optimizer).__module__}.{type(optimizer).__name__}."
    )


def algorithms(optimizer: torch.optim.Optimizer) -> list[Algorithm]:
    """The algorithm of each group."""
    if is_ours(optimizer):
        return list(map(store_of(optimizer).algorithm_of, optimizer.param_groups))
    keys = {key for state in optimizer.state.values() for key in state}
    return identify.algorithms(optimizer.param_groups, keys)


def settings_of(algorithm: Algorithm, group: Group) -> Group:
    """A copy of a group, since the optimizer may go on to change the group within the step."""
    return {**algorithm.implied, **group}


def check_state(optimizer: torch.optim.Optimizer, follower: str, stepped: bool) -> None:
    """Raise if a class that looked like a stock one keeps its moments in some other way."""
    if is_ours(optimizer):
        return
    try:
        for algorithm, given in zip(algorithms(optimizer), optimizer.param_groups, strict=True):
            group = settings_of(algorithm, given)
            for param in group["params"]:
                if optimizer.state.get(param) or (stepped and param.grad is not None):
                    found = {m.format.buffer for m in moments(optimizer, param, algorithm, group)}
                    if not found.issuperset(algorithm.buffers_of(group, param.ndim)):
                        raise unreadable(optimizer, follower)
    except (CheckpointError, KeyError):
        raise unreadable(optimizer, follower) from None


def name_tracker_of(optimizer: torch.optim.Optimizer) -> NameTracker:
    return store_of(optimizer).names if is_ours(optimizer) else NameTracker()


def named_parameters(groups: Sequence[Group], tracker: NameTracker) -> list[tuple[str, Tensor]]:
    params = [param for group in groups for param in group["params"]]
    return list(zip(names.of_groups(tracker.aligned(groups)), params, strict=True))


def _record(optimizer: torch.optim.Optimizer, param: Tensor) -> Record | None:
    if not is_ours(optimizer):
        return None
    return (store := store_of(optimizer)).record(param, store.group_of(param))


def has_state(optimizer: torch.optim.Optimizer, param: Tensor) -> bool:
    state = optimizer.state.get(param, {})
    return STEP in state or bool(state)


def moments(
    optimizer: torch.optim.Optimizer, param: Tensor, algorithm: Algorithm, group: Group
) -> list[Stored]:
    """The moments in a live state. Each has its scale among its tensors, and nothing is fetched."""
    if record := _record(optimizer, param):
        return [Stored(fmt, record.tensors) for fmt in record.layout.formats]
    # Other libraries hide their own 8-bit formats in subclasses, which claim to be floats.
    items = optimizer.state.get(param, {}).items()
    state = {key: t for key, t in items if type(shards.local(t)) in shards.PLAIN}
    stock_moments = stock.moments_of("", state, algorithm, group, tuple(param.shape)).values()
    return [unscaled(moment.read()) for moment in stock_moments]


def unscaled(moment: Stored) -> Stored:
    """Another library's moment, with a scale of 1 among its tensors."""
    return moment._replace(tensors={**moment.tensors, moment.format.scale_key: _ONE})


def mean_square_weight(optimizer: torch.optim.Optimizer, param: Tensor) -> float:
    """How a live state stores a mean of squares. `state.variance` explains the number."""
    return record.mean_square_weight if (record := _record(optimizer, param)) else 0.0


def before_updates(
    optimizer: torch.optim.Optimizer, observer: Callable[[Observation], None]
) -> Remove:
    """Show an observer the gradients, as they are when some parameters are about to step."""
    if is_ours(optimizer):
        observers = stepper_of(optimizer).observers
        observers.append(observer)
        return partial(observers.remove, observer)
    return optimizer.register_step_pre_hook(partial(_before_stock_step, observer)).remove


@disable_dynamo
def _before_stock_step(
    observer: Callable[[Observation], None], optimizer: Any, args: tuple[Any, ...], kwargs: Any
) -> tuple[tuple[Any, ...], Any] | None:
    """A hook after the step would not do: torch's SGD can overwrite the gradients."""

    @disable_dynamo
    def observe() -> None:
        # GradScaler leaves a fused optimizer to unscale, and to skip a step that overflowed.
        if not getattr(optimizer, "found_inf", None):
            scale = getattr(optimizer, "grad_scale", None)
            groups: list[Group] = optimizer.param_groups
            selection = [(group, group["params"]) for group in groups]
            with torch.no_grad():
                observer(Observation(selection, None if scale is None else 1 / scale))

    def observed_closure() -> object:
        loss = closure()
        observe()
        return loss

    if (closure := args[1] if len(args) > 1 else kwargs.get("closure")) is None:
        observe()
        return None
    if len(args) > 1:
        return (args[0], observed_closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": observed_closure}
