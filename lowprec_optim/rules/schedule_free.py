"""Schedule-Free AdamW (Defazio and others, 2024).

    v = beta2 v + (1 - beta2) g^2
    z = z - lr (g / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay y)
    x = (1 - c) x + c z                   c: this step's share in a weighted average
    y = beta1 x + (1 - beta1) z

The weight holds y while training and x while evaluating. Either, with z, gives the other.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .base import Algorithm, Buffer, Group, Moments, Role, Update, rule_of, weight_copy


def schedule_free(y: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    v = k.beta2 * moments["moment2"] + k.rest2 * g * g
    change = g / (v.sqrt() * k.correction + k.eps)
    change = change + k.weight_decay * y if k.decayed else change
    z = moments["z"]
    return y + (k.c * (z - y) - k.rate * change), {"moment2": v, "z": z - k.lr * change}


def fraction_toward_z(group: Group, training: bool) -> float:
    """The fraction of the way to z that the weight moves, to enter train mode or eval mode."""
    beta1 = float(group["betas"][0])
    return 1 - beta1 if training else 1 - 1 / beta1


def _next(group: Group) -> dict[str, Any]:
    """The counters that a group will have after its next step."""
    count = group["k"] + 1
    lr = float(group["lr"]) * min(1.0, count / max(group["warmup_steps"], 1))
    most = max(lr, group["lr_max"])
    weight = count ** group["r"] * most ** group["weight_lr_power"]
    return {
        "k": count,
        "scheduled_lr": lr,
        "lr_max": most,
        "weight_sum": group["weight_sum"] + weight,
    }


def coefficients(group: Group, _: int) -> dict[str, Any]:
    # Distributed checkpointing makes the first state by a step at a learning rate of 0.
    if not group["train_mode"] and (group["lr"] or group["weight_sum"]):
        raise RuntimeError(
            "AdamWScheduleFree is in eval mode. Call optimizer.train() before training, and "
            "optimizer.eval() before evaluating or saving the model."
        )
    new, (beta1, beta2) = _next(group), map(float, group["betas"])
    c = 1 - group["weight_sum"] / new["weight_sum"] if new["weight_sum"] else 0.0
    return {
        "beta2": beta2,
        "rest2": 1 - beta2,
        "correction": (1 - beta2 ** new["k"]) ** -0.5,
        "eps": group["eps"],
        "weight_decay": group["weight_decay"],
        "decayed": bool(group["weight_decay"]),
        "c": c,
        "lr": new["scheduled_lr"],
        "rate": new["scheduled_lr"] * (1 - beta1 * (1 - c)),
    }


def advance(groups: Sequence[Group], _: Mapping[str, float]) -> list[Group]:
    return [_next(group) if group["train_mode"] else {} for group in groups]


ALGORITHM = Algorithm(
    name="AdamWScheduleFree",
    buffers=(Buffer("moment2", "exp_avg_sq", Role.DIVISOR), weight_copy("z")),
    rule=rule_of(schedule_free, coefficients),
    markers=frozenset({"betas", "warmup_steps", "weight_lr_power", "train_mode"}),
    advance=advance,
    restarts_silently=True,
)
