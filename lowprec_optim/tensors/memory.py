"""Tensors whose elements are not simply in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .shards import PLAIN, is_dtensor, local
from .xla import on_xla


def addressable(tensor: Tensor) -> bool:
    """Whether a tensor has memory of its own, as a subclass need not."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage no longer reaches its last element, as FSDP and offloading leave it."""
    stored = tensor.layout == torch.strided and addressable(tensor) and tensor.numel()
    if not stored or on_xla(tensor) or tensor.is_meta or tensor._is_zerotensor():
        return False
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    end = (int(tensor.storage_offset()) + last + 1) * tensor.element_size()
    return tensor.untyped_storage().nbytes() < end


def empty_like(
    tensor: Tensor, dtype: torch.dtype, order: torch.memory_format = torch.preserve_format
) -> Tensor:
    """A plain tensor, whatever the class of the model."""
    if addressable(tensor):
        return torch.empty_like(tensor, dtype=dtype, memory_format=order)
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device)


def readable(tensor: Tensor) -> Tensor:
    """A tensor that every operation takes: itself, or a plain copy of a subclass."""
    if addressable(local(tensor)) or is_dtensor(tensor):
        return tensor
    return empty_like(tensor, tensor.dtype).copy_(tensor)


def is_shared(value: object) -> bool:
    """Whether it is a tensor that other processes may write to."""
    plain = isinstance(value, Tensor) and addressable(value) and value.layout == torch.strided
    return isinstance(value, Tensor) and plain and value.is_cpu and value.is_shared()


def overlapping(tensors: Sequence[Tensor]) -> set[Tensor]:
    """Those of some tensors that share memory with another."""
    plain = [t for t in tensors if type(t) in PLAIN and not on_xla(t) and t.data_ptr()]
    shared, end, last = set[Tensor](), 0, None
    for tensor in sorted(plain, key=Tensor.data_ptr):
        if last is not None and tensor.data_ptr() < end:
            shared |= {last, tensor}
        if tensor.data_ptr() + tensor.nbytes > end:
            end, last = tensor.data_ptr() + tensor.nbytes, tensor
    return shared


def fetch(scalars: Sequence[Tensor]) -> list[float]:
    """The numbers in some 0-dim tensors, with one wait for each device."""
    numbers: dict[int, float] = {}
    for device in {scalar.device for scalar in scalars}:
        own = {index: scalar for index, scalar in enumerate(scalars) if scalar.device == device}
        numbers |= zip(own, torch.stack(list(own.values())).cpu().tolist(), strict=True)
    return [numbers[index] for index in range(len(scalars))]
