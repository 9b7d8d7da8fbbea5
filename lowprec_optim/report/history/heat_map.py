"""A history as a heat map of parameters by steps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, ListedColormap, LogNorm
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from .. import figures, words
from ..figures import ALARM, INK, Plot
from .timeline import Timeline

_HEAT = LinearSegmentedColormap.from_list(
    "heat", ["#eef2f6", "#fdd49e", "#f0783c", ALARM, "#67000d"]
)
_SPOILED = "#5b21b6"
_MARKED = 20
_COLUMNS = 256
"""So few that each is some pixels wide, and a spike in one cannot fall between two."""


def _by_param(timeline: Timeline, values: NDArray[Any], starts: NDArray[Any]) -> NDArray[Any]:
    """The largest of [slot, moment] values, as [parameter, column of the map]."""
    rows: dict[str, int] = {}
    index = [rows.setdefault(param, len(rows)) for param, _ in timeline.keys]
    pooled = np.zeros((len(rows), len(starts)))
    np.maximum.at(pooled, index, np.maximum.reduceat(values, starts).T)
    return pooled


def _headline(spikes: Sequence[Mapping[str, Any]]) -> str:
    if not spikes:
        return "No spikes"
    spike = spikes[0]
    if "causes" in spike:
        most = f", most of all in {words.shortened(spike['param'], figures.NAME_WIDTH)}"
        where = most if spike["param"] else ""
        return (
            f"Worst spike: {spike['moment']} {spike['absmax']:.3g} at step {spike['step']:,}{where}"
        )
    what = f"{words.shortened(spike['param'], figures.NAME_WIDTH)} {spike['moment']}"
    if spike["factor"] == np.inf:
        return f"First inf or NaN: {what}, at step {spike['step']:,}"
    return (
        f"Largest spike: {what}, {words.factor(spike['factor'])} times, at step {spike['step']:,}"
    )


def draw(timeline: Timeline, spikes: Sequence[Mapping[str, Any]], top: int) -> Plot:
    figures.check_top(top)
    table = timeline.table()
    starts = np.arange(0, len(table), -(-len(table) // _COLUMNS))
    jumps = _by_param(timeline, table["jump"], starts)
    spoiled = _by_param(timeline, table["nonfinite"], starts) > 0
    names = list(dict.fromkeys(param for param, _ in timeline.keys))
    ranked = [spike["param"] for spike in spikes if spike["param"]]
    worst = ranked[:1]
    ranked += [names[row] for row in np.argsort(-jumps.max(axis=1), kind="stable")]
    chosen = set(list(dict.fromkeys(ranked))[:top])
    rows = [row for row, name in enumerate(names) if name in chosen]
    jumps, spoiled = jumps[rows], spoiled[rows]

    figure = Plot(10, 1.6 + 0.21 * max(len(rows), 6))
    axes = figure.subplots()
    norm = LogNorm(1, float(np.clip(jumps.max(), 100, 1e4)))
    style: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest"}
    image = axes.imshow(np.maximum(jumps, 1), cmap=_HEAT, norm=norm, **style)
    if spoiled.any():
        axes.imshow(np.ma.masked_equal(spoiled, False), cmap=ListedColormap([_SPOILED]), **style)
        key = Patch(color=_SPOILED, label="inf or NaN")
        figure.legend(
            handles=[key], loc="outside lower right", frameon=False, fontsize=8, labelcolor=INK
        )
    axes.hlines(np.arange(1, len(rows)) - 0.5, -0.5, len(starts) - 0.5, color="white", lw=1)
    bar = figure.colorbar(image, ax=axes, pad=0.015, aspect=30, extend="max", format="%g")
    bar.set_label("largest moment / its usual size", color=INK, size=8)
    figures.tidy(bar.ax)
    figures.tidy(axes)
    figures.name_rows(axes, [names[row] for row in rows], worst)
    _mark_steps(axes, table["step"], starts)
    _mark_batches(axes, table["step"], starts, spikes)
    some = f"\nThe {len(rows)} of {len(names):,} parameters that jumped the most."
    figure.heading(_headline(spikes) + some * (len(rows) < len(names)))
    return figure


def _mark_steps(axes: Any, steps: NDArray[Any], starts: NDArray[Any]) -> None:
    """Columns are in the order of recording, so a run that was rewound repeats its steps."""
    known = np.ma.masked_less(steps, 0).min(axis=1).filled(0)
    places = np.interp(np.arange(len(known)), starts, np.arange(len(starts)))
    if len(known) > 1 and (np.diff(known) > 0).all():
        labels = MaxNLocator(10, integer=True, steps=[1, 2, 5, 10]).tick_values(known[0], known[-1])
        labels = labels[(labels >= known[0]) & (labels <= known[-1])]
        ticks = np.interp(labels, known, places)
    else:
        picked = np.unique(np.linspace(0, len(known) - 1, 9).astype(int))
        ticks, labels = places[picked], known[picked]
    axes.set_xticks(ticks, [f"{int(step):,}" for step in labels])
    axes.set_xlabel("step", color=INK, size=9)


def _mark_batches(
    axes: Any, steps: NDArray[Any], starts: NDArray[Any], spikes: Sequence[Mapping[str, Any]]
) -> None:
    """Spikes of the loss or the norm, which clipping keeps out of the moments."""
    last = np.maximum.reduceat(steps.max(axis=1), starts)
    for spike in [spike for spike in spikes if "causes" in spike][:_MARKED]:
        column = np.argmax(last >= spike["step"]) if last.max() >= spike["step"] else len(last) - 1
        axes.axvline(column, color=ALARM, lw=1.2, ls=":")
