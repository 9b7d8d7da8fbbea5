"""Finding two things that stepping in backward must know of before its first update.

Neither tells an optimizer that it exists, so the heap is searched for them, until that update.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import torch_private
from ..callers import has_instance
from ..tensors import shards


def refuse_replicas(params: Sequence[Tensor]) -> None:
    """Raise if a wrapper is known to reduce some gradients after our hook has used them."""
    own = set(map(id, params))

    def averages_ours(ddp: object) -> bool:
        return not own.isdisjoint(map(id, torch_private.ddp_parameters(ddp)))

    if any(map(torch_private.is_fsdp1_flat, params)):
        wrapper = "FullyShardedDataParallel (FSDP1)"
    elif shards.world_size() and has_instance(DistributedDataParallel, averages_ours):
        wrapper = "DistributedDataParallel (DDP)"
    else:
        return
    raise RuntimeError(
        f"step_in_backward does not work with {wrapper}: each rank would step before the gradients "
        "are averaged. Use FSDP2: torch.distributed.fsdp.fully_shard."
    )


def has_reentrant_checkpoints() -> bool:
    """Whether a graph holds a `checkpoint(..., use_reentrant=True)`."""
    return has_instance(torch_private.REENTRANT_CHECKPOINT_NODE, lambda _: True)
