"""The files in which Paddle and PaddleNLP keep an optimizer's state, each read as the flat dict."""

import io
import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ...errors import CheckpointError
from ...state.entry import Source
from .. import container, manifest
from . import paddle_state, pickles
from .paddle_state import IGNORED, MASTERS

_INDEX, _MASTER_INDEX, _MODEL_INDEX = (
    f"{part}.safetensors.index.json" for part in ("optimizer", "master_weights", "model")
)
_SHARD = re.compile(r"optimizer-\d+-of-\d+\.safetensors")
_PICKLE = "optimizer.pdopt"
_PICKLE_START = re.compile(rb"\x80.*_moment1_0[^.]", re.DOTALL)
"""A pickle whose first key is Paddle's. In our own state dict, only a scale's key has that text."""

_ALLOWED = {**pickles.NUMPY, "builtins.tuple": pickles.only(tuple, tuple)}
_ADVICE = "A .pdopt file may hold only numpy arrays, saved with paddle.save's default, protocol=4."


def _unpickle(path: Path) -> Mapping[str, Any]:
    name, data = str(path), path.read_bytes()
    with pickles.reporting_damage(f"{name!r} is cut short, damaged or not from paddle.save"):
        pickle = pickles.parse(io.BytesIO(data), name, len(data))
        del data
        if not isinstance(pickle.contents, dict):
            raise CheckpointError(f"{name!r} holds a {type(pickle.contents).__name__}, not a dict.")
        wanted = {key: value for key, value in pickle.contents.items() if key not in IGNORED}
        flat: Mapping[str, Any] = pickle.build(wanted, _ALLOWED, _ADVICE)
    return flat


def _tensors(path: Path) -> dict[str, Source | None]:
    return container.open_tensors(path, {"U16": torch.uint16})  # numpy's stand-in for bf16


def _indexed(path: Path) -> tuple[dict[str, Any], dict[str, Source | None]]:
    """An index of safetensors files, and the tensors that it lists."""
    text, shard, tensors = path.read_bytes(), cache(_tensors), {}
    with pickles.reporting_damage(f"{str(path)!r} is cut short or damaged"):
        index = json.loads(text)
        files = {key: Path(name) for key, name in index.get("weight_map", {}).items()}
    for key, file in files.items():
        if len(file.parts) != 1:
            raise CheckpointError(f"{str(path)!r} points outside its folder, to {str(file)!r}.")
        if key not in shard(path.parent / file):
            raise CheckpointError(f"{key!r} is missing from {str(path.parent / file)!r}.")
        tensors[key] = shard(path.parent / file)[key]
    return index, tensors


def _unified(folder: Path) -> Mapping[str, Any]:
    """PaddleNLP's unified checkpoint. Each tensor is whole in one of its files."""
    index, flat = _indexed(folder / _INDEX)
    if "weight_map" not in index or index.get("ckpt_quant_stage", "O0") != "O0":
        option = "ckpt_quant_stage" if "weight_map" in index else "ignore_merge_optimizer"
        raise CheckpointError(
            f"{str(folder)!r} was saved with PaddleNLP's {option}, which is not supported. "
            "Resume it in PaddleNLP, and save it without."
        )
    if not index.get(MASTERS):
        return flat
    # With skip_save_model_weight, the master weights take the place of the model's.
    path = next(filter(Path.exists, (folder / _MASTER_INDEX, folder / _MODEL_INDEX)), None)
    trained = {key.rpartition("/")[0] for key in flat}  # Frozen fp32 tensors are listed too.
    masters = {k: v for k, v in _indexed(path)[1].items() if k in trained} if path else {}
    if not masters or not all(each and each.dtype == torch.float32 for each in masters.values()):
        raise CheckpointError(
            f"{str(folder)!r} was saved with master weights, but has no {_MASTER_INDEX!r} that "
            "lists them in fp32."
        )
    return {**flat, MASTERS: masters}


def _is_unified(path: Path) -> bool:
    """Whether a path is a unified checkpoint's folder, or its index, or one of its shards."""
    if path.name == _INDEX or _SHARD.fullmatch(path.name):
        return path.is_file() and (path.parent / _INDEX).is_file()
    return (path / _INDEX).is_file()


def is_paddles(path: Path) -> bool:
    """Whether a file or a folder holds an optimizer's state from Paddle."""
    if _is_unified(path) or (path / _PICKLE).is_file():
        return True
    if not path.is_file():
        return False
    if not container.is_safetensors(path):
        with open(path, "rb") as stream:
            return path.suffix == ".pdopt" or bool(_PICKLE_START.match(stream.read(200)))
    keys = _tensors(path)
    return manifest.KEY not in keys and paddle_state.is_flat_dict(keys)


def read(path: Path) -> Mapping[str, Any]:
    """The flat dict. Tensors in safetensors files are `Source`s, and are not read yet."""
    if _is_unified(path):
        return _unified(path if path.is_dir() else path.parent)
    if path.is_dir():
        if not (path / _PICKLE).exists():
            raise FileNotFoundError(f"{str(path)!r} has neither {_INDEX} nor {_PICKLE}.")
        path /= _PICKLE
    return _tensors(path) if container.is_safetensors(path) else _unpickle(path)
