"""Adafactor, as in `transformers.optimization`.

    v = beta2 v + (1 - beta2) (g^2 + eps1)    with beta2 = 1 - t^decay_rate
    u = g / sqrt(v),  divided by max(1, rms(u) / clip_threshold),  times the step size
    m = beta1 m + (1 - beta1) u
    w = w - m - weight_decay * step size * w

From rank 2 up, v is kept as its means along the last two dimensions. The element-wise parts
are rules that write their result in the place of the weight.
"""

import math

import torch
from torch import Tensor

from .base import Algorithm, Group, Tensors, Update


def normalize(_: Tensor, g: Tensor, moments: Tensors, k: Tensors) -> Update:
    beta2, rest2, eps = k
    v = beta2 * moments[0] + rest2 * (g * g + eps)
    return g / v.sqrt(), (v,)


def normalize_factored(out: Tensor, g: Tensor, factors: Tensors, k: Tensors) -> None:
    """`normalize` for a factored second moment. Writes `out` and the factors in place."""
    beta2, rest2, eps = k
    row, col = factors
    out.copy_(g).square_()
    row.copy_(beta2 * row + rest2 * (out.mean(dim=-1) + eps))
    col.copy_(beta2 * col + rest2 * (out.mean(dim=-2) + eps))
    out.copy_(g).mul_((row / row.mean(dim=-1, keepdim=True)).rsqrt().unsqueeze(-1))
    out.mul_(col.rsqrt().unsqueeze(-2))


def average(_: Tensor, change: Tensor, moments: Tensors, k: Tensors) -> Update:
    beta1, rest1 = k
    m = beta1 * moments[0] + rest1 * change
    return m, (m,)


def rms(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor)
    return norm / math.sqrt(max(1, tensor.numel()))


def relative_step(group: Group, step: int) -> float:
    """The step size, before parameter scaling, when none is given."""
    return min(1e-6 * step if group["warmup_init"] else 1e-2, 1 / math.sqrt(max(1, step)))


def step_size(group: Group, base: Tensor | float, weight_rms: Tensor) -> Tensor | float:
    return weight_rms.clamp(min=group["eps"][1]) * base if group["scale_parameter"] else base


ALGORITHM = Algorithm(
    name="Adafactor",
    markers=frozenset({"clip_threshold", "decay_rate"}),
    moments=lambda group, rank: (
        ("moment1",) * (group["beta1"] is not None)
        + (("moment2_row", "moment2_col") if rank >= 2 else ("moment2",))
    ),
    stock_keys={
        "moment1": "exp_avg",
        "moment2": "exp_avg_sq",
        "moment2_row": "exp_avg_sq_row",
        "moment2_col": "exp_avg_sq_col",
    },
    stock_step=int,
    scalars={"_rms": "RMS"},
)
