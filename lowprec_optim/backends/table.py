"""The tables through which one launch of a fused kernel reaches many tensors."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..formats import blocks, dither
from .program import WEIGHT, Batch, Program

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
            addresses = [tensors[key].data_ptr() for key in batch.program.tensors]
            size = length = tensors[WEIGHT].numel()
            if batch.program.layout.blocked and size:
                count, length = blocks.rows(tensors[WEIGHT].shape)
                size = count * blocks.per_row(length) * blocks.BLOCK
            rows.append([*addresses, size, max(1, length), 0])
            self._elements.append(tensors[WEIGHT].numel())
        self.rows = np.array(rows, dtype=np.int64)
        self.sizes = self.rows[:, self.columns[SIZE]]
        distinct: dict[Setting, int] = {}
        used = [distinct.setdefault((j.step, j.coefficients), len(distinct)) for j in batch.jobs]
        self.bind({SETTING: used}, list(distinct))

    def bind(self, cells: Mapping[str, ArrayLike], settings: Sequence[Setting]) -> None:
        """Set what changes with each step: some columns, and the settings."""
        for key, values in cells.items():
            self.rows[:, self.columns[key]] = values
        if not self.rows[self.sizes > 0, : self.columns[SIZE]].all():
            raise RuntimeError("A parameter, its gradient or its state has had its storage freed.")
        offsets = np.array([dither.offsets(step) for step, _ in settings], dtype=np.int32)
        with np.errstate(over="ignore"):
            numbers = np.array([numbers for _, numbers in settings], dtype=np.float32)
        self.settings = np.hstack([offsets, numbers.view(np.int32)])

    def chunks(self, size: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Cut the jobs into chunks. An empty job gets one too, which writes its scales.

        Returns the first chunk of each job, followed by their total, and the job of each chunk.
        """
        counts = np.maximum(1, -(-self.sizes // size))
        jobs = np.repeat(np.arange(len(counts), dtype=np.int64), counts)
        return np.concatenate([[0], np.cumsum(counts)]), jobs

    def weights_overlap(self) -> bool:
        """Whether two jobs share memory, so that they must not run at the same time."""
        if len(self.rows) == 1:
            return False
        used = self.sizes > 0
        starts, sizes = self.rows[used, self.columns[WEIGHT]], np.array(self._elements)[used]
        order = np.argsort(starts)
        ends = starts + sizes * self.program.weight_dtype.itemsize
        return bool((ends[order][:-1] > starts[order][1:]).any())
