"""Keeping the sample in time with an optimizer, and summing up each candidate's errors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from ...backends.program import Form
from ...engine.stepper import Stepping
from ...formats.blocks import BLOCK
from ...formats.layout import Layout
from ...formats.options import Options, layout_of
from ...formats.stored import Stored
from ...rules.base import Algorithm, Buffer, Group, Progress, Rule
from ...state.entry import STEP
from ...tensors import shards
from .. import watching
from ..grid import Grid, take
from . import sampling
from .shadows import Batch, Shadows

CANDIDATES = ("int8", "fp16", "bf16")
"""The smallest first."""
SURVEY_EVERY = 32
"""Steps between two passes over a tensor, to find its peak and the blocks that have woken up."""
_EARLY_SURVEYS = (4, 16)
_LONGEST_WINDOW = 100


class Setting(NamedTuple):
    """All that a rule is chosen by, but for the layout."""

    algorithm: Algorithm
    group: Group
    step: int
    fresh: bool

    def rule(self, layout: Layout) -> Rule:
        return self.algorithm.rule(self.group, Progress(self.step, self.fresh, layout.resolution))


@dataclass(eq=False)
class Track:
    """One parameter that is followed."""

    param: Tensor
    shape: torch.Size
    buffers: tuple[Buffer, ...]
    layouts: dict[str, Layout]
    """What each candidate would give it."""
    shadows: Shadows
    rows: range
    sample: sampling.Sample
    step: int = 0
    """The optimizer's count."""
    seen: int = 0
    setting: Setting = field(init=False)
    """That of its last step."""
    elements: Tensor = field(init=False)
    weights: NDArray[np.float64] = field(init=False)
    """How many whole blocks each of its rows stands for."""
    sums: dict[Layout, float] = field(default_factory=dict)
    """Over recent steps: the exact update's squares, and those of each candidate's error."""

    def error(self, candidate: str) -> float | None:
        """None while no update has been other than zero."""
        exact = self.sums.get(self.shadows.exact)
        return float(np.sqrt(self.sums[self.layouts[candidate]] / exact)) if exact else None

    def survey(self, moments: Sequence[Stored], grad: Tensor | None = None) -> None:
        """Renew the sample from the live moments or, before the first step, from the gradient."""
        grid, first = Grid.of(self.param), not self.seen
        if not first and len(self.rows) == grid.blocks:
            return
        if not grid.blocks:
            sizes = torch.zeros(0, device="cpu")
        elif grad is None:
            sizes = grid.sizes(max(moments, key=lambda moment: moment.format.buffer.squared))
        else:
            sizes = grid.extremes(grad).abs().cpu()
        places, weights = self.sample.survey(sizes.float().numpy())
        blocks = torch.from_numpy(self.sample.blocks)
        self.weights = weights * grid.lengths(blocks).numpy() / BLOCK
        if first or len(places):
            elements, chosen = grid.elements(blocks), torch.from_numpy(places)
            self.elements = elements.to(shards.local(self.param).device)
            values = take(self.param, elements[chosen]).float()
            start = {buffer.name: torch.zeros_like(values) for buffer in self.buffers}
            start |= {m.format.buffer.name: grid.decode(m, blocks[chosen]) for m in moments}
            self.shadows.start(chosen + self.rows.start, values, start)


def auditable(algorithm: Algorithm, group: Group, param: Tensor) -> tuple[Buffer, ...]:
    """A parameter's buffers, or none if a sample cannot show its update."""
    return () if algorithm.whole else algorithm.buffers_of(group, param.ndim)


def settings_of(algorithm: Algorithm, group: Group) -> Group:
    """A copy, since an optimizer may go on to change its group within the step."""
    return {**algorithm.implied, **group}


