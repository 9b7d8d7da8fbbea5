"""What an audit has found for each tensor, and the format that follows from it."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from ...rules.base import Role
from .cohort import apply
from .track import CANDIDATES, EXACT, Tally

COLUMNS = ("param", "moment_dtype", "error", "bytes", "steps", "settled")
MAX_ERROR = 0.1
_COARSE = "int4"
"""The format whose error is above `MAX_ERROR` by design, as noise that averages out."""
_UNENDING = 1000
"""The steps that are asked of a moment that never forgets, such as a sum."""


class Result(NamedTuple):
    param: str
    errors: dict[str, float]
    """For each candidate, the smallest first, and then for any `PRESENT`."""
    bytes: dict[str, int]
    """For the same, and for `EXACT`."""
    steps: int
    memory: int
    """The steps that its moments remember, over which an error builds up."""

    @property
    def worst_fine_error(self) -> float:
        """The largest error of any candidate but the coarse one."""
        return max(self.errors[name] for name in CANDIDATES if name != _COARSE)

    def choice(self, max_error: float) -> str:
        fitting = [name for name in CANDIDATES if self.errors[name] <= max_error] + [EXACT]
        # The first steps show only a fraction of the coarse format's error.
        trusted = self.steps >= self.memory and self.bytes[_COARSE] < self.bytes[CANDIDATES[1]]
        return next(name for name in fitting if trusted or name != _COARSE)

    def records(self) -> list[dict[str, Any]]:
        rest = self.steps, self.steps >= self.memory
        rows = [(self.param, n, error, self.bytes[n], *rest) for n, error in self.errors.items()]
        return [dict(zip(COLUMNS, row, strict=True)) for row in rows]


def _memory(track: Tally) -> int:
    """How many steps the moments remember, from how far they fall in a step with no gradient."""
    rule = track.rule_inputs._replace(fresh=False).rule()
    zero, longest = torch.zeros((), dtype=torch.float64, device="cpu"), 1
    staged = dict.fromkeys(track.stage_results, zero)
    for buffer in (each for each in track.buffers if each.role in (Role.MEAN, Role.DIVISOR)):
        moments = {each.name: zero + (each is buffer or each.squared) for each in track.buffers}
        fall = 1 - float(apply(rule, zero, zero, moments, staged)[1][buffer.name])
        longest = max(longest, round(1 / fall) if fall > 0 else _UNENDING)
    return longest


def of(tracks: Iterable[tuple[str, Tally]]) -> dict[int, Result]:
    """The result of each named track whose parameter has moved, by the parameter's `id`."""
    found, memories = {}, {}
    for name, track in tracks:
        if id(track.param) not in found and (errors := track.errors()):
            if (key := (id(track.rule_inputs), track.buffers)) not in memories:
                memories[key] = _memory(track)
            found[id(track.param)] = Result(name, errors, track.bytes, track.seen, memories[key])
    return found


def worst(results: Sequence[Result], candidate: str) -> float:
    return max(result.errors[candidate] for result in results)


def median(results: Sequence[Result], candidate: str) -> float:
    """Tensors count by their size. Otherwise the many biases would decide."""
    ordered = sorted(results, key=lambda result: result.errors[candidate])
    totals = list(accumulate(result.bytes[EXACT] for result in ordered))
    return ordered[bisect_left(totals, totals[-1] / 2)].errors[candidate]


def aggregates(results: Sequence[Result]) -> dict[str, float]:
    return {
        f"{name}/{function.__name__}_error": function(results, name)
        for name in (results[0].errors if results else ())
        for function in (worst, median)
    }
