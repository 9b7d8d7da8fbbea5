"""Opening a checkpoint of any kind: a state dict, a file or a folder."""

import os
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import CheckpointError
from . import file, folder
from . import state_dict as state_dicts
from .atomic import PathLike
from .model import Checkpoint

FOLDER_FILES = ("optimizer.safetensors", "optimizer.pt", "optimizer.bin", "optimizer_0")
"""What Trainer and accelerate call the optimizer's part of a checkpoint folder."""

_ZIP = b"PK\x03\x04"


class Opened(NamedTuple):
    checkpoint: Checkpoint
    path: Path | None = None
    """The file or the distributed checkpoint that it is read from."""
    bundled: bool = False
    """Whether the source holds other things too, such as a model's weights."""


def open_source(source: Mapping[str, Any] | PathLike) -> Opened:
    """A state dict, a file from `lp.save` or `torch.save`, or a checkpoint folder."""
    if isinstance(source, Mapping):
        return _open_dict(source, None)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"Expected an optimizer's state dict or a path, not {type(source).__name__}."
        )
    path = Path(source)
    if path.is_dir() and not folder.is_folder(path):
        path = _optimizer_in(path)
    if folder.is_folder(path):
        return Opened(folder.read(path), path)
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{str(path)!r} {problem}.")
    if path.suffix == ".pdopt":
        raise CheckpointError(
            f"{str(path)!r} is Paddle's, and needs its model: load it with lp.load_paddle."
        )
    with open(path, "rb") as stream:
        start = stream.read(9)
    # The ninth byte of a safetensors file opens its header, whatever the eight before it are.
    if start.startswith((_ZIP, b"\x80")) and not start.endswith(b"{"):
        return _open_dict(_torch_load(path, zipped=start.startswith(_ZIP)), path)
    return Opened(file.read(path), path)


def _optimizer_in(parent: Path) -> Path:
    found = [name for name in FOLDER_FILES if (parent / name).exists()]
    if len(found) > 1:
        raise CheckpointError(f"{str(parent)!r} has both {found[0]} and {found[1]}. Name one.")
    if found:
        return parent / found[0]
    inside = sorted(parent.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name))
    hint = f" Name one checkpoint, such as {str(inside[-1])!r}." if inside else ""
    raise FileNotFoundError(f"{str(parent)!r} has none of {', '.join(FOLDER_FILES)}.{hint}")


def _torch_load(path: Path, zipped: bool) -> object:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can fail in any way.
        named = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and named:
            raise CheckpointError(
                f"{str(path)!r} holds {named[1]!r}, which torch.load(weights_only=True) refuses "
                "because it could run code. If you trust the file, load it yourself and pass the "
                "state dict."
            ) from None
        raise CheckpointError(
            f"{str(path)!r} is cut short, damaged or not from torch.save ({type(error).__name__})."
        ) from error


def _state_dicts_in(value: object, where: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) and "param_groups" in value:
        yield where, value
    elif depth and isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _state_dicts_in(item, f"{where}[{key!r}]", depth - 1)


def _open_dict(contents: object, path: Path | None) -> Opened:
    """Training scripts and Lightning keep the optimizer's dict one or two levels down."""
    found = dict(_state_dicts_in(contents, "", depth=2))
    what = repr(str(path)) if path else "The dict"
    if not found:
        raise CheckpointError(f"{what} holds no optimizer's state: it has no 'param_groups'.")
    if len(found) > 1:
        raise CheckpointError(
            f"{what} holds several optimizers, at {', '.join(found):.200}. Pass one's state dict."
        )
    ((where, state_dict),) = found.items()
    return Opened(state_dicts.read(state_dict), path, bundled=bool(where))
