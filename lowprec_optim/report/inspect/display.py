"""A report as a table, for a terminal or a notebook."""

import io
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from html import escape
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from ...formats.registry import MOMENT_DTYPES
from ...terminal import printable
from .. import words
from .findings import Finding, fit_in_fp16
from .rows import Row

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.text import Text

UNLIMITED = 10_000
"""The width of an output that is not a terminal."""

_WHY_NOT = {name: f"why not {name}" for name in MOMENT_DTYPES}
_LEFT = ("param", "moment", "dtype", "shape", "algorithm", *_WHY_NOT.values())
_EXPENDABLE = ("bytes", "shape", "headroom", "subnormal", "zero", *_WHY_NOT.values())
_LISTED = 10
_PROSE_WIDTH = 100


class Contents(NamedTuple):
    """What a report shows."""

    rows: Sequence[Row]
    findings: Sequence[Finding]
    summary: Sequence[str]
    limit: int | None = None
    """The most rows to show."""

    def troubled(self) -> set[tuple[str, str]]:
        return {(each.param, each.moment) for each in self.findings if each.serious}

    def by_advice(self) -> list[list[Finding]]:
        return [list(same) for _, same in groupby(self.findings, lambda each: each.kind)]


def _cells(row: Row) -> dict[str, str]:
    cells = {
        "param": printable(row.param),
        "moment": row.moment,
        "dtype": row.dtype + " root" * row.format.root,
        "shape": "x".join(map(str, row.shape)) or "()",
        "bytes": words.size(row.bytes),
        "scale": words.scale(row.scale),
    }
    if row.spread:
        record = row.record()
        headroom = record["headroom_bits"]
        cells["absmax"] = f"{row.absmax:.2e}" if row.absmax else "0"
        cells["headroom"] = "-" if headroom is None else f"{headroom:.1f}"
        for key in ("zero", "subnormal", "floor"):
            fraction = record[f"{key}_fraction"]
            cells[key] = "-" if fraction is None else words.percent(fraction)
        cells["inf/NaN"] = f"{row.spread.nonfinite:,}"
        cells["fits fp16"] = fit_in_fp16(row) or ""
    cells["algorithm"] = row.algorithm * row.mixed
    why = row.why_wider or ""
    return cells | {column: why * (name == row.asked) for name, column in _WHY_NOT.items()}


def _line(finding: Finding) -> str:
    return f"{printable(finding.param)} {finding.moment}: {finding.problem}"


def _table(rows: Sequence[Row]) -> list[dict[str, str]]:
    """The cells of some rows, without a column that none of them uses."""
    table = [_cells(row) for row in rows]
    used = [key for key in table[0] if key == "param" or any(cells[key] for cells in table)]
    return [{key: cells[key] for key in used} for cells in table]


def _grid(rows: Sequence[Row], troubled: set[tuple[str, str]], width: int) -> Iterator["Text"]:
    """Where the names do not fit beside the numbers, each gets a line of its own. rich's tables
    have no cell that spans a row, and would fold the names instead.
    """
    from rich.cells import cell_len
    from rich.text import Text

    table = _table(rows)
    widths = {key: max(len(key), *(cell_len(cells[key]) for cells in table)) for key in table[0]}

    def needed() -> int:
        return sum(widths.values()) + 2 * len(widths) + 1

    if stacked := needed() > width:
        widths["param"] = 0
    hidden = [key for key in _EXPENDABLE if needed() > width and widths.pop(key, 0) > 0]

    def line(cells: dict[str, str]) -> str:
        parts = []
        for key, size in widths.items():
            cell = cells[key] if size else ""
            gap = " " * (size - cell_len(cell))
            parts.append(cell + gap if key in _LEFT else gap + cell)
        return "  ".join(parts)

    yield Text(line({key: key for key in widths}), style="bold")
    yield Text("-" * min(width, needed() - 3), style="dim")
    previous = None
    for row, cells in zip(rows, table, strict=True):
        if stacked and row.param != previous:
            yield Text(cells["param"], style="bold", overflow="fold")
        previous, marked = row.param, (row.param, row.moment) in troubled
        yield Text(line(cells) + "  !" * marked, style="bold red" if marked else "")
    if hidden:
        yield Text(f"A wider window also shows: {', '.join(hidden)}.", style="dim")


