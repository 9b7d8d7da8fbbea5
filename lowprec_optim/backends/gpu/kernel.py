"""The source of a program's GPU kernels.

Each instance takes one chunk, a few tiles of one tensor. `update` takes the short path through the
tiles that it can write in vectors. `update_unusual` takes the full path through those that failed a
check there, and `update_edges` through all the others. They are three kernels, because one would
need the registers of the largest. `rescale` writes each tensor's final scale, and re-encodes the
tiles that used a temporary one.
"""

from functools import cache, partial
from typing import Any

import torch

from ...formats import dither
from ...formats.base import Extent
from ...formats.bits import from_bits, to_bits
from ...formats.scaled16 import Scaled16
from ..graph import Node
from ..program import Program
from ..tile_step import REDUCTIONS, Fixed, TileStep, is_bound
from .arithmetic import GpuGraph
from .chunk import TILES_PER_CHUNK, Chunk
from .emitter import TritonEmitter
from .tiles import TILE, VECTOR

ARGUMENTS = {
    "rows": "*i64",
    "settings": "*i32",
    "peaks": "*i32",  # The bits of fp32 [job, rescaled moment], zeros at first.
    "taken": "*i32",  # [chunk, kernel], zeros at first.
    "unusual": "*i32",  # [chunk], with a bit for each tile that `update` has left out.
    "chunk_jobs": "*i32",
    "first_chunks": "*i32",  # [job]
    "edges": "*i32",  # The chunks that have work for `update_edges`.
    "first_shifts": "*i8",  # [job, rescaled moment]
    "shifts": "*i8",  # [chunk, tile, rescaled moment]
    "first": "i32",  # The position of instance 0, among the chunks or the edges.
}
KERNELS = ("update", "update_unusual", "update_edges", "rescale")


def threads(program: Program, name: str) -> int:
    """The threads of an instance. Each thread of a block repeats the work on the block's numbers,
    so fewer are quicker. Only the short path on narrow tensors has the registers for two vectors a
    thread, and only there is arithmetic the limit.
    """
    width = sum(program.tensors[key].dtype.itemsize for key in program.keys(Extent.ELEMENT))
    return TILE // VECTOR // (2 if program.blocked and name == "update" and width <= 6 else 1)


