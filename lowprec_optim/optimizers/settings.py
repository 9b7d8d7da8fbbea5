"""Param group settings: from the constructor, the environment and checkpoints."""

import copy
import inspect
import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.identify import FOREIGN_SWITCHES
from ..engine.checks import check_param
from ..formats.options import OPTIONS, Options, parse_option
from ..rules.base import Algorithm, Group

MomentDtype = str | torch.dtype | None
GradDtype = str | torch.dtype | None
Storage = tuple[MomentDtype, str | None, int | None]
"""The storage options, as a constructor got them."""

VARIABLE = "LOWPREC_MOMENT_DTYPE"
PADDLE_VARIABLE = "xpu_adamw_moment_dtype"

_UNSUPPORTED = ("differentiable", "capturable")
_MISPLACED = {
    "backend": "is an argument of the optimizer, not of a param group.",
    "grad_dtype": "is an argument of the optimizer, not of a param group. "
    "ZeroRedundancyOptimizer puts it there, and does not support it.",
    "max_grad_norm": "is an argument of the optimizer, not of a param group: there it would clip "
    "nothing. Remove that key. ZeroRedundancyOptimizer puts it there, and does not support it, "
    "since each rank's optimizer sees only some gradients: use clip_grad_norm_.",
    "optim_bits": "counts only when the group is added. Set its moment_dtype instead.",
}
_NOT_LOADED = ("params", "foreach", "fused", *_UNSUPPORTED)


def stock_defaults(stock: type[torch.optim.Optimizer], **arguments: Any) -> dict[str, Any]:
    """The defaults that torch's class makes of these arguments, after its own checks of them."""
    check_supported(arguments)
    ignored: dict[str, Any] = {
        key: arguments.pop(key) for key in ("foreach", "fused") if key in arguments
    }
    return {**stock([torch.empty(0, 0, device="cpu")], **arguments).defaults, **ignored}


def arguments_in(group: Group, stock: type[torch.optim.Optimizer]) -> dict[str, Any]:
    """The settings of a group that torch's class takes, in the types that it asks for."""
    takes = inspect.signature(stock).parameters.keys() - {*_NOT_LOADED}
    arguments = {key: value for key, value in group.items() if key in takes}
    betas = {"betas": tuple(map(float, group["betas"]))} if "betas" in arguments else {}
    return arguments | betas


def check_range(what: str, value: float | Tensor, most: float = math.inf) -> None:
    """torch's check of a hyperparameter, for the classes that torch does not have."""
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"A Tensor as the {what} must be 1-element")
    if not 0 <= value <= most:
        raise ValueError(f"Invalid {what}: {value}")


def check_betas(betas: Sequence[float], count: int) -> None:
    if len(betas) != count:
        raise ValueError(f"Invalid betas: {betas}. Give {count} numbers.")
    for index, beta in enumerate(betas):
        if not 0 <= beta < 1:
            raise ValueError(f"Invalid beta parameter at index {index}: {beta}")


def storage_defaults(given: Storage, variables: Sequence[str]) -> dict[str, Any]:
    options = Options.of(dict(zip(OPTIONS, given, strict=True)))._asdict()
    for variable in variables:
        if options["moment_dtype"] is None and (value := os.environ.get(variable, "").strip()):
            options["moment_dtype"] = parse_option("moment_dtype", value, source=variable)
    return options


def check_supported(group: Group) -> None:
    for key in _UNSUPPORTED:
        if group.get(key):
            raise ValueError(
                f"lowprec_optim does not support {key}=True. Use torch's optimizer for that."
            )


def check_no_misplaced(group: Group, defaults: Group) -> None:
    """Refuse settings that do nothing in a group. A subclass may have them among its `defaults`."""
    for key, problem in _MISPLACED.items():
        if key in group and group[key] is not None and key not in defaults:
            raise ValueError(f"A param group has {key}, which {problem}")


def moment_dtype_of_bits(optim_bits: object) -> str:
    """What bitsandbytes' `optim_bits` means here."""
    if optim_bits not in (8, 32):
        raise ValueError(f"Invalid optim_bits: {optim_bits!r}. Choose 8 or 32.")
    return "int8" if optim_bits == 8 else "fp32"


def _dtype_by_optim_bits(group: Group, defaults: Group) -> str:
    wanted, given = moment_dtype_of_bits(group["optim_bits"]), Options.of(group).moment_dtype
    if given not in (None, wanted, defaults["moment_dtype"]):
        raise ValueError(
            f"A param group has both optim_bits={group['optim_bits']} and moment_dtype={given!r}."
        )
    return wanted


def check_no_foreign_switch(group: Group, defaults: Group) -> None:
    for key, usual in FOREIGN_SWITCHES.items():
        if key not in defaults and group.get(key, usual) != usual:
            raise ValueError(f"{key}={group[key]!r} is a variant that lowprec_optim does not have.")


def complete(group: dict[str, Any], defaults: Group, algorithm: Algorithm, optimizer: str) -> None:
    """Check a new group, and give it its storage options in their canonical form."""
    check_supported(group)
    if group.get("optim_bits") is not None and "optim_bits" not in defaults:
        group["moment_dtype"] = _dtype_by_optim_bits(group, defaults)
        del group["optim_bits"]
    check_no_misplaced(group, defaults)
    for option, value in Options.of(group)._asdict().items():
        group[option] = defaults[option] if value is None else value
    options = Options.of(group)
    for param in group["params"]:
        if param.requires_grad:
            check_param(param, algorithm, optimizer)
            options.low_dtype(param.dtype)


def align_names(groups: Sequence[dict[str, Any]], new: dict[str, Any], borrowed: bool) -> None:
    """As in torch, all groups have names or none has. An empty group may be either, and so may
    a new group where the others' names were only `borrowed` from a checkpoint.
    """
    named = "param_names" in new
    if not groups or named == ("param_names" in groups[0]):
        return
    unnamed = groups if named else [new]
    if any(group["params"] for group in unnamed) and (named or not borrowed):
        raise ValueError(
            "all optimizer param groups should be with/without names. "
            f"cannot add param group {'with' if named else 'without'} names to the optimizer"
        )
    first = sum(len(group["params"]) for group in groups)
    for group in unnamed:
        group["param_names"] = [f"param_{first + i}" for i in range(len(group["params"]))]


def merge(
    own: Group, saved: Group, defaults: Group, adopted: Group
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A group after a load, and which of its settings it then has only by adoption.

    `adopted` is what the last load returned. Such a setting still counts as unset.
    """
    merged = {key: own[key] for key in own if key in defaults or key in _NOT_LOADED}
    merged |= {key: copy.deepcopy(value) for key, value in saved.items() if key not in _NOT_LOADED}
    for key in {"backend", "grad_dtype", "optim_bits"} - defaults.keys():
        merged.pop(key, None)
    for key, default in defaults.items():
        if isinstance(default, tuple) and isinstance(merged.get(key), list):
            merged[key] = tuple(merged[key])  # Some savers turn tuples into lists.
    candidates = {**Options.of(saved)._asdict(), "param_names": merged.pop("param_names", None)}
    adopting = {}
    for key, value in candidates.items():
        if own.get(key) is not None and own[key] != adopted.get(key):
            merged[key] = own[key]
        elif value is not None or key in OPTIONS:
            merged[key] = adopting[key] = value
    return merged, adopting
