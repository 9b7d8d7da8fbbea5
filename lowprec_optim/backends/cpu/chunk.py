"""Addressing a chunk, which is the run of tiles in one tensor that a thread takes at a time."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from ...formats import dither
from ...formats.base import Extent
from ...formats.bits import from_bits
from ...formats.blocks import BLOCK
from ...formats.scaled16 import Scaled16
from .. import table
from ..program import Program
from .emitter import FIRST, I8, I32, I64, LLVMEmitter, Span, integers

LANES = 16
TILE = 2048
BLOCKED_TILE = 1024
"""With blocks, more of a tile waits in the cache, and shorter stages overlap better with memory."""
CHUNK = 2**15


def tile_size(program: Program) -> int:
    return BLOCKED_TILE if program.blocked else TILE


class Tile(NamedTuple):
    padded_start: ir.Value
    padded_stop: ir.Value
    """The tile's range of indices, if every short block were padded to full length."""
    start: ir.Value
    stop: ir.Value
    """The tile's range of elements in memory."""


class Field(IntEnum):
    """The fields of the int64 array that is the kernel's only argument."""

    NEXT_CHUNK = 0
    FINISHED_CHUNKS = 1
    PASS = 2
    CHUNK_COUNT = 3
    ROWS = 4
    SETTINGS = 5
    CHUNK_JOBS = 6  # int64 [chunk]
    FIRST_CHUNKS = 7  # int64 [job]
    PEAKS = 8  # fp32 [job, rescaled moment], zeros at first
    FIRST_SHIFTS = 9  # int8 [job, rescaled moment]
    SHIFTS = 10  # int8 [chunk, tile, rescaled moment]


class Chunk:
    def __init__(
        self,
        emitter: LLVMEmitter,
        program: Program,
        argument: dict[Field, ir.Value],
        number: ir.Value,
    ) -> None:
        self.e, self.b, self.program, self.argument = emitter, emitter.builder, program, argument
        self._number, self._job = number, self._integer(argument[Field.CHUNK_JOBS], number)
        columns = table.columns(program)
        self.row = {
            key: self._integer(argument[Field.ROWS], self._at(self._job, len(columns), position))
            for key, position in columns.items()
        }
        position = self.b.sub(number, self._integer(argument[Field.FIRST_CHUNKS], self._job))
        self.is_first = self.b.icmp_signed("==", position, I64(0))
        self._start, self._origin = self.b.mul(position, I64(CHUNK)), I64(0)
        width = dither.STREAMS + len(program.form.coefficients)
        positions = (self._at(self.row[table.SETTING], width, i) for i in range(width))
        setting = [
            emitter.load(argument[Field.SETTINGS], Span(position), torch.int32)
            for position in positions
        ]
        self.offsets = setting[: dither.STREAMS]
        self.coefficients = [from_bits(bits) for bits in setting[dither.STREAMS :]]

    def from_element(self, start: ir.Value) -> "Chunk":
        """A copy of this chunk in which indices count from the element `start`."""
        moved, b = copy.copy(self), self.b
        moved.row, moved._origin = dict(self.row), start
        for key in self.program.keys(Extent.ELEMENT):
            skipped = b.mul(start, I64(self.program.tensors[key].dtype.itemsize))
            moved.row[key] = b.inttoptr(b.add(self.row[key], skipped), I8.as_pointer())
        return moved

    def load(self, key: str, span: Span) -> Any:
        return self.e.load(self.row[key], span, self.program.tensors[key].dtype)

    def store(self, key: str, span: Span, value: Any) -> None:
        self.e.store(self.row[key], span, value)

    def prefetch(self, key: str, span: Span, ahead: int) -> None:
        dtype = self.program.tensors[key].dtype
        for line in range(0, span.lanes, 64 // dtype.itemsize):
            self.e.prefetch(self.row[key], self.b.add(span.index, I64(ahead + line)), dtype)

    def stream(self, key: str, span: Span) -> Any:
        """Load, and prefetch as far ahead as suits the processor."""
        self.prefetch(key, span, self.e.ahead)
        return self.load(key, span)

    def scalars(self) -> dict[str, Any]:
        return {key: self.load(key, FIRST) for key in self.program.keys(Extent.TENSOR)}

    def walk(self, index: ir.Value) -> Any:
        return dither.walk(self.e.symbol(self.b.trunc(index, I32), torch.int32))

    def across(self, lanes: int) -> Any:
        """How the phase changes from the first lane to each."""
        return dither.walk(self.e.symbol(integers(range(lanes)), torch.int32))

    def phase(self, stream: int, span: Span) -> Any:
        first = self.walk(self.b.add(self._origin, span.index))
        return first + (self.across(span.lanes) + self.offsets[stream])

    @contextmanager
    def tiles(self) -> Iterator[Tile]:
        stop = self._up_to(self._start, CHUNK, self.row[table.SIZE])
        with self.e.loop(self._start, stop, size := tile_size(self.program)) as position:
            end = self._up_to(position, size, stop)
            yield Tile(position, end, self._element(position), self._element(end))

    def _element(self, position: ir.Value) -> ir.Value:
        """The index of the element at the start of a block."""
        if not self.program.blocked:
            return position
        b, length = self.b, self.row[table.ROW]
        padded = b.and_(b.add(length, I64(BLOCK - 1)), I64(-BLOCK))
        return b.add(b.mul(b.udiv(position, padded), length), b.urem(position, padded))

    def elements(
        self, start: ir.Value, stop: ir.Value, body: Callable[[Span], None], lanes: int = LANES
    ) -> None:
        """Loop over whole vectors, then over what is left."""
        e = self.e
        middle = self.b.add(start, self.b.and_(self.b.sub(stop, start), I64(-lanes)))
        with e.loop(start, middle, lanes) as index:
            body(Span(index, lanes))
        with e.loop(middle, stop, LANES) as index:
            body(e.up_to(index, stop, LANES))

    def of_job(self, fmt: Scaled16) -> Span:
        """A moment's position in `PEAKS` and `FIRST_SHIFTS`."""
        return Span(self._at(self._job, self.program.peak_count, self.program.rescaled.index(fmt)))

    def of_tile(self, which: Tile, fmt: Scaled16) -> Span:
        """A moment's position in `SHIFTS`."""
        size = tile_size(self.program)
        within = self.b.udiv(self.b.sub(which.padded_start, self._start), I64(size))
        tile = self.b.add(self.b.mul(self._number, I64(CHUNK // size)), within)
        return Span(self._at(tile, self.program.peak_count, self.program.rescaled.index(fmt)))

    def _integer(self, array: ir.Value, index: ir.Value) -> ir.Value:
        return self.b.load(self.e.element(array, index, I64))

    def _at(self, row: ir.Value, width: int, column: int) -> ir.Value:
        return self.b.add(self.b.mul(row, I64(width)), I64(column))

    def _up_to(self, start: ir.Value, count: int, limit: ir.Value) -> ir.Value:
        return self.e.call("llvm.smin.i64", I64, self.b.add(start, I64(count)), limit)
