"""Sharded tensors. Everything here passes plain tensors through."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import torch_private
from ..transaction import Work, Write, run_now

PLAIN = (Tensor, torch.nn.Parameter)


def is_dtensor(tensor: object) -> bool:
    # The module is slow to import, and no DTensor exists before someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's shard of a tensor. It is not a copy."""
    part: Tensor = torch_private.local_tensor(tensor) if is_dtensor(tensor) else tensor
    return part


def whole(tensor: Any) -> Tensor:
    """The whole of a tensor. If the tensor is sharded, this is a collective."""
    if not is_dtensor(tensor):
        return local(tensor)
    gathered: Tensor = _sendable(tensor.detach()).full_tensor()
    return gathered.to(local(tensor).device)


def _sendable(tensor: Any) -> Any:
    """A sharded tensor with its shard on a device that its process groups can send from."""
    shard = local(tensor)
    for group in process_groups(tensor):
        shard = shard.to(device_for(group, shard.device))
    return tensor if shard is local(tensor) else wrap_like(shard, tensor)


def process_groups(tensor: Any) -> tuple[Any, ...]:
    """One process group for each mesh dimension that the tensor is split along."""
    if not is_dtensor(tensor) or tensor.device_mesh.get_coordinate() is None:
        return ()
    mesh = tensor.device_mesh
    return tuple(
        mesh.get_group(dim)
        for dim, placement in enumerate(tensor.placements)
        if not placement.is_replicate() and mesh.size(dim) > 1
    )


def mesh_device(tensor: Any) -> str:
    """The type of device that a tensor is used on, even while its shard is offloaded."""
    return str(tensor.device_mesh.device_type if is_dtensor(tensor) else tensor.device.type)


def world_size() -> int:
    """The number of ranks, or 0 without a process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def parts_along(tensor: Any) -> dict[int, int]:
    """For each dimension that a tensor is sharded along, the number of parts."""
    parts: dict[int, int] = {}
    for index, placement in enumerate(tensor.placements if is_dtensor(tensor) else ()):
        if (dim := getattr(placement, "dim", None)) is not None:
            parts[dim] = parts.get(dim, 1) * tensor.device_mesh.size(index)
    return parts


def mesh_groups(tensor: Any) -> list[Any]:
    """One process group for each dimension of a sharded tensor's mesh, replicated ones too."""
    mesh = tensor.device_mesh
    return [mesh.get_group(dim) for dim in range(mesh.ndim) if mesh.size(dim) > 1]


def same_sharding(a: Any, b: Any) -> bool:
    if not (is_dtensor(a) and is_dtensor(b)):
        return is_dtensor(a) == is_dtensor(b)
    return bool(a.placements == b.placements and a.device_mesh == b.device_mesh)


def part_like(tensor: Any, like: Any) -> Tensor:
    """The part of `tensor` that matches this rank's shard of `like`."""
    if same_sharding(tensor, like):
        return local(tensor)
    if not is_dtensor(like):
        return whole(tensor)
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = like.device_mesh, like.placements
    if is_dtensor(tensor) and tensor.device_mesh == mesh:
        return local(_sendable(tensor).redistribute(mesh, placements)).to(local(tensor).device)
    return local(distribute_tensor(whole(tensor), mesh, placements, src_data_rank=None))


def wrap_like(shard: Tensor, like: Any, shape: Sequence[int] | None = None) -> Tensor:
    """The tensor that is sharded as `like` is, and of which this rank holds `shard`.

    It has the shape and strides of `like` or, given a shape, is contiguous.
    """
    if not is_dtensor(like):
        return shard
    unsharded = like if shape is None else torch.empty(shape, device="meta")
    return torch_private.dtensor_like(shard, like, unsharded.shape, unsharded.stride())


def device_for(group: Any, device: torch.device) -> torch.device:
    """A device that a group can reduce on. Offloaded shards may have a group for the GPU only."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return device if device.type in kinds else torch.device(kinds[0])


def agreement(peaks: Sequence[tuple[Tensor, Sequence[Any]]]) -> Work:
    """Work that replaces finite peaks by their maximum over their process groups."""
    shared: dict[Any, list[Tensor]] = {}
    for tensor, groups in peaks:
        for group in groups:
            shared.setdefault(group, []).append(tensor)
    return [partial(_all_reduce, *each) for each in shared.items()]


def _all_reduce(group: Any, tensors: Sequence[Tensor]) -> Work:
    device = device_for(group, tensors[0].device)
    own = torch.cat([tensor.flatten().to(device) for tensor in tensors])
    merged = own.clone()

    def share() -> Work:
        # A collective that failed may have left anything, so no peak ends below this rank's own.
        parts = own.fmax(merged).split([tensor.numel() for tensor in tensors])
        return [Write(t.copy_, part.view_as(t)) for t, part in zip(tensors, parts, strict=True)]

    return [Write(dist.all_reduce, merged, dist.ReduceOp.MAX, group=group), share]


def agree_on_peaks(peaks: Sequence[tuple[Tensor, Sequence[Any]]]) -> None:
    """Carry out `agreement` now."""
    run_now(agreement(peaks))
