"""Safetensors files, one tensor at a time.

The safetensors library reads them. It writes only from tensors that are all in host memory at
once, which sharded and GPU state need not fit into, so writing is done here.
"""

import json
import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import CheckpointError
from ..files import PathLike
from ..state.entry import Source
from .foreign.torch_file import is_torch_file

MAX_HEADER_BYTES = 64 * 2**20

_DTYPES = {
    "F64": torch.float64,
    "I64": torch.int64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def raw_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.cpu().resolve_neg().contiguous().view(-1)
    array: Any = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
    return memoryview(array)


def checksum(source: Source, data: memoryview) -> str:
    """XXH3-64 of a tensor's dtype, shape and bytes, as 16 hex digits."""
    digest = xxhash.xxh3_64(f"{_CODES[source.dtype]}{list(source.shape)}".encode())
    digest.update(data)
    return digest.hexdigest()


def write_header(stream: BinaryIO, sources: Sequence[Source]) -> dict[str, int]:
    """Returns where in the file each tensor goes. The widest come first, so each is aligned."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end, starts = 0, {}
    for key, shape, dtype, *_ in sorted(sources, key=lambda source: -source.dtype.itemsize):
        if dtype not in _CODES or key in starts:
            problem = "would be in the file twice" if key in starts else f"is {dtype}"
            raise CheckpointError(f"{key!r} {problem}, and cannot be saved.")
        starts[key], end = end, end + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (starts[key], end)}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise CheckpointError(f"The header would pass the limit of {MAX_HEADER_BYTES} bytes.")
    stream.write(len(text).to_bytes(8, "little") + text)
    return {key: 8 + len(text) + start for key, start in starts.items()}


def is_safetensors(path: PathLike) -> bool:
    """Whether a file begins with the length of a header, and then with that header."""
    with open(path, "rb") as stream:
        return stream.read(9)[7:] == b"\0{"


def open_tensors(
    path: PathLike, more_dtypes: Mapping[str, torch.dtype] = {}
) -> dict[str, Source | None]:
    """The tensors of a file, unread; None for those of a dtype that is neither among those that
    we write nor among `more_dtypes`.

    The file stays open for as long as they are in use, so replacing it does not disturb them.
    """
    name = os.fspath(path)
    if is_torch_file(name):
        raise CheckpointError(
            f"{name!r} is not a safetensors file. If torch.save wrote it, use "
            "optimizer.load_state_dict(torch.load(path))."
        )
    with open(name, "rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
    if length > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"{name!r} is damaged or not a safetensors file: its header claims {length} bytes, "
            f"and the limit is {MAX_HEADER_BYTES}."
        )
    try:
        file = safe_open(name, "pt", backend="pread")
    except SafetensorError as error:
        raise CheckpointError(
            f"{name!r} is cut short, damaged or not a safetensors file: {str(error)!r:.300}"
        ) from None

    def read(key: str) -> Tensor:
        try:
            with torch.device("cpu"):
                tensor: Tensor = file.get_tensor(key)
        except (SafetensorError, RuntimeError, ValueError, TypeError, OverflowError) as error:
            raise CheckpointError(
                f"{key!r} cannot be read from {name!r}: {str(error)!r:.300}"
            ) from None
        return tensor

    tensors, dtypes = dict[str, Source | None](), {**_DTYPES, **more_dtypes}
    for key in file.offset_keys():
        header = file.get_slice(key)
        dtype = dtypes.get(header.get_dtype())
        tensors[key] = (
            Source(key, tuple(header.get_shape()), dtype, partial(read, key)) if dtype else None
        )
    return tensors
