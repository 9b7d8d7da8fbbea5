"""Addressing a chunk, which is the run of tiles in one tensor that a kernel's instance takes."""

from collections.abc import Callable
from typing import Any

import torch

from ...formats import dither
from ...formats.base import Extent
from ...formats.scaled16 import Scaled16
from .. import table
from ..program import Program
from .emitter import TYPES, TritonEmitter
from .tiles import TILE, VECTOR, BlockedTiles, FlatTiles

TILES_PER_CHUNK = 8
CHUNK = TILE * TILES_PER_CHUNK
ALIGNMENT = 16


def aligned_keys(program: Program) -> list[str]:
    """The tensors that must be aligned for a tile to be written in vectors."""
    return [key for key in program.keys(Extent.ELEMENT) if key in program.written]


class Chunk:
    """Its lines read the kernel's arguments, and the variable `chunk`."""

    def __init__(self, emitter: TritonEmitter, program: Program, vector: int, parts: int) -> None:
        self.e, self.program = emitter, program
        columns, line = table.columns(program), emitter.line
        line("job = tl.load(chunk_jobs + chunk).to(tl.int64)")
        line(f"row = rows + job * {len(columns)}")
        self._row = {key: emitter.name(f"tl.load(row + {i})") for key, i in columns.items()}
        line(f"begin = (chunk - tl.load(first_chunks + job)) * {CHUNK}")
        line(f"size, length = {self._row[table.SIZE]}, {self._row[table.ROW]}")
        self.tiles = (BlockedTiles if program.blocked else FlatTiles)(emitter, vector, parts)

    def for_tiles(self, condition: str, body: Callable[[], None]) -> None:
        """A loop over some tiles. `condition` can ask whether a tile is `whole` vectors."""
        e, aligned = self.e, self.e.name(self.aligned(*aligned_keys(self.program)))
        with e.block(f"for tile in range({TILES_PER_CHUNK})"):
            e.line(f"start = begin + tile * {TILE}")
            # Without blocks, a tensor is one row. `Schedule` has this condition for a chunk.
            e.line(f"whole = {aligned} & ((length % {VECTOR} == 0) | (start + {TILE} <= length))")
            with e.block(f"if (start < size) & ({condition})"):
                self.tiles.locate()
                body()

    def aligned(self, *keys: str) -> str:
        return f"(({' | '.join(self._row[key] for key in keys)}) & {ALIGNMENT - 1}) == 0"

    def pointer(self, key: str) -> str:
        return f"{self._row[key]}.to(tl.pointer_type({TYPES[self.program.tensors[key].dtype]}))"

    def scalar(self, key: str) -> Any:
        return self.e.symbol(f"tl.load({self.pointer(key)})", self.program.tensors[key].dtype)

    def setting(self, position: int) -> Any:
        width = dither.STREAMS + len(self.program.form.coefficients)
        index = f"{self._row[table.SETTING]} * {width} + {position}"
        return self.e.symbol(f"tl.load(settings + {index})", torch.int32)

    def load(self, key: str, surely_aligned: bool = True) -> Any:
        e, (dtype, extent) = self.e, self.program.tensors[key]

        def load(aligned: bool) -> str:
            return "tl.load({}, {})".format(*self.tiles.access(self.pointer(key), extent, aligned))

        if surely_aligned or self.tiles.vector == 1 or extent is Extent.BLOCK:
            return e.symbol(load(True), dtype)
        name = f"read{len(e.lines)}"
        for header, aligned in ((f"if {self.aligned(key)}", True), ("else", False)):
            with e.block(header):
                e.line(f"{name} = {load(aligned)}")
        return e.symbol(name, dtype)

    def store(self, key: str, value: Any, condition: str = "True") -> None:
        extent = self.program.tensors[key].extent
        pointers, mask = self.tiles.access(self.pointer(key), extent, aligned=True)
        if extent is Extent.BLOCK:
            # Each thread of a block has its number. In this shape, none has to hand it to another.
            pointers, mask = f"{pointers} + 0 * thread", f"{mask} & (thread == 0)"
        self.e.line(f"tl.store({pointers}, {value.handle}, {mask} & {condition})")

    def _of(self, row: str, fmt: Scaled16) -> str:
        return f"{row} * {self.program.peak_count} + {self.program.rescaled.index(fmt)}"

    def of_job(self, fmt: Scaled16) -> str:
        """A moment's position in `peaks` and `first_shifts`."""
        return self._of("job", fmt)

    def tile_shift(self, fmt: Scaled16, tile: str = "tile") -> str:
        return f"shifts + {self._of(f'(chunk * {TILES_PER_CHUNK} + {tile})', fmt)}"
