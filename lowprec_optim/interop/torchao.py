"""Reading the state of torchao's Adam and AdamW.

It has torch's keys. The moment of a large tensor is a tensor subclass that holds the codes.
"""

import importlib
import sys
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import CheckpointError
from ..state.entry import Source
from ..tensors import shards
from . import codebook

PACKAGE = "torchao.optim"


def allow_in_pickles(name: str, path: str) -> bool:
    """Whether a class that `torch.load` refused in a file was torchao's, and may now be allowed."""
    if not name.startswith(f"{PACKAGE}.") or sys.modules.get(PACKAGE):
        return False
    try:
        importlib.import_module(PACKAGE)  # Which registers them as safe.
    except ImportError as error:
        raise CheckpointError(
            f"{path!r} holds the state of a torchao optimizer. Reading it needs torchao: {error}"
        ) from error
    return True


def is_quantized(value: object) -> bool:
    return type(shards.local(value)).__module__.startswith(f"{PACKAGE}.")


def _moment(key: str, tensor: Any) -> Source:
    part: Any = shards.local(tensor)
    if type(part).__name__ == "OptimState8bit":
        codes, table, maxima = (
            Source.of(f"{key}.{name}", getattr(part, name)) for name in ("codes", "qmap", "scale")
        )
        if maxima.shape != (part.codes.numel() / part.block_size,):
            raise CheckpointError(f"{maxima.key!r} does not have one number for each block.")
        decode = codebook.decoded(codes, table, maxima, part.block_size).read
    else:
        decode = part.dequantize
    return Source(
        key, tuple(tensor.shape), torch.float32, lambda: shards.wrap_like(decode(), tensor)
    )


def _widened(key: str, tensor: object) -> Source:
    source = Source.of(key, tensor)
    return source._replace(dtype=torch.float32, read=lambda: source.read().float())


def stock_state(name: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """The state with every moment in fp32.

    torchao keeps small tensors, or small shards of one, in the weight's dtype, and all ranks have
    to see the same.
    """
    return {
        key: (_moment if is_quantized(value) else _widened)(f"{name}.{key}", value)
        if "exp_avg" in str(key)
        else value
        for key, value in state.items()
    }
