"""A loop body, cut into stages that run side by side on different elements.

A square root comes at the end of a long chain, and the instructions that wait for its result fill
the processor's scheduler. So what follows one runs a few iterations later, when the result has
long been in the cache. Cutting at divisions too costs more in loads and stores than it gains.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir

from ..tracing import Symbol
from .emitter import I64, LLVMEmitter

_SLOW = "sqrt"
_LAG = 3
"""Iterations between one stage and the next."""

Source = Callable[[ir.Value, int], Any]
"""Makes the values at an index, for some number of lanes."""
Sink = Callable[[ir.Value, int, Any], None]


@dataclass(eq=False)
class _Node:
    dtype: torch.dtype
    source: Source | None = None
    op: str = ""
    operands: tuple["_Node", ...] = ()
    depth: int = 0
    """The most square roots on a path to here."""
    stage: int | None = None
    memory: ir.Value | None = None
    fixed: Any = None
    """Its value, if that is the same in every iteration."""


class Pipeline:
    """An `Emitter` that records a body, for tiles of up to `size` elements."""

    def __init__(self, emitter: LLVMEmitter, size: int) -> None:
        self._e, self._size = emitter, size
        self._nodes: dict[object, _Node] = {}
        self._sinks: list[tuple[_Node, Sink]] = []

    def input(self, dtype: torch.dtype, source: Source) -> Any:
        return Symbol(self, _Node(dtype, source), dtype)

    def fixed(self, value: Any) -> Any:
        """A value from outside the loop."""
        return Symbol(self, _Node(value.dtype, lambda *_: value, fixed=value), value.dtype)

    def output(self, value: Any, sink: Sink) -> None:
        """Outputs are written last, so they may overwrite inputs."""
        self._sinks.append((value.handle, sink))

    def keep(self, value: Any) -> ir.Value:
        """The memory that holds a result for the whole tile, once the loop has run."""
        node: _Node = value.handle
        node.memory = node.memory or self._e.allocate(self._size)
        return node.memory

    def constant(self, number: float, dtype: torch.dtype) -> _Node:
        node: _Node = self.fixed(self._e.symbol(self._e.constant(number, dtype), dtype)).handle
        return node

    def apply(self, op: str, dtype: torch.dtype, *operands: Symbol) -> _Node:
        nodes = tuple(operand.handle for operand in operands)
        if all(node.fixed is not None for node in nodes):
            handle = self._e.apply(op, dtype, *(node.fixed for node in nodes))
            result: _Node = self.fixed(self._e.symbol(handle, dtype)).handle
            return result
        if op == "add" and dtype == torch.float32:
            # Fused here rather than by LLVM, so that a rule rounds alike in all of its kernels.
            for product, other in (nodes, nodes[::-1]):
                if product.op == "mul":
                    op, nodes = "fma", (*product.operands, other)
                    break
        depth = max(node.depth + (node.op == _SLOW) for node in nodes)
        return self._nodes.setdefault((op, dtype, nodes), _Node(dtype, None, op, nodes, depth))

    def _schedule(self) -> int:
        """Put roots as early as they can go, and the rest as late. Returns the last stage."""
        last = max(node.depth + (node.op == _SLOW) for node, _ in self._sinks)
        users: dict[_Node, set[int]] = {node: {last} for node, _ in self._sinks}
        for node in reversed(self._nodes.values()):
            if stages := users.get(node):
                node.stage = node.depth if node.op == _SLOW else min(stages)
                # Anything but a 32-bit value is computed again where it is needed.
                storable = node.dtype.itemsize == 4
                if storable and max(stages) > node.stage and node.memory is None:
                    node.memory = self._e.allocate(self._size)
                for operand in node.operands:
                    users.setdefault(operand, set()).update({node.stage} if storable else stages)
        return last

    def _emit(self, stage: int, last: int, start: ir.Value, index: ir.Value, lanes: int) -> None:
        e, known = self._e, dict[_Node, Any]()
        place = e.builder.sub(index, start)

        def value(node: _Node) -> Any:
            if node not in known:
                if node.source:
                    known[node] = node.source(index, lanes)
                elif node.memory is not None and node.stage != stage:
                    known[node] = e.load(node.memory, place, node.dtype, lanes)
                else:
                    handle = e.apply(node.op, node.dtype, *map(value, node.operands))
                    known[node] = e.symbol(handle, node.dtype)
            return known[node]

        for node in self._nodes.values():
            if node.memory is not None and node.stage == stage:
                e.store(node.memory, place, value(node), lanes)
        if stage == last:
            for sink, result in [(sink, value(node)) for node, sink in self._sinks]:
                sink(index, lanes, result)

    def run(self, start: ir.Value, stop: ir.Value, lanes: int) -> None:
        """Write the loops: whole vectors from `start`, a multiple of `lanes`, then the rest."""
        e, builder, last = self._e, self._e.builder, self._schedule()
        middle = builder.and_(stop, I64(-lanes))
        lags = [I64(stage * _LAG * lanes) for stage in range(last + 1)]
        # How far each stage gets before the last one begins.
        leads = [builder.add(start, lag) for lag in reversed(lags)]
        for stage in range(last):
            with e.loop(start, e.call("llvm.smin.i64", I64, leads[stage], middle), lanes) as index:
                self._emit(stage, last, start, index, lanes)
        with e.loop(leads[0], middle, lanes) as front:
            for stage, lag in enumerate(lags):
                self._emit(stage, last, start, builder.sub(front, lag), lanes)
        for stage in range(1, last + 1):
            rest = e.call("llvm.smax.i64", I64, leads[stage], builder.sub(middle, lags[stage]))
            with e.loop(rest, middle, lanes) as index:
                self._emit(stage, last, start, index, lanes)
        with e.loop(middle, stop, 1) as index:
            for stage in range(last + 1):
                self._emit(stage, last, start, index, 1)
