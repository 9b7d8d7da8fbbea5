"""A mean of squares that is stored less the square of its mean, as a variance.

The variance can be far smaller than either, so it would not survive their rounding. Other
libraries, and our state from before format version 2, have the mean of squares itself. In general

    mean of squares = buffer + share * mean^2

where a step needs a share of 1 if it uses the mean, and else of 0.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..formats.base import compute_dtype
from ..rules.base import Buffer
from .entry import Entry, Moment, Source


def share_for(buffers: Iterable[Buffer]) -> float:
    """The share that a step with these buffers needs."""
    means = {buffer.name: buffer.about for buffer in buffers}
    return float(not means.keys().isdisjoint(means.values()))


def of(buffer: Tensor, mean: Tensor, share: float, resolution: float) -> Tensor:
    """The variance, from a decoded buffer with this share and resolution, and the mean."""
    if share == 1:
        return buffer
    # A smaller variance than the buffers can resolve would make the next update g / eps.
    least = (buffer + share * mean.square()) * max(resolution, torch.finfo(buffer.dtype).eps)
    return (buffer - (1 - share) * mean.square()).maximum(least)


def with_share(entry: Entry, share: float) -> Entry:
    """The same moments at a share of 0 or 1. The new buffer is computed when it is read."""
    present, pair = entry.current_share(), entry.square_and_mean()
    if pair is None or present == share:
        return replace(entry, share=share) if pair is None else entry
    square, mean = pair
    dtype, buffer = compute_dtype(square.format.dtype), square.format.buffer

    def read() -> Tensor:
        old, mean_value = square.read().decode(dtype), mean.read().decode(dtype)
        if share:
            return of(old, mean_value, present, square.format.resolution)
        return old + present * mean_value.square()

    new = Moment.of_floats(buffer, Source(square.source.key, square.source.shape, dtype, read))
    unedited = {buffer.name: new, mean.format.buffer.name: replace(mean, read_scale=None)}
    return replace(entry, moments=entry.moments | unedited, share=share)


def with_moments(entry: Entry, changes: Mapping[str, Moment | None]) -> Entry:
    """An entry with some moments replaced or dropped. A mean of squares is given as such."""
    if any(moment.format.buffer.name in changes for moment in entry.square_and_mean() or ()):
        entry = with_share(entry, 0.0)
    moments = {name: moment for name, moment in (entry.moments | dict(changes)).items() if moment}
    return replace(entry, moments=moments, template=entry.template and not changes)