def source(program: Program, nvidia: bool) -> str:
    e = TritonEmitter(nvidia)
    for position, name in enumerate(KERNELS):
        e.line(f"@triton.jit(do_not_specialize={list(ARGUMENTS)})")
        with e.block(f"def {name}({', '.join(ARGUMENTS)})"):
            e.line("chunk = tl.program_id(0).to(tl.int64) + first")
            if name == "update_edges":
                e.line("chunk = tl.load(edges + chunk).to(tl.int64)")
            elif name == "rescale" and not program.rescaled:  # There are only scales to write.
                e.line("chunk = tl.load(first_chunks + chunk).to(tl.int64)")
            has_work = "tl.load(unusual + chunk) != 0" if name == "update_unusual" else "True"
            # A launch that a signal handler interrupted is repeated, and must then do nothing.
            claim = f'tl.atomic_max(taken + chunk * {len(KERNELS)} + {position}, 1, sem="relaxed")'
            with e.block(f"if {has_work}"), e.block(f"if {claim} == 0"):
                vector = VECTOR if name in ("update", "update_unusual") else 1
                chunk = Chunk(e, program, vector, parts=TILE // VECTOR // threads(program, name))
                _rescale(chunk) if name == "rescale" else _update(chunk, name)
    return "\n".join(e.lines) + "\n"


def _update(chunk: Chunk, name: str) -> None:
    e, program = chunk.e, chunk.program
    scalars = {key: chunk.scalar(key) for key in program.keys(Extent.TENSOR)}
    count = dither.STREAMS + len(program.form.coefficients)
    setting = [chunk.setting(position) for position in range(count)]
    firsts = {fmt: fmt.first_shift(scalars[fmt.scale_key]) for fmt in program.rescaled}
    for fmt, first in firsts.items():
        narrow: Any = first.to(torch.int8)
        e.line(f"tl.store(first_shifts + {chunk.of_job(fmt)}, {narrow.handle}, begin == 0)")
        e.line(f"{_peak(chunk, fmt)} = tl.full((), 0, tl.int32)")
    fixed = Fixed(scalars, [from_bits(bits) for bits in setting[dither.STREAMS :]], firsts)
    step = partial(_step, chunk, fixed, setting[: dither.STREAMS], short=name == "update")
    if name == "update":
        e.line("left_out = tl.full((), -1, tl.int32)")
        # DDP's and FSDP2's gradients are views into one buffer, and so may not be aligned.
        with e.block(f"if {chunk.aligned(*program.keys(Extent.ELEMENT))}"):
            e.line("left_out = tl.full((), 0, tl.int32)")
            chunk.for_tiles("whole", step)
        e.line("tl.store(unusual + chunk, left_out)")
    elif name == "update_unusual":
        chunk.for_tiles("whole & (tl.load(unusual + chunk) >> tile & 1 != 0)", step)
    else:
        chunk.for_tiles("~whole", step)
    for fmt in program.rescaled:
        e.line(f'tl.atomic_max(peaks + {chunk.of_job(fmt)}, {_peak(chunk, fmt)}, sem="relaxed")')


def _peak(chunk: Chunk, fmt: Scaled16) -> str:
    return f"peak{chunk.program.rescaled.index(fmt)}"


def _step(chunk: Chunk, fixed: Fixed, offsets: list[Any], short: bool) -> None:
    e, program, tiles, graph = chunk.e, chunk.program, chunk.tiles, GpuGraph(chunk.e, short)
    # What is only read comes last: its load may have a branch, which would hold up the others.
    keys = sorted(program.tensors, key=lambda key: key not in program.written)
    loaded = {
        key: chunk.load(key, surely_aligned=short or key in program.written)
        for key in keys
        if key not in fixed.scalars
    }

    def phase(stream: int) -> Any:
        return graph.input(torch.int32, partial(tiles.phase, offsets[stream]))

    @cache
    def value(node: Node) -> Any:
        if node.op in REDUCTIONS:
            return tiles.reduce(node.op, value(*node.operands))
        return node.source() if node.source else graph.compute(node, value)

    def holds(check: Node) -> Any:
        if is_bound(check):
            return tiles.bounded(check.op, *map(value, check.operands))
        return value(check)

    step = TileStep(graph, program, fixed, loaded.__getitem__, cache(phase))
    failed, results = e.symbol(e.constant(0, torch.int32), torch.int32), {}
    # Whatever is finished before a reduction frees the registers of its operands.
    for node in sorted([*step.checks, *step.results.values()], key=lambda node: node.depth):
        if node in step.checks:
            failed = e.opaque(torch.where(tiles.everywhere(holds(node), node.extent), failed, 1))
        else:
            results[node] = e.opaque(value(node))
    e.line(f"passed = {tiles.nowhere(failed) if step.checks else True}")
    if program.blocked and not step.checks:
        # Triton may have every warp load all blocks' numbers. With checks, their sum is a barrier.
        e.line("tl.debug_barrier()")
    for key, node in step.results.items():
        chunk.store(key, results[node], "passed")
    for fmt, node in step.peaks.items():
        bits: Any = to_bits(value(node))
        e.line(f"{_peak(chunk, fmt)} = tl.maximum({_peak(chunk, fmt)}, passed * {bits.handle})")
        shift: Any = fmt.tile_shift(value(node), fixed.first_shifts[fmt]).to(torch.int8)
        e.line(f"tl.store({chunk.tile_shift(fmt)}, {shift.handle})")
    if short:
        e.line("left_out |= tl.where(passed, 0, 1 << tile)")


def _rescale(chunk: Chunk) -> None:
    e = chunk.e

    def move(fmt: Scaled16, final: Any) -> None:
        own = e.symbol(f"tl.load({chunk.tile_shift(fmt)})", torch.int8).to(torch.int32)
        with e.block(f"if {(own != final).handle}"):
            phase = chunk.tiles.phase(chunk.setting(dither.SHIFT_STREAM))
            chunk.store(fmt.key, fmt.move(chunk.load(fmt.key), own, final, phase))

    one = e.symbol(e.constant(1.0, torch.float32), torch.float32)
    scales = dict.fromkeys(chunk.program.unit_scales, one)
    for fmt in chunk.program.rescaled:
        peak = from_bits(e.symbol(f"tl.load(peaks + {chunk.of_job(fmt)})", torch.int32))
        first = e.symbol(f"tl.load(first_shifts + {chunk.of_job(fmt)})", torch.int8)
        final = fmt.final_shift(peak, first.to(torch.int32))
        # One load tells that, as nearly always, no tile of the chunk has to move.
        tile = e.name(f"tl.arange(0, {TILES_PER_CHUNK})")
        used = f"begin + {tile} * {TILE} < size"
        own = e.symbol(f"tl.load({chunk.tile_shift(fmt, tile)}, mask={used})", torch.int8)
        moved = own.to(torch.int32) != final
        with e.block(f"if tl.max((({used}) & {moved.handle}).to(tl.int32), 0) > 0"):
            chunk.for_tiles("True", partial(move, fmt, final))
        scales[fmt.scale_key] = fmt.scale(final)
    for key, scale in scales.items():
        e.line(f"tl.store({chunk.pointer(key)}, {scale.handle}, mask=begin == 0)")
