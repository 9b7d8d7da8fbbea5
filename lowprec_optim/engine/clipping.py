"""Gradient clipping, as a factor that the step applies. No gradient is written.

Nothing here reads a value back from the device.
"""

import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..formats.base import FLOATS, compute_dtype
from ..tensors import pieces, shards, xla

_ROW = 4096
_LARGE = 32 * _ROW


def parse_limit(name: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(
            f"Invalid {name}: {value!r}. Give a number above 0, or None for no clipping."
        )
    return float(value)


def factor(norm: Tensor, limit: float) -> Tensor:
    """What `clip_grad_norm_` multiplies by: 0 for an infinite norm, and NaN for NaN."""
    clipped: Tensor = (limit / (norm + 1e-6)).clamp(max=1.0)
    return clipped


def _cpu_parts(grad: Tensor) -> Iterator[Tensor]:
    """Tensors whose joint norm is that of a large gradient.

    torch finds a whole tensor's norm on one thread, with an error of 0.1% at 40M elements, and
    first copies all of it if the result is to be wider. Rows have none of these faults.
    """
    (grad,) = pieces.in_memory_order([grad])
    if grad.is_contiguous() and grad.dtype != torch.float16:  # A row's norm can overflow fp16.
        flat, cut = grad.view(-1), grad.numel() // _ROW * _ROW
        yield torch.linalg.vector_norm(flat[:cut].view(-1, _ROW), dim=1)
        yield flat[cut:]
    else:
        for _, (piece,) in pieces.split(grad):
            yield torch.linalg.vector_norm(piece, dtype=compute_dtype(grad.dtype))


def _norms(grads: list[Tensor]) -> Sequence[Tensor]:
    """Parts of the joint norm of gradients that share a device and a dtype, in fp32 or fp64."""
    dtype = compute_dtype(grads[0].dtype)
    if xla.on_xla(grads[0]):
        return [grad.to(dtype).square().sum().sqrt() for grad in grads]
    if grads[0].is_cpu:
        large = [grad for grad in grads if grad.numel() >= _LARGE]
        grads = [grad for grad in grads if grad.numel() < _LARGE]
        grads += (part.to(dtype) for grad in large for part in _cpu_parts(grad))
    return torch._foreach_norm(grads, 2, dtype=dtype)


def local_norm(grads: Iterable[Tensor]) -> Tensor:
    """The joint 2-norm of one or more plain tensors, on the first one's device."""
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for grad in grads:
        kinds.setdefault((grad.device, grad.dtype), []).append(grad)
    device, _ = next(iter(kinds))
    norms = [torch.stack(list(_norms(kind))).to(device) for kind in kinds.values()]
    norm: Tensor = torch.linalg.vector_norm(torch.cat(norms))
    return norm


@torch.no_grad()
def grad_norm(params: Iterable[Tensor]) -> Tensor:
    """The joint 2-norm of some parameters' gradients, over all their shards."""
    by_groups: dict[tuple[Any, ...], list[Tensor]] = {}
    for param in {id(param): param for param in params}.values():
        grad, groups = param.grad, tuple[Any, ...]()
        if grad is None or grad.layout != torch.strided or grad.dtype not in FLOATS:
            continue  # The step refuses such a gradient, and says why.
        if hasattr(param, "_fsdp_flattened"):
            raise RuntimeError(
                "max_grad_norm does not work with FullyShardedDataParallel (FSDP1): each rank "
                "would clip by the norm of its own shard. Use the model's clip_grad_norm_, or FSDP2."
            )
        if type(grad) is not Tensor and shards.is_dtensor(grad):
            grad, groups = shards.part_like(grad, param), shards.process_groups(param)
        by_groups.setdefault(groups, []).append(grad)
    if not by_groups:
        return torch.zeros((), dtype=torch.float32, device="cpu")
    norms = {groups: local_norm(grads) for groups, grads in by_groups.items()}
    return _over_ranks(norms) if any(norms) else norms[()]


def _over_ranks(norms: dict[tuple[Any, ...], Tensor]) -> Tensor:
    """Join norms, each of shards that are spread over some process groups, with one collective
    for each group. What a group merely replicates is left out of its sum.
    """
    device = next(iter(norms.values())).device
    squares = {groups: norm.to(device).square() for groups, norm in norms.items()}
    for group in dict.fromkeys(group for groups in norms for group in groups):
        keys = [groups for groups in norms if group in groups]
        sums = torch.stack([squares[key] for key in keys]).to(shards.device_for(group, device))
        dist.all_reduce(sums, group=group)
        squares.update(zip(keys, sums.to(device), strict=True))
    return torch.stack(list(squares.values())).sum().sqrt()
