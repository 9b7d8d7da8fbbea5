"""What accelerate would otherwise change without a word."""

import warnings
from typing import Any

import torch

from ..callers import frames_of
from ..formats.options import OPTIONS

REPLACING_MODULE = "accelerate.utils.deepspeed"
_ADOPTED = "_lowprec_adopted_limit"


def adopt_wrappers_limit(optimizer: Any) -> None:
    """A `max_grad_norm` that is set on the `AcceleratedOptimizer` would never reach the optimizer
    inside. So each new value is taken over when that wrapper steps the optimizer.
    """
    for frame in frames_of("accelerate.optimizer"):
        wrapper: dict[str, Any] = getattr(frame.f_locals.get("self"), "__dict__", {})
        if "max_grad_norm" in wrapper and wrapper["optimizer"] is optimizer:
            if (limit := wrapper["max_grad_norm"]) is not wrapper.get(_ADOPTED, wrapper):
                optimizer.max_grad_norm = wrapper[_ADOPTED] = limit
            return


def check_replacement(optimizer: Any) -> None:
    """Raise unless DeepSpeedCPUAdam would take the same steps as an optimizer.

    Under ZeRO-Offload, accelerate puts that in the place of any algorithm. It gets the same param
    groups, and has decoupled weight decay if the optimizer is an instance of torch's AdamW.
    """
    groups, decouples = optimizer.param_groups, isinstance(optimizer, torch.optim.AdamW)
    what = f"accelerate replaces lp.{type(optimizer).__name__} by DeepSpeedCPUAdam"
    remedy = 'To keep ours, set "zero_force_ds_cpu_optimizer": false in DeepSpeed\'s config.'
    same_steps = isinstance(optimizer, torch.optim.Adam) and not any(
        group["amsgrad"]
        or group["maximize"]
        or (group["weight_decay"] and group["decoupled_weight_decay"] != decouples)
        for group in groups
    )
    if not same_steps or optimizer.max_grad_norm is not None:
        raise RuntimeError(f"Under ZeRO-Offload {what}, which takes other steps. {remedy}")
    if any(group[option] for group in groups for option in OPTIONS):
        warnings.warn(f"Under ZeRO-Offload {what}, whose state is fp32. {remedy}", stacklevel=2)
