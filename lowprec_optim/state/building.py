"""Making one parameter's live state, from an entry or from nothing."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..errors import CheckpointError
from ..formats import weights
from ..formats.base import Format, Spec, compute_dtype
from ..formats.layout import LOW, Layout
from ..formats.options import Options, layout_of
from ..formats.stored import Stored
from ..rules.base import Algorithm, Group, Role
from ..tensors import memory, pieces, shards, xla
from . import checks, names, variance
from .entry import SHARE, STEP, Entry, Moment, Source, State
from .stamp import STAMP, Stamp


def has_formats(state: Mapping[str, Any], layout: Layout) -> bool:
    """Whether a state has a layout's tensors in their dtypes, wherever they are."""
    dtypes = {LOW: None} | {key: spec.dtype for key, spec in layout.tensors.items()}
    return all(getattr(state.get(key), "dtype", None) is dtype for key, dtype in dtypes.items())


def is_ready(state: Mapping[str, Any], layout: Layout, param: Tensor) -> bool:
    """Whether a state is as `build` makes it. Kernels write to it through pointers."""

    def fits(key: str, spec: Spec, shape: Sequence[int], like_param: bool = True) -> bool:
        tensor, part = state[key], shards.local(state[key])
        if tensor.shape != spec.shape(shape) or part.device != model.device:
            return False
        return not like_param or (
            shards.same_sharding(tensor, param)
            and pieces.dense_like(part, model, layout.memory_format)
        )

    step, model = state.get(STEP), shards.local(param)
    stamp, share = int(state.get(STAMP, 0)), variance.share_for(f.buffer for f in layout.formats)
    return (
        isinstance(step, Tensor)
        and bool(stamp)
        and (Stamp.unpack(stamp).variance, SHARE in state) == (share, False)
        and (step.dtype, step.is_cpu, step.ndim) == (torch.int64, True, 0)
        and memory.addressable(step)
        and has_formats(state, layout)
        and (not layout.low or fits(LOW, layout.tensors[LOW], param.shape))
        and all(fits(f.scale_key, layout.tensors[f.scale_key], (), False) for f in layout.formats)
        and all(
            fits(key, spec, fmt.buffer.shape(param.shape), fmt.buffer.role is not Role.FACTOR)
            for fmt in layout.formats
            for key, spec in fmt.tensors.items()
        )
    )


