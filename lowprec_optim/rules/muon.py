"""Muon.

m = momentum m + (1 - momentum) g
u = m                                     (Nesterov: (1 - momentum) g + momentum m)
w = w - adjusted lr * orthogonalize(u) - lr weight_decay w
"""

import math
from typing import Any

import torch
from torch import Tensor

from .base import Algorithm, Buffer, Group, Moments, Progress, Rule, Update, descended
from .stages import Call, OnWhole, Preview, Stage, Whole

LR_ADJUSTMENTS = (None, "original", "match_rms_adamw", "spectral_unclamped")


def lr_adjustment(name: object, rows: int, columns: int) -> float:
    """The factor on the learning rate for a matrix, by the group's `adjust_lr_fn`."""
    if name not in LR_ADJUSTMENTS:
        raise ValueError(f"Invalid adjust_lr_fn: {name!r}. Choose from {LR_ADJUSTMENTS}.")
    if name == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    aspect = rows / max(1, columns)
    return math.sqrt(aspect if name == "spectral_unclamped" else max(1, aspect))


def accumulate(_: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    """u, in the place of the weight, and the new momentum."""
    m = moments["moment1"] + k.rest * (g - moments["moment1"])
    return (m + k.rest * (g - m) if k.nesterov else m), {"moment1": m}


def muon(w: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    return descended(w, k.rate * k.orthogonal, k.decay), accumulate(w, g, moments, k)[1]


def rule(group: Group, progress: Progress | None = None) -> Rule:
    decay = float(group["lr"]) * float(group["weight_decay"])
    coefficients = {"rest": 1 - float(group["momentum"]), "decay": decay}
    return Rule(muon, coefficients, {"nesterov": bool(group["nesterov"])})


def _baddbmm(base: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float = 1.0) -> Tensor:
    if base.device.type == "xla":  # torch_xla sends it to the host unless both factors are 1.
        return (beta * base.float() + alpha * (a @ b).float()).to(base.dtype)
    return torch.baddbmm(base, a, b, beta=beta, alpha=alpha)


def orthogonalize(
    stack: Tensor, rows: int, columns: int, coefficients: tuple[float, ...], steps: int, eps: float
) -> Tensor:
    """Push every singular value of each matrix towards 1, by Newton-Schulz steps."""
    if not stack.numel():
        return stack
    (a, b, c), x = coefficients, stack.reshape(-1, rows, columns)
    x = x.mT if rows > columns else x
    # One at a time, so that no matrix is summed in another order for being in a batch.
    x.div_(torch.stack([matrix.norm() for matrix in x]).clamp(min=eps).view(-1, 1, 1))
    for _ in range(steps):
        gram = x @ x.mT
        x = _baddbmm(x, _baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if rows > columns else x).reshape(stack.shape).contiguous()


def _times(tensor: Tensor, factor: float) -> tuple[Tensor]:
    return (tensor * factor,)


def whole(p: Whole) -> Stage:
    # Only lr is sent. Rates that all become 0 would be sent as one, which is a new graph for XLA.
    group, (lr,) = p.group, p.numbers(float(p.group["lr"]))
    stacked = len(p.shape) == 3 and not group.get("flatten")
    rows, columns = p.shape[1:] if stacked else (p.shape[0], math.prod(p.shape[1:]))
    adjustment = lr_adjustment(group["adjust_lr_fn"], rows, columns)
    (rate,) = yield Call(_times, (lr,), (adjustment,))
    u = (yield Preview(rule(group)._replace(function=accumulate))).bfloat16()
    settings = rows, columns, tuple(group["ns_coefficients"]), group["ns_steps"], group["eps"]
    return {"orthogonal": (yield OnWhole(u, orthogonalize, settings)), "rate": rate}


ALGORITHM = Algorithm(
    name="Muon",
    buffers=(Buffer("moment1", "momentum_buffer"),),
    rule=rule,
    markers=frozenset({"ns_steps", "ns_coefficients"}),
    whole=whole,
    restarts_silently=True,
)
