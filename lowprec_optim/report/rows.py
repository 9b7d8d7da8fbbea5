"""One moment's row in a report."""

import math
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ..rules.base import Group
from ..storage import codec, scales
from ..storage.formats import DTYPE_NAMES, FACTORS, SECOND_MOMENTS, Format, Options
from .spread import Spread

COLUMNS = (
    "param",
    "moment",
    "dtype",
    "shape",
    "bytes",
    "scale",
    "absmax",
    "headroom_bits",
    "zero_fraction",
    "subnormal_fraction",
    "floor_fraction",
    "nonfinite",
)
FP16 = torch.finfo(torch.float16)
FP16_FLOOR = codec.smallest(torch.float16)


@dataclass(frozen=True)
class Row:
    param: str
    moment: str
    format: Format
    shape: tuple[int, ...]
    scale: float
    step: int
    group: Group
    spread: Spread | None
    """None if the buffer was not read."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.numel * self.format.dtype.itemsize

    @property
    def dtype(self) -> str:
        return DTYPE_NAMES[self.format.dtype]

    @property
    def squared(self) -> bool:
        """Whether the moment is in units of the gradient's square."""
        return self.moment in SECOND_MOMENTS + FACTORS

    @cached_property
    def unit(self) -> float:
        scale = torch.tensor(self.scale, dtype=torch.float64, device="cpu")
        return float(scales.unit(scale, self.format))

    def decode(self, stored: float) -> float:
        """The moment that a stored value stands for."""
        value, unit = torch.tensor([stored, self.unit], dtype=torch.float64, device="cpu")
        return min(float(codec.decode(value, unit, self.format)), sys.float_info.max)

    @cached_property
    def absmax(self) -> float:
        return self.decode(self.spread.peak) if self.spread else 0.0

    def share(self, count: int) -> float:
        return count / max(1, self.numel)

    @cached_property
    def fp16_floor(self) -> float | None:
        """For a moment that is not in fp16: the smallest size that `moment_dtype="fp16"` would
        hold, in the present stored units.
        """
        if self.format.dtype == torch.float16 or self.moment in FACTORS or not self.absmax:
            return None
        fmt = (
            Options.of(self.group)._replace(moment_dtype="fp16").format(self.moment, torch.float16)
        )
        peak = torch.tensor(self.absmax, dtype=torch.float64, device="cpu")
        shift = int(scales.fit(codec.bounded(codec.to_value(peak, fmt), fmt), fmt))
        floor = (FP16_FLOOR * 2.0**-shift) ** (2 if fmt.root else 1)
        return (math.sqrt(floor) if self.format.root else floor) / self.unit

    @property
    def beyond_fp16(self) -> float:
        """The share of elements that are too small for scaled fp16."""
        if self.spread is None or self.fp16_floor is None:
            return 0.0
        return self.share(self.spread.below(self.fp16_floor))

    @property
    def beyond_plain_fp16(self) -> float:
        """The share of elements that are too small for fp16 with no scale and no root."""
        floor = (math.sqrt(FP16_FLOOR) if self.format.root else FP16_FLOOR) / self.unit
        return self.share(self.spread.below(floor)) if self.spread else 0.0

    def record(self) -> dict[str, Any]:
        values: list[Any] = [self.param, self.moment, self.dtype, list(self.shape)]
        values += [self.bytes, self.scale]
        if spread := self.spread:
            limit = torch.finfo(self.format.dtype).max
            headroom = math.log2(limit) - math.log2(spread.peak) if spread.peak else None
            shares = map(self.share, (spread.zeros, spread.subnormal, spread.floor))
            values += [self.absmax, headroom, *shares, spread.nonfinite]
        return dict.fromkeys(COLUMNS) | dict(zip(COLUMNS, values, strict=False))
