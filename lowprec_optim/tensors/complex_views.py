"""Complex tensors. As in torch's optimizers, the two parts of an element step as two real numbers.

So everything that steps or is stored has the shape of `torch.view_as_real`, which ends in a 2.
"""

import torch
from torch import Tensor

from . import memory, shards
from .xla import on_xla


def as_real(tensor: Tensor) -> Tensor:
    """The real view of a complex tensor. Any other tensor passes as it is.

    A sparse or lazily conjugated tensor has no such view, and is copied.
    """
    if not tensor.is_complex():
        return tensor
    shape = (*tensor.shape, 2)
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        parts = tensor.indices(), as_real(tensor.values())
        return torch.sparse_coo_tensor(*parts, shape, is_coalesced=True, check_invariants=False)
    shard = torch.view_as_real(shards.local(tensor).detach().resolve_conj())
    return shards.wrap_like(shard, tensor, shape)


def as_dtype(real: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor in a dtype. If that is complex, the tensor is taken to be a real view."""
    if not dtype.is_complex:
        return real.to(dtype)
    shard = torch.complex(*shards.local(real).to(dtype.to_real()).unbind(-1))
    return shards.wrap_like(shard.contiguous(), real, real.shape[:-1])


def obstacle(tensor: Tensor) -> str | None:
    """The kind of a complex tensor that cannot be written through `as_real`."""
    if not tensor.is_complex():
        return None
    if (shard := shards.local(tensor)).is_conj():
        return "lazily conjugated"
    if on_xla(shard):
        return "complex XLA"
    return None if memory.addressable(shard) else f"complex {type(shard).__name__}"
