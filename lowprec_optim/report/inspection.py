"""`inspect` and its report."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import torch

from ..checkpoint import file, sources
from ..checkpoint.atomic import PathLike
from ..checkpoint.model import Checkpoint
from ..state.store import unwrap
from . import extras, findings, spread, tables, words
from .findings import Finding
from .rows import COLUMNS, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import Console, ConsoleOptions, RenderResult


class Report:
    """What `inspect` found: a row for each moment. Print it, or show it in a notebook.

    Attributes:
        findings: What is wrong with which moment, and what to do; the most urgent first.
        bytes: The size of the moments.
        bytes_saved: How much smaller that is than fp32 moments.
    """

    def __init__(self, optimizer: str, rows: Sequence[Row], match: str | None = None) -> None:
        self._optimizer, self._rows, self._match = optimizer, rows, match
        self.findings: list[Finding] = findings.find(rows)
        self.bytes = sum(row.bytes for row in rows)
        self.bytes_saved = sum(4 * row.numel for row in rows) - self.bytes

    def __len__(self) -> int:
        return len(self._rows)

    def to_records(self) -> list[dict[str, Any]]:
        """A dict for each moment, fit for strict JSON. What was not measured is None."""
        return [row.record() for row in self._rows]

    def to_pandas(self) -> Any:
        """The records as a `pandas.DataFrame`."""
        frame = extras.data_frame(self.to_records(), COLUMNS)
        return frame.astype(dict.fromkeys(COLUMNS[5:-1], float))

    def plot(self, top: int = 40) -> "Figure":
        """Each tensor's spread of magnitudes against its format's range, as a matplotlib figure.

        Of more than `top` parameters it shows those in trouble, and then the widest spreads.
        """
        extras.require("matplotlib")
        from . import range_plot

        if not self._rows:
            raise ValueError(f"There is nothing to plot. {next(self._summary())}")
        if self._rows[0].spread is None:
            raise ValueError("There is nothing to plot: with scales_only=True no buffer is read.")
        return range_plot.draw(self._rows, self.findings, next(self._summary()), top)

    def _summary(self) -> Iterator[str]:
        rows = self._rows
        if not rows:
            which = "" if self._match is None else f" of a parameter that matches {self._match!r}"
            yield f"{self._optimizer} has no moments{which}."
            return
        total = self.bytes + self.bytes_saved
        if self.bytes_saved > 0:
            saving = f"saving {words.size(self.bytes_saved)} ({self.bytes_saved / total:.0%})"
        else:
            saving = "saving nothing"
        yield (
            f"{self._optimizer} at step {max(row.step for row in rows):,}: "
            f"{words.count(len(rows), 'moment')} in {words.size(self.bytes)}, "
            f"{saving} against fp32."
        )
        if rows[0].spread:
            yield from findings.overview(rows, self.findings)

    def _view(self, limit: int | None = None) -> tables.View:
        return tables.View(self._rows, self.findings, list(self._summary()), limit)

    def __str__(self) -> str:
        return tables.as_text(self._view())

    def __repr__(self) -> str:
        return tables.as_text(self._view(limit=60))

    def __rich_console__(self, _: "Console", options: "ConsoleOptions") -> "RenderResult":
        return tables.for_terminal(self._view(), options.max_width)

    def _repr_html_(self) -> str:
        return tables.as_html(self._view())


def _checkpoint_of(source: Any) -> Checkpoint:
    inner = unwrap(source)
    if hasattr(inner, "param_groups"):
        source = inner.state_dict()
    elif not isinstance(source, Mapping | str) and not hasattr(source, "__fspath__"):
        raise TypeError(
            f"Expected an optimizer, its state dict or a path, not {type(source).__name__}."
        )
    return sources.open_source(source).checkpoint


def _rows(checkpoint: Checkpoint, match: str | None, scales_only: bool) -> Iterator[Row]:
    for _, group, name, entry in checkpoint.walk():
        if match in (None, name) or fnmatchcase(name, str(match)):
            for moment in entry.moments.values():
                measured = None if scales_only else spread.measure(moment.read(file.gather))
                own = moment.format, moment.source.shape, moment.scale
                yield Row(name, *own, entry.step, group, measured)


def inspect(
    source: torch.optim.Optimizer | Mapping[str, Any] | PathLike,
    match: str | None = None,
    scales_only: bool = False,
) -> Report:
    """Measure every moment of an optimizer or a checkpoint, one tensor at a time.

    Args:
        source: An optimizer, ours or the class that it replaces; its state dict; a file from
            `lp.save` or `torch.save`; or a checkpoint folder. If the state is sharded, every
            rank must make this call.
        match: A glob that parameter names must match, such as "*.attn.*".
        scales_only: Read no buffer, and leave the statistics out.
    """
    if not isinstance(match, str | None):
        raise TypeError(f"match should be a glob such as '*.weight', not {type(match).__name__}.")
    checkpoint = _checkpoint_of(source)
    return Report(checkpoint.optimizer, list(_rows(checkpoint, match, scales_only)), match)
