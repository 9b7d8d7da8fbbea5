"""The tables through which one launch of a fused kernel reaches many tensors."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..formats import blocks, dither
from ..transaction import Work
from .program import WEIGHT, Batch, Launch, Program

SIZE, ROW, SETTING = "#size", "#row", "#setting"  # Unlike the key of any tensor.

Setting = tuple[int, tuple[float, ...]]
"""A step count, and the coefficients that go with it."""


def columns(program: Program) -> dict[str, int]:
    """The places in a job's row: each tensor's address, its size, its rows' length, its setting.

    With blocks, the size counts a short one as whole, so that any tile has a simple place.
    """
    return {key: place for place, key in enumerate((*program.tensors, SIZE, ROW, SETTING))}


class Table:
    """`rows` has one row per job. `settings` has the dither offsets, then the bits of the
    coefficients, for each distinct step and group. The tensors are dense, in one memory order.
    """

    def __init__(self, batch: Batch) -> None:
        self.program, self.columns = batch.program, columns(batch.program)
        rows, self._elements = [], list[int]()
        for tensors, *_ in batch.jobs:
            for key in batch.program.tensors:
                if tensors[key].device != batch.device:
                    raise RuntimeError(
                        f"A parameter on {batch.device} has its {key} on {tensors[key].device}."
                    )
            addresses = [tensors[key].data_ptr() for key in batch.program.tensors]
            size = length = tensors[WEIGHT].numel()
            if batch.program.layout.blocked and size:
                count, length = blocks.rows(tensors[WEIGHT].shape)
                size = count * blocks.per_row(length) * blocks.BLOCK
            rows.append([*addresses, size, max(1, length), 0])
            self._elements.append(tensors[WEIGHT].numel())
        self.rows = np.array(rows, dtype=np.int64)
        self.sizes = self.rows[:, self.columns[SIZE]]
        # Only an empty tensor may have no address.
        if not self.rows[self.sizes > 0, : self.columns[SIZE]].all():
            raise RuntimeError("A parameter, its gradient or its state has had its storage freed.")
        distinct: dict[Setting, int] = {}
        used = [distinct.setdefault((j.step, j.coefficients), len(distinct)) for j in batch.jobs]
        self.bind({SETTING: used}, list(distinct))

    def bind(self, cells: Mapping[str, ArrayLike], settings: Sequence[Setting]) -> None:
        """Set what changes with each step: the settings, and columns of what is only read."""
        for key, values in cells.items():
            self.rows[:, self.columns[key]] = values
        self.settings = array("i")
        for step, numbers in settings:
            self.settings.extend(dither.offsets(step))
            self.settings.frombytes(array("f", numbers).tobytes())

    def chunk_counts(self, size: int) -> NDArray[np.int64]:
        """How many chunks each job is cut into. An empty job gets one, which writes its scales."""
        counts: NDArray[np.int64] = np.maximum(1, -(-self.sizes // size))
        return counts

    def chunks(self, size: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The first chunk of each job, followed by their total, and the job of each chunk."""
        counts = self.chunk_counts(size)
        jobs = np.repeat(np.arange(len(counts), dtype=np.int64), counts)
        return np.concatenate([[0], np.cumsum(counts)]), jobs

    def _spans(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where each weight starts and ends in memory."""
        starts = self.rows[:, self.columns[WEIGHT]] * (self.sizes > 0)
        return starts, starts + np.array(self._elements) * self.program.weight_dtype.itemsize

    def weights_overlap(self) -> bool:
        """Whether two jobs share memory, so that they must not run at the same time."""
        if len(self.rows) == 1:
            return False
        starts, ends = map(np.sort, self._spans())
        return bool((ends[:-1] > starts[1:]).any())

    def waves(self) -> NDArray[np.int64]:
        """Each job's turn: the first that is after all earlier jobs that it shares memory with."""
        waves = np.zeros(len(self.rows), dtype=np.int64)
        if self.weights_overlap():
            starts, ends = self._spans()
            for job in range(1, len(waves)):
                shared = (starts[:job] < ends[job]) & (ends[:job] > starts[job])
                waves[job] = waves[:job].max(initial=-1, where=shared) + 1
        return waves


class FusedLaunch(Launch, Protocol):
    """A launch that takes many jobs at once, and can be started again with a changed table."""

    table: Table

    @staticmethod
    def start_together(launches: Sequence[Any]) -> Work:
        """`start` for several of this class on one device, which may be cheaper than for each."""
