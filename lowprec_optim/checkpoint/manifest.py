"""The JSON in a file's `__lowprec__` tensor."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from ..errors import CheckpointError
from ..formats.registry import latest_file_version

KEY = "__lowprec__"
MAX_BYTES = 64 * 2**20
MAX_DEPTH = 32

_TENSOR_DTYPES = {
    str(dtype): dtype
    for dtype in (
        torch.float64,
        torch.float32,
        torch.float16,
        torch.bfloat16,
        torch.int64,
        torch.int32,
        torch.bool,
    )
}


def to_json(value: Any, where: str) -> Any:
    """A group's or a wrapper's value as strict JSON. An object stands for any other type."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = [to_json(item, where) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        return {"dict": [to_json(list(item), where) for item in value.items()]}
    if isinstance(value, Tensor) and str(value.dtype) in _TENSOR_DTYPES:
        return {"tensor": [str(value.dtype), to_json(value.tolist(), where)]}
    raise CheckpointError(f"{where} holds a {type(value).__name__}, which cannot be saved.")


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    content = from_json(content)
    if kind == "tensor":
        return torch.tensor(content[1], dtype=_TENSOR_DTYPES[content[0]], device="cpu")
    return {"float": float, "tuple": tuple, "dict": dict}[kind](content)


def _digest(contents: Mapping[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(contents, sort_keys=True).encode())


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [item for item in level if isinstance(item, list | dict)]
        level = [
            each
            for item in containers
            for each in (item.values() if isinstance(item, dict) else item)
        ]
    return any(isinstance(item, list | dict) for item in level)


def dumps(contents: Mapping[str, Any]) -> bytes:
    text = json.dumps({**contents, "checksum": _digest(contents)}).encode()
    if len(text) > MAX_BYTES or _too_deep(contents):
        raise CheckpointError(
            f"'param_groups' passes the limits of {MAX_BYTES} bytes or {MAX_DEPTH} levels."
        )
    return text


def loads(text: bytes) -> dict[str, Any]:
    too_deep = CheckpointError(f"{KEY!r} is nested deeper than the limit of {MAX_DEPTH} levels.")
    try:
        contents = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise CheckpointError(f"{KEY!r} is damaged: it is not JSON.") from None
    if _too_deep(contents):
        raise too_deep
    version = contents.get("format_version") if isinstance(contents, dict) else None
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{KEY!r} is damaged: it has no format version.")
    if version > latest_file_version():
        raise CheckpointError(
            f"The file has format version {version}, and this lowprec_optim reads up to "
            f"{latest_file_version()}. Upgrade lowprec_optim."
        )
    if contents.pop("checksum", None) != _digest(contents):
        raise CheckpointError(f"{KEY!r} is damaged or was changed: its checksum does not match.")
    return dict(contents)