class Follower:
    def __init__(self) -> None:
        self.tracks: dict[int, Track] = {}
        """By the `id` of the parameter."""
        self._pools: dict[tuple[Any, ...], Shadows] = {}
        self._counts: dict[int, int] = {}
        self._algorithms: dict[int, Algorithm] = {}
        self._grads: dict[Track, Tensor] = {}
        """The samples of this step's gradients."""

    def observe(self, optimizer: torch.optim.Optimizer, stepping: Stepping) -> None:
        """Take the sample of some gradients."""
        states, factor = optimizer.state, stepping.grad_factor
        for given, params in stepping.selection:
            if id(given) not in self._algorithms:
                self._learn_groups(optimizer)
            algorithm = self._algorithms[id(given)]
            group, buffers_by_rank = settings_of(algorithm, given), dict[int, tuple[Buffer, ...]]()
            for param in params:
                if (grad := param.grad) is None:
                    continue
                if (buffers := buffers_by_rank.get(param.ndim)) is None:
                    buffers = buffers_by_rank[param.ndim] = auditable(algorithm, group, param)
                if not buffers:
                    continue
                if type(grad) is not Tensor or grad.is_sparse:
                    grad = grad.to_dense() if grad.is_sparse else shards.part_like(grad, param)
                track, state = self.tracks.get(id(param)), states.get(param)
                if not (track and state and (track.buffers, track.shape) == (buffers, param.shape)):
                    track = self._begin(optimizer, param, grad, algorithm, group)
                track.setting = Setting(algorithm, group, track.step + 1, not state)
                sample = grad.take(track.elements.to(grad.device))
                self._grads[track] = sample if factor is None else sample * factor.to(grad.device)

    def _learn_groups(self, optimizer: torch.optim.Optimizer) -> None:
        groups = optimizer.param_groups
        self._algorithms = dict(zip(map(id, groups), watching.algorithms(optimizer), strict=True))
        self._groups = list(groups)  # So that no other dict gets one of these ids.

    def _begin(
        self,
        optimizer: torch.optim.Optimizer,
        param: Tensor,
        grad: Tensor,
        algorithm: Algorithm,
        group: Group,
    ) -> Track:
        """Start to follow a parameter, or start again."""
        buffers, second = algorithm.buffers_of(group, param.ndim), Options.of(group).second_moment
        exact = layout_of(buffers, Options("fp32"), param)
        layouts = {name: layout_of(buffers, Options(name, second), param) for name in CANDIDATES}
        key = exact, shards.process_groups(param)
        shadows = self._pools[key] = self._pools[key] if key in self._pools else Shadows(exact)
        old = self.tracks.get(id(param))
        if old and (old.shadows, old.layouts, old.shape) == (shadows, layouts, param.shape):
            rows = old.rows
        else:
            rows = shadows.add(self._count(optimizer, param), layouts.values())
        sample = sampling.Sample(len(rows), seed=rows.start)
        track = Track(param, param.shape, buffers, layouts, shadows, rows, sample)
        state = optimizer.state.get(param) or {}
        track.step = int(shards.local(state.get(STEP, 0)))
        moments = _moments(state, algorithm, buffers)
        track.survey(moments, None if moments else shards.wrap_like(grad, param))
        self.tracks[id(param)] = track
        return track

    def _count(self, optimizer: torch.optim.Optimizer, param: Tensor) -> int:
        if id(param) not in self._counts:
            params = [p for g in optimizer.param_groups for p in g["params"]]
            params = [p for p in params if p.requires_grad or p.grad is not None]
            counts = sampling.counts([Grid.of(p).blocks for p in params])
            self._counts = dict(zip(map(id, params), counts, strict=True))
        return min(self._counts[id(param)], Grid.of(param).blocks)

    def advance(self, optimizer: torch.optim.Optimizer) -> None:
        """After the optimizer's step, take the same step with the sample."""
        grads, self._grads = self._grads, {}
        for tracks in _batches(grads):
            _step(tracks, torch.cat([grads[track].to(grads[tracks[0]].device) for track in tracks]))
        for track in grads:
            track.step, track.seen = track.step + 1, track.seen + 1
            due = track.seen in _EARLY_SURVEYS or track.seen % SURVEY_EVERY == 0
            if due or track.seen == 1:
                state = optimizer.state.get(track.param, {})
                moments = _moments(state, track.setting.algorithm, track.buffers)
                if len(moments) < len(track.buffers):
                    del self.tracks[id(track.param)]
                    raise watching.unreadable(optimizer, "Audit")
                if due:
                    track.survey(moments)

    def is_stale(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether most rows are of parameters that have been replaced."""
        listed = (id(param) for group in optimizer.param_groups for param in group["params"])
        used = sum(len(self.tracks[key].rows) for key in listed if key in self.tracks)
        return sum(map(len, self._pools.values())) > 2 * used + sampling.BUDGET


def _moments(
    state: Mapping[str, Any], algorithm: Algorithm, buffers: Sequence[Buffer]
) -> list[Stored]:
    return [m for m in watching.moments(state, algorithm) if m.format.buffer in buffers]


def _key(setting: Setting) -> tuple[int, int, bool]:
    return id(setting.group), setting.step, setting.fresh


def _batches(grads: Mapping[Track, Tensor]) -> Iterator[list[Track]]:
    batches: dict[tuple[int, Form], list[Track]] = {}
    forms: dict[tuple[Any, ...], Form] = {}
    for track in grads:
        if (key := _key(track.setting)) not in forms:
            forms[key] = Form.of(track.setting.rule(track.shadows.exact))
        batches.setdefault((id(track.shadows), forms[key]), []).append(track)
    for tracks in batches.values():
        yield sorted(tracks, key=lambda track: track.rows.start)


def _step(tracks: Sequence[Track], grads: Tensor) -> None:
    shadows, counts = tracks[0].shadows, [len(track.rows) for track in tracks]
    keys = [_key(track.setting) for track in tracks]
    settings = {key: track.setting for key, track in zip(keys, tracks, strict=True)}
    places = {key: place for place, key in enumerate(settings)}
    owners = np.repeat(np.arange(len(tracks)), counts)
    rows: Any = slice(None)
    if sum(counts) < len(shadows):
        rows = torch.tensor(
            [row for t in tracks for row in t.rows], dtype=torch.int64, device="cpu"
        )
    process_groups = shards.process_groups(tracks[0].param)
    batch = Batch(
        tensors=len(tracks),
        rows=rows,
        owners=torch.from_numpy(owners),
        grads=grads.cpu().float(),
        settings=torch.from_numpy(np.array([places[key] for key in keys])[owners]),
        steps=[setting.step for setting in settings.values()],
        rules=lambda layout: [setting.rule(layout) for setting in settings.values()],
        process_groups=process_groups,
    )
    if (squares := shadows.step(batch, measure=True)) is None:
        return
    # Where the exact update is inf or NaN, no format is to blame.
    squares = torch.where(squares[0] < torch.inf, squares.nan_to_num(torch.inf, torch.inf), 0.0)
    squares *= torch.from_numpy(np.concatenate([track.weights for track in tracks]))
    sums = squares.new_zeros(len(squares), len(tracks)).index_add_(1, batch.owners, squares)
    for group in process_groups:
        sums = sums.to(shards.device_for(group, sums.device))
        dist.all_reduce(sums, group=group)
    layouts = [shadows.exact, *shadows.states]
    for track, column in zip(tracks, sums.T.tolist(), strict=True):
        kept = 1 - 1 / min(2 + track.seen / 8, _LONGEST_WINDOW)
        for layout, value in zip(layouts, column, strict=True):
            track.sums[layout] = kept * track.sums.get(layout, 0.0) + value
