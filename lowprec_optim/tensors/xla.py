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


def as_data(value: Tensor, device: torch.device) -> Tensor:
    """`value.to(device)`, which on XLA would compile a lone 0 or 1 into the graph."""
    if device.type != "xla":
        return value.to(device)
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


def build_indices(like: Any) -> Any:
    sizes = like.shape().sizes
    shape = type(like.shape()).create("s32", [math.prod(sizes)])
    return type(like).iota(like.builder(), shape, 0).reshape(sizes)


def indices(like: Tensor) -> Tensor:
    """`arange` in a tensor's shape. torch_xla's own makes a constant of that size at each call."""
    return _operation(build_indices)(like)
