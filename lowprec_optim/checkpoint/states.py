"""Making one parameter's live state, from an entry or from nothing."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..rules.base import Algorithm
from ..storage import layout, shards, weights, xla
from ..storage.buffers import Stored
from ..storage.formats import FACTORS, Format, Options, compute_dtype
from ..storage.layout import LOW, STAMP, STEP, Slot, Stamp, State
from . import checks, entries, names
from .model import Entry, Moment, Source


def check_shapes(entry: Entry, shape: tuple[int, ...]) -> None:
    wanted = [(m.source, layout.buffer_shape(key, shape)) for key, m in entry.moments.items()]
    wanted += [(entry.low, shape)] if entry.low else []
    wanted += [(source, ()) for source in entry.scalars.values()]
    for source, expected in wanted:
        if source.shape != expected:
            raise CheckpointError(
                f"{source.key!r} has the shape {list(source.shape)}, not {list(expected)}."
            )


def in_format(moment: Moment, fmt: Format) -> tuple[Stored, bool]:
    """A moment in a format, bit for bit if it has it already, and whether it is borrowed."""
    stored = moment.read()
    if (stored.buffer.dtype, stored.root) == (fmt.dtype, fmt.root) and (
        fmt.scaled or stored.scale == 1
    ):
        return stored, moment.source.borrowed
    return stored.convert(fmt), False


def _place(tensor: Tensor, borrowed: bool, param: Tensor) -> Tensor:
    """A tensor of the parameter's shape, as our own, with its device, strides and sharding."""
    model, part = shards.local(param), shards.part_like(tensor, param)
    fits = (
        part.device == model.device
        and part.stride() == model.stride()
        and part.shape == tensor.shape
    )
    if borrowed or not fits:
        part = torch.empty_like(model, dtype=part.dtype).copy_(xla.copyable(part))
    return shards.wrap_like(part, param)


def _zeros(dtype: torch.dtype, param: Tensor) -> Tensor:
    return shards.wrap_like(torch.zeros_like(shards.local(param), dtype=dtype), param)


def _buffer(slot: Slot, moment: Moment | None, param: Tensor) -> tuple[Tensor, float]:
    if moment is None:
        if slot.moment not in FACTORS:
            return _zeros(slot.format.dtype, param), 1.0
        shape = layout.buffer_shape(slot.moment, param.shape)
        return torch.zeros(shape, dtype=slot.format.dtype, device=param.device), 1.0
    stored, borrowed = in_format(moment, slot.format)
    if slot.moment in FACTORS:
        factor = xla.copyable(shards.whole(stored.buffer))
        return factor.to(param.device, copy=borrowed), stored.scale
    return _place(stored.buffer, borrowed, param), stored.scale


def _low(source: Source | None, dtype: torch.dtype, param: Tensor) -> Tensor:
    if source is None:
        return _zeros(dtype, param)
    low = _place(source.read(), source.borrowed, param)
    if low.dtype == dtype:
        return low
    return shards.wrap_like(weights.convert_low(shards.local(low), dtype), param)


@torch.no_grad()
def build(
    name: str,
    entry: Entry,
    param: Tensor,
    algorithm: Algorithm,
    options: Options,
    needed: Iterable[str] = (),
) -> State:
    """A new state with the entry's moments, and zeros for the `needed` ones that it lacks."""
    check_shapes(entry, tuple(param.shape))
    for key, moment in entry.moments.items():
        checks.stays_finite(names.scale_key(name, key), moment)
    present = {*entry.moments, *needed}
    moments = tuple(moment for moment in algorithm.stock_keys if moment in present)
    slots, low = layout.layout_of(moments, options, param.dtype)
    state: State = {STEP: torch.tensor(entry.step, dtype=torch.int64, device="cpu")}
    for slot in slots:
        state[slot.key], scale = _buffer(slot, entry.moments.get(slot.moment), param)
        state[slot.scale_key] = xla.scalar(scale, param.device)
    if low:
        state[LOW] = _low(entry.low, low, param)
    for key in algorithm.scalars:
        state[key] = torch.zeros((), dtype=compute_dtype(param.dtype), device=param.device)
        if key in entry.scalars:
            state[key].copy_(xla.copyable(shards.local(entry.scalars[key].read())))
    contents = entries.digest(algorithm, {slot.moment: slot.format.root for slot in slots}, low)
    stamp = Stamp(contents, options.dtype(param.dtype), entry.template)
    state[STAMP] = torch.tensor(stamp.pack(), dtype=torch.int64, device="cpu")
    return state
