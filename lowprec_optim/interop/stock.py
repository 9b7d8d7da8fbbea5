"""Writing the state dict of the stock class."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.model import Checkpoint
from ..formats.base import compute_dtype
from ..formats.options import OPTIONS
from ..rules.base import Algorithm
from ..state.entry import STEP, Entry, State


def state_of(entry: Entry, algorithm: Algorithm, weight_dtype: torch.dtype | None) -> State:
    """One parameter's state, with decoded copies of the moments."""
    state: State = {}
    if algorithm.stock_step is Tensor:
        state[STEP] = torch.tensor(entry.step, dtype=torch.float32, device="cpu")
    elif algorithm.stock_step:
        state[STEP] = entry.step
    for moment in entry.moments.values():
        dtype = compute_dtype(weight_dtype or moment.format.dtype)
        state[moment.format.buffer.stock_key] = moment.read().decode(dtype)
    return state | {algorithm.scalars[key]: s.read().clone() for key, s in entry.scalars.items()}


def state_dict_of(checkpoint: Checkpoint, params: Sequence[Tensor] = ()) -> dict[str, Any]:
    state = {
        position: state_of(entry, algorithm, params[position].dtype if params else None)
        for group, algorithm in zip(checkpoint.groups, checkpoint.algorithms, strict=True)
        for position in group["params"]
        if (entry := checkpoint.entries[position]) and entry.moments
    }
    groups = [
        {key: copy.deepcopy(value) for key, value in group.items() if key not in OPTIONS}
        for group in checkpoint.groups
    ]
    return {"state": state, "param_groups": groups}
