"""What `enable` changes in Trainer's loop, for as long as it trains."""

import math
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback

from ...engine.stepper import stepper_of
from ...optimizers.schedule_free import AdamWScheduleFree
from ...state.store import is_ours, unwrap
from .creating import overriding


class Loop(TrainerCallback):
    """Checks that the optimizer is ours, and moves the clipping or the step."""

    def __init__(
        self,
        trainer: Any,
        clips: bool = False,
        max_grad_norm: float | None = None,
        in_backward: bool = False,
        max_tensor_norm: float | None = None,
    ) -> None:
        self._trainer, self._clips, self._in_backward = trainer, clips, in_backward
        self._max_grad_norm, self._max_tensor_norm = max_grad_norm, max_tensor_norm
        self._undo = ExitStack()
        self._check()

    def _check(self) -> None:
        trainer, args = self._trainer, self._trainer.args
        if self._max_tensor_norm is not None and not self._in_backward:
            raise ValueError("max_tensor_norm needs step_in_backward=True.")
        if not (self._clips or self._in_backward):
            return
        sharded = trainer.is_fsdp_enabled or getattr(
            trainer, "is_distributed_loading_by_transformers", False
        )
        if trainer.is_deepspeed_enabled:
            problem = "DeepSpeed holds the gradients, and clips them itself."
        elif type(trainer)._clip_grad_norm is not Trainer._clip_grad_norm:
            problem = f"{type(trainer).__name__} has its own way to clip."
        elif not self._in_backward:
            return
        elif self._clips or args.max_grad_norm:
            problem = (
                "the joint norm is known only after backward. Set max_grad_norm=0 in the "
                "arguments, and clip each tensor with max_tensor_norm. Or keep the clipping, and "
                'save memory with grad_dtype="int8" instead.'
            )
        elif args.fp16:
            problem = "with fp16=True the gradients are still scaled in backward. Use bf16."
        elif args.world_size > 1 and not sharded:
            problem = "DDP averages the gradients after backward. Use FSDP2."
        else:
            return
        what = "step in backward" if self._in_backward else "clip in the step"
        raise ValueError(f"This Trainer cannot {what}: {problem}")

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._undo.close()  # An earlier train() may have raised.
        self._check()
        optimizer = unwrap(self._trainer.optimizer)
        if not is_ours(optimizer):
            raise RuntimeError(
                f"{type(self._trainer).__name__} made its own {type(optimizer).__name__}, and did "
                "not ask for lp.hf.enable's. Use our class in its create_optimizer."
            )
        stepper_of(optimizer).refresh_hooks()  # accelerate may have replaced the parameters.
        if self._clips:
            self._clip_in_step(optimizer)
        if self._in_backward:
            self._step_in_backward(optimizer)
        if handle := stepper_of(optimizer).backward:
            handle.measures_norm = True
            self._log_norm_after_step(optimizer, "_get_grad_norm")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A schedule-free optimizer's result is the average of its weights, not the last ones."""
        optimizer = unwrap(self._trainer.optimizer)
        if control.should_training_stop and isinstance(optimizer, AdamWScheduleFree):
            optimizer.eval()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._undo.close()

    def _override(self, **methods: Any) -> None:
        self._undo.enter_context(overriding(self._trainer, **methods))

    def _clip_in_step(self, optimizer: Any) -> None:
        limit = self._max_grad_norm or max(self._trainer.args.max_grad_norm, 0)
        optimizer.max_grad_norm = limit or math.inf
        self._log_norm_after_step(optimizer, "_clip_grad_norm", "_get_grad_norm")

    def _log_norm_after_step(self, optimizer: Any, *methods: str) -> None:
        """Trainer asks for the norm before the step and logs it after, so the step fills it in."""
        norm = torch.zeros((), dtype=torch.float32, device=self._trainer.args.device)

        def pending(*_: object, **__: object) -> Tensor:
            return norm.fill_(math.nan)  # It stays NaN if GradScaler skips the step.

        def fill(*_: object) -> None:
            norm.copy_(optimizer.grad_norm)

        self._override(**dict.fromkeys(methods, pending))
        self._undo.enter_context(optimizer.register_step_post_hook(fill))

    def _step_in_backward(self, optimizer: Any) -> None:
        trainer, training_step = self._trainer, self._trainer.training_step
        handle = optimizer.step_in_backward(self._max_tensor_norm)
        self._undo.callback(handle.remove)

        def accumulating_step(*args: Any, **kwargs: Any) -> Any:
            with nullcontext() if trainer.accelerator.sync_gradients else handle.paused():
                return training_step(*args, **kwargs)

        self._override(training_step=accumulating_step)
