"""`inspect` and its report."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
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
from . import display, findings, tables
from .findings import Finding
from .memory import Memory
from .rows import BLOCK_COLUMNS, COLUMNS, Row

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

    def __init__(self, optimizer: str, rows: Sequence[Row], memory: Memory, why_empty: str) -> None:
        self._optimizer, self._rows, self._memory = optimizer, rows, memory
        self._why_empty, self._folded = why_empty, True
        self.findings: list[Finding] = findings.find(rows)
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
        return frame.astype({key: float for key in COLUMNS[5:-1] + BLOCK_COLUMNS if key in frame})

    def unfolded(self) -> "Report":
        """The same report, showing every row however long the model is."""
        report = copy.copy(self)
        report._folded = False
        return report

    def plot(self, top: int = 40) -> "Figure":
        """Each tensor's spread of magnitudes against its format's range, as a matplotlib figure.

        Of more than `top` parameters it shows those in trouble, and then the widest spreads.
        """
        extras.require("matplotlib")
        from . import range_plot

        if not self._rows:
            raise ValueError(f"There is nothing to plot. {self._heading()}")
        if self._rows[0].spread is None:
            raise ValueError("There is nothing to plot: with scales_only=True no buffer is read.")
        title = f"{self._heading()}\n{findings.verdict(self.findings)}"
        return range_plot.draw(self._rows, self.findings, title, top)

    def _heading(self) -> str:
        if not (rows := self._rows):
            return f"{self._optimizer} has no moments to show. {self._why_empty}"
        step, dtypes = max(row.step for row in rows), Counter(row.dtype for row in rows)
        (first, count), *others = sorted(dtypes.items(), reverse=True)
        parts = [
            f"{words.count(count, 'moment')} in {first}",
            *(f"{n:,} in {d}" for d, n in others),
        ]
        when = f" at step {step:,}" if step else ""  # Some checkpoints do not tell.
        return f"{self._optimizer}{when}: {', '.join(parts)}."

    def _contents(self) -> display.Contents:
        rows, verdict, memory, remarks = self._rows, "", [], []
        if rows:
            memory, remarks = self._memory.table(), list(self._memory.remarks())
            remarks += [findings.split(rows)] * rows[0].mixed + list(findings.remarks(rows))
            verdict = findings.verdict(self.findings) if rows[0].spread else ""
        return display.Contents(
            self._heading(), verdict, self.findings, memory, remarks, rows, self._folded
        )

    def __repr__(self) -> str:
        return display.as_text(self._contents())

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


def _no_match(match: str, names: Sequence[str]) -> str:
    kinds: dict[str, str] = {}
    for name in names:
        kinds.setdefault(tables.pattern(name), repr(words.shortened(name, 80)))
    examples = ", ".join(list(kinds.values())[:: len(kinds) // 5 + 1])
    wider = f"*{match.strip('*')}*"
    hint = f" Try {wider!r}." * any(fnmatchcase(name, wider) for name in names)
    return f"No parameter matches {match!r}. The names are like {examples}.{hint}"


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
    why_empty = "Moments come with a parameter's first step."
    if match is not None and not any(map(chosen, checkpoint.names)):
        why_empty = _no_match(match, checkpoint.names)
    return Report(checkpoint.optimizer, rows, memory, why_empty)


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
