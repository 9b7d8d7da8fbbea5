"""An optimizer's groups and state, as the rest of the library reaches them."""

import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..formats.options import Options, layout_of
from ..rules.base import Algorithm, Group
from ..tensors import shards
from ..transaction import Transaction
from . import building, reading
from .entry import Entry, Moment, Source, State
from .template import Template


@dataclass
class Ledger:
    """What an optimizer of ours keeps beside torch's attributes."""

    algorithm_of: Callable[[Group], Algorithm]
    fixed: Group
    """Settings that no checkpoint changes."""
    after_load: Callable[[Any], None]
    """Runs the optimizer's hooks."""
    adopted: dict[int, dict[str, Any]]
    """For each group, the settings that it has only because a checkpoint had them."""
    template: Template | None = None
    """The last state dict that was handed out."""
    places: dict[int, tuple[int, int, int]] = field(default_factory=dict)
    """Where each parameter was last seen: its group, its place there, and its place among all."""
    step: Transaction | None = None
    """The step that is under way."""
    observers: list[Callable[..., None]] = field(default_factory=list)
    """What the engine calls before it steps some parameters."""
    lock: Any = field(default_factory=threading.RLock)

    def finish_step(self) -> None:
        """Wait for another thread's step, or complete one that this thread interrupted."""
        if self.step:
            with self.lock, torch.no_grad():
                if step := self.step:
                    step.finish()
                    self.step = None


LEDGERS: "weakref.WeakKeyDictionary[Any, Ledger]" = weakref.WeakKeyDictionary()


def unwrap(optimizer: Any) -> Any:
    """What accelerate's and Lightning's wrappers hold, or else `optimizer` itself."""
    own = getattr(optimizer, "__dict__", {})
    inner = own.get("optimizer", own.get("_optimizer"))
    return unwrap(inner) if hasattr(inner, "param_groups") else optimizer


def store_of(optimizer: object) -> "Store":
    inner = unwrap(optimizer)
    if not (isinstance(inner, torch.optim.Optimizer) and inner in LEDGERS):
        kind = f"{type(inner).__module__}.{type(inner).__name__}"
        raise TypeError(f"Expected a lowprec_optim optimizer, not {kind}.")
    return Store(inner, LEDGERS[inner])


class Store:
    """Made for each use, so that an optimizer is in no reference cycle and is freed at once."""

    def __init__(self, optimizer: torch.optim.Optimizer, ledger: Ledger) -> None:
        self.optimizer, self.ledger, self.algorithm_of = optimizer, ledger, ledger.algorithm_of
        self.groups, self.state = optimizer.param_groups, optimizer.state

    def params(self) -> list[Tensor]:
        return [param for group in self.groups for param in group["params"]]

    def _place(self, param: Tensor) -> tuple[int, int, int]:
        places = self.ledger.places
        if place := places.get(id(param)):
            groups, position = self.groups[place[0] : place[0] + 1], place[1]
            if any(p is param for g in groups for p in g["params"][position : position + 1]):
                return place
        found = [(p, i, j) for i, g in enumerate(self.groups) for j, p in enumerate(g["params"])]
        places = self.ledger.places = {id(p): (i, j, n) for n, (p, i, j) in enumerate(found)}
        if id(param) not in places:
            raise ValueError("This tensor is not one of the optimizer's parameters.")
        return places[id(param)]

    def group_of(self, param: Tensor) -> Group:
        return self.groups[self._place(param)[0]]

    def name(self, param: Tensor) -> str:
        """What to call a parameter in an error."""
        group, position, overall = self._place(param)
        names = self.groups[group].get("param_names", ())
        return str(names[position]) if position < len(names) else f"param_{overall}"

    def entry(self, param: Tensor, group: Group) -> Entry | None:
        """A parameter's state as it is now, whoever put it there."""
        algorithm = self.algorithm_of(group)
        known = reading.known_keys(algorithm)
        state = {key: value for key, value in self.state.get(param, {}).items() if key in known}
        return reading.read(self.name(param), reading.fetch_scales([state])[0], algorithm, group)

    def build(self, param: Tensor, group: Group, entry: Entry, complete: bool = True) -> State:
        """The state that is to replace a parameter's. Other people's keys stay."""
        algorithm = self.algorithm_of(group)
        needed = algorithm.buffers_of(group, param.ndim) if complete else ()
        state = building.build(self.name(param), entry, param, algorithm, Options.of(group), needed)
        known = reading.known_keys(algorithm)
        return state | {k: v for k, v in self.state.get(param, {}).items() if k not in known}

    def conform(self) -> None:
        """Bring the state in line with options or weights that changed since the last step."""
        rebuilt = {}
        for group in self.groups:
            options, algorithm = Options.of(group), self.algorithm_of(group)
            for param in group["params"]:
                if not (state := self.state.get(param)):
                    continue
                present = tuple(
                    b
                    for b in algorithm.buffers
                    if f"{b.name}_scale" in state or b.stock_key in state
                )
                fits = building.has_formats(state, layout_of(present, options, param))
                if not fits and (entry := self.entry(param, group)):
                    rebuilt[param] = self.build(param, group, entry, complete=False)
        self.state.update(rebuilt)

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        group = self.group_of(param)
        entry = self.entry(param, group)
        if entry is None:
            state = self.build(param, group, Entry(0))
            entry = reading.read("", state, self.algorithm_of(group), group) or Entry(0)
        return {key: moment.read().decode() for key, moment in entry.moments.items()}

    def set_moments(self, param: Tensor, moments: Mapping[str, Tensor]) -> None:
        group = self.group_of(param)
        valid = {b.name: b for b in self.algorithm_of(group).buffers_of(group, param.ndim)}
        entry = self.entry(param, group) or Entry(0)
        for key, given in moments.items():
            if key not in valid:
                raise ValueError(f"Invalid moment: {key!r}. This parameter has {list(valid)}.")
            value = torch.as_tensor(given)
            if value.is_complex():
                raise ValueError(f"{key} cannot be complex.")
            if valid[key].squared and shards.whole((value < 0).any()):
                raise ValueError(f"{key} is a mean of squares, and cannot be negative.")
            value = value if value.dtype == torch.float64 else value.float()
            entry.moments[key] = Moment.of_floats(valid[key], Source.of(key, value))
        entry.template = False
        self.state[param] = self.build(param, group, entry)
