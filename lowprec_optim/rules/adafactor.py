"""Adafactor, as in `transformers.optimization`.

    v = beta2 v + (1 - beta2) (g^2 + eps1)    with beta2 = 1 - t^decay_rate
    u = g / sqrt(v),  divided by max(1, rms(u) / clip_threshold),  times the step size
    m = beta1 m + (1 - beta1) u
    w = w - m - weight_decay * step size * w

For tensors of two or more dimensions, v is kept as its means along the last two dimensions.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .base import Algorithm, Buffer, Group, Moments, Progress, Role, Rule, Update, descended
from .stages import Call, Preview, Stage, Totals, Whole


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


def base_step_size(group: Group, step: int) -> Any:
    """The step size before parameter scaling."""
    if not group["relative_step"]:
        return group["lr"]
    return min(1e-6 * step if group["warmup_init"] else 1e-2, 1 / math.sqrt(max(1, step)))


def step_size(base: Any, weight_rms: Tensor, least: float | None) -> Any:
    return base if least is None else weight_rms.clamp(min=least) * base


def least_rms(group: Group) -> float | None:
    """The least size of the weight that scales the step. None if the weight does not scale it."""
    return group["eps"][1] if group["scale_parameter"] else None


def _averaged(
    old: Tensor, total: Tensor, beta2: Tensor, rest2: Tensor, eps: Tensor, count: int
) -> tuple[Tensor]:
    return (beta2 * old + rest2 * (total / count + eps),)


def _inverse_root(squares: Tensor, mean: Tensor | None = None) -> tuple[Tensor]:
    return ((squares if mean is None else squares / mean).rsqrt(),)


def _sizes(
    weight: Tensor, u: Tensor, base: Tensor, count: int, least: float | None, threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    """From two sums of squares: the weight's RMS, the step size, and that with u's clipping."""
    weight_rms, update_rms = (torch.stack([weight, u]) / max(1, count)).sqrt().unbind()
    size = step_size(base, weight_rms, least)
    return weight_rms, size, size / (update_rms / threshold).clamp(min=1.0)


def whole(p: Whole) -> Stage:
    group, averaging, results = p.group, _averaging(p.group, p.step), dict[str, Tensor]()
    base, count = base_step_size(group, p.step), math.prod(p.shape)
    *k, sent = p.numbers(*averaging.values(), 0 if torch.is_tensor(base) else base)
    base = base.reshape(()).to(sent) if torch.is_tensor(base) else sent
    if len(p.shape) < 2:
        u = yield Preview(Rule(normalize, averaging))
    else:
        g, (*outer, down, across) = p.grad(), range(len(p.shape))
        u = results["normalized"] = p.scratch()
        torch.square(g if g.dtype == u.dtype else u.copy_(g), out=u)
        rows, columns = (*outer, down), (*outer, across)
        row, col = yield Totals([(u.sum(dim=across), rows), (u.sum(dim=down), columns)])
        if count:
            (row,) = yield Call(_averaged, (p.factors["moment2_row"], row, *k), (p.shape[across],))
            (col,) = yield Call(_averaged, (p.factors["moment2_col"], col, *k), (p.shape[down],))
            (of_row,) = yield Call(_inverse_root, (row, row.mean(dim=-1, keepdim=True)))
            (of_col,) = yield Call(_inverse_root, (col,))
            torch.mul(g, p.part(of_row, rows).unsqueeze(-1), out=u)
            u.mul_(p.part(of_col, columns).unsqueeze(-2))
            results |= {"moment2_row": row, "moment2_col": col}
    totals = yield Totals([(p.squares(p.weight()), ()), (p.squares(u), ())])
    settings = count, least_rms(group), group["clip_threshold"]
    weight_rms, size, gain = yield Call(_sizes, (*totals, base), settings)
    return results | {"_rms": weight_rms, "size": size, "gain": gain}


def _factored(_: Group, ndim: int) -> bool:
    return ndim >= 2


ALGORITHM = Algorithm(
    name="Adafactor",
    buffers=(
        Buffer("moment1", "exp_avg", used=lambda group, _: group["beta1"] is not None),
        Buffer("moment2", "exp_avg_sq", Role.DIVISOR, lambda _, ndim: ndim < 2),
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
