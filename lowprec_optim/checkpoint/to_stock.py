"""Writing the state dict of the stock class."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats.base import compute_dtype
from ..formats.options import OPTIONS
from ..rules.base import Algorithm, Group
from ..state import stock
from ..state.entry import Entry, Source, State
from ..state.keys import buffers_by_stock_key
from ..state.store import store_of
from . import saving
from .contents import Checkpoint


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
    dtype = (entry.complex_dtype or first.format.dtype) if param is None else param.dtype
    # torch casts the state that it loads to the parameter's dtype, unless that is complex.
    dtype = dtype if dtype.is_complex else compute_dtype(dtype)
    for key, buffers in buffers_by_stock_key(algorithm).items():
        if all(buffer.name in entry.moments for buffer in buffers):
            state[key] = stock.tensor_of(entry, buffers, group, dtype)
        elif not algorithm.whole and buffers[0].used(group, len(first.source.shape)):
            # It was switched on after the last step, and the stock class would not create it.
            state[key] = torch.zeros_like(stock.decoded(first, dtype))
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


def to_torch_state_dict(
    optimizer: torch.optim.Optimizer, like: torch.optim.Optimizer | None = None
) -> dict[str, Any]:
    """The state dict of the class that `optimizer` replaces, with decoded moments.

    Loading it replaces all of that optimizer's settings. Pass it as `like` to have it keep its
    `fused` and `foreach`.
    """
    store = store_of(optimizer)
    result = state_dict_of(saving.checkpoint_of(store), store.params())
    if like is not None:
        if len(like.param_groups) != len(store.groups):
            raise ValueError(
                f"`like` has {len(like.param_groups)} param groups, not {len(store.groups)}."
            )
        for group, other in zip(result["param_groups"], like.param_groups, strict=True):
            group |= {key: other[key] for key in ("fused", "foreach") if key in other}
    return result
