"""The loops over one tile that has blocks: the short path, and the full path if a check fails."""

from collections.abc import Callable, Container, Iterator
from functools import cache, partial, reduce
from operator import and_
from typing import Any

import torch
from llvmlite import ir

from ...formats.base import Extent
from ...formats.blocks import BLOCK
from ...formats.scaled16 import Scaled16
from .. import table
from ..graph import Graph, Node
from ..tile_step import BLOCK_MIN, REDUCTIONS, TILE_MAX, Fixed, TileStep
from .chunk import BLOCKED_TILE, Chunk, Tile
from .emitter import FIRST, I64, Span
from .extreme import BlockExtremes, Extreme
from .stages import Stages

_BLOCKS = BLOCKED_TILE // BLOCK
_LANES = 32
_FULL_TILES = 15
"""After a tile has failed a check, this many tiles take the full path at once."""

Finish = Callable[[Scaled16, Any, Any], None]
"""Takes a rescaled moment, with its peak and its shift in the tile."""


def write(chunk: Chunk, tile: Tile, fixed: Fixed, finish: Finish) -> None:
    e, b = chunk.e, chunk.b
    short, failed, full, done = map(b.append_basic_block, ("short", "failed", "full", "done"))
    countdown = e.allocate(1, zeroed=True)
    full_tiles_left = e.load(countdown, FIRST, torch.int32)
    e.store(countdown, FIRST, (full_tiles_left - 1).clamp(min=0))
    b.cbranch((full_tiles_left == 0).handle, short, full)
    b.position_at_end(failed)
    e.store(countdown, FIRST, e.number(_FULL_TILES, torch.int32))
    b.branch(full)
    for start, on_failure in ((short, failed), (full, None)):
        b.position_at_end(start)
        _Path(chunk, tile, fixed, on_failure).write(finish)
        b.branch(done)
    b.position_at_end(done)


def _saves_nothing(check: Node) -> bool:
    """Comparing each element's float costs as much as what the short path would leave out. And
    since checks precede the last stage, the weight's division could no longer be put off to it.
    """
    return check.extent is Extent.ELEMENT and check.operands[0].dtype == torch.float32


