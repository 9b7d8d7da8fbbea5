"""RMSprop.

v = alpha v + (1 - alpha) g^2
u = g / (sqrt(v) + eps)                   (centered: sqrt(v - mean^2))
m = momentum m + u
w = w - lr m
"""

from typing import Any

from torch import Tensor

from .base import Algorithm, Buffer, Group, Moments, Progress, Role, Rule, Update, direction


def rmsprop(w: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    old = moments["moment2"]
    g = k.sign * g + k.weight_decay * w if k.decayed else k.sign * g
    spread = k.alpha * old + k.rest * g * g
    new = {"moment2": spread}
    if "grad_mean" in moments:
        # v - mean^2, expanded so that rounded moments meet only in the old variance. That is
        # held above what they can resolve: at zero the update would be g / eps.
        mean = moments["grad_mean"]
        gap = g - mean
        spread = k.alpha * ((old - mean * mean).maximum(k.resolution * old) + k.rest * gap * gap)
        new["grad_mean"] = mean + k.rest * gap
    change = g / (spread.sqrt() + k.eps)
    if "moment1" in moments:
        change = new["moment1"] = k.momentum * moments["moment1"] + change
    return w - k.lr * change, new


def rule(group: Group, progress: Progress) -> Rule:
    k = {key: float(group[key]) for key in ("alpha", "momentum", "lr", "eps", "weight_decay")}
    k |= {"sign": direction(group), "rest": 1 - k["alpha"], "resolution": progress.resolution}
    return Rule(rmsprop, k, {"decayed": k["weight_decay"] != 0})


ALGORITHM = Algorithm(
    name="RMSprop",
    buffers=(
        Buffer("moment2", "square_avg", Role.DIVISOR),
        Buffer("moment1", "momentum_buffer", used=lambda group, _: group["momentum"] > 0),
        Buffer(
            "grad_mean",
            "grad_avg",
            used=lambda group, _: group["centered"],
            needs_16_bits="the gradient's small distance from it counts",
        ),
    ),
    rule=rule,
    markers=frozenset({"alpha", "centered"}),
    stock_step=Tensor,
)
