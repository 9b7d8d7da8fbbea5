"""Stochastic gradient descent.

g = g + weight_decay w
m = momentum m + (1 - dampening) g        (m = g at first)
w = w - lr m                              (Nesterov: w - lr (g + momentum m))
"""

from typing import Any

from torch import Tensor

from .base import Algorithm, Buffer, Group, Moments, Progress, Rule, Update, direction


def sgd(w: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    g = k.sign * g + k.weight_decay * w if k.decayed else k.sign * g
    if not moments:
        return w - k.lr * g, {}
    m = k.momentum * moments["moment1"] + k.gain * g
    return w - k.lr * (g + k.momentum * m if k.nesterov else m), {"moment1": m}


def rule(group: Group, progress: Progress) -> Rule:
    k = {key: float(group[key]) for key in ("lr", "momentum", "weight_decay")}
    k |= {"sign": direction(group), "gain": 1 if progress.fresh else 1 - float(group["dampening"])}
    return Rule(sgd, k, {"decayed": k["weight_decay"] != 0, "nesterov": bool(group["nesterov"])})


_MOMENTUM = Buffer("moment1", "momentum_buffer", used=lambda group, _: group["momentum"] != 0)
ALGORITHM = Algorithm(
    name="SGD",
    buffers=(_MOMENTUM,),
    rule=rule,
    markers=frozenset({"momentum", "dampening"}),
    restarts_silently=True,
    skips_idle_rows=lambda group: not (group["momentum"] or group["weight_decay"]),
    takes_complex=True,
)
