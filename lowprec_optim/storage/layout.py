"""The keys and tensors of one parameter's state."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import shards
from .formats import DTYPE_NAMES, FACTORS, Format, Options

State = dict[str, Any]

PLAIN = (Tensor, torch.nn.Parameter)
STEP = "step"
LOW = "weight_low"
STAMP = "_stamp"


def buffer_key(moment: str, root: bool) -> str:
    return f"{moment}_root" if root else moment


def scale_key(moment: str) -> str:
    return f"{moment}_scale"


def buffer_shape(moment: str, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of a moment of a parameter of this shape."""
    if moment == "moment2_row":
        return tuple(shape[:-1])
    return (*shape[:-2], *shape[-1:]) if moment == "moment2_col" else tuple(shape)


class Stamp(NamedTuple):
    """A record, kept in the state as one integer, of what the state held when it was made.

    Distributed checkpointing fills tensors that the new optimizer made: it casts what has another
    dtype, and may leave what the checkpoint lacks. The stamp travels along and shows both.
    """

    contents: int
    """A hash of the algorithm and the buffers' keys."""
    dtype: torch.dtype
    """The dtype that the moments were stored in."""
    template: bool
    """The only step so far had a learning rate of 0, as the step that makes a template has."""

    @staticmethod
    def digest(algorithm: str, keys: Iterable[str], low: torch.dtype | None) -> int:
        return zlib.crc32(repr((algorithm, sorted(keys), low and low.itemsize)).encode()) >> 8

    def pack(self) -> int:
        # 27 bits: XLA devices may narrow an int64 that is moved to them.
        return self.contents << 3 | list(DTYPE_NAMES).index(self.dtype) << 1 | self.template

    @classmethod
    def unpack(cls, number: int) -> "Stamp":
        return cls(number >> 3, list(DTYPE_NAMES)[number >> 1 & 3], bool(number & 1))


class Slot(NamedTuple):
    """One moment's place in the state."""

    moment: str
    format: Format
    key: str
    scale_key: str


class Layout(NamedTuple):
    """What a parameter's state should hold."""

    slots: tuple[Slot, ...]
    low: torch.dtype | None

    @property
    def resolution(self) -> float:
        """The relative spacing of 16-bit moments, or 0."""
        return max(
            (torch.finfo(s.format.dtype).eps for s in self.slots if s.format.scaled), default=0.0
        )

    def has_formats(self, state: Mapping[str, Any]) -> bool:
        """Whether `state` has these buffers in these formats, wherever they are."""
        dtypes = {slot.key: slot.format.dtype for slot in self.slots} | {LOW: self.low}
        return all(getattr(state.get(key), "dtype", None) is dtype for key, dtype in dtypes.items())

    def describes(self, state: Mapping[str, Any], param: Tensor) -> bool:
        """Whether `state` has all of this, in the right dtypes and shapes and in the right place.

        Kernels write through pointers and anyone may replace an entry, so every step asks.
        """
        shape, device = param.shape, param.device
        plain = type(param) in PLAIN

        def fits(tensor: Tensor, dtype: torch.dtype) -> bool:
            if tensor.dtype is not dtype or tensor.device != device or tensor.shape != shape:
                return False
            return (plain and type(tensor) is Tensor) or shards.same_sharding(tensor, param)

        try:
            for moment, fmt, key, scale_key in self.slots:
                buffer, scale = state[key], state[scale_key]
                if moment in FACTORS:
                    wanted = (fmt.dtype, device, buffer_shape(moment, shape))
                    if (buffer.dtype, buffer.device, buffer.shape) != wanted:
                        return False
                elif not fits(buffer, fmt.dtype):
                    return False
                if scale.dtype is not torch.float32 or scale.device != device or scale.ndim:
                    return False
            if not (fits(state[LOW], self.low) if self.low else LOW not in state):
                return False
            step = state[STEP]
            return bool(step.dtype is torch.int64 and step.is_cpu and not step.ndim)
        except (KeyError, AttributeError):
            return False


@lru_cache(maxsize=256)
def layout_of(moments: tuple[str, ...], options: Options, weight_dtype: torch.dtype) -> Layout:
    formats = [(moment, options.format(moment, weight_dtype)) for moment in moments]
    slots = tuple(Slot(m, fmt, buffer_key(m, fmt.root), scale_key(m)) for m, fmt in formats)
    return Layout(slots, options.low_dtype(weight_dtype))
