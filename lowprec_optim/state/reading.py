"""Reading one parameter's state, ours or that of the stock class."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..formats.base import FLOATS, Format
from ..formats.layout import LOW
from ..formats.options import LOW_DTYPES, Options, possible
from ..rules.base import Algorithm, Buffer, Group, Role
from ..tensors import shards, xla
from . import checks, names
from .entry import STEP, Entry, Moment, Source
from .stamp import STAMP, Stamp


@cache
def own_keys(algorithm: Algorithm) -> frozenset[str]:
    """Every key that our state of an algorithm can have."""
    formats = [fmt for buffer in algorithm.buffers for fmt in possible(buffer)]
    keys = [key for fmt in formats for key in (*fmt.tensors, fmt.scale_key)]
    return frozenset({STEP, STAMP, LOW, *keys, *algorithm.scalars})


@cache
def stock_keys(algorithm: Algorithm) -> frozenset[str]:
    keys = [buffer.stock_key for buffer in algorithm.buffers]
    return frozenset({STEP, *keys, *algorithm.scalars.values()})


def known_keys(algorithm: Algorithm) -> frozenset[str]:
    return own_keys(algorithm) | stock_keys(algorithm)


def fetch_scales(states: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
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
    return Source.of(key, value)


def read(
    name: str, state: Mapping[str, Any], algorithm: Algorithm, group: Group | None
) -> Entry | None:
    """The entry of a state, or None if it is empty. A `Source` may stand for a tensor.

    Given the group, it also checks that no moment was lost on the way.
    """
    state = {key: value for key, value in state.items() if value is not None}
    if not state:
        return None
    is_stock = any(buffer.stock_key in state for buffer in algorithm.buffers)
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
    for buffer in algorithm.buffers:
        if (key := buffer.stock_key) in state:
            source = _source(f"{name}.{key}", state[key])
            entry.moments[buffer.name] = Moment.of_floats(buffer, source)
        elif found := _read_moment(name, buffer, state):
            entry.moments[buffer.name] = found
    if LOW in state:
        low = entry.low = _source(names.flat_key(name, LOW), state[LOW])
        if low.dtype not in LOW_DTYPES.values():
            raise CheckpointError(f"{low.key!r} is {low.dtype}: it was cast on the way.")
    for key, stock_key in algorithm.scalars.items():
        if (value := state.get(stock_key if is_stock else key)) is not None:
            if not isinstance(value, Tensor | Source):
                value = torch.tensor(checks.number(name + key, value))
            entry.scalars[key] = _source(name + key, value)
    if not is_stock and (strays := state.keys() - {STAMP, *entry.contents()}):
        raise CheckpointError(
            f"{names.flat_key(name, min(strays))!r} belongs to no moment: its buffer is missing, "
            "or was cast on the way."
        )
    if group and STAMP in state:
        stamp = Stamp.unpack(checks.step(name + STAMP, state[STAMP]))
        _check_stamp(name, entry, stamp, algorithm, group)
    elif group:
        _check_present(name, entry, algorithm, group)
    return entry


def _read_moment(name: str, buffer: Buffer, state: Mapping[str, Any]) -> Moment | None:
    formats = [fmt for fmt in possible(buffer) if fmt.key in state]
    keys, scale_key = list(dict.fromkeys(fmt.key for fmt in formats)), possible(buffer)[0].scale_key
    scale, flat = state.get(scale_key), names.flat_key(name, scale_key)
    if len(keys) > 1:
        raise CheckpointError(f"The state of {name!r} has both {keys[0]!r} and {keys[1]!r}.")
    if keys and scale is None:
        raise CheckpointError(f"{flat!r} is missing: the state of {name!r} has no {scale_key!r}.")
    if scale is None:
        return None
    if not keys:
        raise CheckpointError(
            f"{names.flat_key(name, buffer.name)!r} is missing, though its scale is there."
        )
    source = _source(names.flat_key(name, keys[0]), state[keys[0]])
    if not (formats := [fmt for fmt in formats if fmt.dtype == source.dtype]):
        raise CheckpointError(f"{source.key!r} is {source.dtype}, which no moment is stored in.")
    fmt = next((fmt for fmt in formats if fmt.tensors.keys() <= state.keys()), formats[0])
    return Moment(fmt, _sources(name, fmt, source.shape, state), checks.scale(flat, scale))


def _sources(
    name: str, fmt: Format, shape: tuple[int, ...], state: Mapping[str, Any]
) -> dict[str, Source]:
    """What a format reads. Block numbers are checked now, each rank its own part."""
    sources = {}
    for key, spec in fmt.reads.items():
        if key not in state:
            raise CheckpointError(f"{names.flat_key(name, key)!r} is missing.")
        source = sources[key] = _source(names.flat_key(name, key), state[key])
        if (source.dtype, source.shape) != (spec.dtype, spec.shape(shape)):
            raise CheckpointError(
                f"{source.key!r} is {source.dtype} of the shape {list(source.shape)}, not "
                f"{spec.dtype} of the shape {list(spec.shape(shape))}."
            )
    numbers = {key: shards.local(sources[key].read()) for key in fmt.tensors if key != fmt.key}
    if key := fmt.damage({key: xla.copyable(tensor) for key, tensor in numbers.items()}):
        raise CheckpointError(f"{sources[key].key!r} is damaged: no block can have such numbers.")
    return sources


def _check_present(name: str, entry: Entry, algorithm: Algorithm, group: Group) -> None:
    ranks = [
        len(moment.source.shape) + (moment.format.buffer.role is Role.FACTOR)
        for moment in entry.moments.values()
    ]
    for buffer in algorithm.buffers_of(group, max(ranks, default=0)):
        if buffer.name not in entry.moments:
            raise CheckpointError(f"{names.flat_key(name, buffer.name)!r} is missing.")


def _check_stamp(name: str, entry: Entry, stamp: Stamp, algorithm: Algorithm, group: Group) -> None:
    formats = [moment.format for moment in entry.moments.values()]
    if stamp.contents != Stamp.digest(algorithm, formats, entry.low.dtype if entry.low else None):
        _check_present(name, entry, algorithm, group)
        found = [source.key for source in entry.contents().values() if source.shape]
        raise CheckpointError(
            f"The state of {name!r} was saved with other buffers than {found}. If it came through "
            "distributed checkpointing, create the optimizer as it was when it was saved."
        )
    _check_uncast(entry, stamp.dtype)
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


def _check_uncast(entry: Entry, saved: torch.dtype) -> None:
    """Refuse buffers that cannot hold what was saved in them."""
    for moment in entry.moments.values():
        if moment.format.narrows(saved):
            raise CheckpointError(
                f"{moment.source.key!r} is {moment.format.name} but was saved as "
                f"{FLOATS[saved]}: it was cast on the way. With distributed checkpointing, "
                "create the optimizer with the checkpoint's moment_dtype."
            )


def check_against_group(entry: Entry, options: Options) -> None:
    if options.moment_dtype:
        _check_uncast(entry, options.dtype(torch.float32))
