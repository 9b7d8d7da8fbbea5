"""A loop's body as a graph of operations, to be written out in another order than it was traced."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from ..formats.base import Extent
from .tracing import Emitter, Symbol


@dataclass(eq=False)
class Node:
    dtype: torch.dtype
    extent: Extent
    source: Callable[..., Any] | None = None
    """Loads the value of a node that has no operands."""
    op: str = ""
    operands: tuple["Node", ...] = ()
    fixed: Any = None
    """The node's value, if that is the same in every iteration."""
    number: float | None = None
    """The node's value, if that is a constant."""
    depth: int = 0
    """The most reductions on a path to the node."""
    stage: int = -1
    memory: Any = None
    """On a CPU: the loop that computes the node, and where its values wait for a later loop."""


def _original(node: Node) -> Node:
    """Look through an operation that returns its operand: a settled `where`, or a product with 1.

    Such a node is made at all only so that a sum sees the same operations on both paths, and so
    fuses with the same product.
    """
    is_idle = node.op == "settled" or (node.op == "mul" and node.operands[1].number == 1)
    return node.operands[0] if is_idle else node


class Graph:
    """An `Emitter` that records. `nodes` has each operation once, after its operands.

    On the short path, each condition marked with `usually` counts as true, and goes into `assumed`
    under the number of its turn. A backend that gains nothing from some of them traces again, with
    their numbers as `declined`.
    """

    def __init__(
        self, emitter: Emitter, short: bool = False, declined: Container[int] = ()
    ) -> None:
        self.e: Any = emitter
        self.short, self._declined, self._hints = short, declined, count()
        self.nodes: dict[object, Node] = {}
        self.assumed: dict[int, Node] = {}

    def symbol(self, node: Node) -> Any:
        return Symbol(self, node, node.dtype)

    def node(self, value: Any) -> Node:
        return _original(value.handle)

    def input(
        self, dtype: torch.dtype, source: Callable[..., Any], extent: Extent = Extent.ELEMENT
    ) -> Any:
        return self.symbol(Node(dtype, extent, source))

    def fixed(self, value: Any) -> Any:
        """A value from outside the loop."""
        return self.symbol(Node(value.dtype, Extent.TENSOR, lambda *_: value, fixed=value))

    def constant(self, number: float, dtype: torch.dtype) -> Node:
        if (key := (repr(number), dtype)) not in self.nodes:
            value = Symbol(self.e, self.e.constant(number, dtype), dtype)
            self.nodes[key] = self.fixed(value).handle
            self.nodes[key].number = number
        return self.nodes[key]

    def apply(self, op: str, dtype: torch.dtype, *operands: Symbol) -> Node:
        nodes = tuple(operand.handle for operand in operands)
        if op == "add" and dtype == torch.float32:
            # Fused here and not by a compiler, so that a rule rounds alike in all of its kernels.
            for product, other in (nodes, nodes[::-1]):
                if product.op == "mul":
                    op, nodes = "fma", (*product.operands, other)
                    break
        nodes = tuple(map(_original, nodes))
        if op == "usually":
            return self._assume(*nodes) if self.short else nodes[0]
        if nodes[0].number is True and op in ("where", "and", "or"):
            result = nodes[0 if op == "or" else 1]
            return Node(dtype, result.extent, op="settled", operands=(result,))
        return self.operation(op, dtype, nodes)

    def _assume(self, condition: Node) -> Node:
        if (number := next(self._hints)) in self._declined:
            return condition
        self.assumed[number] = condition
        return self.constant(True, torch.bool)

    def operation(self, op: str, dtype: torch.dtype, nodes: tuple[Node, ...]) -> Node:
        if (key := (op, dtype, nodes)) not in self.nodes:
            extent = min((node.extent for node in nodes), key=lambda extent: extent.value)
            depth = max(node.depth for node in nodes)
            self.nodes[key] = Node(dtype, extent, op=op, operands=nodes, depth=depth)
            if all(node.fixed is not None for node in nodes):
                value = self.compute(self.nodes[key], lambda node: node.fixed)
                self.nodes[key] = self.fixed(value).handle
        return self.nodes[key]

    def compute(self, node: Node, operand: Callable[[Node], Any]) -> Any:
        """Write out one operation."""
        handle = self.e.apply(node.op, node.dtype, *map(operand, node.operands))
        return Symbol(self.e, handle, node.dtype)
