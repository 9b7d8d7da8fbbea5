"""Where a tile's elements are in memory, as lines of Triton source.

Each class reads the kernel's variables `size` and `length`, from the job's row, and `start`, the
tile's position. It sets `inside`, the mask of the elements that exist.
"""

from typing import Any

import torch

from ...formats import dither
from ...formats.bits import INFINITY, from_bits, to_bits
from ...formats.blocks import BLOCK
from .emitter import TritonEmitter

TILE = 1024
THREADS = 128
VECTOR = TILE // THREADS
"""8 elements a thread: one 16-byte load of a 16-bit buffer. 16 would need too many registers."""


class FlatTile:
    """A run of elements. With `vectors`, it begins and ends at a multiple of `VECTOR`."""

    def __init__(self, emitter: TritonEmitter, vectors: bool) -> None:
        self.e, self.vectors = emitter, vectors
        self._locate()
        # Triton makes vector loads only if it can tell that the mask is the same over a vector.
        emitter.line(
            f"inside = lane // {VECTOR} < count // {VECTOR}" if vectors else "inside = lane < count"
        )

    def _locate(self) -> None:
        self.e.line(f"lane = tl.arange(0, {TILE})")
        self.e.line(f"count = tl.minimum(size - start, {TILE}).to(tl.int32)")

    def elements(self, pointer: str, aligned: bool) -> str:
        """The pointers to the tile's part of a tensor."""
        base = self.e.name(f"{pointer} + start")
        return f"tl.multiple_of({base}, 16) + lane" if aligned else f"{base} + lane"

    def walk(self) -> Any:
        """The part of the dither's phase that is the same in every tile."""
        return dither.walk(self.e.symbol("lane", torch.int32))

    def peak(self, sizes: Any) -> Any:
        """The bits of the largest of some sizes."""
        bits: Any = to_bits(sizes)
        return self.e.symbol(f"tl.max(tl.where(inside, {bits.handle}, 0), 0)", torch.int32)


class BlockedTile(FlatTile):
    """[block, element], so that a block's numbers are a column that broadcasts over it."""

    def _locate(self) -> None:
        line = self.e.line
        line(f"lane = tl.arange(0, {BLOCK})[None, :]")
        line(f"within = tl.arange(0, {TILE // BLOCK})[:, None]")
        line(f"block = (start // {BLOCK}).to(tl.int32) + within")
        line(f"per_row = ((length + {BLOCK - 1}) // {BLOCK}).to(tl.int32)")
        line("row_number = block // per_row")
        line(f"column = (block - row_number * per_row).to(tl.int64) * {BLOCK}")
        line(f"exists = block < (size // {BLOCK}).to(tl.int32)")
        line(f"count = tl.where(exists, tl.minimum(length - column, {BLOCK}).to(tl.int32), 0)")
        stride = f"(length // {VECTOR} * {VECTOR})" if self.vectors else "length"
        line(f"offset = row_number.to(tl.int64) * {stride} + column + lane")

    def elements(self, pointer: str, aligned: bool) -> str:
        base = self.e.name(pointer)
        return f"tl.multiple_of({base}, 16) + offset" if aligned else f"{base} + offset"

    def walk(self) -> Any:
        return dither.walk(self.e.symbol(f"within * {BLOCK} + lane", torch.int32))

    def extreme(self, sizes: Any, largest: bool) -> Any:
        """The largest or smallest size in each block. Sizes sort as their bits do."""
        bits: Any = to_bits(sizes)
        name, neutral = ("max", 0) if largest else ("min", INFINITY)
        found = f"tl.{name}(tl.where(inside, {bits.handle}, {neutral}), 1)[:, None]"
        return from_bits(self.e.symbol(found, torch.int32))

    def peak(self, sizes: Any) -> Any:
        bits: Any = to_bits(sizes)
        of_blocks = f"tl.max(tl.where(inside, {bits.handle}, 0), 1)"
        return self.e.symbol(f"tl.max({of_blocks}, 0)", torch.int32)
