"""Telling quickly whether many tensors have kept their types, devices, shapes and strides."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .shards import PLAIN

# It compares all of that in one call, several times as fast as Python can ask for it. It is
# private to torch, so it is only a shortcut: a release without it is slower and no less right.
_Guards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_AT_ONCE = 128
"""So few tensors are still in the cache when they are asked for their addresses."""


def _describe(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [
        (type(t), t.dtype, t.device, t.shape, t.stride(), t.is_neg(), t._is_zerotensor())
        for t in tensors
    ]


def _guard(tensors: Sequence[Tensor]) -> Any:
    if _Guards and set(map(type, tensors)) <= set(PLAIN):
        return _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return None


class Outline:
    """All about some strided tensors but their addresses and contents. It holds none of them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._description = _describe(tensors)
        self._parts = [slice(i, i + _AT_ONCE) for i in range(0, len(tensors), _AT_ONCE)]
        self._guards = [_guard(tensors[part]) for part in self._parts]

    def addresses(self, tensors: Sequence[Tensor]) -> list[int] | None:
        """Those of some tensors, if they have this outline."""
        if len(tensors) != len(self._description):
            return None
        addresses: list[int] = []
        for index, part in enumerate(self._parts):
            some, guard = tensors[part], self._guards[index]
            if not (guard and guard.check(*some)):
                # A guard also objects to what does not matter here, such as autocast being on.
                if _describe(some) != self._description[part]:
                    return None
                self._guards[index] = _guard(some)
            addresses += map(Tensor.data_ptr, some)
        return addresses
