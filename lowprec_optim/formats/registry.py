"""The values of `moment_dtype`.

The options, the readers of checkpoints, the command line, Trainer and the audit all learn of a
format from this table, so a new one needs only its codec and a line here.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..rules.base import Buffer, Group
from . import block4, block8
from .base import Format


class MomentDtype(NamedTuple):
    spellings: tuple[str, ...]
    """Its other names."""
    floats: torch.dtype
    """The dtype of the moments that it stores as floats."""
    block_format: Callable[[Buffer, Sequence[Buffer]], Format] | None = None
    """Gives one moment's format, from its buffer and all the buffers of its parameter."""
    file_version: int = 1
    """The first version of our files that can hold it."""
    obstacle: Callable[[Buffer, Sequence[Buffer]], str | None] = lambda buffer, buffers: None
    """Tells why `block_format` gives a moment more bits than the name says, if it does."""
    unfit_settings: Callable[[Group], str | None] = lambda group: None
    """Tells why a group gets the next larger `moment_dtype` instead, if it does."""


MOMENT_DTYPES = {
    "int4": MomentDtype(
        ("4bit",), torch.float16, block4.format_of, 3, block4.obstacle, block4.unfit_settings
    ),
    "int8": MomentDtype(("8bit",), torch.float16, block8.format_of, 2),
    "fp16": MomentDtype(("float16", "half"), torch.float16),
    "bf16": MomentDtype(("bfloat16",), torch.bfloat16),
    "fp32": MomentDtype(("float32", "float"), torch.float32),
}
"""From the smallest to the largest."""


def canonical(spelling: str) -> str | None:
    """The key in `MOMENT_DTYPES` that a lower-case name stands for."""
    names = (n for n, each in MOMENT_DTYPES.items() if spelling in (n, *each.spellings))
    return next(names, None)


def listed(*more: str) -> str:
    """The names, and some more, as a message lists its choices."""
    *first, last = map(repr, (*MOMENT_DTYPES, *more))
    return f"{', '.join(first)} or {last}"


def latest_file_version() -> int:
    return max(each.file_version for each in MOMENT_DTYPES.values())
