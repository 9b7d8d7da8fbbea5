"""Making a parameter's record from an entry, which may be empty."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import CheckpointError, is_out_of_memory
from ..formats import weights
from ..formats.base import Format, Spec, compute_dtype
from ..formats.layout import LOW, Layout
from ..formats.options import Options, layout_at_rest, layout_of
from ..formats.stored import Stored
from ..rules.base import Algorithm, Group, Role, largest_ratio
from ..tensors import memory, pieces, shards, xla
from ..tensors.complex_views import as_real
from ..torch_private import is_fsdp1_flat, tree_map_only
from . import checks, variance
from .entry import Entry, Moment, Source, State
from .keys import COMPLEX, MEAN_SQUARE_WEIGHT, STAMP, flat_scale_key
from .record import Record, new_count
from .stamp import Stamp


def _check_subclass(name: str, weight: Tensor) -> None:
    """A weight of a tensor subclass steps as a plain copy, so it must copy in both directions."""
    try:
        weight.detach().clone().copy_(memory.readable(weight))
    except (RuntimeError, TypeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        raise RuntimeError(
            f"{name!r} is a {type(weight).__name__}, which cannot be copied to and from a plain "
            f"tensor: {error!s:.200}"
        ) from error


def _check(name: str, entry: Entry, param: Tensor, layout: Layout) -> None:
    if is_fsdp1_flat(param) and any(layout.resolutions.values()):
        raise RuntimeError(
            "Moments of under 32 bits do not work with FullyShardedDataParallel (FSDP1), whose "
            "checkpoints would mix up the ranks' scales. Use FSDP2: "
            "torch.distributed.fsdp.fully_shard."
        )
    part, shape = shards.local(param), tuple(as_real(param).shape)
    if not memory.addressable(part):
        _check_subclass(name, part)
    steps = zip(part.shape, part.stride(), strict=True)
    if part.numel() and any(size > 1 and stride == 0 for size, stride in steps):
        raise RuntimeError("A parameter's elements share memory, as after expand(). Clone it.")
    wanted = [(m.source, m.format.buffer.shape(shape)) for m in entry.moments.values()]
    wanted += [(entry.low, shape)] if entry.low else []
    for source, expected in wanted + [(source, ()) for source in entry.scalars.values()]:
        if source.shape != expected:
            has_parts = param.is_complex() or entry.complex_dtype
            raise CheckpointError(
                f"{source.key!r} has the shape {list(source.shape)}, not {list(expected)}."
                + " A complex tensor's two parts count as a last dimension." * bool(has_parts)
            )
    for key, moment in entry.moments.items():
        checks.stays_finite(flat_scale_key(name, key), moment)


class _Builder(NamedTuple):
    """Makes tensors with a parameter's device, order of elements and sharding."""

    param: Tensor
    layout: Layout
    group: Group

    def _empty(self, spec: Spec) -> Tensor:
        weight = shards.local(self.param)
        if not self.layout.blocked:
            return memory.empty_like(weight, spec.dtype)
        return torch.empty(spec.shape(weight.shape), dtype=spec.dtype, device=weight.device)

    def _wrap(self, shard: Tensor, spec: Spec) -> Tensor:
        shape = spec.shape(self.param.shape) if self.layout.blocked else None
        return shards.wrap_like(xla.shard_like(shard, self.param), self.param, shape)

    def _zeros(self, spec: Spec) -> Tensor:
        return self._wrap(self._empty(spec).zero_(), spec)

    def _take(self, shard: Tensor, spec: Spec, borrowed: Tensor | None) -> Tensor:
        """A shard as the state keeps it. No write to it reaches `borrowed`, its owner's tensor."""
        weight = shards.local(self.param)
        # A shard that was cut from a whole tensor would keep all of that tensor's memory alive.
        fits = shard.device == weight.device and not memory.is_slice(shard)
        fits = fits and pieces.dense_like(shard, weight, self.layout.memory_format)
        if fits and borrowed is None:
            return self._wrap(shard, spec)
        original = shards.local(borrowed)
        if fits and shards.same_sharding(borrowed, self.param) and memory.can_share(original):
            # A checkpoint is usually dropped before the next step, and then no copy is ever made.
            return self._wrap(memory.copy_on_write(original), spec)
        empty = self._empty(spec)
        return self._wrap(empty.copy_(xla.copyable(shard)) if empty.numel() else empty, spec)

    def _shard(self, tensor: Tensor) -> Tensor:
        return shards.part_like(tensor, self.param)

    def moment(self, fmt: Format, entry: Entry, built: State) -> Stored:
        """One moment of an entry in a format. `built` has the tensors that the format needs."""
        moment = entry.moments.get(fmt.buffer.name)
        if fmt.buffer.role is Role.FACTOR:
            return self._factor(fmt, moment)
        if moment is None:
            return Stored(
                fmt, {k: self._zeros(s) for k, s in fmt.tensors.items() if k not in built}
            )
        kept, stored = entry.has_format(fmt), moment.read()
        # No shard cuts a block, so each rank converts its own blocks. A scale for the whole tensor
        # has to be found before the tensor is cut.
        if fmt.blocked:
            stored = stored.each(self._shard)
        if not kept:
            needed = {key: shards.local(built[key]) for f in fmt.needs for key in f.tensors}
            stored = stored.convert(fmt, needed, largest_ratio=largest_ratio(self.group))
        parts = (stored if fmt.blocked else stored.each(self._shard)).tensors
        own = {
            key: self._take(parts[key], spec, moment.sources[key].borrowed if kept else None)
            for key, spec in fmt.tensors.items()
        }
        return Stored(fmt, own, stored.scale)

    def _factor(self, fmt: Format, moment: Moment | None) -> Stored:
        shape, device = fmt.buffer.shape(self.param.shape), self.param.device
        factor = torch.zeros(shape, dtype=fmt.dtype, device=device)
        if moment:
            factor.copy_(xla.copyable(shards.whole(moment.read().decode(fmt.dtype))))
        return Stored(fmt, {fmt.key: factor})

    def low(self, source: Source | None) -> Tensor:
        spec = self.layout.tensors[LOW]
        if source is None:
            return self._zeros(spec)
        low = self._shard(source.read())
        same = low.dtype == spec.dtype
        low = low if same else weights.convert_low(low, spec.dtype)
        return self._take(low, spec, source.borrowed if same else None)


