"""Samples over time, and the spikes among them, in bounded memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .peaks import Key, Sample
from .signals import Detector

CAPACITY = 1024
"""The most slots. When they are full, neighbours merge."""
MAX_SPIKES = 2048
SMALLEST_SPIKE, USUAL_FACTOR = 4.0, 10.0
WINDOW = 32
"""The samples that a new one is compared with."""
WARM_UP = 4
"""The steps in which moments are still growing from zero."""
EARLY = 1000
"""The steps in which a tensor may just be catching up with the others."""
_BEYOND_CATCHING_UP = 1e6

CELL = np.dtype(
    [
        *[("step", "i8"), ("scale", "f4"), ("absmax", "f8"), ("nonfinite", "i8"), ("jump", "f4")],
        *[("grad_norm", "f4"), ("loss", "f4")],
    ]
)
"""One moment in one slot. A step of -1 means that the moment did not exist."""
_ABSENT = np.array((-1, 0, 0, 0, 0, np.nan, np.nan), CELL)


def _widened(cells: NDArray[Any], width: int) -> NDArray[Any]:
    missing = width - len(cells)
    return np.concatenate([cells, np.full(missing, _ABSENT)]) if missing else cells


def _merged(old: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
    """For each moment the more alarming sample, so that thinning never hides a spike."""
    old = _widened(old, len(new))
    same = new["nonfinite"] == old["nonfinite"]
    worse = np.where(same, new["absmax"] > old["absmax"], new["nonfinite"] > old["nonfinite"])
    cells = np.where(worse | (old["step"] < 0), new, old)
    for field in ("jump", "grad_norm", "loss"):
        cells[field] = np.fmax(old[field], new[field])
    return cells


class Timeline:
    def __init__(self) -> None:
        self.keys: dict[Key, int] = {}
        """The column of each moment."""
        self.latest: Sample | None = None
        self._slots: list[NDArray[Any]] = []
        self._count, self._stride = 0, 1
        self._columns = np.zeros(0, np.int64)
        self._recent = np.zeros((0, WINDOW))
        self._spoiled = np.zeros(0, bool)
        self._spikes: list[dict[str, Any]] = []
        self._detector = Detector()
        self._ongoing: dict[int, dict[str, Any]] = {}

    def add(self, step: int, sample: Sample) -> None:
        if self.latest is None or sample.keys != self.latest.keys:
            columns = [self.keys.setdefault(key, len(self.keys)) for key in sample.keys]
            self._columns = np.array(columns, np.int64)
            more = len(self.keys) - len(self._recent)
            self._recent = np.pad(self._recent, ((0, more), (0, 0)))
            self._spoiled = np.pad(self._spoiled, (0, more))
        self.latest = sample
        cells = np.full(len(self.keys), _ABSENT)
        cells["step"][self._columns] = step
        with np.errstate(over="ignore"):
            for field in ("scale", "absmax", "nonfinite", "grad_norm"):
                cells[field][self._columns] = getattr(sample, field)
        cells["loss"] = np.fmax.reduce([np.nan, *(reading.loss for reading in sample.readings)])
        if step > WARM_UP:
            cells["jump"] = self._jumps(cells["absmax"], early=step <= EARLY)
        self._recent[:, self._count % WINDOW] = cells["absmax"]
        if sample.readings:
            pairs = zip(sample.keys, sample.grad_norm.tolist(), strict=True)
            norms = {param: norm for (param, _), norm in pairs if norm >= 0}
            self._spikes += self._detector.spikes(sample.readings, norms, SMALLEST_SPIKE)
        self._note_spikes(cells)
        self._store(cells)

    def _jumps(self, absmax: NDArray[np.float64], early: bool) -> NDArray[np.float64]:
        """Each size against the upper quartile of its recent non-zero ones; 0 if it has none."""
        ordered = np.sort(self._recent, axis=1)
        usual = ordered[np.arange(len(ordered)), -1 - np.count_nonzero(ordered, axis=1) // 4]
        jumps = np.zeros_like(absmax)
        with np.errstate(over="ignore"):
            np.divide(absmax, usual, out=jumps, where=usual > 0)
        if early:
            # Many tensors start with next to no gradient. It is no spike when they get their share.
            small = absmax < SMALLEST_SPIKE * self._typical(ordered[:, -1])
            jumps = np.where(small & (jumps < _BEYOND_CATCHING_UP), jumps.clip(max=1.0), jumps)
        return jumps.clip(max=float(np.finfo(np.float32).max))

    def _typical(self, sizes: NDArray[np.float64]) -> NDArray[np.float64]:
        """For each column, the size of that moment in the median tensor."""
        moments, typical = np.array([moment for _, moment in self.keys]), np.zeros_like(sizes)
        for moment in set(moments):
            same = moments == moment
            typical[same] = np.sort(sizes[same])[(np.count_nonzero(same) - 1) // 2]
        return typical

    def _note_spikes(self, cells: NDArray[Any]) -> None:
        spoiled = cells["nonfinite"] > 0
        onset, self._spoiled = spoiled & ~self._spoiled, spoiled
        raised = np.flatnonzero(onset | (cells["jump"] >= SMALLEST_SPIKE)).tolist()
        keys, ongoing = list(self.keys) if raised else [], {}
        for column in raised:
            step, _, absmax, nonfinite, jump, *_ = cells[column].item()
            spike = self._ongoing.get(column)
            # A sample far above the spike that is still fading is a spike of its own.
            if spike is None or onset[column] or absmax > SMALLEST_SPIKE * spike["absmax"]:
                param, moment = keys[column]
                spike = {"step": step, "param": param, "moment": moment, "factor": 0.0}
                spike |= {"absmax": absmax, "nonfinite": nonfinite}
                self._spikes.append(spike)
            spike["factor"] = max(spike["factor"], np.inf if onset[column] else jump)
            ongoing[column] = spike
        self._ongoing = ongoing
        if len(self._spikes) > 2 * MAX_SPIKES:
            self._spikes = self._worst_first()[:MAX_SPIKES]

    def _worst_first(self) -> list[dict[str, Any]]:
        """The first inf or NaN, then spikes of the loss or the norm, and then those of moments."""

        def rank(spike: dict[str, Any]) -> tuple[int, float]:
            if spike["factor"] == np.inf:
                return 0, 0.0
            return 1 if "causes" in spike and spike["factor"] >= USUAL_FACTOR else 2, -spike[
                "factor"
            ]

        return sorted(self._spikes, key=rank)

    def spikes(self, factor: float) -> list[dict[str, Any]]:
        return [dict(spike) for spike in self._worst_first() if spike["factor"] >= factor]

    def _store(self, cells: NDArray[Any]) -> None:
        slots = self._slots
        if self._count == CAPACITY * self._stride:
            slots[:] = [_merged(*pair) for pair in zip(slots[::2], slots[1::2], strict=True)]
            self._stride *= 2
        if self._count % self._stride:
            slots[-1] = _merged(slots[-1], cells)
        else:
            slots.append(cells)
        self._count += 1

    def table(self) -> NDArray[Any]:
        """The cells, as [slot, column]."""
        width = len(self.keys)
        rows = [_widened(cells, width) for cells in self._slots]
        return np.stack(rows) if rows else np.zeros((0, width), CELL)
