"""The loops of the CPU kernel.

Every thread runs the same function, which takes chunks from a shared counter until none are left.
A chunk is a run of blocks in one tensor. Blocks are fixed by position, so the result does not
depend on which thread ran what.

The `UPDATE` phase runs one loop over a block. It writes the weights, and the moments as if all
of them were normal numbers of their format at the present scale, and keeps their fp32 values in
the cache. Only where that was not so does a second loop encode them in full.

The `SETTLE` phase writes each scale, and moves the blocks that have another.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from llvmlite import ir

from ...storage import codec, dither, scales, weights
from ...storage.bits import from_bits, power
from ..batch import SLOTS, Program
from ..table import Columns
from .emitter import I32, I64, Extreme, Halves, LLVMEmitter, lane_numbers
from .pipeline import Pipeline

LANES = 16
BLOCK = 2048
PREFETCH = 512
BLOCKS_PER_CHUNK = 16
CHUNK = BLOCK * BLOCKS_PER_CHUNK
UPDATE, SETTLE = 0, 1


class Task(IntEnum):
    """The places in the int64 array that is the kernel's only argument."""

    NEXT_CHUNK = 0
    PHASE = 1
    CHUNK_COUNT = 2
    ROWS = 3
    SETTINGS = 4
    CHUNK_JOBS = 5  # int64 [chunk]
    FIRST_CHUNKS = 6  # int64 [job]
    PEAKS = 7  # fp32 [job, slot], zeros at first
    TRIALS = 8  # int8 [job, slot]
    SHIFTS = 9  # int8 [chunk, block, slot]


def emit(builder: ir.IRBuilder, task: ir.Value, program: Program, halves: Halves) -> None:
    """Write the body of the kernel."""
    emitter = LLVMEmitter(builder, halves)
    take, run, done = (builder.append_basic_block(name) for name in ("take", "run", "done"))
    builder.branch(take)
    builder.position_at_end(take)
    counter = emitter.element(task, I64(Task.NEXT_CHUNK.value), I64)
    number = builder.atomic_rmw("add", counter, I64(1), "monotonic")
    fields = {
        name: builder.load(emitter.element(task, I64(name.value), I64)) for name in list(Task)[1:]
    }
    builder.cbranch(builder.icmp_signed("<", number, fields[Task.CHUNK_COUNT]), run, done)
    builder.position_at_end(run)
    chunk = _Chunk(emitter, program, fields, number)
    with builder.if_else(builder.icmp_signed("==", fields[Task.PHASE], I64(UPDATE))) as (yes, no):
        with yes:
            chunk.update()
        with no:
            chunk.settle()
    builder.branch(take)
    builder.position_at_end(done)


