"""A live optimizer's state, as a state dict, a checkpoint or a file."""

from itertools import count
from typing import Any

import torch
from torch import Tensor

from ..files import PathLike
from ..state import checks, names, reading
from ..state.entry import Entry
from ..state.store import Store, store_of
from . import ranks, state_dict
from .contents import Checkpoint


def _others(store: Store) -> dict[Any, Any]:
    """What wrappers keep in `optimizer.state` under keys that are no parameters."""
    return {key: value for key, value in store.state.items() if not isinstance(key, Tensor | int)}


def state_dict_of(store: Store) -> dict[str, Any]:
    """New dicts with the live tensors. The states of parameters that have left are dropped."""
    with store.lock:
        groups, indices = store.named_groups(), dict[int, int]()
        states, first = dict[int, state_dict.ParamState](), 0
        for own, group in zip(store.groups, groups, strict=True):
            for index, param in enumerate(own["params"], first):
                if indices.setdefault(id(param), index) == index and param in store.state:
                    record, extras = store.current(param, own), store.view(param, own).extras()
                    contents = {**record.as_dict(), **extras} if record else extras
                    states[index] = contents, record.layout.formats if record else ()
            group["params"] = [indices[id(param)] for param in own["params"]]
            first += len(own["params"])
        algorithms = list(map(store.algorithm_of, store.groups))
        return state_dict.assemble(groups, algorithms, states, _others(store))


def checkpoint_of(store: Store) -> Checkpoint:
    """The live state, which is not copied."""
    algorithms = list(map(store.algorithm_of, store.groups))
    if store.optimizer._customizes_state_dict():
        return state_dict.read(store.optimizer.state_dict(), algorithms[0])
    positions, entries = count(), list[Entry | None]()
    groups = state_dict.settled_groups(store.named_groups(), algorithms)
    for group in groups:
        group["params"] = [next(positions) for _ in group["params"]]
    checkpoint = Checkpoint(groups, algorithms, names.of_groups(groups), entries, _others(store))
    listed, saved = [(p, group) for group in store.groups for p in group["params"]], set[int]()
    for name, (param, group) in zip(checkpoint.names, listed, strict=True):
        entries.append(None if id(param) in saved else _entry(store, param, group, name))
        saved.add(id(param))
    return checkpoint


def _entry(store: Store, param: Tensor, group: dict[str, Any], name: str) -> Entry | None:
    record, extras = store.current(param, group), store.view(param, group).extras()
    if not (record or extras):
        return None
    entry = record.entry(name) if record else Entry(0)
    entry.extras = reading.extras_of(name, extras)
    for moment in entry.moments.values():
        checks.block_numbers(moment)  # Whatever is saved must load.
    return entry


def save(optimizer: torch.optim.Optimizer, path: PathLike) -> None:
    """Write an optimizer's state and settings to one safetensors file, atomically.

    If parameters are sharded, call it on every rank. One of them writes the whole state. A step
    in another thread waits until the file is written.
    """
    store = store_of(optimizer)
    with store.lock:
        ranks.write(store.params(), lambda: checkpoint_of(store), path)
