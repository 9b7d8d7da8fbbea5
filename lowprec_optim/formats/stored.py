"""Whole moments outside a step: reading them out, and converting them to another format."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..rules.base import Buffer
from ..tensors import shards
from . import dither, piecewise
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


class _Nearest(piecewise.BlockOps):
    """`Ops` that round to nearest, at a shift that is known."""

    def __init__(self, known: Tensor) -> None:
        self._known = known

    def phase(self, stream: int) -> Tensor:
        return torch.full_like(self._known, dither.NEAREST)

    def shift(self, fmt: Format, value: Tensor) -> Tensor:
        return self._known


class Stored(NamedTuple):
    """A moment as it is stored. Collectives run where its tensors are sharded."""

    format: Format
    tensors: Tensors
    scale: float = 1.0

    @classmethod
    def of_floats(cls, buffer: Buffer, tensor: Tensor) -> "Stored":
        return cls(of_floats(buffer, tensor.dtype), {buffer.key: tensor})

    @property
    def elements(self) -> Tensor:
        """The tensor that has a number for each element."""
        return self.tensors[self.format.key]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that `pieces()` yields."""
        return torch.float32 if self.format.blocked else self.format.dtype

    @property
    def _device(self) -> torch.device:
        return shards.local(self.elements).device

    def each(self, change: Callable[[Tensor], Tensor]) -> "Stored":
        return self._replace(tensors={key: change(self.tensors[key]) for key in self.format.reads})

    def pieces(self) -> Iterator[Tensor]:
        """This rank's stored values, as floats."""
        for piece in piecewise.split(self.each(shards.local).tensors, self.format.reads):
            yield piece.shaped(self.format.key, self.format.read(piece.load()))

    def _agreed(self, peak: Tensor) -> Tensor:
        shards.agree_on_peaks([(peak, shards.process_groups(self.elements))])
        return peak

    def peak(self) -> float:
        """The largest finite size, in stored units."""
        dtype = compute_dtype(self.dtype)
        peak = largest((piece.to(dtype) for piece in self.pieces()), self._device)
        return float(self._agreed(peak.to(dtype)))

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """A copy of the moment."""
        return self.convert(Plain(self.format.buffer, dtype)).elements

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
            return torch.zeros((), dtype=torch.int32, device=self._device)
        peak = largest((self._values(piece, target) for piece in self.pieces()), self._device)
        return target.fit(self._agreed(target.bounded(peak)))

    def scale_in(self, target: Format) -> float:
        """The scale that this moment would get in another format."""
        return _scale(target, self._shift(target))

    def at_scale_of(self, old: "Stored") -> "Stored | None":
        """This moment in the format and at the scale of `old`, which takes no collective.

        The result is None if this rank's values do not fit that scale.
        """
        if not isinstance(target := old.format, Scaled16):
            return self
        device = self._device
        first = target.first_shift(torch.tensor(old.scale, dtype=torch.float32, device=device))
        peak = target.bounded(largest((self._values(p, target) for p in self.pieces()), device))
        if peak > 0 and target.scale(target.tile_shift(peak, first)) != old.scale:
            return None
        return self.convert(target, shift=first)._replace(scale=old.scale)

    def convert(
        self,
        target: Format,
        needed: Tensors | None = None,
        shift: Tensor | None = None,
        largest_ratio: float = math.inf,
    ) -> "Stored":
        """The same moment in new tensors of any format, rounded to nearest.

        `needed` has this rank's shards of the tensors of the formats that the target `needs`.
        `largest_ratio` is the limit for `Format.cut_outliers`.
        """
        source = self.each(shards.local).tensors
        shift = self._shift(target) if shift is None else shift
        elements = source[self.format.key]
        given = {
            key: needed[key].to(elements.device)
            for fmt in target.needs
            for key in fmt.tensors
            if needed
        }
        new = {
            key: elements.new_empty(spec.shape(elements.shape), dtype=spec.dtype)
            if target.blocked
            else torch.empty_like(elements, dtype=spec.dtype)
            for key, spec in target.tensors.items()
        }
        # The three sets of tensors can have the same keys, so each gets a prefix.
        sets = ("old", source, self.format), ("given", given, target), ("new", new, target)
        tensors = {f"{prefix} {key}": t for prefix, own, _ in sets for key, t in own.items()}
        specs = {f"{prefix} {key}": fmt.reads[key] for prefix, own, fmt in sets for key in own}
        for piece in piecewise.split(tensors, specs):
            stored = self.format.read({key: piece.loaded(f"old {key}") for key in source})
            others = {key: piece.loaded(f"given {key}") for key in given}
            values = self._values(stored, target)
            if largest_ratio < math.inf:
                values = target.cut_outliers(values, others, largest_ratio)
            results = target.encode(values, others, _Nearest(shift))
            for key in new:
                piece.views[f"new {key}"].copy_(piece.shaped(f"new {key}", results[key]))
        blocked, converted = target.blocked or self.format.blocked, {}
        for key, tensor in (given | new).items():
            shape = target.reads[key].shape(self.elements.shape) if blocked else None
            converted[key] = shards.wrap_like(tensor, self.elements, shape)
        return Stored(target, converted, _scale(target, shift))


def _scale(fmt: Format, shift: Tensor) -> float:
    return float(fmt.scale(shift)) if isinstance(fmt, Scaled16) else 1.0
