"""Writing the state dict of the stock class."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.model import Checkpoint
from ..formats.base import compute_dtype
from ..formats.options import OPTIONS
from ..rules.base import Algorithm, Group
from ..state import stock
from ..state.entry import Entry, Source, State


def extras_of(entry: Entry) -> State:
    """Copies of what wrappers keep in a parameter's state."""
    return {
        key: value.read().clone() if isinstance(value, Source) else copy.deepcopy(value)
        for key, value in entry.extras.items()
    }


def _state_of(entry: Entry, algorithm: Algorithm, group: Group, param: Tensor | None) -> State:
    """One parameter's state, with decoded copies of the moments."""
    if not entry.moments:
        return extras_of(entry)
    state, first = stock.step_of(entry.step, algorithm), next(iter(entry.moments.values()))
    dtype = compute_dtype(first.format.dtype if param is None else param.dtype)
    for key, buffers in stock.buffers_by_key(algorithm).items():
        if all(buffer.name in entry.moments for buffer in buffers):
            state[key] = stock.tensor_of(entry, buffers, group, dtype)
        elif not algorithm.whole and buffers[0].used(group, len(first.source.shape)):
            # It was switched on after the last step, and the stock class would not create it.
            state[key] = torch.zeros_like(first.read().decode(dtype))
    state |= {algorithm.scalars[key]: s.read().clone() for key, s in entry.scalars.items()}
    return state | extras_of(entry)


def state_dict_of(checkpoint: Checkpoint, params: Sequence[Tensor] = ()) -> dict[str, Any]:
    state = {
        position: _state_of(entry, algorithm, group, params[position] if params else None)
        for group, algorithm in zip(checkpoint.groups, checkpoint.algorithms, strict=True)
        for position in group["params"]
        if (entry := checkpoint.entries[position]) and (entry.moments or entry.extras)
    } | copy.deepcopy(checkpoint.extras)
    groups = [
        {key: copy.deepcopy(value) for key, value in group.items() if key not in OPTIONS}
        for group in checkpoint.groups
    ]
    return {"state": state, "param_groups": groups}
