"""A loop's body as a graph of operations, to be written out in another order than it was traced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir

from ..tracing import Symbol
from .emitter import LLVMEmitter, Span

Load = Callable[[Span], Any]
Sink = Callable[..., None]
"""Takes a span, and some values there."""


@dataclass(eq=False)
class Node:
    dtype: torch.dtype
    source: Load | None = None
    op: str = ""
    operands: tuple["Node", ...] = ()
    fixed: Any = None
    """The node's value, if that is the same in every iteration."""
    stage: int | None = None
    memory: ir.Value | None = None
    """Where the node's values are kept for a later stage."""


class Graph:
    """An `Emitter` that records. `nodes` has each operation once, after its operands."""

    def __init__(self, emitter: LLVMEmitter) -> None:
        self.e = emitter
        self.nodes: dict[object, Node] = {}
        self.sinks: list[tuple[Sink, list[Node]]] = []

    def input(self, dtype: torch.dtype, source: Load) -> Any:
        return Symbol(self, Node(dtype, source), dtype)

    def fixed(self, value: Any) -> Any:
        """A value from outside the loop."""
        return Symbol(self, Node(value.dtype, lambda *_: value, fixed=value), value.dtype)

    def output(self, sink: Sink, *values: Any) -> None:
        """Outputs may overwrite inputs."""
        self.sinks.append((sink, [value.handle for value in values]))

    def constant(self, number: float, dtype: torch.dtype) -> Node:
        value = self.e.number(number, dtype)
        return self.nodes.setdefault((repr(number), dtype), self.fixed(value).handle)

    def apply(self, op: str, dtype: torch.dtype, *operands: Symbol) -> Node:
        nodes = tuple(operand.handle for operand in operands)
        if op == "add" and dtype == torch.float32:
            # Fused here rather than by LLVM, so that a rule rounds alike in all of its kernels.
            for product, other in (nodes, nodes[::-1]):
                if product.op == "mul":
                    op, nodes = "fma", (*product.operands, other)
                    break
        if (key := (op, dtype, nodes)) not in self.nodes:
            self.nodes[key] = Node(dtype, None, op, nodes)
            if all(node.fixed is not None for node in nodes):
                handle = self.e.apply(op, dtype, *(node.fixed for node in nodes))
                self.nodes[key] = self.fixed(self.e.symbol(handle, dtype)).handle
        return self.nodes[key]

    def compute(self, node: Node, operand: Callable[[Node], Any]) -> Any:
        """Write out one operation."""
        handle = self.e.apply(node.op, node.dtype, *map(operand, node.operands))
        return self.e.symbol(handle, node.dtype)
