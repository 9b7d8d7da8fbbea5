"""Hugging Face's Trainer. Importing this does not import transformers."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import nn

from ..optimizers.base import Optimizer
from . import arguments, groups

__all__ = ["enable", "optimizer"]


class _Factory:
    """Trainer gives a factory the model, where it gives an optimizer class unnamed parameters."""

    def __init__(self, *groups: object, **settings: object) -> None:
        if groups or settings:
            raise TypeError(
                "This Trainer does not take optimizer factories. Upgrade transformers, or pass "
                "optimizers=(lp.AdamW(...), None)."
            )

    def __call__(
        self,
        model: nn.Module,
        *_: object,  # axolotl passes the arguments here too.
        args: Any,
        cls: type[Optimizer] | None = None,
        decay_names: Callable[[nn.Module], Collection[str]] | None = None,
        **options: Any,
    ) -> Optimizer:
        import transformers

        trainer: Any = transformers.Trainer
        decaying = (decay_names or partial(trainer.get_decay_parameter_names, None))(model)
        _keep_under_deepspeed(args)
        cls, settings = arguments.resolve(args, cls, options)
        return groups.build(cls, model, set(decaying), settings)


def _keep_under_deepspeed(args: Any) -> None:
    """See to it that DeepSpeed steps our optimizer, and not one of its own."""
    if (plugin := getattr(args, "deepspeed_plugin", None)) is None:
        return
    config = plugin.deepspeed_config
    if "optimizer" in config:
        raise ValueError(
            'DeepSpeed\'s config has an "optimizer", which would be used in place of ours. '
            "Remove that section."
        )
    offload = config.get("zero_optimization", {}).get("offload_optimizer", {}).get("device", "none")
    if offload != "none" and config.setdefault("zero_force_ds_cpu_optimizer", False):
        raise ValueError(
            'With "zero_force_ds_cpu_optimizer" in DeepSpeed\'s config, accelerate would put '
            "DeepSpeedCPUAdam in place of our optimizer. Set it to false."
        )


def _rehearse(args: Any, cls: type[Optimizer] | None, options: dict[str, Any]) -> Optimizer:
    """An optimizer of nothing. It finds a bad option now, and not after the data has loaded."""
    cls, settings = arguments.resolve(args, cls, options)
    return groups.build(cls, nn.ParameterList([torch.empty(0, 0, device="cpu")]), {"0"}, settings)


def optimizer(
    args: Any, cls: type[Optimizer] | None = None, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Our version of the optimizer that `args` name, as Trainer's `optimizer_cls_and_kwargs`.

    Args:
        args: The `TrainingArguments`. They are read when training starts, so a hyperparameter
            search may change them. An 8-bit name in `args.optim` means `moment_dtype="int8"`.
        cls: One of our classes, to use whatever `args.optim` is.
        options: Arguments of the class, such as `moment_dtype="fp16"`. They beat `args`.
    """
    if not hasattr(args, "adam_beta1"):
        raise TypeError(f"Expected TrainingArguments, not {type(args).__name__}.")
    _rehearse(args, cls, options)
    _keep_under_deepspeed(args)
    return _Factory, {"args": args, "cls": cls, **options}


def enable(
    trainer: Any,
    cls: type[Optimizer] | None = None,
    *,
    clip_in_step: bool = False,
    step_in_backward: bool = False,
    max_tensor_norm: float | None = None,
    **options: Any,
) -> None:
    """Give our optimizer to a Trainer of any kind, before it trains.

    Args:
        trainer: A `transformers.Trainer`, or a subclass such as TRL's.
        cls: As for `optimizer`.
        clip_in_step: Clip to `args.max_grad_norm` inside the step, and not before it.
        step_in_backward: Update each parameter during backward, and free its gradient at once.
        max_tensor_norm: With `step_in_backward`, clip each gradient to this norm on its own.
        options: As for `optimizer`. `max_grad_norm` is `clip_in_step` with another limit.
    """
    import transformers

    from .loop import Loop

    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"Expected a transformers.Trainer, not {type(trainer).__name__}.")
    given: Any = trainer.optimizer_cls_and_kwargs
    if trainer.optimizer is not None or (given and given[0] is not _Factory):
        raise ValueError(
            "This Trainer already has an optimizer. Call lp.hf.enable before train(), and pass "
            "neither `optimizers` nor `optimizer_cls_and_kwargs`."
        )
    factory, settings = optimizer(trainer.args, cls, **options)
    clips = clip_in_step or options.get("max_grad_norm") is not None
    loop = Loop(trainer, clips, options.get("max_grad_norm"), step_in_backward, max_tensor_norm)
    if step_in_backward:
        _rehearse(trainer.args, cls, options).step_in_backward(max_tensor_norm).remove()
    settings["decay_names"] = trainer.get_decay_parameter_names
    trainer.optimizer_cls_and_kwargs = factory, settings
    trainer.remove_callback(Loop)
    trainer.add_callback(loop)
