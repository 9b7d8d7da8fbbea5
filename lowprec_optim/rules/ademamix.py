"""AdEMAMix (Pagliardini, Ablin and Grangier, 2024): AdamW with a second, slow mean.

    m = beta1 m + (1 - beta1) g
    s = beta3 s + (1 - beta3) g
    v = beta2 v + (1 - beta2) g^2
    w = w - lr (m / (1 - beta1^t) + alpha s) / (sqrt(v / (1 - beta2^t)) + eps) - lr weight_decay w

alpha grows linearly until `t_alpha`, and the half-life of s from that of m until `t_beta3`.
"""

import math
from typing import Any

from torch import Tensor

from .base import Algorithm, Buffer, Group, Moments, Role, Update, descended, rule_of


def ademamix(w: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    m = k.beta1 * moments["moment1"] + k.rest1 * g
    # In this form, rounding beta3 to fp32 does not change 1 - beta3.
    slow = moments["slow_mean"] + k.rest3 * (g - moments["slow_mean"])
    v = k.beta2 * moments["moment2"] + k.rest2 * g * g
    change = (k.rate * m + k.slow_rate * slow) / (v.sqrt() * k.correction + k.eps)
    return descended(w, change, k.decay), {"moment1": m, "slow_mean": slow, "moment2": v}


def coefficients(group: Group, step: int) -> dict[str, Any]:
    lr, alpha, (beta1, beta2, beta3) = group["lr"], group["alpha"], map(float, group["betas"])
    if step < (group["t_alpha"] or 0):
        alpha *= step / group["t_alpha"]
    if step < (group["t_beta3"] or 0) and 0 < beta1 < beta3:
        fraction = step / group["t_beta3"]
        beta3 = math.exp(1 / ((1 - fraction) / math.log(beta1) + fraction / math.log(beta3)))
    return {
        "beta1": beta1,
        "rest1": 1 - beta1,
        "beta2": beta2,
        "rest2": 1 - beta2,
        "rest3": 1 - beta3,
        "rate": lr / (1 - beta1**step),
        "slow_rate": lr * alpha,
        "correction": (1 - beta2**step) ** -0.5,
        "eps": group["eps"],
        "decay": lr * group["weight_decay"],
    }


_SECOND = Buffer("moment2", "state2", Role.DIVISOR)
ALGORITHM = Algorithm(
    name="AdEMAMix",
    buffers=(
        Buffer("moment1", "state1", divided_by=_SECOND),
        Buffer("slow_mean", "state1", needs_16_bits="it remembers each rounding error for long"),
        _SECOND,
    ),
    rule=rule_of(ademamix, coefficients),
    markers=frozenset({"betas", "alpha", "t_alpha", "t_beta3"}),
    stock_step=int,
)
