"""Making one parameter's live state, from an entry or from nothing."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..formats import weights
from ..formats.base import Format, compute_dtype
from ..formats.layout import LOW, Layout
from ..formats.options import Options, layout_of
from ..formats.stored import Stored
from ..rules.base import Algorithm, Buffer, Role
from ..tensors import pieces, shards, xla
from . import checks, names
from .entry import STEP, Entry, Moment, Source, State
from .stamp import STAMP, Stamp


def has_formats(state: Mapping[str, Any], layout: Layout) -> bool:
    """Whether a state has a layout's tensors in their dtypes, wherever they are."""
    dtypes = {LOW: None} | {key: spec.dtype for key, spec in layout.tensors.items()}
    return all(getattr(state.get(key), "dtype", None) is dtype for key, dtype in dtypes.items())


def is_ready(state: Mapping[str, Any], layout: Layout, param: Tensor) -> bool:
    """Whether a state is as `build` makes it. Kernels write to it through pointers."""

    def fits(tensor: Tensor, shape: tuple[int, ...], like_param: bool) -> bool:
        if tensor.shape != shape or tensor.device != param.device:
            return False
        return not like_param or (
            shards.same_sharding(tensor, param)
            and pieces.dense_like(shards.local(tensor), shards.local(param))
        )

    step = state.get(STEP)
    return (
        isinstance(step, Tensor)
        and (step.dtype, step.is_cpu, step.ndim) == (torch.int64, True, 0)
        and has_formats(state, layout)
        and (not layout.low or fits(state[LOW], param.shape, True))
        and all(
            fits(state[fmt.scale_key], (), False)
            and fits(
                state[fmt.key], fmt.buffer.shape(param.shape), fmt.buffer.role is not Role.FACTOR
            )
            for fmt in layout.formats
        )
    )


def _check(name: str, entry: Entry, param: Tensor, layout: Layout) -> None:
    if getattr(param, "_fsdp_flattened", False) and layout.resolution:
        raise RuntimeError(
            "16-bit moments do not work with FullyShardedDataParallel (FSDP1), whose checkpoints "
            "would mix up the ranks' scales. Use FSDP2: torch.distributed.fsdp.fully_shard."
        )
    part, shape = shards.local(param), tuple(param.shape)
    steps = zip(part.shape, part.stride(), strict=True)
    if part.numel() and any(size > 1 and stride == 0 for size, stride in steps):
        raise RuntimeError("A parameter's elements share memory, as after expand(). Clone it.")
    wanted = [(m.source, m.format.buffer.shape(shape)) for m in entry.moments.values()]
    wanted += [(entry.low, shape)] if entry.low else []
    for source, expected in wanted + [(source, ()) for source in entry.scalars.values()]:
        if source.shape != expected:
            raise CheckpointError(
                f"{source.key!r} has the shape {list(source.shape)}, not {list(expected)}."
            )
    for key, moment in entry.moments.items():
        checks.stays_finite(names.flat_scale_key(name, key), moment)


def keeps(moment: Moment, fmt: Format) -> bool:
    """Whether a moment is in a format already, so that it is taken bit for bit."""
    return moment.format == fmt and (fmt.shows_scale or moment.scale == 1)


def _place(tensor: Tensor, borrowed: bool, param: Tensor) -> Tensor:
    """A tensor of the parameter's shape, as our own, with its device, strides and sharding."""
    model, part = shards.local(param), shards.part_like(tensor, param)
    fits = part.device == model.device and part.shape == tensor.shape
    if borrowed or not (fits and pieces.dense_like(part, model)):
        part = torch.empty_like(model, dtype=part.dtype).copy_(xla.copyable(part))
    return shards.wrap_like(part, param)


def _zeros(dtype: torch.dtype, param: Tensor) -> Tensor:
    return shards.wrap_like(torch.zeros_like(shards.local(param), dtype=dtype), param)


def _stored(fmt: Format, moment: Moment | None, param: Tensor) -> Stored:
    factor = fmt.buffer.role is Role.FACTOR
    if moment is None:
        if not factor:
            return Stored(fmt, {fmt.key: _zeros(fmt.dtype, param)})
        shape = fmt.buffer.shape(param.shape)
        return Stored(fmt, {fmt.key: torch.zeros(shape, dtype=fmt.dtype, device=param.device)})
    kept = keeps(moment, fmt)
    stored = moment.read() if kept else moment.read().convert(fmt)
    borrowed = kept and moment.source.borrowed
    if factor:
        buffer = xla.copyable(shards.whole(stored.buffer)).to(param.device, copy=borrowed)
    else:
        buffer = _place(stored.buffer, borrowed, param)
    return Stored(fmt, {fmt.key: buffer}, stored.scale)


def _low(source: Source | None, dtype: torch.dtype, param: Tensor) -> Tensor:
    if source is None:
        return _zeros(dtype, param)
    low = _place(source.read(), source.borrowed, param)
    if low.dtype == dtype:
        return low
    return shards.wrap_like(weights.convert_low(shards.local(low), dtype), param)


@torch.no_grad()
def build(
    name: str,
    entry: Entry,
    param: Tensor,
    algorithm: Algorithm,
    options: Options,
    needed: Iterable[Buffer] = (),
) -> State:
    """A new state with the entry's moments, and zeros for the `needed` ones that it lacks."""
    present = {*entry.moments, *(buffer.name for buffer in needed)}
    buffers = tuple(buffer for buffer in algorithm.buffers if buffer.name in present)
    layout = layout_of(buffers, options, param.dtype)
    _check(name, entry, param, layout)
    state: State = {STEP: torch.tensor(entry.step, dtype=torch.int64, device="cpu")}
    for fmt in layout.formats:
        stored = _stored(fmt, entry.moments.get(fmt.buffer.name), param)
        state |= {**stored.tensors, fmt.scale_key: xla.scalar(stored.scale, param.device)}
    if layout.low:
        state[LOW] = _low(entry.low, layout.low, param)
    for key in algorithm.scalars:
        state[key] = torch.zeros((), dtype=compute_dtype(param.dtype), device=param.device)
        if key in entry.scalars:
            state[key].copy_(xla.copyable(shards.local(entry.scalars[key].read())))
    contents = Stamp.digest(algorithm, layout.formats, layout.low)
    stamp = Stamp(contents, options.dtype(param.dtype), entry.template)
    state[STAMP] = torch.tensor(stamp.pack(), dtype=torch.int64, device="cpu")
    return state
