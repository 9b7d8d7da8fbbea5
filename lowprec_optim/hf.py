"""Hugging Face's Trainer. transformers is imported only when Trainer makes the optimizer."""

from typing import Any

import torch
from torch import nn

from .optimizers.adam import AdamW

__all__ = ["optimizer"]


def _settings(args: Any, options: dict[str, Any]) -> dict[str, Any]:
    return {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "weight_decay": args.weight_decay,
        **options,
    }


class _Factory:
    """Trainer gives a factory the model, where it gives an optimizer class unnamed parameters."""

    def __init__(self, *groups: object, **settings: object) -> None:
        if groups or settings:
            raise TypeError(
                "This Trainer does not take optimizer factories. Upgrade transformers, or pass "
                "optimizers=(lp.AdamW(...), None)."
            )

    def __call__(self, model: nn.Module, args: Any, **options: Any) -> AdamW:
        import transformers

        trainer: Any = transformers.Trainer
        decaying = set(trainer.get_decay_parameter_names(None, model))
        trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        # Trainer's own two groups, so that a checkpoint of its AdamW loads.
        groups: list[dict[str, Any]] = [
            {"params": [pair for pair in trained if pair[0] in decaying]},
            {"params": [pair for pair in trained if pair[0] not in decaying], "weight_decay": 0.0},
        ]
        return AdamW(groups, **_settings(args, options))


def optimizer(args: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """`lp.AdamW` as Trainer's `optimizer_cls_and_kwargs`.

    Args:
        args: The `TrainingArguments`. Their learning rate, betas, epsilon and weight decay are
            read when training starts, so a hyperparameter search may change them.
        options: Arguments of `lp.AdamW`, such as `moment_dtype="fp16"`. They beat `args`.
    """
    if not hasattr(args, "adam_beta1"):
        raise TypeError(f"Expected TrainingArguments, not {type(args).__name__}.")
    # Finds a bad option now, and not after the data has been loaded.
    AdamW([torch.empty(0, device="cpu")], **_settings(args, options))
    return _Factory, {"args": args, **options}
