"""Sampled blocks, stepped once exactly and once in each candidate layout.

The blocks of many tensors lie in one [block, 128] array on the host and step together, since
a call into torch for each tensor would cost more than the optimizer's step.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formats import dither, piecewise
from ...formats.base import GRAD, Extent, Format
from ...formats.blocks import BLOCK
from ...formats.layout import Layout
from ...rules.base import Rule
from ...tensors import shards

Arrays = dict[str, Tensor]
Rows = slice | Tensor


class Batch(NamedTuple):
    """The tensors of one step whose rules have the same function and flags."""

    tensors: int
    rows: Rows
    owners: Tensor
    """For each row, which of the batch's tensors it is from."""
    grads: Tensor
    settings: Tensor
    """For each row, a place in `steps` and in what `rules` returns."""
    steps: Sequence[int]
    rules: Callable[[Layout], Sequence[Rule]]
    process_groups: tuple[Any, ...]
    """Those that have the tensors' other shards."""

    def columns(self, numbers: Sequence[Iterable[float]], dtype: torch.dtype) -> Sequence[Tensor]:
        """From the numbers of each setting, a tensor for each number that fits the rows."""
        table = torch.tensor([list(each) for each in numbers], dtype=dtype, device="cpu")
        return table[0].unbind() if len(table) == 1 else table[self.settings].T[..., None].unbind()

    def peaks(self, values: Sequence[Tensor]) -> Tensor:
        """For each row of some arrays, the largest finite size in its tensor."""
        sizes = torch.stack([value.nan_to_num(0, 0, 0).abs_().amax(dim=1) for value in values])
        peaks = sizes.new_zeros(len(values), self.tensors)
        peaks.scatter_reduce_(1, self.owners.expand_as(sizes), sizes, "amax")
        if self.process_groups:
            shards.agree_on_peaks([(peaks, self.process_groups)])
        return peaks[:, self.owners, None]


@dataclass
class _Ops(piecewise.BlockOps):
    phases: Callable[[int], Tensor]
    shifts: dict[Format, Tensor]

    def phase(self, stream: int) -> Tensor:
        return self.phases(stream)

    def shift(self, fmt: Format, value: Tensor) -> Tensor:
        return self.shifts[fmt]


def _zeros(layout: Layout, rows: int) -> Arrays:
    widths = {Extent.ELEMENT: BLOCK, Extent.BLOCK: 1, Extent.TENSOR: 1}
    return {
        key: torch.zeros(rows, widths[spec.extent], dtype=spec.dtype, device="cpu")
        for key, spec in layout.tensors.items()
    }


def _decode(layout: Layout, tensors: Arrays) -> Arrays:
    return {fmt.buffer.name: fmt.decode(tensors, torch.float32) for fmt in layout.formats}


def _apply(batch: Batch, layout: Layout, weights: Tensor, moments: Arrays) -> tuple[Tensor, Arrays]:
    rules = batch.rules(layout)
    function, coefficients, flags = rules[0]
    numbers = batch.columns([rule.coefficients.values() for rule in rules], torch.float32)
    k = SimpleNamespace(**dict(zip(coefficients, numbers, strict=True)), **flags)
    weights, new = function(weights, batch.grads, moments, k)
    return weights, {name: moment.float() for name, moment in new.items()}


def _encode(
    batch: Batch, layout: Layout, moments: Arrays, old: Arrays, phases: Callable[[int], Tensor]
) -> Arrays:
    values = {fmt: fmt.to_value(moments[fmt.buffer.name]) for fmt in layout.formats}
    ops, new = _Ops(phases, {}), Arrays()
    if scaled := layout.rescaled:
        for each, peak in zip(scaled, batch.peaks([values[f] for f in scaled]), strict=True):
            ops.shifts[each] = each.final_shift(peak, each.first_shift(old[each.scale_key]))
    for fmt in layout.in_order:
        new |= fmt.encode(values[fmt], {**old, **new, GRAD: batch.grads}, ops)
    return new


class Shadows:
    def __init__(self, exact: Layout) -> None:
        self.exact = exact
        self.states: dict[Layout, Arrays] = {}
        """Those of the candidates."""
        self._moments = _decode(exact, _zeros(exact, 0))
        self._weights = torch.zeros(0, BLOCK, dtype=torch.float32, device="cpu")
        self._new = torch.zeros(0, 1, dtype=torch.bool, device="cpu")
        """The rows that no candidate has stored yet."""

    def __len__(self) -> int:
        return len(self._weights)

    def add(self, count: int, candidates: Iterable[Layout]) -> range:
        """Make room for a tensor, and return its rows."""

        def longer(array: Tensor) -> Tensor:
            return torch.cat([array, array.new_zeros(count, array.shape[1])])

        for layout in candidates:
            if layout not in self.states:
                self.states[layout] = _zeros(layout, len(self))
        for arrays in (self._moments, *self.states.values()):
            arrays |= {key: longer(array) for key, array in arrays.items()}
        self._weights, self._new = longer(self._weights), longer(self._new)
        return range(len(self) - count, len(self))

    def start(self, rows: Tensor, weights: Tensor, moments: Mapping[str, Tensor]) -> None:
        """Put new blocks into some rows."""
        self._weights[rows], self._new[rows] = weights.float(), True
        for name, array in self._moments.items():
            array[rows] = moments[name]
        for array in (array for state in self.states.values() for array in state.values()):
            array[rows] = 0

    def step(self, batch: Batch, measure: bool) -> Tensor | None:
        """Step a batch. If it is to `measure`, returns each row's sum of squares: of the exact
        update, and then of each candidate's distance from it.
        """
        rows, weights, new = batch.rows, self._weights[batch.rows], self._new[batch.rows]
        # The rule subtracts the update from the weight. In fp32 that would hide a small error.
        weights = weights.double() if measure else weights
        before = {name: array[rows] for name, array in self._moments.items()}
        target, after = _apply(batch, self.exact, weights, before)
        distances = [torch.linalg.vector_norm(target - weights, dim=1)] if measure else []
        walk = dither.walk(torch.arange(weights.numel(), dtype=torch.int32, device="cpu"))
        offsets = batch.columns(list(map(dither.offsets, batch.steps)), torch.int32)
        phases = cache(lambda stream: walk.view_as(weights) + offsets[stream])
        for layout, state in self.states.items():
            tensors = {key: array[rows] for key, array in state.items()}
            moments = _decode(layout, tensors)
            if new.any():
                moments = {name: torch.where(new, before[name], m) for name, m in moments.items()}
            reached, moments = _apply(batch, layout, weights, moments)
            if measure:
                distances.append(torch.linalg.vector_norm(reached - target, dim=1))
            for key, array in _encode(batch, layout, moments, tensors, phases).items():
                state[key][rows] = array
        for name, array in self._moments.items():
            array[rows] = after[name]
        self._weights[rows], self._new[rows] = target.float(), False
        return torch.stack(distances).square() if measure else None
