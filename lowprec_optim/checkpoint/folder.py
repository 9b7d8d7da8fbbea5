"""A folder from `torch.distributed.checkpoint`, read in one process with no model.

torch's own reader would run whatever code the folder's pickles name, so it is not used.
"""

import io
import math
import operator
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import CheckpointError
from ..files import PathLike
from ..state.entry import Source
from ..state.keys import is_scale_key
from . import manifest
from . import state_dict as state_dicts
from .choosing import Keys, choose
from .contents import Checkpoint
from .foreign import pickles, torch_file
from .foreign.torch_file import TorchFile

_GROUPS = "param_groups"

_Tree = dict[Any, Any]


class _Fields:
    """Stands for an instance of one of the dataclasses in a folder's metadata."""

    def __init__(self, *_: object, state: Any = None) -> None:
        self.state = state

    def __getitem__(self, field: Any) -> Any:
        return self.state[field]


_DCP = "torch.distributed.checkpoint"
_METADATA_CLASSES = (
    "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex StorageMeta TensorProperties "
    "TensorStorageMetadata _MEM_FORMAT_ENCODING"
)
_ALLOWED_IN_METADATA = {
    **torch_file.DTYPES,
    **{f"{_DCP}.metadata.{name}": _Fields for name in _METADATA_CLASSES.split()},
    f"{_DCP}.filesystem._StorageInfo": _Fields,
    "torch.Size": lambda sizes: tuple(map(operator.index, sizes)),
    "torch.serialization._get_layout": _Fields,
    # Python 3.11.2 pickles an enum's member so. The only one here, a memory format, is never read.
    "builtins.getattr": _Fields,
}


class _Extent(NamedTuple):
    """Where the output of one `torch.save` lies in the folder."""

    path: Path
    offset: int
    length: int


class _Leaf(NamedTuple):
    """A value that has not been read: one extent, or a tensor's chunks by their offsets."""

    key: str
    extents: dict[tuple[int, ...] | None, _Extent]
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()
    chunks: Mapping[tuple[int, ...], tuple[int, ...]] = {}
    """The shape of each part of a tensor, by its offsets."""


def _extents(folder: Path, storage_data: Any) -> dict[str, dict[Any, _Extent]]:
    """By key, and then by a chunk's offsets."""
    extents: dict[str, dict[Any, _Extent]] = {}
    for index, info in storage_data.items():
        relative = Path(info["relative_path"])
        if relative.anchor or ".." in relative.parts:
            raise ValueError(f"{str(relative)!r} lies outside the folder.")
        if info.state.get("transform_descriptors"):
            raise CheckpointError(
                f"{str(folder)!r} is compressed or encrypted. Load it with dcp.load, and pass the "
                "state dict."
            )
        extent = _Extent(folder / relative, int(info["offset"]), int(info["length"]))
        extents.setdefault(index["fqn"], {})[index.state.get("offset")] = extent
    return extents


def _leaf(key: str, metadata: _Fields, extents: dict[Any, _Extent]) -> _Leaf:
    if not metadata.state:
        return _Leaf(key, extents)
    # An empty shard can have the offsets of a full one.
    boxes = ((chunk["offsets"], chunk["sizes"]) for chunk in metadata["chunks"])
    chunks = {offsets: shape for offsets, shape in boxes if math.prod(shape)}
    return _Leaf(key, extents, metadata["properties"][0], metadata["size"], chunks)


def _tree(folder: Path) -> _Tree:
    """What was saved, in its order. A list is a dict with int keys."""
    path, root = folder / ".metadata", _Tree()
    data = path.read_bytes()
    with pickles.reporting_damage(f"The '.metadata' of {str(folder)!r} is cut short or damaged"):
        pickle = pickles.parse(io.BytesIO(data), str(path), len(data))
        # This field has the folder's first path, of whichever class its saver used.
        fields = pickle.contents.state | {"storage_meta": None}
        metadata = pickle.build(fields, _ALLOWED_IN_METADATA)
        extents = _extents(folder, metadata["storage_data"])
        for key, (*parents, last) in (metadata["planner_data"] or {}).items():
            if len(parents) > pickles.MAX_DEPTH:
                raise ValueError(f"{key!r} is nested deeper than {pickles.MAX_DEPTH} levels.")
            node = root
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = _leaf(key, metadata["state_dict_metadata"][key], extents.get(key, {}))
    return root


def _leaves(node: _Tree | _Leaf) -> Iterator[_Leaf]:
    if isinstance(node, _Leaf):
        yield node
    else:
        for child in node.values():
            yield from _leaves(child)


