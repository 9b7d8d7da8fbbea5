"""`inspect` and its report."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch

from ... import rules
from ...checkpoint import file, sources
from ...checkpoint.contents import Checkpoint
from ...engine.stepper import stepper_of
from ...files import PathLike
from ...state.store import is_ours, unwrap
from .. import extras, spread, words
from . import display, findings
from .findings import Finding
from .memory import Memory
from .rows import COLUMNS, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import Console, ConsoleOptions, RenderResult


class Report:
    """What `inspect` found: a row for each moment. Print it, or show it in a notebook.

    Attributes:
        findings: What is wrong with which moment, and what to do; the most urgent first.
        bytes: The size of the state: the moments, and any extra weight bits.
        bytes_saved: How much smaller that is than torch's state for the same weights. Where a
            checkpoint does not show their dtype, for fp32 weights.
        memory, torch_memory: The bytes of the "weights", "gradients" and "state", as they are and
            with torch's optimizer. The first two are None for a checkpoint.
    """

    def __init__(
        self,
        optimizer: str,
        rows: Sequence[Row],
        match: str | None = None,
        memory: Memory | None = None,
    ) -> None:
        self._optimizer, self._rows, self._match = optimizer, rows, match
        self.findings: list[Finding] = findings.find(rows)
        self._memory = memory or Memory()
        self.memory, self.torch_memory = self._memory.own, self._memory.stock
        self.bytes = self._memory.state
        self.bytes_saved = self._memory.stock_state - self.bytes

    def __len__(self) -> int:
        return len(self._rows)

    def to_records(self) -> list[dict[str, Any]]:
        """A dict for each moment, fit for strict JSON. What was not measured is None."""
        return [row.record() for row in self._rows]

    def to_pandas(self) -> Any:
        """The records as a `pandas.DataFrame`."""
        records = self.to_records()
        frame = extras.data_frame(records, list(dict.fromkeys(chain(COLUMNS, *records))))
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
        step, moments = max(row.step for row in rows), words.count(len(rows), "moment")
        when = f" at step {step:,}" if step else ""  # Some checkpoints do not tell.
        yield f"{self._optimizer}{when}: {moments}{self._memory.of_state()}"
        if rows[0].mixed:
            yield findings.split(rows)
        yield from self._memory.remarks()
        if rows[0].spread:
            yield from findings.overview(rows, self.findings)

    def _contents(self, limit: int | None = None) -> display.Contents:
        return display.Contents(self._rows, self.findings, list(self._summary()), limit)

    def __str__(self) -> str:
        return display.as_text(self._contents())

    def __repr__(self) -> str:
        return display.as_text(self._contents(limit=60))

    def __rich_console__(self, _: "Console", options: "ConsoleOptions") -> "RenderResult":
        return display.for_terminal(self._contents(), options.max_width)

    def _repr_html_(self) -> str:
        return display.as_html(self._contents())


def _checkpoint_of(source: Any) -> Checkpoint:
    inner = unwrap(source)
    if hasattr(inner, "param_groups"):
        source = inner.state_dict()
    elif not isinstance(source, Mapping | str) and not hasattr(source, "__fspath__"):
        raise TypeError(
            f"Expected an optimizer, its state dict or a path, not {type(source).__name__}."
        )
    return sources.open_source(source, to_inspect=True).checkpoint


def _report(source: Any, match: str | None, scales_only: bool) -> Report:
    def chosen(name: str) -> bool:
        return match in (None, name) or fnmatchcase(name, str(match))

    checkpoint, inner, rows = _checkpoint_of(source), unwrap(source), []
    groups = getattr(inner, "param_groups", ())
    params = dict(zip(checkpoint.names, (p for g in groups for p in g["params"]), strict=False))
    memory, mixed = Memory(), len(set(checkpoint.algorithms)) > 1
    if params:
        stepper = stepper_of(inner) if is_ours(inner) else None
        memory.add_weights((p for name, p in params.items() if chosen(name)), stepper)
    for algorithm, group, name, entry in checkpoint.walk():
        if chosen(name):
            memory.add_state(entry, algorithm, group, params.get(name))
            decoupled = {"decoupled_weight_decay": group.get("decoupled_weight_decay")}
            kind = rules.class_name([algorithm], decoupled)
            ndim = max((len(m.source.shape) for m in entry.moments.values()), default=0)
            buffers = algorithm.buffers_of(group, ndim)
            for moment in entry.moments.values():
                measured = None if scales_only else spread.measure(moment.read(file.gather))
                own = moment.format, moment.source.shape, moment.nbytes, moment.scale
                rows.append(Row(name, *own, entry.step, group, measured, kind, mixed, buffers))
    return Report(checkpoint.optimizer, rows, match, memory)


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
    return _report(source, match, scales_only)
