"""The `torch` backend: plain tensor operations, for any device.

Nothing here reads a value back from the device, and every number that changes between steps
reaches it as a tensor, so XLA compiles a step once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..formats import dither, piecewise
from ..formats.base import Extent, Format, compute_dtype
from ..formats.bits import finite_size, wrap
from ..formats.piecewise import Piece
from ..rules.base import Update
from ..tensors import xla
from ..transaction import Work, Write
from .program import WEIGHT, Job, Program, Send


def _indices(like: Tensor) -> Tensor:
    if xla.on_xla(like):
        return xla.indices(like)
    return torch.arange(like.numel(), dtype=torch.int32, device=like.device).view(like.shape)


def _piece_indices(piece: Piece, loaded: Tensor) -> Tensor:
    """The copies that fill a short block get their original's dither, and so its stored value."""
    indices = _indices(loaded) + wrap(piece.start)
    own = piece.shaped(WEIGHT, indices)
    return piece._replace(views={WEIGHT: own}).loaded(WEIGHT)


@dataclass
class TorchOps(piecewise.BlockOps):
    walk: Tensor
    offsets: Sequence[Tensor]
    shifts: dict[Format, Tensor]

    def phase(self, stream: int) -> Tensor:
        return self.walk + self.offsets[stream]

    def shift(self, fmt: Format, value: Tensor) -> Tensor:
        return self.shifts[fmt]


class TorchLaunch:
    """One job. It finds the new moments' peaks first and then stores them, so a tensor of several
    pieces or shards is computed twice.
    """

    def __init__(self, program: Program, job: Job, sharded: bool, send: Send) -> None:
        self._program, self._tensors, self._sharded = program, job.tensors, sharded
        dtype, device = compute_dtype(program.weight_dtype), job.tensors[WEIGHT].device
        self._coefficients = send(job.coefficients, dtype, device).unbind()
        self._offsets = send(dither.offsets(job.step), torch.int32, device).unbind()
        self._zero = send((0.0,), torch.float32, device)[0]
        self._pieces = list(piecewise.split(job.tensors, program.tensors))
        self._kept: Update | None = None

    def start(self) -> Work:
        formats = self._program.rescaled
        peaks: list[Tensor] = []
        for piece in self._pieces if formats else ():
            _, values = update = self._program.advance(piece.load(), self._coefficients)
            own = [finite_size(values[fmt.buffer.name]).max() for fmt in formats]
            peaks = list(map(torch.maximum, peaks, own)) if peaks else own
            if len(self._pieces) == 1 and not self._sharded:
                self._kept = update
        if peaks and peaks[0].dtype == torch.float64:
            peaks = [fmt.bounded(peak) for fmt, peak in zip(formats, peaks, strict=True)]
        self.peaks = torch.stack(peaks + [self._zero] * (self._program.peak_count - len(peaks)))
        return []

    def finish(self) -> Work:
        program, tensors = self._program, self._tensors
        shifts: dict[Format, Tensor] = {}
        scales = [Write(tensors[key].fill_, 1.0) for key in program.unit_scales]
        for fmt, peak in zip(program.rescaled, self.peaks, strict=False):
            shifts[fmt] = fmt.final_shift(peak, fmt.first_shift(tensors[fmt.scale_key]))
            scales.append(Write(tensors[fmt.scale_key].copy_, fmt.scale(shifts[fmt])))
        actions = [partial(self._writes, piece, shifts) for piece in self._pieces]
        # The first piece is computed now, so that whatever fails does so before anything changes.
        return [*(actions[0]() if actions else ()), *actions[1:], *scales]

    def _writes(self, piece: Piece, shifts: dict[Format, Tensor]) -> Work:
        program, tensors = self._program, piece.load()
        update, self._kept = self._kept or program.advance(tensors, self._coefficients), None
        ops = TorchOps(dither.walk(_piece_indices(piece, tensors[WEIGHT])), self._offsets, shifts)
        return [
            Write(piece.views[key].copy_, piece.shaped(key, result))
            for key, result in program.encode(update, tensors, ops).items()
            if program.tensors[key].extent is not Extent.TENSOR
        ]
