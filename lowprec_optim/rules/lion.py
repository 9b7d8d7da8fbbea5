"""Lion.

w = w - lr (sign(beta1 m + (1 - beta1) g) + weight_decay w)
m = beta2 m + (1 - beta2) g
"""

from typing import Any

import torch
from torch import Tensor

from .base import Algorithm, Buffer, Group, Moments, Update, descended, rule_of

DECAY_LR = "weight_decay_lr"
"""With `decoupled_weight_decay`: the learning rate at which a step decays by `weight_decay`."""


def lion(w: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    m = moments["moment1"]
    blend = k.beta1 * m + k.rest1 * g
    change = torch.where(blend > 0, k.lr, torch.where(blend < 0, -k.lr, 0.0))
    return descended(w, change, k.decay), {"moment1": k.beta2 * m + k.rest2 * g}


def coefficients(group: Group, _: int) -> dict[str, Any]:
    lr, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
    averages = {"beta1": beta1, "rest1": 1 - beta1, "beta2": beta2, "rest2": 1 - beta2}
    decay = lr * float(group["weight_decay"]) / group.get(DECAY_LR, 1.0)
    return {**averages, "lr": lr, "decay": decay}


ALGORITHM = Algorithm(
    name="Lion",
    buffers=(Buffer("moment1", "exp_avg"),),
    rule=rule_of(lion, coefficients),
    markers=frozenset({"betas", "weight_decay"}),
)
