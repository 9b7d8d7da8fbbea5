"""The tuned loop over one tile that has no blocks.

It runs the program as it is, but for the encoding of rescaled moments, which needs the tile's peak.
Those are stored at once as if all were normal numbers at the first shift, and their fp32 values are
kept in the cache. Only where that was not so does a second loop encode them in full.
"""

from functools import partial
from typing import Any, cast

import torch
from llvmlite import ir

from ...formats import dither
from ...formats.base import Extent, Ops
from ...formats.bits import finite_size, power
from ...formats.scaled16 import Scaled16
from .chunk import LANES, Chunk, Tile
from .emitter import I64, Extreme
from .pipeline import Pipeline

PREFETCH = 512


class FlatTile:
    def __init__(self, chunk: Chunk, tile: Tile, firsts: dict[Scaled16, Any]) -> None:
        self._chunk, self._start, self._stop, self._firsts = chunk, tile.start, tile.stop, firsts
        self._e, self._loop = chunk.e, Pipeline(chunk.e, chunk.tile_size)
        phases = (partial(chunk.phase, stream) for stream in range(dither.STREAMS))
        self._phases = [self._loop.input(torch.int32, phase) for phase in phases]

    def phase(self, stream: int) -> Any:
        return self._phases[stream]

    def shift(self, fmt: Any, value: Any) -> Any:
        return self._loop.fixed(self._firsts[fmt])

    def run(self, scalars: dict[str, Any]) -> dict[Scaled16, tuple[Any, Any]]:
        """Write the loops. Returns the tile's peak and shift for each rescaled moment."""
        chunk, loop, program = self._chunk, self._loop, self._chunk.program
        tensors = {key: loop.fixed(value) for key, value in scalars.items()}
        for key in program.keys(Extent.ELEMENT):
            tensors[key] = loop.input(program.tensors[key].dtype, partial(self._load, key))
        _, values = update = program.advance(tensors, list(map(loop.fixed, chunk.coefficients)))
        tuned = {key for fmt in program.rescaled for key in (fmt.key, fmt.scale_key)}
        for key, result in program.encode(update, tensors, cast(Ops, self)).items():
            if key not in tuned:
                loop.output(result, partial(chunk.store, key))
        guesses = {fmt: self._guess(fmt, values[fmt.key]) for fmt in program.rescaled}
        loop.run(self._start, self._stop, LANES)
        return {fmt: self._correct(fmt, *guess) for fmt, guess in guesses.items()}

    def _load(self, key: str, index: ir.Value, lanes: int) -> Any:
        chunk, dtype = self._chunk, self._chunk.program.tensors[key].dtype
        for line in range(0, lanes, 64 // dtype.itemsize) if lanes > 1 else ():
            self._e.prefetch(chunk.row[key], chunk.b.add(index, I64(PREFETCH + line)), dtype)
        return chunk.load(key, index, lanes)

    def _guess(self, fmt: Scaled16, value: Any) -> tuple[ir.Value, Extreme, Extreme]:
        """Have the loop store values as normal numbers, keep them, and find their extremes."""
        e, loop, store = self._e, self._loop, partial(self._chunk.store, fmt.key)
        largest, smallest = Extreme(e), Extreme(e, smallest=True)
        size = value if fmt.buffer.squared else value.abs()
        loop.output(size, largest.add)
        loop.output(size, smallest.add)
        scaled, phase = value * power(self.shift(fmt, value)), self.phase(dither.MOMENT_STREAM)
        if e.can_truncate(fmt.dtype):
            nudged = dither.nudge(scaled, phase, dither.DROPPED[fmt.dtype])
            loop.output(nudged, lambda index, lanes, bits: store(index, lanes, e.truncate(bits)))
        else:
            loop.output(dither.round_normal(scaled, phase, fmt.dtype), store)
        return loop.keep(value), largest, smallest

    def _correct(
        self, fmt: Scaled16, kept: ir.Value, largest: Extreme, smallest: Extreme
    ) -> tuple[Any, Any]:
        chunk, e, first = self._chunk, self._e, self._firsts[fmt]

        def bound(index: ir.Value, lanes: int) -> None:
            value = fmt.bounded(e.load(kept, index, torch.float32, lanes))
            e.store(kept, index, value, lanes)
            largest.add(index, lanes, finite_size(value))

        def encode(index: ir.Value, lanes: int) -> None:
            value = e.load(kept, chunk.b.sub(index, self._start), torch.float32, lanes)
            phase = chunk.phase(dither.MOMENT_STREAM, index, lanes)
            chunk.store(fmt.key, index, lanes, fmt.round(value, shift, phase))

        unbounded: Any = ~(largest.value() <= fmt.ceiling)  # inf, NaN or nearly inf
        with chunk.b.if_then(unbounded.handle, likely=False):
            largest.reset()
            chunk.elements(I64(0), chunk.b.sub(self._stop, self._start), bound)
        peak = largest.value()
        shift = fmt.tile_shift(peak, first)
        subnormal = (smallest.value() * power(shift) < fmt.range.normal) & (peak > 0)
        with chunk.b.if_then((unbounded | (shift != first) | subnormal).handle):
            chunk.elements(self._start, self._stop, encode)
        return peak, shift
