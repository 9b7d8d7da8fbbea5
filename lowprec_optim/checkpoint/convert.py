"""Writing a checkpoint again: in another format, or after an edit."""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..files import PathLike, replacing
from ..formats import registry
from ..formats.base import FLOATS, HALVES, Format, Spec
from ..formats.layout import Layout
from ..formats.options import Options, layout_at_rest, parse_option
from ..formats.stored import Stored
from ..rules.base import Group, Role, largest_ratio
from ..state import checks, variance
from ..state.entry import Entry, Moment, Source
from ..state.keys import STAMP
from ..state.stamp import Stamp
from . import file, sources, to_bitsandbytes, to_stock
from . import state_dict as state_dicts
from .contents import Checkpoint

TORCH_SUFFIXES = (".pt", ".pth", ".bin")
LIBRARIES: dict[str, Callable[[Checkpoint], dict[str, Any]]] = {
    "torch": to_stock.state_dict_of,
    "bitsandbytes": to_bitsandbytes.state_dict_of,
}
"""The other libraries that a checkpoint can go to, each with what makes its state dict."""


def convert(
    source: Mapping[str, Any] | PathLike,
    destination: PathLike,
    to: str | torch.dtype,
    *,
    force: bool = False,
    progress: Callable[[float], None] | None = None,
) -> None:
    """Write a checkpoint with its moments in another format, atomically. It needs no model.

    Args:
        source: A file from `lp.save` or `torch.save`, a checkpoint folder or a state dict, of
            one of our optimizers or of the class that it replaces.
        destination: A safetensors file for `lp.load`; or, if the name ends in .pt, .pth or .bin,
            a file for `torch.load` and `load_state_dict`.
        to: "int4", "int8", "fp16", "bf16" or "fp32"; "torch" for the state dict of the class
            that ours replaces; or "bitsandbytes" for that of its 8-bit Adam, AdamW or Lion. The
            last two are always written by `torch.save`.
        force: Replace `destination` if it exists.
        progress: Called as the work advances with the fraction that is done, from 0 to 1.
    """
    target = _parse_target(to)
    if target in LIBRARIES and Path(destination).suffix.lower() == ".safetensors":
        raise ValueError(
            f"A state dict for {target} is not a safetensors file: end "
            f"{os.fspath(destination)!r} in .pt."
        )
    opened = sources.open_source(source)
    if target in LIBRARIES:
        _check_extra_bits_survive(opened, destination, target)
    check_destination(destination, opened, force)
    for key, moment in opened.checkpoint.moments_by_scale_key().items():
        checks.stays_finite(key, moment)
    checkpoint, meter = opened.checkpoint, _Meter(progress)
    if target in LIBRARIES:
        _write_for(target, meter.watching(checkpoint, 0.0, 1.0), destination)
    else:
        options = Options(target)
        # A scale for the whole tensor takes a pass of its own, before the pass that writes.
        scaled = options.dtype(torch.float32) in HALVES and not options.asks_for_blocks
        checkpoint = _in_dtype(meter.watching(checkpoint, 0.0, 0.5 * scaled), target)
        write(meter.watching(checkpoint, 0.5 * scaled, 1.0), destination)
    meter.reach(1.0)


def _parse_target(to: object) -> str:
    if isinstance(to, str) and to.strip().lower() in LIBRARIES:
        return to.strip().lower()
    try:
        return str(parse_option("moment_dtype", "" if to is None else to))
    except ValueError:
        raise ValueError(f"Invalid to: {to!r}. Choose {registry.listed(*LIBRARIES)}.") from None


