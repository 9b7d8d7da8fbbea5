"""Every private name of torch that the library uses.

torch may change any of them in any release. tests/test_torch_private.py fails when one changes,
and when another file uses such a name. The names in torch's file formats are stored data, and stand
with the code that reads those files.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils import _pytree
from torch.utils.checkpoint import CheckpointFunction

# Tensors

version_of: Callable[[Tensor], int] = attrgetter("_version")
"""Autograd's count of the in-place changes to a tensor."""
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor
"""Whether a tensor is a ZeroTensor, which has no memory and cannot be changed."""
foreach_copy = torch._foreach_copy_
foreach_norm = torch._foreach_norm


def wrapper_tensor(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass that has a shape, a dtype and a device, but no memory."""
    return Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=device)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor, whether or not it is coalesced."""
    return tensor._indices(), tensor._values()


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """A function that tells whether other tensors have these types, dtypes, shapes and strides.

    It is several times as fast as asking in Python. If torch no longer has it, the result is None,
    and steps are slower but still right.
    """
    try:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        check: Callable[..., bool] = guards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
    except (AttributeError, TypeError):
        return None
    return check


# Distributed training

local_tensor: Callable[[Any], Tensor] = attrgetter("_local_tensor")
"""This rank's shard of a DTensor. Unlike `to_local()`, it is always the same object."""


def sharding_of(tensor: Tensor) -> object:
    """A DTensor's mesh, placements and global shape as one comparable object. Else None."""
    return getattr(tensor, "_spec", None)


def dtensor_like(shard: Tensor, like: Any, shape: torch.Size, stride: Sequence[int]) -> Tensor:
    """A DTensor around a shard, with the mesh and placements of `like`.

    `DTensor.from_local` would move an offloaded shard to its mesh's device.
    """
    from torch.distributed.tensor import DTensor

    meta = type(like._spec.tensor_meta)(shape, stride, shard.dtype)
    spec = type(like._spec)(like.device_mesh, like.placements, meta)
    wrapped: Tensor = DTensor(shard, spec, requires_grad=False)
    return wrapped


def is_strided_shard(placement: object) -> bool:
    """Whether a placement is FSDP2's over a tensor that tensor parallelism has already split."""
    return hasattr(placement, "split_factor")


def is_fsdp1_flat(param: Tensor) -> bool:
    """Whether a parameter is a flat shard of FullyShardedDataParallel."""
    return hasattr(param, "_fsdp_flattened")


def ddp_parameters(ddp: object) -> Iterable[Tensor]:
    """The parameters whose gradients a DistributedDataParallel averages."""
    params: Iterable[Tensor] = vars(ddp).get("_module_parameters", ())
    return params


WRAPPER_ATTRIBUTES = ("module", "_orig_mod", "_checkpoint_wrapped_module")
"""Where DDP, torch.compile and activation checkpointing keep the module that they wrap."""

# Optimizers and autograd

state_dict_pre_hooks = attrgetter("_optimizer_state_dict_pre_hooks")
state_dict_post_hooks = attrgetter("_optimizer_state_dict_post_hooks")
load_pre_hooks = attrgetter("_optimizer_load_state_dict_pre_hooks")
load_post_hooks = attrgetter("_optimizer_load_state_dict_post_hooks")

INIT_GROUP = "_init_group"
"""The method in which torch's optimizers create their state. Subclasses often use it."""

REENTRANT_CHECKPOINT_NODE: type = CheckpointFunction._backward_cls
"""The class of the autograd node of `checkpoint(..., use_reentrant=True)`."""


def without_step_hooks(step: Any) -> Any:
    """An optimizer class's `step`, without the wrapper through which torch runs the step hooks."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def has_scaled_a_loss(scaler: object) -> bool:
    """Whether a GradScaler is in use."""
    return vars(scaler).get("_scale") is not None


# Utilities

disable_dynamo = _disable_dynamo
"""Like `torch.compiler.disable`, but it imports dynamo only when the function is first called."""
tree_map_only = _pytree.tree_map_only
register_pytree_node = _pytree.register_pytree_node


def native_library() -> ctypes.CDLL:
    """torch's extension module. A lookup through it finds the OpenMP runtime that torch uses."""
    return ctypes.CDLL(torch._C.__file__)
