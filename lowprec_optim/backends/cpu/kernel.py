"""The loops of the CPU kernel.

Every thread runs the same function, which takes chunks from a shared counter until none are left.
A chunk is a run of blocks in one tensor. Blocks are fixed by position, so the result does not
depend on which thread ran what.

In the `UPDATE` phase a block takes two loops. The first reads memory, writes the weights, and
leaves the new fp32 values of the moments in the cache. The second encodes them, now that their
peak is known. The `SETTLE` phase writes each scale, and moves the blocks that have another.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import torch
from llvmlite import ir

from ...storage import codec, dither, scales, weights
from ...storage.bits import from_bits
from ..batch import Program
from ..table import Columns
from .emitter import I32, I64, Largest, LLVMEmitter

LANES = 8
BLOCK = 1024
BLOCKS_PER_CHUNK = 32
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


def emit(builder: ir.IRBuilder, task: ir.Value, program: Program, native_fp16: bool) -> None:
    """Write the body of the kernel."""
    emitter = LLVMEmitter(builder, native_fp16)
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
        scratch = {slot: e.allocate(BLOCK) for slot in self.scaled}
        peaks = {slot: Largest(e, LANES) for slot in self.scaled}
        with self._blocks() as (start, stop):
            sizes = {slot: Largest(e, LANES) for slot in self.scaled}

            def advance(index: ir.Value, lanes: int) -> None:
                for slot, value in enumerate(self._advance(index, lanes, units)):
                    if slot in scratch:
                        e.store(scratch[slot], self.b.sub(index, start), value, lanes)
                        sizes[slot].add(value.abs(), lanes)
                    else:
                        e.store(self._buffer(slot), index, value.to(formats[slot].dtype), lanes)

            self._elements(start, stop, advance)
            shifts = {}
            for slot, fmt in self.scaled.items():
                peak = self._finite_peak(slot, scratch[slot], self.b.sub(stop, start), sizes[slot])
                peaks[slot].add(peak, 1)
                shifts[slot] = scales.for_block(peak, trials[slot], fmt)
                e.store(
                    self.task[Task.SHIFTS], self._of_block(start, slot), shifts[slot].to(torch.int8)
                )

            def encode(index: ir.Value, lanes: int) -> None:
                self._prefetch(index, lanes)
                for slot, fmt in self.scaled.items():
                    value = e.load(scratch[slot], self.b.sub(index, start), torch.float32, lanes)
                    phase = self._phase(index, lanes, dither.MOMENT_STREAMS[slot])
                    e.store(
                        self._buffer(slot),
                        index,
                        codec.encode(value, shifts[slot], phase, fmt),
                        lanes,
                    )

            self._elements(start, stop, encode)
        for slot, largest in peaks.items():
            pointer = e.element(self.task[Task.PEAKS], self._of_job(slot), I32)
            self.b.atomic_rmw("max", pointer, largest.value().view(torch.int32).handle, "monotonic")

    def _advance(self, index: ir.Value, lanes: int, units: list[Any]) -> list[Any]:
        """Update some weights, and return the new values of their moments."""
        e, row, program, columns = self.e, self.row, self.program, self.columns
        master, values = program.advance(
            e.load(row[columns.WEIGHT], index, program.weight_dtype, lanes),
            e.load(row[columns.GRAD], index, program.grad_dtype, lanes),
            e.load(row[columns.low], index, program.low_dtype, lanes)
            if program.low_dtype
            else None,
            [
                e.load(self._buffer(s), index, fmt.dtype, lanes)
                for s, fmt in enumerate(program.formats)
            ],
            units,
            self.coefficients,
        )
        phase = self._phase(index, lanes, dither.WEIGHT_STREAM)
        weight, low = weights.narrow(master, phase, program.weight_dtype, program.low_dtype)
        e.store(row[columns.WEIGHT], index, weight, lanes)
        if low is not None:
            e.store(row[columns.low], index, low, lanes)
        return values

    def _finite_peak(self, slot: int, scratch: ir.Value, count: ir.Value, sizes: Largest) -> Any:
        """The peak of a block. Only one that holds inf, NaN or nearly inf needs bounding."""
        fmt = self.scaled[slot]
        with self.b.if_then(
            self.b.not_((sizes.value() <= codec.ceiling(fmt)).handle), likely=False
        ):
            sizes.reset()

            def bound(index: ir.Value, lanes: int) -> None:
                value = codec.bounded(self.e.load(scratch, index, torch.float32, lanes), fmt)
                self.e.store(scratch, index, value, lanes)
                sizes.add(codec.finite_size(value), lanes)

            self._elements(I64(0), count, bound)
        return sizes.value()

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
                phase = self._phase(index, lanes, dither.SHIFT_STREAMS[slot])
                e.store(
                    self._buffer(slot), index, codec.move(stored, own, shift, phase, fmt), lanes
                )

            with self.b.if_then((own != shift).handle):
                self._elements(start, stop, move)

    def _prefetch(self, index: ir.Value, lanes: int) -> None:
        """Keep memory busy with the next block while this one is encoded from the cache."""
        if lanes > 1:
            program = self.program
            dtypes = [program.weight_dtype, program.grad_dtype, *(f.dtype for f in program.formats)]
            for column, dtype in enumerate([*dtypes, *filter(None, [program.low_dtype])]):
                self.e.prefetch(self.row[column], self.b.add(index, I64(BLOCK)), dtype)

    def _phase(self, index: ir.Value, lanes: int, stream: int) -> Any:
        walk = dither.walk(self.e.symbol(self.b.trunc(index, I32), torch.int32))
        if lanes == 1:
            return walk + self.offsets[stream]
        across = self.e.symbol(ir.VectorType(I32, lanes)(list(range(lanes))), torch.int32)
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
        return self._at(self.job, dither.SLOTS, slot)

    def _of_block(self, start: ir.Value, slot: int) -> ir.Value:
        within = self.b.udiv(self.b.sub(start, self.start), I64(BLOCK))
        return self._at(
            self.b.add(self.b.mul(self.number, I64(BLOCKS_PER_CHUNK)), within), dither.SLOTS, slot
        )

    def _up_to(self, start: ir.Value, count: int, limit: ir.Value) -> ir.Value:
        stop = self.b.add(start, I64(count))
        return self.b.select(self.b.icmp_signed("<", stop, limit), stop, limit)
