"""RMSprop.

v = alpha v + (1 - alpha) g^2
u = g / (sqrt(v) + eps)                   (centered: v is the variance, the same less mean^2)
m = momentum m + u
w = w - lr m
"""

import math
from typing import Any

from torch import Tensor

from .base import Algorithm, Buffer, Group, Moments, Progress, Role, Rule, Update, direction


def _deviation(gap: Tensor, mean: Tensor, k: Any) -> Any:
    """The squared gap, less what the mean's own rounding noise adds to it on average.

    A dithered step of the mean by `d` adds the variance `d * spacing`, and at most a sixth of the
    squared spacing. The mean remembers that for `1 / (2 (1 - alpha))` steps.
    """
    square, spacing = gap * gap, k.spacing * mean.abs()
    noise = (0.5 * spacing * gap.abs()).minimum(k.memory / 6 * spacing * spacing)
    return square - noise.minimum(0.5 * square)


def rmsprop(w: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    old = moments["moment2"]
    g = k.sign * g + k.weight_decay * w if k.decayed else k.sign * g
    if "grad_mean" in moments:
        gap = g - (mean := moments["grad_mean"])
        new = {"moment2": k.alpha * (old + k.rest * _deviation(gap, mean, k))}
        new["grad_mean"] = mean + k.rest * gap
    else:
        new = {"moment2": k.alpha * old + k.rest * g * g}
    change = g / (new["moment2"].sqrt() + k.eps)
    if "moment1" in moments:
        change = new["moment1"] = k.momentum * moments["moment1"] + change
    return w - k.lr * change, new


def rule(group: Group, progress: Progress) -> Rule:
    k = {key: float(group[key]) for key in ("alpha", "momentum", "lr", "eps", "weight_decay")}
    k |= {"sign": direction(group), "rest": 1 - k["alpha"]}
    # Floats lie between a half and the whole of their resolution apart.
    k["spacing"] = math.sqrt(0.5) * progress.resolutions.get("grad_mean", 0.0)
    k["memory"] = 0.5 / k["rest"] if k["rest"] > 0 else 0.0
    return Rule(rmsprop, k, {"decayed": k["weight_decay"] != 0})


ALGORITHM = Algorithm(
    name="RMSprop",
    buffers=(
        Buffer("moment2", "square_avg", Role.DIVISOR, centered_on="grad_mean"),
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
    takes_complex=True,
)
