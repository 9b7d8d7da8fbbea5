"""A folder from `torch.distributed.checkpoint`, read in one process with no model.

The folder's metadata and its settings are pickles, so reading one can run code.
"""

import math
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import CheckpointError
from ..state.entry import Source
from . import manifest
from . import state_dict as state_dicts
from .atomic import PathLike
from .choosing import Keys, choose
from .model import Checkpoint

_GROUPS = "param_groups"

_Tree = dict[Any, Any]


class _Leaf(NamedTuple):
    """A value that has not been read."""

    key: str


class _Folder:
    def __init__(self, path: PathLike) -> None:
        # Slow to import.
        from torch.distributed.checkpoint.filesystem import FileSystemReader

        self.name = repr(os.fspath(path))
        self._reader = FileSystemReader(Path(path).absolute())
        try:
            self._metadata = self._reader.read_metadata()
            self._reader.set_up_storage_reader(self._metadata, True)
            self._outlines: dict[str, Any] = dict(self._metadata.state_dict_metadata)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # A damaged pickle can fail in any way.
            raise CheckpointError(
                f"The '.metadata' of {self.name} is cut short or damaged: {error!r:.200}"
            ) from error

    def tree(self) -> _Tree:
        """What was saved, in its order. A list is a dict with int keys."""
        root: _Tree = {}
        for key, (*parents, last) in (self._metadata.planner_data or {}).items():
            node = root
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = _Leaf(key)
        return root

    def resolve(self, node: _Tree | _Leaf, lazy: bool = False) -> Any:
        """The values in a part of the tree. If `lazy`, a `Source` for each full-size tensor."""
        if isinstance(node, dict):
            values = {key: self.resolve(child, lazy) for key, child in node.items()}
            is_list = all(isinstance(key, int) for key in values)
            return [values[key] for key in sorted(values)] if is_list else values
        outline = self._outlines.get(node.key)
        if lazy and (shape := tuple(getattr(outline, "size", ()))) and outline:
            return Source(node.key, shape, outline.properties.dtype, partial(self._read, node.key))
        return self._read(node.key)

    def _read(self, key: str) -> Any:
        from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

        outline, target = self._outlines.get(key), dict[str, Any]({key: None})
        if outline and hasattr(outline, "chunks"):
            if sum(math.prod(chunk.sizes) for chunk in outline.chunks) != math.prod(outline.size):
                raise CheckpointError(f"{self.name} lacks some shards of {key!r}.")
            target[key] = torch.empty(outline.size, dtype=outline.properties.dtype, device="cpu")
        # `dcp.load` would read the metadata again for each tensor.
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        try:
            planner.set_up_planner(target, self._metadata, True)
            self._reader.read_data(planner.create_local_plan(), planner).wait()
        except MemoryError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"{key!r} cannot be read from {self.name}: {error!s:.200}"
            ) from error
        return target[key]


def _optimizers(node: _Tree, where: Keys = ()) -> Iterator[tuple[Keys, _Tree]]:
    if any(str(key).partition(".")[0] == _GROUPS for key in node):
        yield where, node
        return
    for key, child in node.items():
        if isinstance(child, dict):
            yield from _optimizers(child, (*where, key))


def _nested(folder: _Folder, node: _Tree) -> dict[str, Any]:
    wanted = (_GROUPS, state_dicts.SNAPSHOT, state_dicts.ALGORITHMS)
    state_dict = {
        key: folder.resolve(child)
        for key, child in node.items()
        if key in wanted or "SCALE_VALUE" in str(key).upper()
    }
    state_dicts.check_groups(state_dict[_GROUPS])
    # Saving turns the keys of "state" into strings, but not the ids in the groups.
    ids = {str(key): key for group in state_dict[_GROUPS] for key in group["params"]}
    state_dict["state"] = {
        ids.get(key, key): folder.resolve(child, lazy=True)
        for key, child in node.get("state", {}).items()
    }
    return state_dict


def _flattened(folder: _Folder, node: _Tree) -> dict[str, Any]:
    """Keys are `state.<param>.<key>` and `param_groups.<param>.<setting>`.

    The groups are not recorded: each run of parameters with equal settings is taken for one.
    """
    sections: dict[str, dict[str, dict[str, Any]]] = {"state": {}, _GROUPS: {}}
    for flat, child in node.items():
        section, _, rest = str(flat).partition(".")
        if section in sections:
            param, _, key = rest.rpartition(".")
            value = folder.resolve(child, lazy=section == "state")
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


def read(folder: PathLike, optimizer: str | None = None) -> Checkpoint:
    """The optimizer in a folder, ours or torch's. Each buffer is put together when it is read."""
    if not is_folder(folder):
        raise FileNotFoundError(
            f"{os.fspath(folder)!r} is no finished distributed checkpoint: it has no '.metadata'."
        )
    opened = _Folder(folder)
    _, node = choose(dict(_optimizers(opened.tree())), optimizer, opened.name)
    state_dict = (_nested if _GROUPS in node else _flattened)(opened, node)
    groups = state_dict[_GROUPS]
    if all(isinstance(key, str) for group in groups for key in group["params"]):
        for group in groups:
            group.setdefault("param_names", list(group["params"]))
    return state_dicts.read(state_dict)
