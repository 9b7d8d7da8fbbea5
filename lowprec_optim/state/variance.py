"""A mean of squares that is stored as a variance, which is to say less the square of its mean.

Centered RMSprop divides by the variance. That can be far smaller than either of its two terms, so
it would not survive their rounding. Other libraries, and our state from before format version 2,
store the mean of squares itself. In general

    mean of squares = stored value + weight * mean^2

A step needs a weight of 1 if it uses the mean, and else of 0. An edited scale gives other weights.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..formats.base import compute_dtype
from ..formats.layout import Layout
from ..rules.base import Buffer
from .entry import Entry, Moment, Source


def weight_for(buffers: Iterable[Buffer]) -> float:
    """The weight that a step with these moments needs."""
    means = {buffer.name: buffer.centered_on for buffer in buffers}
    return float(not means.keys().isdisjoint(means.values()))


def of(stored: Tensor, mean: Tensor, weight: float, resolution: float) -> Tensor:
    """The variance, from the mean and a decoded value that had this weight and resolution."""
    if weight == 1:
        return stored
    # A smaller variance than the buffers can resolve would make the next update g / eps.
    least = (stored + weight * mean.square()) * max(resolution, torch.finfo(stored.dtype).eps)
    return (stored - (1 - weight) * mean.square()).maximum(least)


def with_weight(entry: Entry, weight: float) -> Entry:
    """The same moments at a weight of 0 or 1. The new value is computed when it is read."""
    present, pair = entry.weight_after_edits(), entry.square_and_mean()
    if pair is None or present == weight:
        return replace(entry, mean_square_weight=weight) if pair is None else entry
    square, mean = pair
    dtype, buffer = compute_dtype(square.format.dtype), square.format.buffer

    def read() -> Tensor:
        old, mean_value = square.read().decode(dtype), mean.read().decode(dtype)
        if weight:
            return of(old, mean_value, present, square.format.resolution)
        return old + present * mean_value.square()

    new = Moment.of_floats(buffer, Source(square.source.key, square.source.shape, dtype, read))
    unedited = {buffer.name: new, mean.format.buffer.name: replace(mean, read_scale=None)}
    return replace(entry, moments=entry.moments | unedited, mean_square_weight=weight)


def before_rounding(entry: Entry, layout: Layout, weight: float) -> Entry:
    """The entry at a weight, if storing it in a layout would round either of the two moments."""
    pair = {moment.format.buffer for moment in entry.square_and_mean() or ()}
    kept = all(entry.has_format(fmt) for fmt in layout.formats if fmt.buffer in pair)
    return entry if kept else with_weight(entry, weight)


def with_moments(entry: Entry, changes: Mapping[str, Moment | None]) -> Entry:
    """An entry with some moments replaced or dropped. A mean of squares is given as such."""
    if any(moment.format.buffer.name in changes for moment in entry.square_and_mean() or ()):
        entry = with_weight(entry, 0.0)
    moments = {name: moment for name, moment in (entry.moments | dict(changes)).items() if moment}
    return replace(entry, moments=moments, is_template=entry.is_template and not changes)
