"""A report's layout, for a terminal or a notebook: the verdict, the memory, and the tables."""

import io
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from html import escape
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from ...terminal import printable
from .. import words
from . import tables
from .findings import Finding
from .rows import Row
from .tables import WHY_NOT, Table

if TYPE_CHECKING:
    from rich.console import RenderableType

UNLIMITED = 10_000
"""The width of an output that is not a terminal."""

_LEFT = ("param", "moment", "dtype", "shape", "algorithm", *WHY_NOT.values())
_EXPENDABLE = (*WHY_NOT.values(), "bytes", "shape", "inf/NaN", "headroom", "subnormal", "zero")
_LISTED = 10
_PROSE_WIDTH = 100


class Contents(NamedTuple):
    """What a report shows."""

    heading: str
    verdict: str
    findings: Sequence[Finding]
    memory: Sequence[dict[str, str]]
    remarks: Sequence[str]
    rows: Sequence[Row]
    folded: bool

    def troubled(self) -> set[tuple[str, str]]:
        return {(each.param, each.moment) for each in self.findings if each.serious}

    def by_advice(self) -> list[list[Finding]]:
        return [list(same) for _, same in groupby(self.findings, lambda each: each.kind)]

    def shown(self) -> dict[str, int]:
        """As `tables.fold` gives it, with the parameters in trouble first."""
        first = [each.param for each in self.findings if each.serious]
        if self.folded:
            return tables.fold(self.rows, first)
        return dict.fromkeys(first + [row.param for row in self.rows], 0)

    def rest(self) -> dict[str, int]:
        """The parameters that are folded away."""
        shown = self.shown()
        return {row.param: 0 for row in self.rows if row.param not in shown}


def _line(finding: Finding) -> str:
    return f"{printable(finding.param)} {finding.moment}: {finding.problem}"


def _prose(text: str, style: str = "") -> "RenderableType":
    from rich.constrain import Constrain
    from rich.text import Text

    return Constrain(Text(text, style, overflow="fold"), _PROSE_WIDTH)


def _small_table(rows: Iterable[Iterable[str]], numbers: bool) -> "RenderableType":
    """A column of names, and then either numbers or one column of sentences."""
    from rich.constrain import Constrain
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    for name, *cells in rows:
        grid.add_row(Text(name), *(Text(c, justify="right" if numbers else None) for c in cells))
    return Constrain(grid, _PROSE_WIDTH)


def _grid(table: Table, troubled: set[tuple[str, str]], width: int) -> Iterator["RenderableType"]:
    """Where the names do not fit beside the numbers, each gets a line of its own. rich's tables
    have no cell that spans a row, and would fold the names instead.
    """
    from rich.cells import cell_len
    from rich.text import Text

    title, rows, texts = table
    widths = {key: max(len(key), *(cell_len(cells[key]) for cells in texts)) for key in texts[0]}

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

    yield Text(f"\n{title}", style="bold")
    yield Text(line({key: key for key in widths}), style="bold")
    yield Text("-" * min(width, needed() - 3), style="dim")
    previous = None
    for row, cells in zip(rows, texts, strict=True):
        if stacked and row.param != previous:
            yield Text(cells["param"], style="bold", overflow="fold")
        previous, marked = row.param, (row.param, row.moment) in troubled
        yield Text(line(cells) + "  !" * marked, style="bold red" if marked else "")
    yield Text()
    yield _small_table(tables.legend(widths).items(), numbers=False)
    if hidden:
        yield Text(f"A wider window also shows: {', '.join(hidden)}.", style="dim")


