"""Adam and AdamW.

    m = beta1 m + (1 - beta1) g
    v = beta2 v + (1 - beta2) g^2
    w = w - lr (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)

AdamW also takes `lr * weight_decay * w` from the weight, where Adam adds `weight_decay * w` to
the gradient. amsgrad divides by the largest v so far.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..hints import usually
from .base import Algorithm, Buffer, Group, Moments, Role, Update, descended, direction, rule_of

_DEVIATIONS = 3.0
"""How many standard deviations above its mean the running maximum of a noisy v is taken to lie."""
_OWN_VARIANCE = 4.0
"""The variance of log v in units of 1 - beta2, for gradients with the heavy tails of real ones."""


def _for_maximum(v: Tensor, moments: Moments, k: Any) -> Tensor:
    """The new v, lowered by as much as its rounding noise would raise its running maximum.

    A block with a wide range, as after a spike, has a coarse grid, and the maximum would keep the
    highest of its errors for good.
    """
    if (spacing := k.spacings.get("moment2")) is None:
        return v
    # These are variances of log v. Dither adds the first while v moves by less than a step of its
    # grid. It never adds more than 2/3 spacing^2 a step, which v forgets at the rate 2 (1 - beta2).
    noise, own = spacing.minimum(spacing * spacing / (3 * k.rest2)), _OWN_VARIANCE * k.rest2
    # The noise counts only as far as it widens v's own variation, and only once v has stopped
    # growing and the maximum has had time to collect it, as (1 - beta2^t)^4 approaches 1.
    excess = _DEVIATIONS * ((own + noise).sqrt() - own.sqrt()) * k.correction**-8
    fraction = k.beta2 * excess / (1 + excess)
    return torch.where(v < math.inf, v - fraction * moments["moment2"], v)


def adam(w: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    g = k.decay * w + g if k.coupled else g
    m = k.beta1 * moments["moment1"] + k.rest1 * g
    v = k.beta2 * moments["moment2"] + k.rest2 * g * g
    new = {"moment2": v}
    if "moment2_max" in moments:
        new["moment2_max"] = moments["moment2_max"].maximum(_for_maximum(v, moments, k))
        v = moments["moment2_max"].maximum(v)
    # Where v has overflowed, m never moves the weight again. It is stored as 0, because a huge m
    # would set a scale under which all the other elements are rounding noise.
    m = new["moment1"] = torch.where(usually(v < math.inf), m, m * 0)
    change = k.rate * (m / (v.sqrt() * k.correction + k.eps))
    return w - change if k.coupled else descended(w, change, k.decay), new


def coefficients(group: Group, step: int) -> dict[str, Any]:
    lr, eps, decay = (float(group[key]) for key in ("lr", "eps", "weight_decay"))
    beta1, beta2 = map(float, group["betas"])
    coupled = decay != 0 and not group["decoupled_weight_decay"]
    return {
        "beta1": beta1,
        "rest1": (1 - beta1) * direction(group),  # g^2 does not need the direction.
        "beta2": beta2,
        "rest2": 1 - beta2,
        "rate": lr / (1 - beta1**step),
        "correction": (1 - beta2**step) ** -0.5,
        "eps": eps,
        "decay": decay * (direction(group) if coupled else lr),
        "coupled": coupled,
    }


_SECOND = Buffer("moment2", "exp_avg_sq", Role.DIVISOR)
_MAXIMUM = Buffer(
    "moment2_max",
    "max_exp_avg_sq",
    Role.DIVISOR,
    lambda group, _: group["amsgrad"],
    maximum_of=_SECOND,
    needs_16_bits="a maximum ratchets up on rounding noise",
)
ALGORITHM = Algorithm(
    name="Adam",
    buffers=(Buffer("moment1", "exp_avg", divided_by=_SECOND), _SECOND, _MAXIMUM),
    rule=rule_of(adam, coefficients),
    markers=frozenset({"betas", "amsgrad"}),
    stock_step=Tensor,
    implied={"amsgrad": False, "maximize": False},
    takes_complex=True,
)
