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
flatten, unflatten = torch._C._nn.flatten_dense_tensors, torch._C._nn.unflatten_dense_tensors
"""Lay tensors end to end in a vector, and view its parts in their shapes. None may be empty."""
without_autocast = torch._C._DisableAutocast
"""A context that switches autocast off for every kind of device."""
foreach_copy = torch._foreach_copy_
foreach_norm = torch._foreach_norm
lazy_clone = torch._lazy_clone
"""A copy that shares its original's memory until either is written, or asked for its address."""


def wrapper_tensor(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass that has a shape, a dtype and a device, but no memory."""
    return Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=device)


def wrapper_view(cls: Any, like: Tensor, device: torch.device) -> Any:
    """`wrapper_tensor`, with the shape, strides, offset and dtype of another tensor.

    C++ code that asks for its memory to write to raises, where it would otherwise crash.
    """
    tensor = Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


set_data: Callable[[Tensor, Tensor], None] = vars(torch._C.TensorBase)["data"].__set__
"""`tensor.data = other`, past any property of a subclass. It is not for XLA, which it slows."""
no_torch_function: Any = torch._C._disabled_torch_function_impl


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


# Operators, as `__torch_dispatch__` gets them

UNSCALE_OPERATOR = "_amp_foreach_non_finite_check_and_unscale_"
"""GradScaler's operator. It takes the gradients, a flag to set on inf or NaN, and a factor."""


def operator_name(operator: Any) -> str:
    return str(operator._schema.name.partition("::")[2])


def is_collective(operator: Any) -> bool:
    """Whether an operator communicates, and may write to its arguments without declaring it."""
    return operator.namespace == "c10d" and operator_name(operator) != "send"


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator may write to."""
    if is_collective(operator):
        return list(args)
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return [given.get(each.name) for each in declared if getattr(each.alias_info, "is_write", 0)]


def wait_for_collective(operator: Any, result: Any) -> None:
    """If an operator has started a collective, wait for its end."""
    if is_collective(operator):
        work = torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        if work is not None:
            work.wait()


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


def reattach_gradient_hooks(param: Tensor) -> None:
    """Tell autograd again of a tensor's post-accumulate hooks, which it loses in a swap."""
    param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks


current_backward: Callable[[], int] = torch._C._current_graph_task_id
"""A number for the backward that is running, or -1."""


def after_backward(function: Callable[[], None]) -> None:
    """Have the running backward call a function at its end, after those queued so far."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def without_step_hooks(step: Any) -> Any:
    """An optimizer class's `step`, without the wrapper through which torch runs the step hooks."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step


# Utilities

disable_dynamo = _disable_dynamo
"""Like `torch.compiler.disable`, but it imports dynamo only when the function is first called."""
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
register_pytree_node = _pytree.register_pytree_node


def native_library() -> ctypes.CDLL:
    """torch's extension module. A lookup through it finds the OpenMP runtime that torch uses."""
    return ctypes.CDLL(torch._C.__file__)
