"""Finding the other parts of a training program that make it unsafe to step during backward.

None of them tells an optimizer that it exists, so the heap is searched for their instances. That is
done only until the first step.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import extensions, torch_private
from ..callers import has_instance
from ..tensors import shards

_SCALER = (
    "GradScaler unscales the gradients, and skips a step that overflowed, only after backward. "
    "Train in bf16, which needs no scaler."
)
_RANKS = "Replicas that average their gradients after backward would drift apart. Use FSDP2."


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def refuse_replicas(params: Sequence[Tensor]) -> None:
    """Raise if a wrapper is known to reduce some gradients after our hook has used them."""
    own = set(map(id, params))

    def averages_ours(ddp: object) -> bool:
        return not own.isdisjoint(map(id, torch_private.ddp_parameters(ddp)))

    if any(map(torch_private.is_fsdp1_flat, params)):
        wrapper = "FullyShardedDataParallel (FSDP1)"
    elif _world_size() and has_instance(DistributedDataParallel, averages_ours):
        wrapper = "DistributedDataParallel (DDP)"
    else:
        return
    raise RuntimeError(
        f"step_in_backward does not work with {wrapper}: each rank would step before the gradients "
        "are averaged. Use FSDP2: torch.distributed.fsdp.fully_shard."
    )


def find_gradient_modifiers(params: Sequence[Tensor]) -> list[str]:
    """A sentence on each thing that might change these gradients between backward and step."""
    found = [_SCALER] if has_instance(torch.amp.GradScaler, torch_private.has_scaled_a_loss) else []
    found += filter(None, (find() for find in extensions.gradient_modifiers))
    if _world_size() > 1 and not all(map(shards.is_dtensor, params)):
        found.append(_RANKS)
    return found


def has_reentrant_checkpoints() -> bool:
    """Whether a graph holds a `checkpoint(..., use_reentrant=True)`."""
    return has_instance(torch_private.REENTRANT_CHECKPOINT_NODE, lambda _: True)
