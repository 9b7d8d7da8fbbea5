"""An audit's results in words and tables."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

from ...terminal import printable
from .. import words
from ..inspect import display
from .results import MAX_ERROR, Result, median, worst
from .track import CANDIDATES, EXACT, PRESENT

_LISTED = 10
_WIDTH = 100


def percent(error: float) -> str:
    return f"{100 * error:,.0f}%" if error >= 0.0995 else f"{100 * error:.2g}%"


def _as_text(rows: Sequence[dict[str, str]]) -> str:
    """A table with two columns of words, and then numbers."""
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for index, key in enumerate(rows[0]):
        table.add_column(key, justify="left" if index < 2 else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row.values()))
    return display.rendered(lambda _: [table])


def too_early(results: Sequence[Result]) -> str | None:
    if not (early := [result for result in results if result.steps < result.memory]):
        return None
    most = max(early, key=lambda result: result.memory - result.steps)
    some = "" if len(early) == len(results) else f" for {words.count(len(early), 'tensor')}"
    return (
        f"Too few steps{some}: the moments remember about {most.memory:,} steps, and the audit has "
        f"seen {most.steps:,}. The errors can still grow."
    )


def worst_first(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=lambda result: -result.worst_fine_error)


class Verdict(NamedTuple):
    """What a printed audit says."""

    optimizer: str
    results: Sequence[Result]
    left_out: Counter[str]
    """How many tensors were not audited, by the reason."""
    sampled: Mapping[str, Sequence[str]]
    """For each algorithm that updates tensors as a whole, the names of those that are followed."""

    def sentences(self) -> Iterator[str]:
        """The first sentence says which formats are accurate enough."""
        if self.results:
            yield from self._advice()
            if PRESENT in self.results[0].errors:
                yield self._comparison()
            yield from filter(None, [too_early(self.results)])
        else:
            yield f"The audit of {self.optimizer} has seen too few steps: no tensor has moved yet."
        for algorithm, names in self.sampled.items():
            listed = ", ".join(map(printable, names))
            yield f"{algorithm} updates each tensor as a whole, so the audit sampled {listed}."
        for why, count in self.left_out.items():
            yield f"Not audited: {words.count(count, 'tensor')} {why}."

    def _comparison(self) -> str:
        def errors(name: str) -> str:
            most, usual = (percent(f(self.results, name)) for f in (worst, median))
            return f"{usual} in the median and {most} at worst"

        return f"The present error of {PRESENT} is {errors(PRESENT)}. int8's is {errors('int8')}."

    def _advice(self) -> Iterator[str]:
        results, limit = self.results, percent(MAX_ERROR)
        choices = Counter(result.choice(MAX_ERROR) for result in results)
        chosen = sum(result.bytes[result.choice(MAX_ERROR)] for result in results)
        exact = sum(result.bytes[EXACT] for result in results)
        some = "audited " * bool(self.left_out)
        size = (
            f"The {some}moments would take {words.size(chosen)}, against {words.size(exact)} in "
            "fp32."
        )
        steps = words.count(max(result.steps for result in results), "step")
        if len(choices) == 1 and EXACT not in choices:
            yield (
                f'Over {steps} of {self.optimizer}, moment_dtype="{next(iter(choices))}" keeps the '
                f"update of every {some}tensor within {limit} of the exact one."
            )
            yield size
            return
        counts = [f"{name} for {choices[name]:,}" for name in (*CANDIDATES, EXACT) if choices[name]]
        yield (
            f"Over {steps} of {self.optimizer}, updates within {limit} of the exact ones take "
            f"{', '.join(counts)} of {words.count(len(results), 'tensor')}."
        )
        yield f"audit.param_groups() gives each {some}tensor its format. {size}"

    def formats(self) -> list[dict[str, str]]:
        rows = []
        for name in self.results[0].errors:
            errors = [result.errors[name] for result in self.results]
            result = max(self.results, key=lambda each: each.errors[name])
            cells = {"moment_dtype": name, "worst tensor": printable(result.param)}
            cells |= {"its error": percent(max(errors))}
            cells |= {"median error": percent(median(self.results, name))}
            cells |= {f"over {percent(MAX_ERROR)}": f"{sum(e > MAX_ERROR for e in errors):,}"}
            rows.append(cells | {"bytes": words.size(sum(r.bytes[name] for r in self.results))})
        return rows

    def tensors(self) -> list[dict[str, str]]:
        return [
            {"param": printable(result.param), "smallest that fits": result.choice(MAX_ERROR)}
            | {name: percent(error) for name, error in result.errors.items()}
            for result in worst_first(self.results)
        ]

    def as_text(self) -> str:
        parts = ["\n".join(textwrap.fill(sentence, _WIDTH) for sentence in self.sentences())]
        if self.results:
            more = len(self.results) - _LISTED
            rest = f"\n... and {words.count(more, 'tensor')} with smaller errors" * (more > 0)
            parts += [_as_text(self.formats()), _as_text(self.tensors()[:_LISTED]) + rest]
        return "\n\n".join(parts)

    def as_html(self) -> str:
        first, *rest = map(escape, self.sentences())
        parts = [f"<p><b>{first}</b></p>", *(f"<p>{sentence}</p>" for sentence in rest)]
        if self.results:
            bad = [result.worst_fine_error > MAX_ERROR for result in worst_first(self.results)]
            formats = self.formats()
            parts.append(display.html_table(formats, ["first"] * len(formats), left=2))
            parts.append(display.html_table(self.tensors(), ["first" + " bad" * b for b in bad], 2))
        return display.html_page(parts)
