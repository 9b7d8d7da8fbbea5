"""The source of a program's GPU kernels.

Each instance takes one chunk, a few tiles of one tensor. `update` steps the tiles that it can write
in vectors, each at a shift that it fits into. `update_edges` steps the others; in one kernel its
masks would double the registers of all. `rescale` writes each tensor's final scale, and re-encodes
the tiles that used a temporary one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...formats import dither
from ...formats.base import Extent
from ...formats.bits import finite_size, from_bits
from ...formats.scaled16 import Scaled16
from .. import table
from ..program import Program
from .emitter import TYPES, TritonEmitter
from .tiles import TILE, VECTOR, BlockedTile, FlatTile

TILES_PER_CHUNK = 8
CHUNK = TILE * TILES_PER_CHUNK
ALIGNMENT = 16

ARGUMENTS = {
    "rows": "*i64",
    "settings": "*i32",
    "peaks": "*i32",  # The bits of fp32 [job, rescaled moment], zeros at first.
    "taken": "*i32",  # [chunk, kernel], zeros at first.
    "chunk_jobs": "*i32",
    "first_chunks": "*i32",  # [job]
    "edges": "*i32",  # The chunks that have work for `update_edges`.
    "first_shifts": "*i8",  # [job, rescaled moment]
    "shifts": "*i8",  # [chunk, tile, rescaled moment]
    "first": "i32",  # The position of instance 0, among the chunks or the edges.
}


def aligned_keys(program: Program) -> list[str]:
    """The tensors that must be aligned for `update`. It reads the others wherever they are."""
    return [key for key in program.keys(Extent.ELEMENT) if key in program.written]


def source(program: Program, nvidia: bool) -> str:
    emitter = TritonEmitter(nvidia)
    emitter.line("import triton")
    emitter.line("import triton.language as tl")
    for position, (name, write) in enumerate(KERNELS.items()):
        emitter.line(f"@triton.jit(do_not_specialize={list(ARGUMENTS)})")
        with emitter.block(f"def {name}({', '.join(ARGUMENTS)})"):
            chunk = _Chunk(emitter, program, name)
            # A launch that a signal handler interrupted is repeated, and must then do nothing.
            claim = f'tl.atomic_max(taken + chunk * {len(KERNELS)} + {position}, 1, sem="relaxed")'
            with emitter.block(f"if {claim} == 0"):
                emitter.line("pass")
                write(chunk)
    return "\n".join(emitter.lines) + "\n"


class _Chunk:
    """Writes one kernel instance's work, and serves as the program's `Ops` while it is traced."""

    tile: Any

    def __init__(self, emitter: TritonEmitter, program: Program, name: str) -> None:
        self.e, self.program, self.vectors = emitter, program, name == "update"
        self.takes = {"update": " & whole", "update_edges": " & ~whole"}.get(name, "")
        columns, line = table.columns(program), emitter.line
        line("chunk = tl.program_id(0).to(tl.int64) + first")
        if name == "update_edges":
            line("chunk = tl.load(edges + chunk).to(tl.int64)")
        elif name == "rescale" and not program.rescaled:  # There are only scales to write.
            line("chunk = tl.load(first_chunks + chunk).to(tl.int64)")
        line("job = tl.load(chunk_jobs + chunk).to(tl.int64)")
        line(f"row = rows + job * {len(columns)}")
        self.row = {
            key: emitter.name(f"tl.load(row + {position})") for key, position in columns.items()
        }
        line(f"begin = (chunk - tl.load(first_chunks + job)) * {CHUNK}")
        line(f"size, length = {self.row[table.SIZE]}, {self.row[table.ROW]}")
        width = dither.STREAMS + len(program.form.coefficients)
        line(f"setting = settings + {self.row[table.SETTING]} * {width}")
        line(f"aligned = {self._aligned(*aligned_keys(program))}")

    def update(self) -> None:
        e, program = self.e, self.program
        scalars = {
            key: e.symbol(f"tl.load({self._pointer(key)})", program.tensors[key].dtype)
            for key in program.keys(Extent.TENSOR)
        }
        positions = range(dither.STREAMS + len(program.form.coefficients))
        setting = [self._setting(position) for position in positions]
        self.offsets = setting[: dither.STREAMS]
        coefficients = [from_bits(bits) for bits in setting[dither.STREAMS :]]
        self.firsts = {fmt: fmt.first_shift(scalars[fmt.scale_key]) for fmt in program.rescaled}
        for fmt, first in self.firsts.items():
            narrow: Any = first.to(torch.int8)
            e.line(f"tl.store(first_shifts + {self._of('job', fmt)}, {narrow.handle}, begin == 0)")
            e.line(f"{self._peak(fmt)} = tl.full((), 0, tl.int32)")

        def step() -> None:
            # What is only read comes last: its load has a branch, which would hold up the others.
            keys = [key for key in program.tensors if key not in scalars]
            keys.sort(key=lambda key: key not in program.written)
            tensors = scalars | {key: self._load(key) for key in keys}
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
        return self._phase(self.offsets[stream])

    def _phase(self, offset: Any) -> Any:
        start = self.e.symbol("start.to(tl.int32)", torch.int32)
        return self.tile.walk() + (dither.walk(start) + offset)

    def block_max(self, sizes: Any) -> Any:
        return self.tile.extreme(sizes, largest=True)

    def block_min(self, sizes: Any) -> Any:
        return self.tile.extreme(sizes, largest=False)

    def shift(self, fmt: Any, value: Any) -> Any:
        peak = self.tile.peak(finite_size(value))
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
            phase = self._phase(self._setting(dither.SHIFT_STREAM))
            self._store(fmt.key, fmt.move(self._load(fmt.key), own, final, phase))

    def _tiles(self, body: Callable[[], None]) -> None:
        e, kind = self.e, BlockedTile if self.program.blocked else FlatTile
        with e.block(f"for tile in range({TILES_PER_CHUNK})"):
            e.line(f"start = begin + tile * {TILE}")
            # Without blocks, a tensor is one row. `Schedule` has this condition for a chunk.
            e.line(f"whole = aligned & ((length % {VECTOR} == 0) | (start + {TILE} <= length))")
            with e.block(f"if (start < size){self.takes}"):
                self.tile = kind(e, self.vectors)
                body()

    def _aligned(self, *keys: str) -> str:
        return f"(({' | '.join(self.row[key] for key in keys)}) & {ALIGNMENT - 1}) == 0"

    def _pointer(self, key: str) -> str:
        return f"{self.row[key]}.to(tl.pointer_type({TYPES[self.program.tensors[key].dtype]}))"

    def _pointers(self, key: str, aligned: bool) -> str:
        """The pointers to a tensor's part in this tile."""
        if self.program.tensors[key].extent is Extent.BLOCK:
            return f"{self._pointer(key)} + block"
        return str(self.tile.elements(self._pointer(key), aligned))

    def _mask(self, key: str) -> str:
        return "exists" if self.program.tensors[key].extent is Extent.BLOCK else "inside"

    def _load(self, key: str) -> Any:
        e, spec = self.e, self.program.tensors[key]

        def load(aligned: bool) -> str:
            return f"tl.load({self._pointers(key, aligned)}, mask={self._mask(key)})"

        if not self.vectors or key in self.program.written or spec.extent is Extent.BLOCK:
            return e.symbol(load(self.vectors), spec.dtype)
        # DDP's and FSDP2's gradients are views into one buffer, at any offset.
        name = f"read{len(e.lines)}"
        for header, aligned in ((f"if {self._aligned(key)}", True), ("else", False)):
            with e.block(header):
                e.line(f"{name} = {load(aligned)}")
        return e.symbol(name, spec.dtype)

    def _store(self, key: str, value: Any) -> None:
        pointers = self._pointers(key, self.vectors)
        self.e.line(f"tl.store({pointers}, {value.handle}, mask={self._mask(key)})")

    def _setting(self, position: int) -> Any:
        return self.e.symbol(f"tl.load(setting + {position})", torch.int32)

    def _peak(self, fmt: Scaled16) -> str:
        return f"peak{self.program.rescaled.index(fmt)}"

    def _of(self, row: str, fmt: Scaled16) -> str:
        return f"{row} * {self.program.peak_count} + {self.program.rescaled.index(fmt)}"

    def _tile_shift(self, fmt: Scaled16, tile: str = "tile") -> str:
        return f"shifts + {self._of(f'(chunk * {TILES_PER_CHUNK} + {tile})', fmt)}"


KERNELS = {"update": _Chunk.update, "update_edges": _Chunk.update, "rescale": _Chunk.rescale}
