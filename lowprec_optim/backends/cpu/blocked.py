"""The loops over one tile that has blocks.

What follows a reduction cannot start before the reduction has seen its whole block. So the program
is cut there into stages, each a loop over the tile, and what a later stage needs waits in the cache.
A stage takes all the tile's blocks before the next begins, which hides the reductions' latency.
"""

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
from .chunk import LANES, Chunk, Tile
from .emitter import I64, Extreme
from .graph import Graph, Node

_BLOCK_MAX, _BLOCK_MIN, _TILE_MAX = _REDUCTIONS = ("block_max", "block_min", "tile_max")


class BlockedTile:
    """It is the program's `Ops` too."""

    def __init__(self, chunk: Chunk, tile: Tile, firsts: dict[Scaled16, Any]) -> None:
        self._chunk, self._tile, self._firsts = chunk, tile, firsts
        self._e, self._b, self._graph = chunk.e, chunk.b, Graph(chunk.e)
        phases = (partial(chunk.phase, stream) for stream in range(dither.STREAMS))
        self._phases = [self._graph.input(torch.int32, phase) for phase in phases]
        self._per_element = {phase.handle for phase in self._phases}
        """The other nodes have one value for a block."""
        self._peaks: dict[Scaled16, Extreme] = {}
        self._tile_maxima: dict[Node, Extreme] = {}

    def phase(self, stream: int) -> Any:
        return self._phases[stream]

    def _reduce(self, op: str, sizes: Any) -> Any:
        node = Node(torch.float32, op=op, operands=(sizes.handle,))
        return Symbol(self._graph, self._graph.nodes.setdefault(node, node), torch.float32)

    def block_max(self, sizes: Any) -> Any:
        return self._reduce(_BLOCK_MAX, sizes)

    def block_min(self, sizes: Any) -> Any:
        return self._reduce(_BLOCK_MIN, sizes)

    def shift(self, fmt: Any, value: Any) -> Any:
        peak = self._reduce(_TILE_MAX, finite_size(value))
        self._peaks[fmt] = self._tile_maxima[peak.handle] = Extreme(self._e, width=LANES)
        return fmt.tile_shift(peak, self._graph.fixed(self._firsts[fmt]))

    def run(self, scalars: dict[str, Any]) -> dict[Scaled16, tuple[Any, Any]]:
        """Write the loops. Returns the tile's peak and shift for each rescaled moment."""
        chunk, graph, program = self._chunk, self._graph, self._chunk.program
        tensors = {key: graph.fixed(value) for key, value in scalars.items()}
        for key in (*program.keys(Extent.ELEMENT), *program.keys(Extent.BLOCK)):
            tensors[key] = graph.input(program.tensors[key].dtype, partial(chunk.load, key))
        self._per_element |= {tensors[key].handle for key in program.keys(Extent.ELEMENT)}
        update = program.advance(tensors, list(map(graph.fixed, chunk.coefficients)))
        for key, result in program.encode(update, tensors, self).items():
            if key not in scalars:
                graph.output(result, partial(chunk.store, key))
        needed, count = self._schedule()
        streams = [key for key in program.keys(Extent.ELEMENT) if tensors[key].handle in needed]
        for stage in range(count):
            self._stage(stage, [n for n in needed if n.stage == stage], streams[stage::count])
        peaks = {fmt: extreme.value() for fmt, extreme in self._peaks.items()}
        return {fmt: (peak, fmt.tile_shift(peak, self._firsts[fmt])) for fmt, peak in peaks.items()}

    def _schedule(self) -> tuple[dict[Node, None], int]:
        """Give each node the earliest stage. Returns those that are used, and how many stages."""
        needed: dict[Node, None] = {}

        def visit(node: Node) -> int:
            """The first stage that can use the node."""
            if node not in needed:
                node.stage = max(map(visit, node.operands), default=0)
                needed[node] = None
                if node.op not in _REDUCTIONS and not self._per_element.isdisjoint(node.operands):
                    self._per_element.add(node)
            return (node.stage or 0) + (node.op in _REDUCTIONS)

        def use(node: Node, stage: int | None) -> None:
            if node.stage == stage or node.fixed is not None or node.memory is not None:
                return
            if node.dtype == torch.bool:  # Computed again, which is cheaper than a load.
                for operand in node.operands:
                    use(operand, stage)
            else:
                size = self._chunk.tile_size // (1 if node in self._per_element else BLOCK)
                node.memory = self._e.allocate(size * max(1, node.dtype.itemsize // 4))

        stages = [visit(node) for node, _ in self._graph.sinks]
        for node in needed:
            for operand in node.operands:
                use(operand, node.stage)
        for (node, _), stage in zip(self._graph.sinks, stages, strict=True):
            use(node, stage)
        return needed, max(stages) + 1

    def _stage(self, stage: int, nodes: list[Node], streams: list[str]) -> None:
        """One loop over the blocks. It also prefetches the next tile of some tensors."""
        e, b, chunk, tile = self._e, self._b, self._chunk, self._tile
        length = chunk.row[table.ROW]
        # The next block's first element, and the end of its row.
        start, row_end = (e.element(e.allocate(2), I64(0), I64) for _ in range(2))
        b.store(tile.start, start)
        b.store(b.add(b.sub(tile.start, b.urem(tile.start, length)), length), row_end)
        with e.loop(tile.place, tile.end, BLOCK) as place:
            first, end = b.load(start), b.load(row_end)
            stop = e.call("llvm.smin.i64", I64, b.add(first, I64(BLOCK)), end)
            for key in streams:
                dtype = chunk.program.tensors[key].dtype
                for line in range(0, BLOCK, 64 // dtype.itemsize):
                    e.prefetch(chunk.row[key], b.add(first, I64(chunk.tile_size + line)), dtype)
            numbers = (b.udiv(each, I64(BLOCK)) for each in (place, b.sub(place, tile.place)))
            self._block(stage, nodes, next(numbers), next(numbers), first, stop)
            b.store(stop, start)
            b.store(b.select(b.icmp_signed("==", stop, end), b.add(end, length), end), row_end)

    def _block(
        self,
        stage: int,
        nodes: list[Node],
        number: ir.Value,
        within: ir.Value,
        start: ir.Value,
        stop: ir.Value,
    ) -> None:
        """`number` is the block's among the tensor's, and `within` among the tile's."""
        e, per_element = self._e, self._per_element
        reductions = {
            node: self._tile_maxima.get(node) or Extreme(e, node.op == _BLOCK_MIN, LANES)
            for node in nodes
            if node.op in _REDUCTIONS
        }
        of_block = self._values(stage, number, within, 1, None)

        def write(
            value: Callable[[Node], Any], index: Any, place: Any, lanes: int, own: bool
        ) -> None:
            """All that this stage makes for elements (`own`) or for blocks. Loads come first."""
            made = [n for n in nodes if (n in per_element) == own and n not in reductions]
            results = {node: value(node) for node in made if node.fixed is None}
            for node, result in results.items():
                if node.memory is not None:
                    e.store(node.memory, place, result, lanes)
            for node, sink in self._graph.sinks:
                if node in results:
                    sink(index, lanes, results[node])

        def elements(index: ir.Value, lanes: int) -> None:
            place = self._b.sub(index, self._tile.start)
            value = self._values(stage, index, place, lanes, of_block)
            for node, extreme in reductions.items():
                extreme.add(index, lanes, value(node.operands[0]))
            write(value, index, place, lanes, True)

        write(of_block, number, within, 1, False)
        for node in nodes:
            for operand in node.operands:
                if operand not in per_element and operand not in reductions:
                    of_block(operand)  # Before the loop, whose two bodies both use it.
        self._chunk.elements(start, stop, elements)
        for node, extreme in reductions.items():
            if node.op != _TILE_MAX:
                e.store(node.memory, within, extreme.value())

    def _values(
        self, stage: int, index: ir.Value, place: ir.Value, lanes: int, of_block: Any
    ) -> Callable[[Node], Any]:
        """A function that gives a node's value at an index, or at a `place` in the cache."""

        @cache
        def value(node: Node) -> Any:
            if of_block and node not in self._per_element:
                return of_block(node)
            if node in self._tile_maxima:
                return self._tile_maxima[node].value()
            if node.memory is not None and node.stage != stage:
                return self._e.load(node.memory, place, node.dtype, lanes)
            return node.source(index, lanes) if node.source else self._graph.compute(node, value)

        return value
