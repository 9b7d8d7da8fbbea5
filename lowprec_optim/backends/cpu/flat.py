"""The tuned loop over one tile that has no blocks.

It runs the program as it is, but for the encoding of rescaled moments, which needs the tile's peak.
Those are stored at once at the first shift, and their fp32 values are kept in the cache. Only where
that guess was wrong does a second loop encode them again.

The loop also guesses that all stored values are normal numbers, which are quicker to round, unless
a recent tile had others. The result is the same either way.
"""

from functools import partial
from typing import Any, NamedTuple, cast

import torch
from llvmlite import ir

from ...formats import dither
from ...formats.base import Extent, Ops
from ...formats.bits import SIGN, finite_size, from_bits, power, to_bits, wrap
from ...formats.scaled16 import Scaled16
from .chunk import LANES, TILE, Chunk, Tile
from .emitter import FIRST, Span
from .extreme import Extreme
from .pipeline import Pipeline

_WARY_TILES = 4
"""How many tiles are rounded in full after one that needed it."""


class _Guess(NamedTuple):
    factor: Any
    kept: ir.Value
    largest: Extreme
    smallest: Extreme


class FlatTile:
    def __init__(self, chunk: Chunk, tile: Tile, firsts: dict[Scaled16, Any]) -> None:
        self._chunk, self._start, self._stop, self._firsts = chunk, tile.start, tile.stop, firsts
        self._e, self._loop = chunk.e, Pipeline(chunk.e, TILE)
        self._phases = [self._phase(stream) for stream in range(dither.STREAMS)]
        self._countdown = self._e.allocate(1, zeroed=True)
        self._wary = self._e.load(self._countdown, FIRST, torch.int32)
        self._guesses: dict[Scaled16, _Guess] = {}

    def _phase(self, stream: int) -> Any:
        """A vector that moves on each time it is read. Only the loop's last stage reads it."""
        e, whole = self._e, Span(FIRST.index, LANES)
        cell = e.allocate(LANES)
        e.store(cell, whole, self._chunk.phase(stream, Span(self._start, LANES)))

        def read(span: Span) -> Any:
            phase = e.load(cell, whole, torch.int32)
            e.store(cell, whole, phase + wrap(LANES * dither.INDEX_STRIDE))
            return phase

        return self._loop.input(torch.int32, read)

    def phase(self, stream: int) -> Any:
        return self._phases[stream]

    def shift(self, fmt: Any, value: Any) -> Any:
        return self._loop.fixed(self._firsts[fmt])

    def run(self, scalars: dict[str, Any]) -> dict[Scaled16, tuple[Any, Any]]:
        """Write the loops. Returns the tile's peak and shift for each rescaled moment."""
        chunk, e, loop, program = self._chunk, self._e, self._loop, self._chunk.program
        tensors = {key: loop.fixed(value) for key, value in scalars.items()}
        for key in program.keys(Extent.ELEMENT):
            tensors[key] = loop.input(program.tensors[key].dtype, partial(chunk.stream, key))
        _, values = update = program.advance(tensors, list(map(loop.fixed, chunk.coefficients)))
        tuned = {key for fmt in program.rescaled for key in (fmt.key, fmt.scale_key)}
        for key, result in program.encode(update, tensors, cast(Ops, self)).items():
            if key not in tuned:
                loop.output(partial(chunk.store, key), result)
        for fmt, first in self._firsts.items():
            kept = loop.keep(values[fmt.key])
            self._guesses[fmt] = _Guess(power(first), kept, Extreme(e), Extreme(e, smallest=True))
        if self._guesses:
            moments = (values[fmt.key] for fmt in self._guesses)
            loop.output(self._store, self.phase(dither.MOMENT_STREAM), *moments)
        loop.run(self._start, self._stop, LANES)
        e.store(self._countdown, FIRST, (self._wary - 1).clamp(min=0))
        return {fmt: self._correct(fmt, guess) for fmt, guess in self._guesses.items()}

    def _store(self, span: Span, phase: Any, *values: Any) -> None:
        """Store the moments at the first shift, and find their extremes."""
        chunk = self._chunk
        moments = list(zip(self._guesses.items(), values, strict=True))
        for (fmt, guess), value in moments:
            size = value if fmt.buffer.squared else value.abs()
            guess.largest.add(span, size)
            guess.smallest.add(span, size)
        with chunk.b.if_else((self._wary > 0).handle) as (wary, hopeful):
            for branch, rounded in ((wary, self._round_any), (hopeful, self._round_normal)):
                with branch:
                    for (fmt, guess), value in moments:
                        chunk.store(fmt.key, span, rounded(fmt, value, guess.factor, phase))

    def _round_normal(self, fmt: Scaled16, value: Any, factor: Any, phase: Any) -> Any:
        if not self._e.can_truncate(fmt.dtype):
            return dither.round_normal(value * factor, phase, fmt.dtype)
        return self._e.truncate(dither.nudge(value * factor, phase, dither.DROPPED[fmt.dtype]))

    def _round_any(self, fmt: Scaled16, value: Any, factor: Any, phase: Any) -> Any:
        """The bits of `fmt.round` for finite values, in fewer instructions."""
        if not self._e.can_truncate(fmt.dtype):
            return fmt.round(value, self._firsts[fmt], phase)
        floor, normal, _ = fmt.range
        if fmt.buffer.squared:
            size = torch.where(value > 0, (value * factor).clamp(min=floor), value * factor)
        else:
            size = value.abs() * factor
        lift = torch.where(size < normal, normal, 0.0)
        bits = to_bits(
            from_bits(dither.nudge(size + lift, phase, dither.DROPPED[fmt.dtype])) - lift
        )
        return self._e.truncate(bits if fmt.buffer.squared else bits | to_bits(value) & SIGN)

    def _correct(self, fmt: Scaled16, guess: _Guess) -> tuple[Any, Any]:
        chunk, e, first = self._chunk, self._e, self._firsts[fmt]
        _, kept, largest, smallest = guess

        def within(span: Span) -> Span:
            return Span(chunk.b.sub(span.index, self._start), span.lanes)

        def bound(span: Span) -> None:
            value = fmt.bounded(e.load(kept, within(span), torch.float32))
            e.store(kept, within(span), value)
            largest.add(span, finite_size(value))

        def encode(span: Span) -> None:
            value = e.load(kept, within(span), torch.float32)
            phase = chunk.phase(dither.MOMENT_STREAM, span)
            chunk.store(fmt.key, span, fmt.round(value, shift, phase))

        unbounded: Any = ~(largest.value() <= fmt.ceiling)  # inf, NaN or nearly inf
        with chunk.b.if_then(unbounded.handle, likely=False):
            largest.reset()
            chunk.elements(self._start, self._stop, bound)
        peak = largest.value()
        shift = fmt.tile_shift(peak, first)
        subnormal = (smallest.value() * power(shift) < fmt.range.normal) & (peak > 0)
        with chunk.b.if_then(subnormal.handle):
            e.store(self._countdown, FIRST, e.number(_WARY_TILES, torch.int32))
        with chunk.b.if_then((unbounded | (shift != first) | subnormal & (self._wary == 0)).handle):
            chunk.elements(self._start, self._stop, encode)
        return peak, shift
