"""Whole moments outside a step: reading them out, and converting them to another format."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..rules.base import Buffer
from ..tensors import pieces, shards
from . import dither
from .base import Format, Tensors, compute_dtype
from .bits import finite_size
from .options import of_floats
from .plain import Plain
from .scaled16 import Scaled16


def largest(values: Iterable[Tensor], device: torch.device) -> Tensor:
    """The largest finite size in some non-empty tensors, or 0."""
    # A running maximum: small results kept between large temporaries would fragment the heap.
    peak = torch.zeros((), dtype=torch.float32, device=device)
    for value in values:
        peak = peak.maximum(finite_size(value).max())
    return peak


class _Nearest(NamedTuple):
    """`Ops` that round to nearest, at a shift that is known."""

    known: Tensor

    def phase(self, stream: int) -> Tensor:
        return torch.full_like(self.known, dither.NEAREST)

    def shift(self, fmt: Format, value: Tensor) -> Tensor:
        return self.known


class Stored(NamedTuple):
    """A moment as it is stored. Collectives run where its tensors are sharded."""

    format: Format
    tensors: Tensors
    scale: float = 1.0

    @classmethod
    def of_floats(cls, buffer: Buffer, tensor: Tensor) -> "Stored":
        return cls(of_floats(buffer, tensor.dtype), {buffer.name: tensor})

    @property
    def buffer(self) -> Tensor:
        return self.tensors[self.format.key]

    def pieces(self) -> Iterator[Tensor]:
        """This rank's stored values, as floats."""
        for _, (piece,) in pieces.split(shards.local(self.buffer)):
            yield self.format.read({self.format.key: piece})

    def _agreed(self, peak: Tensor) -> Tensor:
        shards.agree_on_peaks([(peak, shards.process_groups(self.buffer))])
        return peak

    def peak(self) -> float:
        """The largest finite size, in stored units."""
        dtype = compute_dtype(self.format.dtype)
        peak = largest((piece.to(dtype) for piece in self.pieces()), self.buffer.device)
        return float(self._agreed(peak.to(dtype)))

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """A copy of the moment."""
        return self.convert(Plain(self.format.buffer, dtype)).buffer

    def _values(self, stored: Tensor, target: Format) -> Tensor:
        # fp64, where it is cheap, makes the result `stored / scale` rounded once.
        exact = stored.is_cpu and math.frexp(self.scale)[0] != 0.5
        dtype = torch.float64 if exact else compute_dtype(stored.dtype)
        scale = torch.tensor(self.scale, dtype=dtype, device=stored.device)
        value = stored.to(dtype) * self.format.unit(scale)
        same = self.format.root == target.root  # A root that stays a root is not squared.
        return value if same else target.to_value(self.format.to_moment(value))

    def _shift(self, target: Format) -> Tensor:
        if not isinstance(target, Scaled16):
            return torch.zeros((), dtype=torch.int32, device=self.buffer.device)
        peak = largest((self._values(piece, target) for piece in self.pieces()), self.buffer.device)
        return target.fit(self._agreed(target.bounded(peak)))

    def scale_in(self, target: Format) -> float:
        """The scale that `convert` gives it."""
        return _scale(target, self._shift(target))

    def convert(self, target: Format) -> "Stored":
        """The same moment in new tensors of any format, rounded to nearest."""
        source, ops = shards.local(self.buffer), _Nearest(self._shift(target))
        buffer = torch.empty_like(source, dtype=target.dtype)
        for _, (piece, out) in pieces.split(source, buffer):
            out.copy_(target.encode(self._values(piece, target), {}, ops)[target.key])
        tensors = {target.key: shards.wrap_like(buffer, self.buffer)}
        return Stored(target, tensors, _scale(target, ops.known))


def _scale(fmt: Format, shift: Tensor) -> float:
    return float(fmt.scale(shift)) if isinstance(fmt, Scaled16) else 1.0
