"""Opening a checkpoint of any kind: a state dict, a file or a folder."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from ..errors import CheckpointError
from ..files import PathLike
from ..state.keys import is_scale_key
from . import file, folder
from . import state_dict as state_dicts
from .choosing import Choice, Keys, choose
from .contents import Checkpoint
from .foreign import paddle_files, paddle_state, pickles
from .foreign.torch_file import TorchFile, is_torch_file

FOLDER_FILES = ("optimizer.safetensors", "optimizer.pt", "optimizer.bin", "optimizer_0")
"""What Trainer and accelerate call the optimizer's part of a checkpoint folder."""

_NUMBERED = re.compile(r"optimizer_([1-9]\d*)(\.bin)?")
"""accelerate's names for the optimizers after the first."""

_DEEPSPEED = ("*_optim_states.pt", "*_model_states.pt")
"""DeepSpeed's files with an optimizer: one for each rank under ZeRO, and otherwise the model's."""

_OWN_KEYS = ("state", "param_groups", state_dicts.SNAPSHOT, state_dicts.ALGORITHMS)


class Opened(NamedTuple):
    checkpoint: Checkpoint
    path: Path | None = None
    """The file or the distributed checkpoint that it is read from."""
    bundled: bool = False
    """Whether the source holds other things too, such as a model's weights."""


def open_source(source: Mapping[str, Any] | PathLike, to_inspect: bool = False) -> Opened:
    """A state dict, a file from `lp.save` or `torch.save`, or a checkpoint folder. Paddle's state
    opens only `to_inspect`.
    """
    if isinstance(source, Mapping):
        if paddle_state.is_flat_dict(source):
            return _open_paddle(source, "The dict", None, to_inspect)
        return _open_dict(source, None, None)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"Expected an optimizer's state dict or a path, not {type(source).__name__}."
        )
    path, optimizer = Path(source), source.optimizer if isinstance(source, Choice) else None
    if paddle_files.is_paddles(path):
        return _open_paddle(paddle_files.read(path), repr(str(path)), optimizer, to_inspect)
    if path.is_dir() and not folder.is_folder(path):
        path, optimizer = _optimizer_in(path, optimizer)
    if folder.is_folder(path):
        return Opened(folder.read(path, optimizer), path)
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{str(path)!r} {problem}.")
    if is_torch_file(path):
        saved = TorchFile(path, str(path))
        return _open_dict(saved.contents, path, optimizer, saved.build)
    _, checkpoint = choose({(): file.read(path)}, optimizer, repr(str(path)))
    with safe_open(path, "pt", backend="pread") as header:
        return Opened(checkpoint, path, bundled=header.metadata() not in (None, {"format": "pt"}))


def _open_paddle(
    flat: Mapping[str, Any], what: str, optimizer: str | None, to_inspect: bool
) -> Opened:
    if not to_inspect:
        raise CheckpointError(
            f"{what} is Paddle's, and needs its model: load it with lp.load_paddle."
        )
    return Opened(choose({(): paddle_state.checkpoint_of(flat)}, optimizer, what)[1])


def _optimizer_in(parent: Path, optimizer: str | None) -> tuple[Path, str | None]:
    """The optimizer's part of a folder, and the choice that is left to make inside that part."""
    found = [name for name in FOLDER_FILES if (parent / name).exists()]
    if len(found) > 1:
        raise CheckpointError(f"{str(parent)!r} has both {found[0]} and {found[1]}. Name one.")
    later = {int(m[1]): m[0] for m in map(_NUMBERED.fullmatch, os.listdir(parent)) if m}
    if found and later:
        parts = {(name,): parent / name for name in found + [later[n] for n in sorted(later)]}
        return choose(parts, optimizer, repr(str(parent)))[1], None
    if found:
        return parent / found[0], optimizer
    for pattern in _DEEPSPEED:
        if files := sorted([*parent.glob(pattern), *parent.glob(f"global_step*/{pattern}")]):
            parts = {(str(file.relative_to(parent)),): file for file in files}
            return choose(parts, optimizer, repr(str(parent)))[1], None
    inside = sorted(parent.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name))
    hint = f" Name one checkpoint, such as {str(inside[-1])!r}." if inside else ""
    raise FileNotFoundError(f"{str(parent)!r} has none of {', '.join(FOLDER_FILES)}.{hint}")


def _state_dicts_in(contents: object) -> dict[Keys, Any]:
    """Training scripts and Lightning keep an optimizer's dict up to two levels down. Wrappers of
    several optimizers add two more. A container is searched once, however often it is shared.
    """
    found: dict[Keys, Any] = {}
    level: list[tuple[Keys, Any]] = [((), contents)]
    seen = {id(contents)}
    for depth in range(5):
        below = []
        for where, value in level:
            if isinstance(value, Mapping) and "param_groups" in value:
                found[where] = value
            elif isinstance(value, Mapping | list | tuple):
                for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                    if isinstance(item, Mapping | list | tuple) and id(item) not in seen:
                        seen.add(id(item))
                        below.append(((*where, key), item))
        if found and depth == 2:
            break
        level = below
    return found


def _open_dict(
    contents: object,
    path: Path | None,
    optimizer: str | None,
    build: Callable[[Any], Any] = lambda part: part,
) -> Opened:
    what = repr(str(path)) if path else "The dict"
    if isinstance(contents, pickles.Symbolic):
        build(contents)  # This names the class, if the file is one pickled object.
    where, found = choose(_state_dicts_in(contents), optimizer, what)
    state_dict = build(found)
    others = [k for k in state_dict if k not in _OWN_KEYS and not is_scale_key(k)]
    return Opened(state_dicts.read(state_dict), path, bundled=bool(where or others))