def _check_sizes(node: _Tree, folder: Path) -> None:
    """Refuse metadata that promises more data than the folder's files have."""
    claimed, paths = 0, set()
    for leaf in _leaves(node):
        with _reading(leaf, folder):
            stored = sum(extent.length for extent in leaf.extents.values())
            paths |= {extent.path for extent in leaf.extents.values()}
            covered = sum(map(math.prod, leaf.chunks.values()))
            if leaf.dtype and covered != math.prod(leaf.shape):
                raise CheckpointError(f"{str(folder)!r} lacks some shards of {leaf.key!r}.")
            numbers = *leaf.shape, *(n for each in leaf.extents.values() for n in each[1:])
            if min(numbers, default=0) < 0:
                raise ValueError("A size is negative.")
            claimed += max(stored, math.prod(leaf.shape) * (leaf.dtype or torch.uint8).itemsize)
    with pickles.reporting_damage(f"A file of {str(folder)!r} cannot be read"):
        size = sum(path.stat().st_size for path in paths)
    if claimed > pickles.MAX_EXPANSION * size:
        raise CheckpointError(
            f"{str(folder)!r} is cut short or damaged: its metadata lists {claimed:,} bytes, more "
            f"than the limit of {pickles.MAX_EXPANSION} times the size of its files."
        )


def _reading(leaf: _Leaf, folder: Path) -> AbstractContextManager[None]:
    return pickles.reporting_damage(f"{leaf.key!r} cannot be read from {str(folder)!r}")


def _load(extent: _Extent) -> Any:
    if not extent.path.is_file():
        raise ValueError(f"{extent.path.name!r} is not a regular file.")
    with open(extent.path, "rb") as stream:
        stream.seek(extent.offset)
        file = TorchFile(stream.read(extent.length), str(extent.path))
    return file.build(file.contents)


def _read(leaf: _Leaf, folder: Path) -> Any:
    with _reading(leaf, folder):
        if leaf.dtype is None:
            return _load(leaf.extents[None])
        tensor = torch.zeros(leaf.shape, dtype=leaf.dtype, device="cpu")
        for offsets, shape in leaf.chunks.items():
            box = tuple(slice(at, at + size) for at, size in zip(offsets, shape, strict=True))
            tensor[box] = _load(leaf.extents[offsets]).view(shape)
        return tensor


def _values(node: _Tree | _Leaf, folder: Path, lazy: bool = False) -> Any:
    """The values in a part of the tree. If `lazy`, a `Source` for each full-size tensor."""
    if isinstance(node, dict):
        values = {key: _values(child, folder, lazy) for key, child in node.items()}
        is_list = all(isinstance(key, int) for key in values)
        return [values[key] for key in sorted(values)] if is_list else values
    if lazy and node.dtype and node.shape:
        return Source(node.key, node.shape, node.dtype, partial(_read, node, folder))
    return _read(node, folder)


def _optimizers(node: _Tree, where: Keys = ()) -> Iterator[tuple[Keys, _Tree]]:
    if any(str(key).partition(".")[0] == _GROUPS for key in node):
        yield where, node
        return
    for key, child in node.items():
        if isinstance(child, dict):
            yield from _optimizers(child, (*where, key))


def _nested(node: _Tree, folder: Path) -> dict[str, Any]:
    wanted = (_GROUPS, state_dicts.SNAPSHOT, state_dicts.ALGORITHMS)
    state_dict: dict[str, Any] = {
        key: _values(child, folder) if key in wanted or is_scale_key(key) else None
        for key, child in node.items()
    }
    state_dicts.check_groups(state_dict[_GROUPS])
    # Saving turns the keys of "state" into strings, but not the ids in the groups.
    ids = {str(key): key for group in state_dict[_GROUPS] for key in group["params"]}
    state_dict["state"] = {
        ids.get(key, key): _values(child, folder, lazy=True)
        for key, child in node.get("state", {}).items()
    }
    return state_dict


def _flattened(node: _Tree, folder: Path) -> dict[str, Any]:
    """Keys are `state.<param>.<key>` and `param_groups.<param>.<setting>`.

    The groups are not recorded: each run of parameters with equal settings is taken for one.
    """
    sections: dict[str, dict[str, dict[str, Any]]] = {"state": {}, _GROUPS: {}}
    for flat, child in node.items():
        section, _, rest = str(flat).partition(".")
        if section in sections:
            param, _, key = rest.rpartition(".")
            value = _values(child, folder, lazy=section == "state")
            sections[section].setdefault(param, {})[key] = value
    groups: list[dict[str, Any]] = []
    previous = None
    for param, settings in sections[_GROUPS].items():
        comparable = {key: manifest.to_json(value, key) for key, value in settings.items()}
        if comparable != previous:
            groups.append({**settings, "params": []})
        groups[-1]["params"].append(param)
        previous = comparable
    return {"state": sections["state"], _GROUPS: groups}


def is_folder(path: PathLike) -> bool:
    """Whether `path` is a finished distributed checkpoint."""
    return (Path(path) / ".metadata").is_file()


def read(path: PathLike, optimizer: str | None = None) -> Checkpoint:
    """The optimizer in a folder, ours or torch's. Each buffer is put together when it is read."""
    if not is_folder(path):
        raise FileNotFoundError(
            f"{os.fspath(path)!r} is no finished distributed checkpoint: it has no '.metadata'."
        )
    folder = Path(path).absolute()
    _, node = choose(dict(_optimizers(_tree(folder))), optimizer, repr(os.fspath(path)))
    _check_sizes(node, folder)
    state_dict = (_nested if _GROUPS in node else _flattened)(node, folder)
    groups = state_dict[_GROUPS]
    if all(isinstance(key, str) for group in groups for key in group["params"]):
        for group in groups:
            group.setdefault("param_names", list(group["params"]))
    return state_dicts.read(state_dict)
