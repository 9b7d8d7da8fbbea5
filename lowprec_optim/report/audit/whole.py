"""Following whole tensors, for the algorithms whose update no sample of elements can show."""

import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor

from ...backends.program import send
from ...backends.runner import Runner
from ...engine.bundle import Bundle
from ...engine.param_step import ParamStep
from ...formats.base import GRAD
from ...formats.layout import Layout
from ...formats.stored import Stored
from ...tensors import shards, xla
from ...transaction import run_now
from .cohort import apply
from .track import Arrays, RuleInputs, Tally

BUDGET = 2**24
"""The most elements of all the chosen tensors together: one matrix of 4,096 by 4,096."""
_MOST = 4


def choose(params: Sequence[Tensor]) -> list[Tensor]:
    """A few vectors and a few matrices that fit the budget. Every rank chooses the same.

    Shapes take turns, and those that hold the most elements go first.
    """
    by_shape = defaultdict[torch.Size, list[Tensor]](list)
    for param in random.Random(0).sample(params, len(params)):
        by_shape[param.shape].append(param)
    shapes = sorted(by_shape, key=lambda shape: -shape.numel() * len(by_shape[shape]))
    turns = chain.from_iterable(zip_longest(*(by_shape[shape] for shape in shapes)))
    matrices, vectors, left = list[Tensor](), list[Tensor](), BUDGET
    for param in (each for each in turns if each is not None):
        chosen = matrices if param.ndim > 1 else vectors
        if len(chosen) < _MOST and 0 < param.numel() <= left:
            chosen.append(param)
            left -= param.numel()
    return matrices + vectors


def _decoded(moments: Iterable[Stored]) -> Arrays:
    """Moments that have their scales among their tensors, in fp32 and by name."""
    scaled = (each._replace(scale=float(each.tensors[each.format.scale_key])) for each in moments)
    return {each.format.buffer.name: each.decode() for each in scaled}


class WholeTrack(Tally):
    """All of one parameter's moments, kept exactly and in each format, and whole on every rank.

    They are on the parameter's device, since a host would be slow to orthogonalize a large matrix.
    """

    def __init__(self, param: Tensor, rule_inputs: RuleInputs, moments: Sequence[Stored]) -> None:
        super().__init__(param, rule_inputs)
        self._place = torch.device("cpu") if self.device.type == "xla" else self.device
        wholes = {name: self._copy(moment) for name, moment in _decoded(moments).items()}
        self.states = {layout: self._stored(layout, wholes) for layout in self.layouts.values()}

    def _zeros(self, shape: Sequence[int]) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self._place)

    def _copy(self, tensor: Any) -> Tensor:
        return self._zeros(tensor.shape).copy_(xla.copyable(shards.whole(tensor)).to_dense())

    def _stored(self, layout: Layout, moments: Mapping[str, Tensor]) -> Arrays:
        state = {key: self._zeros(()) for key in self.rule_inputs.algorithm.scalars}
        for fmt in layout.in_order:
            moment = moments.get(fmt.buffer.name)
            moment = self._zeros(fmt.buffer.shape(self.shape)) if moment is None else moment
            stored = Stored.of_floats(fmt.buffer, moment).convert(fmt, state)
            state |= {**stored.tensors, fmt.scale_key: self._zeros(()).fill_(stored.scale)}
        return state

    def _bundle(
        self, layout: Layout, inputs: RuleInputs, weights: Tensor, grad: Tensor, runner: Runner
    ) -> Bundle:
        (algorithm, group, number, _), state = inputs, self.states[layout]
        rule = inputs.rule(layout)
        step = ParamStep(weights, {GRAD: grad}, state, group, algorithm, layout, number, rule)
        return Bundle([step], runner, send, {})

    def advance(
        self, inputs: RuleInputs, factor: Tensor | None, runner: Runner, measure: bool
    ) -> None:
        """Take the step that the parameter is about to take. `factor` multiplies its gradient."""
        self.count_step(inputs)
        weights, grad = self._copy(self.param.detach()), self._copy(self.param.grad)
        grad = grad if factor is None else grad.mul_(factor.to(self._place))
        if measure:
            self._measure(weights, grad, runner)
        # Only the moments are kept, and Muon's do not depend on its costly orthogonalization.
        quick = inputs._replace(group={**inputs.group, "ns_steps": 0})
        for layout in self.states:
            writes, launches = self._bundle(layout, quick, weights.clone(), grad, runner).prepare()
            launches.run()
            run_now(writes)

    def _measure(self, weights: Tensor, grad: Tensor, runner: Runner) -> None:
        inputs, zero, norms = self.rule_inputs, self._zeros(()), {}
        for layout in dict.fromkeys((self.exact, *self.states)):
            bundle = self._bundle(layout, inputs, weights, grad, runner)
            (results,) = bundle.run(inputs.algorithm.whole)  # type: ignore[arg-type]
            self.stage_results = tuple(results)
            moments = _decoded(Stored(fmt, self.states[layout]) for fmt in layout.formats)
            # From a weight of zero, rounding hides no error. The decay is the same in any format.
            change = apply(inputs.rule(layout), zero, grad, moments, results)[0]
            if layout is self.exact:
                exact = change
                gap = apply(inputs.rule(layout), weights, grad, moments, results)[0] - weights
            else:
                gap = change - exact
            norms[layout] = float(torch.linalg.vector_norm(gap).nan_to_num(torch.inf, torch.inf))
        # Where the exact update is inf or NaN, no format is to blame.
        if norms[self.exact] < torch.inf:
            self.add_squares({layout: norm**2 for layout, norm in norms.items()})
