"""Reading one parameter's state, ours or that of the class that ours replaces."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..rules.base import Algorithm, Group
from ..storage import layout, shards
from ..storage.formats import DTYPE_NAMES, DTYPES, FACTORS, SECOND_MOMENTS, Options
from ..storage.layout import LOW, STAMP, STEP, Stamp
from . import checks, names
from .model import Entry, Moment, Source


def own_keys(algorithm: Algorithm) -> set[str]:
    """Every key that our state of an algorithm can have."""
    moments = algorithm.stock_keys
    roots = [layout.buffer_key(moment, True) for moment in moments if moment in SECOND_MOMENTS]
    return {STEP, STAMP, LOW, *moments, *roots, *map(layout.scale_key, moments), *algorithm.scalars}


def stock_keys(algorithm: Algorithm) -> set[str]:
    return {STEP, *algorithm.stock_keys.values(), *algorithm.scalars.values()}


def known_keys(algorithm: Algorithm) -> set[str]:
    return own_keys(algorithm) | stock_keys(algorithm)


def fetch_scalars(states: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Copies of some states with their scales as floats, fetched in one transfer per device."""
    copies = [dict(state) for state in states]
    places: dict[torch.device, list[tuple[dict[str, Any], str]]] = {}
    for state in copies:
        for key, value in state.items():
            if str(key).endswith("_scale") and type(value) is Tensor and not value.ndim:
                checks.has_values(key, value)
                if value.dtype != torch.float32:
                    raise CheckpointError(
                        f"{key!r} is {value.dtype}, not fp32: it was cast on the way."
                    )
                places.setdefault(value.device, []).append((state, key))
    for found in places.values():
        values = torch.stack([state[key] for state, key in found]).cpu().tolist()
        for (state, key), value in zip(found, values, strict=True):
            state[key] = value
    return copies


def _source(key: str, value: object) -> Source:
    checks.has_values(key, value)
    return value._replace(key=key) if isinstance(value, Source) else Source.of(key, value)


def read(name: str, state: Mapping[str, Any], algorithm: Algorithm, group: Group) -> Entry | None:
    """The entry of a state, or None if it is empty. A `Source` may stand for a buffer."""
    state = {key: value for key, value in state.items() if value is not None}
    if not state:
        return None
    is_stock = not state.keys().isdisjoint(algorithm.stock_keys.values())
    if is_stock and STAMP in state:
        raise CheckpointError(
            f"The state of {name!r} mixes torch's keys with ours, as after a full state dict of "
            "torch's optimizer was merged into ours. Convert it first, with lp.convert."
        )
    if unknown := state.keys() - (stock_keys if is_stock else own_keys)(algorithm):
        raise CheckpointError(
            f"The state of {name!r} has keys unknown to {algorithm.name}: "
            f"{sorted(map(str, unknown))}."
        )
    if STEP not in state and (algorithm.stock_step or not is_stock):
        raise CheckpointError(f"{name + '_step'!r} is missing.")
    entry = Entry(checks.step(f"{name}_step", state.get(STEP, 0)))
    for moment, stock_key in algorithm.stock_keys.items():
        if stock_key in state:
            entry.moments[moment] = Moment(_source(f"{name}.{stock_key}", state[stock_key]))
        elif found := _read_moment(name, moment, state):
            entry.moments[moment] = found
    if LOW in state:
        entry.low = _source(names.buffer_key(name, LOW), state[LOW])
    for key, stock_key in algorithm.scalars.items():
        if (value := state.get(stock_key if is_stock else key)) is not None:
            value = (
                value
                if isinstance(value, Tensor)
                else torch.tensor(checks.number(name + key, value))
            )
            entry.scalars[key] = _source(name + key, value)
    checks.dtypes(entry)
    if STAMP in state:
        stamp = Stamp.unpack(checks.step(name + STAMP, state[STAMP]))
        _check_stamp(name, entry, stamp, algorithm, group)
    else:
        _check_present(name, entry, algorithm, group)
    return entry


def _read_moment(name: str, moment: str, state: Mapping[str, Any]) -> Moment | None:
    keys = [key for root in (False, True) if (key := layout.buffer_key(moment, root)) in state]
    scale, scale_key = state.get(layout.scale_key(moment)), names.scale_key(name, moment)
    if len(keys) > 1:
        raise CheckpointError(f"The state of {name!r} has both {keys[0]!r} and {keys[1]!r}.")
    if keys and scale is None:
        raise CheckpointError(
            f"{scale_key!r} is missing: the state of {name!r} has no {layout.scale_key(moment)!r}."
        )
    if scale is None:
        return None
    if not keys:
        raise CheckpointError(
            f"{names.buffer_key(name, moment)!r} is missing, though its scale is there."
        )
    source = _source(names.buffer_key(name, keys[0]), state[keys[0]])
    return Moment(source, checks.scale(scale_key, scale), root=keys[0] != moment)


def _check_present(name: str, entry: Entry, algorithm: Algorithm, group: Group) -> None:
    ranks = [len(moment.source.shape) + (key in FACTORS) for key, moment in entry.moments.items()]
    for moment in algorithm.moments(group, max(ranks, default=0)):
        if moment not in entry.moments:
            raise CheckpointError(f"{names.buffer_key(name, moment)!r} is missing.")


def digest(algorithm: Algorithm, roots: Mapping[str, bool], low: torch.dtype | None) -> int:
    keys = [layout.buffer_key(moment, root) for moment, root in roots.items()]
    return Stamp.digest(algorithm.name, keys, low)


def _check_stamp(name: str, entry: Entry, stamp: Stamp, algorithm: Algorithm, group: Group) -> None:
    roots = {key: moment.root for key, moment in entry.moments.items()}
    if stamp.contents != digest(algorithm, roots, entry.low.dtype if entry.low else None):
        _check_present(name, entry, algorithm, group)
        found = [
            source.key
            for source in (*(m.source for m in entry.moments.values()), entry.low)
            if source
        ]
        raise CheckpointError(
            f"The state of {name!r} was saved with other buffers than {found}. If it came through "
            "distributed checkpointing, create the optimizer as it was when it was saved."
        )
    check_uncast(entry, stamp.dtype)
    entry.template = stamp.template and entry.step <= 1
    if stamp.template and entry.step > 1 and entry.moments:
        decays = group.get("weight_decay") and not group.get("decoupled_weight_decay")
        # By this rank's part alone: reading a state must not be a collective.
        parts = [shards.local(moment.source.read()) for moment in entry.moments.values()]
        if decays or all(part.numel() and not part.any() for part in parts):
            raise CheckpointError(
                f"{name + '_step'!r} is {entry.step}, but the moments are those of a new "
                "optimizer: a partial load left them out. Convert a checkpoint of a torch "
                "optimizer first, with `lowprec-optim convert`."
            )


def check_uncast(entry: Entry, saved: torch.dtype) -> None:
    """Refuse buffers that cannot hold what was saved in them."""
    for key, moment in entry.moments.items():
        dtype = moment.source.dtype
        if key not in FACTORS and dtype != saved and dtype.itemsize <= saved.itemsize:
            raise CheckpointError(
                f"{moment.source.key!r} is {DTYPE_NAMES[dtype]} but was saved as "
                f"{DTYPE_NAMES[saved]}: it was cast on the way. With distributed checkpointing, "
                "create the optimizer with the checkpoint's moment_dtype."
            )


def check_against_group(entry: Entry, options: Options) -> None:
    if options.moment_dtype:
        check_uncast(entry, DTYPES[options.moment_dtype])
