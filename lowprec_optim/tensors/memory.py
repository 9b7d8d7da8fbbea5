"""Questions about the memory behind a tensor, which need not be plain or even exist."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from ..torch_private import is_zero_tensor, lazy_clone, set_data
from . import pieces
from .shards import PLAIN, is_dtensor, local
from .xla import copyable, on_xla

INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
"""The dtype that shows the bits of a float, by its size in bytes."""


def addressable(tensor: Tensor) -> bool:
    """Whether a tensor has memory of its own, as a subclass need not."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def has_address(tensor: Tensor) -> bool:
    """Whether a kernel could reach a tensor's elements through its `data_ptr()`."""
    strided = addressable(tensor) and tensor.layout == torch.strided
    return strided and not (on_xla(tensor) or tensor.is_meta or is_zero_tensor(tensor))


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage no longer reaches its last element, as FSDP and offloading leave it."""
    if not (has_address(tensor) and tensor.numel()):
        return False
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    end = (int(tensor.storage_offset()) + last + 1) * tensor.element_size()
    return tensor.untyped_storage().nbytes() < end


def is_slice(tensor: Tensor) -> bool:
    """Whether a tensor is only a part of a larger piece of memory, which others may be using."""
    return has_address(tensor) and tensor.untyped_storage().nbytes() > tensor.nbytes


def can_share(tensor: Tensor) -> bool:
    """Whether `copy_on_write` takes a tensor."""
    plain = type(tensor) is Tensor and (tensor.is_cpu or tensor.is_cuda) and has_address(tensor)
    return plain and tensor.numel() > 0 and not (tensor.is_inference() or is_shared(tensor))


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that takes memory only if it, or the original, is written while both still exist.

    The original keeps its values, but may be moved to new memory.
    """
    if not tensor.untyped_storage().resizable():
        # Such memory, as from torch.load, has no allocator that torch could make the copy with.
        set_data(tensor, tensor.detach().clone())
    return lazy_clone(tensor.detach())


def is_capturing() -> bool:
    """Whether the current CUDA stream is being captured in a graph. This never starts CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def empty_like(
    tensor: Tensor, dtype: torch.dtype, order: torch.memory_format = torch.preserve_format
) -> Tensor:
    """An uninitialised plain tensor, even if the given one is of a subclass."""
    if addressable(tensor):
        return torch.empty_like(tensor, dtype=dtype, memory_format=order)
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device)


def readable(tensor: Tensor) -> Tensor:
    """A tensor that every operation takes: itself, or a plain copy of a subclass."""
    if addressable(local(tensor)) or is_dtensor(tensor):
        return tensor
    return empty_like(tensor, tensor.dtype).copy_(tensor)


def is_shared(value: object) -> bool:
    """Whether a value is a tensor that other processes may write to."""
    plain = isinstance(value, Tensor) and addressable(value) and value.layout == torch.strided
    return isinstance(value, Tensor) and plain and value.is_cpu and value.is_shared()


def overlapping(tensors: Sequence[Tensor]) -> set[Tensor]:
    """The tensors among these that share memory with another of them."""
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


@cache
def _multipliers(count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, (count,), generator=generator, device="cpu") * 2 + 1).to(device)


def checksum(tensor: Tensor) -> object:
    """A value that changes when this rank's shard of a float tensor does. The tensor stays on its
    device, where each piece's bits are multiplied by random numbers and summed.
    """
    shard, sums = copyable(local(tensor).detach()), []
    multipliers = _multipliers(pieces.limit(shard), shard.device)
    for _, (piece,) in pieces.split(shard):
        bits = piece.reshape(-1).view(INTEGERS[piece.element_size()])
        sums.append((bits * multipliers[: len(bits)]).sum())
    return shard.shape, shard.dtype, fetch(sums)
