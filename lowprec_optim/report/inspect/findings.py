"""Which tensors are in trouble, and what to do about it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ...rules.base import largest_ratio
from ...terminal import printable
from .. import words
from ..spread import Spread
from .rows import FP16, Row

NOTABLE = 0.01
"""The fraction of a tensor that has to be out of range to be mentioned."""
OUTLIER = 1000.0
"""How far a tensor has to stand above the others, in units of the gradient."""
_ADAMS = ("Adam", "AdamW")
_SLACK = 4.0
"""For rounding, and for betas that a scheduler moves."""

# In the order of their urgency.
ADVICE = {
    "nonfinite": (
        "Infinite or NaN moments never recover. Restore these weights if they are spoiled too, "
        "then call optimizer.reset_state(parameter)."
    ),
    "bad_scale": (
        "These scales make a moment infinite, and will not load. Put them back with "
        "`lowprec-optim set-scale`."
    ),
    "mismatch": (
        "No gradients could have made these first moments so large beside the second, and the "
        "next updates will be far too large. If a scale was edited, put it back; otherwise call "
        "optimizer.reset_state(parameter)."
    ),
    "flushed": (
        "Where a second moment is zero and the first is not, Adam divides by eps alone and the "
        "update explodes. Call optimizer.reset_state(parameter), and train with lowprec_optim's "
        'moment_dtype="fp16" or "bf16", which never round a second moment to zero.'
    ),
    "outlier": (
        "These stand far above the other tensors, as after a gradient spike. If it was one, "
        "optimizer.reset_state(parameter) clears what it left behind."
    ),
    "floor": (
        "These span more than their format can hold, so the updates of their smallest elements "
        "are damped. After a spike, call optimizer.reset_state(parameter). If it comes back, set "
        'moment_dtype="bf16" in their param group.'
    ),
    "linear_floor": (
        "These span more than their format can hold, so the updates of their smallest elements "
        'are damped. Set second_moment="root", which doubles the range.'
    ),
    "coarse": (
        "These keep few bits for most of their elements. Set "
        'moment_dtype="bf16" in their param group.'
    ),
    "unfit": (
        "These would not fit fp16's range, even with a scale. Set "
        'moment_dtype="bf16" in their param group.'
    ),
    "harmless": (
        "Nothing needs to change for these. Some of their elements are too small for fp16, but "
        "those are negligible beside eps."
    ),
}


class Finding(NamedTuple):
    """Something to know about one moment."""

    param: str
    moment: str
    kind: str
    """Which advice applies."""
    problem: str

    @property
    def advice(self) -> str:
        return ADVICE[self.kind]

    @property
    def serious(self) -> bool:
        return self.kind != "harmless"


def _negligible(row: Row, stored: float) -> bool:
    """Whether an error of this stored size moves an update by under 1% of the learning rate."""
    eps, value = row.group.get("eps"), row.decode(stored)
    if row.algorithm in _ADAMS and eps is not None:
        beta = float(row.group["betas"][row.squared])
        value /= (1 - beta ** max(1, row.step)) or 1.0
    elif row.algorithm != "RMSprop" or row.moment == "moment1":
        return False  # Only Adam and RMSprop add eps to a divisor in the gradient's units.
    return eps is not None and (math.sqrt(value) if row.squared else value) < 0.01 * float(eps)


def _flushed(second: Spread, first: Row | None) -> int:
    """The least number of elements in which Adam has a first moment and nothing to divide by."""
    if first is None or first.spread is None or first.algorithm not in _ADAMS:
        return 0
    return 0 if _negligible(first, first.spread.peak) else max(0, second.zeros - first.spread.zeros)


def _excess(first: Row, second: Row | None) -> float:
    """How many times Adam's first moment exceeds the most that its second allows."""
    if first.algorithm not in _ADAMS or not (second and second.spread and second.absmax):
        return 0.0
    if second.spread.nonfinite:
        return 0.0
    most = largest_ratio(first.group) * math.sqrt(second.absmax)
    return first.absmax / most if most else 0.0


