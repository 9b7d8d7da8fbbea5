"""Each tensor's spread of magnitudes, drawn over its format's range."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from .. import figures
from ..figures import ALARM, INK, MUTED, Plot
from .findings import Finding
from .rows import Row

_SPREAD, _NORMAL, _SUBNORMAL, _BLOCKS = "#2563a8", "#dfeaf5", "#fdeccb", "#bfe5c8"
_HEIGHT = 0.84


def _decades(row: Row, exponents: Any) -> Any:
    """Where stored sizes of 2^exponents lie. Second moments are drawn as their square roots."""
    position = np.asarray(exponents) * math.log10(2) + math.log10(row.unit)
    return position / 2 if row.squared and not row.format.root else position


def _range(row: Row) -> Any:
    """Where the format's smallest, smallest normal and largest values lie."""
    return _decades(row, np.log2(row.format.range))


def _limits(row: Row) -> list[float]:
    """Where the lowest and the highest of the blocks' limits lie."""
    blocks = row.spread and row.spread.blocks
    return (
        list(_decades(row, np.log2([blocks.least_limit, blocks.largest_limit]))) if blocks else []
    )


def _extent(row: Row) -> list[float]:
    """What has to be in view."""
    if row.spread is None or not row.spread.peak:
        return []
    points = list(_decades(row, [row.spread.exponents[0], row.spread.exponents[-1] + 1]))
    if row.format.range.short:
        points += list(_range(row))
    elif row.fp16_floor:
        points.append(_decades(row, math.log2(row.fp16_floor)))
    return points + _limits(row)


def _choose(rows: Sequence[Row], findings: Sequence[Finding], top: int) -> list[str]:
    spans = dict.fromkeys((row.param for row in rows), 0.0)
    for row in rows:
        if extent := _extent(row):
            spans[row.param] = max(spans[row.param], extent[1] - extent[0])
    urgent = [finding.param for finding in findings]
    chosen = set(list(dict.fromkeys(urgent + sorted(spans, key=lambda n: -spans[n])))[:top])
    return [name for name in spans if name in chosen]


def _draw_row(axes: Axes, row: Row, y: int, colour: str) -> None:
    spread, base = row.spread, y + _HEIGHT / 2
    assert spread is not None
    notes = [f"{spread.nonfinite:,} inf/NaN"] if spread.nonfinite else []
    if spread.peak:
        if limits := _limits(row):
            ends, colours = [min(_extent(row)), *limits], [_NORMAL, _BLOCKS]
        else:
            ends, colours = _range(row), [_SUBNORMAL, _NORMAL]
        bands = list(zip(ends, np.diff(ends), strict=False))
        axes.broken_barh(bands, (base - _HEIGHT, _HEIGHT), facecolors=colours)
        first, last = spread.exponents[[0, -1]]
        heights = np.zeros(last - first + 1)
        # At least a sliver, so that a single element far from the rest shows.
        heights[spread.exponents - first] = 0.12 + 0.88 * spread.counts / spread.counts.max()
        edges = _decades(row, np.arange(first, last + 2))
        axes.stairs(base - _HEIGHT * heights, edges, baseline=base, fill=True, color=colour, lw=0)
        if row.fp16_floor:
            x = _decades(row, math.log2(row.fp16_floor))
            axes.plot([x, x], [base - _HEIGHT, base], color=INK, lw=1.2)
    elif not notes:
        notes = ["all zero" if spread.total else "empty"]
    for note in notes:
        colour = ALARM if spread.nonfinite else MUTED
        where = axes.get_yaxis_transform()
        axes.text(0.01, y, note, transform=where, va="center", size=7, color=colour)


def draw(rows: Sequence[Row], findings: Sequence[Finding], title: str, top: int) -> Plot:
    figures.check_top(top)
    names, total = _choose(rows, findings, top), len({row.param for row in rows})
    places = {name: y for y, name in enumerate(names)}
    rows = [row for row in rows if row.param in places]
    moments = list(dict.fromkeys(row.moment for row in rows))
    troubled = {(each.param, each.moment) for each in findings if each.serious}
    figure = Plot(max(9, 2.6 + 3.7 * len(moments)), 1.9 + 0.23 * len(names))
    panels = figure.subplots(1, len(moments), sharex=True, sharey=True, squeeze=False)[0]
    for axes, moment in zip(panels, moments, strict=True):
        own = [row for row in rows if row.moment == moment]
        for row in own:
            colour = ALARM if (row.param, moment) in troubled else _SPREAD
            _draw_row(axes, row, places[row.param], colour)
        label = f"square root of {moment}" if own[0].squared else f"size of {moment}"
        axes.set_xlabel(label, color=INK, size=9)
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"$10^{{{round(x)}}}$"))
        figures.tidy(axes)
    points = [point for row in rows for point in _extent(row)] or [0.0]
    panels[0].set_xlim(min(points) - 1, max(points) + 1)
    figures.name_rows(panels[0], names, {param for param, _ in troubled})
    keys: list[Artist] = [Patch(color=_SPREAD, label="elements")]
    keys += [Patch(color=ALARM, label="in trouble")] * bool(troubled)
    keys += [Patch(color=_NORMAL, label="the format's range at this scale")]
    if any(row.format.blocked for row in rows):
        keys += [Patch(color=_BLOCKS, label="where the blocks' ranges end")]
    if any(row.format.range.short for row in rows):
        keys += [Patch(color=_SUBNORMAL, label="subnormal: fewer bits")]
    if any(row.fp16_floor for row in rows):
        keys += [Line2D([], [], color=INK, ls="", marker="|", label="where scaled fp16 would end")]
    figure.legend(
        handles=keys, loc="outside lower center", ncols=6, frameon=False, fontsize=8, labelcolor=INK
    )
    some = f"\n{len(names)} of {total:,} parameters: those in trouble, then the widest spreads."
    figure.heading(title + some * (len(names) < total))
    return figure
