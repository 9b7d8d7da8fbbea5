"""Keeping the samples in time with an optimizer."""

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
from .. import observing
from ..grid import Grid
from . import sampling
from .cohort import Cohort
from .track import Setting, Track

_FIRST_SURVEY, _FIRST_MEASURES = 10, 6


class _Pace(NamedTuple):
    """The samples take every step. Two things cost more, and are done only every so many steps."""

    survey: int = 5
    """A pass over a moment, to find its peak and the blocks that have woken up."""
    measure: int = 3
    """Comparing the updates."""

    @classmethod
    def of(cls, sizes: Sequence[int]) -> "_Pace":
        """A small model, with few tensors of few elements, can afford them more often."""
        work = sum(sizes) + 500_000 * len(sizes)
        survey = min(max(5, work // 2_500_000), 64)
        return cls(survey, max(3, survey // 5 | 1))


def auditable(algorithm: Algorithm, group: Group, rank: int) -> tuple[Buffer, ...]:
    """A parameter's buffers, or none if a sample cannot show its update."""
    return () if algorithm.whole else algorithm.buffers_of(group, rank)


def _take_sparse(grad: Tensor, elements: Tensor) -> Tensor:
    width = math.prod(grad.shape[1:])
    rows, places = (elements // width).unique(return_inverse=True)
    return grad.index_select(0, rows).to_dense().take(places * width + elements % width)


def _moments(optimizer: torch.optim.Optimizer, track: Track) -> tuple[list[Stored], float]:
    found = observing.moments(optimizer, track.param, track.setting.algorithm, track.setting.group)
    weight = observing.mean_square_weight(optimizer, track.param)
    return [moment for moment in found if moment.format.buffer in track.buffers], weight


class Follower:
    def __init__(self) -> None:
        self.tracks: dict[int, Track] = {}
        """By the `id` of the parameter."""
        self._runner = Runner("torch" if parse_backend(None) == "torch" else "auto")
        self._counts: dict[int, tuple[int, int]] = {}
        """Each parameter's place, and how many of its blocks to follow."""
        self._pace = _Pace()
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
            group, by_rank = (
                observing.settings_of(algorithm, given),
                dict[int, tuple[Buffer, ...]](),
            )
            for param in params:
                if (grad := param.grad) is None:
                    continue
                if (rank := param.ndim) not in by_rank:
                    by_rank[rank] = auditable(algorithm, group, rank)
                if not by_rank[rank]:
                    continue
                grad = grad if type(grad) is Tensor else shards.part_like(grad, param)
                track, fresh = tracks.get(id(param)), not observing.has_state(optimizer, param)
                form = by_rank[rank], param.shape, grad.device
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
            self._take_stock(optimizer)
        count = int(shards.local(optimizer.state.get(param, {}).get(STEP, 0)))
        setting = Setting(algorithm, group, count + 1, not observing.has_state(optimizer, param))
        place, count = self._counts[id(param)]
        self._forget(id(param))
        track = Track(param, setting, min(count, Grid.of(param).blocks), seed=place)
        track.survey(*_moments(optimizer, track), grad.to_dense())
        kind = *track.states, shards.process_groups(param), track.device
        self._kinds[track] = self._known_kinds.setdefault(kind, len(self._known_kinds))
        self.tracks[id(param)] = track
        return track

    def _take_stock(self, optimizer: torch.optim.Optimizer) -> None:
        """Share out the blocks, and let go of parameters that have been replaced."""
        params = [param for group in optimizer.param_groups for param in group["params"]]
        trained = [param for param in params if param.requires_grad or param.grad is not None]
        counts = sampling.counts([Grid.of(param).blocks for param in trained])
        self._pace = _Pace.of([param.numel() for param in trained])  # The same on every rank.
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
            setting = Setting(key[0].setting.algorithm, waiting[key[0]][1], step, fresh)
            for track in key:
                track.setting, track.step, track.seen = setting, step, track.seen + 1
            youngest = min(track.seen for track in key)
            measure = youngest <= _FIRST_MEASURES or step % self._pace.measure == 0
            cohort.step(setting, [waiting[track][2] for track in key], measure)
            self._survey(optimizer, key)

    def _survey(self, optimizer: torch.optim.Optimizer, tracks: Sequence[Track]) -> None:
        for track in tracks:
            if track.seen == _FIRST_SURVEY or track.seen % self._pace.survey == 0:
                track.survey(*_moments(optimizer, track))
