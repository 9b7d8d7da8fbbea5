"""Muon.

m = momentum m + (1 - momentum) g
u = m                                     (Nesterov: (1 - momentum) g + momentum m)
w = w - adjusted lr * orthogonalize(u) - lr weight_decay w
"""

import math
from typing import Any

import torch
from torch import Tensor

from .base import Algorithm, Buffer, Group, Moments, Progress, Rule, Update, Whole, descended

LR_ADJUSTMENTS = (None, "original", "match_rms_adamw")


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


def _addmm(base: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float = 1.0) -> Tensor:
    if base.device.type == "xla":  # torch_xla sends `addmm` to the host unless both factors are 1.
        return (beta * base.float() + alpha * (a @ b).float()).to(base.dtype)
    return torch.addmm(base, a, b, beta=beta, alpha=alpha)


def orthogonalize(matrix: Tensor, group: Group) -> Tensor:
    """Push every singular value towards 1 by Newton-Schulz steps. Overwrites `matrix`."""
    a, b, c = group["ns_coefficients"]
    tall = matrix.shape[0] > matrix.shape[1]
    matrix = matrix.T if tall else matrix
    matrix.div_(matrix.norm().clamp(min=group["eps"]))
    for _ in range(group["ns_steps"]):
        gram = matrix @ matrix.T
        gram = _addmm(gram, gram, gram, beta=b, alpha=c)
        matrix = _addmm(matrix, gram, matrix, beta=a)
    return matrix.T if tall else matrix


def whole(p: Whole) -> dict[str, Tensor]:
    u = p.preview(rule(p.group)._replace(function=accumulate)).bfloat16()
    (rows, columns), lr = u.shape, float(p.group["lr"])
    if p.group["adjust_lr_fn"] == "match_rms_adamw":
        (rate,) = p.numbers(lr * 0.2 * math.sqrt(max(rows, columns)))
    else:
        (rate,) = p.numbers(lr * math.sqrt(max(1, rows / max(1, columns))))
    return {"orthogonal": orthogonalize(u, p.group), "rate": rate}


ALGORITHM = Algorithm(
    name="Muon",
    buffers=(Buffer("moment1", "momentum_buffer"),),
    rule=rule,
    markers=frozenset({"ns_steps", "ns_coefficients"}),
    whole=whole,
)
