"""A live optimizer's state, into a checkpoint and out of one."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import rules
from ..errors import CheckpointError
from ..formats.options import Options
from ..rules.base import Group
from ..state import building, settings
from ..state.store import Store, store_of
from ..state.view import LiveState
from ..tensors import shards
from ..transaction import Write, commit
from . import file, matching, ranks, state_dict
from .atomic import PathLike
from .model import Checkpoint

Match = Callable[[Checkpoint, Sequence[Group]], Checkpoint]


def state_dict_of(store: Store) -> dict[str, Any]:
    """New dicts with the live tensors. The states of parameters that have left are dropped."""
    with store.ledger.lock:
        groups, indices, states = store.named_groups(), dict[int, int](), dict[Any, Any]()
        first = 0
        for own, group in zip(store.groups, groups, strict=True):
            for index, param in enumerate(own["params"], first):
                if indices.setdefault(id(param), index) == index and param in store.state:
                    states[index] = store.saved(param, own)
            group["params"] = [indices[id(param)] for param in own["params"]]
            first += len(own["params"])
        states |= {k: v for k, v in store.state.items() if not isinstance(k, Tensor | int)}
        result = {"state": states, "param_groups": groups}
        state_dict.complete(result, list(map(store.algorithm_of, store.groups)))
        return result


def checkpoint_of(store: Store) -> Checkpoint:
    """The live state, not copied."""
    return state_dict.read(store.optimizer.state_dict(), store.algorithm_of(store.groups[0]))


def save(optimizer: torch.optim.Optimizer, path: PathLike) -> None:
    """Write an optimizer's state and settings to one safetensors file, atomically.

    If parameters are sharded, call it on every rank. One of them writes the whole state. A step
    in another thread waits until the file is written.
    """
    store = store_of(optimizer)
    with store.ledger.lock:
        ranks.write(store.params(), lambda: checkpoint_of(store), path)


def load(optimizer: torch.optim.Optimizer, path: PathLike) -> None:
    """Load a file from `save`: by name if both sides have names, else by position.

    Raises `CheckpointError`, and changes nothing, if the file is damaged or does not fit. If
    parameters are sharded, call it on every rank.
    """
    restore(store_of(optimizer), lambda: file.read(path), matching.by_name)


def restore(store: Store, read: Callable[[], Checkpoint], match: Match) -> None:
    """Load on all the ranks that share the parameters, or on none."""
    params = store.params()
    peers = ranks.Ranks(params)
    with peers.failing_together():
        checkpoint = read()
        own = list(map(store.algorithm_of, store.groups))
        records = [algorithm.record for algorithm in own]
        if {algorithm.record for algorithm in checkpoint.algorithms} == set(records):
            checkpoint = match(checkpoint, store.named_groups())
        if (found := [algorithm.record for algorithm in checkpoint.algorithms]) != records:
            saved, name = checkpoint.optimizer, rules.class_name(own, store.groups[0])
            saved, name = (saved, name) if saved != name else map(", ".join, (found, records))
            raise CheckpointError(f"A checkpoint of {saved} cannot be loaded into {name}.")
    if peers:
        # Ranks that agree on this much run the same collectives from here on.
        sharded = [i for i, param in enumerate(params) if shards.process_groups(param)]
        peers.check_agreement(ranks.facts_of(checkpoint, sharded))
    with peers.failing_together():
        writes = prepare(store, checkpoint)
    install(store, writes)


@torch.inference_mode(False)
def prepare(store: Store, checkpoint: Checkpoint) -> list[Write]:
    """Check and read a checkpoint whose groups match. Returns the writes that put it in place."""
    ledger, groups, adopted, builds = store.ledger, [], {}, {}
    for index, (own, saved) in enumerate(zip(store.groups, checkpoint.groups, strict=True)):
        before = ledger.adopted.get(index, {})
        group, adopted[index] = settings.merge(own, saved, store.optimizer.defaults, before)
        groups.append(group | dict(ledger.fixed))
        try:
            ledger.check_loaded(store.optimizer, groups[-1], own)
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            raise CheckpointError(f"In group {index} of 'param_groups': {error}") from None
        for param, position in zip(group["params"], saved["params"], strict=True):
            if entry := checkpoint.entries[position]:
                builds[param] = (checkpoint.names[position], entry, index)
    # Sharded ones first: the others may fail on one rank, which then joins no collective.
    loaded: dict[Any, Any] = dict.fromkeys(builds)
    for param in sorted(builds, key=lambda param: not shards.process_groups(param)):
        name, entry, index = builds[param]
        owner = store.owner(param, store.groups[index])
        try:
            Options.of(groups[index]).low_dtype(param.dtype)
        except ValueError as error:
            raise CheckpointError(f"The settings for {name!r} do not fit it: {error}") from None
        state = building.build(name, entry, param, owner.algorithm, groups[index], to_step=False)
        loaded[param] = LiveState.of(state, owner)
    loaded |= copy.deepcopy(checkpoint.extras)
    # In place, so that wrappers and schedulers that hold these see the load.
    targets: list[Any] = [*store.groups, store.state, ledger.adopted]
    pairs = zip(targets, [*groups, loaded, adopted], strict=True)
    return [write for old, new in pairs for write in (Write(old.clear), Write(old.update, new))]


def install(store: Store, writes: Sequence[Write]) -> None:
    with store.ledger.lock:
        commit(writes)
        store.ledger.naming.remember(store.groups)
    store.ledger.after_load(store.optimizer)
