"""Spikes in the loss, and in the gradients' norm before clipping.

Clipping makes a bad batch's gradient as small as any other, so the moments do not show it.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...engine.stepper import Observation
from ...tensors import shards

WINDOW = 32
"""The steps that a new one is compared with."""
_WARM_UP = 8
_LEAST_SPREAD = {"grad_norm": 0.5, "loss": 0.01}
"""As a fraction of the median. In a very smooth run, a small rise is still no spike."""
_CAUSES, _LEAST_FRACTION = 5, 0.05


class Reading(NamedTuple):
    """One step's values. NaN stands for one that was not recorded, and inf for inf or NaN."""

    step: int
    grad_norm: float
    loss: float


def _numbers(tensors: Sequence[Tensor]) -> Any:
    joined = torch.cat([tensor.reshape(-1).to(tensors[0].device) for tensor in tensors])
    return np.nan_to_num(joined.cpu().double().numpy(), nan=np.inf, posinf=np.inf, neginf=np.inf)


class _Step(NamedTuple):
    params: list[Tensor]
    norms: list[Tensor]
    losses: list[Tensor]


class Recorder:
    """Keeps each step's values on their device until the next sample, so that no step waits."""

    def __init__(self) -> None:
        self._now, self._steps = _Step([], [], []), dict[int, _Step]()

    def observe(self, observation: Observation) -> None:
        if (clip := observation.clip) and clip.params:
            self._now.params.extend(clip.params)
            self._now.norms.append(clip.norms)

    def add_loss(self, loss: Tensor | float) -> None:
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise ValueError(f"A loss is one number, not a tensor of the shape {list(loss.shape)}.")
        if isinstance(loss, Tensor):
            self._now.losses.append(shards.whole(loss).detach().float().clone())
        else:
            self._now.losses.append(torch.tensor(float(loss), dtype=torch.float32, device="cpu"))

    def end_step(self, step: int) -> None:
        if self._now.norms or self._now.losses:
            self._steps[step], self._now = self._now, _Step([], [], [])

    def collect(self) -> tuple[list[Reading], dict[int, float]]:
        """The readings since the last call. Also each gradient's norm, by its parameter's `id`, in
        the step that had the largest joint norm.
        """
        readings, largest, each = [], -1.0, {}
        for step, (params, norms, losses) in self._steps.items():
            norm = loss = math.nan
            if norms:
                found = _numbers(norms)
                norm = math.hypot(*found)
                if norm > largest:
                    largest, each = norm, dict(zip(map(id, params), found.tolist(), strict=True))
            if losses:
                loss = float(_numbers(losses).mean())
            readings.append(Reading(step, norm, loss))
        self._steps.clear()
        return readings, each


def _rise(value: float, recent: Sequence[float], least_spread: float) -> float:
    """How many times its usual spread a value lies above the recent median."""
    if value == math.inf:  # Only the first of a series counts.
        return 0.0 if recent and recent[-1] == math.inf else math.inf
    ordered = sorted(each for each in recent if each < math.inf)
    if len(ordered) < _WARM_UP:
        return 0.0
    low, median, high = (ordered[len(ordered) * quarter // 4] for quarter in (1, 2, 3))
    # The last term is for runs in which large values are common.
    spread = max(high - low, least_spread * abs(median), (ordered[-2] - median) / 5)
    return min((value - median) / spread, 1e300) if spread else 0.0


def _causes(norms: Mapping[str, float]) -> dict[str, float]:
    """The tensors with the largest fractions of the squared norm."""
    top = max(norms.values(), default=0.0)
    squares = {name: 1.0 if n == top else (n / top) ** 2 for name, n in norms.items() if n}
    total = sum(squares.values())
    ranked = sorted(squares, key=lambda name: -squares[name])[:_CAUSES]
    fractions = {name: squares[name] / total for name in ranked}
    return {name: s for name, s in fractions.items() if s >= _LEAST_FRACTION or name == ranked[0]}


class Detector:
    def __init__(self) -> None:
        self._recent = {field: deque[float](maxlen=WINDOW) for field in _LEAST_SPREAD}

    def spikes(
        self, readings: Sequence[Reading], norms: Mapping[str, float], least: float
    ) -> list[dict[str, Any]]:
        """The spikes among new readings. `norms` has each gradient's norm in the worst step."""
        found = []
        measured = [reading for reading in readings if not math.isnan(reading.grad_norm)]
        largest = max(measured, key=lambda reading: reading.grad_norm, default=None)
        for reading in readings:
            values = {f: v for f in _LEAST_SPREAD if not math.isnan(v := getattr(reading, f))}
            rises = {f: _rise(v, self._recent[f], _LEAST_SPREAD[f]) for f, v in values.items()}
            for field, value in values.items():
                self._recent[field].append(value)
            if rises and rises[field := max(rises, key=rises.__getitem__)] >= least:
                causes = _causes(norms) if reading is largest else {}
                spike: dict[str, Any] = {"step": reading.step, "param": next(iter(causes), None)}
                spike |= {"moment": field, "factor": rises[field], "absmax": values[field]}
                spike |= {"nonfinite": int(values[field] == math.inf), "causes": causes}
                found.append(spike | dict.fromkeys(_LEAST_SPREAD) | values)
        return found
