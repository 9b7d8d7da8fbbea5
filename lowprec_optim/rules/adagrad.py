"""Adagrad.

v = v + g^2
w = w - lr / (1 + (t - 1) lr_decay) g / (sqrt(v) + eps)
"""

from typing import Any

import torch
from torch import Tensor

from .base import Algorithm, Buffer, Group, Moments, Role, Update, direction, rule_of


def adagrad(w: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    g = k.sign * g + k.weight_decay * w if k.decayed else k.sign * g
    v = moments["moment2"] + g * g
    # A row that a sparse gradient lacks stays as it is, even with no eps.
    return w - torch.where(g == 0, 0.0, k.rate * g / (v.sqrt() + k.eps)), {"moment2": v}


def coefficients(group: Group, step: int) -> dict[str, Any]:
    return {
        "rate": group["lr"] / (1 + (step - 1) * group["lr_decay"]),
        "eps": group["eps"],
        "sign": direction(group),
        "weight_decay": group["weight_decay"],
        "decayed": bool(group["weight_decay"]),
    }


def _start(param: Tensor, group: Group) -> Tensor | None:
    first, wide = (
        group["initial_accumulator_value"],
        torch.promote_types(param.dtype, torch.float32),
    )
    return torch.full_like(param, first, dtype=wide) if first else None


ALGORITHM = Algorithm(
    name="Adagrad",
    buffers=(Buffer("moment2", "sum", Role.DIVISOR, start=_start),),
    rule=rule_of(adagrad, coefficients),
    markers=frozenset({"lr_decay", "initial_accumulator_value"}),
    stock_step=Tensor,
    implied={"maximize": False},
    skips_idle_rows=lambda group: not group["weight_decay"],
    takes_complex=True,
)
