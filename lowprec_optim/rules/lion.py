"""Lion.

w = w - lr (sign(beta1 m + (1 - beta1) g) + weight_decay w)
m = beta2 m + (1 - beta2) g
"""

import torch
from torch import Tensor

from .base import Algorithm, Group, Progress, Rule, Tensors, Update, descended


def lion(w: Tensor, g: Tensor, moments: Tensors, k: Tensors) -> Update:
    beta1, rest1, beta2, rest2, lr, decay = k
    (m,) = moments
    blend = beta1 * m + rest1 * g
    change = torch.where(blend > 0, lr, torch.where(blend < 0, -lr, 0.0))
    return descended(w, change, decay), (beta2 * m + rest2 * g,)


def rule(group: Group, progress: Progress) -> Rule:
    lr, decay = float(group["lr"]), float(group["weight_decay"])
    beta1, beta2 = map(float, group["betas"])
    return Rule(lion, (beta1, 1 - beta1, beta2, 1 - beta2, lr, lr * decay))


ALGORITHM = Algorithm(
    name="Lion",
    markers=frozenset({"betas", "weight_decay"}),
    foreign_markers=frozenset({"maximize"}),
    moments=lambda group, _: ("moment1",),
    stock_keys={"moment1": "exp_avg"},
    stock_step=None,
)
