"""What the plots share. Importing this imports matplotlib."""

import io
from collections.abc import Collection, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from . import words

INK = "#1f2933"
MUTED = "#616e7c"
ALARM = "#d1242f"
NAME_WIDTH = 44


class Plot(Figure):
    """A figure that shows in a notebook by itself, and that pyplot knows nothing of."""

    def __init__(self, width: float, height: float) -> None:
        layout = ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.08)
        super().__init__(figsize=(width, height), dpi=110, facecolor="white", layout=layout)

    def _repr_png_(self) -> bytes:
        stream = io.BytesIO()
        self.savefig(stream, format="png", facecolor="white")
        return stream.getvalue()

    def heading(self, text: str) -> None:
        self.suptitle(text, x=0.01, ha="left", color=INK, size=11, weight="bold", parse_math=False)


def check_top(top: int) -> None:
    if isinstance(top, bool) or not isinstance(top, int) or top < 1:
        raise ValueError(f"top should be a positive number of parameters, not {top!r}.")


def tidy(axes: Axes) -> None:
    axes.set_facecolor("white")
    axes.grid(False)
    axes.spines[:].set_visible(False)
    axes.tick_params(colors=MUTED, labelsize=8)
    axes.tick_params(axis="y", length=0)


def name_rows(axes: Axes, names: Sequence[str], marked: Collection[str]) -> None:
    """Label rows 0, 1, ... from the top."""
    labels = [words.shortened(name, NAME_WIDTH) for name in names]
    axes.set_yticks(range(len(names)), labels, parse_math=False, usetex=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    for name, label in zip(names, axes.get_yticklabels(), strict=True):
        label.set(color=ALARM if name in marked else INK)
        label.set(weight="bold" if name in marked else "normal")
