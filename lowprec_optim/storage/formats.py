"""Storage formats, and the options that choose them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()} | {torch.float64: "fp64"}
HALVES = (torch.float16, torch.bfloat16)
LOW_DTYPES = {8: torch.int8, 16: torch.int16}
SECOND_MOMENTS = ("moment2", "moment2_max")
FACTORS = ("moment2_row", "moment2_col")
OPTIONS = ("moment_dtype", "second_moment", "extra_weight_bits")

_SPELLINGS = {
    **dict.fromkeys(("fp16", "float16", "half"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
    **dict.fromkeys(("fp32", "float32", "float"), "fp32"),
}


class Format(NamedTuple):
    """How one moment is stored."""

    dtype: torch.dtype
    root: bool = False
    """The buffer holds the square root of the moment."""
    positive: bool = False
    """The moment is a divisor: never negative, and never rounded to zero."""

    @property
    def scaled(self) -> bool:
        return self.dtype in HALVES


def compute_dtype(weight_dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if weight_dtype == torch.float64 else torch.float32


def parse_option(option: str, value: object, source: str | None = None) -> str | int | None:
    """The canonical value of a storage option. `source` names its origin in the error."""
    if value is None:
        return None
    text = str(value).strip().lower() if isinstance(value, str | torch.dtype) else None
    if option == "moment_dtype":
        choices = "'fp16', 'bf16' or 'fp32'"
        if text is not None and (name := _SPELLINGS.get(text.removeprefix("torch."))):
            return name
    elif option == "second_moment":
        choices = "'root' or 'linear'"
        if text in ("root", "linear"):
            return text
    else:
        choices = "0, 8 or 16"
        if type(value) is int and value in (0, 8, 16):
            return value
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
        return DTYPES[self.moment_dtype] if self.moment_dtype else weight_dtype

    def format(self, moment: str, weight_dtype: torch.dtype) -> Format:
        if moment in FACTORS:
            return Format(compute_dtype(weight_dtype), positive=True)
        dtype = self.dtype(weight_dtype)
        if moment not in SECOND_MOMENTS:
            return Format(dtype)
        root = self.second_moment == "root" if self.second_moment else dtype == torch.float16
        return Format(dtype, root, positive=True)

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
