"""Finding the other parts of a training program that make it unsafe to step during backward.

None of them tells an optimizer that it exists, so the garbage collector is asked for their
instances. That takes some tens of milliseconds, and is done only until the first step.
"""

import gc
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import CheckpointFunction

from ..tensors import shards

_SCALER = (
    "GradScaler unscales the gradients, and skips a step that overflowed, only after backward. "
    "Train in bf16, which needs no scaler."
)
_TRAINER = (
    "The Trainer clips the gradients after backward. Turn that off (max_grad_norm=0 in "
    "transformers, gradient_clip_val=None in Lightning), and use max_tensor_norm."
)
_RANKS = "Replicas that average their gradients after backward would drift apart. Use FSDP2."
_CLIPS: dict[str, Callable[[Mapping[str, Any]], object]] = {
    "transformers.trainer": lambda own: getattr(own.get("args"), "max_grad_norm", None),
    "lightning.pytorch.trainer.trainer": lambda own: own.get("gradient_clip_val"),
    "pytorch_lightning.trainer.trainer": lambda own: own.get("gradient_clip_val"),
}
"""The modules that have a `Trainer`, and whether one clips, given its attributes."""


def _exists(base: type, test: Callable[[Mapping[str, Any]], object]) -> bool:
    """Whether the program holds an instance of a class whose attributes pass a test."""
    classes = [base]
    for each in classes:
        classes += type.__subclasses__(each)

    def search() -> bool:
        return any(type(it) in classes and test(vars(it)) for it in gc.get_referrers(*classes))

    if not search():
        return False
    gc.collect()  # It may have been garbage.
    return search()


def _several_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def refuse_replicas(params: Sequence[Tensor]) -> None:
    """Raise if a wrapper is known to reduce some gradients after our hook has used them."""
    own = set(map(id, params))

    def wraps(model: Mapping[str, Any]) -> bool:
        return not own.isdisjoint(map(id, model.get("_module_parameters", ())))

    if any(hasattr(param, "_fsdp_flattened") for param in params):
        wrapper = "FullyShardedDataParallel (FSDP1)"
    elif dist.is_available() and dist.is_initialized() and _exists(DistributedDataParallel, wraps):
        wrapper = "DistributedDataParallel (DDP)"
    else:
        return
    raise RuntimeError(
        f"step_in_backward does not work with {wrapper}: each rank would step before the gradients "
        "are averaged. Use FSDP2: torch.distributed.fsdp.fully_shard."
    )


def possible_editors(params: Sequence[Tensor]) -> list[str]:
    """A sentence on each thing that might change these gradients between backward and step."""
    found = []
    if _exists(torch.amp.GradScaler, lambda scaler: scaler.get("_scale") is not None):
        found.append(_SCALER)
    for name, clips in _CLIPS.items():
        trainer = getattr(sys.modules.get(name), "Trainer", None)
        if trainer and _exists(trainer, clips):
            found.append(_TRAINER)
    if _several_ranks() and not all(map(shards.is_dtensor, params)):
        found.append(_RANKS)
    return found


def has_reentrant_checkpoints() -> bool:
    """Whether a graph holds a `checkpoint(..., use_reentrant=True)`."""
    return _exists(CheckpointFunction._backward_cls, lambda _: True)
