"""Reading and setting single moments and scales."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..tensors import shards
from ..tensors.complex_views import as_real
from ..transaction import commit
from . import checks, stock, variance
from .decoded import plain
from .entry import Entry, Moment, Source
from .store import Store

_UNSET = -1.0
_ATTRIBUTE = "_lowprec_scale"
"""Where a tensor that is no moment keeps its scale."""


def moments(store: Store, param: Tensor) -> dict[str, Tensor]:
    group = store.group_of(param)
    entry = store.entry(param, group)
    if not (entry and entry.moments):
        entry = store.build(param, group, Entry(0)).entry(store.name(param))
    found = variance.with_weight(entry, 0.0).moments
    dtype = torch.complex64 if param.is_complex() else torch.float32
    return {name: stock.decoded(moment, dtype) for name, moment in found.items()}


def set_moments(store: Store, param: Tensor, values: Mapping[str, Tensor]) -> None:
    group = store.group_of(param)
    valid = {b.name: b for b in store.algorithm_of(group).buffers_of(group, param.ndim)}
    changes = {}
    for name, given in values.items():
        if name not in valid:
            raise ValueError(f"Invalid moment: {name!r}. This parameter has {list(valid)}.")
        value = torch.as_tensor(given)
        if value.is_complex() != param.is_complex():
            raise ValueError(f"{name} {'must' if param.is_complex() else 'cannot'} be complex.")
        value = as_real(value)
        if valid[name].squared and shards.whole((value < 0).any()):
            raise ValueError(f"{name} is a mean of squares, and cannot be negative.")
        value = value if value.dtype == torch.float64 else value.float()
        changes[name] = Moment.of_floats(valid[name], Source.of(name, plain(value)))
    with store.lock:
        entry = variance.with_moments(store.entry(param, group) or Entry(0), changes)
        commit(store.installing(param, store.view(param, group), store.build(param, group, entry)))


def _find(tensor: Tensor) -> tuple[Tensor, Moment] | None:
    """If a tensor is a live optimizer's buffer: the tensor of its scale, and its moment."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"Only a tensor has a scale, not {type(tensor).__name__}.")
    for store in list(Store.alive):
        for param, group in store.with_state():
            view = store.view(param, group)
            record = view.record(store.name(param)) if view.stores(tensor) else None
            formats = [f for f in record.layout.formats if view[f.key] is tensor] if record else []
            if len(formats) > 1:
                keys = " or ".join(repr(fmt.scale_key) for fmt in formats)
                raise ValueError(
                    f"This tensor holds two moments, and each has a scale. Use {keys} in the "
                    "parameter's state, or their SCALE_VALUE entries in the state dict."
                )
            for fmt in formats:
                sources = {key: Source.of(key, view[key]) for key in fmt.reads}
                return view[fmt.scale_key], Moment(fmt, sources)
    return None


def get_scale_value(tensor: Tensor) -> float:
    """The scale of an optimizer's moment buffer. Of any other tensor: what was set, or -1."""
    found = _find(tensor)
    return float(found[0] if found else getattr(tensor, _ATTRIBUTE, _UNSET))


def set_scale_value(tensor: Tensor, value: float) -> None:
    """Set a tensor's scale, rounded to fp32. The next step decodes a moment buffer with it."""
    found, scale = _find(tensor), checks.scale("scale", value)
    if found is None:
        setattr(tensor, _ATTRIBUTE, scale)
        return
    stored_scale, moment = found
    moment.scale = scale
    checks.stays_finite("scale", moment)
    stored_scale.fill_(scale)
