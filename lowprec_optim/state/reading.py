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
from ..tensors import memory, shards, xla
from . import checks, names, stock, variance
from .entry import SHARE, STEP, Entry, Moment, Source
from .stamp import STAMP, Stamp


@cache
def own_keys(algorithm: Algorithm) -> frozenset[str]:
    """Every key that our state of an algorithm can have."""
    formats = [fmt for buffer in algorithm.buffers for fmt in possible(buffer)]
    keys = [key for fmt in formats for key in (*fmt.tensors, fmt.scale_key)]
    return frozenset({STEP, STAMP, LOW, SHARE, *keys, *algorithm.scalars})


@cache
def stock_keys(algorithm: Algorithm) -> frozenset[str]:
    keys = [buffer.stock_key for buffer in algorithm.buffers]
    return frozenset({STEP, *keys, *algorithm.scalars.values()})


@cache
def known_keys(algorithm: Algorithm) -> frozenset[str]:
    return own_keys(algorithm) | stock_keys(algorithm)


def fetch_scales(
    states: Iterable[Mapping[str, Any]], algorithms: Iterable[Algorithm]
) -> list[dict[str, Any]]:
    """Copies of some states with their scales as floats, fetched in one transfer per device."""
    copies = [dict(state) for state in states]
    keys = {f"{buffer.name}_scale" for each in set(algorithms) for buffer in each.buffers}
    places = [
        (state, key)
        for state in copies
        for key, value in state.items()
        if type(value) is Tensor and not value.ndim and key in keys and STAMP in state
    ]
    for state, key in places:
        checks.has_values(key, state[key])
        if (dtype := state[key].dtype) != torch.float32:
            raise CheckpointError(f"{key!r} is {dtype}, not fp32: it was cast on the way.")
    for (state, key), scale in zip(places, memory.fetch([s[k] for s, k in places]), strict=True):
        state[key] = scale
    return copies


def is_placeholder(value: object) -> bool:
    """Whether this is what our state dicts have under a stock key to stop the stock class."""
    return isinstance(value, dict) and not value


def _source(key: str, value: object) -> Source:
    checks.has_values(key, value)
    return Source.of(key, value)


def scalars_of(name: str, state: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Source]:
    """The 0-dim state under the values of `keys`, by our keys."""
    found = {own: state[key] for own, key in keys.items() if key in state}
    for key, value in found.items():
        if not isinstance(value, Tensor | Source):
            value = torch.tensor(checks.number(name + key, value))
        found[key] = _source(name + key, value)
    return found


def read(
    name: str, state: Mapping[str, Any], algorithm: Algorithm, group: Group, live: bool = False
) -> Entry | None:
    """The entry of a state, or None if it is empty. A `Source` may stand for a tensor.

    It also checks that no moment was lost on the way and, unless the state is `live` and so may
    lag behind its group, that none is narrower than the group says.
    """
    entry = read_unchecked(name, state, algorithm, group)
    if entry is None or entry.extras.keys() == state.keys():
        return entry
    if state.get(STAMP) is None:
        _check_present(name, entry, algorithm, group)
    elif number := checks.step(name + STAMP, state[STAMP]):
        stamp = Stamp.unpack(number)
        _check_stamp(name, entry, stamp, algorithm, group)
        entry.share = entry.share or float(stamp.variance)
    else:
        entry.share = variance.share_for(moment.format.buffer for moment in entry.moments.values())
    if not live and (options := Options.of(group)).moment_dtype:
        _check_uncast(entry, options.dtype(torch.float32))
    return entry


def read_unchecked(
    name: str, state: Mapping[str, Any], algorithm: Algorithm, group: Group
) -> Entry | None:
    """`read` for a source that checks by itself that it is whole."""
    known = known_keys(algorithm)
    extras = {key: value for key, value in state.items() if key not in known}
    for key, value in extras.items():
        if isinstance(value, Tensor) and value.layout == torch.strided:
            extras[key] = _source(f"{name}.{key}", value)
    state = {key: value for key, value in state.items() if key in known and value is not None}
    state = {key: value for key, value in state.items() if not is_placeholder(value)}
    if not state:
        return Entry(0, extras=extras) if extras else None
    is_stock = any(buffer.stock_key in state for buffer in algorithm.buffers)
    if is_stock and (ours := state.keys() - stock_keys(algorithm)):
        raise CheckpointError(
            f"The state of {name!r} mixes torch's keys with ours ({min(ours)!r}), as after a full "
            "state dict of torch's optimizer was merged into ours. Use lp.convert first."
        )
    if STEP not in state and (algorithm.stock_step or not is_stock):
        raise CheckpointError(f"{name + '_step'!r} is missing.")
    entry = Entry(checks.step(f"{name}_step", state.get(STEP, 0)), extras=extras)
    if is_stock:
        entry.moments = stock.moments_of(name, state, algorithm, group, ())
        entry.scalars = scalars_of(name, state, algorithm.scalars)
        return entry
    for buffer in algorithm.buffers:
        if found := _read_moment(name, buffer, state):
            entry.moments[buffer.name] = found
    if LOW in state:
        low = entry.low = _source(names.flat_key(name, LOW), state[LOW])
        if low.dtype not in LOW_DTYPES.values():
            raise CheckpointError(f"{low.key!r} is {low.dtype}: it was cast on the way.")
    entry.scalars = scalars_of(name, state, {key: key for key in algorithm.scalars})
    if SHARE in state:
        entry.share = checks.number(name + SHARE, _source(name + SHARE, state[SHARE]).read())
    if strays := state.keys() - {STAMP, SHARE, *entry.contents()}:
        raise CheckpointError(
            f"{names.flat_key(name, min(strays))!r} belongs to no moment: its buffer is missing, "
            "or was cast on the way."
        )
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
        raise CheckpointError(f"{source.key!r} is {source.dtype}, a dtype that no moment has.")
    fmt = next((fmt for fmt in formats if fmt.tensors.keys() <= state.keys()), formats[0])
    scale = checks.scale(flat, scale)
    return Moment(fmt, _sources(name, fmt, source.shape, state), scale, scale)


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
    if damaged := fmt.damage({key: xla.copyable(tensor) for key, tensor in numbers.items()}):
        raise CheckpointError(
            f"{sources[damaged].key!r} is damaged: no block can have such numbers."
        )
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
    if stamp.contents != Stamp.digest(algorithm, entry):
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
