"""A quick look at every live moment: its scale, its largest element, its inf and NaN."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..checkpoint import names
from ..checkpoint.model import algorithm_of
from ..storage import chunks, codec, layout, scales, shards
from ..storage.bits import on_xla
from ..storage.formats import Format
from . import spread

Key = tuple[str, str]
"""A parameter's name, and one of its moments."""


class Sample(NamedTuple):
    """One value for each key."""

    keys: list[Key]
    scale: NDArray[np.float64]
    absmax: NDArray[np.float64]
    nonfinite: NDArray[np.int64]


def _fetch(values: Sequence[Tensor | float]) -> list[float]:
    """Numbers, with one wait for each device that some are on."""
    fetched = [0.0 if isinstance(value, Tensor) else value for value in values]
    places: dict[torch.device, list[tuple[int, Tensor]]] = {}
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            places.setdefault(value.device, []).append((index, value))
    for found in places.values():
        numbers = torch.stack([value for _, value in found]).cpu().tolist()
        for (index, _), number in zip(found, numbers, strict=True):
            fetched[index] = number
    return fetched


def _top(buffer: Tensor) -> Tensor:
    """The largest size in this rank's part, or inf if an element is not finite."""
    part = shards.local(buffer)
    if not part.numel():
        return torch.zeros((), dtype=torch.float32, device=part.device)
    if on_xla(part):  # Its max drops NaN.
        size = part.float().abs()
        return torch.where(size < math.inf, size, math.inf).max()
    least, most = torch.aminmax(chunks.in_memory_order([part])[0])
    top = torch.maximum(-least, most)
    top = top if top.dtype == torch.float64 else top.float()
    return top.nan_to_num(nan=math.inf, posinf=math.inf)


def _tops(buffers: Sequence[Tensor]) -> list[float]:
    tops: list[Tensor | float] = []
    shared = []
    for buffer in buffers:
        if type(buffer) is Tensor and buffer.is_cpu and buffer.is_contiguous() and buffer.numel():
            # With many small tensors, each further call into torch would show in the step time.
            least, most = torch.aminmax(buffer)
            tops.append(max(most.item(), -least.item()))
        else:
            tops.append(top := _top(buffer))
            shared.append((top, shards.process_groups(buffer)))
    shards.agree_on_peaks(shared)
    return _fetch(tops) if shared else tops  # type: ignore[return-value]


def sample(optimizer: torch.optim.Optimizer) -> Sample:
    """Reads the state as it is, and changes nothing. A collective, if the state is sharded."""
    groups = optimizer.param_groups
    moments = {
        key: (moment, layout.scale_key(moment), key == layout.buffer_key(moment, True))
        for moment, stock in algorithm_of(groups[0]).stock_keys.items()
        for key in (moment, layout.buffer_key(moment, True), stock)
    }
    params = [param for group in groups for param in group["params"]]
    outline = [{**group, "params": range(len(group["params"]))} for group in groups]
    keys, buffers, roots = [], [], []
    given: list[Tensor | float] = []
    for name, param in zip(names.of_groups(outline), params, strict=True):
        state = optimizer.state.get(param, {})
        for key, buffer in state.items():
            if key in moments and buffer is not None:
                moment, scale_key, root = moments[key]
                keys.append((name, moment))
                buffers.append(buffer)
                roots.append(root)
                scale = state.get(scale_key)
                given.append(1.0 if scale is None else scale.item() if scale.is_cpu else scale)
    tops, nonfinite = np.array(_tops(buffers)), np.zeros(len(keys), np.int64)
    for index in np.flatnonzero(~np.isfinite(tops)):
        measured = spread.measure(shards.whole(buffers[index]))
        tops[index], nonfinite[index] = measured.peak, measured.nonfinite
    factors = np.array(_fetch(given))
    stored, scale = torch.from_numpy(tops), torch.from_numpy(factors)
    linear, squared = (
        codec.decode(stored, scales.unit(scale, fmt), fmt).numpy()
        for fmt in (Format(torch.float64), Format(torch.float64, root=True))
    )
    return Sample(keys, factors, np.abs(np.where(roots, squared, linear)), nonfinite)
