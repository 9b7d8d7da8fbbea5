"""An optimizer's groups and state, as the rest of the library reaches them."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import compress, count, repeat
from typing import Any

import torch
from torch import Tensor

from ..formats.base import compute_dtype
from ..formats.options import Options, layout_of
from ..rules.base import Algorithm, Group
from ..tensors import memory, shards
from ..transaction import Transaction, Write, commit
from . import building, reading, variance
from .entry import STEP, Entry, Moment, Source, State
from .naming import Naming
from .stamp import STAMP, Stamp
from .view import LiveState, Owner, view_keys


@dataclass
class Ledger:
    """What an optimizer of ours keeps beside torch's attributes."""

    algorithm_of: Callable[[Group], Algorithm]
    fixed: Group
    """Settings that no checkpoint changes."""
    check_loaded: Callable[[Any, Group, Group], None]
    """The optimizer's check of the settings that a checkpoint gives to a group."""
    after_load: Callable[[Any], None]
    """Runs the optimizer's hooks."""
    adopted: dict[int, dict[str, Any]]
    """For each group, the settings that it has only because a checkpoint had them."""
    places: dict[int, tuple[int, int, int]] = field(default_factory=dict)
    """Where each parameter was last seen: its group, its place there, and its place among all."""
    naming: Naming = field(default_factory=Naming)
    step: Transaction | None = None
    """The step that is under way."""
    observers: list[Callable[..., None]] = field(default_factory=list)
    """What the engine calls before it steps some parameters."""
    closing: bool = False
    """Whether the next parameters to step are all, so that the groups' own counts advance too."""
    lock: Any = field(default_factory=threading.RLock)

    def run(self, transaction: Transaction) -> None:
        """Run a step, such that whoever interrupts it can finish it."""
        try:
            self.step = transaction
            transaction.run()
        finally:
            self.step = transaction or None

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

    def named_groups(self) -> list[dict[str, Any]]:
        return self.ledger.naming.aligned(self.groups)

    def set_names(self, names: Mapping[Tensor, str]) -> None:
        """Name the parameters. One that `names` lacks is `param_<index>`."""
        indices = count()
        for group in self.groups:
            group["param_names"] = [names.get(p, f"param_{next(indices)}") for p in group["params"]]
        self.ledger.naming.remember(self.groups)
        for adopted in self.ledger.adopted.values():
            adopted.pop("param_names", None)

    def owner(self, param: Tensor, group: Group) -> Owner:
        return Owner(self.algorithm_of(group), group, compute_dtype(param.dtype))

    def _live(self, param: Tensor, group: Group) -> LiveState:
        return LiveState.of(self.state.get(param, {}), self.owner(param, group))

    def entry(self, param: Tensor, group: Group) -> Entry | None:
        """A parameter's state as it is now, whoever put it there, without other people's keys."""
        owner, shape = self.owner(param, group), tuple(param.shape)
        return self._live(param, group).entry(self.name(param), owner, shape)

    def build(self, param: Tensor, group: Group, entry: Entry, to_step: bool = True) -> State:
        """The state that is to replace a parameter's. Other people's keys stay."""
        algorithm = self.algorithm_of(group)
        state = building.build(self.name(param), entry, param, algorithm, group, to_step)
        known = reading.known_keys(algorithm)
        return state | {k: v for k, v in self.state.get(param, {}).items() if k not in known}

    def installing(self, param: Tensor, group: Group, contents: State) -> list[Write]:
        """The writes that give a parameter a new state, in its old dict where that can be."""
        old, known = self.state.get(param, {}), reading.known_keys(self.algorithm_of(group))
        plain = self._live(param, group).plain()
        shared = [k for k, v in plain.items() if memory.is_shared(v) and contents.get(k) is not v]
        if ours := [key for key in shared if key in known]:
            key = ours[-1]
            problem = f"{key!r} of {self.name(param)!r} is in shared memory, but its new encoding"
            if key in view_keys(self.algorithm_of(group)):
                raise RuntimeError(
                    f"{problem} would be private. For A3C or Hogwild, use torch's optimizer."
                )
            # Merely sending a state dict to another process puts our own tensors there.
            warnings.warn(f"{problem} is private to this process.", stacklevel=2)
        state = old if isinstance(old, LiveState) else LiveState()
        writes = state.replacing(contents, self.owner(param, group))
        return [*writes, Write(self.state.__setitem__, param, state)]

    def adopt(self) -> None:
        """Give a view to states that came as plain dicts."""
        self.state.default_factory = LiveState
        self.ledger.naming.remember(self.groups)
        for group in self.groups:
            for param in filter(self.state.get, group["params"]):
                self.state[param] = self._live(param, group)

    def settle(self, params: Iterable[Tensor], everything: bool = False) -> None:
        """Encode what was edited under the stock keys, and free the decoded copies.

        With `everything`, do so for plain dicts and states in the stock layout too.
        """
        params = list(params)
        states = list(map(self.state.get, params))
        wanted = states if everything else map(getattr, states, repeat("pending"), repeat(False))
        for param in compress(params, wanted):
            with self.ledger.lock:
                group = self.group_of(param)
                commit(self.installing(param, group, self.saved(param, group)))

    def saved(self, param: Tensor, group: Group) -> State:
        """A parameter's state as a plain dict, in the formats that its group now asks for.

        It has the live tensors if they will do, and else only new ones. The state stays as it is.
        """
        live, algorithm = self._live(param, group), self.algorithm_of(group)
        present = tuple(b for b in algorithm.buffers if f"{b.name}_scale" in live)
        options = Options.of(group)
        if live.keys().isdisjoint(reading.known_keys(algorithm)):
            return dict(live)
        layout = layout_of(present, options, param)
        counted = STAMP in live and getattr(live.get(STEP), "dtype", None) is torch.int64
        fits = counted and building.has_formats(live, layout) and not live.edits()
        if fits and live[STAMP]:
            return dict(live)
        entry = self.entry(param, group)
        if fits and entry and not live[STAMP]:
            return {**live, STAMP: Stamp.of(entry, algorithm, options.dtype(param.dtype))}
        return self.build(param, group, entry or Entry(0), to_step=False)

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        group = self.group_of(param)
        entry = self.entry(param, group)
        if not (entry and entry.moments):
            state = self.build(param, group, Entry(0))
            entry = reading.read("", state, self.algorithm_of(group), group) or Entry(0)
        moments = variance.with_share(entry, 0.0).moments
        return {key: moment.read().decode() for key, moment in moments.items()}

    def set_moments(self, param: Tensor, moments: Mapping[str, Tensor]) -> None:
        group = self.group_of(param)
        valid = {b.name: b for b in self.algorithm_of(group).buffers_of(group, param.ndim)}
        changes = {}
        for key, given in moments.items():
            if key not in valid:
                raise ValueError(f"Invalid moment: {key!r}. This parameter has {list(valid)}.")
            value = torch.as_tensor(given)
            if value.is_complex():
                raise ValueError(f"{key} cannot be complex.")
            if valid[key].squared and shards.whole((value < 0).any()):
                raise ValueError(f"{key} is a mean of squares, and cannot be negative.")
            value = value if value.dtype == torch.float64 else value.float()
            changes[key] = Moment.of_floats(valid[key], Source.of(key, value))
        with self.ledger.lock:
            entry = variance.with_moments(self.entry(param, group) or Entry(0), changes)
            commit(self.installing(param, group, self.build(param, group, entry)))
