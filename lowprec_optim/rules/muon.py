"""Muon.

m = momentum m + (1 - momentum) g
u = m                                     (Nesterov: (1 - momentum) g + momentum m)
w = w - adjusted lr * orthogonalize(u) - lr weight_decay w
"""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from .base import Algorithm, Group, Tensors, Update

LR_ADJUSTMENTS = (None, "original", "match_rms_adamw")


def accumulate(_: Tensor, g: Tensor, moments: Tensors, k: Tensors, nesterov: bool) -> Update:
    """Update the momentum, and write u in the place of the weight."""
    (rest,) = k
    m = moments[0] + rest * (g - moments[0])
    return (m + rest * (g - m) if nesterov else m), (m,)


def orthogonalize(matrix: Tensor, group: Group, addmm: Callable[..., Tensor]) -> Tensor:
    """Push every singular value towards 1 by Newton-Schulz steps. Overwrites `matrix`."""
    a, b, c = group["ns_coefficients"]
    tall = matrix.shape[0] > matrix.shape[1]
    matrix = matrix.T if tall else matrix
    matrix.div_(matrix.norm().clamp(min=group["eps"]))
    for _ in range(group["ns_steps"]):
        gram = matrix @ matrix.T
        gram = addmm(gram, gram, gram, beta=b, alpha=c)
        matrix = addmm(matrix, gram, matrix, beta=a)
    return matrix.T if tall else matrix


def adjusted_lr(group: Group, shape: Sequence[int]) -> float:
    rows, columns = shape
    if group["adjust_lr_fn"] == "match_rms_adamw":
        return float(group["lr"]) * 0.2 * math.sqrt(max(rows, columns))
    return float(group["lr"]) * math.sqrt(max(1, rows / max(1, columns)))


ALGORITHM = Algorithm(
    name="Muon",
    markers=frozenset({"ns_steps", "ns_coefficients"}),
    moments=lambda group, _: ("moment1",),
    stock_keys={"moment1": "momentum_buffer"},
    stock_step=None,
)
