"""The tables through which one launch of a fused kernel reaches many tensors."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from ..formats import blocks, dither
from ..transaction import Work
from .program import WEIGHT, Job, Launch, Program

SIZE, NUMEL, ROW, SETTING = "#size", "#numel", "#row", "#setting"  # No tensor has such a key.

Setting = tuple[int, tuple[float, ...]]
"""A step count, and the coefficients that go with it."""


def columns(program: Program) -> dict[str, int]:
    """The columns of a job's row: each tensor's address, and then four numbers.

    `SIZE` is the number of elements if every short block is counted as whole, `ROW` is the length
    of the tensor's rows, and `SETTING` is an index into the table's settings.
    """
    return {key: i for i, key in enumerate((*program.tensors, SIZE, NUMEL, ROW, SETTING))}


def row_of(program: Program, job: Job) -> bytes:
    """A job's row, as int64 numbers. Its tensors are dense, and have one memory order."""
    weight, addresses = job.tensors[WEIGHT], []
    size = length = numel = weight.numel()
    for key in program.tensors:
        if (tensor := job.tensors[key]).device != weight.device:
            raise RuntimeError(f"A parameter on {weight.device} has its {key} on {tensor.device}.")
        addresses.append(tensor.data_ptr())
    if numel and not all(addresses):
        raise RuntimeError("A parameter, its gradient or its state has had its storage freed.")
    if program.blocked and numel:
        count, length = blocks.rows(weight.shape)
        size = count * blocks.per_row(length) * blocks.BLOCK
    return array("q", [*addresses, size, numel, max(1, length), 0]).tobytes()


class Table:
    """`rows` has one row for each job. `settings` has the dither's offsets and then the bits of the
    coefficients, for each distinct step count and group.
    """

    def __init__(self, program: Program, device: torch.device, rows: Sequence[bytes]) -> None:
        self.program, self.device, self.columns = program, device, columns(program)
        self.rows = np.frombuffer(bytearray().join(rows), np.int64).reshape(len(rows), -1)
        self.sizes = self.rows[:, self.columns[SIZE]]

    def bind_jobs(self, jobs: Sequence[Job]) -> None:
        """Give each row the setting of its job."""
        distinct: dict[Setting, int] = {}
        used = [distinct.setdefault((job.step, job.coefficients), len(distinct)) for job in jobs]
        self.bind({SETTING: used}, list(distinct))

    def bind(self, cells: Mapping[str, ArrayLike], settings: Sequence[Setting]) -> None:
        """Set what changes with each step: the settings, and columns such as the gradients'."""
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
        return starts, starts + self.rows[
            :, self.columns[NUMEL]
        ] * self.program.weight_dtype.itemsize

    def weights_overlap(self) -> bool:
        """Whether two jobs share memory, so that they must not run at the same time."""
        if len(self.rows) == 1:
            return False
        starts, ends = map(np.sort, self._spans())
        return bool((ends[:-1] > starts[1:]).any())

    def waves(self) -> NDArray[np.int64]:
        """Number the jobs so that each comes after all earlier ones that share its memory."""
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
