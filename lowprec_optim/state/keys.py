"""The keys of a parameter's state, in a dict and in a file."""

from functools import cache

from ..formats.layout import LOW
from ..formats.options import possible_formats
from ..rules.base import Algorithm, Buffer

STEP, STAMP, MEAN_SQUARE_WEIGHT = "step", "_stamp", "_mean_share"
COMPLEX = "_complex"
"""Only a complex parameter has this key. Its 0-dim tensor has the dtype of the parameter's parts,
so that a checkpoint can be turned into torch's without the model."""
SCALE_SUFFIX = ".SCALE_VALUE"


@cache
def own_keys(algorithm: Algorithm) -> frozenset[str]:
    """Every key that our state of an algorithm can have."""
    formats = [fmt for each in possible_formats(algorithm.buffers).values() for fmt in each]
    keys = [key for fmt in formats for key in (*fmt.tensors, fmt.scale_key)]
    return frozenset({STEP, STAMP, LOW, MEAN_SQUARE_WEIGHT, COMPLEX, *keys, *algorithm.scalars})


@cache
def buffers_by_stock_key(algorithm: Algorithm) -> dict[str, tuple[Buffer, ...]]:
    """The moments under each key of the stock class, which stacks those that share a key."""
    every = algorithm.buffers
    return {b.stock_key: tuple(a for a in every if a.stock_key == b.stock_key) for b in every}


@cache
def stock_keys(algorithm: Algorithm) -> tuple[str, ...]:
    """The keys of the stock class's state, apart from the step count."""
    return (*buffers_by_stock_key(algorithm), *algorithm.scalars.values())


def flat_key(param: str, key: str) -> str:
    """What a key of a parameter's state is called in a file."""
    if key.endswith("_scale"):
        return flat_scale_key(param, key.removesuffix("_scale"))
    if key == STEP or key.startswith("_"):
        return f"{param}_{key.removeprefix('_')}"
    return f"{param}_{key}_0"


def flat_scale_key(param: str, moment: str) -> str:
    return flat_key(param, moment) + SCALE_SUFFIX


def is_scale_key(key: object) -> bool:
    """Whether a flat key is meant as a scale's, however it is spelt."""
    return "SCALE_VALUE" in str(key).upper()
