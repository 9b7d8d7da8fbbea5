"""A report's rows as tables of text: which rows, their cells, and what the columns mean."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...formats.registry import MOMENT_DTYPES
from ...terminal import printable
from .. import words
from .findings import fit_in_fp16
from .rows import Row

MOST_PARAMS = 20
"""A table of more parameters is folded."""
WHY_NOT = {name: f"why not {name}" for name in MOMENT_DTYPES}

_TITLES = {True: "Moments in blocks of 128 elements", False: "Moments in floating point"}
_MEANINGS = {
    "alike": "The folded tensors with this shape, whose names differ only in a number.",
    "scale": "The moment is stored / scale, or stored^2 / scale where its root is stored.",
    "absmax": "The size of the largest finite element.",
    "zero": "The share of elements that are exactly zero.",
    "block limits": "The largest size that a block can hold, from the lowest block to the highest.",
    "resolution": (
        "The step between two codes, as a share of a typical stored element. Rounding is dithered, "
        "so it averages out: a few percent is usual in int8, and up to 50% in int4."
    ),
    "coarsest": "The same in the worst block of a sample. For a mean in int4, 100% is common.",
    "headroom": "The bits left above the largest element. Few are fine: the scale moves in time.",
    "subnormal": "The share of elements so small that they have fewer bits. Some always are.",
    "floor": "The share at the dtype's smallest size, where a second moment stops falling.",
    "inf/NaN": "The number of elements that are not finite.",
    "fits fp16": 'Whether fp16 would hold it: as is, scaled (with moment_dtype="fp16"), or no.',
}


class Table(NamedTuple):
    title: str
    rows: Sequence[Row]
    cells: list[dict[str, str]]
    """For each row, its text under each column."""


def legend(columns: Collection[str]) -> dict[str, str]:
    """What those columns mean whose names do not say it."""
    return {key: _MEANINGS[key] for key in columns if key in _MEANINGS}


def pattern(name: str) -> str:
    """What a parameter's name has in common with the same one in other layers."""
    return re.sub(r"\d+", "*", name)


def fold(rows: Sequence[Row], first: Sequence[str]) -> dict[str, int]:
    """The parameters that a short table shows, each with the number of others that it stands for.

    After those that come `first`, the one with the largest moment stands for all that are alike.
    """
    last_rows = {row.param: row for row in rows}
    shown = dict.fromkeys(first, 0)
    if len(last_rows) <= MOST_PARAMS:
        return shown | dict.fromkeys(last_rows, 0)
    alike = defaultdict[object, list[Row]](list)
    for name, row in last_rows.items():
        if name not in shown:
            alike[pattern(name), row.shape, row.dtype].append(row)
    shown |= {max(same, key=lambda r: r.absmax).param: len(same) - 1 for same in alike.values()}
    return dict(list(shown.items())[:MOST_PARAMS])


def _size(value: float) -> str:
    return f"{value:.2e}" if value else "0"


def _statistics(row: Row) -> dict[str, str]:
    record = row.record()

    def cell(key: str) -> str:
        return "-" if record[key] is None else words.percent(record[key])

    cells = {"absmax": _size(row.absmax), "zero": cell("zero_fraction")}
    if row.format.blocked:
        least, largest = record["block_limit_min"], record["block_limit_max"]
        cells["block limits"] = "-" if least is None else f"{least:.1e} to {largest:.1e}"
        cells |= {"resolution": cell("resolution"), "coarsest": cell("coarsest")}
    else:
        headroom = record["headroom_bits"]
        cells["headroom"] = "-" if headroom is None else f"{headroom:.1f}"
        cells |= {"subnormal": cell("subnormal_fraction"), "floor": cell("floor_fraction")}
    return cells | {"inf/NaN": f"{record['nonfinite']:,}", "fits fp16": fit_in_fp16(row) or ""}


def _cells(row: Row, alike: int) -> dict[str, str]:
    # A block format's scale is 1 unless it was edited.
    idle_scale = row.format.blocked and row.scale == 1 and row.spread
    cells = {
        "param": printable(row.param),
        "moment": row.moment,
        "dtype": row.dtype + " root" * row.format.root,
        "shape": "x".join(map(str, row.shape)) or "()",
        "alike": f"+{alike:,}" if alike else "",
        "bytes": words.size(row.bytes),
        "scale": "" if idle_scale else words.scale(row.scale) + " (off)" * (row.scale <= 0),
        **(_statistics(row) if row.spread else {}),
        "algorithm": row.algorithm * row.mixed,
    }
    why = row.why_wider or ""
    return cells | {column: why * (name == row.asked) for name, column in WHY_NOT.items()}


def tables(rows: Sequence[Row], shown: Mapping[str, int]) -> Iterator[Table]:
    """A table for the block formats and one for the others, without the columns that are empty.

    `shown` is as from `fold`, and gives the order.
    """
    places = {name: place for place, name in enumerate(shown)}
    rows = sorted((row for row in rows if row.param in shown), key=lambda row: places[row.param])
    for blocked in dict.fromkeys(row.format.blocked for row in rows):
        own = [row for row in rows if row.format.blocked == blocked]
        table = [_cells(row, shown[row.param]) for row in own]
        used = [key for key in table[0] if key == "param" or any(cells[key] for cells in table)]
        # The report's remarks already give a reason that holds for the whole table.
        used = [k for k in used if k not in WHY_NOT.values() or len({c[k] for c in table}) > 1]
        yield Table(_TITLES[blocked], own, [{key: cells[key] for key in used} for cells in table])
