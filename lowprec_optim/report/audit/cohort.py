"""Samples that take the same step together, on the library's own CPU kernel."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from ...backends import program as programs
from ...backends.driver import BatchKey, Launches
from ...backends.program import WEIGHT, Form, Job, Program
from ...backends.runner import Runner
from ...formats.base import GRAD, Spec
from ...formats.layout import Layout
from ...rules.base import Rule, Update
from ...tensors import shards
from ...tensors.cuts import Collectives
from .track import PRESENT, Arrays, RuleInputs, Track

_HOST = torch.device("cpu")


def apply(
    rule: Rule, weights: Tensor, grads: Tensor, moments: Arrays, staged: Mapping[str, Tensor] = {}
) -> Update:
    """Apply a rule to plain tensors, for results that are not rounded."""
    numbers = programs.send(tuple(rule.coefficients.values()), grads.dtype, grads.device)
    k = {"spacings": {}, **dict(zip(rule.coefficients, numbers, strict=True)), **rule.flags}
    return rule.function(weights, grads, moments, SimpleNamespace(**k, **staged))


class Cohort:
    """Tracks with the same layouts and process groups. It is reused while the same ones step."""

    def __init__(self, tracks: Sequence[Track], runner: Runner) -> None:
        self._tracks, self._runner = tracks, runner
        self._exact, self._groups = tracks[0].exact, shards.process_groups(tracks[0].param)
        self._counts = [len(track.weights) for track in tracks]
        self._grads = torch.cat([track.weights for track in tracks])
        self._scratch = torch.empty_like(self._grads)
        """The weights that the candidates step. All start each step from the exact ones."""
        self._launches: dict[tuple[Layout, Form], Launches] = {}

    def step(
        self,
        rule_inputs: RuleInputs,
        grads: Sequence[Tensor],
        measure: bool,
        present: Sequence[Arrays],
    ) -> None:
        """`present` has each track's sample of the optimizer's own moments, to measure too."""
        self._grads.copy_(torch.cat(list(grads)))
        weights = torch.cat([track.weights for track in self._tracks])
        if measure:
            self._measure(rule_inputs, weights, present)
        for layout in self._tracks[0].states:
            self._scratch.copy_(weights)
            self._prepare(layout, rule_inputs.rule(layout), rule_inputs.step).run()

    def _prepare(self, layout: Layout, rule: Rule, step: int) -> Launches:
        form, numbers = Form.of(rule), tuple(rule.coefficients.values())
        if (launches := self._launches.get((layout, form))) and launches.fused:
            launches.fused[0].table.bind({}, [(step, numbers)])
            return launches
        program = Program(form, layout, torch.float32, ((GRAD, Spec(torch.float32)),))
        backend, jobs = self._runner.choose(program, _HOST, addressable=True), []
        parts = (array.split(self._counts) for array in (self._scratch, self._grads))
        for track, scratch, grads in zip(self._tracks, *parts, strict=True):
            weights = track.weights if layout is self._exact else scratch
            jobs.append(Job({WEIGHT: weights, GRAD: grads, **track.states[layout]}, step, numbers))
        key = BatchKey(program, _HOST, backend, self._groups if layout.rescaled else ())
        launches = self._launches[layout, form] = Launches((key, job) for job in jobs)
        return launches

    def _moments(self, layout: Layout, owners: Tensor) -> Arrays:
        tensors = {}
        for key in layout.tensors:
            parts = [track.states[layout][key] for track in self._tracks]
            tensors[key] = torch.cat(parts) if parts[0].ndim else torch.stack(parts)[owners, None]
        return layout.decode(tensors, torch.float32)

    def _measure(self, rule_inputs: RuleInputs, weights: Tensor, present: Sequence[Arrays]) -> None:
        """Compare the updates that the step is about to make."""
        owners = torch.from_numpy(np.repeat(np.arange(len(self._counts)), self._counts))
        # A rule subtracts the update from the weight. In fp32 that would hide a small error.
        start, layouts = weights.double(), list(self._tracks[0].states)
        ends: dict[Layout | str, Tensor] = {
            each: apply(rule_inputs.rule(each), start, self._grads, self._moments(each, owners))[0]
            for each in layouts
        }
        if present[0]:
            moments = {key: torch.cat([each[key] for each in present]).cpu() for key in present[0]}
            ends[PRESENT] = apply(rule_inputs.rule(), start, self._grads, moments)[0]
        gaps = (ends[self._exact] - (start if each is self._exact else ends[each]) for each in ends)
        squares = torch.stack([torch.linalg.vector_norm(gap, dim=1) for gap in gaps]).square()
        # Where the exact update is inf or NaN, no format is to blame.
        finite = squares[layouts.index(self._exact)] < torch.inf
        squares = torch.where(finite, squares.nan_to_num(torch.inf, torch.inf), 0.0)
        squares *= torch.from_numpy(
            np.concatenate([track.multiplicities for track in self._tracks])
        )
        sums = squares.new_zeros(len(ends), len(self._tracks)).index_add_(1, owners, squares)
        (sums,) = Collectives({}).sums([sums], self._groups)
        for track, column in zip(self._tracks, sums.T.tolist(), strict=True):
            track.add_squares(dict(zip(ends, column, strict=True)))
