"""RMSprop.

v = alpha v + (1 - alpha) g^2
u = g / (sqrt(v) + eps)                   (centered: sqrt(v - mean^2))
m = momentum m + u
w = w - lr m
"""

from torch import Tensor

from .base import Algorithm, Group, Progress, Rule, Tensors, Update, direction


def rmsprop(
    w: Tensor, g: Tensor, moments: Tensors, k: Tensors, decayed: bool, centered: bool
) -> Update:
    sign, alpha, rest, momentum, lr, eps, decay, resolution = k
    old, *others = moments
    g = sign * g + decay * w if decayed else sign * g
    spread = v = alpha * old + rest * g * g
    means = []
    if centered:
        # v - mean^2, expanded so that rounded moments meet only in the old variance. That is
        # held above what they can resolve: at zero the update would be g / eps.
        mean = others.pop()
        gap = g - mean
        spread = alpha * ((old - mean * mean).maximum(resolution * old) + rest * gap * gap)
        means = [mean + rest * gap]
    change = g / (spread.sqrt() + eps)
    velocity = [momentum * m + change for m in others]
    return w - lr * (velocity[0] if velocity else change), (v, *velocity, *means)


def rule(group: Group, progress: Progress) -> Rule:
    alpha, momentum, lr, eps, decay = (
        float(group[key]) for key in ("alpha", "momentum", "lr", "eps", "weight_decay")
    )
    k = (direction(group), alpha, 1 - alpha, momentum, lr, eps, decay, progress.resolution)
    return Rule(rmsprop, k, (decay != 0, bool(group["centered"])))


ALGORITHM = Algorithm(
    name="RMSprop",
    markers=frozenset({"alpha", "centered"}),
    moments=lambda group, _: (
        ("moment2",)
        + ("moment1",) * bool(group["momentum"] > 0)
        + ("grad_mean",) * bool(group["centered"])
    ),
    stock_keys={"moment2": "square_avg", "moment1": "momentum_buffer", "grad_mean": "grad_avg"},
    stock_step=Tensor,
)
