"""Reading the state dict of `MuonWithAuxAdam`, from Keller Jordan's Muon package.

Its groups lack the settings that the package fixes, and its Muon groups lack Adam's settings too.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...errors import CheckpointError
from ...rules import muon
from ...rules.base import Group
from ...state.entry import Entry
from ..contents import Checkpoint

_MUON = {
    "nesterov": True,
    "ns_coefficients": (3.4445, -4.7750, 2.0315),
    "ns_steps": 5,
    "eps": 1e-7,
    "adjust_lr_fn": None,
    "flatten": False,
}
_ADAMW = {"amsgrad": False, "decoupled_weight_decay": True}
_STATE = {"momentum_buffer", "exp_avg", "exp_avg_sq", "step"}


def as_stock(state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    """The package's state dict with all of its settings. Any other comes back as it is."""
    groups = []
    for group in state_dict["param_groups"]:
        needed, fixed = ("momentum", _MUON) if group.get("use_muon") else ("betas", _ADAMW)
        if not group.keys() >= {"use_muon", needed} or group.keys() & fixed:
            return state_dict
        groups.append({**group, **fixed})
    known = all(state.keys() <= _STATE for state in state_dict["state"].values())
    return {**state_dict, "param_groups": groups} if known else state_dict


def _check_step_size(param: Tensor, own: Group) -> None:
    """The package scales a step by the last two dimensions, even where it flattens a filter."""
    if param.ndim < 4 or own.get("adjust_lr_fn") == "original":
        return
    ours = muon.lr_adjustment(None, len(param), math.prod(param.shape[1:]))
    if param.ndim > 4 or ours != muon.lr_adjustment(None, *param.shape[-2:]):
        raise CheckpointError(
            f"A parameter of the shape {list(param.shape)} takes steps of another size here than "
            "in the Muon package. To accept that, create the optimizer with "
            'adjust_lr_fn="original".'
        )


def _in_order(entries: list[Entry | None], params: Sequence[Tensor]) -> list[Entry | None]:
    """The distributed class sorts a group by shape, and the single-device class does not."""
    pairs = zip(entries, params, strict=True)
    if all(m.source.shape == p.shape for e, p in pairs if e for m in e.moments.values()):
        return entries
    order = sorted(range(len(params)), key=lambda index: params[index].shape, reverse=True)
    by_index = dict(zip(order, entries, strict=True))
    return [by_index[index] for index in range(len(params))]


def matched(checkpoint: Checkpoint, groups: Sequence[Group]) -> Checkpoint:
    """Fit the package's Muon groups to an optimizer's. Any other checkpoint stays as it is."""
    entries = list(checkpoint.entries)
    for saved, own in zip(checkpoint.groups, groups, strict=True):
        if not saved.get("use_muon") or "ns_steps" not in saved or "betas" in saved:
            continue
        found = _in_order([entries[position] for position in saved["params"]], own["params"])
        for position, entry, param in zip(saved["params"], found, own["params"], strict=True):
            _check_step_size(param, own)
            if entry is None and param.requires_grad and any(checkpoint.entries):
                raise CheckpointError(
                    f"The checkpoint has no momentum for a {list(param.shape)} matrix. "
                    "Each rank of MuonWithAuxAdam keeps only its own: merge the 'state' of all "
                    "ranks' dicts. To start a matrix anew, set its requires_grad to False while "
                    "loading."
                )
            entries[position] = entry
    return replace(checkpoint, entries=entries)
