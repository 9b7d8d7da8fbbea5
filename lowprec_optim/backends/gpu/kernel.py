"""The source of a program's GPU kernels.

Each instance takes one chunk, a few blocks of one tensor. `update` steps the whole blocks of
aligned tensors with vector loads, each at a shift that it fits into. `update_edges` steps the
others; in one kernel its masks would double the registers of all. `settle` writes the scales and
moves the blocks that have another shift.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...storage import codec, dither, scales, weights
from ...storage.bits import from_bits, to_bits
from ..batch import SLOTS, Program
from ..table import Columns
from .emitter import TYPES, TritonEmitter

BLOCK = 1024
THREADS = 128
"""8 elements a thread: one 16-byte load of a 16-bit buffer. 16 would need too many registers."""
BLOCKS_PER_CHUNK = 8
CHUNK = BLOCK * BLOCKS_PER_CHUNK

ARGUMENTS = {
    "rows": "*i64",
    "settings": "*i32",
    "chunk_jobs": "*i32",
    "first_chunks": "*i64",
    "peaks": "*i32",  # The bits of fp32 [job, slot], zeros at first.
    "trials": "*i8",  # [job, slot]
    "shifts": "*i8",  # [chunk, block, slot]
    "edges": "*i32",  # The chunks that have work for `update_edges`.
    "first": "i32",  # The place of instance 0, among the chunks or the edges.
}


def source(program: Program, nvidia: bool) -> str:
    emitter = TritonEmitter(nvidia)
    emitter.line("import triton")
    emitter.line("import triton.language as tl")
    for name, write in KERNELS.items():
        emitter.line('@triton.jit(do_not_specialize=["first"])')
        with emitter.block(f"def {name}({', '.join(ARGUMENTS)})"):
            write(_Chunk(emitter, program, name))
    return "\n".join(emitter.lines) + "\n"


class _Chunk:
    def __init__(self, emitter: TritonEmitter, program: Program, name: str) -> None:
        self.e, self.program, self.columns = emitter, program, Columns(program)
        self.scaled = {slot: fmt for slot, fmt in enumerate(program.formats) if fmt.scaled}
        self.masked = name != "update"
        self.takes = {"update": "whole", "update_edges": "(start < size) & ~whole"}.get(
            name, "start < size"
        )
        columns, line = self.columns, emitter.line
        line("chunk = tl.program_id(0).to(tl.int64) + first")
        if name == "update_edges":
            line("chunk = tl.load(edges + chunk).to(tl.int64)")
        line("job = tl.load(chunk_jobs + chunk).to(tl.int64)")
        line(f"row = rows + job * {columns.width}")
        line(f"begin = (chunk - tl.load(first_chunks + job)) * {CHUNK}")
        line(f"size = tl.load(row + {columns.size})")
        width = dither.STREAMS + program.coefficient_count
        line(f"setting = settings + tl.load(row + {columns.setting}) * {width}")
        line(f"lane = tl.arange(0, {BLOCK})")
        self.addresses = [
            emitter.name(f"tl.load(row + {column})") for column in range(columns.tensor_count)
        ]
        line(f"aligned = (({' | '.join(self.addresses)}) & 15) == 0")

    def update(self) -> None:
        e, program = self.e, self.program
        old = [
            e.symbol(f"tl.load({self._scale(s)})", torch.float32)
            for s in range(len(program.formats))
        ]
        units = [scales.unit(scale, fmt) for scale, fmt in zip(old, program.formats, strict=True)]
        trials = {slot: scales.trial(old[slot], fmt) for slot, fmt in self.scaled.items()}
        coefficients = [
            from_bits(self._setting(dither.STREAMS + i)) for i in range(program.coefficient_count)
        ]
        for slot, trial in trials.items():
            narrow: Any = trial.to(torch.int8)
            e.line(f"tl.store(trials + {_of_job(slot)}, {narrow.handle}, mask=begin == 0)")
            e.line(f"peak{slot} = tl.full((), 0, tl.int32)")
        self._blocks(partial(self._advance, units, trials, coefficients))
        for slot in self.scaled:
            e.line(f'tl.atomic_max(peaks + {_of_job(slot)}, peak{slot}, sem="relaxed")')

    def _advance(self, units: list[Any], trials: dict[int, Any], coefficients: list[Any]) -> None:
        e, program, columns = self.e, self.program, self.columns
        master, values = program.advance(
            self._load(columns.WEIGHT, program.weight_dtype),
            self._load(columns.GRAD, program.grad_dtype),
            self._load(columns.low, program.low_dtype) if program.low_dtype else None,
            [
                self._load(columns.buffers[slot], fmt.dtype)
                for slot, fmt in enumerate(program.formats)
            ],
            units,
            coefficients,
        )
        phase = self._phase(dither.WEIGHT_STREAM)
        weight, low = weights.narrow(master, phase, program.weight_dtype, program.low_dtype)
        self._store(columns.WEIGHT, weight)
        if low is not None:
            self._store(columns.low, low)
        for slot, (value, fmt) in enumerate(zip(values, program.formats, strict=True)):
            if fmt.scaled:
                value = codec.bounded(value, fmt)
                sizes: Any = to_bits(codec.finite_size(value))
                inside = f"tl.where(inside, {sizes.handle}, 0)" if self.masked else sizes.handle
                peak = e.symbol(f"tl.max({inside}, 0)", torch.int32)
                e.line(f"peak{slot} = tl.maximum(peak{slot}, {peak.handle})")
                shift: Any = scales.for_block(from_bits(peak), trials[slot], fmt)
                e.line(f"tl.store(shifts + {_of_block(slot)}, {shift.to(torch.int8).handle})")
                value = codec.encode(value, shift, self._phase(dither.MOMENT_STREAM), fmt)
            self._store(columns.buffers[slot], value)

    def settle(self) -> None:
        e = self.e
        for slot, fmt in enumerate(self.program.formats):
            scale: Any = e.symbol(e.constant(1.0, torch.float32), torch.float32)
            if fmt.scaled:
                peak = from_bits(e.symbol(f"tl.load(peaks + {_of_job(slot)})", torch.int32))
                trial = e.symbol(f"tl.load(trials + {_of_job(slot)})", torch.int8).to(torch.int32)
                shift = scales.settle(peak, trial, fmt)
                # One load tells that, as nearly always, no block of the chunk has to move.
                block = e.name(f"tl.arange(0, {BLOCKS_PER_CHUNK})")
                used = f"begin + {block} * {BLOCK} < size"
                own = e.symbol(
                    f"tl.load(shifts + {_of_block(slot, block)}, mask={used})", torch.int8
                )
                moved = own.to(torch.int32) != shift
                with e.block(f"if tl.max((({used}) & {moved.handle}).to(tl.int32), 0) > 0"):
                    self._blocks(partial(self._move, slot, shift))
                scale = scales.from_shift(shift, fmt)
            e.line(f"tl.store({self._scale(slot)}, {scale.handle}, mask=begin == 0)")

    def _move(self, slot: int, shift: Any) -> None:
        column, fmt = self.columns.buffers[slot], self.scaled[slot]
        own = self.e.symbol(f"tl.load(shifts + {_of_block(slot)})", torch.int8).to(torch.int32)
        with self.e.block(f"if {(own != shift).handle}"):
            phase = self._phase(dither.SHIFT_STREAM)
            self._store(column, codec.move(self._load(column, fmt.dtype), own, shift, phase, fmt))

    def _blocks(self, body: Callable[[], None]) -> None:
        e = self.e
        with e.block(f"for block in range({BLOCKS_PER_CHUNK})"):
            e.line(f"start = begin + block * {BLOCK}")
            e.line(f"whole = aligned & (start + {BLOCK} <= size)")
            with e.block(f"if {self.takes}"):
                e.line(f"inside = lane < tl.minimum(size - start, {BLOCK}).to(tl.int32)")
                body()

    def _pointers(self, column: int, dtype: torch.dtype) -> str:
        base = self.e.name(f"{self.addresses[column]}.to(tl.pointer_type({TYPES[dtype]})) + start")
        return f"{base} + lane" if self.masked else f"tl.multiple_of({base}, 16) + lane"

    def _load(self, column: int, dtype: torch.dtype) -> Any:
        mask = ", mask=inside, other=0" * self.masked
        return self.e.symbol(f"tl.load({self._pointers(column, dtype)}{mask})", dtype)

    def _store(self, column: int, value: Any) -> None:
        mask = ", mask=inside" * self.masked
        self.e.line(f"tl.store({self._pointers(column, value.dtype)}, {value.handle}{mask})")

    def _scale(self, slot: int) -> str:
        return f"tl.load(row + {self.columns.scales[slot]}).to(tl.pointer_type(tl.float32))"

    def _setting(self, place: int) -> Any:
        return self.e.symbol(f"tl.load(setting + {place})", torch.int32)

    def _phase(self, stream: int) -> Any:
        start, lane = (self.e.symbol(each, torch.int32) for each in ("start.to(tl.int32)", "lane"))
        return dither.walk(lane) + (dither.walk(start) + self._setting(stream))


def _of_job(slot: int) -> str:
    return f"job * {SLOTS} + {slot}"


def _of_block(slot: int, block: str = "block") -> str:
    return f"(chunk * {BLOCKS_PER_CHUNK} + {block}) * {SLOTS} + {slot}"


KERNELS = {"update": _Chunk.update, "update_edges": _Chunk.update, "settle": _Chunk.settle}