def for_terminal(contents: Contents, width: int) -> Iterator["RenderableType"]:
    troubled = contents.troubled()
    yield _prose(contents.heading, "bold")
    if contents.verdict:
        yield _prose(contents.verdict, "bold red" if troubled else "green")
    for same in contents.by_advice():
        yield _prose(f"\n{same[0].advice}")
        listed = same[:_LISTED] if contents.folded else same
        for finding in listed:
            mark, style = ("!", "red") if finding.serious else ("-", "")
            yield _prose(f"  {mark} {_line(finding)}", style)
        if more := len(same) - len(listed):
            yield _prose(f"  ... and {more:,} more")
    if contents.memory:
        yield ""
        yield _small_table([contents.memory[0], *map(dict.values, contents.memory)], numbers=True)
    if contents.remarks:
        yield _prose("\n" + "\n".join(contents.remarks))
    for table in tables.tables(contents.rows, contents.shown()):
        yield from _grid(table, troubled, width)
    if rest := contents.rest():
        yield _prose(
            f"\nFolded: {words.count(len(rest), 'more tensor')}. To see all, print "
            "report.unfolded(), or give the command --all."
        )
    if troubled:  # By now the top may have left the screen.
        yield _prose(f"\n{contents.verdict} The advice is at the top.", "red")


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
.lowprec .rows {margin: 6px 0; max-height: 30em; max-width: 100%; width: fit-content;
  overflow: auto}
.lowprec table {border-collapse: collapse; margin: 0; table-layout: auto; color: inherit;
  font: inherit; font-size: 12px; font-variant-numeric: tabular-nums}
.lowprec .rows table :is(th, td) {padding: 2px 6px; text-align: right; white-space: nowrap;
  max-width: none}
.lowprec .verdict {font-weight: 600; margin-bottom: 8px}
.lowprec .verdict.bad {color: #e5484d}
.lowprec :is(.title, summary) {font-weight: 600; margin-top: 14px}
.lowprec summary {display: list-item; cursor: pointer}
.lowprec .legend {margin-top: 6px; max-width: 70em; font-size: 12px; opacity: 0.8}
.lowprec .rows table.left1 :is(th, td):first-child {text-align: left}
.lowprec .rows table.left2 :is(th, td):nth-child(-n+2) {text-align: left}
.lowprec .rows table.left4 :is(th, td):nth-child(-n+4) {text-align: left}
.lowprec .rows th {position: sticky; top: 0; background: #4a5568; color: #fff}
.lowprec .rows table tbody tr {background: none}
.lowprec .rows table tr.first {border-top: 1px solid #8884}
.lowprec .rows table tbody tr:hover {background: #8882}
.lowprec .rows table tbody tr.bad {background: #e5484d30; font-weight: 600}
"""


def html_table(table: Sequence[dict[str, str]], styles: Sequence[str], left: int) -> str:
    """Rows of cells, each row with its classes. The first 1, 2 or 4 columns are set `left`."""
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


def _html_tables(contents: Contents, shown: dict[str, int]) -> Iterator[str]:
    troubled = contents.troubled()
    for title, rows, cells in tables.tables(contents.rows, shown):
        styles = [
            "first" * (not place or row.param != rows[place - 1].param)
            + " bad" * ((row.param, row.moment) in troubled)
            for place, row in enumerate(rows)
        ]
        legend = (f"<b>{key}</b>: {escape(text)}" for key, text in tables.legend(cells[0]).items())
        yield f'<p class="title">{title}</p>{html_table(cells, styles, left=4)}'
        yield f'<p class="legend">{"<br>".join(legend)}</p>'


def as_html(contents: Contents) -> str:
    parts = [
        f"<p><b>{escape(contents.heading)}</b></p>",
        f'<p class="verdict{" bad" * bool(contents.troubled())}">{escape(contents.verdict)}</p>',
    ]
    for same in contents.by_advice():
        items = "".join(f"<li>{escape(_line(finding))}</li>" for finding in same)
        style = "note bad" if same[0].serious else "note"
        parts.append(f'<div class="{style}">{escape(same[0].advice)}<ul>{items}</ul></div>')
    if contents.memory:
        parts.append(html_table(contents.memory, ["first"] * len(contents.memory), left=1))
    parts += (f"<p>{escape(remark)}</p>" for remark in contents.remarks)
    parts += _html_tables(contents, contents.shown())
    if rest := contents.rest():
        parts.append(f"<details><summary>{words.count(len(rest), 'more tensor')}</summary>")
        parts += [*_html_tables(contents, rest), "</details>"]
    return html_page(parts)
