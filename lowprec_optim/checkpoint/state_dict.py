"""State dicts: reading ours and the stock class's, and the keys that ours adds to torch's."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from .. import rules
from ..callers import frames_of
from ..errors import CheckpointError
from ..formats.base import Format
from ..formats.options import Options
from ..rules.base import Algorithm, Group
from ..rules.declared import DECLARATION
from ..state import checks, names, reading
from ..state.keys import STAMP, STEP, flat_key, is_scale_key, stock_keys
from ..tensors import memory
from . import identify
from .contents import Checkpoint
from .foreign import apex, muon_package, quantized

SNAPSHOT = "scale_snapshot"
ALGORITHMS = "lowprec_algorithms"

ParamState = tuple[dict[str, Any], Sequence[Format]]
"""One parameter's dict, and the formats of its moments."""


def _check_structure(state_dict: object) -> None:
    if not isinstance(state_dict, Mapping):
        raise CheckpointError(f"A state dict should be a dict, not {type(state_dict).__name__}.")
    for key, kind in (("state", Mapping), ("param_groups", Sequence)):
        if not isinstance(state_dict.get(key), kind):
            raise CheckpointError(f"This is no optimizer's state dict: it has no {key!r}.")
    if not isinstance(state_dict.get(SNAPSHOT, {}), Mapping):
        raise CheckpointError(f"{SNAPSHOT!r} should be a dict.")
    check_groups(state_dict["param_groups"])


def _looks_like_state(value: object) -> bool:
    """Whether an entry of "state" that no group lists is a parameter's, and not a wrapper's."""
    stock_keys = {b.stock_key for each in rules.ALGORITHMS.values() for b in each.buffers}
    return isinstance(value, Mapping) and STEP in value and bool({STAMP, *stock_keys} & {*value})