def _of_row(row: Row, siblings: dict[str, Row]) -> Iterator[tuple[str, str]]:
    spread, fmt = row.spread, row.format
    if spread is None:
        return
    if spread.nonfinite:
        yield "nonfinite", f"inf or NaN in {spread.nonfinite:,} of {spread.total:,} elements"
    if row.absmax > max(fmt.range.limit, torch.finfo(torch.float32).max):
        yield "bad_scale", f"its scale is {row.scale:.6g}"
    elif row.moment == "moment1" and (excess := _excess(row, siblings.get("moment2"))) > _SLACK:
        yield "mismatch", f"{words.factor(excess)} times the most that moment2 allows"
    if fmt.range.short and not row.is_copy:
        if row.moment == "moment2" and (lost := _flushed(spread, siblings.get("moment1"))):
            yield "flushed", f"at least {words.count(lost, 'element')} rounded to zero"
        if row.squared and (fraction := row.fraction(spread.floor)) >= NOTABLE:
            kind = "floor" if fmt.root else "linear_floor"
            kind = "harmless" if _negligible(row, fmt.range.floor) else kind
            yield kind, f"{words.percent(fraction)} held at the smallest value"
        alone = not any(sibling.squared for sibling in siblings.values())
        if alone and (fraction := row.fraction(spread.subnormal)) > 0.5:
            yield "coarse", f"{words.percent(fraction)} subnormal"
    elif row.fp16_floor and row.beyond_fp16 >= NOTABLE:
        kind = "harmless" if _negligible(row, row.fp16_floor) else "unfit"
        yield kind, f"{words.percent(row.beyond_fp16)} would not fit fp16's range"


def fit_in_fp16(row: Row) -> str | None:
    """Whether a moment of another dtype would fit: "as is", "scaled" or "no"."""
    if not row.fp16_floor:
        return None
    if row.beyond_fp16 >= NOTABLE:
        return "no"
    return "scaled" if row.beyond_plain_fp16 >= NOTABLE or row.absmax > FP16.limit else "as is"


class Standing(NamedTuple):
    row: Row
    times: float
    """Its largest element against the median of the other tensors' largest."""


def standings(rows: Sequence[Row]) -> list[Standing]:
    """Each parameter against the others, by the moment that remembers longest; highest first."""
    kinds = {row.moment for row in rows}
    ranked = []
    for kind in sorted(kinds & {"moment2", "moment2_row"} or {"moment1"}):
        peers = sorted((r for r in rows if r.moment == kind and r.absmax), key=lambda r: r.absmax)
        if len(peers) >= 3:
            middle = (len(peers) - 1) // 2
            for rank, row in enumerate(peers):
                median = peers[middle + (rank <= middle)].absmax
                ranked.append(Standing(row, row.absmax / median))
    return sorted(ranked, key=lambda standing: -standing.times)


def find(rows: Sequence[Row]) -> list[Finding]:
    """The most urgent first."""
    by_param: dict[str, dict[str, Row]] = defaultdict(dict)
    for row in rows:
        by_param[row.param][row.moment] = row
    found = [
        Finding(row.param, row.moment, kind, problem)
        for row in rows
        for kind, problem in _of_row(row, by_param[row.param])
    ]
    for row, times in standings(rows):
        if times >= OUTLIER ** (1 + row.squared):
            problem = f"its largest element is {words.factor(times)} times the median tensor's"
            found.append(Finding(row.param, row.moment, "outlier", problem))
    return sorted(found, key=lambda finding: list(ADVICE).index(finding.kind))


def split(rows: Sequence[Row]) -> str:
    """Which algorithm steps how much of the model."""
    sizes: dict[str, dict[str, int]] = defaultdict(dict)
    for row in rows:
        sizes[row.algorithm][row.param] = row.numel
    parts = (
        f"{name} steps {words.count(len(own), 'tensor')} of {sum(own.values()):,} elements"
        for name, own in sizes.items()
    )
    return f"{'; '.join(parts)}."


def verdict(found: Sequence[Finding]) -> str:
    troubled = list(dict.fromkeys(finding.param for finding in found if finding.serious))
    if not troubled:
        return "No tensor is in trouble."
    first = words.shortened(troubled[0], 60)
    more = f" and {len(troubled) - 1:,} more" * (len(troubled) > 1)
    return f"{words.count(len(troubled), 'tensor')} to look at: {first}{more}."


def remarks(rows: Sequence[Row]) -> Iterator[str]:
    """Facts about the rows as a whole that are no cause for worry."""
    for row, times in standings(rows)[:1]:
        if times < (limit := OUTLIER ** (1 + row.squared)):
            yield (
                f"No outliers: the largest {row.moment}, in {printable(row.param)}, is "
                f"{words.factor(times)} times the median (the limit is {limit:,.0f})."
            )
    reasons = Counter((row.dtype, row.asked, row.why_wider) for row in rows if row.why_wider)
    for (dtype, asked, why), count in reasons.items():
        yield f"By design, {dtype} instead of {asked} for {words.count(count, 'moment')}: {why}."
    if fits := [fit for row in rows if (fit := fit_in_fp16(row))]:
        yield (
            f'moment_dtype="fp16" would hold {len(fits) - fits.count("no"):,} of '
            f"{words.count(len(fits), 'moment')}; fp16 with no scale, {fits.count('as is'):,}."
        )
