"""One parameter's sample: a few blocks, with their moments kept exactly and in each format."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...formats import blocks
from ...formats.blocks import BLOCK
from ...formats.layout import Layout
from ...formats.options import layout_of
from ...formats.registry import MOMENT_DTYPES
from ...formats.stored import Stored
from ...rules.base import Algorithm, Group, Progress, Role, Rule
from ...state import variance
from ...tensors import shards
from ...tensors.complex_views import as_real
from ..grid import Grid, take
from .sampling import StratifiedSample

EXACT = "fp32"
CANDIDATES = tuple(name for name in MOMENT_DTYPES if name != EXACT)
"""The formats that are audited, from the smallest."""
PRESENT = "bitsandbytes"
"""Stands beside the candidates for the moments that an optimizer of that library really has."""
_LONGEST_WINDOW = 100

Arrays = dict[str, Tensor]


class RuleInputs(NamedTuple):
    """Everything that an algorithm needs to choose its rule for one step."""

    algorithm: Algorithm
    group: Group
    step: int
    fresh: bool

    def rule(self, layout: Layout | None = None) -> Rule:
        """The rule for moments that are stored in a layout, or else exactly."""
        resolutions = layout.resolutions if layout else {}
        return self.algorithm.rule(self.group, Progress(self.step, self.fresh, None, resolutions))


def _zeros(layout: Layout, count: int) -> Arrays:
    shapes = {key: (spec.shape((count, BLOCK)), spec.dtype) for key, spec in layout.tensors.items()}
    arrays = {key: torch.zeros(s, dtype=dtype, device="cpu") for key, (s, dtype) in shapes.items()}
    for fmt in layout.formats:
        arrays[fmt.scale_key].fill_(1.0)
    return arrays


def _bytes(layout: Layout, param: Tensor) -> int:
    return sum(fmt.nbytes(fmt.buffer.shape(param.shape)) for fmt in layout.formats)


def _shows_gradient_sizes(moment: Stored) -> tuple[bool, bool]:
    """How well a moment shows the lasting sizes of the gradients."""
    return moment.format.buffer.squared, moment.format.buffer.role is not Role.COPY


class Tally:
    """A parameter's layout in each format, and the errors that have been measured in them."""

    def __init__(self, param: Tensor, rule_inputs: RuleInputs) -> None:
        self.param, self.shape, self.device = param, param.shape, shards.local(param).device
        self.rule_inputs = rule_inputs
        """The inputs of the last step's rule."""
        self.buffers = rule_inputs.algorithm.buffers_of(rule_inputs.group, param.ndim)
        param = as_real(param)
        group = {**rule_inputs.group, "extra_weight_bits": None}
        groups = {name: {**group, "moment_dtype": name} for name in CANDIDATES}
        groups[EXACT] = {"moment_dtype": EXACT}
        self.bytes = {
            n: _bytes(layout_of(self.buffers, g, param), param) for n, g in groups.items()
        }
        # The sample's weights are fp32, whatever the parameter's are.
        shape = (1,) if blocks.obstacle(param.shape, param) else param.shape
        like = torch.empty(shape, dtype=torch.float32, device="meta")
        self.layouts = {name: layout_of(self.buffers, g, like) for name, g in groups.items()}
        self.exact = self.layouts[EXACT]
        self.step, self.seen = rule_inputs.step - 1, 0
        """The parameter's step count, and the number of steps that the audit has followed."""
        self.stage_results: tuple[str, ...] = ()
        """The names of what the algorithm's stage, if it has one, gives to its rule."""
        self._sums: dict[Layout | str, float] = {}
        self._measured = 0

    def count_step(self, rule_inputs: RuleInputs) -> None:
        self.rule_inputs, self.step, self.seen = rule_inputs, rule_inputs.step, self.seen + 1

    def add_squares(self, squares: Mapping[Any, float]) -> None:
        """Note one step's sums of squares: of the exact update, and of the error of each other
        layout and of `PRESENT`.
        """
        window = min(2 + self.seen / 8, _LONGEST_WINDOW)
        kept, self._measured = math.exp((self._measured - self.seen) / window), self.seen
        for layout, value in squares.items():
            self._sums[layout] = kept * self._sums.get(layout, 0.0) + value

    def errors(self) -> dict[str, float]:
        """Each candidate's relative error over recent steps. Empty if every update was zero."""
        if not (exact := self._sums.get(self.exact)):
            return {}
        errors = self._sums | {self.exact: 0.0}  # No format changes Adafactor's factors.
        sums = {name: errors[self.layouts[name]] for name in CANDIDATES}
        sums |= {PRESENT: self._sums[PRESENT]} if PRESENT in self._sums else {}
        return {name: math.sqrt(value / exact) for name, value in sums.items()}


