"""Each tensor's error in each format, against the limit."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.ticker import FuncFormatter

from .. import figures
from ..figures import ALARM, INK, Plot
from .results import MAX_ERROR, Result
from .verdict import percent, worst_first

_STYLES = (("#7c3aed", "^", 30), ("#d97706", "o", 46), ("#2563a8", "D", 14), ("#15803d", "s", 18))
_STYLE_OF_PRESENT = (INK, "x", 30)
_SPAN = (1e-6, 1e2)
"""Errors beyond these, such as 0 and inf, are drawn at them."""


def draw(results: Sequence[Result], top: int) -> Plot:
    figures.check_top(top)
    chosen = {result.param for result in worst_first(results)[:top]}
    shown = [result for result in results if result.param in chosen]
    figure = Plot(9, 1.7 + 0.21 * max(len(shown), 4))
    axes = figure.subplots()
    for name, (colour, marker, size) in zip(shown[0].errors, cycle([*_STYLES, _STYLE_OF_PRESENT])):
        errors = np.clip([result.errors[name] for result in shown], *_SPAN)
        axes.scatter(errors, range(len(shown)), size, colour, marker=marker, label=name, zorder=3)
    axes.axvline(MAX_ERROR, color=ALARM, lw=1, label=f"the default limit, {percent(MAX_ERROR)}")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: percent(x)))
    axes.set_xlabel("relative error of the update", color=INK, size=9)
    figures.tidy(axes)
    axes.grid(True, color="#e4e7eb", lw=0.6)
    over = {result.param for result in shown if result.worst_fine_error > MAX_ERROR}
    figures.name_rows(axes, [result.param for result in shown], over)
    figure.legend(loc="outside lower center", ncols=6, frameon=False, fontsize=8, labelcolor=INK)
    some = f"\nThe {len(shown)} of {len(results):,} parameters with the largest errors."
    steps = max(result.steps for result in results)
    figure.heading(
        f"What each format would do, after {steps:,} steps" + some * (top < len(results))
    )
    return figure
