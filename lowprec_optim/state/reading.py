"""Reading one parameter's state from a dict, ours or that of the stock class.

This is the only place that tells a moment's format from keys and dtypes.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..formats.base import FLOATS, Format
from ..formats.layout import LOW
from ..formats.options import LOW_DTYPES, Options, possible_formats
from ..rules.base import Algorithm, Group, Role
from ..tensors import memory, shards
from . import checks, stock, variance
from .entry import Entry, Moment, Source
from .keys import COMPLEX, MEAN_SQUARE_WEIGHT, STAMP, STEP, flat_key, own_keys, stock_keys
from .stamp import Stamp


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


def extras_of(name: str, extras: Mapping[str, Any]) -> dict[str, Any]:
    """Wrappers' entries, with a `Source` for each dense tensor."""
    dense = (k for k, v in extras.items() if isinstance(v, Tensor) and v.layout == torch.strided)
    return {**extras, **{key: _source(f"{name}.{key}", extras[key]) for key in dense}}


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
        entry.mean_square_weight = entry.mean_square_weight or float(stamp.variance)
    else:
        entry.mean_square_weight = variance.weight_for(entry.layout.buffers)
    if not live and (options := Options.of(group)).moment_dtype:
        _check_uncast(entry, options.dtype(torch.float32))
    return entry


def read_unchecked(
    name: str, state: Mapping[str, Any], algorithm: Algorithm, group: Group
) -> Entry | None:
    """`read` without the checks for lost or cast moments. A file has checksums instead."""
    known = own_keys(algorithm).union(stock_keys(algorithm))
    extras = extras_of(name, {key: value for key, value in state.items() if key not in known})
    state = {key: value for key, value in state.items() if key in known and value is not None}
    state = {key: value for key, value in state.items() if not is_placeholder(value)}
    if not state:
        return Entry(0, extras=extras) if extras else None
    is_stock = any(buffer.stock_key in state for buffer in algorithm.buffers)
    if is_stock and (ours := state.keys() - {STEP, *stock_keys(algorithm)}):
        raise CheckpointError(
            f"The state of {name!r} mixes torch's keys with ours ({min(ours)!r}), as after a full "
            "state dict of torch's optimizer was merged into ours. Use lp.convert first."
        )
    if STEP not in state and (algorithm.stock_step or not is_stock):
        raise CheckpointError(f"{name + '_step'!r} is missing.")
    entry = Entry(checks.step(f"{name}_step", state.get(STEP, 0)), extras=extras)
    if is_stock:
        entry.moments = stock.moments_of(name, state, algorithm, group, ())
        entry.scalars = stock.scalars_of(name, state, algorithm.scalars)
        dtypes = (state[b.stock_key].dtype for b in algorithm.buffers if b.stock_key in state)
        entry.complex_dtype = next((dtype for dtype in dtypes if dtype.is_complex), None)
        return entry
    entry.moments = _read_moments(name, algorithm, state)
    if LOW in state:
        low = entry.low = _source(flat_key(name, LOW), state[LOW])
        if low.dtype not in LOW_DTYPES.values():
            raise CheckpointError(f"{low.key!r} is {low.dtype}: it was cast on the way.")
    entry.scalars = stock.scalars_of(name, state, {key: key for key in algorithm.scalars})
    if MEAN_SQUARE_WEIGHT in state:
        entry.mean_square_weight = checks.number(
            name + MEAN_SQUARE_WEIGHT,
            _source(name + MEAN_SQUARE_WEIGHT, state[MEAN_SQUARE_WEIGHT]).read(),
        )
    if COMPLEX in state:
        if (parts := _source(name + COMPLEX, state[COMPLEX])).dtype not in FLOATS:
            raise CheckpointError(f"{parts.key!r} is {parts.dtype}: it was cast on the way.")
        entry.complex_dtype = parts.dtype.to_complex()
    if strays := state.keys() - {STAMP, MEAN_SQUARE_WEIGHT, *entry.contents()}:
        raise CheckpointError(
            f"{flat_key(name, min(strays))!r} belongs to no moment: its buffer is missing, "
            "or was cast on the way."
        )
    return entry


