"""Doing the same to many small tensors in a few operations.

On a GPU each operation is a launch, which takes longer than a small tensor's arithmetic. XLA fuses
operations by itself, so its tensors are left apart.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..rules.stages import Call
from ..tensors.xla import on_xla
from ..torch_private import foreach_copy
from ..transaction import Write

_Key = TypeVar("_Key")


def results(calls: Mapping[_Key, Call]) -> dict[_Key, Sequence[Tensor]]:
    """The results of calls on one device. Calls that differ only in tensors' values become one."""
    alike: dict[object, list[_Key]] = {}
    for key, (function, tensors, settings) in calls.items():
        alone = len(calls) == 1 or on_xla(tensors[0])
        kind = key if alone else (function, settings, *((t.shape, t.dtype) for t in tensors))
        alike.setdefault(kind, []).append(key)
    found: dict[_Key, Sequence[Tensor]] = {}
    for keys in alike.values():
        function, tensors, settings = calls[keys[0]]
        if len(keys) == 1:
            found[keys[0]] = function(*tensors, *settings)
            continue
        ndim = max(tensor.ndim for tensor in tensors)
        stacks = [
            torch.stack(each).view(len(keys), *[1] * (ndim - each[0].ndim), *each[0].shape)
            for each in zip(*(calls[key].tensors for key in keys), strict=True)
        ]
        parts = map(Tensor.unbind, function(*stacks, *settings))
        found |= zip(keys, zip(*parts, strict=True), strict=True)
    return found


def writes(copies: Sequence[tuple[Tensor, Tensor]], ones: Sequence[Tensor]) -> list[Write]:
    """The writes that copy the second of each pair into the first, and set some fp32 scalars to 1.

    All the tensors are on one device.
    """
    if not copies or on_xla(copies[0][0]):
        filling = [Write(scalar.fill_, 1.0) for scalar in ones]
        return [*filling, *(Write(target.copy_, source) for target, source in copies)]
    one = copies[0][0].new_ones((), dtype=torch.float32)
    # On CUDA, some releases of torch write all of a list's targets as the first one's dtype.
    alike: dict[object, list[tuple[Tensor, Tensor]]] = {}
    for target, source in [*copies, *((scalar, one) for scalar in ones)]:
        alike.setdefault((target.dtype, source.dtype), []).append((target, source))
    return [Write(foreach_copy, *zip(*pairs, strict=True)) for pairs in alike.values()]
