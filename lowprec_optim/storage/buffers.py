"""Whole buffers: reading them out and converting them, outside a step."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from . import chunks, codec, dither, scales, shards
from .formats import Format, compute_dtype


def largest(values: Iterable[Tensor], device: torch.device) -> Tensor:
    """The largest finite size in some non-empty tensors, or 0."""
    # A running maximum: small results kept between large temporaries would fragment the heap.
    peak = torch.zeros((), dtype=torch.float32, device=device)
    for value in values:
        peak = peak.maximum(codec.finite_size(value).max())
    return peak


class Stored(NamedTuple):
    """A buffer with what it takes to read it. Collectives run where the buffer is sharded."""

    buffer: Tensor
    scale: float = 1.0
    root: bool = False

    def _unit(self) -> Tensor:
        # fp64, where it is cheap, makes the result `stored / scale` rounded once.
        exact = self.buffer.is_cpu and math.frexp(self.scale)[0] != 0.5
        dtype = torch.float64 if exact else compute_dtype(self.buffer.dtype)
        scale = torch.tensor(self.scale, dtype=dtype, device=self.buffer.device)
        return scales.unit(scale, Format(self.buffer.dtype, self.root))

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """A copy of the moment."""
        return self.convert(Format(dtype)).buffer

    def peak(self) -> float:
        """The largest finite size in the buffer, in stored units."""
        part = shards.local(self.buffer)
        dtype = compute_dtype(part.dtype)
        peak = largest((piece.to(dtype) for _, (piece,) in chunks.pieces(part)), part.device)
        peak = peak.to(dtype)
        shards.agree_on_peaks([(peak, shards.process_groups(self.buffer))])
        return float(peak)

    def convert(self, fmt: Format) -> "Stored":
        """The same moment in a new buffer of any format, rounded to nearest."""
        source, unit = shards.local(self.buffer), self._unit()
        target = torch.empty_like(source, dtype=fmt.dtype)
        # A root that stays a root is not squared on the way.
        reading = Format(source.dtype, self.root and not fmt.root)
        writing = fmt._replace(root=fmt.root and not self.root)

        def values(piece: Tensor) -> Tensor:
            value = codec.to_value(codec.decode(piece, unit, reading), writing)
            return codec.bounded(value, fmt) if fmt.scaled else value

        if not fmt.scaled:
            for _, (piece, out) in chunks.pieces(source, target):
                out.copy_(values(piece))
            return Stored(shards.wrap_like(target, self.buffer), 1.0, fmt.root)
        peak = largest((values(piece) for _, (piece,) in chunks.pieces(source)), source.device)
        shards.agree_on_peaks([(peak, shards.process_groups(self.buffer))])
        shift = scales.fit(peak, fmt)
        phase = torch.full_like(shift, dither.NEAREST)
        for _, (piece, out) in chunks.pieces(source, target):
            out.copy_(codec.encode(values(piece), shift, phase, fmt))
        scale = float(scales.from_shift(shift, fmt))
        return Stored(shards.wrap_like(target, self.buffer), scale, fmt.root)
