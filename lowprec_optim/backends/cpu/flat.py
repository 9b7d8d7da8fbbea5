"""The tuned loop over one tile that has no blocks.

It runs the program as it is, but for the encoding of rescaled moments, which needs the tile's peak.
Those are stored at once at the first shift, and their fp32 values are kept in the cache. Only where
that guess was wrong does a second loop encode them again.

The loop also guesses that all stored values are normal numbers, which are quicker to round, unless
a recent tile had others. The result is the same either way.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from llvmlite import ir

from ...formats import dither
from ...formats.base import Extent, Ops
from ...formats.bits import SIGN, finite_size, power, shift_right, to_bits, wrap
from ...formats.scaled16 import Scaled16
from .chunk import TILE, Chunk, Tile
from .emitter import FIRST, I64, Span
from .extreme import Extreme
from .pipeline import Pipeline

_SLOW_TILES = 32
"""After a tile with subnormals, this many tiles are rounded in full."""
_LIFT = (127 - 14) << 23
"""The fp32 bits of fp16's first normal number."""


class _Guess(NamedTuple):
    factor: Any
    kept: ir.Value
    largest: Extreme
    smallest: Extreme


class FlatTile:
    def __init__(self, chunk: Chunk, tile: Tile, firsts: dict[Scaled16, Any]) -> None:
        self._chunk, self._firsts = chunk.from_element(tile.start), firsts
        self._count, self._assume_no_subnormals = chunk.b.sub(tile.stop, tile.start), False
        self._e, self._loop = chunk.e, Pipeline(chunk.e, TILE)
        self._phases = [self._phase(stream) for stream in range(dither.STREAMS)]
        self._countdown = self._e.allocate(1, zeroed=True)
        self._slow_tiles_left = self._e.load(self._countdown, FIRST, torch.int32)
        self._guesses: dict[Scaled16, _Guess] = {}

    def _phase(self, stream: int) -> Any:
        """A vector that moves on each time it is read. Only the loop's last stage reads it."""
        e, whole = self._e, Span(FIRST.index, self._e.width)
        cell = e.allocate(e.width)
        e.store(cell, whole, self._chunk.phase(stream, whole))

        def read(span: Span) -> Any:
            phase = e.load(cell, whole, torch.int32)
            e.store(cell, whole, phase + wrap(e.width * dither.INDEX_STRIDE))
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
            kept = loop.keep(values[fmt.buffer.name])
            extremes = Extreme(e), Extreme(e, smallest=True)
            self._guesses[fmt] = _Guess(power(first), kept, *extremes)
        if self._guesses:
            moments = (values[fmt.buffer.name] for fmt in self._guesses)
            loop.output(self._store, self.phase(dither.MOMENT_STREAM), *moments)
        loop.run(self._count, e.width, self._branches() if self._guesses else [None])
        e.store(self._countdown, FIRST, (self._slow_tiles_left - 1).clamp(min=0))
        return {fmt: self._correct(fmt, guess) for fmt, guess in self._guesses.items()}

    def _branches(self) -> Iterator[None]:
        """Have the main loop written twice: once assuming that no stored value is subnormal, and
        once in full. The short loops before and after it always round in full.
        """
        with self._chunk.b.if_else((self._slow_tiles_left == 0).handle) as (quick, slow):
            with quick:
                self._assume_no_subnormals = True
                yield
                self._assume_no_subnormals = False
            with slow:
                yield

    def _store(self, span: Span, phase: Any, *values: Any) -> None:
        """Store the moments at the first shift, and find their extremes."""
        rounded = self._round_normal if self._assume_no_subnormals else self._round_any
        for (fmt, guess), value in zip(self._guesses.items(), values, strict=True):
            size = value if fmt.buffer.squared else value.abs()
            guess.largest.add(span, size)
            if self._assume_no_subnormals:
                guess.smallest.add(span, size)
            self._chunk.store(fmt.key, span, rounded(fmt, value, guess, phase))

    def _round_normal(self, fmt: Scaled16, value: Any, guess: _Guess, phase: Any) -> Any:
        scaled = value * guess.factor
        if not self._e.can_truncate(fmt.dtype):
            return dither.round_normal(scaled, phase, fmt.dtype)
        return self._e.truncate(dither.nudge(scaled, phase, dither.DROPPED[fmt.dtype]))

    def _round_any(self, fmt: Scaled16, value: Any, guess: _Guess, phase: Any) -> Any:
        """The bits of `fmt.round` for values that fit, in fewer instructions."""
        if fmt.dtype != torch.float16:
            return fmt.round(value, self._firsts[fmt], phase)
        size = (value if fmt.buffer.squared else value.abs()) * guess.factor
        # This doubles a normal number, and lifts a subnormal one into the first binade. Either way,
        # the sum's bits are those of the fp16 value, but for an offset and for those to be dropped.
        lifted = size + torch.where(size > fmt.range.normal, size, fmt.range.normal)
        dropped = dither.DROPPED[fmt.dtype]
        bits = shift_right(dither.nudge(lifted, phase, dropped) - _LIFT, dropped)
        if fmt.buffer.squared:  # It never rounds to zero.
            bits = bits.maximum(to_bits(value).clamp(max=1))
        else:
            bits |= shift_right(to_bits(value) & SIGN, 16)
        # Clamping changes nothing, and is part of the quickest instruction that narrows.
        return bits.clamp(-(2**15), 2**15 - 1).to(torch.int16).view(fmt.dtype)

    def _correct(self, fmt: Scaled16, guess: _Guess) -> tuple[Any, Any]:
        chunk, e, first = self._chunk, self._e, self._firsts[fmt]
        _, kept, largest, smallest = guess

        def bound(span: Span) -> None:
            value = fmt.bounded(e.load(kept, span, torch.float32))
            e.store(kept, span, value)
            largest.add(span, finite_size(value))

        def encode(span: Span) -> None:
            value = e.load(kept, span, torch.float32)
            phase = chunk.phase(dither.MOMENT_STREAM, span)
            chunk.store(fmt.key, span, fmt.round(value, shift, phase))

        unbounded: Any = ~(largest.value() <= fmt.ceiling)  # inf, NaN or nearly inf
        with chunk.b.if_then(unbounded.handle, likely=False):
            largest.reset()
            chunk.elements(I64(0), self._count, bound)
        peak = largest.value()
        shift = fmt.tile_shift(peak, first)
        subnormal = (smallest.value() * power(shift) < fmt.range.normal) & (peak > 0)
        with chunk.b.if_then(subnormal.handle):
            e.store(self._countdown, FIRST, e.number(_SLOW_TILES, torch.int32))
        with chunk.b.if_then((unbounded | (shift != first) | subnormal).handle):
            chunk.elements(I64(0), self._count, encode)
        return peak, shift
