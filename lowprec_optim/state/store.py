"""An optimizer's groups and state, as the rest of the library reaches them."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..formats.options import layout_at_rest
from ..rules.base import Algorithm, Group
from ..tensors import memory, shards
from ..transaction import Transaction, Write, commit
from . import building, stock
from .entry import Entry
from .keys import STEP, stock_keys
from .names import NameTracker
from .record import Record
from .view import StateView


class Store:
    """Each optimizer of ours has one. It refers to the optimizer weakly, so that an optimizer that
    is dropped frees its state at once.
    """

    alive: ClassVar["weakref.WeakSet[Store]"] = weakref.WeakSet()

    def __init__(self, optimizer: object, algorithm_of: Callable[[Group], Algorithm]) -> None:
        self._optimizer, self.algorithm_of = weakref.ref(optimizer), algorithm_of
        self.names = NameTracker()
        self.adopted: dict[int, dict[str, Any]] = {}
        """For each group's index, the settings that it has only because a checkpoint had them."""
        self.lock: Any = threading.RLock()
        self._running: Transaction | None = None
        self._positions: dict[int, tuple[int, int, int]] = {}
        """By `id`, where each parameter was last seen: its group's index, its index in that group,
        and its index among all parameters."""
        self.alive.add(self)

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @property
    def groups(self) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = getattr(self.optimizer, "param_groups", [])
        return groups

    @property
    def state(self) -> dict[Any, Any]:
        state: dict[Any, Any] = self.optimizer.state
        return state

    def run(self, transaction: Transaction) -> None:
        """Run a step, such that whoever interrupts it can finish it."""
        try:
            self._running = transaction
            transaction.run()
        finally:
            self._running = transaction or None

    def finish_step(self) -> None:
        """Wait for another thread's step, or complete one that this thread interrupted."""
        if self._running:
            with self.lock, torch.no_grad():
                if transaction := self._running:
                    transaction.finish()
                    self._running = None

    def params(self) -> list[Tensor]:
        return [param for group in self.groups for param in group["params"]]

    def with_state(self) -> Iterator[tuple[Tensor, Group]]:
        """The parameters that have an entry in `optimizer.state`, each with its group."""
        return ((p, group) for group in self.groups for p in group["params"] if p in self.state)

    def _position(self, param: Tensor) -> tuple[int, int, int]:
        groups = self.groups
        if position := self._positions.get(id(param)):
            group, index, _ = position
            there = (p for g in groups[group : group + 1] for p in g["params"][index : index + 1])
            if next(there, None) is param:
                return position
        found = [(p, i, j) for i, group in enumerate(groups) for j, p in enumerate(group["params"])]
        self._positions = {id(p): (i, j, n) for n, (p, i, j) in enumerate(found)}
        if id(param) not in self._positions:
            raise ValueError("This tensor is not one of the optimizer's parameters.")
        return self._positions[id(param)]

    def has(self, param: Tensor) -> bool:
        try:
            return bool(self._position(param))
        except ValueError:
            return False

    def step_count(self, param: Tensor) -> int:
        return int(shards.local(self.state.get(param, {}).get(STEP, 0)))

    def group_of(self, param: Tensor) -> Group:
        return self.groups[self._position(param)[0]]

    def name(self, param: Tensor) -> str:
        """What to call a parameter in an error."""
        group, index, overall = self._position(param)
        names = self.groups[group].get("param_names", ())
        return str(names[index]) if index < len(names) else f"param_{overall}"

    def named_groups(self) -> list[dict[str, Any]]:
        return self.names.aligned(self.groups)

    def set_names(self, names: Mapping[Tensor, str]) -> None:
        """Name the parameters. One that `names` lacks is `param_<index>`."""
        indices = count()
        for group in self.groups:
            group["param_names"] = [names.get(p, f"param_{next(indices)}") for p in group["params"]]
        self.names.remember(self.groups)
        for adopted in self.adopted.values():
            adopted.pop("param_names", None)

    def view(self, param: Tensor, group: Group) -> StateView:
        """A parameter's state. If that is absent or a plain dict, the view is not installed."""
        state, dtype = self.state.get(param, {}), stock.dtype_for(param.dtype)
        return StateView.of(state, self.algorithm_of(group), group, dtype)

    def record(self, param: Tensor, group: Group) -> Record | None:
        """A parameter's stored state, without any edits."""
        return self.view(param, group).record(self.name(param))

    def entry(self, param: Tensor, group: Group) -> Entry | None:
        """A parameter's state with its edits, whoever put it there, but without wrappers' keys."""
        return self.view(param, group).entry(self.name(param), tuple(param.shape))

    def build(self, param: Tensor, group: Group, entry: Entry, to_step: bool = True) -> Record:
        algorithm = self.algorithm_of(group)
        return building.build(self.name(param), entry, param, algorithm, group, to_step)

    def current(self, param: Tensor, group: Group) -> Record | None:
        """A parameter's state with its edits, in the formats that its group now asks for.

        That is the live record if it will do, and otherwise a new one. The state stays as it is.
        """
        view, name = self.view(param, group), self.name(param)
        if not view.edits() and (record := view.record(name)) and record.is_intact:
            layout = layout_at_rest(record.layout.buffers, group, param)
            if record.layout is layout:
                return record.with_own_count(name)
        entry = view.entry(name, tuple(param.shape))
        return self.build(param, group, entry, to_step=False) if entry else None

    def installing(self, param: Tensor, view: StateView, record: Record | None) -> list[Write]:
        """The writes that give a parameter a new record. Whoever holds the view sees the change."""
        kept, extras = record.as_dict() if record else {}, view.extras()
        for key, value in reversed(view.as_stored().items()):
            if memory.is_shared(value) and kept.get(key) is not value and key not in extras:
                problem = (
                    f"{key!r} of {self.name(param)!r} is in shared memory, but its new encoding"
                )
                if key in stock_keys(self.algorithm_of(view.group)):
                    raise RuntimeError(
                        f"{problem} would be private. For A3C or Hogwild, use torch's optimizer."
                    )
                # Merely sending a state dict to another process puts our own tensors there.
                warnings.warn(f"{problem} is private to this process.", stacklevel=2)
                break
        return [*view.installing(record), Write(self.state.__setitem__, param, view)]

    def settle(self, param: Tensor, group: Group) -> None:
        """Encode what was edited under the stock keys, and free the decoded copies."""
        with self.lock:
            view = self.view(param, group)
            if view.edits() or view is not self.state[param]:
                commit(self.installing(param, view, self.current(param, group)))
            view.free_copies()


