"""One parameter's state, wherever it is kept. Full-size tensors are read only when asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..formats.base import FLOATS, Format
from ..formats.layout import LOW
from ..formats.options import of_floats
from ..formats.stored import Stored
from ..rules.base import Buffer

State = dict[str, Any]
STEP, SHARE = "step", "_mean_share"


class Source(NamedTuple):
    """A tensor that can be fetched."""

    key: str
    """What to call it in an error."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    borrowed: bool = False
    """Whether `read` returns memory that belongs to someone else."""
    encoded_bytes: int | None = None
    """If `read` decodes the tensor from another library's storage, the size of that storage."""

    @property
    def nbytes(self) -> int:
        """The memory that it takes where it is kept."""
        dense = math.prod(self.shape) * self.dtype.itemsize
        return dense if self.encoded_bytes is None else self.encoded_bytes

    @classmethod
    def of(cls, key: str, tensor: object) -> "Source":
        if isinstance(tensor, Source):
            return tensor._replace(key=key)
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise CheckpointError(f"{key!r} should be a dense tensor, not {type(tensor).__name__}.")
        return cls(key, tuple(tensor.shape), tensor.dtype, tensor.detach, borrowed=True)

    @classmethod
    def number(cls, key: str, value: float, dtype: torch.dtype) -> "Source":
        return cls(key, (), dtype, partial(torch.tensor, value, dtype=dtype, device="cpu"))


@dataclass
class Moment:
    format: Format
    sources: dict[str, Source]
    """All that it takes to decode it, by key."""
    scale: float = 1.0
    read_scale: float | None = None
    """The scale that it was read with, if `scale` may be edited."""

    @property
    def edit_factor(self) -> float:
        """By how much an edit of its scale has multiplied it."""
        old, new = (x if x > 0 else 1.0 for x in (self.read_scale or 0.0, self.scale))
        return 1.0 if self.read_scale is None else old / new

    @classmethod
    def of_floats(cls, buffer: Buffer, source: Source, scale: float = 1.0) -> "Moment":
        """A moment that is simply a floating-point tensor, as in other libraries."""
        if source.dtype not in FLOATS:
            raise CheckpointError(
                f"{source.key!r} is {source.dtype}, which no moment is stored in."
            )
        return cls(of_floats(buffer, source.dtype), {buffer.key: source}, scale)

    @property
    def source(self) -> Source:
        """The buffer, which has a number for each element."""
        return self.sources[self.format.key]

    @property
    def nbytes(self) -> int:
        return sum(self.sources[key].nbytes for key in self.format.tensors)

    def read(self, fetch: Callable[[Source], Tensor] = lambda source: source.read()) -> Stored:
        return Stored(self.format, {key: fetch(s) for key, s in self.sources.items()}, self.scale)


@dataclass
class Entry:
    step: int
    moments: dict[str, Moment] = field(default_factory=dict)
    low: Source | None = None
    scalars: dict[str, Source] = field(default_factory=dict)
    template: bool = False
    """See `stamp.Stamp`."""
    share: float = 0.0
    """See `variance`."""
    extras: dict[Any, Any] = field(default_factory=dict)
    """What wrappers keep in the state, with a `Source` for each tensor."""

    def square_and_mean(self) -> tuple[Moment, Moment] | None:
        """A moment that can be held as a variance, and its mean."""
        for moment in self.moments.values():
            if mean := self.moments.get(moment.format.buffer.about or ""):
                return moment, mean
        return None

    def current_share(self) -> float:
        """The share under which an edit of either scale multiplies its own moment alone."""
        if not (pair := self.square_and_mean()):
            return 0.0
        return self.share * pair[0].edit_factor / pair[1].edit_factor ** 2

    def contents(self) -> dict[str, Source]:
        """All but the extras, under the keys that it has in `optimizer.state`."""
        sources = {STEP: Source.number(STEP, self.step, torch.int64)}
        for moment in self.moments.values():
            fmt = moment.format
            sources |= {key: moment.sources[key] for key in fmt.tensors}
            sources[fmt.scale_key] = Source.number(fmt.scale_key, moment.scale, torch.float32)
        if share := self.current_share():
            sources[SHARE] = Source.number(SHARE, share, torch.float64)
        return sources | ({LOW: self.low} if self.low else {}) | self.scalars
