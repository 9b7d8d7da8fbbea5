"""Refusing parameters and gradients that cannot step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..formats.base import FLOATS
from ..rules.base import Algorithm
from ..tensors import complex_views, memory, shards
from ..torch_private import is_fsdp1_flat, is_zero_tensor


def unsupported_kind(param: Tensor) -> str | None:
    """The kind of a parameter that no algorithm can step."""
    return complex_views.obstacle(param) if param.dtype.to_real() in FLOATS else str(param.dtype)


def check_param(
    param: Tensor, algorithm: Algorithm, optimizer: str, error: type[Exception] = ValueError
) -> None:
    if is_fsdp1_flat(param) and (algorithm.whole or algorithm.global_sums):
        raise ValueError(
            f"{algorithm.name} needs each tensor whole, and does not support the flat sharded "
            "parameters of FSDP1. Use FSDP2: torch.distributed.fsdp.fully_shard."
        )
    if param.is_complex() and not algorithm.takes_complex:
        raise error(
            f"lowprec_optim's {algorithm.name} does not support complex parameters. Its Adam, "
            "AdamW, SGD, RMSprop and Adagrad do."
        )
    if kind := unsupported_kind(param):
        raise error(
            f"lowprec_optim's {optimizer} does not support {kind} parameters, only fp32, bf16, "
            "fp16 and fp64, or plain complex tensors with such parts."
        )


def check_tensors(
    name: str, param: Tensor, grad: Tensor, stored: Mapping[str, Any], algorithm: Algorithm
) -> None:
    takes_sparse = algorithm.skips_idle_rows and grad.is_sparse
    if param.layout != torch.strided or not (grad.layout == torch.strided or takes_sparse):
        raise RuntimeError(
            f"lowprec_optim's {algorithm.name} does not support sparse gradients or weights, as of "
            f"{name!r}. Its SGD and Adagrad take COO gradients, as does torch.optim.SparseAdam."
        )
    same_kind = grad.is_complex() if param.is_complex() else grad.is_floating_point()
    if grad.shape != param.shape or grad.device != param.device or not same_kind:
        raise RuntimeError(
            f"A gradient ({list(grad.shape)}, {grad.dtype}, on {grad.device}) does not fit its "
            f"parameter ({list(param.shape)}, {param.dtype}, on {param.device})."
        )
    for key, tensor in {"weight": param, "gradient": grad, **stored}.items():
        if not isinstance(tensor, Tensor):
            continue
        if memory.is_freed(shard := shards.local(tensor)):
            raise RuntimeError(f"The {key} of {name!r} has had its storage freed.")
        if key != "gradient" and is_zero_tensor(shard):
            raise RuntimeError(f"The {key} of {name!r} is a ZeroTensor, which cannot be changed.")


def refuse_graph_capture() -> None:
    if memory.is_capturing():
        raise RuntimeError(
            "A step cannot be captured in a CUDA graph: every replay would repeat its step count, "
            "learning rate and dither. Capture forward and backward only, and step after each "
            "replay, without step_in_backward."
        )
