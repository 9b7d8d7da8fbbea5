"""A report as a table, for a terminal or a notebook."""

import io
import shutil
import sys
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from . import words
from .findings import Finding
from .rows import Row

if TYPE_CHECKING:
    from rich.console import RenderableType

UNLIMITED = 10_000
"""The width of an output that is not a terminal."""

_LEFT = ("param", "moment", "dtype", "shape")
_EXPENDABLE = ("bytes", "shape", "headroom", "subnormal", "zero")
_LISTED = 10
_PROSE_WIDTH = 100


class View(NamedTuple):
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
        "param": words.plain(row.param),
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
            cells[key] = words.percent(record[f"{key}_fraction"])
        cells["inf/NaN"] = f"{row.spread.nonfinite:,}"
    return cells


def _line(finding: Finding) -> str:
    return f"{words.plain(finding.param)} {finding.moment}: {finding.problem}"


def _fitting(table: Sequence[dict[str, str]], width: int) -> list[str]:
    """The columns that leave the names some room."""
    widths = {key: 2 + max(len(key), *(len(cells[key]) for cells in table)) for key in table[0]}
    widths["param"] = min(widths["param"], 32)
    for key in _EXPENDABLE:
        if sum(widths.values()) + 2 > width:
            widths.pop(key, None)
    return list(widths)


def for_terminal(view: View, width: int) -> Iterator["RenderableType"]:
    """The table, and then the words, which are what stays on the screen."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    rows, troubled = view.rows, view.troubled()
    if view.limit and len(rows) > view.limit:
        order = sorted(enumerate(rows), key=lambda r: (r[1].param, r[1].moment) not in troubled)
        rows = [rows[i] for i in sorted(i for i, _ in order[: view.limit])]
    if rows:
        contents = [_cells(row) for row in rows]
        columns = _fitting(contents, width)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
        for key in columns:
            if key == "param":
                table.add_column(key, overflow="fold")
            else:
                table.add_column(key, justify="left" if key in _LEFT else "right", no_wrap=True)
        table.add_column(width=1)
        for row, cells in zip(rows, contents, strict=True):
            marked = (row.param, row.moment) in troubled
            texts = [Text(cells[key]) for key in columns]
            table.add_row(*texts, "!" * marked, style="bold red" if marked else None)
        yield table
        if left := len(view.rows) - len(rows):
            yield Text(f"... and {words.count(left, 'more row')}; print() shows them all.")
        if hidden := [key for key in contents[0] if key not in columns]:
            yield Text(f"A wider window also shows: {', '.join(hidden)}.", style="dim")
        yield Text()
    prose = Table.grid()
    prose.add_column(max_width=_PROSE_WIDTH, overflow="fold")
    for index, sentence in enumerate(view.summary):
        prose.add_row(Text(sentence, style="" if index else "bold"))
    for same in view.by_advice():
        prose.add_row()
        prose.add_row(Text(same[0].advice, style="bold" if same[0].serious else ""))
        for finding in same[:_LISTED]:
            mark, style = ("!", "red") if finding.serious else ("-", "")
            prose.add_row(Text(f"  {mark} {_line(finding)}", style=style))
        if len(same) > _LISTED:
            prose.add_row(Text(f"  ... and {len(same) - _LISTED:,} more"))
    yield prose


def as_text(view: View) -> str:
    from rich.console import Console, Group

    terminal = sys.stdout is not None and sys.stdout.isatty()
    width = shutil.get_terminal_size().columns if terminal else UNLIMITED
    stream = io.StringIO()
    console = Console(file=stream, width=width, color_system=None, force_jupyter=False)
    console.print(Group(*for_terminal(view, width)))
    text = stream.getvalue().replace("\N{BOX DRAWINGS LIGHT HORIZONTAL}", "-")
    return "\n".join(line.rstrip() for line in text.splitlines())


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
  font: inherit; font-variant-numeric: tabular-nums}
.lowprec .rows table :is(th, td) {padding: 2px 8px; text-align: right; white-space: nowrap;
  max-width: none}
.lowprec .rows table :is(th, td):nth-child(-n+4) {text-align: left}
.lowprec .rows th {position: sticky; top: 0; background: #4a5568; color: #fff}
.lowprec .rows table tbody tr {background: none}
.lowprec .rows table tr.first {border-top: 1px solid #8884}
.lowprec .rows table tbody tr:hover {background: #8882}
.lowprec .rows table tbody tr.bad {background: #e5484d30; font-weight: 600}
"""


def as_html(view: View) -> str:
    """The words, and then the table, which scrolls and has the troubled parameters first."""
    first, *rest = map(escape, view.summary)
    parts = [f'<div class="lowprec"><style>{_STYLE}</style><p><b>{first}</b></p>']
    parts.append(f"<p>{' '.join(rest)}</p>")
    for same in view.by_advice():
        items = "".join(f"<li>{escape(_line(finding))}</li>" for finding in same)
        style = "note bad" if same[0].serious else "note"
        parts.append(f'<div class="{style}">{escape(same[0].advice)}<ul>{items}</ul></div>')
    if view.rows:
        troubled, previous = view.troubled(), None
        params = {param for param, _ in troubled}
        heading = "".join(f"<th>{key}</th>" for key in _cells(view.rows[0]))
        parts.append(f'<div class="rows"><table><thead><tr>{heading}</tr></thead><tbody>')
        for row in sorted(view.rows, key=lambda row: row.param not in params):
            style = "first" * (row.param != previous)
            style += " bad" * ((row.param, row.moment) in troubled)
            cells = "".join(f"<td>{escape(cell)}</td>" for cell in _cells(row).values())
            parts.append(f'<tr class="{style}">{cells}</tr>')
            previous = row.param
        parts.append("</tbody></table></div>")
    # The classes keep Jupyter from typesetting what lies between two dollar signs in a name.
    return '<div class="tex2jax_ignore mathjax_ignore">' + "\n".join(parts) + "</div></div>"
