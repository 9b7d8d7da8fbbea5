"""Writing a checkpoint again: in another format, or after an edit."""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..formats.base import FLOATS, Format, Spec
from ..formats.layout import Layout
from ..formats.options import Options, layout_of, parse_option
from ..formats.stored import Stored
from ..interop import stock
from ..rules.base import Role
from ..state import building, checks, variance
from ..state.entry import Moment, Source
from ..state.stamp import STAMP, Stamp
from . import file, sources
from . import state_dict as state_dicts
from .atomic import PathLike, replacing
from .model import Checkpoint

TORCH_SUFFIXES = (".pt", ".pth", ".bin")

Moments = dict[str, Moment]
Progress = Callable[[float], None]


def convert(
    source: Mapping[str, Any] | PathLike,
    destination: PathLike,
    to: str | torch.dtype,
    *,
    force: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write a checkpoint with its moments in another format, atomically. It needs no model.

    Args:
        source: A file from `lp.save` or `torch.save`, a checkpoint folder or a state dict, of
            one of our optimizers or of the class that it replaces.
        destination: A safetensors file for `lp.load`; or, if the name ends in .pt, .pth or .bin,
            a file for `torch.load` and `load_state_dict`.
        to: "int8", "fp16", "bf16" or "fp32"; or "torch" for the state dict of the class that ours
            replaces, which is always written by `torch.save`.
        force: Replace `destination` if it exists.
        progress: Called as the work advances with the share that is done, from 0 to 1.
    """
    target = _parse_target(to)
    if target == "torch" and Path(destination).suffix.lower() == ".safetensors":
        raise ValueError(
            f"torch's state dict is not a safetensors file: end {os.fspath(destination)!r} in .pt."
        )
    opened = sources.open_source(source)
    if target == "torch":
        _check_extra_bits_survive(opened, destination)
    check_destination(destination, opened, force)
    for key, moment in opened.checkpoint.moments_by_scale_key().items():
        checks.stays_finite(key, moment)
    checkpoint = opened.checkpoint
    meter = _Meter(progress)
    if target == "torch":
        watched = _map_entries(
            checkpoint,
            lambda moments, _: {key: meter.watch(moment, 1) for key, moment in moments.items()},
        )
        _write_stock(watched, destination)
    else:
        write(_in_dtype(checkpoint, target, meter), destination)
    if progress:
        progress(1.0)


def _parse_target(to: object) -> str:
    if isinstance(to, str) and to.strip().lower() == "torch":
        return "torch"
    try:
        return str(parse_option("moment_dtype", "" if to is None else to))
    except ValueError:
        raise ValueError(
            f"Invalid to: {to!r}. Choose 'int8', 'fp16', 'bf16', 'fp32' or 'torch'."
        ) from None


def _check_extra_bits_survive(opened: sources.Opened, destination: PathLike) -> None:
    in_place = opened.path and os.path.exists(destination) and opened.path.samefile(destination)
    if in_place and any(entry.low for _, entry in opened.checkpoint.items()):
        raise ValueError(
            f"{os.fspath(destination)!r} holds extra weight bits, which torch's optimizers have no "
            "place for, so converting it in place would destroy them. Write another file."
        )


def check_destination(destination: PathLike, opened: sources.Opened, force: bool) -> None:
    path = Path(destination)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {str(path)!r}: its folder does not exist.")
    if path.is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder. Name the file to write.")
    if not path.exists():
        return
    shared = [opened.path] if opened.path and opened.bundled else []
    if opened.path and opened.path.is_dir():
        shared = [opened.path / ".metadata", *opened.path.glob("*.distcp")]
    if any(map(path.samefile, shared)):
        raise ValueError(
            f"{str(path)!r} holds more than an optimizer, which would be lost. Write another file."
        )
    if not force:
        raise FileExistsError(f"{str(path)!r} exists. To replace it, use --force (force=True).")


class _Meter:
    """Progress, as the share of elements read."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress, self._done, self._total = progress, 0, 0

    def watch(self, moment: Moment, reads: int) -> Moment:
        """The same moment, which will be read so many times."""
        size = math.prod(moment.source.shape)

        def read() -> Tensor:
            if self._progress:
                self._progress(self._done / max(1, self._total))
            self._done += size
            return file.gather(moment.source)

        self._total += reads * size
        watched = {moment.format.key: moment.source._replace(read=read)}
        return replace(moment, sources=moment.sources | watched)


def _map_entries(
    checkpoint: Checkpoint, change: Callable[[Moments, Layout], Moments], rounds: bool = False
) -> Checkpoint:
    """`change` is given each parameter's moments, and the layout that its group chooses.
    `rounds` says that they are to be stored in that.
    """
    entries = list(checkpoint.entries)
    for group in checkpoint.groups:
        options = Options.of(group)._replace(extra_weight_bits=None)
        for position in group["params"]:
            if (entry := entries[position]) and entry.moments:
                # There is no model, so the parameter is taken to be like its largest moment.
                like = max((m.source for m in entry.moments.values()), key=lambda s: len(s.shape))
                dtypes = {m.format.buffer.role: m.source.dtype for m in entry.moments.values()}
                dtype = torch.float64 if torch.float64 in dtypes.values() else torch.float32
                param = torch.empty(like.shape, dtype=dtypes.get(Role.COPY, dtype), device="meta")
                buffers = tuple(moment.format.buffer for moment in entry.moments.values())
                layout = layout_of(buffers, options, param)
                if rounds:
                    entry = building.before_rounding(entry, layout, variance.share_for(buffers))
                entries[position] = replace(entry, moments=change(entry.moments, layout))
    return replace(checkpoint, entries=entries)


def _in_dtype(checkpoint: Checkpoint, dtype: str, meter: _Meter) -> Checkpoint:
    """Only the new scales are found now. Each moment is converted when it is written."""

    @lru_cache(maxsize=2)  # A moment is several tensors, and may need one other moment.
    def converted(conversion: Callable[[], Stored]) -> Stored:
        return conversion()

    def watch(moments: Moments, layout: Layout) -> Moments:
        twice = {f.buffer.name for f in layout.rescaled if not building.keeps(moments, f)}
        return {key: meter.watch(moment, 1 + (key in twice)) for key, moment in moments.items()}

    def change(moments: Moments, layout: Layout) -> Moments:
        new, sources = dict(moments), dict[str, Source]()
        for fmt in layout.in_order:
            if not building.keeps(moments, fmt):
                new[fmt.buffer.name] = lazily(
                    moments[fmt.buffer.name], fmt, sources, fmt in layout.rescaled
                )
            sources |= new[fmt.buffer.name].sources
        return new

    def lazily(moment: Moment, fmt: Format, earlier: Mapping[str, Source], scaled: bool) -> Moment:
        needed = {key: earlier[key] for key in fmt.reads if key not in fmt.tensors}
        scale = moment.read(file.gather).scale_in(fmt) if scaled else 1.0

        def conversion() -> Stored:
            others = {key: file.gather(source) for key, source in needed.items()}
            stored = moment.read(file.gather).convert(fmt, others)
            if stored.scale != scale:
                raise CheckpointError(f"{moment.source.key!r} changed while it was converted.")
            return stored

        def source(key: str, spec: Spec) -> Source:
            shape = spec.shape(moment.source.shape)
            return Source(key, shape, spec.dtype, lambda: converted(conversion).tensors[key])

        return Moment(fmt, needed | {key: source(key, s) for key, s in fmt.tensors.items()}, scale)

    groups = [{**group, "moment_dtype": dtype} for group in checkpoint.groups]
    return _map_entries(_map_entries(replace(checkpoint, groups=groups), watch, True), change)


def write(checkpoint: Checkpoint, path: PathLike) -> None:
    """Save with the buffers as they are, in the kind of file that the name asks for."""
    if Path(path).suffix.lower() in TORCH_SUFFIXES:
        _torch_save(_state_dict(checkpoint), path)
    else:
        file.write(checkpoint, path)


def _state_dict(checkpoint: Checkpoint) -> dict[str, Any]:
    state = {}
    for group, algorithm in zip(checkpoint.groups, checkpoint.algorithms, strict=True):
        for position in group["params"]:
            if entry := checkpoint.entries[position]:
                own = {key: file.gather(source).cpu() for key, source in entry.contents().items()}
                formats = [moment.format for moment in entry.moments.values()]
                dtype = next(d for d in reversed(FLOATS) if not any(f.narrows(d) for f in formats))
                own[STAMP] = Stamp.of(entry, algorithm, dtype)
                state[position] = own | stock.extras_of(entry)
    state_dict = {"state": state | checkpoint.extras, "param_groups": checkpoint.groups}
    state_dicts.complete(state_dict, checkpoint.algorithms)
    return state_dict


def _write_stock(checkpoint: Checkpoint, path: PathLike) -> None:
    if any(entry.low for _, entry in checkpoint.items()):
        warnings.warn(
            "torch's optimizers have no extra weight bits, so they are left out. To keep them, "
            "save lp.master_weights(optimizer, model).",
            stacklevel=3,
        )
    _torch_save(stock.state_dict_of(checkpoint), path)


def _torch_save(state_dict: Mapping[str, Any], path: PathLike) -> None:
    with replacing(path) as stream:
        try:
            torch.save(state_dict, stream)
        except RuntimeError as error:
            # torch hides a failed write, as to a full disk, behind its failure to end the file.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
