"""The storage options, and the format that they choose for each moment."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from ..rules.base import Buffer, Role
from . import blocks, layout
from .base import FLOATS, HALVES, Format, compute_dtype
from .block8 import Divisor8, Mean8, Ratio8
from .layout import Layout
from .plain import Plain
from .scaled16 import Scaled16

OPTIONS = ("moment_dtype", "second_moment", "extra_weight_bits")
LOW_DTYPES = {8: torch.int8, 16: torch.int16}

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_DTYPES["int8"] = torch.float16  # For the tensors that do not get 8 bits.
_SPELLINGS = {
    **dict.fromkeys(("fp16", "float16", "half"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
    **dict.fromkeys(("fp32", "float32", "float"), "fp32"),
    **dict.fromkeys(("int8", "8bit"), "int8"),
}


def of_floats(buffer: Buffer, dtype: torch.dtype, root: bool = False) -> Format:
    return (Scaled16 if dtype in HALVES else Plain)(buffer, dtype, root)


def _of_bytes(buffer: Buffer, over: Buffer | None = None) -> Format:
    if buffer.squared:
        return Divisor8(buffer, torch.uint8, root=True)
    if over is None:
        return Mean8(buffer, torch.int8)
    return Ratio8(buffer, torch.int8, over=Divisor8(over, torch.uint8, root=True))


@cache
def possible(buffer: Buffer) -> tuple[Format, ...]:
    """Every format that a moment can be found in."""
    roots = (False, True) if buffer.role is Role.DIVISOR else (False,)
    formats = [of_floats(buffer, dtype, root) for root in roots for dtype in FLOATS]
    if buffer.role in (Role.MEAN, Role.DIVISOR):
        formats += dict.fromkeys(_of_bytes(buffer, over) for over in (buffer.over, None))
    return tuple(formats)


def parse_option(option: str, value: object, source: str | None = None) -> str | int | None:
    """The canonical value of a storage option. `source` names its origin in the error."""
    if value is None:
        return None
    text = str(value).strip().lower() if isinstance(value, str | torch.dtype) else None
    if option == "moment_dtype":
        choices = "'int8', 'fp16', 'bf16' or 'fp32'"
        if text is not None and (name := _SPELLINGS.get(text.removeprefix("torch."))):
            return name
    elif option == "second_moment":
        choices = "'root' or 'linear'"
        if text in ("root", "linear"):
            return text
    else:
        choices = "0, 8 or 16"
        if (str(value) if type(value) is int else text) in ("0", "8", "16"):
            return int(str(value))
    raise ValueError(f"Invalid {source or option}: {value!r}. Choose {choices}.")


class Options(NamedTuple):
    """The storage options of a param group. `None` means unset."""

    moment_dtype: str | None = None
    second_moment: str | None = None
    extra_weight_bits: int | None = None

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "Options":
        values: list[Any] = [parse_option(option, group.get(option)) for option in OPTIONS]
        return cls(*values)

    def dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        return _DTYPES[self.moment_dtype] if self.moment_dtype else weight_dtype

    @property
    def file_version(self) -> int:
        return 2 if self.moment_dtype == "int8" else 1

    def why_not_8_bits(self, fmt: Format, shape: Sequence[int]) -> str | None:
        """Why a moment that these options gave this format has more bits than was asked for."""
        if self.moment_dtype == "int8" and fmt.buffer.role is Role.COPY:
            return fmt.buffer.needs_16_bits
        if self.moment_dtype != "int8" or fmt.dtype != _DTYPES["int8"]:
            return None
        return blocks.obstacle(shape) or fmt.buffer.needs_16_bits or blocks.CUT

    def float_format(self, buffer: Buffer, weight_dtype: torch.dtype) -> Format:
        if buffer.role is Role.FACTOR:
            return Plain(buffer, compute_dtype(weight_dtype))
        if buffer.role is Role.COPY:
            wide = self.extra_weight_bits and weight_dtype in HALVES
            return of_floats(buffer, torch.float32 if wide else weight_dtype)
        dtype = self.dtype(weight_dtype)
        root = self.second_moment == "root" if self.second_moment else dtype == torch.float16
        return of_floats(buffer, dtype, root and buffer.squared)

    def low_dtype(self, weight_dtype: torch.dtype) -> torch.dtype | None:
        """The dtype of the extra weight bits, if such a weight has any."""
        if not self.extra_weight_bits or weight_dtype not in HALVES:
            return None
        if weight_dtype == torch.float16:
            raise ValueError(
                f"extra_weight_bits={self.extra_weight_bits} needs bf16 weights, not fp16. fp16 "
                "lacks fp32's exponents, so extra bits cannot hold the master value of a weight "
                "below 6e-5. Use bf16 weights, or extra_weight_bits=0 to dither the update."
            )
        return LOW_DTYPES[self.extra_weight_bits]


def layout_of(buffers: tuple[Buffer, ...], options: Options, param: torch.Tensor) -> Layout:
    """The layout of some of a parameter's moments. Of the parameter it takes only the outline."""
    blocked = options.moment_dtype == "int8" and not blocks.obstacle(param.shape, param)
    return _layout_of(buffers, options, param.dtype, blocked)


@cache
def _layout_of(
    buffers: tuple[Buffer, ...], options: Options, weight_dtype: torch.dtype, blocked: bool
) -> Layout:
    small = [b for b in buffers if blocked and b.role is not Role.FACTOR and not b.needs_16_bits]
    formats = tuple(
        _of_bytes(b, b.over if b.over in small else None)
        if b in small
        else options.float_format(b, weight_dtype)
        for b in buffers
    )
    return layout.of(formats, options.low_dtype(weight_dtype))