def _split(state_dict: Mapping[str, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The parameters' states, and whatever else is under "state"."""
    listed = {key for group in state_dict["param_groups"] for key in group["params"]}
    states, others = dict[Any, Any](), dict[Any, Any]()
    for key, value in state_dict["state"].items():
        own = key in listed or isinstance(key, int) or _looks_like_state(value)
        if own and not isinstance(value, Mapping):
            raise CheckpointError("'state' should hold a dict for each parameter.")
        (states if own else others)[key] = value
    return states, others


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
        # torch's own classes save names that no longer fit, which are then ignored.
        ours = "moment_dtype" in group
        if not isinstance(given, list | tuple) or (ours and len(given) != len(params)):
            raise CheckpointError("'param_names' should have one name for each of 'params'.")


def settled_groups(
    groups: Sequence[Group], algorithms: Sequence[Algorithm]
) -> list[dict[str, Any]]:
    """The groups with the settings that they imply, and their options in canonical form."""
    settled = []
    for given, algorithm in zip(groups, algorithms, strict=True):
        group = {**given, **{k: v for k, v in algorithm.implied.items() if k not in given}}
        try:
            options = Options.of(group)._asdict()
            algorithm.buffers_of(group, 0)
        except KeyError as error:
            raise CheckpointError(f"{error} is missing from 'param_groups'.") from None
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"In 'param_groups': {error}") from None
        settled.append(group | {key: value for key, value in options.items() if key in group})
    return settled


def _names_in_order(group: Group) -> Group:
    """Distributed checkpointing lists "params" in the loader's order, but not "param_names"."""
    if len(group.get("param_names", group["params"])) != len(group["params"]):
        return {key: value for key, value in group.items() if key != "param_names"}
    given = {names.unwrapped(str(name)): name for name in group.get("param_names", ())}
    if not given or len(given) != len(group["params"]) or given.keys() != set(group["params"]):
        return group
    return {**group, "param_names": [given[key] for key in group["params"]]}


def _as_declared(
    groups: Sequence[Group], states: Mapping[Any, Any], keys: set[str], algorithm: Algorithm
) -> tuple[list[Group], dict[Any, Any]]:
    """The groups and states of another library's optimizer, for a user's class with its keys."""
    found, wanted = keys - {STEP}, set(stock_keys(algorithm))
    if keys and found != wanted:
        raise CheckpointError(
            f"A state dict with the keys {sorted(map(str, found))} cannot be loaded into "
            f"{algorithm.name}, whose buffers are {sorted(wanted)}."
        )
    # An optimizer that keeps no count, such as SGD, only tells its first step from the others.
    count = {STEP: 1} if STEP not in keys else {}
    return (
        [{**group, DECLARATION: algorithm.declaration} for group in groups],
        {key: {**count, **state} if state else state for key, state in states.items()},
    )


def read(state_dict: Mapping[str, Any], loading: Algorithm | None = None) -> Checkpoint:
    """Check a state dict and apply its edited scales. The tensors stay those of the dict."""
    _check_structure(state_dict)
    saved, extras = _split(state_dict)
    state_dict = quantized.as_stock({**state_dict, "state": saved})
    state_dict = muon_package.as_stock(apex.as_stock(state_dict))
    saved = state_dict["state"]
    groups: Sequence[Group] = list(map(_names_in_order, state_dict["param_groups"]))
    keys = {key for state in saved.values() for key, value in state.items() if value is not None}
    if loading and loading.declaration and not any("moment_dtype" in group for group in groups):
        groups, saved = _as_declared(groups, saved, keys, loading)
    algorithms = identify.algorithms(groups, keys, _recorded(state_dict), loading)
    states = dict(zip(saved, reading.fetch_scales(saved.values(), algorithms), strict=True))
    groups = settled_groups(groups, algorithms)
    checkpoint = Checkpoint([], algorithms, names.of_groups(groups), [], extras)
    for group, algorithm in zip(groups, algorithms, strict=True):
        first = len(checkpoint.entries)
        for position, key in enumerate(group["params"], first):
            entry = reading.read(checkpoint.names[position], states.pop(key, {}), algorithm, group)
            checkpoint.entries.append(entry)
        checkpoint.groups.append({**group, "params": list(range(first, len(checkpoint.entries)))})
    if strays := [key for key, state in states.items() if state]:
        raise CheckpointError(
            f"'state' has entries for {strays!r:.200}, which no param group lists."
        )
    _apply_edits(checkpoint, state_dict)
    return checkpoint


def _recorded(state_dict: Mapping[str, Any]) -> list[str] | None:
    record = state_dict.get(ALGORITHMS)
    return [str(key).partition(" ")[2] for key in record] if isinstance(record, Mapping) else None


def _apply_edits(checkpoint: Checkpoint, state_dict: Mapping[str, Any]) -> None:
    moments = checkpoint.moments_by_scale_key()
    snapshot = state_dict.get(SNAPSHOT, {})
    buffers = {buffer.name for each in checkpoint.algorithms for buffer in each.buffers}
    short_keys = {
        f"{name}_{moment}" for name, entry in checkpoint.items() for moment in entry.moments
    }
    of_moment = re.compile(rf"_({'|'.join(buffers) or 'moment1'})(_root)?_(\d|scale)")
    for key, value in state_dict.items():
        if not is_scale_key(key):
            if key in short_keys or of_moment.search(str(key)):
                raise checks.unknown_scale(key, list(moments))
            continue
        if key in snapshot and checks.number(key, value) == checks.number(key, snapshot[key]):
            continue
        if key not in moments:
            raise checks.unknown_scale(key, list(moments))
        moments[key].scale = checks.scale(key, value)


def assemble(
    groups: list[dict[str, Any]],
    algorithms: Sequence[Algorithm],
    states: Mapping[int, ParamState],
    others: Mapping[Any, Any],
) -> dict[str, Any]:
    """Our state dict: torch's two keys, the flat scales, their snapshot, and the algorithms.

    Some stock classes would load it, find none of their keys, and start their moments anew. An
    empty dict under such a key makes their step raise. Distributed checkpointing stores no empty
    dict, so older folders lack nothing. Where it flattens the state, torch 2.9 refuses any dict.
    """
    infos = (f.f_locals.get("info") for f in frames_of("torch.distributed.checkpoint.state_dict"))
    placeholders = not any(getattr(info, "flatten_optimizer_state_dict", False) for info in infos)
    owners = [(key, a) for g, a in zip(groups, algorithms, strict=True) for key in g["params"]]
    scales, left = {}, dict(states)
    for name, (key, algorithm) in zip(names.of_groups(groups), owners, strict=True):
        state, formats = left.pop(key, ({}, ()))
        for fmt in formats:
            if placeholders and algorithm.restarts_silently:
                state[fmt.buffer.stock_key] = {}
            if fmt.shows_scale:
                checks.has_values(fmt.scale_key, state[fmt.scale_key])
                scales[flat_key(name, fmt.scale_key)] = state[fmt.scale_key]
    flat = dict(zip(scales, memory.fetch(list(scales.values())), strict=True))
    return {
        "state": {key: state for key, (state, _) in states.items()} | dict(others),
        "param_groups": groups,
        **flat,
        SNAPSHOT: flat,
        # Distributed checkpointing does not look in older folders for a dict that has no values.
        ALGORITHMS: {f"{index} {each.name}": {} for index, each in enumerate(algorithms)},
    }