def _check_extra_bits_survive(opened: sources.Opened, destination: PathLike, library: str) -> None:
    in_place = opened.path and os.path.exists(destination) and opened.path.samefile(destination)
    if in_place and any(entry.low for _, entry in opened.checkpoint.items()):
        raise ValueError(
            f"{os.fspath(destination)!r} holds extra weight bits, for which {library} has no "
            "place, so converting it in place would destroy them. Write another file."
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
    """Reports progress as the moments are read."""

    def __init__(self, progress: Callable[[float], None] | None) -> None:
        self._progress, self._done = progress, -1.0

    def reach(self, fraction: float) -> None:
        if self._progress and fraction > self._done:
            self._progress(fraction)
            self._done = fraction

    def _read(self, source: Source, fraction: float) -> Tensor:
        self.reach(fraction)
        return source.read()

    def watching(self, checkpoint: Checkpoint, start: float, end: float) -> Checkpoint:
        """Make one pass over a checkpoint's moments take the progress from `start` to `end`."""
        moments = checkpoint.moments_by_scale_key().values()
        *before, total = accumulate((math.prod(m.source.shape) for m in moments), initial=0)
        for moment, numel in zip(moments, before, strict=True):
            read = partial(self._read, moment.source, start + (end - start) * numel / max(1, total))
            moment.sources = moment.sources | {moment.format.key: moment.source._replace(read=read)}
        return checkpoint


def _layout_for(entry: Entry, group: Group) -> Layout:
    """There is no model, so the parameter is taken to be like its largest moment."""
    largest = max((m.source for m in entry.moments.values()), key=lambda s: len(s.shape))
    dtypes = {m.format.buffer.role: m.source.dtype for m in entry.moments.values()}
    dtype = torch.float64 if torch.float64 in dtypes.values() else torch.float32
    param = torch.empty(largest.shape, dtype=dtypes.get(Role.COPY, dtype), device="meta")
    return layout_at_rest(entry.layout.buffers, {**group, "extra_weight_bits": None}, param)


def _in_dtype(checkpoint: Checkpoint, dtype: str) -> Checkpoint:
    """Only the new scales are found now. Each moment is converted when it is written."""
    # A moment is several tensors, and may need one other moment, so two results are kept.
    once = lru_cache(maxsize=2)(lambda conversion: conversion())
    groups = [{**group, "moment_dtype": dtype} for group in checkpoint.groups]
    entries = list(checkpoint.entries)
    for group in groups:
        for position in group["params"]:
            if (entry := entries[position]) and entry.moments:
                layout = _layout_for(entry, group)
                entry = variance.before_rounding(entry, layout, variance.weight_for(layout.buffers))
                moments, earlier = dict(entry.moments), dict[str, Source]()
                for fmt in layout.in_order:
                    if not entry.has_format(fmt):
                        moments[fmt.buffer.name] = _lazily(
                            moments[fmt.buffer.name], fmt, group, earlier, once
                        )
                    earlier |= moments[fmt.buffer.name].sources
                entries[position] = replace(entry, moments=moments)
    return replace(checkpoint, groups=groups, entries=entries)


def _lazily(
    moment: Moment,
    fmt: Format,
    group: Group,
    earlier: Mapping[str, Source],
    once: Callable[..., Stored],
) -> Moment:
    """A moment in another format. `earlier` has the tensors of the formats that this one needs."""
    needed = {key: earlier[key] for other in fmt.needs for key in other.tensors}
    scale = moment.read(file.gather).scale_in(fmt) if Layout.of((fmt,), None).rescaled else 1.0

    def conversion() -> Stored:
        others = {key: file.gather(source) for key, source in needed.items()}
        stored = moment.read(file.gather).convert(fmt, others, largest_ratio=largest_ratio(group))
        if stored.scale != scale:
            raise CheckpointError(f"{moment.source.key!r} changed while it was converted.")
        return stored

    def source(key: str, spec: Spec) -> Source:
        shape = spec.shape(moment.source.shape)
        return Source(key, shape, spec.dtype, lambda: once(conversion).tensors[key])

    return Moment(fmt, needed | {key: source(key, s) for key, s in fmt.tensors.items()}, scale)


def write(checkpoint: Checkpoint, path: PathLike) -> None:
    """Save with the buffers as they are, in the kind of file that the name asks for."""
    if Path(path).suffix.lower() in TORCH_SUFFIXES:
        _torch_save(_state_dict(checkpoint), path)
    else:
        file.write(checkpoint, path)


def _state_dict(checkpoint: Checkpoint) -> dict[str, Any]:
    states = {}
    for group, algorithm in zip(checkpoint.groups, checkpoint.algorithms, strict=True):
        for position in group["params"]:
            if entry := checkpoint.entries[position]:
                own = {key: file.gather(source).cpu() for key, source in entry.contents().items()}
                digest, formats = Stamp.digest(algorithm, entry.layout), entry.layout.formats
                dtype = next(d for d in reversed(FLOATS) if not any(f.narrows(d) for f in formats))
                stamp = Stamp(digest, dtype, entry.is_template, bool(entry.weight_after_edits()))
                states[position] = (
                    {**own, STAMP: stamp.pack(), **to_stock.extras_of(entry)},
                    formats,
                )
    return state_dicts.assemble(checkpoint.groups, checkpoint.algorithms, states, checkpoint.extras)


def _write_for(library: str, checkpoint: Checkpoint, path: PathLike) -> None:
    state_dict = LIBRARIES[library](checkpoint)
    if any(entry.low for _, entry in checkpoint.items()):
        warnings.warn(
            f"{library} has no place for extra weight bits, so they are left out. To keep them, "
            "save lp.master_weights(optimizer, model).",
            stacklevel=3,
        )
    _torch_save(state_dict, path)


def _torch_save(state_dict: Mapping[str, Any], path: PathLike) -> None:
    with replacing(path) as stream:
        try:
            torch.save(state_dict, stream)
        except RuntimeError as error:
            # torch hides a failed write, as to a full disk, behind its failure to end the file.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