def _completed(entry: Entry, param: Tensor, algorithm: Algorithm, group: Group) -> Entry:
    """An entry as a step needs it. It still lacks the moments that begin as zeros."""
    needed = algorithm.buffers_of(group, param.ndim)
    entry = variance.with_weight(entry, variance.weight_for(needed))
    unused_means = {buffer.centered_on for buffer in needed} - {buffer.name for buffer in needed}
    moments = {name: moment for name, moment in entry.moments.items() if name not in unused_means}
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
) -> Record:
    """A record with the entry's moments. With `to_step`, it also has all that the group needs."""
    options, needed = Options.of(group), algorithm.buffers_of(group, param.ndim)
    _check(name, entry, param, layout_of(needed, group, param))
    is_complex, param = param.is_complex(), as_real(param)
    entry = _completed(entry, param, algorithm, group) if to_step else entry
    present = {*entry.moments, *(buffer.name for buffer in needed if to_step)}
    layout = layout_at_rest(tuple(b for b in algorithm.buffers if b.name in present), group, param)
    entry = variance.before_rounding(entry, layout, variance.weight_for(needed))
    builder, built = _Builder(param, layout, group), State()
    for fmt in layout.in_order:
        stored = builder.moment(fmt, entry, built)
        built |= stored.tensors
        built[fmt.scale_key] = xla.scalar(stored.scale, shards.local(param).device)
    if layout.low:
        built[LOW] = builder.low(entry.low)
    tensors = {key: built[key] for key in layout.tensors}
    for key in algorithm.scalars:
        tensors[key] = torch.zeros((), dtype=compute_dtype(param.dtype), device=param.device)
        if key in entry.scalars:
            tensors[key].copy_(xla.copyable(shards.local(entry.scalars[key].read())))
    weight = entry.mean_square_weight if to_step else entry.weight_after_edits()
    if weight not in (0, 1):
        tensors[MEAN_SQUARE_WEIGHT] = torch.tensor(weight, dtype=torch.float64, device="cpu")
    if is_complex:
        tensors[COMPLEX] = torch.zeros((), dtype=param.dtype, device="cpu")
    digest, dtype = Stamp.digest(algorithm, layout), options.dtype(param.dtype)
    as_variance = bool(weight and variance.weight_for(layout.buffers))
    tensors[STAMP] = Stamp(digest, dtype, entry.is_template, as_variance).pack()
    return Record(algorithm, layout, new_count(entry.step), tensors)


@torch.inference_mode(False)
@torch.no_grad()
def extras_for(param: Tensor, entry: Entry) -> State:
    """Copies of wrappers' entries. As in torch, their tensors go where the parameter is."""

    def copied(value: Any) -> Any:
        if not isinstance(value, Source):
            return tree_map_only(Tensor, lambda t: t.to(param.device), copy.deepcopy(value))
        tensor, device = value.read(), shards.local(param).device
        if tensor.shape != param.shape:
            return tensor.to(device if tensor.ndim else tensor.device, copy=True)
        return shards.wrap_like(shards.part_like(tensor, param).to(device, copy=True), param)

    return {key: copied(value) for key, value in entry.extras.items()}
