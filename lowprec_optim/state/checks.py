"""Checks of single values, which every reader of checkpoints shares."""

import difflib
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import CheckpointError
from ..tensors import shards, xla
from .entry import Moment

_FP32 = torch.finfo(torch.float32)


def has_values(key: str, value: object) -> None:
    if isinstance(value, Tensor) and value.is_meta:
        raise CheckpointError(f"{key!r} is on the meta device, and has no values.")


def number(key: str, value: object) -> float:
    """A real number, given as one or as an array of one."""
    has_values(key, value)
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1:
        value = (shards.local(value) if isinstance(value, Tensor) else value).tolist()
        while isinstance(value, list):
            (value,) = value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise CheckpointError(f"{key!r} should be one number, not {value!r:.80}.")
    return value  # type: ignore[return-value]


def step(key: str, value: object) -> int:
    count = number(key, value)
    if not 0 <= count < 2**62 or count != int(count):
        raise CheckpointError(f"{key!r} should be a count of steps, not {count!r}.")
    return int(count)


def scale(key: str, value: object) -> float:
    """A scale, rounded to fp32."""
    given = number(key, value)
    if not (-_FP32.max <= given <= 0 or _FP32.smallest_normal <= given <= _FP32.max):
        raise CheckpointError(
            f"{key!r} is {given!r}. A scale lies in fp32's range, {_FP32.smallest_normal:.3g} to "
            f"{_FP32.max:.3g}, or is <= 0 for an unscaled buffer."
        )
    return float(np.float32(given))


def stays_finite(key: str, moment: Moment) -> None:
    """Refuse a scale under which a finite element would decode as infinite."""

    def overflows(stored: Any) -> bool:
        return bool(fmt.to_moment(stored) / moment.scale > _FP32.max)

    fmt = moment.format
    if moment.scale <= 0 or (moment.scale == 1 and not fmt.shows_scale):
        return
    if overflows(fmt.range.limit) and overflows(moment.read().peak()):
        raise CheckpointError(f"{key!r} is {moment.scale!r}, which would make the moment infinite.")


def block_numbers(moment: Moment) -> None:
    """Refuse block numbers that no step can have written. Each rank checks its own shard."""
    fmt, sources = moment.format, moment.sources
    numbers = {key: shards.local(sources[key].read()) for key in fmt.tensors if key != fmt.key}
    if key := fmt.damage({key: xla.copyable(tensor) for key, tensor in numbers.items()}):
        raise CheckpointError(f"{sources[key].key!r} is damaged: no block can have such numbers.")


def unknown_scale(key: object, known: Sequence[str]) -> CheckpointError:
    nearest = difflib.get_close_matches(str(key)[:200], known, n=1, cutoff=0)
    hint = f"The nearest is {nearest[0]!r}." if nearest else "There are none before the first step."
    return CheckpointError(f"{key!r} is not the scale of any moment. {hint}")
