"""Stepping the audit's samples whenever the optimizer steps."""

import math
from collections.abc import Sequence
from types import ModuleType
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
from .. import bitsandbytes, observing
from ..grid import Grid
from . import sampling, whole
from .cohort import Cohort
from .track import PRESENT, Arrays, RuleInputs, Tally, Track
from .whole import WholeTrack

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


class _Waiting(NamedTuple):
    """What a track has seen of the step that the optimizer is taking."""

    common: tuple[Any, ...]
    """What the tracks of a cohort have in common."""
    group: Group
    grad: Tensor
    present: Arrays
    """The moments of bitsandbytes before the step, if they are to be measured."""


def reader_of(optimizer: object) -> ModuleType:
    """The module with an optimizer's `algorithms`, `settings_of`, `moments` and `check_state`."""
    return bitsandbytes if bitsandbytes.made(optimizer) else observing


def _step_count(optimizer: torch.optim.Optimizer, param: Tensor) -> int:
    return int(shards.local(optimizer.state.get(param, {}).get(STEP, 0)))


def _take_sparse(grad: Tensor, elements: Tensor) -> Tensor:
    width = math.prod(grad.shape[1:])
    rows, inverse = (elements // width).unique(return_inverse=True)
    return grad.index_select(0, rows).to_dense().take(inverse * width + elements % width)


def _moments(optimizer: torch.optim.Optimizer, track: Track) -> tuple[list[Stored], float]:
    found = reader_of(optimizer).moments(
        optimizer, track.param, track.rule_inputs.algorithm, track.rule_inputs.group
    )
    weight = observing.mean_square_weight(optimizer, track.param)
    return [moment for moment in found if moment.format.buffer in track.buffers], weight


class Follower:
    def __init__(self) -> None:
        self.tracks: dict[int, Track | WholeTrack] = {}
        """By the `id` of the parameter."""
        self.wholes: set[int] = set()
        """The `id` of each parameter that was chosen to be followed as a whole."""
        self._runner = Runner("torch" if parse_backend(None) == "torch" else "auto")
        self._counts: dict[int, tuple[int, int]] = {}
        """Each parameter's index, and how many of its blocks to follow."""
        self._intervals = _Intervals()
        self._kinds: dict[Tally, int] = {}
        """Tracks of one kind can share a cohort."""
        self._known_kinds: dict[tuple[Any, ...], int] = {}
        self._groups: dict[int, tuple[Group, Algorithm]] = {}
        self._cohorts: dict[tuple[Track, ...], Cohort] = {}
        self._waiting: dict[Any, _Waiting] = {}

    def observe(self, optimizer: torch.optim.Optimizer, observation: Observation) -> None:
        """Take the sample of some gradients. A whole tensor steps now, to keep no copy of one."""
        factor, reader = observation.grad_factor, reader_of(optimizer)
        for given, params in observation.selection:
            algorithm = self._algorithm(optimizer, given)
            group, by_ndim = reader.settings_of(algorithm, given), dict[int, tuple[Buffer, ...]]()
            for param in params:
                if (grad := param.grad) is None:
                    continue
                if (ndim := param.ndim) not in by_ndim:
                    by_ndim[ndim] = algorithm.buffers_of(group, ndim)
                track = self.tracks.get(id(param))
                if id(param) not in self._counts or (track and track.shape != param.shape):
                    self._allot(optimizer)
                if not by_ndim[ndim] or (algorithm.whole and id(param) not in self.wholes):
                    continue
                grad = as_real(grad if type(grad) is Tensor else shards.part_like(grad, param))
                fresh = not observing.has_state(optimizer, param)
                form = by_ndim[ndim], param.shape, grad.device
                if (
                    fresh
                    or track is None
                    or form != (track.buffers, track.shape, track.device)
                    # bitsandbytes runs no hook when it loads a checkpoint.
                    or (reader is bitsandbytes and track.step != _step_count(optimizer, param))
                ):
                    first = RuleInputs(algorithm, group, _step_count(optimizer, param) + 1, fresh)
                    track = self._begin(optimizer, param, grad, first)
                step = track.step + 1
                measure = track.seen < _FIRST_MEASURES or step % self._intervals.measure == 0
                if isinstance(track, WholeTrack):
                    inputs = RuleInputs(algorithm, group, step, fresh)
                    track.advance(inputs, factor, self._runner, measure)
                    continue
                sample = (_take_sparse if grad.is_sparse else Tensor.take)(grad, track.elements)
                sample = sample if factor is None else sample.float() * factor.to(grad.device)
                present = {}
                if measure and reader is bitsandbytes:
                    present = bitsandbytes.sample(optimizer, param, track.buffers, track.elements)
                common = id(given), self._kinds[track], step, fresh, measure
                self._waiting[track] = _Waiting(common, group, sample, present)

    def _algorithm(self, optimizer: torch.optim.Optimizer, group: Group) -> Algorithm:
        if id(group) not in self._groups:
            algorithms = reader_of(optimizer).algorithms(optimizer)
            pairs = zip(optimizer.param_groups, algorithms, strict=True)
            self._groups = {id(each): (each, algorithm) for each, algorithm in pairs}
        return self._groups[id(group)][1]

    def _begin(
        self, optimizer: torch.optim.Optimizer, param: Tensor, grad: Tensor, first: RuleInputs
    ) -> Track | WholeTrack:
        """Start to follow a parameter, or start again."""
        self._forget(id(param))
        if first.algorithm.whole:
            moments = observing.moments(optimizer, param, first.algorithm, first.group)
            self.tracks[id(param)] = WholeTrack(param, first, moments)
            return self.tracks[id(param)]
        index, count = self._counts[id(param)]
        track = Track(param, first, min(count, Grid.of(param).blocks), seed=index)
        track.resample(*_moments(optimizer, track), grad.to_dense())
        kind = *track.states, shards.process_groups(param), track.device
        self._kinds[track] = self._known_kinds.setdefault(kind, len(self._known_kinds))
        self.tracks[id(param)] = track
        return track

    def _allot(self, optimizer: torch.optim.Optimizer) -> None:
        """Decide how much of each parameter to follow, and forget those that are left out."""
        params = [param for group in optimizer.param_groups for param in group["params"]]
        trained = [param for param in params if param.requires_grad or param.grad is not None]
        wanted = set(map(id, trained))
        groups = (g for g in optimizer.param_groups if self._algorithm(optimizer, g).whole)
        staged = [param for group in groups for param in group["params"] if id(param) in wanted]
        self.wholes = set(map(id, whole.choose(staged)))
        counts = sampling.counts([Grid.of(param).blocks for param in trained])
        self._intervals = _Intervals.of(
            [param.numel() for param in trained]
        )  # The same on every rank.
        self._counts = dict(zip(map(id, trained), enumerate(counts), strict=True))
        kept = set(map(id, params)).difference(map(id, staged)) | self.wholes
        for key in self.tracks.keys() - kept:
            self._forget(key)

    def _forget(self, key: int) -> None:
        if track := self.tracks.pop(key, None):
            self._kinds.pop(track, None)
            self._waiting.pop(track, None)

    def advance(self, optimizer: torch.optim.Optimizer) -> None:
        """After the optimizer's step, take the same step with the samples."""
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, {}
        alike: dict[tuple[Any, ...], list[Track]] = {}
        for track, each in waiting.items():
            alike.setdefault(each.common, []).append(track)
        known, self._cohorts = self._cohorts, {}
        for (*_, step, fresh, measure), tracks in alike.items():
            key = tuple(tracks)
            cohort = self._cohorts[key] = known.get(key) or Cohort(key, self._runner)
            _, groups, grads, present = zip(*(waiting[track] for track in key), strict=True)
            rule_inputs = RuleInputs(key[0].rule_inputs.algorithm, groups[0], step, fresh)
            for track in key:
                track.count_step(rule_inputs)
                if present[0]:
                    track.bytes[PRESENT] = bitsandbytes.nbytes(optimizer, track.param)
            cohort.step(rule_inputs, grads, measure, present)
            self._resample(optimizer, key)

    def _resample(self, optimizer: torch.optim.Optimizer, tracks: Sequence[Track]) -> None:
        for track in tracks:
            if track.seen == _FIRST_RESAMPLE or track.seen % self._intervals.resample == 0:
                track.resample(*_moments(optimizer, track))
