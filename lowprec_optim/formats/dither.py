"""Unbiased rounding to fewer bits, with no random state.

Each element has a 32-bit phase, `index * INDEX_STRIDE + step * GOLDEN + hash`. The top bits of
the phase are added below the last kept bit, and the sum is cut off. The golden-ratio walk over
steps covers the unit interval more evenly than random numbers do. The hash restarts the walk now
and then, so that it cannot resonate with gradients that repeat.
"""

import math
import struct
from functools import lru_cache

import torch
import xxhash
from torch import Tensor

from ..hints import usually
from .bits import QUIET_NAN, SIGN, from_bits, shift_right, to_bits, wrap

GOLDEN = 0x9E3779B9
INDEX_STRIDE = wrap(0xC13FA9A9)
NEAREST = SIGN
"""The phase that rounds to nearest."""

WEIGHT_STREAM = 0
MOMENT_STREAM = 1
"""An element's moments share one phase: errors that lean the same way cancel in their ratio."""
SHIFT_STREAM = 2
"""For rounding a moment again at another scale. The same phase twice would be biased."""
BLOCK_STREAM = 3
"""For 8-bit moments. They round by larger steps, and gain from a longer walk."""
STREAMS = 4
_EPOCH_BITS = (6, 4, 4, 7)

_FP16_NORMAL = 2.0**-14
DROPPED = {torch.float16: 13, torch.bfloat16: 16}


def _stride(stream: int, choice: int) -> int:
    """How far the phase moves at each step.

    A long golden-ratio walk resonates with periods such as 21 or 55. So each long walk takes
    another number whose continued fraction has only ones and twos: all cover the interval evenly.
    """
    if stream != BLOCK_STREAM:
        return GOLDEN
    stride = 0.5
    for bit in range(16):
        stride = 1 / (1 + (choice >> bit & 1) + stride)
    return int(stride * 2**32)


@lru_cache(maxsize=64)
def _walks(epochs: tuple[int, ...]) -> list[tuple[int, int]]:
    """For each stream, the stride and the start of its walk."""
    starts = [xxhash.xxh32_intdigest(struct.pack("<q", n), seed=i) for i, n in enumerate(epochs)]
    return [(_stride(stream, start), start) for stream, start in enumerate(starts)]


@lru_cache(maxsize=4096)  # Parameters that skip steps each have a count of their own.
def offsets(step: int) -> tuple[int, ...]:
    """The part of the phase that all elements share at this step, for each stream."""
    walks = _walks(tuple([step >> bits for bits in _EPOCH_BITS]))
    return tuple([wrap(step * stride + start) for stride, start in walks])


def independent_seed(number: int) -> int:
    """An argument for `offsets` whose phases are unrelated to any step's or other number's."""
    return -number << max(_EPOCH_BITS)


def walk(index: Tensor) -> Tensor:
    """The part of the phase that depends on the element. Linear in the int32 index."""
    return index * INDEX_STRIDE


def bound(value: Tensor, ceiling: float) -> Tensor:
    """Make `value` safe to round: finite sizes end at `ceiling`, and a quiet NaN cannot carry."""
    (limit,) = struct.unpack("<i", struct.pack("<f", ceiling))
    bits, size = to_bits(value), value.abs()
    beyond = torch.where(size < math.inf, (bits & SIGN) | limit, bits & (SIGN | QUIET_NAN))
    return torch.where(usually(size <= ceiling), value, from_bits(beyond))


def nudge(value: Tensor, phase: Tensor, count: int) -> Tensor:
    """The bits of `value` with noise added to the last `count`, ready to be cut off."""
    noise: Tensor = shift_right(phase, 32 - count) & (2**count - 1)
    return to_bits(value) + noise


def cut_off(bits: Tensor, count: int) -> Tensor:
    """The fp32 value of some bits, without their last `count`."""
    return from_bits(bits & -(2**count))


def drop_bits(value: Tensor, phase: Tensor, count: int) -> Tensor:
    """Clear the last `count` bits, rounding the size up in proportion to what they held."""
    return cut_off(nudge(value, phase, count), count)


def round_normal(value: Tensor, phase: Tensor, dtype: torch.dtype) -> Tensor:
    """`round_to` for values that are not fp16 subnormals. A NaN must have the phase 0."""
    return drop_bits(value, phase, DROPPED[dtype]).to(dtype)


def round_to(value: Tensor, phase: Tensor, dtype: torch.dtype, signed: bool = True) -> Tensor:
    """Round bounded fp32 values to fp16 or bf16. Representable ones come through unchanged."""
    # Arithmetic on NVIDIA's GPUs sets every bit of a NaN. Any noise would carry, and leave -0.
    phase = torch.where(value == value, phase, 0)
    if dtype == torch.bfloat16:
        return round_normal(value, phase, dtype)
    # fp16's subnormals are evenly spaced. Lifted into its first binade, they lose the same
    # 13 bits as any other value.
    size = value.abs() if signed else value
    lift = torch.where(size < _FP16_NORMAL, _FP16_NORMAL, 0.0).to(torch.float32)
    size = drop_bits(size + lift, phase, DROPPED[dtype]) - lift
    return (from_bits(to_bits(size) | (to_bits(value) & SIGN)) if signed else size).to(dtype)
