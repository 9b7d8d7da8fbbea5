"""Gradient clipping, as a factor that the step applies. No gradient is written.

Nothing here reads a value back from the device.
"""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..formats.base import FLOATS
from ..gradients.norms import local_norms
from ..tensors import shards
from ..tensors.complex_views import as_real
from ..torch_private import is_fsdp1_flat

_LAYOUTS = (torch.strided, torch.sparse_coo)


def parse_limit(name: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(
            f"Invalid {name}: {value!r}. Give a number above 0, or None for no clipping."
        )
    return float(value)


class Clip(NamedTuple):
    """How some parameters' gradients are clipped together."""

    params: list[Tensor]
    norms: Tensor
    """The 2-norm of each parameter's gradient, over all its shards."""
    norm: Tensor
    factor: Tensor
    """What `clip_grad_norm_` multiplies by: 0 for an infinite norm, and NaN for NaN."""


def _local_part(param: Tensor, grad: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
    """This rank's elements of a gradient, and the process groups that have the others."""
    if is_fsdp1_flat(param):
        raise RuntimeError(
            "max_grad_norm does not work with FullyShardedDataParallel (FSDP1): each rank "
            "would clip by the norm of its own shard. Use the model's clip_grad_norm_, or FSDP2."
        )
    if type(grad) is not Tensor and shards.is_dtensor(grad):
        return shards.part_like(grad, param), shards.process_groups(param)
    return grad.coalesce().values() if grad.is_sparse else grad, ()


def _over_ranks(norms: list[Tensor], groups_of: Sequence[tuple[Any, ...]]) -> None:
    """Replace vectors of shards' norms by those of the whole tensors, with one collective for each
    process group. What a group merely replicates is left out of its sum.
    """
    for group in dict.fromkeys(group for groups in groups_of for group in groups):
        indices = [index for index, groups in enumerate(groups_of) if group in groups]
        device = norms[indices[0]].device
        sums = torch.cat([norms[index] for index in indices]).square()
        sums = sums.to(shards.device_for(group, device))
        dist.all_reduce(sums, group=group)
        parts = sums.to(device).sqrt().split([len(norms[index]) for index in indices])
        for index, part in zip(indices, parts, strict=True):
            norms[index] = part


class Norms:
    """Collects the norms of this rank's shards of some gradients, and then joins them."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[Any, ...], tuple[list[Tensor], list[Tensor]]] = {}
        """For each device, dtype and set of process groups, the parameters and their norms."""

    @torch.no_grad()
    def add(self, params: Iterable[Tensor]) -> None:
        parts: dict[tuple[Any, ...], list[Tensor]] = {}
        for param in {id(param): param for param in params}.values():
            grad = param.grad
            # The step refuses any other gradient, and says why.
            if grad is not None and grad.layout in _LAYOUTS and grad.dtype.to_real() in FLOATS:
                part, groups = _local_part(param, grad)
                part = as_real(part)
                parts.setdefault(kind := (part.device, part.dtype, groups), []).append(part)
                self._kinds.setdefault(kind, ([], []))[0].append(param)
        for kind, tensors in parts.items():
            self._kinds[kind][1].extend(local_norms(tensors))

    @torch.no_grad()
    def clip(self, limit: float) -> Clip:
        kinds = self._kinds
        device = next(iter(kinds))[0] if kinds else torch.device("cpu")
        vectors = [torch.stack(norms).to(device) for _, norms in kinds.values()]
        _over_ranks(vectors, [groups for _, _, groups in kinds])
        norms = torch.cat(vectors) if kinds else torch.zeros(0, dtype=torch.float32, device=device)
        norm = torch.linalg.vector_norm(norms)
        measured = [param for params, _ in kinds.values() for param in params]
        return Clip(measured, norms, norm, (limit / (norm + 1e-6)).clamp(max=1.0))


def clip(params: Iterable[Tensor], limit: float) -> Clip:
    """Measure the gradients that some parameters have."""
    norms = Norms()
    norms.add(params)
    return norms.clip(limit)
