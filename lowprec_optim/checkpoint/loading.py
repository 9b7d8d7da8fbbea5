"""Loading into a live optimizer. The new state is checked and built whole, and then swapped in."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import rules
from ..errors import CheckpointError
from ..files import PathLike
from ..formats.options import Options
from ..rules.base import Group
from ..state import building, stock
from ..state.store import Store, store_of
from ..state.view import StateView
from ..tensors import shards
from ..torch_private import load_post_hooks
from ..transaction import Write, commit
from . import file, matching, ranks
from .contents import Checkpoint

Match = Callable[[Checkpoint, Sequence[Group]], Checkpoint]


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
        identities = [algorithm.identity for algorithm in own]
        if {algorithm.identity for algorithm in checkpoint.algorithms} == set(identities):
            checkpoint = match(checkpoint, store.named_groups())
        if (found := [algorithm.identity for algorithm in checkpoint.algorithms]) != identities:
            saved, name = checkpoint.optimizer, rules.class_name(own, store.groups[0])
            saved, name = (saved, name) if saved != name else map(", ".join, (found, identities))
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
    groups, adopted, builds = [], {}, {}
    for index, saved in enumerate(checkpoint.groups):
        try:
            group, adopted[index] = store.optimizer._group_after_load(index, saved)
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            raise CheckpointError(f"In group {index} of 'param_groups': {error}") from None
        groups.append(group)
        for param, position in zip(group["params"], saved["params"], strict=True):
            if entry := checkpoint.entries[position]:
                builds[param] = (checkpoint.names[position], entry, index)
    # Sharded parameters go first. Another may fail on one rank, which then joins no collective.
    loaded: dict[Any, Any] = dict.fromkeys(builds)
    for param in sorted(builds, key=lambda param: not shards.process_groups(param)):
        name, entry, index = builds[param]
        algorithm = store.algorithm_of(store.groups[index])
        try:
            Options.of(groups[index]).low_dtype(param.dtype)
        except ValueError as error:
            raise CheckpointError(f"The settings for {name!r} do not fit it: {error}") from None
        record = building.build(name, entry, param, algorithm, groups[index], to_step=False)
        extras, dtype = building.extras_for(param, entry), stock.dtype_for(param.dtype)
        loaded[param] = view = StateView.of(extras, algorithm, store.groups[index], dtype)
        commit(view.installing(record))
    loaded |= copy.deepcopy(checkpoint.extras)
    # These dicts change in place, so that the wrappers and schedulers that hold them see the load.
    targets: list[Any] = [*store.groups, store.state, store.adopted]
    pairs = zip(targets, [*groups, loaded, adopted], strict=True)
    return [write for old, new in pairs for write in (Write(old.clear), Write(old.update, new))]


def install(store: Store, writes: Sequence[Write]) -> None:
    with store.lock:
        commit(writes)
        store.names.remember(store.groups)
        store.optimizer._after_load()
    for hook in load_post_hooks(store.optimizer).values():
        hook(store.optimizer)
