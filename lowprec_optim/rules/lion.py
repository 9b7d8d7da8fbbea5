"""Lion.

w = w - lr (sign(beta1 m + (1 - beta1) g) + weight_decay w)
m = beta2 m + (1 - beta2) g
"""

from typing import Any

import torch
from torch import Tensor

from .base import Algorithm, Buffer, Group, Moments, Progress, Rule, Update, descended


def lion(w: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    m = moments["moment1"]
    blend = k.beta1 * m + k.rest1 * g
    change = torch.where(blend > 0, k.lr, torch.where(blend < 0, -k.lr, 0.0))
    return descended(w, change, k.decay), {"moment1": k.beta2 * m + k.rest2 * g}


def rule(group: Group, progress: Progress) -> Rule:
    lr, decay = float(group["lr"]), float(group["weight_decay"])
    beta1, beta2 = map(float, group["betas"])
    averages = {"beta1": beta1, "rest1": 1 - beta1, "beta2": beta2, "rest2": 1 - beta2}
    return Rule(lion, {**averages, "lr": lr, "decay": lr * decay})


ALGORITHM = Algorithm(
    "Lion", (Buffer("moment1", "exp_avg"),), rule, markers=frozenset({"betas", "weight_decay"})
)
