"""The 2-norms of plain tensors, such as this rank's parts of sharded ones, in fp32 or fp64."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..formats.base import compute_dtype
from ..tensors import memory, pieces, xla
from ..torch_private import foreach_norm

_ROW = 4096
_LARGE = 32 * _ROW


def _is_large_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.numel() >= _LARGE and memory.addressable(tensor)


def _large_cpu_norm(tensor: Tensor) -> Tensor:
    """torch finds a whole tensor's norm on one thread, with an error of 0.1% at 40M elements, and
    first copies all of it if the result is to be wider. Rows have none of these faults.
    """
    (tensor,), dtype = pieces.in_memory_order([tensor]), compute_dtype(tensor.dtype)
    if tensor.is_contiguous() and tensor.dtype != torch.float16:  # A row's norm can overflow fp16.
        flat, cut = tensor.view(-1), tensor.numel() // _ROW * _ROW
        parts = [torch.linalg.vector_norm(flat[:cut].view(-1, _ROW), dim=1), flat[cut:]]
    else:
        parts = [
            torch.linalg.vector_norm(piece, dim=-1, dtype=dtype).flatten()
            for _, (piece,) in pieces.split(tensor)
        ]
    return torch.cat(parts).to(dtype).square().sum().sqrt()


def local_norm(tensor: Tensor) -> Tensor:
    """The norm of one tensor that is itself in fp32 or fp64."""
    find = _large_cpu_norm if _is_large_on_cpu(tensor) else torch.linalg.vector_norm
    return find(tensor)


def local_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The norms of tensors that share a device and a dtype."""
    dtype = compute_dtype(tensors[0].dtype)
    if xla.on_xla(tensors[0]):
        return [tensor.to(dtype).square().sum().sqrt() for tensor in tensors]
    others = [tensor for tensor in tensors if not _is_large_on_cpu(tensor)]
    rest = iter(foreach_norm(others, 2, dtype=dtype) if others else ())
    return [_large_cpu_norm(t) if _is_large_on_cpu(t) else next(rest) for t in tensors]