def _check_subclass(name: str, weight: Tensor) -> None:
    """Such a weight steps as a plain copy, so it must copy in both directions."""
    try:
        weight.detach().clone().copy_(memory.readable(weight))
    except (RuntimeError, TypeError, AssertionError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise RuntimeError(
            f"{name!r} is a {type(weight).__name__}, which cannot be copied to and from a plain "
            f"tensor: {error!s:.200}"
        ) from error


def _check(name: str, entry: Entry, param: Tensor, layout: Layout) -> None:
    if getattr(param, "_fsdp_flattened", False) and any(layout.resolutions.values()):
        raise RuntimeError(
            "8-bit and 16-bit moments do not work with FullyShardedDataParallel (FSDP1), whose "
            "checkpoints would mix up the ranks' scales. Use FSDP2: "
            "torch.distributed.fsdp.fully_shard."
        )
    part, shape = shards.local(param), tuple(param.shape)
    if not memory.addressable(part):
        _check_subclass(name, part)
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


def keeps(moments: Mapping[str, Moment], fmt: Format) -> bool:
    """Whether one of some moments is in a format already, so that it is taken bit for bit."""
    moment = moments.get(fmt.buffer.name)
    same = moment is not None and moment.format == fmt and (fmt.shows_scale or moment.scale == 1)
    return same and all(keeps(moments, other) for other in fmt.needs)


class _Builder(NamedTuple):
    """Makes tensors with a parameter's device, order of elements and sharding."""

    param: Tensor
    layout: Layout

    def _empty(self, spec: Spec) -> Tensor:
        model = shards.local(self.param)
        if not self.layout.blocked:
            return memory.empty_like(model, spec.dtype)
        return torch.empty(spec.shape(model.shape), dtype=spec.dtype, device=model.device)

    def _wrap(self, part: Tensor, spec: Spec) -> Tensor:
        shape = spec.shape(self.param.shape) if self.layout.blocked else None
        return shards.wrap_like(xla.shard_like(part, self.param), self.param, shape)

    def _own(self, part: Tensor, spec: Spec, borrowed: bool) -> Tensor:
        model = shards.local(self.param)
        # A part of a whole tensor would keep all of its memory alive.
        fits = not shards.is_dtensor(self.param) and part.device == model.device
        if borrowed or not (fits and pieces.dense_like(part, model, self.layout.memory_format)):
            empty = self._empty(spec)
            part = empty.copy_(xla.copyable(part)) if empty.numel() else empty
        return self._wrap(part, spec)

    def _part(self, tensor: Tensor) -> Tensor:
        return shards.part_like(tensor, self.param)

    def moment(self, fmt: Format, moments: Mapping[str, Moment], state: State) -> Stored:
        """`state` has the moments that this one needs."""
        if fmt.buffer.role is Role.FACTOR:
            return self._factor(fmt, moments)
        if (moment := moments.get(fmt.buffer.name)) is None:
            zeros = {k: self._wrap(self._empty(s).zero_(), s) for k, s in fmt.tensors.items()}
            return Stored(fmt, zeros)
        kept, stored = keeps(moments, fmt), moment.read()
        # No shard cuts a block, so each rank can make its own. A tensor's scale takes all of it.
        if fmt.blocked:
            stored = stored.each(self._part)
        if not kept:
            needed = {key: shards.local(state[key]) for f in fmt.needs for key in f.tensors}
            stored = stored.convert(fmt, needed)
        parts = (stored if fmt.blocked else stored.each(self._part)).tensors
        borrowed = kept and moment.source.borrowed
        own = {key: self._own(parts[key], spec, borrowed) for key, spec in fmt.tensors.items()}
        return Stored(fmt, own, stored.scale)

    def _factor(self, fmt: Format, moments: Mapping[str, Moment]) -> Stored:
        shape, device = fmt.buffer.shape(self.param.shape), self.param.device
        factor = torch.zeros(shape, dtype=fmt.dtype, device=device)
        if moment := moments.get(fmt.buffer.name):
            factor.copy_(xla.copyable(shards.whole(moment.read().decode(fmt.dtype))))
        return Stored(fmt, {fmt.key: factor})

    def low(self, source: Source | None) -> Tensor:
        spec = self.layout.tensors[LOW]
        if source is None:
            return self._wrap(self._empty(spec).zero_(), spec)
        low = self._part(source.read())
        same = low.dtype == spec.dtype
        low = low if same else weights.convert_low(low, spec.dtype)
        return self._own(low, spec, same and source.borrowed)

    def extra(self, value: Any) -> Any:
        """A copy of a wrapper's entry. As in torch, its tensors go where the parameter is."""
        if not isinstance(value, Source):
            return tree_map_only(Tensor, lambda t: t.to(self.param.device), copy.deepcopy(value))
        tensor, device = value.read(), shards.local(self.param).device
        if tensor.shape != self.param.shape:
            return tensor.to(device if tensor.ndim else tensor.device, copy=True)
        return shards.wrap_like(self._part(tensor).to(device, copy=True), self.param)


def _completed(entry: Entry, param: Tensor, algorithm: Algorithm, group: Group) -> Entry:
    """An entry as a step needs it. It still lacks the moments that begin as zeros."""
    needed = algorithm.buffers_of(group, param.ndim)
    entry = variance.with_share(entry, variance.share_for(needed))
    unused = {buffer.about for buffer in needed} - {buffer.name for buffer in needed}
    moments = {name: moment for name, moment in entry.moments.items() if name not in unused}
    for buffer in needed:
        if buffer.name in moments or not buffer.start:
            continue
        if (first := buffer.start(memory.readable(param.detach()), group)) is not None:
            moments[buffer.name] = Moment.of_floats(buffer, Source.of(buffer.name, first))
    return replace(entry, moments=moments)


@torch.inference_mode(False)  # Else the tensors could never be changed outside that mode.
@torch.no_grad()
def build(
    name: str, entry: Entry, param: Tensor, algorithm: Algorithm, group: Group, to_step: bool
) -> State:
    """A new state with the entry's moments and, `to_step`, all others that the group needs."""
    options, needed = Options.of(group), algorithm.buffers_of(group, param.ndim)
    _check(name, entry, param, layout_of(needed, options, param))
    entry = _completed(entry, param, algorithm, group) if to_step else entry
    present = {*entry.moments, *(buffer.name for buffer in needed if to_step)}
    layout = layout_of(tuple(b for b in algorithm.buffers if b.name in present), options, param)
    entry = before_rounding(entry, layout, variance.share_for(needed))
    state: State = {STEP: torch.tensor(entry.step, dtype=torch.int64, device="cpu")}
    builder, built = _Builder(param, layout), {}
    for fmt in layout.in_order:
        stored = builder.moment(fmt, entry.moments, state)
        state |= stored.tensors
        state[fmt.scale_key] = xla.scalar(stored.scale, shards.local(param).device)
        built[fmt.buffer.name] = Moment(fmt, {})
    if layout.low:
        state[LOW] = builder.low(entry.low)
    state = {key: state[key] for key in (STEP, *layout.tensors)}
    for key in algorithm.scalars:
        state[key] = torch.zeros((), dtype=compute_dtype(param.dtype), device=param.device)
        if key in entry.scalars:
            state[key].copy_(xla.copyable(shards.local(entry.scalars[key].read())))
    share = entry.share if to_step else entry.current_share()
    if share not in (0, 1):
        state[SHARE] = torch.tensor(share, dtype=torch.float64, device="cpu")
    low = Source.of(LOW, state[LOW]) if layout.low else None
    outline = Entry(entry.step, built, low, template=entry.template, share=share)
    state[STAMP] = Stamp.of(outline, algorithm, options.dtype(param.dtype))
    return state | {key: builder.extra(value) for key, value in entry.extras.items()}


def before_rounding(entry: Entry, layout: Layout, share: float) -> Entry:
    """An entry with its variance taken out, if its moments are about to be rounded again."""
    pair = {moment.format.buffer for moment in entry.square_and_mean() or ()}
    kept = all(keeps(entry.moments, fmt) for fmt in layout.formats if fmt.buffer in pair)
    return entry if kept else variance.with_share(entry, share)
