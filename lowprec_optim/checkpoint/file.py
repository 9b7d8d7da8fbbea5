"""Checkpoints as flat safetensors files. docs/checkpoints.md gives the format."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import torch
from torch import Tensor

from .. import rules
from ..errors import CheckpointError
from ..files import PathLike, replacing
from ..formats.options import Options
from ..rules.base import Algorithm, Group
from ..state import checks, reading
from ..state.entry import Entry, Source
from ..state.keys import SCALE_SUFFIX, STEP, flat_key, is_scale_key, own_keys
from ..tensors import shards
from . import container, identify, manifest, state_dict
from .contents import Checkpoint


def _extra_key(name: str, key: str) -> str:
    return f"{name}/{key}"


def extra_tensors(entry: Entry) -> dict[str, Source]:
    """The entries of wrappers that become tensors of the file. The others go into the manifest."""
    return {k: v for k, v in entry.extras.items() if isinstance(k, str) and isinstance(v, Source)}


def tensors_of(checkpoint: Checkpoint) -> list[Source]:
    """The tensors of a checkpoint's file, under their flat keys, one parameter after another."""
    sources: list[Source] = []
    for name, entry in checkpoint.items():
        sources += (s._replace(key=flat_key(name, k)) for k, s in entry.contents().items())
        sources += (s._replace(key=_extra_key(name, k)) for k, s in extra_tensors(entry).items())
    return sources


def _extras(checkpoint: Checkpoint) -> dict[str, Any]:
    """The manifest's fields for what wrappers keep in the state, if they keep anything."""
    keys, values = {}, {}
    for name, entry in checkpoint.items():
        if tensors := extra_tensors(entry):
            keys[name] = list(tensors)
        if rest := {key: value for key, value in entry.extras.items() if key not in tensors}:
            rest |= {key: gather(value) for key, value in rest.items() if isinstance(value, Source)}
            values[name] = manifest.to_json(rest, f"The state of {name!r}")
    whole = checkpoint.extras and manifest.to_json(checkpoint.extras, "'state'")
    fields = {"extra_tensors": keys, "extra_values": values, "extra_state": whole}
    return {key: value for key, value in fields.items() if value}


def write_to(stream: BinaryIO, checkpoint: Checkpoint, fetch: Callable[[Source], Tensor]) -> None:
    """Write a file, calling `fetch` once for each of `tensors_of`, in order."""
    sources = tensors_of(checkpoint)
    groups = [
        {str(k): manifest.to_json(v, f"{k!r} in 'param_groups'") for k, v in g.items()}
        for g in checkpoint.groups
    ]
    # The manifest comes last. Its checksums have a fixed width, so its size is known now.
    checksums = dict.fromkeys((source.key for source in sources), "0" * 16)
    versions = [Options.of(group).file_version for group in checkpoint.groups]
    versions += (
        moment.format.file_version for moment in checkpoint.moments_by_scale_key().values()
    )
    extras = _extras(checkpoint)
    if extras or any(entry.weight_after_edits() for _, entry in checkpoint.items()):
        versions.append(2)
    contents = {
        "format_version": max(versions),
        "optimizer": checkpoint.optimizer,
        "parameters": checkpoint.names,
        "param_groups": groups,
        "checksums": checksums,
        **extras,
    }
    if checkpoint.optimizer not in ("AdamW", *rules.ALGORITHMS):
        contents["algorithms"] = [algorithm.name for algorithm in checkpoint.algorithms]
    last = Source(manifest.KEY, (len(manifest.dumps(contents)),), torch.uint8, Tensor)
    starts = container.write_header(stream, [*sources, last])
    for source in sources:
        data = container.raw_bytes(fetch(source))
        checksums[source.key] = container.checksum(source, data)
        stream.seek(starts[source.key])
        stream.write(data)
    stream.seek(starts[manifest.KEY])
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
        ours = any(key.endswith(SCALE_SUFFIX) for key in tensors)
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
            if is_scale_key(key):
                raise checks.unknown_scale(key, [k for k in checksums if k.endswith(SCALE_SUFFIX)])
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


def _read_entry(name: str, tensors: _Tensors, algorithm: Algorithm, group: Group) -> Entry | None:
    if flat_key(name, STEP) not in tensors.left:
        return None
    state: dict[str, Any] = {}
    for key in sorted(own_keys(algorithm)):
        if (flat := flat_key(name, key)) in tensors.left:
            scale = flat.endswith(SCALE_SUFFIX)
            state[key] = tensors.take_scale(flat) if scale else tensors.take(flat)
    return reading.read_unchecked(name, state | {STEP: state[STEP].read()}, algorithm, group)


def read(path: PathLike) -> Checkpoint:
    """Check a file's header, manifest and scales. Each buffer is checked when it is read."""
    found = container.open_tensors(path)
    contents = _read_manifest(path, found)
    try:
        groups = [
            {k: manifest.from_json(v) for k, v in g.items()} for g in contents["param_groups"]
        ]
        param_names, checksums = list(map(str, contents["parameters"])), dict(contents["checksums"])
        single = "Adam" if contents["optimizer"] == "AdamW" else contents["optimizer"]
        recorded = contents.get("algorithms", [single] * len(groups))
        extra_keys = {n: list(map(str, ks)) for n, ks in contents.get("extra_tensors", {}).items()}
        values = contents.get("extra_values", {})
        extra_values = {name: dict(manifest.from_json(each)) for name, each in values.items()}
        extra_state = dict(manifest.from_json(contents.get("extra_state", [])))
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"{manifest.KEY!r} is damaged: {error!r:.200}") from None
    state_dict.check_groups(groups)
    if [position for group in groups for position in group["params"]] != list(
        range(len(param_names))
    ):
        raise CheckpointError(
            f"{manifest.KEY!r} is damaged: its groups do not list its parameters."
        )
    algorithms = identify.algorithms(groups, (), recorded)
    checkpoint = Checkpoint(
        state_dict.settled_groups(groups, algorithms), algorithms, param_names, [], extra_state
    )
    tensors = _Tensors(found, checksums)
    for group, algorithm in zip(groups, algorithms, strict=True):
        checkpoint.entries += (
            _read_entry(param_names[p], tensors, algorithm, group) for p in group["params"]
        )
    for name, entry in checkpoint.items():
        entry.extras = {k: tensors.take(_extra_key(name, k)) for k in extra_keys.get(name, ())}
        entry.extras |= extra_values.get(name, {})
    if tensors.left:
        raise CheckpointError(f"{next(iter(tensors.left))!r} belongs to no parameter.")
    return checkpoint
