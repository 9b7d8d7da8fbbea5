"""Operations that torch_xla would carry out on the host, or in a way that does not suit us."""

import importlib
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


def on_xla(tensor: Any) -> bool:
    return bool(tensor.is_xla)


def copyable(tensor: Tensor) -> Tensor:
    """A tensor to copy from. Within XLA a copy shares memory, which the next step then frees."""
    return tensor.cpu() if on_xla(tensor) else tensor


@cache
def _require_fp32(device: torch.device) -> None:
    builder = importlib.import_module("torch_xla.core.xla_builder")
    if builder.tensor_shape(torch.zeros(2, dtype=torch.float32, device=device)).dtype != "f32":
        raise RuntimeError(
            "XLA_USE_BF16=1 or XLA_DOWNCAST_BF16=1 has made every fp32 tensor bf16, which would "
            "round beta2 to 1. Start the process without it, and use model.bfloat16() or "
            "torch.autocast('xla'). accelerate sets it for mixed_precision='bf16' on a TPU, and "
            "Trainer for bf16=True: leave those off."
        )


def shard_like(tensor: Tensor, like: Tensor) -> Tensor:
    """Under SPMD, give a new tensor the sharding of another with as many dimensions."""
    if on_xla(like) and tensor.ndim == like.ndim:
        api = importlib.import_module("torch_xla")._XLAC
        if "devices" in api._get_xla_sharding_spec(like):  # It is sharded, and not replicated.
            api._xla_mark_sharding(tensor, api._get_xla_op_sharding(like))
    return tensor


def as_data(value: Tensor, device: torch.device) -> Tensor:
    """Like `value.to(device)`, which on XLA would compile a 0-dim 0 or 1 into the graph."""
    if device.type != "xla":
        return value.to(device)
    _require_fp32(device)
    model = importlib.import_module("torch_xla.core.xla_model")
    sent: list[Tensor] = model.send_cpu_data_to_device([value], device)
    return sent[0]


def scalar(number: float, device: torch.device) -> Tensor:
    """An fp32 0-dim tensor."""
    return as_data(torch.tensor(number, dtype=torch.float32, device="cpu"), device)


@cache
def _operation(build: Callable[..., Any]) -> Callable[..., Tensor]:
    registry = importlib.import_module("torch_xla.core.xla_op_registry")
    operation: Callable[..., Tensor] = registry.register(build.__name__, build)
    return operation


def _bitcast(value: Any, source: str, target: str) -> Any:
    # The cast is for 0-dim tensors, which torch_xla widens when they meet a Python number.
    return value.cast(source).bitcast(target)


def bitcast(value: Tensor, dtype: torch.dtype) -> Tensor:
    """`value.view(dtype)`, between fp32 and int32."""
    source, target = ("f32", "s32") if dtype == torch.int32 else ("s32", "f32")
    return _operation(_bitcast)(value, source=source, target=target)


def build_indices(like: Any, row_stride: int | None = None) -> Any:
    """One iota for each dimension, which SPMD can shard in any way."""
    op, builder, sizes = type(like), like.builder(), like.shape().sizes
    shape, total = type(like.shape()).create("s32", sizes), op.zero(builder, "s32")
    for dim in range(len(sizes)):
        stride = row_stride if row_stride and dim == 0 else math.prod(sizes[dim + 1 :])
        total += op.iota(builder, shape, dim) * op.scalar(
            builder, (stride + 2**31) % 2**32 - 2**31, "s32"
        )
    return total


def indices(like: Tensor) -> Tensor:
    """`arange` in a tensor's shape. torch_xla's own makes a constant of that size at each call."""
    return _operation(build_indices)(like)
