"""A quick look at every live moment: its scale, its largest element, its inf and NaN."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...formats.base import Format, compute_dtype
from ...formats.stored import Stored
from ...tensors import memory, pieces, shards
from ...tensors.xla import on_xla
from .. import observing, spread
from ..grid import Grid
from .signals import Reading

Key = tuple[str, str]
"""A parameter's name, and one of its moments."""

_SMALL, _STACK = 8192, 256


class Sample(NamedTuple):
    """One value for each key."""

    keys: list[Key]
    scale: NDArray[np.float64]
    absmax: NDArray[np.float64]
    nonfinite: NDArray[np.int64]
    grad_norm: NDArray[np.float64]
    """The gradient's norm in the reading with the largest joint norm. NaN if none was recorded."""
    readings: Sequence[Reading]
    """The loss and the joint norm of each step since the last sample."""


def _fetch(values: list[Tensor], join: Callable[[list[Tensor]], Tensor]) -> NDArray[np.float64]:
    """The numbers in some small tensors, with one wait for each device."""
    devices = [value.device for value in values]
    if len(set(devices)) == 1:
        return join(values).cpu().double().numpy()
    owners = [d for d, value in zip(devices, values, strict=True) for _ in range(value.numel())]
    numbers = np.zeros(len(owners))
    for device in set(devices):
        own = [value for value in values if value.device == device]
        numbers[[owner == device for owner in owners]] = _fetch(own, join)
    return numbers


def _careful_absmax(stored: Stored) -> Tensor:
    """The largest size in this rank's part, with inf for NaN, which XLA's and gloo's max drop."""
    absmax = torch.zeros(
        (), dtype=compute_dtype(stored.dtype), device=shards.local(stored.elements).device
    )
    if stored.format.blocked and (grid := Grid.of(stored.elements)).blocks:
        return absmax + grid.absmax(stored)
    for piece in stored.pieces():
        size = (piece if on_xla(piece) else torch.stack(_ends(piece))).to(absmax.dtype).abs()
        absmax = absmax.maximum(torch.where(size < math.inf, size, math.inf).max())
    return absmax


def _ends(buffer: Tensor) -> tuple[Tensor, Tensor]:
    return torch.aminmax(pieces.in_memory_order([buffer])[0])


def _stacked_maxima(buffers: list[Tensor]) -> Tensor:
    """Without their signs, floats sort as their bits do, with NaN last. Integers are faster."""
    dtype = buffers[0].dtype
    integer = memory.INTEGERS[dtype.itemsize]
    bits = torch.stack(buffers).view(len(buffers), -1).view(integer)
    return bits.bitwise_and_(torch.iinfo(integer).max).amax(dim=1).view(dtype)


def _maxima(moments: Sequence[Stored]) -> NDArray[np.float64]:
    """The largest size in each buffer; not finite if an element is not.

    Small buffers of one kind are stacked, since a call into torch for each would cost more than
    their step.
    """
    buffers = [stored.elements for stored in moments]
    small = defaultdict[object, list[int]](list)
    owners, found, shared = [], list[Tensor](), []
    for index, buffer in enumerate(buffers):
        plain = type(buffer) is Tensor and buffer.is_floating_point() and not on_xla(buffer)
        if not plain or not (count := buffer.numel()):
            owners.append(index)
            found.append(_careful_absmax(moments[index]))
            shared.append((found[-1], shards.process_groups(buffer)))
        elif count <= _SMALL:
            small[buffer.shape, buffer.dtype, buffer.device].append(index)
        else:
            owners += (index, index)
            found += _ends(buffer)
    shards.agree_on_peaks(shared)
    rows = []
    for indices in small.values():
        for start in range(0, len(indices), _STACK):
            owners += (some := indices[start : start + _STACK])
            rows.append(_stacked_maxima([buffers[index] for index in some]))
    sizes = np.abs(np.concatenate([_fetch(found, torch.stack), _fetch(rows, torch.cat)]))
    maxima = np.zeros(len(buffers))
    np.fmax.at(maxima, np.array(owners, int), np.where(np.isnan(sizes), np.inf, sizes))
    return maxima


def sample(
    optimizer: torch.optim.Optimizer, readings: Sequence[Reading], norms: Mapping[int, float]
) -> Sample:
    """Reads the state as it is, and changes nothing. A collective, if the state is sharded."""
    groups, keys, found, own_norms = optimizer.param_groups, [], list[Stored](), []
    pairs = zip(groups, observing.algorithms(optimizer), strict=True)
    settings = [(algorithm, observing.settings_of(algorithm, group)) for group, algorithm in pairs]
    owners = [(algorithm, group) for algorithm, group in settings for _ in group["params"]]
    named = observing.named_parameters(groups, observing.name_tracker_of(optimizer))
    for (name, param), owner in zip(named, owners, strict=True):
        for moment in observing.moments(optimizer, param, *owner):
            keys.append((name, moment.format.buffer.name))
            found.append(moment)
            own_norms.append(norms.get(id(param), math.nan))
    given = [moment.tensors[moment.format.scale_key] for moment in found]
    maxima, nonfinite = _maxima(found), np.zeros(len(keys), np.int64)
    for index in np.flatnonzero(~np.isfinite(maxima)):
        measured = spread.measure(found[index].each(shards.whole))
        maxima[index], nonfinite[index] = measured.peak, measured.nonfinite
    scales, absmax = _fetch(given, torch.stack), np.zeros(len(keys))
    by_format = defaultdict[Format, list[int]](list)
    for position, stored in enumerate(found):
        by_format[stored.format].append(position)
    for fmt, own in by_format.items():
        unit = fmt.unit(torch.from_numpy(scales[own]))
        absmax[own] = fmt.to_moment(torch.from_numpy(maxima[own]) * unit).numpy()
    return Sample(keys, scales, absmax, nonfinite, np.array(own_norms), readings)