def for_terminal(contents: Contents, width: int) -> Iterator["RenderableType"]:
    """The table comes first, so that the summary and the advice stay on the screen."""
    from rich.table import Table
    from rich.text import Text

    rows, troubled = contents.rows, contents.troubled()
    if contents.limit and len(rows) > contents.limit:
        order = sorted(enumerate(rows), key=lambda r: (r[1].param, r[1].moment) not in troubled)
        rows = [rows[i] for i in sorted(i for i, _ in order[: contents.limit])]
    if rows:
        yield from _grid(rows, troubled, width)
        if left := len(contents.rows) - len(rows):
            yield Text(f"... and {words.count(left, 'more row')}; print() shows them all.")
        yield Text()
    prose = Table.grid()
    prose.add_column(max_width=_PROSE_WIDTH, overflow="fold")
    for index, sentence in enumerate(contents.summary):
        prose.add_row(Text(sentence, style="" if index else "bold"))
    for same in contents.by_advice():
        prose.add_row()
        prose.add_row(Text(same[0].advice, style="bold" if same[0].serious else ""))
        for finding in same[:_LISTED]:
            mark, style = ("!", "red") if finding.serious else ("-", "")
            prose.add_row(Text(f"  {mark} {_line(finding)}", style=style))
        if len(same) > _LISTED:
            prose.add_row(Text(f"  ... and {len(same) - _LISTED:,} more"))
    yield prose


def as_text(contents: Contents) -> str:
    return rendered(partial(for_terminal, contents))


def rendered(parts: Callable[[int], Iterable["RenderableType"]]) -> str:
    """Plain text, from a function that is given the output's width."""
    from rich.console import Console, Group

    terminal = sys.stdout is not None and sys.stdout.isatty()
    width = shutil.get_terminal_size().columns if terminal else UNLIMITED
    stream = io.StringIO()
    console = Console(file=stream, width=width, color_system=None, force_jupyter=False)
    console.print(Group(*parts(width)))
    return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())


# Colours are the page's own, or translucent, so that any theme works. The heading row has to hide
# the rows that scroll under it, so it brings both of its colours.
_STYLE = """
.lowprec {font: 13px/1.45 system-ui, sans-serif; color: inherit}
.lowprec p {margin: 0 0 2px}
.lowprec .note {margin: 8px 0; padding: 4px 10px; max-width: 62em; overflow-wrap: anywhere;
  border-left: 3px solid #8888; background: #8881}
.lowprec .note.bad {border-color: #e5484d; background: #e5484d18}
.lowprec ul {margin: 2px 0 0; padding-left: 18px; max-height: 9em; overflow: auto}
.lowprec .rows {margin-top: 8px; max-height: 30em; max-width: 100%; width: fit-content;
  overflow: auto}
.lowprec table {border-collapse: collapse; margin: 0; table-layout: auto; color: inherit;
  font: inherit; font-size: 12px; font-variant-numeric: tabular-nums}
.lowprec .rows table :is(th, td) {padding: 2px 6px; text-align: right; white-space: nowrap;
  max-width: none}
.lowprec .rows table.left2 :is(th, td):nth-child(-n+2) {text-align: left}
.lowprec .rows table.left4 :is(th, td):nth-child(-n+4) {text-align: left}
.lowprec .rows th {position: sticky; top: 0; background: #4a5568; color: #fff}
.lowprec .rows table tbody tr {background: none}
.lowprec .rows table tr.first {border-top: 1px solid #8884}
.lowprec .rows table tbody tr:hover {background: #8882}
.lowprec .rows table tbody tr.bad {background: #e5484d30; font-weight: 600}
"""


def html_table(table: Sequence[dict[str, str]], styles: Sequence[str], left: int) -> str:
    """Rows of cells, each row with its classes. The first 2 or 4 columns are set `left`."""
    heading = "".join(f"<th>{escape(key)}</th>" for key in table[0])
    parts = [
        f'<div class="rows"><table class="left{left}"><thead><tr>{heading}</tr></thead><tbody>'
    ]
    for row, style in zip(table, styles, strict=True):
        cells = "".join(f"<td>{escape(cell)}</td>" for cell in row.values())
        parts.append(f'<tr class="{style}">{cells}</tr>')
    return "\n".join([*parts, "</tbody></table></div>"])


def html_page(parts: Sequence[str]) -> str:
    # The classes keep Jupyter from typesetting what lies between two dollar signs in a name.
    start = (
        f'<div class="tex2jax_ignore mathjax_ignore"><div class="lowprec"><style>{_STYLE}</style>'
    )
    return start + "\n".join(parts) + "</div></div>"


def as_html(contents: Contents) -> str:
    """The summary and the advice, and then a table that has the troubled parameters first."""
    first, *rest = map(escape, contents.summary)
    parts = [f"<p><b>{first}</b></p>", f"<p>{' '.join(rest)}</p>"]
    for same in contents.by_advice():
        items = "".join(f"<li>{escape(_line(finding))}</li>" for finding in same)
        style = "note bad" if same[0].serious else "note"
        parts.append(f'<div class="{style}">{escape(same[0].advice)}<ul>{items}</ul></div>')
    if contents.rows:
        troubled = contents.troubled()
        params = {param for param, _ in troubled}
        rows = sorted(contents.rows, key=lambda row: row.param not in params)
        styles = [
            "first" * (not place or row.param != rows[place - 1].param)
            + " bad" * ((row.param, row.moment) in troubled)
            for place, row in enumerate(rows)
        ]
        parts.append(html_table(_table(rows), styles, left=4))
    return html_page(parts)
