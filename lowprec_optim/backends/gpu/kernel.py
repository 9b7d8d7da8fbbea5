"""The source of a program's GPU kernels.

Each instance takes one chunk, a few tiles of one tensor. `update` steps the whole tiles of aligned
tensors with vector loads, each at a shift that it fits into. `update_edges` steps the others; in
one kernel its masks would double the registers of all. `rescale` writes each tensor's final scale,
and re-encodes the tiles that used a temporary one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...formats import dither
from ...formats.base import Extent
from ...formats.bits import finite_size, from_bits, to_bits
from ...formats.scaled16 import Scaled16
from .. import table
from ..program import Program
from .emitter import TYPES, TritonEmitter

TILE = 1024
THREADS = 128
"""8 elements a thread: one 16-byte load of a 16-bit buffer. 16 would need too many registers."""
TILES_PER_CHUNK = 8
CHUNK = TILE * TILES_PER_CHUNK

ARGUMENTS = {
    "rows": "*i64",
    "settings": "*i32",
    "chunk_jobs": "*i32",
    "first_chunks": "*i64",
    "peaks": "*i32",  # The bits of fp32 [job, rescaled moment], zeros at first.
    "taken": "*i32",  # [chunk, kernel], zeros at first.
    "first_shifts": "*i8",  # [job, rescaled moment]
    "shifts": "*i8",  # [chunk, tile, rescaled moment]
    "edges": "*i32",  # The chunks that have work for `update_edges`.
    "first": "i32",  # The place of instance 0, among the chunks or the edges.
}


def source(program: Program, nvidia: bool) -> str:
    emitter = TritonEmitter(nvidia)
    emitter.line("import triton")
    emitter.line("import triton.language as tl")
    for place, (name, write) in enumerate(KERNELS.items()):
        emitter.line('@triton.jit(do_not_specialize=["first"])')
        with emitter.block(f"def {name}({', '.join(ARGUMENTS)})"):
            chunk = _Chunk(emitter, program, name)
            # A launch that a signal handler interrupted is repeated, and must then do nothing.
            claim = f'tl.atomic_max(taken + chunk * {len(KERNELS)} + {place}, 1, sem="relaxed")'
            with emitter.block(f"if {claim} == 0"):
                emitter.line("pass")
                write(chunk)
    return "\n".join(emitter.lines) + "\n"


class _Chunk:
    """One instance's work. It is also the `Ops` of the tile that it is at."""

    def __init__(self, emitter: TritonEmitter, program: Program, name: str) -> None:
        self.e, self.program, self.masked = emitter, program, name != "update"
        self.takes = {"update": "whole", "update_edges": "(start < size) & ~whole"}.get(
            name, "start < size"
        )
        columns, line = table.columns(program), emitter.line
        line("chunk = tl.program_id(0).to(tl.int64) + first")
        if name == "update_edges":
            line("chunk = tl.load(edges + chunk).to(tl.int64)")
        line("job = tl.load(chunk_jobs + chunk).to(tl.int64)")
        line(f"row = rows + job * {len(columns)}")
        self.row = {key: emitter.name(f"tl.load(row + {place})") for key, place in columns.items()}
        line(f"begin = (chunk - tl.load(first_chunks + job)) * {CHUNK}")
        line(f"size = {self.row[table.SIZE]}")
        width = dither.STREAMS + len(program.form.coefficients)
        line(f"setting = settings + {self.row[table.SETTING]} * {width}")
        line(f"lane = tl.arange(0, {TILE})")
        addresses = [self.row[key] for key in program.keys(Extent.ELEMENT)]
        line(f"aligned = (({' | '.join(addresses)}) & 15) == 0")

    def update(self) -> None:
        e, program = self.e, self.program
        scalars = {
            key: e.symbol(f"tl.load({self._pointer(key)})", program.tensors[key].dtype)
            for key in program.keys(Extent.TENSOR)
        }
        places = range(dither.STREAMS, dither.STREAMS + len(program.form.coefficients))
        coefficients = [from_bits(self._setting(place)) for place in places]
        self.firsts = {fmt: fmt.first_shift(scalars[fmt.scale_key]) for fmt in program.rescaled}
        for fmt, first in self.firsts.items():
            narrow: Any = first.to(torch.int8)
            e.line(f"tl.store(first_shifts + {self._of('job', fmt)}, {narrow.handle}, begin == 0)")
            e.line(f"{self._peak(fmt)} = tl.full((), 0, tl.int32)")

        def step() -> None:
            tensors = scalars | {key: self._load(key) for key in program.keys(Extent.ELEMENT)}
            results = program.encode(program.advance(tensors, coefficients), tensors, self)
            for key, result in results.items():
                if key not in scalars:
                    self._store(key, result)

        self._tiles(step)
        for fmt in program.rescaled:
            e.line(
                f'tl.atomic_max(peaks + {self._of("job", fmt)}, {self._peak(fmt)}, sem="relaxed")'
            )

    def phase(self, stream: int) -> Any:
        start, lane = (self.e.symbol(each, torch.int32) for each in ("start.to(tl.int32)", "lane"))
        return dither.walk(lane) + (dither.walk(start) + self._setting(stream))

    def shift(self, fmt: Any, value: Any) -> Any:
        bits: Any = to_bits(finite_size(value))
        inside = f"tl.where(inside, {bits.handle}, 0)" if self.masked else bits.handle
        peak = self.e.symbol(f"tl.max({inside}, 0)", torch.int32)
        self.e.line(f"{self._peak(fmt)} = tl.maximum({self._peak(fmt)}, {peak.handle})")
        shift = fmt.tile_shift(from_bits(peak), self.firsts[fmt])
        self.e.line(f"tl.store({self._tile_shift(fmt)}, {shift.to(torch.int8).handle})")
        return shift

    def rescale(self) -> None:
        e = self.e
        one = e.symbol(e.constant(1.0, torch.float32), torch.float32)
        scales = dict.fromkeys(self.program.unit_scales, one)
        for fmt in self.program.rescaled:
            peak = from_bits(e.symbol(f"tl.load(peaks + {self._of('job', fmt)})", torch.int32))
            first = e.symbol(f"tl.load(first_shifts + {self._of('job', fmt)})", torch.int8)
            final = fmt.final_shift(peak, first.to(torch.int32))
            # One load tells that, as nearly always, no tile of the chunk has to move.
            tile = e.name(f"tl.arange(0, {TILES_PER_CHUNK})")
            used = f"begin + {tile} * {TILE} < size"
            own = e.symbol(f"tl.load({self._tile_shift(fmt, tile)}, mask={used})", torch.int8)
            moved = own.to(torch.int32) != final
            with e.block(f"if tl.max((({used}) & {moved.handle}).to(tl.int32), 0) > 0"):
                self._tiles(partial(self._move, fmt, final))
            scales[fmt.scale_key] = fmt.scale(final)
        for key, scale in scales.items():
            e.line(f"tl.store({self._pointer(key)}, {scale.handle}, mask=begin == 0)")

    def _move(self, fmt: Scaled16, final: Any) -> None:
        own = self.e.symbol(f"tl.load({self._tile_shift(fmt)})", torch.int8).to(torch.int32)
        with self.e.block(f"if {(own != final).handle}"):
            phase = self.phase(dither.SHIFT_STREAM)
            self._store(fmt.key, fmt.move(self._load(fmt.key), own, final, phase))

    def _tiles(self, body: Callable[[], None]) -> None:
        e = self.e
        with e.block(f"for tile in range({TILES_PER_CHUNK})"):
            e.line(f"start = begin + tile * {TILE}")
            e.line(f"whole = aligned & (start + {TILE} <= size)")
            with e.block(f"if {self.takes}"):
                e.line(f"inside = lane < tl.minimum(size - start, {TILE}).to(tl.int32)")
                body()

    def _pointer(self, key: str) -> str:
        return f"{self.row[key]}.to(tl.pointer_type({TYPES[self.program.tensors[key].dtype]}))"

    def _pointers(self, key: str) -> str:
        base = self.e.name(f"{self._pointer(key)} + start")
        return f"{base} + lane" if self.masked else f"tl.multiple_of({base}, 16) + lane"

    def _load(self, key: str) -> Any:
        mask, dtype = ", mask=inside, other=0" * self.masked, self.program.tensors[key].dtype
        return self.e.symbol(f"tl.load({self._pointers(key)}{mask})", dtype)

    def _store(self, key: str, value: Any) -> None:
        mask = ", mask=inside" * self.masked
        self.e.line(f"tl.store({self._pointers(key)}, {value.handle}{mask})")

    def _setting(self, place: int) -> Any:
        return self.e.symbol(f"tl.load(setting + {place})", torch.int32)

    def _peak(self, fmt: Scaled16) -> str:
        return f"peak{self.program.rescaled.index(fmt)}"

    def _of(self, row: str, fmt: Scaled16) -> str:
        return f"{row} * {self.program.peak_count} + {self.program.rescaled.index(fmt)}"

    def _tile_shift(self, fmt: Scaled16, tile: str = "tile") -> str:
        return f"shifts + {self._of(f'(chunk * {TILES_PER_CHUNK} + {tile})', fmt)}"


KERNELS = {"update": _Chunk.update, "update_edges": _Chunk.update, "rescale": _Chunk.rescale}
