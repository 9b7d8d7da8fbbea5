"""One moment's row in a report."""

import math
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ...formats.base import Format, Range
from ...formats.options import Options
from ...formats.stored import Stored
from ...rules.base import Buffer, Group, Role
from ..spread import Spread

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
BLOCK_COLUMNS = ("block_limit_min", "block_limit_max", "resolution", "coarsest")
"""Further columns for a moment in a block format."""
ALGORITHM, WHY_NOT = "algorithm", "why_not_"
"""A further column where an optimizer has several algorithms, and the start of the name of one
where a block format was asked for, as in `why_not_int8`."""
FP16 = Range.of(torch.float16)


@dataclass(frozen=True)
class Row:
    param: str
    format: Format
    shape: tuple[int, ...]
    bytes: int
    scale: float
    step: int
    group: Group
    spread: Spread | None
    """None if the buffer was not read."""
    algorithm: str
    mixed: bool
    """Whether the optimizer has other algorithms too."""
    buffers: tuple[Buffer, ...]
    """All the moments that its parameter uses."""

    @property
    def moment(self) -> str:
        return self.format.buffer.name

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> str:
        return self.format.name

    @property
    def squared(self) -> bool:
        """Whether the moment is in units of the gradient's square."""
        return self.format.buffer.squared

    @property
    def is_copy(self) -> bool:
        """Whether it is a copy of the weight, which no option of the moments affects."""
        return self.format.buffer.role is Role.COPY

    @property
    def asked(self) -> str | None:
        """The block format that its group asks for, or else the one that it is in, if any."""
        if (options := Options.of(self.group)).asks_for_blocks:
            return options.moment_dtype
        return self.dtype if self.format.blocked else None

    @property
    def why_wider(self) -> str | None:
        return Options.of(self.group).why_wider(self.format, self.shape, self.buffers, self.group)

    @cached_property
    def unit(self) -> float:
        scale = torch.tensor(self.scale, dtype=torch.float64, device="cpu")
        return float(self.format.unit(scale))

    def decode(self, stored: float) -> float:
        """The moment that a stored value stands for."""
        value, unit = torch.tensor([stored, self.unit], dtype=torch.float64, device="cpu")
        return min(float(self.format.to_moment(value * unit)), sys.float_info.max)

    @cached_property
    def absmax(self) -> float:
        return self.decode(self.spread.peak) if self.spread else 0.0

    def fraction(self, count: int) -> float:
        return count / max(1, self.numel)

    @cached_property
    def fp16_floor(self) -> float | None:
        """For a moment that is not in fp16: the smallest size that `moment_dtype="fp16"` would
        hold, in the present stored units.
        """
        options = Options.of(self.group)._replace(moment_dtype="fp16")
        fmt = options.float_format(self.format.buffer, torch.float16)
        smaller = self.format.range.short or self.bytes < 2 * self.numel
        if smaller or self.is_copy or not fmt.range.short or not self.absmax:
            return None
        peak = torch.tensor([self.absmax], dtype=torch.float64, device="cpu")
        scale = Stored.of_floats(fmt.buffer, peak).scale_in(fmt)
        floor = FP16.floor ** (2 if fmt.root else 1) / scale
        return (math.sqrt(floor) if self.format.root else floor) / self.unit

    @property
    def beyond_fp16(self) -> float:
        """The fraction of elements that are too small for scaled fp16."""
        if self.spread is None or self.fp16_floor is None:
            return 0.0
        return self.fraction(self.spread.below(self.fp16_floor))

    @property
    def beyond_plain_fp16(self) -> float:
        """The fraction of elements that are too small for fp16 with no scale and no root."""
        floor = (math.sqrt(FP16.floor) if self.format.root else FP16.floor) / self.unit
        return self.fraction(self.spread.below(floor)) if self.spread else 0.0

    def record(self) -> dict[str, Any]:
        values: list[Any] = [self.param, self.moment, self.dtype, list(self.shape)]
        values += [self.bytes, self.scale]
        if spread := self.spread:
            headroom = subnormal = floor = None
            if not self.format.blocked:  # Each block has a range of its own.
                limit = self.format.range.limit
                headroom = math.log2(limit) - math.log2(spread.peak) if spread.peak else None
                subnormal, floor = self.fraction(spread.subnormal), self.fraction(spread.floor)
            values += [self.absmax, headroom, self.fraction(spread.zeros), subnormal, floor]
            values.append(spread.nonfinite)
        record = dict.fromkeys(COLUMNS) | dict(zip(COLUMNS, values, strict=False))
        record |= dict.fromkeys(BLOCK_COLUMNS if self.format.blocked else ())
        if spread and (blocks := spread.blocks):
            limits = map(self.decode, (blocks.least_limit, blocks.largest_limit))
            record |= zip(BLOCK_COLUMNS, (*limits, blocks.resolution, blocks.coarsest), strict=True)
        record |= {ALGORITHM: self.algorithm} if self.mixed else {}
        shown = self.format.blocked or self.why_wider
        return record | ({f"{WHY_NOT}{self.asked}": self.why_wider} if shown else {})
