"""Writing the state dict of bitsandbytes' 8-bit Adam, AdamW and Lion, without importing it.

Its GPU kernels take bare pointers and check nothing, so every tensor is contiguous and has exactly
the dtype and the size that they assume. The state is not nested, which every version can load.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..formats.options import OPTIONS
from ..rules import adam, lion
from ..rules.base import Algorithm, Group
from ..state.entry import Entry, State
from ..state.keys import STEP
from . import file, identify, to_stock
from .contents import Checkpoint
from .foreign import bitsandbytes, codebook

_MIN_8BIT_SIZE = 4096
_VARIANTS = {"amsgrad": False, "maximize": False, **identify.FOREIGN_SWITCHES}
"""Settings that bitsandbytes would ignore, and the values with which that changes nothing."""
_DROPPED = {*OPTIONS, *_VARIANTS, lion.DECAY_LR, "decoupled_weight_decay"}
_DROPPED |= {"foreach", "fused", "capturable", "differentiable"}


def _table(signed: bool) -> Tensor:
    """The values of the 256 codes, ascending. They are 0, 1, and the centres of equal parts of
    seven decades. Each decade has twice as many parts as the one below it.
    """
    values = [torch.tensor([0.0, 1.0], dtype=torch.float32, device="cpu")]
    for decade in range(7):
        parts = 2 ** (decade if signed else decade + 1)
        edges = torch.linspace(0.1, 1, parts + 1, dtype=torch.float32, device="cpu")
        centres = (edges[:-1] + edges[1:]) / 2 * 10 ** (decade - 6)
        values += [centres, -centres] if signed else [centres]
    return torch.cat(values).sort().values


def _group(group: Group, algorithm: Algorithm) -> dict[str, Any]:
    unfollowed = [key for key, usual in _VARIANTS.items() if group.get(key, usual) != usual]
    if algorithm is adam.ALGORITHM and group["weight_decay"]:
        unfollowed += ["decoupled_weight_decay"] * (not group.get("decoupled_weight_decay", True))
    if unfollowed:
        raise CheckpointError(
            f"The checkpoint has {unfollowed[0]}={group[unfollowed[0]]!r:.40}. bitsandbytes would "
            "ignore that, and go on with another algorithm."
        )
    own = {key: copy.deepcopy(value) for key, value in group.items() if key not in _DROPPED}
    own["lr"], own["betas"] = float(group["lr"]), tuple(map(float, group["betas"]))
    own["weight_decay"] = float(group["weight_decay"]) / group.get(lion.DECAY_LR, 1.0)
    if algorithm is lion.ALGORITHM:
        return own | {"eps": 0.0}
    return own | {"eps": float(group["eps"]), "alpha": 0.0, "t_alpha": None, "t_beta3": None}


def _state(entry: Entry, tables: Sequence[Tensor], narrow: bool) -> State:
    if not entry.moments:
        return to_stock.extras_of(entry)
    if entry.complex_dtype:
        raise CheckpointError(
            "The checkpoint has a complex parameter, which bitsandbytes cannot step."
        )
    found = (entry.moments[name] for name in ("moment1", "moment2") if name in entry.moments)
    moments = [moment.read(file.gather).decode().cpu().contiguous() for moment in found]
    # An inf or a NaN would become its block's maximum, and ruin the other elements of the block.
    narrow = narrow and all(m.numel() >= _MIN_8BIT_SIZE and m.isfinite().all() for m in moments)
    state: State = {STEP: entry.step}
    for number, (moment, table) in enumerate(zip(moments, tables, strict=False), 1):
        state[f"state{number}"] = moment
        if narrow:
            codes, maxima = codebook.encoded(moment, table, bitsandbytes.BLOCK)
            state |= {f"state{number}": codes, f"qmap{number}": table, f"absmax{number}": maxima}
    return state | to_stock.extras_of(entry)


def state_dict_of(checkpoint: Checkpoint) -> dict[str, Any]:
    if not set(checkpoint.algorithms) <= {adam.ALGORITHM, lion.ALGORITHM}:
        raise CheckpointError(
            f"The checkpoint is of {checkpoint.optimizer}. Only Adam, AdamW and Lion can be "
            "converted to bitsandbytes. 'torch' gives the state dict of the class that it replaces."
        )
    groups = list(map(_group, checkpoint.groups, checkpoint.algorithms))
    # A group in fp32 beside narrower ones is our form of bitsandbytes' override to 32 bits.
    narrow = [group.get("moment_dtype") != "fp32" for group in checkpoint.groups]
    tables = _table(signed=True), _table(signed=False)
    state = {
        position: _state(entry, tables, is_narrow or not any(narrow))
        for group, is_narrow in zip(groups, narrow, strict=True)
        for position in group["params"]
        if (entry := checkpoint.entries[position]) and (entry.moments or entry.extras)
    }
    return {"state": state | copy.deepcopy(checkpoint.extras), "param_groups": groups}
