"""Adafactor, as in `transformers.optimization`.

    v = beta2 v + (1 - beta2) (g^2 + eps1)    with beta2 = 1 - t^decay_rate
    u = g / sqrt(v),  divided by max(1, rms(u) / clip_threshold),  times the step size
    m = beta1 m + (1 - beta1) u
    w = w - m - weight_decay * step size * w

From rank 2 up, v is kept as its means along the last two dimensions.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .base import Algorithm, Buffer, Group, Moments, Progress, Role, Rule, Update, descended
from .stages import Preview, Stage, Totals, Whole


def normalize(_: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    """g / sqrt(v), in the place of the weight, and the new v."""
    v = k.beta2 * moments["moment2"] + k.rest2 * (g * g + k.eps)
    return g / v.sqrt(), {"moment2": v}


def adafactor(w: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    u, new = normalize(w, g, moments, k) if "moment2" in moments else (k.normalized, {})
    change = k.gain * u
    if "moment1" in moments:
        change = k.beta1 * moments["moment1"] + k.rest1 * change
        new = {**new, "moment1": change}
    return descended(w, change, k.size * k.weight_decay), new


def _averaging(group: Group, step: int) -> dict[str, float]:
    rest2 = step ** group["decay_rate"]
    return {"beta2": 1 - rest2, "rest2": rest2, "eps": group["eps"][0]}


def rule(group: Group, progress: Progress) -> Rule:
    beta1 = group["beta1"] or 0.0
    k = {"beta1": beta1, "rest1": 1 - beta1, "weight_decay": group["weight_decay"]}
    return Rule(adafactor, k | _averaging(group, progress.step))


def _squares(tensor: Tensor) -> tuple[Tensor, tuple[()]]:
    """The sum of squares, as a part of `Totals`."""
    return torch.linalg.vector_norm(tensor).square(), ()


def base_step_size(group: Group, step: int) -> Any:
    """The step size before parameter scaling."""
    if not group["relative_step"]:
        return group["lr"]
    return min(1e-6 * step if group["warmup_init"] else 1e-2, 1 / math.sqrt(max(1, step)))


def step_size(group: Group, base: Any, weight_rms: Tensor) -> Any:
    return weight_rms.clamp(min=group["eps"][1]) * base if group["scale_parameter"] else base


def whole(p: Whole) -> Stage:
    group, averaging, results = p.group, _averaging(p.group, p.step), dict[str, Tensor]()
    base, count = base_step_size(group, p.step), math.prod(p.shape)
    beta2, rest2, eps, sent = p.numbers(*averaging.values(), 0 if torch.is_tensor(base) else base)
    base = base.reshape(()).to(sent) if torch.is_tensor(base) else sent
    if len(p.shape) < 2:
        u = yield Preview(Rule(normalize, averaging))
    else:
        g, (*outer, down, across) = p.grad(), range(len(p.shape))
        u = results["normalized"] = p.scratch().copy_(g).square_()
        rows, columns = (*outer, down), (*outer, across)
        row, col = yield Totals([(u.sum(dim=across), rows), (u.sum(dim=down), columns)])
        if count:
            row = beta2 * p.factor("moment2_row") + rest2 * (row / p.shape[across] + eps)
            col = beta2 * p.factor("moment2_col") + rest2 * (col / p.shape[down] + eps)
            relative = p.part(row / row.mean(dim=-1, keepdim=True), rows)
            torch.mul(g, relative.rsqrt().unsqueeze(-1), out=u)
            u.mul_(p.part(col, columns).rsqrt().unsqueeze(-2))
            results |= {"moment2_row": row, "moment2_col": col}
    totals = yield Totals([_squares(p.weight()), _squares(u)])
    weight_rms, update_rms = (torch.stack(totals) / max(1, count)).sqrt().unbind()
    size = step_size(group, base, weight_rms)
    gain = size / (update_rms / group["clip_threshold"]).clamp(min=1.0)
    return results | {"_rms": weight_rms, "size": size, "gain": gain}


def _factored(_: Group, rank: int) -> bool:
    return rank >= 2


ALGORITHM = Algorithm(
    name="Adafactor",
    buffers=(
        Buffer("moment1", "exp_avg", used=lambda group, _: group["beta1"] is not None),
        Buffer("moment2", "exp_avg_sq", Role.DIVISOR, lambda _, rank: rank < 2),
        Buffer("moment2_row", "exp_avg_sq_row", Role.FACTOR, _factored, lambda s: (*s[:-1],)),
        Buffer(
            "moment2_col", "exp_avg_sq_col", Role.FACTOR, _factored, lambda s: (*s[:-2], *s[-1:])
        ),
    ),
    rule=rule,
    markers=frozenset({"clip_threshold", "decay_rate"}),
    whole=whole,
    stock_step=int,
    scalars={"_rms": "RMS"},
)
