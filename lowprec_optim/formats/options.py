"""The storage options, and the format that they choose for each moment."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from ..rules.base import Buffer, Group, Role
from ..tensors.complex_views import as_real
from . import block4, blocks, registry
from .base import FLOATS, HALVES, Format, compute_dtype
from .blockwise import fit_for_blocks
from .layout import Layout
from .plain import Plain
from .registry import MOMENT_DTYPES, MomentDtype
from .scaled16 import Scaled16

OPTIONS = ("moment_dtype", "second_moment", "extra_weight_bits")
LOW_DTYPES = {8: torch.int8, 16: torch.int16}


def of_floats(buffer: Buffer, dtype: torch.dtype, root: bool = False) -> Format:
    return (Scaled16 if dtype in HALVES else Plain)(buffer, dtype, root)


@cache
def possible_formats(buffers: tuple[Buffer, ...]) -> dict[Buffer, tuple[Format, ...]]:
    """Every format that each of an algorithm's moments can be found in."""
    found, in_blocks = {}, fit_for_blocks(buffers)
    for buffer in buffers:
        roots = (False, True) if buffer.role is Role.DIVISOR else (False,)
        formats = [of_floats(buffer, dtype, root) for root in roots for dtype in FLOATS]
        for each in MOMENT_DTYPES.values():
            if each.block_format and buffer in in_blocks:
                # A format depends on which other moments the parameter has.
                subsets = buffers, in_blocks, [buffer]
                formats += (each.block_format(buffer, subset) for subset in subsets)
        found[buffer] = tuple(dict.fromkeys(formats))
    return found


def parse_option(option: str, value: object, source: str | None = None) -> str | int | None:
    """The canonical value of a storage option. `source` names its origin in the error."""
    if value is None:
        return None
    text = str(value).strip().lower() if isinstance(value, str | torch.dtype) else None
    if option == "moment_dtype":
        if text is not None and (name := registry.canonical(text.removeprefix("torch."))):
            return name
        choices = registry.listed()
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

    def suited_to(self, group: Group) -> "Options":
        """These options, with the next larger `moment_dtype` if a group's settings need that."""
        if not self._chosen.unfit_settings(group):
            return self
        names = list(MOMENT_DTYPES)
        return self._replace(moment_dtype=names[names.index(str(self.moment_dtype)) + 1])

    @property
    def _chosen(self) -> MomentDtype:
        return MOMENT_DTYPES[self.moment_dtype or "fp32"]

    @property
    def file_version(self) -> int:
        return self._chosen.file_version

    @property
    def asks_for_blocks(self) -> bool:
        return self._chosen.block_format is not None

    def dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        """The dtype of the moments that are stored as floats."""
        return self._chosen.floats if self.moment_dtype else weight_dtype

    def why_wider(
        self, fmt: Format, shape: Sequence[int], buffers: Sequence[Buffer], group: Group
    ) -> str | None:
        """Why these options gave one of a parameter's moments more bits than they ask for."""
        if not self.asks_for_blocks:
            return None
        if fmt.blocked:
            return self._chosen.obstacle(fmt.buffer, buffers) or self._chosen.unfit_settings(group)
        if fmt.buffer.role is Role.COPY:
            return fmt.buffer.needs_16_bits
        if fmt.dtype != self._chosen.floats:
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
        """The dtype of the extra weight bits, if a weight of this dtype has any."""
        if not self.extra_weight_bits or weight_dtype.to_real() not in HALVES:
            return None
        if weight_dtype != torch.bfloat16:
            raise ValueError(
                f"extra_weight_bits={self.extra_weight_bits} needs bf16 weights, not fp16. fp16 "
                "lacks fp32's exponents, so extra bits cannot hold the master value of a weight "
                "below 6e-5. Use bf16 weights, or extra_weight_bits=0 to dither the update."
            )
        return LOW_DTYPES[self.extra_weight_bits]


def layout_settings(group: Group) -> tuple[object, ...]:
    """What a layout depends on in a group, beside its buffers. It is quick to find and compare."""
    return (*map(group.get, OPTIONS), block4.unfit_settings(group))


def layout_of(buffers: tuple[Buffer, ...], group: Group, param: torch.Tensor) -> Layout:
    """The layout of some of a parameter's moments. The parameter's values are not read."""
    options, param = Options.of(group).suited_to(group), as_real(param)
    blocked = options.asks_for_blocks and not blocks.obstacle(param.shape, param)
    return _layout_of(buffers, options, param.dtype, blocked)


def layout_at_rest(buffers: tuple[Buffer, ...], group: Group, param: torch.Tensor) -> Layout:
    """The layout of all the moments that a parameter has, even if its group no longer uses some.

    An unused moment is stored on its own, so that a step can leave it as it is.
    """
    used = tuple(b for b in buffers if b.used(group, param.ndim))
    layout = layout_of(used, group, param)
    if used == buffers:
        return layout
    alone = (layout_of((b,), group, param).formats[0] for b in buffers if b not in used)
    formats = sorted((*layout.formats, *alone), key=lambda fmt: buffers.index(fmt.buffer))
    return Layout.of(tuple(formats), layout.low)


@cache
def _layout_of(
    buffers: tuple[Buffer, ...], options: Options, weight_dtype: torch.dtype, blocked: bool
) -> Layout:
    in_blocks, block_format = fit_for_blocks(buffers), options._chosen.block_format
    formats = tuple(
        block_format(buffer, buffers)
        if blocked and block_format and buffer in in_blocks
        else options.float_format(buffer, weight_dtype)
        for buffer in buffers
    )
    return Layout.of(formats, options.low_dtype(weight_dtype))
