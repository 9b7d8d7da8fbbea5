"""State dicts: reading ours and torch's, the flat scale keys, and writing torch's."""

import copy
import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..rules.base import Group
from ..storage import layout
from ..storage.formats import HALVES, OPTIONS, Options
from . import checks, entries, names
from .model import Checkpoint, Entry, algorithm_of

SNAPSHOT = "scale_snapshot"


def _check_outline(state_dict: object) -> None:
    if not isinstance(state_dict, Mapping):
        raise CheckpointError(f"A state dict should be a dict, not {type(state_dict).__name__}.")
    for key, kind in (("state", Mapping), ("param_groups", Sequence)):
        if not isinstance(state_dict.get(key), kind):
            raise CheckpointError(f"This is no optimizer's state dict: it has no {key!r}.")
    if not all(isinstance(state, Mapping) for state in state_dict["state"].values()):
        raise CheckpointError("'state' should hold a dict for each parameter.")
    if not isinstance(state_dict.get(SNAPSHOT, {}), Mapping):
        raise CheckpointError(f"{SNAPSHOT!r} should be a dict.")
    check_groups(state_dict["param_groups"])


def check_groups(groups: Sequence[Any]) -> None:
    if not groups:
        raise CheckpointError("'param_groups' is empty.")
    for group in groups:
        params = group.get("params") if isinstance(group, Mapping) else None
        if not isinstance(params, list | tuple) or not all(
            isinstance(p, int | str) for p in params
        ):
            raise CheckpointError("Each of 'param_groups' should list the ids of its 'params'.")
        given = group.get("param_names", params)
        if not isinstance(given, list | tuple) or len(given) != len(params):
            raise CheckpointError("'param_names' should have one name for each of 'params'.")
        if algorithm_of(group) is not algorithm_of(groups[0]):
            raise CheckpointError("'param_groups' mixes the groups of different optimizers.")
        try:
            Options.of(group)
            algorithm_of(group).moments(group, 0)
        except KeyError as error:
            raise CheckpointError(f"{error} is missing from 'param_groups'.") from None
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"In 'param_groups': {error}") from None


def _names_in_order(group: Group) -> Group:
    """Distributed checkpointing lists "params" in the loader's order, but not "param_names"."""
    given = {names.unwrapped(str(name)): name for name in group.get("param_names", ())}
    if not given or len(given) != len(group["params"]) or given.keys() != set(group["params"]):
        return group
    return {**group, "param_names": [given[key] for key in group["params"]]}


def read(state_dict: Mapping[str, Any]) -> Checkpoint:
    """Check a state dict and apply its edited scales. The tensors stay those of the dict."""
    _check_outline(state_dict)
    saved_groups = [_names_in_order(group) for group in state_dict["param_groups"]]
    algorithm, param_names = algorithm_of(saved_groups[0]), names.of_groups(saved_groups)
    states = dict(
        zip(state_dict["state"], entries.fetch_scalars(state_dict["state"].values()), strict=True)
    )
    checkpoint = Checkpoint([], param_names, [])
    for group in saved_groups:
        first, options = len(checkpoint.entries), Options.of(group)
        for position, key in enumerate(group["params"], first):
            entry = entries.read(param_names[position], states.pop(key, {}), algorithm, group)
            if entry:
                entries.check_against_group(entry, options)
            checkpoint.entries.append(entry)
        spelled = {key: value for key, value in options._asdict().items() if key in group}
        checkpoint.groups.append(
            {**group, **spelled, "params": list(range(first, len(checkpoint.entries)))}
        )
    if strays := [key for key, state in states.items() if state]:
        raise CheckpointError(
            f"'state' has entries for {strays!r:.200}, which no param group lists."
        )
    _apply_edits(checkpoint, state_dict)
    return checkpoint


def _apply_edits(checkpoint: Checkpoint, state_dict: Mapping[str, Any]) -> None:
    moments = checkpoint.moments_by_scale_key()
    snapshot = state_dict.get(SNAPSHOT, {})
    for key, value in state_dict.items():
        if "SCALE_VALUE" not in str(key).upper():
            continue
        if key in snapshot and checks.number(key, value) == checks.number(key, snapshot[key]):
            continue
        if key not in moments:
            raise unknown_scale(key, list(moments))
        moments[key].scale = checks.scale(key, value)


def unknown_scale(key: object, known: Sequence[str]) -> CheckpointError:
    nearest = difflib.get_close_matches(str(key), known, n=1, cutoff=0)
    hint = f"The nearest is {nearest[0]!r}." if nearest else "There are none before the first step."
    return CheckpointError(f"{key!r} is not the scale of any moment. {hint}")


def add_scale_keys(state_dict: dict[str, Any]) -> None:
    """Give a state dict of ours its flat keys, and their snapshot."""
    groups = state_dict["param_groups"]
    ids = [key for group in groups for key in group["params"]]
    named = dict(zip(reversed(ids), reversed(names.of_groups(groups)), strict=True))
    stateful = [key for key in state_dict["state"] if key in named]
    flat = {}
    for key, state in zip(
        stateful, entries.fetch_scalars(state_dict["state"][k] for k in stateful), strict=True
    ):
        for moment in algorithm_of(groups[0]).stock_keys:
            buffer = state.get(moment, state.get(layout.buffer_key(moment, root=True)))
            if buffer is not None and buffer.dtype in HALVES:
                flat[names.scale_key(named[key], moment)] = state[layout.scale_key(moment)]
    state_dict.update(flat)
    state_dict[SNAPSHOT] = flat


def to_stock(
    checkpoint: Checkpoint, dtype_of: Callable[[int], torch.dtype] = lambda _: torch.float32
) -> dict[str, Any]:
    """The state dict of the class that ours replaces, with decoded copies of the moments."""
    algorithm = checkpoint.algorithm

    def state_of(entry: Entry, dtype: torch.dtype) -> dict[str, Any]:
        state: dict[str, Any] = {}
        if algorithm.stock_step is Tensor:
            state["step"] = torch.tensor(entry.step, dtype=torch.float32, device="cpu")
        elif algorithm.stock_step:
            state["step"] = entry.step
        for key, moment in entry.moments.items():
            state[algorithm.stock_keys[key]] = moment.read().decode(dtype)
        for key, source in entry.scalars.items():
            state[algorithm.scalars[key]] = source.read().clone()
        return state

    return {
        "state": {
            position: state_of(entry, dtype_of(position))
            for position, entry in enumerate(checkpoint.entries)
            if entry and entry.moments
        },
        "param_groups": [
            {key: copy.deepcopy(value) for key, value in group.items() if key not in OPTIONS}
            for group in checkpoint.groups
        ],
    }
