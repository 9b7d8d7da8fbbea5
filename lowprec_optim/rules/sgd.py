"""Stochastic gradient descent.

g = g + weight_decay w
m = momentum m + (1 - dampening) g        (m = g at first)
w = w - lr m                              (Nesterov: w - lr (g + momentum m))
"""

from torch import Tensor

from .base import Algorithm, Group, Progress, Rule, Tensors, Update, descended, direction


def sgd(
    w: Tensor, g: Tensor, moments: Tensors, k: Tensors, decayed: bool, nesterov: bool
) -> Update:
    sign, momentum, share, lr, decay = k
    g = sign * g + decay * w if decayed else sign * g
    if not moments:
        return w - lr * g, ()
    m = momentum * moments[0] + share * g
    return w - lr * (g + momentum * m if nesterov else m), (m,)


def rule(group: Group, progress: Progress) -> Rule:
    lr, momentum, decay = (float(group[key]) for key in ("lr", "momentum", "weight_decay"))
    share = 1.0 if progress.fresh else 1 - float(group["dampening"])
    flags = (decay != 0, bool(group["nesterov"]))
    return Rule(sgd, (direction(group), momentum, share, lr, decay), flags)


def descend(w: Tensor, change: Tensor, moments: Tensors, k: Tensors) -> Update:
    """Apply a change that was worked out elsewhere, with decoupled weight decay."""
    rate, decay = k
    return descended(w, rate * change, decay), ()


ALGORITHM = Algorithm(
    name="SGD",
    markers=frozenset({"momentum", "dampening"}),
    moments=lambda group, _: ("moment1",) if group["momentum"] != 0 else (),
    stock_keys={"moment1": "momentum_buffer"},
    stock_step=None,
)
