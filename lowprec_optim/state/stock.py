"""One parameter's moments as the stock class has them, under its keys.

Buffers that share a key are stacked there, and one with a `stock_stride` is flat.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..formats.base import compute_dtype
from ..rules.base import Algorithm, Buffer, Group
from ..tensors import complex_views, shards
from ..torch_private import sparse_parts
from . import checks, variance
from .entry import Entry, Moment, Source, State
from .keys import STEP, buffers_by_stock_key


def dtype_for(weight_dtype: torch.dtype) -> torch.dtype:
    """The dtype that a parameter's moments are decoded to."""
    dtype = compute_dtype(weight_dtype.to_real())
    return dtype.to_complex() if weight_dtype.is_complex else dtype


def decoded(moment: Moment, dtype: torch.dtype) -> Tensor:
    """A copy of a moment. A complex parameter's takes a complex dtype."""
    return complex_views.as_dtype(moment.read().decode(dtype.to_real()), dtype)


def tensor_of(
    entry: Entry, buffers: tuple[Buffer, ...], group: Group, dtype: torch.dtype
) -> Tensor:
    """A decoded copy of the buffers that share one key."""
    moments = variance.with_weight(entry, 0.0).moments
    tensors = [decoded(moments[buffer.name], dtype) for buffer in buffers]
    if stride := buffers[0].stock_stride:
        return shards.whole(tensors[0]).flatten()[:: stride(group)].contiguous()
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0]


def meta_tensor_of(
    elements: Tensor, buffers: tuple[Buffer, ...], group: Group, dtype: torch.dtype
) -> Tensor:
    """What `tensor_of` would return, but with no values. `elements` is one stored buffer."""
    if stride := buffers[0].stock_stride:
        return torch.empty(-(-elements.numel() // stride(group)), dtype=dtype, device="meta")
    shard = torch.empty(shards.local(elements).shape, dtype=dtype.to_real(), device="meta")
    one = complex_views.as_dtype(shards.wrap_like(shard, elements), dtype)
    return torch.stack([one] * len(buffers)) if len(buffers) > 1 else one


def step_of(count: int, algorithm: Algorithm) -> State:
    if algorithm.stock_step is Tensor:
        return {STEP: torch.tensor(count, dtype=torch.float32, device="cpu")}
    return {STEP: count} if algorithm.stock_step else {}


def _unstacked(source: Source, count: int) -> list[Source]:
    if source.shape[:1] != (count,):
        raise CheckpointError(f"{source.key!r} should be a stack of {count} moments.")

    def read(index: int) -> Tensor:
        return source.read()[index]

    one = source._replace(shape=source.shape[1:], encoded_bytes=source.nbytes // count)
    return [one._replace(read=partial(read, index)) for index in range(count)]


def _unflattened(source: Source, stride: int, shape: tuple[int, ...]) -> Source:
    """Each stored element is repeated up to the next. A single number fills the whole moment."""
    size = math.prod(shape)
    if source.shape not in ((), (-(-size // stride),)):
        raise CheckpointError(
            f"{source.key!r} has the shape {list(source.shape)}, not {[-(-size // stride)]}."
        )

    def read() -> Tensor:
        repeats = min(stride, size) if source.shape else size
        return source.read().flatten().repeat_interleave(repeats)[:size].view(shape)

    return Source(source.key, shape, source.dtype, read, encoded_bytes=source.nbytes)


def moments_of(
    name: str, state: Mapping[str, Any], algorithm: Algorithm, group: Group, shape: tuple[int, ...]
) -> dict[str, Moment]:
    """The moments under a state's stock keys. A flat one gets the shape of the others, or else
    `shape`.
    """
    moments, by_key = {}, buffers_by_stock_key(algorithm)
    for key in sorted(by_key.keys() & state.keys(), key=lambda k: bool(by_key[k][0].stock_stride)):
        value, buffers = state[key], by_key[key]
        checks.has_values(f"{name}.{key}", value)
        sparse = isinstance(value, Tensor) and value.is_sparse  # SGD's, after sparse gradients.
        sources = [Source.of(f"{name}.{key}", value.to_dense() if sparse else value)]
        if sparse:
            held = sum(part.nbytes for part in sparse_parts(value))
            sources = [sources[0]._replace(encoded_bytes=held)]
        if stride := buffers[0].stock_stride:
            sources = [_unflattened(sources[0], stride(group), shape)]
        elif len(buffers) > 1:
            sources = _unstacked(sources[0], len(buffers))
        shape = sources[0].shape
        for buffer, source in zip(buffers, sources, strict=True):
            moments[buffer.name] = Moment.of_floats(buffer, source)
    return {
        buffer.name: moments[buffer.name] for buffer in algorithm.buffers if buffer.name in moments
    }


def scalars_of(name: str, state: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Source]:
    """An algorithm's 0-dim state. `keys` gives, for each of our keys, the one that `state` uses."""
    found = {own: state[key] for own, key in keys.items() if state.get(key) is not None}
    for key, value in found.items():
        checks.has_values(name + key, value)
        if not isinstance(value, Tensor | Source):
            value = torch.tensor(checks.number(name + key, value))
        found[key] = Source.of(name + key, value)
    return found


def with_edits(
    entry: Entry,
    name: str,
    edits: State,
    algorithm: Algorithm,
    group: Group,
    shape: tuple[int, ...],
) -> Entry:
    """An entry with new values under some stock keys. A value of None drops its moments."""
    given = {key: value for key, value in edits.items() if value is not None}
    dropped = {buffer.name: None for buffer in algorithm.buffers if buffer.stock_key in edits}
    entry = variance.with_moments(
        entry, {**dropped, **moments_of(name, given, algorithm, group, shape)}
    )
    entry.scalars = entry.scalars | scalars_of(name, given, algorithm.scalars)
    if entry.low and entry.low.shape != shape:
        entry.low = None  # The parameter was exchanged, and these bits were the old one's.
    return entry


def at_old_scales(entry: Entry, old: Entry, buffers: tuple[Buffer, ...], label: str) -> Entry:
    """Encode an edit of sharded moments that the other ranks may know nothing of. No collective can
    run then, so the moments have to keep the scales that they have in `old`.
    """
    entry = variance.with_weight(entry, old.mean_square_weight)
    for name in {n for b in buffers for n in (b.name, b.centered_on) if n and n in old.moments}:
        if (stored := entry.moments[name].read().at_scale_of(old.moments[name].read())) is None:
            raise RuntimeError(
                f"This rank's shard of {label!r} was edited to values that need a new scale. "
                "Assign the sharded tensor on every rank instead."
            )
        sources = {key: Source.of(key, tensor) for key, tensor in stored.tensors.items()}
        new = Moment(stored.format, sources, stored.scale)
        entry = replace(entry, moments=entry.moments | {name: new})
    return entry
