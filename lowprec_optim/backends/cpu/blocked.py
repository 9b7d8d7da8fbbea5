"""The loops over one tile that has blocks.

What follows a reduction cannot start before the reduction has seen its whole block. So the program
is cut there into stages, and what a later stage needs waits in the cache. A stage first computes
what is the same for a whole block, with a lane for each of the tile's blocks, and then loops over
the elements.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from llvmlite import ir

from ...formats import dither
from ...formats.base import Extent
from ...formats.bits import finite_size
from ...formats.blocks import BLOCK
from ...formats.scaled16 import Scaled16
from .. import table
from ..tracing import Symbol
from .chunk import TILE, Chunk, Tile
from .emitter import FIRST, I64, Span
from .extreme import BlockExtremes, Extreme
from .graph import Graph, Node

_BLOCKS = TILE // BLOCK


def _is_cheap(node: Node) -> bool:
    """Whether computing a node again costs less than storing and loading it."""
    masks = node.op == "and" and node.operands[1].fixed is not None
    return masks or node.op == "bitcast" or node.dtype == torch.bool


class BlockedTile:
    """Writes the loops, and serves as the program's `Ops` while it is traced."""

    def __init__(self, chunk: Chunk, tile: Tile, firsts: dict[Scaled16, Any]) -> None:
        self._chunk, self._tile, self._firsts = chunk, tile, firsts
        self._e, self._b, self._graph = chunk.e, chunk.b, Graph(chunk.e)
        first, stop = (self._b.udiv(i, I64(BLOCK)) for i in (tile.padded_start, tile.padded_stop))
        self._blocks = self._e.up_to(first, stop, _BLOCKS)
        self._block_count = self._b.sub(stop, first)
        self._per_element: set[Node] = set()
        """The nodes that have a value for each element. All others have one for each block."""
        self._shared: dict[int, dict[Node, None]] = defaultdict(dict)
        """For each stage, the per-block nodes that its loop over the elements reads."""
        self._reductions: dict[Node, Extreme] = {}
        self._peaks: dict[Scaled16, Extreme] = {}
        self._start = tile.start
        """The first element of the block that is being written out."""
        self._walks = self._e.allocate(BLOCK)
        self._e.store(self._walks, Span(FIRST.index, BLOCK), chunk.across(BLOCK))
        self._phases = [self._phase(stream) for stream in range(dither.STREAMS)]

    def _phase(self, stream: int) -> Any:
        """The sum of a part for the position in the block and a part for the block."""
        chunk, graph = self._chunk, self._graph

        def of_element(span: Span) -> Any:
            within = Span(self._b.sub(span.index, self._start), span.lanes)
            return self._e.load(self._walks, within, torch.int32)

        def of_block(span: Span) -> Any:
            return (chunk.walk(span.index) + chunk.across(span.lanes)) * BLOCK

        own, shared = (graph.input(torch.int32, source) for source in (of_element, of_block))
        self._per_element.add(own.handle)
        own.handle.stage = int(stream != dither.WEIGHT_STREAM)  # Moments wait for a reduction.
        return own + (shared + graph.fixed(chunk.offsets[stream]))

    def phase(self, stream: int) -> Any:
        return self._phases[stream]

    def _reduce(self, sizes: Any, extreme: Extreme) -> Any:
        node, neutral = sizes.handle, self._graph.constant(extreme.neutral, torch.float32)
        operands = (node,)
        if node.op == "where" and node.operands[2] is neutral and self._e.has_masks:
            operands = node.operands[1::-1]
        node = Node(torch.float32, operands=operands)
        self._reductions[node] = extreme
        return Symbol(self._graph, node, torch.float32)

    def block_max(self, sizes: Any) -> Any:
        return self._reduce(sizes, BlockExtremes(self._e, False, _BLOCKS))

    def block_min(self, sizes: Any) -> Any:
        return self._reduce(sizes, BlockExtremes(self._e, True, _BLOCKS))

    def shift(self, fmt: Any, value: Any) -> Any:
        self._peaks[fmt] = Extreme(self._e)
        peak = self._reduce(finite_size(value), self._peaks[fmt])
        return fmt.tile_shift(peak, self._graph.fixed(self._firsts[fmt]))

    def run(self, scalars: dict[str, Any]) -> dict[Scaled16, tuple[Any, Any]]:
        """Write the loops. Returns the tile's peak and shift for each rescaled moment."""
        chunk, graph, program = self._chunk, self._graph, self._chunk.program
        tensors = {key: graph.fixed(value) for key, value in scalars.items()}
        for key in program.keys(Extent.ELEMENT):
            tensors[key] = graph.input(program.tensors[key].dtype, partial(chunk.stream, key))
            self._per_element.add(tensors[key].handle)
        for key in program.keys(Extent.BLOCK):
            load = partial(chunk.stream, key, ahead=2 * _BLOCKS)
            tensors[key] = graph.input(program.tensors[key].dtype, load)
        update = program.advance(tensors, list(map(graph.fixed, chunk.coefficients)))
        for key, result in program.encode(update, tensors, self).items():
            if key not in scalars:
                graph.output(partial(chunk.store, key), result)
        stages = self._schedule()
        self._allocate([node for nodes in stages for node in nodes])
        for stage, nodes in enumerate(stages):
            self._write(stage, nodes, self._blocks, Span(FIRST.index, _BLOCKS))
            self._loop(stage, nodes)
        peaks = {fmt: extreme.value() for fmt, extreme in self._peaks.items()}
        return {fmt: (peak, fmt.tile_shift(peak, self._firsts[fmt])) for fmt, peak in peaks.items()}

    def _schedule(self) -> list[list[Node]]:
        """The nodes that each stage makes. Each is made as early as it can be."""
        needed: dict[Node, None] = {}
        per_element, reductions = self._per_element, self._reductions

        def visit(node: Node) -> int:
            if node not in needed:
                stage = max(map(visit, node.operands), default=node.stage or 0)
                node.stage, needed[node] = stage + (node in reductions), None
                if node not in reductions and not per_element.isdisjoint(node.operands):
                    per_element.add(node)
            return node.stage or 0

        last = max(visit(node) for _, (node,) in self._graph.sinks)
        return [[node for node in needed if node.stage == stage] for stage in range(last + 1)]

    def _allocate(self, nodes: list[Node]) -> None:
        """Give memory to the nodes that are used outside the loop that makes them."""
        per_element, last_use = self._per_element, dict[Node, int]()

        def use(node: Node, stage: int, by_elements: bool) -> None:
            at_home = node.stage == stage and (node in per_element) == by_elements
            if at_home or node.fixed is not None:
                return
            if _is_cheap(node):
                for operand in node.operands:
                    use(operand, stage, by_elements)
                return
            last_use[node] = max(last_use.get(node, 0), stage)
            if by_elements and node not in per_element:
                self._shared[stage][node] = None

        for node in nodes:
            reduces = node in self._reductions  # In the loop before its own stage.
            for operand in node.operands:
                use(operand, (node.stage or 0) - reduces, reduces or node in per_element)
        # A stage writes over what it is the last to read, which keeps the tile in the cache.
        free_from: dict[ir.Value, int] = {}
        for node in filter(last_use.__contains__, nodes):
            if node in per_element and node.dtype.itemsize == 4:
                free = (memory for memory, stage in free_from.items() if stage <= (node.stage or 0))
                node.memory = next(free, None) or self._e.allocate(TILE)
                free_from[node.memory] = last_use[node]
            else:
                size = TILE if node in per_element else _BLOCKS
                node.memory = self._e.allocate(size * max(1, node.dtype.itemsize // 4))

    def _loop(self, stage: int, nodes: list[Node]) -> None:
        """A stage's loop over the blocks, and over each block's elements."""
        e, b, chunk, tile = self._e, self._b, self._chunk, self._tile
        length = chunk.row[table.ROW]
        reductions = {n: each for n, each in self._reductions.items() if n.stage == stage + 1}
        # The next block's first element, and the end of its row.
        following, row_end = (e.element(e.allocate(2), I64(0), I64) for _ in range(2))
        b.store(tile.start, following)
        b.store(b.add(b.sub(tile.start, b.urem(tile.start, length)), length), row_end)
        with e.loop(I64(0), self._block_count, 1) as block:
            self._start, end = b.load(following), b.load(row_end)
            stop = e.call("llvm.smin.i64", I64, b.add(self._start, I64(BLOCK)), end)
            offset = b.sub(b.mul(block, I64(BLOCK)), self._start)
            shared = {n: e.load(n.memory, Span(block), n.dtype) for n in self._shared[stage]}

            def body(span: Span) -> None:
                position = Span(b.add(span.index, offset), span.lanes)
                value = self._write(stage, nodes, span, position, shared)
                for node, extreme in reductions.items():
                    extreme.add(span, *map(value, node.operands))

            chunk.elements(self._start, stop, body, 2 * e.width)
            for extreme in reductions.values():
                if isinstance(extreme, BlockExtremes):
                    extreme.finish(block)
            b.store(stop, following)
            b.store(b.select(b.icmp_signed("==", stop, end), b.add(end, length), end), row_end)

    def _write(
        self,
        stage: int,
        nodes: list[Node],
        span: Span,
        position: Span,
        shared: dict[Node, Any] | None = None,
    ) -> Callable[[Node], Any]:
        """What a stage makes for the tile's blocks or, given one block's values, for its elements.

        `span` indexes the tensors, and `position` the cache. The result gives each node's value.
        """
        e, elements = self._e, shared is not None

        @cache
        def value(node: Node) -> Any:
            if shared and node in shared:
                return shared[node]
            if node.memory is not None and node.stage != stage:
                return e.load(node.memory, position, node.dtype)
            if node in self._reductions:
                return self._reductions[node].value()
            return node.source(span) if node.source else self._graph.compute(node, value)

        # All loads come before the first store, which may overwrite what they read.
        results = {node: value(node) for node in nodes if (node in self._per_element) == elements}
        for node, result in results.items():
            if node.memory is not None:
                e.store(node.memory, position, result)
        for sink, (node,) in self._graph.sinks:
            if node in results:
                sink(span, results[node])
        return value
