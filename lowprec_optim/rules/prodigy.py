"""Prodigy (Mishchenko and Defazio, 2024): Adam that estimates its own step size, d.

m = beta1 m + (1 - beta1) d g
v = beta2 v + (1 - beta2) d^2 g^2
s = beta3 s + (d / d0) d lr g
r = beta3 r + (d / d0) d lr <g, p0 - w>         over all parameters; p0 is the first weight
w = w - d lr m / (sqrt(v) + d' eps)             d' = max(d, d_coef r / |s|_1) is the next d
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

from torch import Tensor

from .base import (
    Algorithm,
    Buffer,
    Group,
    Moments,
    Progress,
    Role,
    Rule,
    Update,
    descended,
    weight_copy,
)
from .stages import Preview, Stage, Totals, Whole

SHARED = ("d", "d_max", "d_numerator", "d_denom", "d_hat", "k")
"""What all groups have in common."""


def _gradient(w: Tensor, g: Tensor, k: Any) -> Any:
    return k.weight_decay * w + g if k.coupled else g


def _s(g: Tensor, moments: Moments, k: Any) -> Any:
    return k.beta3 * moments["s"] + k.s_gain * g


def progress_made(_: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    return k.gain * _gradient(k.master, g, k) * (moments["p0"] - k.master), {}


def size_of_s(_: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    return _s(_gradient(k.master, g, k), moments, k).abs(), {}


def prodigy(w: Tensor, g: Tensor, moments: Moments, k: Any) -> Update:
    g = _gradient(w, g, k)
    scaled = k.d * g
    v = k.beta2 * moments["moment2"] + k.rest2 * scaled * scaled
    new = {"moment2": v, "s": _s(g, moments, k), "p0": moments["p0"]}
    if "moment1" in moments:
        m = new["moment1"] = k.beta1 * moments["moment1"] + k.rest1 * scaled
    else:
        m = k.next_d * g
    return descended(w, k.rate * m / (v.sqrt() + k.eps), k.decay), new


def _beta3(group: Group) -> float:
    return math.sqrt(group["betas"][1]) if group["beta3"] is None else float(group["beta3"])


def rule(group: Group, progress: Progress | None = None) -> Rule:
    d, lr, decay = (float(group[key]) for key in ("d", "lr", "weight_decay"))
    # A group at a learning rate of 0 is frozen, moments and all.
    beta1, beta2, beta3 = (*map(float, group["betas"]), _beta3(group)) if lr else (1.0, 1.0, 1.0)
    rate, count, growth = d * lr, group["k"] + 1, d / group["d0"]
    if group["use_bias_correction"] and lr:
        rate *= math.sqrt(1 - beta2**count) / (1 - beta1**count)
    upcoming = group if progress is None or progress.upcoming is None else progress.upcoming
    coupled = decay != 0 and not group["decouple"]
    coefficients = {
        "d": d,
        "beta1": beta1,
        "rest1": 1 - beta1,
        "beta2": beta2,
        "rest2": 1 - beta2,
        "beta3": beta3,
        "gain": growth * rate,
        "s_gain": growth * (d if group["safeguard_warmup"] and lr else rate),
        "rate": rate,
        "next_d": upcoming.get("d", d),
        "eps": upcoming.get("d", d) * group["eps"],
        "weight_decay": decay,
        "decay": rate * decay if upcoming and not coupled else 0.0,
    }
    return Rule(prodigy, coefficients, {"coupled": coupled})


def _sampled(tensor: Tensor, p: Whole) -> Tensor:
    """This rank's share of every `slice_p`-th element of the whole tensor."""
    if (stride := p.group["slice_p"]) == 1:
        return tensor
    if tuple(tensor.shape[1:]) != p.shape[1:]:
        raise RuntimeError("Prodigy's slice_p needs parameters that are sharded by rows, or whole.")
    before = p.box[0].start * math.prod(p.shape[1:]) if p.shape else 0
    return tensor.flatten()[-before % stride :: stride]


def global_sums(p: Whole) -> Stage:
    if not p.group["lr"]:
        return {}
    sums, own, inputs = [], rule(p.group), {"master": p.weight()}
    for function in (progress_made, size_of_s):
        sums.append(_sampled((yield Preview(own._replace(function=function), inputs)), p).sum())
    numerator, denominator = yield Totals([(each, ()) for each in sums])
    return {"numerator": numerator, "denominator": denominator}


def advance(groups: Sequence[Group], sums: Mapping[str, float]) -> list[Group]:
    if len(rates := {float(group["lr"]) for group in groups} - {0.0}) > 1:
        raise RuntimeError(
            f"Prodigy finds one step size, so each group's lr must be equal or 0: {rates}."
        )
    if not sums.get("denominator"):
        return [{} for _ in groups]  # No gradient so far.
    first = groups[0]
    numerator = _beta3(first) * float(first["d_numerator"]) + sums["numerator"]
    estimate, d = first["d_coef"] * numerator / sums["denominator"], float(first["d"])
    d = max(d, estimate) if d == first["d0"] else d
    most = max(float(first["d_max"]), estimate)
    values = min(most, d * first["growth_rate"]), most, numerator, sums["denominator"], estimate
    return [dict(zip(SHARED, (*values, first["k"] + 1), strict=True)) for _ in groups]


_SECOND = Buffer("moment2", "exp_avg_sq", Role.DIVISOR)
_STRIDE = itemgetter("slice_p")
ALGORITHM = Algorithm(
    name="Prodigy",
    buffers=(
        Buffer(
            "moment1", "exp_avg", used=lambda group, _: group["betas"][0] > 0, divided_by=_SECOND
        ),
        _SECOND,
        Buffer("s", "s", stock_stride=_STRIDE),
        replace(weight_copy("p0"), stock_stride=_STRIDE),
    ),
    rule=rule,
    markers=frozenset({"d", "d0", "d_numerator", "safeguard_warmup"}),
    stock_step=int,
    implied={"slice_p": 1},
    global_sums=global_sums,
    advance=advance,
)