def _read_moments(name: str, algorithm: Algorithm, state: Mapping[str, Any]) -> dict[str, Moment]:
    """Each moment has a scale in every format, so the scales tell which moments there are."""
    moments, candidates = {}, possible_formats(algorithm.buffers).items()
    for buffer, formats in candidates:
        if formats[0].scale_key in state:
            moments[buffer.name] = _read_moment(name, formats, state)
    read = {key for moment in moments.values() for key in moment.format.tensors}
    for buffer, formats in candidates:
        if buffer.name not in moments and any(f.key in state.keys() - read for f in formats):
            scale_key = formats[0].scale_key
            raise CheckpointError(
                f"{flat_key(name, scale_key)!r} is missing: the state of {name!r} has no "
                f"{scale_key!r}."
            )
    return moments


def _read_moment(name: str, candidates: Sequence[Format], state: Mapping[str, Any]) -> Moment:
    formats = [fmt for fmt in candidates if fmt.key in state]
    keys = list(dict.fromkeys(fmt.key for fmt in formats))
    if len(keys) > 1:
        raise CheckpointError(f"The state of {name!r} has both {keys[0]!r} and {keys[1]!r}.")
    if not keys:
        flat = flat_key(name, candidates[0].buffer.name)
        raise CheckpointError(f"{flat!r} is missing, though its scale is there.")
    source = _source(flat_key(name, keys[0]), state[keys[0]])
    if not (formats := [fmt for fmt in formats if fmt.dtype == source.dtype]):
        raise CheckpointError(f"{source.key!r} is {source.dtype}, a dtype that no moment has.")
    fmt = next((fmt for fmt in formats if fmt.tensors.keys() <= state.keys()), formats[0])
    scale = checks.scale(flat_key(name, fmt.scale_key), state[fmt.scale_key])
    moment = Moment(fmt, _sources(name, fmt, source.shape, state), scale, scale)
    checks.block_numbers(moment)
    return moment


def _sources(
    name: str, fmt: Format, shape: tuple[int, ...], state: Mapping[str, Any]
) -> dict[str, Source]:
    """The tensors that a format reads, checked against the shape of the moment."""
    sources = {}
    for key, spec in fmt.reads.items():
        if key not in state:
            raise CheckpointError(f"{flat_key(name, key)!r} is missing.")
        source = sources[key] = _source(flat_key(name, key), state[key])
        if (source.dtype, source.shape) != (spec.dtype, spec.shape(shape)):
            raise CheckpointError(
                f"{source.key!r} is {source.dtype} of the shape {list(source.shape)}, not "
                f"{spec.dtype} of the shape {list(spec.shape(shape))}."
            )
    return sources


def _check_present(name: str, entry: Entry, algorithm: Algorithm, group: Group) -> None:
    ndims = [
        len(moment.source.shape) + (moment.format.buffer.role is Role.FACTOR)
        for moment in entry.moments.values()
    ]
    for buffer in algorithm.buffers_of(group, max(ndims, default=0)):
        if buffer.name not in entry.moments:
            raise CheckpointError(f"{flat_key(name, buffer.name)!r} is missing.")


def _check_stamp(name: str, entry: Entry, stamp: Stamp, algorithm: Algorithm, group: Group) -> None:
    if stamp.contents != Stamp.digest(algorithm, entry.layout):
        _check_present(name, entry, algorithm, group)
        found = [source.key for source in entry.contents().values() if source.shape]
        raise CheckpointError(
            f"The state of {name!r} was saved with other buffers than {found}. If it came through "
            "distributed checkpointing, create the optimizer as it was when it was saved."
        )
    _check_uncast(entry, stamp.dtype)
    entry.is_template = stamp.is_template and entry.step <= 1
    if stamp.is_template and entry.step > 1 and entry.moments:
        decays = group.get("weight_decay") and not group.get("decoupled_weight_decay")
        # Only this rank's shards are looked at, since reading a state must not be a collective.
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
