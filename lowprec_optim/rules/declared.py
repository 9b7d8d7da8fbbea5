"""Algorithms that users declare.

Each group of such an optimizer records the declaration, as in `NAdam(m: mean / v, v: squares)`. So
its checkpoints can be read, inspected and converted without its code.
"""

import re
from collections.abc import Mapping
from functools import cache

from torch import Tensor

from .base import Algorithm, Buffer, Group, Progress, Role, Rule, weight_copy

DECLARATION = "lowprec_algorithm"
_RESERVED = re.compile(r"step|weight|grad|weight_low|.*_(root|scale|stored|factor|block_.*)")


def _without_code(group: Group, progress: Progress) -> Rule:
    raise RuntimeError(f"Only the class itself can step {group[DECLARATION]}.")


def _buffers(kinds: Mapping[str, str]) -> tuple[Buffer, ...]:
    squares = {n: Buffer(n, n, Role.DIVISOR) for n, kind in kinds.items() if kind == "squares"}
    means = {"mean": None} | {f"mean / {name}": over for name, over in squares.items()}
    buffers = []
    for name, kind in kinds.items():
        if not re.fullmatch(r"[A-Za-z]\w*", name) or _RESERVED.fullmatch(name):
            raise ValueError(f"{name!r} cannot name a buffer: it is no identifier, or is reserved.")
        if kind in means:
            buffers.append(Buffer(name, name, divided_by=means[kind]))
        elif kind in ("squares", "weight"):
            buffers.append(squares.get(name) or weight_copy(name))
        else:
            choices = ", ".join(map(repr, [*means, "squares", "weight"]))
            raise ValueError(f"Invalid kind of the buffer {name!r}: {kind!r}. Choose {choices}.")
    return tuple(buffers)


def declare(name: str, kinds: Mapping[str, str]) -> Algorithm:
    """An algorithm with all but its rule. Equal declarations give the same object."""
    spaced = {str(n): " / ".join(map(str.strip, str(kind).split("/"))) for n, kind in kinds.items()}
    _buffers(spaced)
    return parse(f"{name}({', '.join(f'{n}: {kind}' for n, kind in spaced.items())})")


@cache
def parse(declaration: str) -> Algorithm:
    """The algorithm that a declaration stands for. It has no rule, and so cannot step."""
    if not (parts := re.fullmatch(r"(\w+)\((.{0,4000})\)", declaration)):
        raise ValueError(f"Invalid {DECLARATION}: {declaration!r:.200}.")
    kinds = dict(item.partition(": ")[::2] for item in parts[2].split(", ") if item)
    markers = frozenset({DECLARATION})
    return Algorithm(
        parts[1],
        _buffers(kinds),
        _without_code,
        markers,
        stock_step=Tensor,
        declaration=declaration,
    )
