"""A loop body, cut into stages that run side by side on different elements.

A square root comes at the end of a long chain, and the instructions that wait for its result fill
the processor's scheduler. So what follows one runs a few iterations later, when the result has
long been in the cache. Cutting at divisions too costs more in loads and stores than it gains.
"""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir

from ..graph import Graph, Node
from .emitter import I64, LLVMEmitter, Span

_SLOW = "sqrt"
_LAG = 3
"""Iterations between one stage and the next."""


class Pipeline(Graph):
    """For tiles of up to `size` elements."""

    def __init__(self, emitter: LLVMEmitter, size: int) -> None:
        super().__init__(emitter)
        self._size = size
        self._sinks: list[tuple[Callable[..., None], list[Node]]] = []

    def output(self, sink: Callable[..., None], *values: Any) -> None:
        """Have a span and some values there passed to `sink`, which may overwrite inputs."""
        self._sinks.append((sink, [value.handle for value in values]))

    def keep(self, value: Any) -> ir.Value:
        """The memory that holds a result for the whole tile, once the loop has run."""
        node: Node = value.handle
        node.memory = node.memory or self.e.allocate(self._size)
        return node.memory

    def _schedule(self) -> int:
        """Put roots and what is kept anyway as early as they can go, and the rest as late, so that
        few values wait in memory. Returns the last stage.
        """
        operations = [node for node in self.nodes.values() if node.operands]
        roots: dict[Node, int] = {}  # The most square roots on a path to each result.
        for node in operations:
            roots[node] = max(roots.get(each, 0) for each in node.operands) + (node.op == _SLOW)
        results = [node for _, nodes in self._sinks for node in nodes]
        last = max(roots.get(node, 0) for node in results)
        users: dict[Node, set[int]] = {node: {last} for node in results}
        for node in reversed(operations):
            if stages := users.get(node):
                early = node.op == _SLOW or node.memory is not None
                node.stage = roots[node] - (node.op == _SLOW) if early else min(stages)
                # Anything but a 32-bit value is computed again where it is needed.
                storable = node.dtype.itemsize == 4
                if storable and max(stages) > node.stage and node.memory is None:
                    node.memory = self.e.allocate(self._size)
                for operand in node.operands:
                    users.setdefault(operand, set()).update({node.stage} if storable else stages)
        return last

    def _emit(self, stage: int, last: int, span: Span) -> None:
        e, known = self.e, dict[Node, Any]()
        position = span._replace(mask=None)

        def value(node: Node) -> Any:
            if node not in known:
                if node.source:
                    known[node] = node.source(span)
                elif node.memory is not None and node.stage != stage:
                    known[node] = e.load(node.memory, position, node.dtype)
                else:
                    known[node] = self.compute(node, value)
            return known[node]

        for node in self.nodes.values():
            if node.memory is not None and node.stage == stage:
                e.store(node.memory, position, value(node))
        if stage == last:
            for sink, results in [(sink, list(map(value, nodes))) for sink, nodes in self._sinks]:
                sink(span, *results)

    def run(self, count: ir.Value, lanes: int, branches: Iterable[object]) -> None:
        """Write the loops over some elements: whole vectors, then the rest.

        The main loop is written once for each item of `branches`, which says where it goes.
        """
        e, builder, last = self.e, self.e.builder, self._schedule()
        middle = builder.and_(count, I64(-lanes))
        lags = [I64(stage * _LAG * lanes) for stage in range(last + 1)]
        leads = lags[::-1]  # How far each stage gets before the last one begins.
        for stage in range(last):
            with e.loop(I64(0), e.call("llvm.smin.i64", I64, leads[stage], middle), lanes) as index:
                self._emit(stage, last, Span(index, lanes))
        for _ in branches:
            with e.loop(leads[0], middle, lanes) as front:
                for stage, lag in enumerate(lags):
                    self._emit(stage, last, Span(builder.sub(front, lag), lanes))
        for stage in range(1, last + 1):
            rest = e.call("llvm.smax.i64", I64, leads[stage], builder.sub(middle, lags[stage]))
            with e.loop(rest, middle, lanes) as index:
                self._emit(stage, last, Span(index, lanes))
        with e.loop(middle, count, lanes) as index:
            for stage in range(last + 1):
                self._emit(stage, last, e.up_to(index, count, lanes))
