"""Cutting a tile's step into stages.

What follows a reduction cannot start before the reduction has seen its whole block. So the step is
cut there, and what a later stage needs waits in the cache. A stage first computes what is the same
for a whole block, with a lane for each of the tile's blocks, and then loops over the elements.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ...formats.base import Extent
from ..graph import Node
from ..tile_step import REDUCTIONS, TileStep


def _is_cheap(node: Node) -> bool:
    """Whether computing a node again costs less than storing and loading it."""
    if node.extent is not Extent.ELEMENT:
        return node.dtype == torch.bool
    masks = node.op == "and" and node.operands[1].fixed is not None
    return masks or node.op == "bitcast" or node.dtype == torch.bool or not node.operands


class Stages:
    """Sets each node's `stage`. Only the last stage stores results, so all checks come before."""

    def __init__(self, step: TileStep) -> None:
        self._nodes: list[Node] = []
        """Each after its operands."""
        for node in (*step.results.values(), *step.checks):
            self._collect(node)
        after_checks = (check.depth + (check.extent is Extent.ELEMENT) for check in step.checks)
        self.last = max(0, *(node.depth for node in self._nodes), *after_checks)
        self._postpone(step)
        self.shared: dict[int, dict[Node, None]] = defaultdict(dict)
        """For each stage, the per-block nodes that its loop over the elements reads."""
        self._last_use: dict[Node, int] = {}
        for node in self._nodes:
            reduces = node.op in REDUCTIONS  # In the loop before its own stage.
            for operand in node.operands:
                self._use(operand, node.stage - reduces, reduces or node.extent is Extent.ELEMENT)
        for node in step.results.values():
            self._use(node, self.last, node.extent is Extent.ELEMENT)

    def of(self, stage: int, extent: Extent) -> list[Node]:
        return [node for node in self._nodes if node.stage == stage and node.extent is extent]

    def _collect(self, node: Node) -> None:
        """List a node and all that it needs, each at its earliest stage."""
        if node.stage < 0:
            node.stage = node.depth
            for operand in node.operands:
                self._collect(operand)
            self._nodes.append(node)

    def _postpone(self, step: TileStep) -> None:
        """Compute each element as late as it can be. That spreads the divisions and the tensors'
        memory traffic over the stages, which would otherwise all fall to the first.
        """
        needed = dict.fromkeys(step.results.values(), self.last)
        needed |= {check: check.stage for check in step.checks}
        for node in reversed(self._nodes):
            if node.extent is Extent.ELEMENT:
                node.stage = needed[node]
            stage = node.stage - (node.op in REDUCTIONS)
            for operand in node.operands:
                needed[operand] = min(needed.get(operand, stage), stage)

    def _use(self, node: Node, stage: int, by_elements: bool) -> None:
        at_home = node.stage == stage and (node.extent is Extent.ELEMENT) == by_elements
        if at_home or node.fixed is not None:
            return
        if _is_cheap(node):
            for operand in node.operands:
                self._use(operand, stage, by_elements)
            return
        self._last_use[node] = max(self._last_use.get(node, 0), stage)
        if by_elements and node.extent is Extent.BLOCK:
            self.shared[stage][node] = None

    def give_memory(self, allocate: Callable[[Node], Any]) -> None:
        """Give memory to the nodes that are used outside the loop that makes them. A stage writes
        over what it is the last to read, which keeps the tile in the cache.
        """
        free_from: dict[Any, int] = {}
        for node in sorted(self._last_use, key=lambda node: node.stage):
            if node.extent is Extent.ELEMENT and node.dtype.itemsize == 4:
                free = (memory for memory, stage in free_from.items() if stage <= node.stage)
                node.memory = next(free, None) or allocate(node)
                free_from[node.memory] = self._last_use[node]
            else:
                node.memory = allocate(node)