class _Path:
    """The short path if there is a block of code to go to `on_failure`, and else the full path."""

    def __init__(self, chunk: Chunk, tile: Tile, fixed: Fixed, on_failure: ir.Block | None) -> None:
        self._chunk, self._tile, self._fixed, self._on_failure = chunk, tile, fixed, on_failure
        self._e, self._b = chunk.e, chunk.b
        first, stop = (self._b.udiv(i, I64(BLOCK)) for i in (tile.padded_start, tile.padded_stop))
        self._blocks = self._e.up_to(first, stop, _BLOCKS)
        self._block_count = self._b.sub(stop, first)
        self._start = tile.start
        """The first element of the block that is being written out."""
        self._walks = self._e.allocate(BLOCK)
        self._e.store(self._walks, Span(FIRST.index, BLOCK), chunk.across(BLOCK))
        checks_of = self._trace(declined=()).checks_of
        self._step = self._trace([n for n in checks_of if any(map(_saves_nothing, checks_of[n]))])
        self._stages = Stages(self._step)
        self._stages.give_memory(self._allocate)
        self._extremes: dict[Node, Extreme] = {}
        self._failures = self._e.allocate(1)
        """Not zero once a check has failed."""

    def _trace(self, declined: Container[int]) -> TileStep:
        chunk, self._graph = self._chunk, Graph(self._e, self._on_failure is not None, declined)
        return TileStep(self._graph, chunk.program, self._fixed, chunk.load, cache(self._phase))

    def _prefetched_in(self, stage: int) -> Iterator[str]:
        """The tensors whose next tile a stage asks for. Each stage gets about as many bytes."""
        specs, shares = self._chunk.program.tensors, [0] * (self._stages.last + 1)
        keys = self._chunk.program.keys(Extent.ELEMENT)
        for key in sorted(keys, key=lambda key: -specs[key].dtype.itemsize):
            shares[least := shares.index(min(shares))] += specs[key].dtype.itemsize
            if least == stage:
                yield key

    def _phase(self, stream: int) -> Any:
        """The sum of a part for the position in the block and a part for the block."""
        chunk, graph = self._chunk, self._graph

        def of_element(span: Span) -> Any:
            within = Span(self._b.sub(span.index, self._start), span.lanes)
            return self._e.load(self._walks, within, torch.int32)

        def of_block(span: Span) -> Any:
            return (chunk.walk(span.index) + chunk.across(span.lanes)) * BLOCK

        shared = graph.input(torch.int32, of_block, Extent.BLOCK) + graph.fixed(
            chunk.offsets[stream]
        )
        return graph.input(torch.int32, of_element) + shared

    def _allocate(self, node: Node) -> ir.Value:
        size = BLOCKED_TILE if node.extent is Extent.ELEMENT else _BLOCKS
        return self._e.allocate(size * max(1, node.dtype.itemsize // 4))

    def write(self, finish: Finish) -> None:
        e, b = self._e, self._b
        e.store(self._failures, FIRST, e.number(0, torch.int32))
        for key in self._chunk.program.keys(Extent.BLOCK):
            self._chunk.prefetch(key, self._blocks, 4 * _BLOCKS)
        for stage in range(self._stages.last + 1):
            position = Span(FIRST.index, _BLOCKS)
            value = self._compute(stage, self._blocks, position)
            if self._on_failure:
                passed = b.append_basic_block("passed")
                failed = e.load(self._failures, FIRST, torch.int32) != 0
                b.cbranch(failed.handle, self._on_failure, passed)
                b.position_at_end(passed)
            self._store(stage, Extent.BLOCK, self._blocks, position, value)
            self._loop(stage)
        for fmt, node in self._step.peaks.items():
            peak = self._extremes[node].value()
            finish(fmt, peak, fmt.tile_shift(peak, self._fixed.first_shifts[fmt]))

    def _loop(self, stage: int) -> None:
        """A stage's loop over the blocks, and over each block's elements."""
        e, b, chunk, tile = self._e, self._b, self._chunk, self._tile
        length = chunk.row[table.ROW]
        reductions = [n for n in self._stages.of(stage + 1, Extent.BLOCK) if n.op in REDUCTIONS]
        for node in reductions:
            of_blocks = partial(BlockExtremes, smallest=node.op == BLOCK_MIN, count=_BLOCKS)
            self._extremes[node] = Extreme(e) if node.op == TILE_MAX else of_blocks(e)
        # The next block's first element, and the end of its row.
        following, row_end = (e.element(e.allocate(2), I64(0), I64) for _ in range(2))
        b.store(tile.start, following)
        b.store(b.add(b.sub(tile.start, b.urem(tile.start, length)), length), row_end)
        with e.loop(I64(0), self._block_count, 1) as block:
            self._start, end = b.load(following), b.load(row_end)
            stop = e.call("llvm.smin.i64", I64, b.add(self._start, I64(BLOCK)), end)
            offset = b.sub(b.mul(block, I64(BLOCK)), self._start)
            shared = {n: e.load(n.memory, Span(block), n.dtype) for n in self._stages.shared[stage]}

            def body(span: Span) -> None:
                position = Span(b.add(span.index, offset), span.lanes)
                for key in self._prefetched_in(stage):
                    chunk.prefetch(key, span, BLOCKED_TILE)
                value = self._compute(stage, span, position, shared)
                for node in reductions:
                    self._reduce(node, span, value)
                self._store(stage, Extent.ELEMENT, span, position, value)

            chunk.elements(self._start, stop, body, _LANES)
            for node in reductions:
                if isinstance(extreme := self._extremes[node], BlockExtremes):
                    extreme.finish(block)
            b.store(stop, following)
            b.store(b.select(b.icmp_signed("==", stop, end), b.add(end, length), end), row_end)

    def _reduce(self, node: Node, span: Span, value: Callable[[Node], Any]) -> None:
        extreme, (sizes,) = self._extremes[node], node.operands
        masked = sizes.op == "where" and sizes.operands[2].number == extreme.neutral
        masked = masked and self._e.has_masks and sizes.memory is None
        operands = sizes.operands[1::-1] if masked else [sizes]
        extreme.add(span, *map(value, operands))

    def _compute(
        self, stage: int, span: Span, position: Span, shared: dict[Node, Any] | None = None
    ) -> Callable[[Node], Any]:
        """What a stage makes for the tile's blocks or, given one block's values, for its elements.

        `span` indexes the tensors, and `position` the cache. The result gives each node's value.
        """
        e = self._e

        @cache
        def value(node: Node) -> Any:
            if shared and node in shared:
                return shared[node]
            if node.memory is not None and node.stage != stage:
                return e.load(node.memory, position, node.dtype)
            if node.op in REDUCTIONS:
                return self._extremes[node].value()
            return node.source(span) if node.source else self._graph.compute(node, value)

        checks = [c for c in self._step.checks if c.stage == stage]
        checks = [c for c in checks if (c.extent is Extent.ELEMENT) == (shared is not None)]
        if checks:
            failed = e.failures(reduce(and_, (self._check(c, value) for c in checks)), span)
            e.store(self._failures, FIRST, e.load(self._failures, FIRST, torch.int32) | failed)
        return value

    def _check(self, check: Node, value: Callable[[Node], Any]) -> Any:
        """Codes are compared as the bytes that they are, which takes the fewest instructions."""
        if len(check.operands) == 2:
            wide, bound = check.operands
            if wide.op == "convert" and wide.dtype == torch.int32 and bound.number is not None:
                (code,) = wide.operands
                if code.dtype.itemsize == 1:
                    return getattr(value(code), check.op)(bound.number)
        return value(check)

    def _store(
        self, stage: int, extent: Extent, span: Span, position: Span, value: Callable[[Node], Any]
    ) -> None:
        """Keep what later stages need, or in the last one store the results."""
        specs, results = self._chunk.program.tensors, self._step.results
        keys = [
            key for key in results if specs[key].extent is extent and stage == self._stages.last
        ]
        # All loads come before the first store, which may overwrite what they read.
        stored = {key: value(results[key]) for key in keys}
        kept = {n: value(n) for n in self._stages.of(stage, extent) if n.memory is not None}
        for node, result in kept.items():
            self._e.store(node.memory, position, result)
        for key, result in stored.items():
            self._chunk.store(key, span, result)
