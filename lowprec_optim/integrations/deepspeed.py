"""Refusing what would go wrong silently under DeepSpeed's ZeRO.

ZeRO replaces an optimizer's parameters by flat partitions, and leaves no mark on either. Its
wrapper is therefore looked for among the callers of `step`.
"""

from typing import Any

from ..callers import frames_of
from ..engine.stepper import stepper_of

_WRAPPERS = {"DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer"}


def _wrapper_of(optimizer: object) -> Any:
    for frame in frames_of("deepspeed"):
        caller = frame.f_locals.get("self")
        partitions = _WRAPPERS & {cls.__name__ for cls in type(caller).__mro__}
        if partitions and getattr(caller, "optimizer", None) is optimizer:
            return caller
    return None


def check_step(optimizer: Any) -> None:
    """Raise if DeepSpeed is taking this step, with a feature that does not work."""
    stepper = stepper_of(optimizer)
    if stepper.packer and any(frames_of("deepspeed")):
        raise RuntimeError(
            'grad_dtype="int8" does not work with DeepSpeed, which keeps the gradients in buffers '
            "of its own. Leave it unset: ZeRO's stages 2 and 3 shard the gradients."
        )
    if (wrapper := _wrapper_of(optimizer)) is None:
        return
    algorithms = list(map(stepper.store.algorithm_of, optimizer.param_groups))
    if getattr(wrapper, "elastic_checkpoint", False):
        problem = (
            '"elastic_checkpoint" restores one rank\'s scales on all ranks, which would corrupt '
            "the moments. Turn it off."
        )
    elif getattr(wrapper, "swap_optimizer", False):
        problem = (
            "offload to NVMe treats all state as fp32 tensors of the partition's size, which "
            'would corrupt the moments and their scales. Offload to "cpu".'
        )
    elif whole := [each.name for each in algorithms if each.whole]:
        problem = f"{whole[0]} gets flat partitions, and it needs each tensor's shape."
    elif of_model := [each.name for each in algorithms if each.advance]:
        problem = (
            f"{of_model[0]} sees one partition at a time, and it needs the model itself: to sum "
            "over all gradients, or to move the weights in train() and eval()."
        )
    elif stepper.max_grad_norm is not None:
        problem = (
            "max_grad_norm would clip each partition by its own norm. Set "
            '"gradient_clipping" in DeepSpeed\'s config instead.'
        )
    elif stepper.backward:
        problem = (
            "step_in_backward cannot work: the partitions get their gradients after backward. "
            "Stages 2 and 3 already free the whole gradients."
        )
    else:
        return
    raise RuntimeError(f"Under DeepSpeed's ZeRO, {problem}")