class _Chunk:
    def __init__(
        self, emitter: LLVMEmitter, program: Program, task: dict[Task, ir.Value], number: ir.Value
    ) -> None:
        self.e, self.b, self.program, self.task = emitter, emitter.builder, program, task
        self.number, self.columns = number, Columns(program)
        self.scaled = {slot: fmt for slot, fmt in enumerate(program.formats) if fmt.scaled}
        self.job = self._integer(task[Task.CHUNK_JOBS], number)
        width = self.columns.width
        self.row = [
            self._integer(task[Task.ROWS], self._at(self.job, width, i)) for i in range(width)
        ]
        place = self.b.sub(number, self._integer(task[Task.FIRST_CHUNKS], self.job))
        self.is_first = self.b.icmp_signed("==", place, I64(0))
        self.start = self.b.mul(place, I64(CHUNK))
        self.stop = self._up_to(self.start, CHUNK, self.row[self.columns.size])
        width = dither.STREAMS + program.coefficient_count
        setting = [
            emitter.load(
                task[Task.SETTINGS], self._at(self.row[self.columns.setting], width, i), torch.int32
            )
            for i in range(width)
        ]
        self.offsets = setting[: dither.STREAMS]
        self.coefficients = [from_bits(bits) for bits in setting[dither.STREAMS :]]

    def update(self) -> None:
        e, formats = self.e, self.program.formats
        old = [e.load(self.row[column], I64(0), torch.float32) for column in self.columns.scales]
        units = [scales.unit(scale, fmt) for scale, fmt in zip(old, formats, strict=True)]
        trials = {slot: scales.trial(old[slot], fmt) for slot, fmt in self.scaled.items()}
        with self.b.if_then(self.is_first):
            for slot, trial in trials.items():
                e.store(self.task[Task.TRIALS], self._of_job(slot), trial.to(torch.int8))
        peaks = {slot: Extreme(e) for slot in self.scaled}
        with self._blocks() as (start, stop):
            largest = {slot: Extreme(e) for slot in self.scaled}
            smallest = {slot: Extreme(e, smallest=True) for slot in self.scaled}
            loop, scratch = Pipeline(e, BLOCK), {}
            phase = loop.input(torch.int32, partial(self._phase, dither.MOMENT_STREAM))
            for slot, value in enumerate(self._advance(loop, units)):
                fmt, column = formats[slot], self.columns.buffers[slot]
                if not fmt.scaled:
                    loop.output(value.to(fmt.dtype), partial(self._store, column))
                    continue
                scratch[slot] = loop.keep(value)
                size = value if fmt.positive else value.abs()
                loop.output(size, largest[slot].add)
                loop.output(size, smallest[slot].add)
                self._round(loop, column, value * loop.fixed(power(trials[slot])), phase, fmt.dtype)
            loop.run(start, stop, LANES)
            for slot, fmt in self.scaled.items():
                unbounded = ~(largest[slot].value() <= codec.ceiling(fmt))
                with self.b.if_then(unbounded.handle, likely=False):
                    self._bound(slot, scratch[slot], self.b.sub(stop, start), largest[slot])
                peak = largest[slot].value()
                peaks[slot].add(start, 1, peak)
                shift = scales.for_block(peak, trials[slot], fmt)
                e.store(self.task[Task.SHIFTS], self._of_block(start, slot), shift.to(torch.int8))
                subnormal = (
                    smallest[slot].value() * power(shift) < torch.finfo(fmt.dtype).smallest_normal
                )
                with self.b.if_then(
                    (unbounded | (shift != trials[slot]) | (subnormal & (peak > 0))).handle
                ):
                    self._encode(slot, scratch[slot], start, stop, shift)
        for slot, extreme in peaks.items():
            pointer = e.element(self.task[Task.PEAKS], self._of_job(slot), I32)
            self.b.atomic_rmw("max", pointer, extreme.value().view(torch.int32).handle, "monotonic")

    def _advance(self, loop: Pipeline, units: list[Any]) -> list[Any]:
        """Have the loop update the weights. Returns the new values of the moments."""
        program, columns = self.program, self.columns

        def read(column: int, dtype: torch.dtype) -> Any:
            return loop.input(dtype, partial(self._load, column, dtype))

        master, values = program.advance(
            read(columns.WEIGHT, program.weight_dtype),
            read(columns.GRAD, program.grad_dtype),
            read(columns.low, program.low_dtype) if program.low_dtype else None,
            [
                read(*each)
                for each in zip(columns.buffers, (f.dtype for f in program.formats), strict=True)
            ],
            [loop.fixed(unit) for unit in units],
            [loop.fixed(coefficient) for coefficient in self.coefficients],
        )
        phase = loop.input(torch.int32, partial(self._phase, dither.WEIGHT_STREAM))
        weight, low = weights.narrow(master, phase, program.weight_dtype, program.low_dtype)
        loop.output(weight, partial(self._store, columns.WEIGHT))
        if low is not None:
            loop.output(low, partial(self._store, columns.low))
        return values

    def _round(
        self, loop: Pipeline, column: int, value: Any, phase: Any, dtype: torch.dtype
    ) -> None:
        """Have the loop store values that lie in the normal range of the dtype."""

        def truncate(index: ir.Value, lanes: int, bits: Any) -> None:
            self._store(column, index, lanes, self.e.truncate(bits))

        if dtype == torch.float16 and self.e.halves is Halves.F16C:
            loop.output(dither.nudge(value, phase, dither.DROPPED[dtype]), truncate)
        else:
            loop.output(dither.round_normal(value, phase, dtype), partial(self._store, column))

    def _load(self, column: int, dtype: torch.dtype, index: ir.Value, lanes: int) -> Any:
        if lanes > 1:
            for line in range(0, lanes, 64 // dtype.itemsize):
                self.e.prefetch(self.row[column], self.b.add(index, I64(PREFETCH + line)), dtype)
        return self.e.load(self.row[column], index, dtype, lanes)

    def _store(self, column: int, index: ir.Value, lanes: int, value: Any) -> None:
        self.e.store(self.row[column], index, value, lanes)

    def _bound(self, slot: int, scratch: ir.Value, count: ir.Value, largest: Extreme) -> None:
        """For a block that holds inf, NaN or nearly inf: bound it, and find its finite peak."""
        largest.reset()

        def bound(index: ir.Value, lanes: int) -> None:
            value = self.e.load(scratch, index, torch.float32, lanes)
            value = codec.bounded(value, self.scaled[slot])
            self.e.store(scratch, index, value, lanes)
            largest.add(index, lanes, codec.finite_size(value))

        self._elements(I64(0), count, bound)

    def _encode(
        self, slot: int, scratch: ir.Value, start: ir.Value, stop: ir.Value, shift: Any
    ) -> None:
        def encode(index: ir.Value, lanes: int) -> None:
            value = self.e.load(scratch, self.b.sub(index, start), torch.float32, lanes)
            phase = self._phase(dither.MOMENT_STREAM, index, lanes)
            stored = codec.encode(value, shift, phase, self.scaled[slot])
            self.e.store(self._buffer(slot), index, stored, lanes)

        self._elements(start, stop, encode)

    def settle(self) -> None:
        for slot, fmt in enumerate(self.program.formats):
            scale = self.e.symbol(self.e.constant(1.0, torch.float32), torch.float32)
            if fmt.scaled:
                peak = self.e.load(self.task[Task.PEAKS], self._of_job(slot), torch.float32)
                trial = self.e.load(self.task[Task.TRIALS], self._of_job(slot), torch.int8)
                shift = scales.settle(peak, trial.to(torch.int32), fmt)
                self._move_blocks(slot, shift)
                scale = scales.from_shift(shift, fmt)
            with self.b.if_then(self.is_first):
                self.e.store(self.row[self.columns.scales[slot]], I64(0), scale)

    def _move_blocks(self, slot: int, shift: Any) -> None:
        e, fmt = self.e, self.scaled[slot]
        with self._blocks() as (start, stop):
            own = e.load(self.task[Task.SHIFTS], self._of_block(start, slot), torch.int8).to(
                torch.int32
            )

            def move(index: ir.Value, lanes: int) -> None:
                stored = e.load(self._buffer(slot), index, fmt.dtype, lanes)
                phase = self._phase(dither.SHIFT_STREAM, index, lanes)
                e.store(
                    self._buffer(slot), index, codec.move(stored, own, shift, phase, fmt), lanes
                )

            with self.b.if_then((own != shift).handle):
                self._elements(start, stop, move)

    def _phase(self, stream: int, index: ir.Value, lanes: int) -> Any:
        walk = dither.walk(self.e.symbol(self.b.trunc(index, I32), torch.int32))
        if lanes == 1:
            return walk + self.offsets[stream]
        across = self.e.symbol(lane_numbers(0, lanes), torch.int32)
        return walk + (dither.walk(across) + self.offsets[stream])

    @contextmanager
    def _blocks(self) -> Iterator[tuple[ir.Value, ir.Value]]:
        with self.e.loop(self.start, self.stop, BLOCK) as start:
            yield start, self._up_to(start, BLOCK, self.stop)

    def _elements(
        self, start: ir.Value, stop: ir.Value, body: Callable[[ir.Value, int], None]
    ) -> None:
        """Loop over whole vectors, then over what is left."""
        middle = self.b.and_(stop, I64(-LANES))
        for first, last, lanes in ((start, middle, LANES), (middle, stop, 1)):
            with self.e.loop(first, last, lanes) as index:
                body(index, lanes)

    def _buffer(self, slot: int) -> ir.Value:
        return self.row[self.columns.buffers[slot]]

    def _integer(self, array: ir.Value, index: ir.Value) -> ir.Value:
        return self.b.load(self.e.element(array, index, I64))

    def _at(self, row: ir.Value, width: int, column: int) -> ir.Value:
        return self.b.add(self.b.mul(row, I64(width)), I64(column))

    def _of_job(self, slot: int) -> ir.Value:
        return self._at(self.job, SLOTS, slot)

    def _of_block(self, start: ir.Value, slot: int) -> ir.Value:
        within = self.b.udiv(self.b.sub(start, self.start), I64(BLOCK))
        return self._at(
            self.b.add(self.b.mul(self.number, I64(BLOCKS_PER_CHUNK)), within), SLOTS, slot
        )

    def _up_to(self, start: ir.Value, count: int, limit: ir.Value) -> ir.Value:
        stop = self.b.add(start, I64(count))
        return self.b.select(self.b.icmp_signed("<", stop, limit), stop, limit)
