"""Four bits each for a mean and its divisor, which share one byte.

The byte is an int8 of the value `16 * mean's code + divisor's code`. A mean's code of -8 marks an
element that is not finite.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..hints import usually
from ..rules.base import Buffer, Group, betas_of
from . import block8
from .base import GRAD, Format, Ops, Tensors
from .bits import INFINITY, from_bits, shift_right
from .blockwise import Blockwise, fit_for_blocks, lifted_dither
from .divisor import Divisor
from .ratio import Ratio

_INFINITE, _NAN = -128, -127
"""The byte of an infinite divisor, whose mean is then 0, and the byte that makes both NaN."""
_LEAST_FINITE = -7 * 16
_LARGEST_BETA1 = 0.96
_KNEE = 4.0
"""The mean's code from which its steps are twice as long."""
_LEAN = 0.22
"""How far the divisor's rounding leans down, as a multiple of its grid's relative spacing."""


class Block4(Blockwise):
    name = "int4"
    bits = 4
    file_version = 3

    @cached_property
    def key(self) -> str:
        return f"{(self.buffer.divided_by or self.buffer).name}_block_codes"

    def _byte(self, tensors: Tensors) -> Tensor:
        return tensors[self.key].to(torch.int32)

    def _unmarked(self, tensors: Tensors) -> Tensor:
        unmarked: Tensor = usually(self._byte(tensors) >= _LEAST_FINITE)
        return unmarked

    def nbytes(self, shape: Sequence[int]) -> int:
        # The divisor counts the odd byte, so that the two counts add up.
        return super().nbytes(shape) - (math.prod(shape) + (not self.buffer.squared)) // 2

    @abstractmethod
    def _bound(self, tensors: Tensors) -> Tensor:
        """The largest size that each block's numbers allow."""

    def block_bounds(self, tensors: Tensors, extremes: Callable[[Tensor, bool], Tensor]) -> Tensor:
        # The difference wraps so that the lowest byte comes out largest. Comparing bytes is slow.
        lowest = 127 - extremes(127 - tensors[self.key].view(torch.uint8), False).to(torch.int32)
        return torch.where(lowest < _LEAST_FINITE, math.inf, self._bound(tensors).flatten().cpu())


class Divisor4(Block4, Divisor):
    """Codes 1 to 15 are the grid."""

    infinite, steps, idle_range = _INFINITE, 14, 2.0**5

    def code(self, tensors: Tensors) -> Tensor:
        return self._byte(tensors) & 15

    def _bound(self, tensors: Tensors) -> Tensor:
        return torch.where(tensors[self.number_keys[0]] > 0, self.top(tensors), 0.0)

    def read(self, tensors: Tensors) -> Tensor:
        # The bits after inf's are a NaN's.
        marked = self.code(tensors) + INFINITY
        return from_bits(torch.where(self._unmarked(tensors), self._finite_bits(tensors), marked))

    def _dithered(self, position: Tensor, numbers: Tensors, ops: Ops) -> Tensor:
        """Rounding that is unbiased in the root's logarithm makes updates about 5% too small on so
        coarse a grid. Lowering the dither u by `lean * u * (1 - u)` takes that back, and leaves a
        root that lies on the grid where it is.
        """
        lean, dither = (_LEAN * self.spacing(numbers)).clamp(max=1.0), lifted_dither(ops, self.lift)
        minus_u = self.lift - dither
        return lean * (minus_u * minus_u + minus_u) + (position + dither)


class Ratio4(Block4, Ratio):
    """Codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 5 units, and negative codes likewise.

    Most ratios are far smaller than their block's peak, so the finer steps are near zero.
    """

    units, code_shift = 5, 4

    def _bound(self, tensors: Tensors) -> Tensor:
        return tensors[self.number_keys[0]] * self.over.top(tensors) * (1 + 2.0**-20)

    def read(self, tensors: Tensors) -> Tensor:
        byte = self._byte(tensors)
        code = shift_right(byte, 4).to(torch.float32)
        # Each code is worth a unit, less a half for each one up to the knee.
        mean = self._mean(-0.5 * code.clamp(-_KNEE, _KNEE) + code, tensors)
        # The difference is 0 for an infinite divisor. Otherwise it is a small negative integer,
        # whose bits are those of a NaN.
        return torch.where(self._unmarked(tensors), mean, from_bits(_INFINITE - byte))

    def _ratio(self, value: Tensor, tensors: Tensors) -> Tensor:
        """In a step this is the ratio to the root before rounding, so that the divisor's rounding
        error cancels in the next updates. Otherwise it is the ratio to the stored root, so that
        the mean decodes as closely as it can. It is 0 for a root that cannot be divided by.
        """
        if GRAD in tensors:
            root = self.over.unrounded(tensors)
            usable = usually(root >= self.over.range.floor)
        else:
            root, usable = self.over.divisor(tensors), self._unmarked(tensors)
        return value / torch.where(usable, root, math.inf)

    def encode(self, value: Tensor, tensors: Tensors, ops: Ops) -> dict[str, Tensor]:
        byte, ratio = self._byte(tensors), self._ratio(self._in_fp32(value), tensors)
        finite, root = usually(ratio.abs() < math.inf), self.over.unrounded_key
        unmarked = usually(tensors[root] < math.inf) if GRAD in tensors else self._unmarked(tensors)
        peak = self._peak(ratio, ops)
        units = self._units(ratio, peak)
        position = units + units.clamp(-_KNEE / 2, _KNEE / 2)
        code = (position + lifted_dither(ops, self.lift)).to(torch.int32)
        byte = torch.where(unmarked, code * 16 | self.over.code(tensors), byte)
        return {
            self.key: torch.where(finite, byte, _NAN).to(self.dtype),
            self.number_keys[0]: peak.clamp(max=self.range.limit),
        }


def unfit_settings(group: Group) -> str | None:
    """Why all of a group's moments get 8 bits and not 4."""
    if (betas := betas_of(group)) and betas[0] > _LARGEST_BETA1:
        return f"with beta1 above {_LARGEST_BETA1}, a mean keeps its 4-bit errors for too long"
    return None


def obstacle(buffer: Buffer, buffers: Sequence[Buffer]) -> str | None:
    """Why a moment gets 8 bits and not 4, beside the other moments of its parameter."""
    divisor, in_blocks = buffer.divided_by or buffer, fit_for_blocks(buffers)
    if any(other.maximum_of is divisor for other in buffers):
        return "amsgrad's maximum would ratchet up on 4-bit noise"
    if divisor not in in_blocks or sum(other.divided_by is divisor for other in in_blocks) != 1:
        return "only one mean and its divisor can share a byte"
    return None


def format_of(buffer: Buffer, buffers: Sequence[Buffer]) -> Format:
    if obstacle(buffer, buffers):
        return block8.format_of(buffer, buffers)
    divisor = Divisor4(buffer.divided_by or buffer, torch.int8, root=True)
    return divisor if buffer.squared else Ratio4(buffer, torch.int8, over=divisor)
