"""One parameter's state, wherever it is kept. Full-size tensors are read only when asked for."""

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
STEP = "step"


class Source(NamedTuple):
    """A tensor that can be fetched."""

    key: str
    """What to call it in an error."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    borrowed: bool = False
    """Whether `read` returns memory that belongs to someone else."""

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

    @classmethod
    def of_floats(cls, buffer: Buffer, source: Source, scale: float = 1.0) -> "Moment":
        """A moment that is simply a floating-point tensor, as in other libraries."""
        if source.dtype not in FLOATS:
            raise CheckpointError(
                f"{source.key!r} is {source.dtype}, which no moment is stored in."
            )
        return cls(of_floats(buffer, source.dtype), {buffer.name: source}, scale)

    @property
    def source(self) -> Source:
        """The buffer, which has a number for each element."""
        return self.sources[self.format.key]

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

    def contents(self) -> dict[str, Source]:
        """All of it, under the keys that it has in `optimizer.state`."""
        sources = {STEP: Source.number(STEP, self.step, torch.int64)}
        for moment in self.moments.values():
            fmt = moment.format
            sources |= {key: moment.sources[key] for key in fmt.tensors}
            sources[fmt.scale_key] = Source.number(fmt.scale_key, moment.scale, torch.float32)
        return sources | ({LOW: self.low} if self.low else {}) | self.scalars
