"""Reading the state of torchao's Adam and AdamW, without importing it.

It has torch's keys. The moment of a large tensor is a tensor subclass that holds the codes.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import CheckpointError
from ...state.entry import Source
from ...tensors import shards
from . import codebook

CLASSES = (
    "torchao.optim.subclass_8bit.OptimState8bit",
    "torchao.optim.subclass_4bit.OptimState4bit",
    "torchao.optim.subclass_fp8.OptimStateFp8",
)


class Quantized(NamedTuple):
    """The contents of one of `CLASSES`, as read from a file."""

    shape: tuple[int, ...]
    codes: Tensor
    scale: Tensor
    qmap: Tensor | None

    @classmethod
    def of(cls, args: tuple[Any, ...], attributes: Mapping[str, Any]) -> "Quantized":
        """From the arguments and the attributes with which torch pickles a tensor subclass."""
        _class, _dtype, shape, *_ = args
        return cls(tuple(shape), attributes["codes"], attributes["scale"], attributes.get("qmap"))


def is_quantized(value: object) -> bool:
    kind: type = type(shards.local(value))
    return kind is Quantized or f"{kind.__module__}.{kind.__name__}" in CLASSES


def has_four_bits(value: Any) -> bool:
    part: Any = shards.local(value)
    return is_quantized(value) and 0 < 2 * part.codes.numel() == math.prod(part.shape)


def _unpacked(packed: Source) -> Source:
    """4-bit codes are two to a byte, and the first is in the high half."""

    def read() -> Tensor:
        pairs = packed.read().flatten()
        return torch.stack([pairs >> 4, pairs & 15], dim=1)

    return packed._replace(shape=(2 * math.prod(packed.shape),), read=read)


def _moment(key: str, tensor: Any) -> Source:
    part: Any = shards.local(tensor)
    codes, maxima = Source.of(f"{key}.codes", part.codes), Source.of(f"{key}.scale", part.scale)
    shape, qmap = tuple(part.shape), getattr(part, "qmap", None)
    numel = math.prod(shape)
    codes = _unpacked(codes) if has_four_bits(tensor) else codes
    blocks = math.prod(maxima.shape)
    if math.prod(codes.shape) != numel or not blocks or numel % blocks:
        raise CheckpointError(f"{maxima.key!r} does not have one number for each block.")
    table = None if qmap is None else Source.of(f"{key}.qmap", qmap)
    moment = codebook.decoded(codes._replace(shape=shape), table, maxima, numel // blocks)
    # A shard's bytes stand for those of the whole tensor in proportion.
    held = sum(each.nbytes for each in (part.codes, part.scale, qmap) if each is not None)
    return Source(
        key,
        tuple(tensor.shape),
        torch.float32,
        lambda: shards.wrap_like(moment.read(), tensor),
        encoded_bytes=held * math.prod(tensor.shape) // max(1, numel),
    )


def _widened(key: str, tensor: object) -> Source:
    source = Source.of(key, tensor)
    return source._replace(
        dtype=torch.float32, read=lambda: source.read().float(), encoded_bytes=source.nbytes
    )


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
