"""A program's step of one tile, as a graph that the CPU's and the GPU's kernels write out.

A kernel has it twice. The *full path* is the program as it is written. The *short path* assumes all
that is marked with `usually`, and comes with `checks` of those assumptions. Where the checks pass,
both paths give the same bits, so no result depends on which one a tile took.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from ..formats.base import Extent
from ..formats.bits import finite_size
from ..formats.scaled16 import Scaled16
from .graph import Graph, Node
from .program import Program

BLOCK_MAX, BLOCK_MIN, TILE_MAX = REDUCTIONS = "block_max", "block_min", "tile_max"
"""The operations that a backend supplies. The checks rely on them to show bad values: a NaN must
make the maximum NaN, and a negative value must either do so too or make the minimum negative.
"""
_BOUNDS = {"lt": 1, "le": 1, "gt": -1, "ge": -1}
"""The comparisons with an upper bound have 1, and those with a lower bound -1."""
_MONOTONIC = ("add", "sub", "mul", "fma", "bitcast")


def is_bound(condition: Node) -> bool:
    """Whether a condition compares elements with a number that a whole block shares."""
    per_element = [node.extent is Extent.ELEMENT for node in condition.operands]
    return condition.op in _BOUNDS and per_element == [True, False]


def _strictest(checks: Iterable[Node]) -> list[Node]:
    """Of the constant bounds on one side of one value, the strictest implies the others."""
    # Within each kind the key is how loose a bound is: first its number, then whether it is closed.
    alike: dict[object, dict[tuple[float, bool], Node]] = defaultdict(dict)
    for check in checks:
        if (side := _BOUNDS.get(check.op)) and (number := check.operands[1].number) is not None:
            alike[check.operands[0], side][side * number, check.op in ("le", "ge")] = check
        else:
            alike[check][0, False] = check
    return [bounds[min(bounds)] for bounds in alike.values()]


class Fixed(NamedTuple):
    """The symbols that all tiles of a tensor share."""

    scalars: Mapping[str, Any]
    coefficients: Sequence[Any]
    first_shifts: Mapping[Scaled16, Any]


class TileStep:
    """`load(key, ...)` is the source of a tensor's node, and `phase` gives a stream's symbol.

    The class serves as the program's `Ops` while it is traced.
    """

    def __init__(
        self,
        graph: Graph,
        program: Program,
        fixed: Fixed,
        load: Callable[..., Any],
        phase: Callable[[int], Any],
    ) -> None:
        self.graph, self.phase, self._first_shifts = graph, phase, fixed.first_shifts
        self._reductions: dict[tuple[str, Node], Node] = {}
        self.peaks: dict[Scaled16, Node] = {}
        tensors = {
            key: graph.fixed(fixed.scalars[key])
            if extent is Extent.TENSOR
            else graph.input(dtype, partial(load, key), extent)
            for key, (dtype, extent) in program.tensors.items()
        }
        update = program.advance(tensors, list(map(graph.fixed, fixed.coefficients)))
        results = program.encode(update, tensors, self)
        self.results = {k: graph.node(v) for k, v in results.items() if k not in fixed.scalars}
        self.checks_of = {number: self._checks(each) for number, each in graph.assumed.items()}
        self.checks = _strictest(chain(*self.checks_of.values()))

    def _reduce(self, op: str, sizes: Any) -> Any:
        node = self.graph.node(sizes)
        reduction = Node(torch.float32, Extent.BLOCK, op=op, operands=(node,), depth=node.depth + 1)
        return self.graph.symbol(self._reductions.setdefault((op, node), reduction))

    def block_max(self, sizes: Any) -> Any:
        return self._reduce(BLOCK_MAX, sizes)

    def block_min(self, sizes: Any) -> Any:
        return self._reduce(BLOCK_MIN, sizes)

    def shift(self, fmt: Any, value: Any) -> Any:
        peak = self._reduce(TILE_MAX, finite_size(value))
        self.peaks[fmt] = peak.handle
        return fmt.tile_shift(peak, self.graph.fixed(self._first_shifts[fmt]))

    def _checks(self, condition: Node) -> list[Node]:
        """Conditions that imply an assumed one. A bound on values whose extremes are found anyway
        is checked on those extremes, and then costs nothing for each element.
        """
        if not is_bound(condition) or condition.operands[0].dtype != torch.float32:
            return [condition]
        (value, bound), graph = condition.operands, self.graph
        if bound.number == math.inf:  # A square is finite if its root is.
            roots = (n for _, n in self._reductions if "sqrt" in n.op and n.operands == (value,))
            value = next(roots, value)
        most = self._reductions.get((BLOCK_MAX, value)) or self._reductions.get((TILE_MAX, value))
        ends = [most] if most and condition.op in ("lt", "le") else self._ends(value)
        checks = [graph.operation(condition.op, torch.bool, (end, bound)) for end in ends]
        return checks or [condition]

    def _ends(self, value: Node) -> list[Node]:
        """Two numbers for each block between which its values lie, if they are known."""
        if all((op, value) in self._reductions for op in (BLOCK_MAX, BLOCK_MIN)):
            return [self._reductions[op, value] for op in (BLOCK_MAX, BLOCK_MIN)]
        if value.op == "convert" and value.operands[0].dtype == torch.uint8:
            return [self.graph.constant(end, value.dtype) for end in (0, 255)]
        varying = [node for node in value.operands if node.extent is Extent.ELEMENT]
        if value.op not in _MONOTONIC or len(varying) != 1:
            return []
        return [
            self.graph.operation(
                value.op, value.dtype, tuple(end if n in varying else n for n in value.operands)
            )
            for end in self._ends(*varying)
        ]
