"""The CPU kernel.

Every thread runs the same function, which takes chunks from a shared counter until none are left.
Tiles are fixed by position, so the result does not depend on which thread ran what.

The `UPDATE` pass writes the weights and the moments, and finds the peaks. The `RESCALE` pass writes
each tensor's final scale, and re-encodes the tiles that used a temporary one.
"""

from functools import partial
from typing import Any

import torch
from llvmlite import ir

from ...formats import dither
from ...formats.scaled16 import Scaled16
from ..program import Program
from ..tile_step import Fixed
from . import blocked
from .chunk import Chunk, Field
from .emitter import FIRST, I32, I64, LLVMEmitter, Span
from .extreme import Extreme
from .flat import FlatTile

UPDATE, RESCALE = 0, 1


def emit(emitter: LLVMEmitter, argument: ir.Value, program: Program) -> None:
    """Write the body of the kernel."""
    builder = emitter.builder
    take, run, wait, done = map(builder.append_basic_block, ("take", "run", "wait", "done"))
    taken, finished, *cells = (emitter.element(argument, I64(name.value), I64) for name in Field)
    fields = dict(zip(list(Field)[2:], map(builder.load, cells), strict=True))
    count = fields[Field.CHUNK_COUNT]
    builder.branch(take)
    builder.position_at_end(take)
    number = builder.atomic_rmw("add", taken, I64(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", number, count), run, wait)
    builder.position_at_end(run)
    chunk = Chunk(emitter, program, fields, number)
    with builder.if_else(builder.icmp_signed("==", fields[Field.PASS], I64(UPDATE))) as (yes, no):
        with yes:
            _update(chunk)
        with no:
            _rescale(chunk)
    builder.atomic_rmw("add", finished, I64(1), "release")
    builder.branch(take)
    # No call returns while another thread is still writing.
    builder.position_at_end(wait)
    busy = builder.icmp_signed("<", builder.load_atomic(finished, "acquire", 8), count)
    builder.cbranch(busy, wait, done)
    builder.position_at_end(done)


def _update(chunk: Chunk) -> None:
    e, formats, scalars = chunk.e, chunk.program.rescaled, chunk.scalars()
    firsts = {fmt: fmt.first_shift(scalars[fmt.scale_key]) for fmt in formats}
    with chunk.b.if_then(chunk.is_first):
        for fmt, first in firsts.items():
            e.store(chunk.argument[Field.FIRST_SHIFTS], chunk.of_job(fmt), first.to(torch.int8))
    peaks = {fmt: Extreme(e) for fmt in formats}

    def finish(fmt: Scaled16, peak: Any, shift: Any) -> None:
        peaks[fmt].add(FIRST, peak)
        e.store(chunk.argument[Field.SHIFTS], chunk.of_tile(tile, fmt), shift.to(torch.int8))

    with chunk.tiles() as tile:
        if chunk.program.blocked:
            blocked.write(chunk, tile, Fixed(scalars, chunk.coefficients, firsts), finish)
        else:
            for fmt, (peak, shift) in FlatTile(chunk, tile, firsts).run(scalars).items():
                finish(fmt, peak, shift)
    for fmt, extreme in peaks.items():
        pointer = e.element(chunk.argument[Field.PEAKS], chunk.of_job(fmt).index, I32)
        chunk.b.atomic_rmw("max", pointer, extreme.value().view(torch.int32).handle, "monotonic")


def _rescale(chunk: Chunk) -> None:
    e, argument = chunk.e, chunk.argument

    def move(fmt: Scaled16, own: Any, final: Any, span: Span) -> None:
        phase = chunk.phase(dither.SHIFT_STREAM, span)
        moved = fmt.move(chunk.load(fmt.key, span), own, final, phase)
        chunk.store(fmt.key, span, moved)

    one = e.number(1.0, torch.float32)
    scales = dict.fromkeys(chunk.program.unit_scales, one)
    for fmt in chunk.program.rescaled:
        peak = e.load(argument[Field.PEAKS], chunk.of_job(fmt), torch.float32)
        first = e.load(argument[Field.FIRST_SHIFTS], chunk.of_job(fmt), torch.int8)
        final = fmt.final_shift(peak, first.to(torch.int32))
        scales[fmt.scale_key] = fmt.scale(final)
        with chunk.tiles() as tile:
            own = e.load(argument[Field.SHIFTS], chunk.of_tile(tile, fmt), torch.int8).to(
                torch.int32
            )
            with chunk.b.if_then((own != final).handle):
                chunk.elements(tile.start, tile.stop, partial(move, fmt, own, final))
    with chunk.b.if_then(chunk.is_first):
        for key, scale in scales.items():
            chunk.store(key, FIRST, scale)
