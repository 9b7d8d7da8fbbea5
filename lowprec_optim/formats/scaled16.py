"""fp16 or bf16, with one scale for the whole tensor.

The buffer holds its values times 2^shift. A step begins with the shift that the tensor has
(`first_shift`), so it reads memory only once. A tile that would overflow takes a temporary shift of
its own (`tile_shift`). When the peak of the whole tensor is known, `final_shift` keeps the first
shift if the peak still lies in a band under the dtype's limit, and centres the peak otherwise.
Tiles that used another shift are then re-encoded (`move`).

All of this depends only on the scale and the new values, so there is nothing else to save.
"""

import math

import torch
from torch import Tensor

from . import dither
from .base import Format, Ops, Tensors
from .bits import exponent, power, shift_right

_CENTRE = 13
_BANDS = {torch.float16: (2.0**12, 65504.0), torch.bfloat16: (1.0, 2.0**28)}


class Scaled16(Format):
    @property
    def resolution(self) -> float:
        return torch.finfo(self.dtype).eps

    @property
    def ceiling(self) -> float:
        """The largest value that the format holds exactly and that decodes to a finite fp32."""
        return (1 - self.resolution / 2) * 2.0 ** (64 if self.root else 128)

    def bounded(self, value: Tensor) -> Tensor:
        """`value` in fp32, ready to round. Changes nothing in fp32 values below the ceiling."""
        return dither.bound(self.in_fp32(value, 2.0**-149, self.ceiling), self.ceiling)

    def encode(self, value: Tensor, tensors: Tensors, ops: Ops) -> dict[str, Tensor]:
        value = self.bounded(value)
        shift = ops.shift(self, value)
        stored = self.round(value, shift, ops.phase(dither.MOMENT_STREAM))
        return {self.key: stored, self.scale_key: self.scale(shift)}

    def round(self, value: Tensor, shift: Tensor, phase: Tensor) -> Tensor:
        """Bounded values as they are stored."""
        scaled = value * power(shift)
        if self.buffer.squared:
            scaled = torch.where(value > 0, scaled.clamp(min=self.range.floor), scaled)
        return dither.round_to(scaled, phase, self.dtype, signed=not self.buffer.squared)

    def move(self, stored: Tensor, old: Tensor, new: Tensor, phase: Tensor) -> Tensor:
        """Stored values at another shift. Exact, unless they end up subnormal."""
        # After a steep fall, values were rounded up to the floor. Raised any further, they would
        # be larger than the peak, and could overflow.
        old = old.maximum(new - (_CENTRE - int(math.log2(self.range.floor))))
        return self.round(stored.to(torch.float32) * power(-old), new, phase)

    def scale(self, shift: Tensor) -> Tensor:
        return power(shift * 2 if self.root else shift)

    def _limits(self) -> tuple[int, int]:
        highest = 63 if self.root else 126
        return (-highest if self.range.short else 0), highest

    def _centred(self, peak: Tensor) -> Tensor:
        shift = (_CENTRE - exponent(peak)).clamp(*self._limits())
        # In fp16 a scale of 1 is kept for tensors whose size is not known: see `first_shift`.
        return torch.where(shift == 0, -1, shift) if self.range.short else shift

    def usual_peak(self, scale: Tensor) -> Tensor:
        """A peak at which a tensor keeps its scale."""
        return self.unit(scale) * 2.0**_CENTRE

    def fit(self, peak: Tensor) -> Tensor:
        """The shift for a tensor that has none yet."""
        return torch.where(peak > 0, self._centred(peak), 0)

    def first_shift(self, scale: Tensor) -> Tensor:
        """The shift that a step begins with.

        A scale that we did not choose says nothing of the next values, nor does that of an
        all-zero fp16 tensor. These begin with the highest shift, so that every tile takes its own.
        """
        lowest, highest = self._limits()
        shift = exponent(scale)
        shift = (shift_right(shift, 1) if self.root else shift).clamp(lowest, highest)
        ours = self.scale(shift) == scale
        return torch.where(ours & (shift != 0) if self.range.short else ours, shift, highest)

    def tile_shift(self, peak: Tensor, first: Tensor) -> Tensor:
        return torch.where(peak * power(first) > _BANDS[self.dtype][1], self._centred(peak), first)

    def final_shift(self, peak: Tensor, first: Tensor) -> Tensor:
        low, high = _BANDS[self.dtype]
        stored = peak * power(first)
        return torch.where((stored >= low) & (stored <= high), first, self.fit(peak))
