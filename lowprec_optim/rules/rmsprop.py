"""RMSprop.

v = alpha v + (1 - alpha) g^2
u = g / (sqrt(v) + eps)                   (centered: v is the variance, the same less mean^2)
m = momentum m + u
w = w - lr m
"""

from typing import Any

from torch import Tensor

from .base import Algorithm, Buffer, Group, Moments, Role, Update, direction, rule_of


def rmsprop(w: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    old = moments["moment2"]
    g = k.sign * g + k.weight_decay * w if k.decayed else k.sign * g
    if "grad_mean" in moments:
        gap = g - moments["grad_mean"]
        new = {"moment2": k.alpha * (old + k.rest * gap * gap)}
        new["grad_mean"] = moments["grad_mean"] + k.rest * gap
    else:
        new = {"moment2": k.alpha * old + k.rest * g * g}
    change = g / (new["moment2"].sqrt() + k.eps)
    if "moment1" in moments:
        change = new["moment1"] = k.momentum * moments["moment1"] + change
    return w - k.lr * change, new


def coefficients(group: Group, _: int) -> dict[str, Any]:
    k = {key: float(group[key]) for key in ("alpha", "momentum", "lr", "eps", "weight_decay")}
    return k | {"sign": direction(group), "rest": 1 - k["alpha"], "decayed": k["weight_decay"] != 0}


ALGORITHM = Algorithm(
    name="RMSprop",
    buffers=(
        Buffer("moment2", "square_avg", Role.DIVISOR, about="grad_mean"),
        Buffer("moment1", "momentum_buffer", used=lambda group, _: group["momentum"] > 0),
        Buffer(
            "grad_mean",
            "grad_avg",
            used=lambda group, _: group["centered"],
            needs_16_bits="the gradient's small distance from it counts",
        ),
    ),
    rule=rule_of(rmsprop, coefficients),
    markers=frozenset({"alpha", "centered"}),
    stock_step=Tensor,
)
