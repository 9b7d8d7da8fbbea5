"""One parameter's moments as the stock class has them, under its keys.

Buffers that share a key are stacked there, and one with a `stock_stride` is flat.
"""

import math
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..rules.base import Algorithm, Buffer, Group
from ..tensors import shards
from . import checks, variance
from .entry import STEP, Entry, Moment, Source, State


@cache
def buffers_by_key(algorithm: Algorithm) -> dict[str, tuple[Buffer, ...]]:
    every = algorithm.buffers
    return {b.stock_key: tuple(a for a in every if a.stock_key == b.stock_key) for b in every}


def tensor_of(
    entry: Entry, buffers: tuple[Buffer, ...], group: Group, dtype: torch.dtype
) -> Tensor:
    """A decoded copy of the buffers that share one key."""
    moments = variance.with_share(entry, 0.0).moments
    tensors = [moments[buffer.name].read().decode(dtype) for buffer in buffers]
    if stride := buffers[0].stock_stride:
        return shards.whole(tensors[0]).flatten()[:: stride(group)].contiguous()
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0]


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
    """Each element stands for those up to the next, and a single number for all."""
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
    """The moments under a state's stock keys. `shape` is the parameter's, unless they tell it."""
    moments, by_key = {}, buffers_by_key(algorithm)
    for key in sorted(by_key.keys() & state.keys(), key=lambda k: bool(by_key[k][0].stock_stride)):
        value, buffers = state[key], by_key[key]
        checks.has_values(f"{name}.{key}", value)
        sparse = isinstance(value, Tensor) and value.is_sparse  # SGD's, after sparse gradients.
        sources = [Source.of(f"{name}.{key}", value.to_dense() if sparse else value)]
        if sparse:
            held = value._indices().nbytes + value._values().nbytes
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
