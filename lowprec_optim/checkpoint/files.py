"""Checkpoints as flat safetensors files. docs/checkpoints.md gives the format."""

import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..storage import layout, shards
from ..storage.formats import SECOND_MOMENTS
from . import checks, container, manifest, names, state_dicts
from .atomic import PathLike, replacing
from .model import Checkpoint, Entry, Moment, Source


def _scalar(key: str, value: float, dtype: torch.dtype) -> Source:
    return Source(key, (), dtype, partial(torch.tensor, value, dtype=dtype, device="cpu"))


def tensors_of(checkpoint: Checkpoint) -> list[Source]:
    """The tensors that its file holds, under their keys and in their order."""
    sources = []
    for name, entry in checkpoint.items():
        sources.append(_scalar(f"{name}_step", entry.step, torch.int64))
        for key, moment in entry.moments.items():
            buffer = layout.buffer_key(key, moment.root)
            sources.append(moment.source._replace(key=names.buffer_key(name, buffer)))
            sources.append(_scalar(names.scale_key(name, key), moment.scale, torch.float32))
        if entry.low:
            sources.append(entry.low._replace(key=names.buffer_key(name, layout.LOW)))
        sources += [source._replace(key=name + key) for key, source in entry.scalars.items()]
    return container.in_file_order(sources)


def write_to(stream: BinaryIO, checkpoint: Checkpoint, fetch: Callable[[Source], Tensor]) -> None:
    """Write a file, calling `fetch` once for each of `tensors_of`, in order."""
    sources = tensors_of(checkpoint)
    groups = [
        {str(k): manifest.to_json(v, str(k)) for k, v in g.items()} for g in checkpoint.groups
    ]
    # The manifest comes last. Its checksums have a fixed width, so its size is known now.
    checksums = dict.fromkeys((source.key for source in sources), "0" * 16)
    contents = {
        "optimizer": checkpoint.optimizer,
        "parameters": checkpoint.names,
        "param_groups": groups,
        "checksums": checksums,
    }
    last = Source(manifest.KEY, (len(manifest.dumps(contents)),), torch.uint8, Tensor)
    container.write_header(stream, [*sources, last])
    for source in sources:
        data = container.raw_bytes(fetch(source))
        checksums[source.key] = container.checksum(source, data)
        stream.write(data)
    stream.write(manifest.dumps(contents))


def gather(source: Source) -> Tensor:
    tensor = shards.whole(source.read())
    if tensor.shape != source.shape:
        raise CheckpointError(
            f"This rank is not in the mesh of {source.key!r}, and cannot save it."
        )
    return tensor


def write(
    checkpoint: Checkpoint, path: PathLike, fetch: Callable[[Source], Tensor] = gather
) -> None:
    """Save atomically."""
    with replacing(path) as stream:
        write_to(stream, checkpoint, fetch)


def _read_manifest(path: PathLike, tensors: dict[str, Source | None]) -> dict[str, Any]:
    if manifest.KEY not in tensors:
        ours = any(key.endswith(names.SCALE_SUFFIX) for key in tensors)
        raise CheckpointError(
            f"{os.fspath(path)!r} has no {manifest.KEY!r} tensor. "
            + (
                "Keep that tensor when you edit an optimizer's file."
                if ours
                else f"It looks like a model's weights file ({list(tensors)[:3]!r:.200}), "
                "not an optimizer's state from lp.save."
            )
        )
    source = tensors.pop(manifest.KEY)
    if source is None or source.dtype != torch.uint8 or len(source.shape) != 1:
        raise CheckpointError(f"{manifest.KEY!r} is damaged: it is not a row of bytes.")
    if source.shape[0] > manifest.MAX_BYTES:
        raise CheckpointError(
            f"{manifest.KEY!r} is larger than the limit of {manifest.MAX_BYTES} bytes."
        )
    return manifest.loads(source.read().numpy().tobytes())


class _Tensors:
    """A file's tensors, each to be taken once and checked as it is read."""

    def __init__(self, tensors: Mapping[str, Source | None], checksums: Mapping[str, str]) -> None:
        for key in tensors.keys() - checksums.keys():
            if "SCALE_VALUE" in key.upper():
                raise state_dicts.unknown_scale(
                    key, [k for k in checksums if k.endswith(names.SCALE_SUFFIX)]
                )
            raise CheckpointError(f"{key!r} was added to the file after it was saved.")
        if missing := sorted(checksums.keys() - tensors.keys()):
            raise CheckpointError(f"{missing[0]!r} is missing from the file.")
        self.left, self._checksums = dict(tensors), checksums

    def _pop(self, key: str) -> Source:
        if (source := self.left.pop(key, None)) is None:
            raise CheckpointError(
                f"{key!r} is missing from the file, or has a dtype that it cannot have."
            )
        return source

    def _intact(self, source: Source, tensor: Tensor) -> bool:
        return (
            container.checksum(source, container.raw_bytes(tensor)) == self._checksums[source.key]
        )

    def take(self, key: str) -> Source:
        source = self._pop(key)

        def read() -> Tensor:
            tensor = source.read()
            if not self._intact(source, tensor):
                raise CheckpointError(
                    f"{key!r} is damaged or was changed: its checksum does not match."
                )
            return tensor

        return source._replace(read=read)

    def take_scale(self, key: str) -> float:
        source = self._pop(key)
        if source.shape not in ((), (1,)):
            raise CheckpointError(
                f"{key!r} should be one number, not of the shape {list(source.shape)}."
            )
        tensor = source.read()
        scale = checks.scale(key, tensor)
        if not self._intact(source, tensor):
            warnings.warn(
                f"{key!r} was changed after the file was saved; using {scale!r}.", stacklevel=2
            )
        return scale


def _read_entry(name: str, tensors: _Tensors, checkpoint: Checkpoint) -> Entry | None:
    if (step := f"{name}_step") not in tensors.left:
        return None
    entry = Entry(checks.step(step, tensors.take(step).read()))
    for moment in checkpoint.algorithm.stock_keys:
        for root in (False, True)[: 1 + (moment in SECOND_MOMENTS)]:
            if (key := names.buffer_key(name, layout.buffer_key(moment, root))) in tensors.left:
                scale = tensors.take_scale(names.scale_key(name, moment))
                entry.moments[moment] = Moment(tensors.take(key), scale, root)
    if (key := names.buffer_key(name, layout.LOW)) in tensors.left:
        entry.low = tensors.take(key)
    for key in checkpoint.algorithm.scalars:
        if name + key in tensors.left:
            entry.scalars[key] = tensors.take(name + key)
    checks.dtypes(entry)
    return entry


def read(path: PathLike) -> Checkpoint:
    """Check a file's outline and scales. Each buffer is checked when it is read."""
    found = container.open_tensors(path)
    contents = _read_manifest(path, found)
    try:
        groups = [
            {k: manifest.from_json(v) for k, v in g.items()} for g in contents["param_groups"]
        ]
        param_names, checksums = list(map(str, contents["parameters"])), dict(contents["checksums"])
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"{manifest.KEY!r} is damaged: {error!r:.200}") from None
    state_dicts.check_groups(groups)
    if [position for group in groups for position in group["params"]] != list(
        range(len(param_names))
    ):
        raise CheckpointError(
            f"{manifest.KEY!r} is damaged: its groups do not list its parameters."
        )
    tensors, checkpoint = _Tensors(found, checksums), Checkpoint(groups, param_names, [])
    checkpoint.entries = [_read_entry(name, tensors, checkpoint) for name in param_names]
    if tensors.left:
        raise CheckpointError(f"{next(iter(tensors.left))!r} belongs to no parameter.")
    return checkpoint
