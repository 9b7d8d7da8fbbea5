"""Hugging Face's Trainer. Importing this does not import transformers."""

from functools import partial
from typing import Any

import torch
from torch import nn

from .callers import frames_of
from .integrations.transformers import arguments
from .optimizers.base import Optimizer
from .optimizers.muon_adamw import MuonAdamW

__all__ = ["enable", "optimizer"]


class _Factory:
    """What `optimizer` gives to Trainer, which calls it in place of making the param groups.

    It finds that trainer among its callers, and has it make its groups after all.
    """

    def __init__(self, *groups: object, **settings: object) -> None:
        if groups or settings:
            raise TypeError(_USE_ENABLE)

    def __call__(
        self, model: nn.Module, *_: object, cls: type[Optimizer] | None = None, **options: Any
    ) -> Any:
        from transformers import Trainer

        from .integrations.transformers.creating import Creator
        from .integrations.transformers.loop import Loop

        frame = next(frames_of("transformers.trainer"), None)
        if frame is None or frame.f_code is not Trainer.create_optimizer.__code__:
            raise TypeError(_USE_ENABLE)
        trainer = frame.f_locals["self"]
        _keep_under_deepspeed(trainer.args)
        if not any(isinstance(each, Loop) for each in trainer.callback_handler.callbacks):
            trainer.add_callback(Loop(trainer))
        return Creator(trainer, partial(Trainer.create_optimizer, trainer), cls, options)(model)


_USE_ENABLE = (
    "This Trainer creates its optimizer in its own way, and lp.hf.optimizer would not get its "
    "param groups. Use lp.hf.enable(trainer)."
)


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


def _trial_optimizer(args: Any, cls: type[Optimizer] | None, options: dict[str, Any]) -> Optimizer:
    """An optimizer over an empty tensor. It finds a bad option before the data has loaded."""
    cls, settings = arguments.resolve(args, cls, options)
    group = {"params": [nn.Parameter(torch.empty(0, 0, device="cpu"))]}
    return cls([group | {"use_muon": True} if issubclass(cls, MuonAdamW) else group], **settings)


def optimizer(
    args: Any, cls: type[Optimizer] | None = None, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Our version of the optimizer that `args` name, as Trainer's `optimizer_cls_and_kwargs`.

    Args:
        args: The `TrainingArguments`. They are read when training starts, so a hyperparameter
            search may change them. An 8-bit or 4-bit name in `args.optim` means "int8" or "int4".
        cls: One of our classes, to use whatever `args.optim` is.
        options: Arguments of the class, such as `moment_dtype="fp16"`. They beat `args`.
    """
    if not hasattr(args, "adam_beta1"):
        raise TypeError(f"Expected TrainingArguments, not {type(args).__name__}.")
    _trial_optimizer(args, cls, options)
    _keep_under_deepspeed(args)
    return _Factory, {"cls": cls, **options}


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

    from .integrations.transformers.creating import Creator
    from .integrations.transformers.loop import Loop

    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"Expected a transformers.Trainer, not {type(trainer).__name__}.")
    given: Any = trainer.optimizer_cls_and_kwargs
    if trainer.optimizer is not None or (given and given[0] is not _Factory):
        raise ValueError(
            "This Trainer already has an optimizer. Call lp.hf.enable before train(), and pass "
            "neither `optimizers` nor `optimizer_cls_and_kwargs`."
        )
    optimizer(trainer.args, cls, **options)
    clips = clip_in_step or options.get("max_grad_norm") is not None
    loop = Loop(trainer, clips, options.get("max_grad_norm"), step_in_backward, max_tensor_norm)
    if step_in_backward:
        _trial_optimizer(trainer.args, cls, options).step_in_backward(max_tensor_norm).remove()
    create = trainer.create_optimizer
    create = create.create if isinstance(create, Creator) else create
    trainer.optimizer_cls_and_kwargs = None
    vars(trainer)["create_optimizer"] = Creator(trainer, create, cls, options)
    trainer.remove_callback(Loop)
    trainer.add_callback(loop)
