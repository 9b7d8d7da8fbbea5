"""Stepping the audit's samples whenever the optimizer steps."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends.runner import Runner, parse_backend
from ...engine.stepper import Observation
from ...formats.stored import Stored
from ...rules.base import Algorithm, Buffer, Group
from ...state.keys import STEP
from ...tensors import shards
from ...tensors.complex_views import as_real
from .. import observing
from ..grid import Grid
from . import sampling
from .cohort import Cohort
from .track import RuleInputs, Track

_FIRST_RESAMPLE, _FIRST_MEASURES = 10, 6


class _Intervals(NamedTuple):
    """The number of steps between the two parts of an audit that are too costly for each step."""

    resample: int = 5
    """A pass over a moment, to find its peak and the blocks that have woken up."""
    measure: int = 3
    """Comparing the updates."""

    @classmethod
    def of(cls, sizes: Sequence[int]) -> "_Intervals":
        """A small model, with few tensors of few elements, can afford them more often."""
        work = sum(sizes) + 500_000 * len(sizes)
        resample = min(max(5, work // 2_500_000), 64)
        return cls(resample, max(3, resample // 5 | 1))


def auditable(algorithm: Algorithm, group: Group, ndim: int) -> tuple[Buffer, ...]:
    """A parameter's buffers, or none if a sample cannot show its update."""
    return () if algorithm.whole else algorithm.buffers_of(group, ndim)


def _take_sparse(grad: Tensor, elements: Tensor) -> Tensor:
    width = math.prod(grad.shape[1:])
    rows, inverse = (elements // width).unique(return_inverse=True)
    return grad.index_select(0, rows).to_dense().take(inverse * width + elements % width)


def _moments(optimizer: torch.optim.Optimizer, track: Track) -> tuple[list[Stored], float]:
    found = observing.moments(
        optimizer, track.param, track.rule_inputs.algorithm, track.rule_inputs.group
    )
    weight = observing.mean_square_weight(optimizer, track.param)
    return [moment for moment in found if moment.format.buffer in track.buffers], weight


class Follower:
    def __init__(self) -> None:
        self.tracks: dict[int, Track] = {}
        """By the `id` of the parameter."""
        self._runner = Runner("torch" if parse_backend(None) == "torch" else "auto")
        self._counts: dict[int, tuple[int, int]] = {}
        """Each parameter's index, and how many of its blocks to follow."""
        self._intervals = _Intervals()
        self._kinds: dict[Track, int] = {}
        """Tracks of one kind can share a cohort."""
        self._known_kinds: dict[tuple[Any, ...], int] = {}
        self._groups: dict[int, tuple[Group, Algorithm]] = {}
        self._cohorts: dict[tuple[Track, ...], Cohort] = {}
        self._waiting: dict[Track, tuple[tuple[Any, ...], Group, Tensor]] = {}
        """For this step: what a cohort has in common, the group's settings, and the gradient."""

    def observe(self, optimizer: torch.optim.Optimizer, observation: Observation) -> None:
        """Take the sample of some gradients."""
        factor, tracks = observation.grad_factor, self.tracks
        for given, params in observation.selection:
            algorithm = self._algorithm(optimizer, given)
            group, by_ndim = (
                observing.settings_of(algorithm, given),
                dict[int, tuple[Buffer, ...]](),
            )
            for param in params:
                if (grad := param.grad) is None:
                    continue
                if (ndim := param.ndim) not in by_ndim:
                    by_ndim[ndim] = auditable(algorithm, group, ndim)
                if not by_ndim[ndim]:
                    continue
                grad = as_real(grad if type(grad) is Tensor else shards.part_like(grad, param))
                track, fresh = tracks.get(id(param)), not observing.has_state(optimizer, param)
                form = by_ndim[ndim], param.shape, grad.device
                if fresh or track is None or form != (track.buffers, track.shape, track.device):
                    track = self._begin(optimizer, param, grad, algorithm, group)
                sample = (_take_sparse if grad.is_sparse else Tensor.take)(grad, track.elements)
                sample = sample if factor is None else sample.float() * factor.to(grad.device)
                common = id(given), self._kinds[track], track.step + 1, fresh
                self._waiting[track] = common, group, sample

    def _algorithm(self, optimizer: torch.optim.Optimizer, group: Group) -> Algorithm:
        if id(group) not in self._groups:
            pairs = zip(optimizer.param_groups, observing.algorithms(optimizer), strict=True)
            self._groups = {id(each): (each, algorithm) for each, algorithm in pairs}
        return self._groups[id(group)][1]

    def _begin(
        self,
        optimizer: torch.optim.Optimizer,
        param: Tensor,
        grad: Tensor,
        algorithm: Algorithm,
        group: Group,
    ) -> Track:
        """Start to follow a parameter, or start again."""
        old = self.tracks.get(id(param))
        if id(param) not in self._counts or (old and old.shape != param.shape):
            self._allot_blocks(optimizer)
        count = int(shards.local(optimizer.state.get(param, {}).get(STEP, 0)))
        rule_inputs = RuleInputs(
            algorithm, group, count + 1, not observing.has_state(optimizer, param)
        )
        index, count = self._counts[id(param)]
        self._forget(id(param))
        track = Track(param, rule_inputs, min(count, Grid.of(param).blocks), seed=index)
        track.resample(*_moments(optimizer, track), grad.to_dense())
        kind = *track.states, shards.process_groups(param), track.device
        self._kinds[track] = self._known_kinds.setdefault(kind, len(self._known_kinds))
        self.tracks[id(param)] = track
        return track

    def _allot_blocks(self, optimizer: torch.optim.Optimizer) -> None:
        """Decide how many blocks of each parameter to follow, and forget replaced parameters."""
        params = [param for group in optimizer.param_groups for param in group["params"]]
        trained = [param for param in params if param.requires_grad or param.grad is not None]
        counts = sampling.counts([Grid.of(param).blocks for param in trained])
        self._intervals = _Intervals.of(
            [param.numel() for param in trained]
        )  # The same on every rank.
        self._counts = dict(zip(map(id, trained), enumerate(counts), strict=True))
        for key in self.tracks.keys() - set(map(id, params)):
            self._forget(key)

    def _forget(self, key: int) -> None:
        if track := self.tracks.pop(key, None):
            del self._kinds[track]
            self._waiting.pop(track, None)

    def advance(self, optimizer: torch.optim.Optimizer) -> None:
        """After the optimizer's step, take the same step with the samples."""
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, {}
        alike: dict[tuple[Any, ...], list[Track]] = {}
        for track, (common, _, _) in waiting.items():
            alike.setdefault(common, []).append(track)
        known, self._cohorts = self._cohorts, {}
        for (*_, step, fresh), tracks in alike.items():
            key = tuple(tracks)
            cohort = self._cohorts[key] = known.get(key) or Cohort(key, self._runner)
            rule_inputs = RuleInputs(key[0].rule_inputs.algorithm, waiting[key[0]][1], step, fresh)
            for track in key:
                track.rule_inputs, track.step, track.seen = rule_inputs, step, track.seen + 1
            youngest = min(track.seen for track in key)
            measure = youngest <= _FIRST_MEASURES or step % self._intervals.measure == 0
            cohort.step(rule_inputs, [waiting[track][2] for track in key], measure)
            self._resample(optimizer, key)

    def _resample(self, optimizer: torch.optim.Optimizer, tracks: Sequence[Track]) -> None:
        for track in tracks:
            if track.seen == _FIRST_RESAMPLE or track.seen % self._intervals.resample == 0:
                track.resample(*_moments(optimizer, track))