def unwrap(optimizer: Any) -> Any:
    """The optimizer inside a wrapper such as accelerate's or Lightning's, or else the argument."""
    own = getattr(optimizer, "__dict__", {})
    inner = own.get("optimizer", own.get("_optimizer"))
    return unwrap(inner) if hasattr(inner, "param_groups") else optimizer


def is_ours(optimizer: object) -> bool:
    """Whether this very object, and not one that it wraps, is an optimizer of ours."""
    store = getattr(optimizer, "__dict__", {}).get("_store")
    return isinstance(store, Store) and store.optimizer is optimizer


def store_of(optimizer: object) -> Store:
    if not is_ours(inner := unwrap(optimizer)):
        kind = f"{type(inner).__module__}.{type(inner).__name__}"
        raise TypeError(f"Expected a lowprec_optim optimizer, not {kind}.")
    store: Store = vars(inner)["_store"]
    return store


def name_parameters(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    """Give an optimizer's parameters the names that they have in `model`."""
    inner = unwrap(optimizer)
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    for index, group in enumerate(inner.param_groups):
        for position, param in enumerate(group["params"]):
            if param not in names:
                raise ValueError(
                    f"Parameter {position} of group {index}, of shape "
                    f"{list(param.shape)}, is not in the model."
                )
    if is_ours(inner):
        store_of(inner).set_names(names)
        return
    for group in inner.param_groups:
        group["param_names"] = [names[param] for param in group["params"]]
