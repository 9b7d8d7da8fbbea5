"""How a tensor is cut into blocks, and which tensors are worth cutting.

A row is an index of dimension 0, or all of a one-dimensional tensor. Each row, in row-major order,
is cut into blocks of 128 elements, of which the last may be shorter. So the blocks' numbers can be
sharded like the tensor.
"""

import math
from collections.abc import Sequence
from typing import Any

from ..tensors import shards

BLOCK = 128
LEAST_ELEMENTS = 4096
SHORTEST_ROW = 32
CUT = "shards would cut a block"


def rows(shape: Sequence[int]) -> tuple[int, int]:
    """The number of rows, and their length."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def per_row(length: int) -> int:
    return -(-length // BLOCK)


def shape_of(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of a tensor with one number for each block."""
    count, length = rows(shape)
    return (count, per_row(length)) if len(shape) > 1 else (per_row(length),)


def obstacle(shape: Sequence[int], tensor: Any = None) -> str | None:
    """Why a tensor of this shape, sharded as `tensor` is, gets no blocks."""
    if math.prod(shape) < LEAST_ELEMENTS:
        return f"under {LEAST_ELEMENTS:,} elements"
    if rows(shape)[1] < SHORTEST_ROW:
        return f"rows under {SHORTEST_ROW} elements"
    parts = shards.parts_along(tensor)
    # A sharded vector never has blocks, so that its state has the same keys at any world size.
    if any(dim > 1 or len(shape) == 1 for dim in parts):
        return CUT
    if 1 in parts and (shape[1] % parts[1] or rows(shape)[1] % (parts[1] * BLOCK)):
        return CUT
    return None
