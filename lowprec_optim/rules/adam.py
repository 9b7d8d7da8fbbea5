"""Adam and AdamW.

    m = beta1 m + (1 - beta1) g
    v = beta2 v + (1 - beta2) g^2
    w = w - lr (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)

AdamW also takes `lr * weight_decay * w` from the weight, where Adam adds `weight_decay * w` to
the gradient. amsgrad divides by the largest v so far.
"""

import math

import torch
from torch import Tensor

from .base import Algorithm, Group, Progress, Rule, Tensors, Update, descended, direction


def adam(w: Tensor, g: Tensor, moments: Tensors, k: Tensors, coupled: bool) -> Update:
    beta1, rest1, beta2, rest2, rate, eps, decay = k
    m, v, *largest = moments
    g = g + decay * w if coupled else g
    m = beta1 * m + rest1 * g
    v = beta2 * v + rest2 * g * g
    largest = [old.maximum(v) for old in largest]
    divisor = (largest[0] if largest else v).sqrt() + eps
    ratio = m / divisor
    # Where v has overflowed, m never moves the weight again. Left as it is, it would set a scale
    # under which its neighbours are rounding noise, with nothing in their divisors to match.
    m = torch.where(divisor == math.inf, ratio, m)
    change = rate * ratio
    return w - change if coupled else descended(w, change, decay), (m, v, *largest)


def rule(group: Group, progress: Progress) -> Rule:
    lr, eps, decay = (float(group[key]) for key in ("lr", "eps", "weight_decay"))
    beta1, beta2 = map(float, group["betas"])
    coupled = decay != 0 and not group["decoupled_weight_decay"]
    # The second bias correction is folded into the rate and eps.
    correction = math.sqrt(1 - beta2**progress.step)
    rate = lr * correction / (1 - beta1**progress.step)
    # The direction is folded into what multiplies g, since g^2 does not need it.
    averages = (beta1, (1 - beta1) * direction(group), beta2, 1 - beta2)
    decay *= direction(group) if coupled else lr
    return Rule(adam, (*averages, rate, eps * correction, decay), (coupled,))


ALGORITHM = Algorithm(
    name="Adam",
    markers=frozenset({"betas", "amsgrad"}),
    moments=lambda group, _: ("moment1", "moment2") + ("moment2_max",) * bool(group["amsgrad"]),
    stock_keys={"moment1": "exp_avg", "moment2": "exp_avg_sq", "moment2_max": "max_exp_avg_sq"},
    stock_step=Tensor,
)
