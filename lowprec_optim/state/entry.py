"""One parameter's state at rest, wherever it is kept. Large tensors are read only on demand."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..formats.base import FLOATS, Format
from ..formats.layout import LOW, Layout
from ..formats.options import of_floats
from ..formats.stored import Stored
from ..rules.base import Buffer
from ..tensors.complex_views import as_real
from .keys import COMPLEX, MEAN_SQUARE_WEIGHT, STEP

State = dict[str, Any]


class Source(NamedTuple):
    """A tensor that can be fetched."""

    key: str
    """What to call the tensor in an error."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    borrowed: Tensor | None = None
    """If `read` returns memory that belongs to someone else, their tensor."""
    encoded_bytes: int | None = None
    """If `read` decodes the tensor from another library's storage, the size of that storage."""

    @property
    def nbytes(self) -> int:
        """The memory that the tensor takes where it is kept."""
        dense = math.prod(self.shape) * self.dtype.itemsize
        return dense if self.encoded_bytes is None else self.encoded_bytes

    @classmethod
    def of(cls, key: str, tensor: object) -> "Source":
        if isinstance(tensor, Source):
            return tensor._replace(key=key)
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise CheckpointError(f"{key!r} should be a dense tensor, not {type(tensor).__name__}.")
        return cls(key, tuple(tensor.shape), tensor.dtype, tensor.detach, borrowed=tensor)

    @classmethod
    def number(cls, key: str, value: float, dtype: torch.dtype) -> "Source":
        return cls(key, (), dtype, partial(torch.tensor, value, dtype=dtype, device="cpu"))

    def real(self) -> "Source":
        """The source of this tensor's real view, if it is complex."""
        if not self.dtype.is_complex:
            return self
        return self._replace(
            shape=(*self.shape, 2),
            dtype=self.dtype.to_real(),
            read=lambda: as_real(self.read()),
            borrowed=None if self.borrowed is None else as_real(self.borrowed),
        )


@dataclass
class Moment:
    format: Format
    sources: dict[str, Source]
    """The tensors that the format reads, by key."""
    scale: float = 1.0
    read_scale: float | None = None
    """The scale that was stored with the moment, where a user may have edited `scale` since."""

    @property
    def edit_factor(self) -> float:
        """The factor by which an edit of the scale has multiplied the moment."""
        old, new = (x if x > 0 else 1.0 for x in (self.read_scale or 0.0, self.scale))
        return 1.0 if self.read_scale is None else old / new

    @classmethod
    def of_floats(cls, buffer: Buffer, source: Source, scale: float = 1.0) -> "Moment":
        """A moment that is simply a floating-point or complex tensor, as in other libraries."""
        if (source := source.real()).dtype not in FLOATS:
            raise CheckpointError(
                f"{source.key!r} is {source.dtype}, which no moment is stored in."
            )
        return cls(of_floats(buffer, source.dtype), {buffer.key: source}, scale)

    @property
    def source(self) -> Source:
        """The tensor that has a number for each element."""
        return self.sources[self.format.key]

    @property
    def nbytes(self) -> int:
        encoded = self.source.encoded_bytes
        return self.format.nbytes(self.source.shape) if encoded is None else encoded

    def read(self, fetch: Callable[[Source], Tensor] = lambda source: source.read()) -> Stored:
        return Stored(self.format, {key: fetch(s) for key, s in self.sources.items()}, self.scale)


@dataclass
class Entry:
    step: int
    moments: dict[str, Moment] = field(default_factory=dict)
    low: Source | None = None
    scalars: dict[str, Source] = field(default_factory=dict)
    is_template: bool = False
    """Whether distributed checkpointing may have made this state only to load into it. `Stamp`
    says how that shows."""
    mean_square_weight: float = 0.0
    """A centered mean of squares is its stored value plus this times the square of the mean."""
    extras: dict[Any, Any] = field(default_factory=dict)
    """What wrappers keep in the state, with a `Source` for each tensor."""
    complex_dtype: torch.dtype | None = None
    """The parameter's dtype, if that is complex. The moments are then those of its real view."""

    @property
    def layout(self) -> Layout:
        formats = tuple(moment.format for moment in self.moments.values())
        return Layout.of(formats, self.low.dtype if self.low else None)

    def square_and_mean(self) -> tuple[Moment, Moment] | None:
        """A mean of squares that can be stored as a variance, and the mean that centers it."""
        for moment in self.moments.values():
            if mean := self.moments.get(moment.format.buffer.centered_on or ""):
                return moment, mean
        return None

    def weight_after_edits(self) -> float:
        """`mean_square_weight`, adjusted so that an edited scale multiplies only its own moment."""
        if not (pair := self.square_and_mean()):
            return 0.0
        return self.mean_square_weight * pair[0].edit_factor / pair[1].edit_factor ** 2

    def contents(self) -> dict[str, Source]:
        """Everything but the extras and the stamp, under the keys that a state dict has."""
        sources = {STEP: Source.number(STEP, self.step, torch.int64)}
        for fmt in self.layout.in_order:
            moment = self.moments[fmt.buffer.name]
            sources |= {key: moment.sources[key] for key in fmt.tensors}
            sources[fmt.scale_key] = Source.number(fmt.scale_key, moment.scale, torch.float32)
        if weight := self.weight_after_edits():
            sources[MEAN_SQUARE_WEIGHT] = Source.number(MEAN_SQUARE_WEIGHT, weight, torch.float64)
        if self.complex_dtype:
            sources[COMPLEX] = Source.number(COMPLEX, 0, self.complex_dtype.to_real())
        return sources | ({LOW: self.low} if self.low else {}) | self.scalars

    def has_format(self, fmt: Format) -> bool:
        """Whether a moment is in a format already, so that it can be taken over bit for bit."""
        moment = self.moments.get(fmt.buffer.name)
        same = (
            moment is not None and moment.format == fmt and (fmt.shows_scale or moment.scale == 1)
        )
        return same and all(map(self.has_format, fmt.needs))
