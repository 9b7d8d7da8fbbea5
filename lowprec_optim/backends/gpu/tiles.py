"""Where a tile's elements are, in memory and among the threads, as lines of Triton source.

A tile has the shape [part, block, thread, element]. A thread holds a vector of elements in each
part, so a reduction along those two dimensions takes no exchange between threads. Without blocks,
the whole tile counts as one.

The lines read the kernel's variables `size` and `length`, from the job's row, `begin`, the chunk's
position, and `tile` and `start`, the tile's number and position.
"""

import math
from typing import Any

import torch

from ...formats import dither
from ...formats.base import Extent
from ...formats.blocks import BLOCK
from ..tile_step import BLOCK_MIN, TILE_MAX
from .emitter import TritonEmitter

TILE = 1024
VECTOR = 8
"""The elements in one 16-byte load of a 16-bit buffer."""
_PART, _BLOCK, _THREAD, _ELEMENT = range(4)


def _indices(count: int, dim: int) -> str:
    index = ", ".join(":" if each == dim else "None" for each in range(4))
    return f"tl.arange(0, {count})[{index}]"


class FlatTiles:
    """Runs of elements that begin and end at a multiple of `vector`, which is `VECTOR` or 1."""

    block = TILE

    def __init__(self, emitter: TritonEmitter, vector: int, parts: int) -> None:
        self.e, self.vector, width = emitter, vector, self.block // parts
        emitter.line(f"part = {_indices(parts, _PART)} * {width}")
        emitter.line(f"thread = {_indices(width // vector, _THREAD)}")
        emitter.line(f"element = {_indices(vector, _ELEMENT)}")
        self._begin()

    def _begin(self) -> None:
        """Set `origin`, the index of the chunk's first element."""
        self.e.line("origin = begin")

    def _measure(self) -> None:
        """Set each block's `count` of elements, and the `padding_before` it in the chunk."""
        self.e.line(f"count = tl.minimum(size - start, {TILE}).to(tl.int32)")
        self.e.line("padding_before = 0")

    def locate(self) -> None:
        """Set `inside`, the mask of the vectors that exist, and each thread's `offset`."""
        e, blocks, vector = self.e, TILE // self.block, self.vector
        block = e.symbol(f"tile * {blocks} + {_indices(blocks, _BLOCK)}", torch.int32)
        e.line(f"block = {e.opaque(block).handle}")
        self._measure()
        e.line(f"inside = part + thread * {vector} < count")
        e.line(f"index = block * {self.block} + thread * {vector}")
        # Triton makes vector loads only if it can tell that an offset is a multiple of a vector.
        e.line(f"offset = index - (padding_before >> {vector.bit_length() - 1}) * {vector}")

    def access(self, pointer: str, extent: Extent, aligned: bool) -> tuple[str, str]:
        """The pointers to the tile's part of a tensor, and their mask."""
        if extent is Extent.BLOCK:
            return f"{pointer} + begin // {BLOCK} + block", "(count > 0)"
        base = self.e.name(f"{pointer} + origin")
        base = f"tl.multiple_of({base}, 16)" if aligned and self.vector > 1 else base
        return f"{base} + offset + (part + element)", "inside"

    def phase(self, offset: Any) -> Any:
        """The dither of a stream. Its index counts short blocks as whole."""
        e, indices = self.e, ("begin.to(tl.int32) + index", "part + element")
        thread, within = (dither.walk(e.symbol(index, torch.int32)) for index in indices)
        return e.opaque(thread + offset) + within

    def reduce(self, op: str, sizes: Any) -> Any:
        """One of `REDUCTIONS`."""
        e, smallest = self.e, op == BLOCK_MIN
        found = e.extreme(sizes, smallest, _ELEMENT)
        found = torch.where(e.symbol("inside", torch.bool), found, math.inf if smallest else 0.0)
        for dim in [None] if op == TILE_MAX else [_PART, _THREAD]:
            found = e.extreme(found, smallest, dim)
        return found

    def bounded(self, op: str, values: Any, bound: Any) -> Any:
        """Whether all elements of each vector compare with a bound as `op` says."""
        most, least = (self.e.extreme(values, smallest, _ELEMENT) for smallest in (False, True))
        if op in ("lt", "le"):
            return getattr(most, op)(bound)
        return getattr(least, op)(bound) & ~most.isnan()

    def everywhere(self, condition: Any, extent: Extent) -> Any:
        """Whether a condition holds for all the elements that a thread has."""
        if extent is not Extent.ELEMENT:
            return condition
        holds = (condition | ~self.e.symbol("inside", torch.bool)).to(torch.int32)
        for dim in (_ELEMENT, _PART):
            holds = self.e.extreme(holds, True, dim)
        return holds != 0

    def nowhere(self, flags: Any) -> str:
        """Whether some int32 flags are 0 in all blocks that exist."""
        return f"tl.max(tl.where(count + 0 * block > 0, {flags.handle}, 0)) == 0"


class BlockedTiles(FlatTiles):
    """Blocks are numbered from the chunk's first."""

    block = BLOCK

    def _begin(self) -> None:
        line = self.e.line
        line(f"per_row = ((length + {BLOCK - 1}) // {BLOCK}).to(tl.int32)")
        line(f"padding = (-length & {BLOCK - 1}).to(tl.int32)")
        line(f"first_block = (begin // {BLOCK}).to(tl.int32)")
        line("origin = begin - (first_block // per_row).to(tl.int64) * padding")
        line(f"blocks = (size // {BLOCK}).to(tl.int32) - first_block")
        # A chunk may begin in the middle of a row. These of its blocks complete that row.
        line("in_first_row = per_row - first_block % per_row")
        # `n * inverse >> 16` is `n // per_row` for any n below 256, and a chunk has 64 blocks.
        line("inverse = 65536 // per_row + 1")

    def _measure(self) -> None:
        line = self.e.line
        # These count the rows that end before a block, and by its end. A row's last block is short.
        for name, block in (("rows_before", "block"), ("rows_through", "block + 1")):
            beyond = f"({block} - in_first_row)"
            line(f"{name} = tl.where({beyond} < 0, 0, ({beyond} * inverse >> 16) + 1)")
        line(f"length_here = {BLOCK} - (rows_through - rows_before) * padding")
        line("count = tl.where(block < blocks, length_here, 0)")
        line("padding_before = rows_before * padding")
