"""Following a live optimizer, ours or a stock one, without changing anything in it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from ..checkpoint import identify
from ..engine.stepper import Stepping
from ..errors import CheckpointError
from ..formats.base import Format
from ..formats.options import possible
from ..formats.stored import Stored
from ..rules.base import Algorithm, Group
from ..state import names, stock
from ..state.entry import SHARE
from ..state.naming import Naming
from ..state.stamp import STAMP, Stamp
from ..state.store import LEDGERS, unwrap
from ..tensors import shards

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
    """One for each group."""
    if optimizer in LEDGERS:
        return list(map(LEDGERS[optimizer].algorithm_of, optimizer.param_groups))
    keys = {key for state in optimizer.state.values() for key in state}
    return identify.algorithms(optimizer.param_groups, keys)


def settings_of(algorithm: Algorithm, group: Group) -> Group:
    """A copy, since an optimizer may go on to change its group within the step."""
    return {**algorithm.implied, **group}


def check_state(optimizer: torch.optim.Optimizer, follower: str, stepped: bool) -> None:
    """Raise if a class that looked like a stock one keeps its moments in some other way."""
    if optimizer in LEDGERS:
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


def naming_of(optimizer: torch.optim.Optimizer) -> Naming:
    return LEDGERS[optimizer].naming if optimizer in LEDGERS else Naming()


def named_parameters(groups: Sequence[Group], naming: Naming) -> list[tuple[str, Tensor]]:
    params = [param for group in groups for param in group["params"]]
    outline = [{**g, "params": range(len(g["params"]))} for g in naming.aligned(groups)]
    return list(zip(names.of_groups(outline), params, strict=True))


@cache
def _formats(algorithm: Algorithm) -> dict[tuple[str, torch.dtype], list[Format]]:
    """The formats that one of our state's tensors can be in, by its key and dtype."""
    formats: dict[tuple[str, torch.dtype], list[Format]] = {}
    for fmt in (fmt for buffer in algorithm.buffers for fmt in possible(buffer)):
        formats.setdefault((fmt.key, fmt.dtype), []).append(fmt)
    return formats


def moments(
    optimizer: torch.optim.Optimizer, param: Tensor, algorithm: Algorithm, group: Group
) -> list[Stored]:
    """The moments in a live state, unchecked. Each has its scale among its tensors."""
    state = dict(optimizer.state.get(param, {}).items())  # Without the view under the stock keys.
    if STAMP in state:
        kinds = ((key, value.dtype) for key, value in state.items() if isinstance(value, Tensor))
        found = (fmt for kind in kinds for fmt in _formats(algorithm).get(kind, ()))
        return [Stored(f, state) for f in found if state.keys() >= f.reads.keys()]
    # Other libraries hide their own 8-bit formats in subclasses, which claim to be floats.
    state = {key: t for key, t in state.items() if type(shards.local(t)) in shards.PLAIN}
    stock_moments = stock.moments_of("", state, algorithm, group, tuple(param.shape)).values()
    read = (moment.read() for moment in stock_moments)
    return [each._replace(tensors={**each.tensors, each.format.scale_key: _ONE}) for each in read]


def mean_share(state: Mapping[str, Any]) -> float:
    """How a live state holds a mean of squares: see `state.variance`."""
    return float(state.get(SHARE, STAMP in state and Stamp.unpack(int(state[STAMP])).variance))


def before_updates(
    optimizer: torch.optim.Optimizer, observer: Callable[[Stepping], None]
) -> Remove:
    """Show an observer the gradients, as they are when some parameters are about to step."""
    if optimizer in LEDGERS:
        observers = LEDGERS[optimizer].observers
        observers.append(observer)
        return partial(observers.remove, observer)
    return optimizer.register_step_pre_hook(partial(_before_stock_step, observer)).remove


@_disable_dynamo
def _before_stock_step(
    observer: Callable[[Stepping], None], optimizer: Any, args: tuple[Any, ...], kwargs: Any
) -> tuple[tuple[Any, ...], Any] | None:
    """A hook after the step would not do: torch's SGD can overwrite the gradients."""

    @_disable_dynamo
    def observe() -> None:
        # GradScaler leaves a fused optimizer to unscale, and to skip a step that overflowed.
        if not getattr(optimizer, "found_inf", None):
            scale = getattr(optimizer, "grad_scale", None)
            groups: list[Group] = optimizer.param_groups
            selection = [(group, group["params"]) for group in groups]
            with torch.no_grad():
                observer(Stepping(selection, None if scale is None else 1 / scale))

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