class Track(Tally):
    """The arrays have the shape [block, 128], are on the CPU, and change only in place."""

    def __init__(self, param: Tensor, rule_inputs: RuleInputs, count: int, seed: int) -> None:
        super().__init__(param, rule_inputs)
        self.states = {layout: _zeros(layout, count) for layout in self.layouts.values()}
        self.weights = torch.zeros(count, BLOCK, dtype=torch.float32, device="cpu")
        self.elements = torch.zeros(count, BLOCK, dtype=torch.int64, device=self.device)
        """Where the sample is in this rank's part of the parameter."""
        self.multiplicities = np.zeros(count)
        """How many whole blocks of the tensor each sampled block stands for."""
        self._grid, self._sample = Grid.of(param), StratifiedSample(count, seed)

    def resample(
        self, moments: Sequence[Stored], weight: float, grad: Tensor | None = None
    ) -> None:
        """Renew the sample from the live moments or, if there are none yet, from the gradient.

        `weight` says how the moments store a mean of squares, as `state.variance` explains.
        """
        grid = self._grid
        if not grid.blocks or (self.seen and len(self.weights) == grid.blocks):
            return
        if moments:
            sizes = grid.sizes(max(moments, key=_shows_gradient_sizes))
        elif grad is not None:
            sizes = grid.extremes(grad).abs().cpu()
        else:
            return
        indices, multiplicities = self._sample.resample(sizes.float().numpy())
        self.multiplicities = multiplicities * grid.lengths(self._sample.blocks) / BLOCK
        if len(indices):
            rows, chosen = torch.from_numpy(indices), self._sample.blocks[indices]
            elements = grid.elements(chosen)
            self.elements[rows] = elements.to(self.device)
            self.weights[rows] = weights = take(self.param, elements).float()
            new = {m.format.buffer.name: grid.decode(m, chosen) for m in moments}
            for buffer in self.buffers:
                if (
                    buffer.start
                    and (first := buffer.start(weights, self.rule_inputs.group)) is not None
                ):
                    new.setdefault(buffer.name, first)
                if buffer.name in new and (mean := new.get(buffer.centered_on or "")) is not None:
                    resolution = max(
                        m.format.resolution for m in moments if m.format.buffer is buffer
                    )
                    new[buffer.name] = variance.of(new[buffer.name], mean, weight, resolution)
            self._store(rows, new)

    def _store(self, rows: Tensor, moments: Mapping[str, Tensor]) -> None:
        """Give some rows new moments, rounded as when a checkpoint is loaded."""
        for layout, state in self.states.items():
            formats = [fmt for fmt in layout.in_order if fmt.buffer.name in moments]
            wanted = {fmt: fmt.decode(state, torch.float32) for fmt in formats}
            for fmt, whole in wanted.items():
                whole[rows] = moments[fmt.buffer.name]
                stored = Stored.of_floats(fmt.buffer, whole).convert(fmt, state)
                # A new scale is for all rows. Blocks are left alone, since their grids would move.
                written = rows if fmt.blocked else slice(None)
                for key in fmt.tensors:
                    state[key][written] = stored.tensors[key][written]
                state[fmt.scale_key].fill_(stored.scale)
